"""Measures each speed target with the stopwatches that users have, and prints the table of docs/targets.md.

    python -m tests.targets --write docs/targets.md

It needs an idle Hopper GPU. Results aren't judged here: `pytest --benchmark-only` does that, at the same shapes.
"""

import argparse
import functools
import importlib
import statistics
import time
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

import torch
import triton.testing
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils._pytree import tree_leaves

from kernelgate.draw import Draw
from kernelgate.report import benchmarks
from kernelgate.runtime import devices

from ._compressed import model


def do_bench(call):
    return triton.testing.do_bench(call, return_mode="median") / 1e3


def by_the_clock(calls, wait):
    samples = []
    for call in calls:
        torch.cuda.synchronize()
        start = time.perf_counter()
        call()
        if wait:
            torch.cuda.synchronize()
        samples.append(time.perf_counter() - start)
    return statistics.median(samples)


TIMERS = {
    "do_bench": do_bench,
    "wall": lambda call: by_the_clock([call] * 300, wait=True),
    "host": lambda call: by_the_clock([call] * 300, wait=False),
}


def spec_of(kernel):
    return importlib.import_module(f"tests.test_{kernel}").SPEC


def fa2(q, k, v, window=-1, causal=False, **_):
    sizes, sides = (q.shape[1], k.shape[1]), {"window_size_left": window, "window_size_right": window}
    return torch.ops.aten._flash_attention_forward(q, k, v, None, None, *sizes, 0.0, causal, False, **sides)[0]


def sdpa(q, k, v, causal, **_):
    by_head = (tensor.transpose(1, 2) for tensor in (q, k, v))
    return torch.nn.functional.scaled_dot_product_attention(*by_head, is_causal=causal).transpose(1, 2)


def cudnn(q, k, v, causal, **_):
    by_head = (tensor.transpose(1, 2) for tensor in (q, k, v))
    results = torch.ops.aten._scaled_dot_product_cudnn_attention(*by_head, None, q.requires_grad, is_causal=causal)
    return results[0].transpose(1, 2)


def load_fa3():
    function = importlib.import_module("flash_attn_interface").flash_attn_func
    # 0 lets it split the keys, which costs it time where there are many queries.
    return lambda q, k, v, causal, **_: function(q, k, v, causal=causal, num_splits=int(q.shape[1] == k.shape[1]))


BARE = {"fa2": lambda: fa2, "sdpa": lambda: sdpa, "cudnn": lambda: cudnn, "fa3": load_fa3}
"""These are called without their adapters, whose checks would count as their host time."""


@dataclass(frozen=True)
class Call:
    kernel: str
    params: dict
    passes: str = "forward"

    def moved_bytes(self, spec, args):
        if spec.work:
            return spec.work(args, self.passes == "backward").bytes
        return sum(part.nbytes for part in tree_leaves([args, spec.kernel(**args)]) if torch.is_tensor(part))

    def made(self, name=None) -> Callable:
        """By the peer of that name, by ours, or as a copy of as many bytes."""
        spec = spec_of(self.kernel)
        args = spec.make_inputs(Draw(torch.bfloat16, "cuda", 0), **self.params)
        if name == "copy":
            source = torch.randn(int(self.moved_bytes(spec, args)) // 8, device="cuda")
            return functools.partial(torch.empty_like(source).copy_, source)
        loaders = {peer.name: peer.load for peer in spec.peers} | BARE
        forward = functools.partial(loaders[name]() if name else spec.kernel, **args)
        if self.passes == "forward":
            return forward
        leaves = [args[declared.name].requires_grad_() for declared in spec.inputs if declared.grad]
        outputs = forward()
        grads = [torch.randn_like(output) for output in (outputs if isinstance(outputs, tuple) else [outputs])]
        if self.passes == "backward":
            return lambda: torch.autograd.grad(outputs, leaves, grads, retain_graph=True)
        return lambda: torch.autograd.grad(forward(), leaves, grads)


@dataclass(frozen=True)
class Target:
    shape: str
    call: Call
    rivals: tuple[str, ...]
    """The fastest counts."""
    least: float
    """Its time over ours."""
    timer: str = "do_bench"
    other_call: Call | None = None
    """What the rivals do, if not the same. Our own kernel is a rival under its name."""

    def row(self):
        timer, theirs, times = TIMERS[self.timer], self.other_call or self.call, {}
        ours = self.call.made()
        for name in self.rivals:
            try:
                rival = theirs.made(None if name == theirs.kernel else name)
            except ImportError:
                return [*self.described(), f"{self.least:.2f}", "", f"{name} is absent", "", "not measured"]
            rival(), ours()
            # In both orders, since whoever comes second finds the card warmer.
            first, second, third, fourth = map(timer, (ours, rival, rival, ours))
            times[name] = (second + third) / 2, (first + fourth) / 2
        name = min(times, key=times.__getitem__)
        rival_seconds, seconds = times[name]
        return [*self.described(), *figures(self.least, seconds, name, rival_seconds)]

    def described(self):
        return [f"`{self.call.kernel}` {self.call.passes}", self.shape, self.timer]


def figures(least, seconds, rival, rival_seconds):
    ratio = rival_seconds / seconds
    times = [f"{seconds * 1e6:,.1f}", f"{rival} {rival_seconds * 1e6:,.1f}"]
    return [f"{least:.2f}", *times, f"{ratio:.2f}", "met" if ratio >= least else "**missed**"]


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


def generating(rival=None):
    """600 steps of decoding, each with one more key."""
    q, k, v = (torch.randn(1, n, h, 128, device="cuda", dtype=torch.bfloat16) for n, h in [(1, 32), *[(2700, 8)] * 2])
    attend = rival or spec_of("attention").kernel
    attend(q, k[:, :2099], v[:, :2099])
    torch.cuda.synchronize()
    start = time.perf_counter()
    for keys in range(2100, 2700):
        attend(q, k[:, :keys], v[:, :keys])
    torch.cuda.synchronize()
    return (time.perf_counter() - start) / 600


def sdpa_flash(*tensors):
    by_head = (tensor.transpose(1, 2) for tensor in tensors)
    return torch.nn.functional.scaled_dot_product_attention(*by_head, enable_gqa=True)


class Generation:
    def row(self):
        with sdpa_kernel(SDPBackend.FLASH_ATTENTION):
            theirs = generating(sdpa_flash)
        return ["`attention` forward", "1 query, 2100 to 2700 keys", "loop", *figures(1, generating(), "sdpa", theirs)]


@dataclass(frozen=True)
class NewLengths:
    """Host time at lengths that the process has never seen, against that at the same lengths again."""

    call_at: Callable[[int], Call]

    def row(self):
        # The first few meet every specialisation, and so do all the compiling.
        calls = [self.call_at(length).made() for length in range(1000, 1100)]
        for call in calls[:40]:
            call()
        new, repeated = (by_the_clock(calls[40:], wait=False) for _ in range(2))
        return [
            f"`{self.call_at(1).kernel}` forward",
            "a new length",
            "host",
            *figures(1 / 1.2, new, "again", repeated),
        ]


LENGTHS, MODES, BEST, RES = (4096, 8192, 16384), ("diag", "exact"), ("fa3", "cudnn"), ("flash-attn-res",)
SHORT = model([1024], stride=32)
TARGETS = [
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
    # These launch three kernels or more.
    on_host("T = 1024", Call("compressed_probs", SHORT), 3.5),
    *(on_host(f"T = 32760, {mode}", prepare(32760, 12, mode), 3.5) for mode in MODES),
    on_host("T = 1024", Call("sol_attention", {"T": 1024, "H": 12, "D": 128, "return_routes": False}), 3.5),
    on_host("T = 1024", Call("selected_attention", {"lengths": (1024,), "H": 64, "Hk": 4, "D": 128}), 3.5),
    NewLengths(lambda n: attention(Sq=1, Sk=n, H=8, Hk=2, D=128)),
    NewLengths(lambda n: attention(Sq=n, H=2, D=64, causal=True)),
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
