"""Every two edge values, and every edge value and layout, meet in the fixed draws, so two-edge faults are found."""

import dataclasses
import itertools
import re

import pytest
import torch

from kernelgate import Domain, Fault, Maybe, OneOf, Several, Size
from kernelgate.checks import Subject, all_checks
from kernelgate.search import pairs
from kernelgate.search.drawing import GPU_BUDGET, Space

from . import _tiny_suite, plain
from .running import saved_run, trial_of


def attention_rows(context, on_gpu=False, seed=0):
    return pairs.cover(Space(context.suite.specs["attention"], torch.bfloat16), on_gpu, True, seed)


@pytest.mark.parametrize("seed", range(3))
@pytest.mark.parametrize("on_gpu", [False, True])
def test_each_pair_is_met_in_a_case_that_no_third_edge_empties(context, on_gpu, seed):
    rows = attention_rows(context, on_gpu, seed)
    lengths = [0, 1, 127, 128, 129]
    edges = {"Sq": lengths, "Sk": lengths, "B": [0, 3], "Hk": [1, 3], "group": [1, 3], "D": [8, 24, 64, 136, 256]}
    edges |= {"scale": [None, -0.1, 0.0], "causal": [False, True]}
    if on_gpu:
        edges |= {"Sk": [*lengths, 70_000], "group": [1, 3, 64]}

    def met(wanted, layout=()):
        return any(
            wanted.items() <= point.items()
            and (not layout or layout in layouts.items())
            and all(point[name] != 0 for name in ("Sq", "Sk", "B", "scale") if name not in wanted)
            for point, layouts in rows
        )

    values = [{name: value} for name in edges for value in edges[name]]
    wanted = [a | b for a, b in itertools.combinations(values, 2) if a.keys() != b.keys()]
    # That pair is past the budget.
    assert [pair for pair in wanted if not met(pair)] == [{"Sk": 70_000, "D": 256}] * on_gpu
    kinds = ["fused", "padded", "permuted", "transposed", "odd_offset", "broadcast", "broadcast_1", "broadcast_3"]
    laid_out = [*itertools.product("qkv", kinds), ("grad_out", "constant"), ("grad_out", "transposed")]
    sized = [value for value in values if not {0, 1} & {value.get(name) for name in ("Sq", "Sk", "B")}]
    assert [(value, layout) for value in sized for layout in laid_out if not met(value, layout)] == []
    assert len(rows) < 300


def test_the_list_follows_its_seed_alone_and_keeps_to_the_contract_and_the_budget(context):
    for spec in context.suite.specs.values():
        space = Space(spec, torch.bfloat16)
        assert all(space.affords(point, GPU_BUDGET) for point, _ in pairs.cover(space, True, True, 0))
    first = attention_rows(context)
    pairs.cover.cache_clear()
    assert first == attention_rows(context) != attention_rows(context, seed=1)


def test_a_domain_with_constraints_and_no_small_case_is_covered_too(context):
    domain = Domain(
        {
            "N": Size(1000, 3000, step=8),
            "H": Size(1, 8),
            "window": Several(Size(0, 300), Size(2, 2)),
            "on": OneOf([], [1]),
            "gain": Maybe(OneOf(2)),
        },
        params=lambda on, **rest: {"D": 64, **rest},
        where=lambda H, window, **_: window != (5, 5) and (H < 3 or window[0] > 200),
    )
    space = Space(dataclasses.replace(context.suite.specs["sliding_window"], domain=domain), torch.bfloat16)
    points = [point for point, _ in pairs.cover(space, False, False, 0)]
    assert all(map(space.allows, points))
    assert {(point["N"], point["H"]) for point in points} >= set(itertools.product([1000, 1024, 1032, 3000], [1, 3]))


def test_a_lone_parameter_still_takes_each_edge_value(context):
    domain = Domain({"N": Size(0, 300)}, params=lambda N: {"N": N, "H": 1, "D": 8})
    space = Space(dataclasses.replace(context.suite.specs["sliding_window"], domain=domain), torch.bfloat16)
    assert [point["N"] for point, _ in pairs.cover(space, False, False, 0)] == [0, 1, 3, 127, 128, 129, 300]


def spoiled(condition, declines=lambda q, k, v: False):
    """Attention in plain PyTorch, whose output is wrong where `condition` holds."""

    def attention(q, k, v, *, causal=False, scale=None, return_lse=False):
        if declines(q, k, v):
            raise NotImplementedError("declined")
        out, lse = plain.attention(q, k, v, causal=causal, scale=scale, return_lse=True)
        out = out + 1 if condition(q, k, v, causal, scale) else out
        return (out, lse) if return_lse else out

    return attention


def broadcast_heads_in_the_last_tile(q, k, v, *_):
    return k.shape[2] > 1 and k.stride(2) == 0 and k.shape[1] > 32 and k.shape[1] % 32 == 1


decoding_no_keys = spoiled(lambda q, k, *_: (q.shape[1], k.shape[1]) == (1, 0))
broadcast_heads = spoiled(broadcast_heads_in_the_last_tile)
odd_group_of_the_widest_heads = spoiled(lambda q, k, *_: q.shape[2] == 3 * k.shape[2] and q.shape[3] == 256)
negative_scale_on_whole_tiles = spoiled(lambda q, k, v, _, scale: (scale or 0) < 0 and q.shape[1] % 128 == 0)
decoding_with_padded_values = spoiled(lambda q, k, v, *_: q.shape[1] == 1 and v.stride(2) == v.shape[3] + 16)
# The layouts that it declines must not take the broadcast of k with them.
choosy = spoiled(broadcast_heads_in_the_last_tile, lambda q, k, v: not (q.is_contiguous() and v.is_contiguous()))


@pytest.mark.parametrize(
    ("fault", "shrunk"),
    [
        ("decoding_no_keys", r'"Sq": 1, "Sk": 0,.*called as strict:'),
        ("broadcast_heads", r'"Hk": 2,.*"S[qk]": 33,.*called as strict,k=broadcast_2:'),
        ("odd_group_of_the_widest_heads", r'"H": 3, "Hk": 1,.*"D": 256'),
        ("negative_scale_on_whole_tiles", r'"Sq": 128,.*"scale": -0.1'),
        ("decoding_with_padded_values", r'"Sq": 1,.*called as strict,v=(padded|fused):'),
        ("choosy", "called as strict,k=broadcast_2:"),
    ],
)
def test_a_fault_that_needs_two_edges_is_found_and_shrunk(context, fault, shrunk):
    trial = trial_of(context, "attention", f"{__name__}:{fault}")
    search = next(check for check in all_checks() if check.name == "search")
    variants = search.variants(Subject(trial.spec, trial.impl, trial.dtype, first_dtype=True))

    def run_all():
        for variant in (variant for variant in variants if variant.case.id == "pairs"):
            search.run(trial, variant, context)

    with pytest.raises(Fault, match=re.compile(shrunk, re.DOTALL)):
        run_all()


OWN_KERNEL = "def halve(x):\n    return x * (0.6 if len(x) % 64 == 1 and len(x) > 64 and x.stride(0) == 0 else 0.5)\n"


@pytest.mark.parametrize(("waiver", "failed"), [("excused", {"search"}), ("layout", set())])
def test_a_default_run_finds_one_in_a_suites_own_kernel_unless_layouts_are_waived(tmp_path, waiver, failed):
    spec = _tiny_suite.SPEC.replace("import Case,", "import Domain, Size, Case,").replace("excused", waiver)
    spec = spec.replace("    waives=", '    domain=Domain({"rows": Size(0, 30_000)}),\n    waives=')
    _tiny_suite.make(tmp_path, {"tests/test_halve.py": spec, "kernels/halve.py": OWN_KERNEL})
    _, run = saved_run(tmp_path, "-n0", "-k", "test_strict or test_layout or test_search", cwd=tmp_path)
    assert {record.check for record in run.records if record.outcome == "failed"} == failed
