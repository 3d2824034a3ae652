"""Measures each speed target with the stopwatches that users have, and prints the table of docs/targets.md.

    python -m tests.targets --write docs/targets.md

It needs an idle Hopper GPU. Results aren't judged here: `pytest --benchmark-only` does that, at the same shapes.
"""

import argparse
import dataclasses
from pathlib import Path

import torch

from kernelgate.report import benchmarks
from kernelgate.runtime import devices

from ._compressed import model
from ._stopwatches import Call, Generation, GeometricMean, NewLengths, Target, spec_of


def attention(passes="forward", **params):
    return Call("attention", {"lse": False, **params}, passes)


def headline(length, passes="forward", **params):
    return attention(passes, B=4, Sq=length, H=32, D=128, causal=True, **(params or {"uniform": True}))


def window(length, passes="forward"):
    return Call("sliding_window", {"N": length, "H": 48, "D": 64, "window": 17}, passes)


def prepare(tokens, heads, mode):
    return Call("sol_prepare", {"shape": (1, tokens, heads, 128), "thresh_type": mode})


def residual(dim, passes="forward", blocks=8):
    return Call("attn_residual", {"N": blocks, "B": 4, "T": 4096 if dim == 512 else 2048, "D": dim, "S": 8}, passes)


def selected(passes):
    return Call("selected_attention", {"lengths": (32768,), "H": 64, "Hk": 4, "D": 128}, passes)


def on_host(shape, call, most):
    return Target(shape, call, ("fa2",), 1 / most, "host", window(1836))


def benchmark(kernel, index, passes="forward", **changes):
    """At the shape of one of the kernel's benchmarks."""
    return Call(kernel, {**spec_of(kernel).benchmarks[index].params, **changes}, passes)


def paged(index, **changes):
    return benchmark("paged_attention", index, **changes)


def packed(index, passes="forward"):
    return benchmark("packed_attention", index, passes)


def causal_window(length, width, H, D):
    shape = {"H": H, "Hk": 8, "D": D, "window": (width - 1, 0)}
    as_packed = Call("packed_attention", {"Lq": (length,), "lse": False, **shape})
    ours = Call("sliding_window", {"N": length, **shape})
    return Target(f"N, W, D = {length}, {width}, {D}", ours, ("fa3",), 1.05, other_call=as_packed)


def any_residual(N, S, D, passes, least):
    call = Call("attn_residual", {"N": N, "T": 2**24 // D, "D": D, "S": S}, passes)
    return Target(f"N, S, D = {N}, {S}, {D}", call, ("copy",), least)


LENGTHS, MODES, BEST, RES = (4096, 8192, 16384), ("diag", "exact"), ("fa3", "cudnn"), ("flash-attn-res",)
SHORT = model([1024], stride=32)
# In the order of each kernel's benchmarks, with the targets over FlashAttention-3.
PAGED = {
    "64 × 512…8192": 1.05,
    "1 × 32768": 1.05,
    "256 × 64…1024": 1.1,
    "4 queries, 32 × 2k…16k": 1.1,
    "2 prefills, 128 decodes": 1.15,
    "gpt-oss": 1.2,
    "Gemma 2": 1.1,
}
PACKED = {"24 × 128…4096": 1.1, "4096 × 4…64": 2, "W = 4096": 1.05, "192/128": 1.05, "gpt-oss": 1.2, "Gemma 2": 1}
# With 4096 tiny sequences, the offsets of FlashAttention-2's backward pass would overflow.
FEWER_TINY = benchmark("packed_attention", 1, "backward", Lq=packed(1).params["Lq"][:2048])
OVER_VLLM = [
    [Target(shape, paged(index), ("vllm",), 0, timer) for index, shape in enumerate(PAGED)]
    for timer in ("do_bench", "graph")
]
FLOAT32 = attention(B=4, Sq=2048, H=16, D=64, causal=True)
TARGETS = [
    *(GeometricMean("geometric mean of seven batches", targets, 2.3) for targets in OVER_VLLM),
    *(Target(shape, paged(index), ("fa3",), least) for index, (shape, least) in enumerate(PAGED.items())),
    Target("FP8 pages, rival's 16 bits", paged(7), ("fa3",), 1.7, other_call=paged(0)),
    Target("MLA", paged(8), ("flashmla",), 1),
    Target("batch invariant", paged(0, batch_invariant=True), ("paged_attention",), 0.85, other_call=paged(0)),
    *(Target(shape, packed(index), ("fa3",), least) for index, (shape, least) in enumerate(PACKED.items())),
    Target("24 × 128…4096", packed(0, "backward"), ("fa2",), 1.8),
    Target("2048 × 4…64", FEWER_TINY, ("fa2",), 4),
    Target("W = 4096", packed(2, "backward"), ("fa2",), 1.7),
    *(
        Target("4 × 4096", packed(6, passes), ("attention",), 0.97, other_call=headline(4096, passes, uniform=False))
        for passes in ("forward", "backward")
    ),
    Target("K = 2", benchmark("merge_attention", 0), ("copy",), 0.85),
    Target("with a bias", attention(B=4, Sq=2048, H=16, D=128, bias="_HQK"), ("sdpa", "cudnn"), 1),
    Target("with a bias, S = 509", attention(B=16, Sq=509, H=12, D=64, bias="_HQK"), ("sdpa",), 1),
    *(
        Target("float32", dataclasses.replace(FLOAT32, passes=passes, dtype=torch.float32), ("sdpa",), 1)
        for passes in ("forward", "backward")
    ),
    Target("B = 128, S = 197", attention("backward", B=128, Sq=197, H=12, D=64), ("cudnn",), 1),
    *(causal_window(*shape) for shape in [(16384, 4096, 32, 128), (8192, 1024, 16, 256), (16384, 128, 64, 64)]),
    *(
        any_residual(*shape, passes, least)
        for shape in [(3, 6, 4096), (10, 6, 2048), (5, 12, 7168)]
        for passes, least in [("forward", 0.75), ("backward", 0.55)]
    ),
    Target("N = 1836", window(1836), ("fa2",), 1.5, "wall"),
    Target("N = 1836", window(1836), ("fa2",), 4),
    Generation(),
    on_host("N = 1836", window(1836), 2.5),
    on_host("S = 128", attention(Sq=128, H=16, D=64, causal=True), 2.5),
    on_host("decoding", attention(Sq=1, Sk=32768, H=32, Hk=8, D=128), 2.5),
    on_host("D = 512", residual(512), 2.5),
    on_host("D = 2048", Call("attn_residual_merge", {"B": 4, "T": 2048, "D": 2048}), 2.5),
    on_host("T = 1024", Call("compressed_scores", SHORT), 2.5),
    on_host("T = 1024", Call("select_blocks", {"lengths": (1024,), "Hk": 4}), 2.5),
    on_host("4 × 64", Call("packed_attention", {"Lq": (64,) * 4, "H": 8, "D": 128, "lse": False}), 2.5),
    # These launch three kernels or more.
    on_host("64 × 512…8192", paged(0), 3.5),
    on_host("T = 1024", Call("compressed_probs", SHORT), 3.5),
    *(on_host(f"T = 32760, {mode}", prepare(32760, 12, mode), 3.5) for mode in MODES),
    on_host("T = 1024", Call("sol_attention", {"T": 1024, "H": 12, "D": 128, "return_routes": False}), 3.5),
    on_host("T = 1024", Call("selected_attention", {"lengths": (1024,), "H": 64, "Hk": 4, "D": 128}), 3.5),
    NewLengths(lambda n: attention(Sq=1, Sk=n, H=8, Hk=2, D=128)),
    NewLengths(lambda n: attention(Sq=n, H=2, D=64, causal=True)),
    NewLengths(lambda n: Call("packed_attention", {"Lq": (n, 77), "H": 2, "D": 64, "causal": True})),
    NewLengths(lambda n: Call("paged_attention", {"Lq": 1, "Lk": (n, 77), "H": 8, "Hk": 2, "D": 128})),
    NewLengths(lambda n: Call("sliding_window", {"N": n, "H": 2, "D": 64, "window": 17})),
    NewLengths(lambda n: Call("attn_residual", {"N": 2, "B": 1, "T": n, "D": 512, "S": 8})),
    NewLengths(lambda n: Call("compressed_probs", model([n], heads=(2, 1), stride=32))),
    NewLengths(lambda n: Call("sol_attention", {"T": n, "H": 1, "D": 128, "return_routes": False})),
    NewLengths(lambda n: Call("selected_attention", {"lengths": (n,), "H": 2, "D": 128})),
    Target("S = 128", attention("both", Sq=128, H=16, D=64, causal=True), ("sdpa",), 1 / 1.5, "wall"),
    *(
        Target(f"B, Sq, Sk = {B}, {Sq}, {Sk}", attention(B=B, Sq=Sq, Sk=Sk, H=32, Hk=8, D=128), BEST, 0.95)
        for B, Sq, Sk in [(1, 1, 32768), (32, 1, 8192), (1, 256, 32768)]
    ),
    *(
        Target(f"S = 4096, D = {D}", attention(B=4, Sq=4096, H=H, D=D, causal=True), BEST, 0.95)
        for H, D in [(16, 256), (32, 96)]
    ),
    Target("B = 64, S = 256, D = 64", attention(B=64, Sq=256, H=16, D=64), BEST, 0.95),
    Target("S = 8192, spread logits", headline(8192, gain=16), ("fa3",), 0.95),
    *(Target(f"S = {length}", headline(length), BEST, 1) for length in LENGTHS),
    *(Target(f"S = {length}", headline(length, "backward"), ("cudnn",), 1) for length in LENGTHS),
    Target("N = 21964", window(21964), ("fa2",), 5.5),
    Target("N = 21964", window(21964), ("copy",), 0.85),
    Target("N = 21964", window(21964, "backward"), ("copy",), 0.6),
    Target("T = 32768", Call("compressed_scores", model([32768])), ("copy",), 0.65),
    *(Target(f"T = 32760, {mode}", prepare(32760, 12, mode), ("copy",), 0.7) for mode in MODES),
    *(Target(f"T = 75600, {mode}", prepare(75600, 40, mode), ("copy",), 0.9) for mode in MODES),
    Target("N = 9, D = 2048", residual(2048, blocks=9), ("copy",), 0.75),
    Target("D = 2048", Call("attn_residual_merge", {"B": 4, "T": 2048, "D": 2048}), ("copy",), 0.8),
    Target(
        "T = 32768",
        Call("sol_attention", {"T": 32768, "H": 12, "D": 128, "return_routes": False}),
        ("attention",),
        3.2,
        other_call=attention(Sq=32768, H=12, D=128),
    ),
    Target(
        "T = 32768",
        Call("select_blocks", {"lengths": (32768,), "Hk": 4}),
        ("compressed_probs",),
        3,
        other_call=Call("compressed_probs", model([32768], heads=(64, 4))),
    ),
    Target("T = 32768", selected("forward"), ("fla-core",), 1.1),
    Target("T = 32768", selected("backward"), ("fla-core",), 3),
    *(Target(f"D = {dim}", residual(dim), RES, 1.5) for dim in (512, 2048)),
    *(Target(f"D = {dim}", residual(dim, "backward"), RES, least) for dim, least in [(512, 2), (2048, 3)]),
]


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--write", type=Path, metavar="PAGE.md", help="also put the table between this page's markers")
    page = parser.parse_args().write
    facts = devices.environment(devices.activate("cuda"))
    lines = [", ".join(f"{name} {value}" for name, value in facts.items()) + ".", ""]
    lines += [
        "| Kernel | Shape | Timer | Target | Ours, µs | Rival, µs | Ratio | |",
        "|---|---|---|--:|--:|--:|--:|---|",
    ]
    print(*lines, sep="\n")
    for target in TARGETS:
        lines.append(f"| {' | '.join(target.row())} |")
        print(lines[-1], flush=True)
    if page:
        page.write_text(benchmarks.spliced(page.read_text("utf-8"), "\n".join(lines)), "utf-8")


if __name__ == "__main__":
    main()
