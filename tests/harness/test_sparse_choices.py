"""A route or a block that is wrong by more than rounding fails, and a legal tie passes."""

import dataclasses

import pytest
import torch

from kernelgate import Fault
from kernelgate.references import sol_attention as sol_references

from . import plain
from .running import run_check, trial_of


def planted(context, kernel, function, dtype="bfloat16"):
    trial = trial_of(context, kernel, f"{plain.__name__}:{kernel}", dtype)
    trial.impl = dataclasses.replace(trial.impl, function=function)
    return trial


def with_other_tau(shift):
    return lambda q, k, v, tau=1.0, **options: plain.sol_attention(q, k, v, tau=tau + shift, **options)


def tau_at_a_tie(args):
    """Puts the pair (0, 4) at its threshold, which is linear in tau."""
    wide = {name: args[name].double() for name in "qkv"}
    wide["k"] = plain.sol_prepare(*(args[name] for name in "qkv"))[0].double().repeat_interleave(64, 1)
    at_0, at_1 = (float(sol_references.margins(**wide, tau=tau)[0, 0, 0, 4]) for tau in (0.0, 1.0))
    return at_0 / (at_0 - at_1)


@pytest.mark.parametrize("return_routes", [True, False])
def test_a_route_at_its_threshold_may_go_either_way(context, return_routes):
    taken = set()
    for shift in (-2e-6, 2e-6):
        trial = planted(context, "sol_attention", with_other_tau(shift))
        args = trial.inputs(T=384, alike=1.0, return_routes=return_routes)
        args["tau"] = tau_at_a_tie(args)
        trial.verify(args)
        taken.add(bool(trial.run(args | {"return_routes": True})["routes"][0, 0, 0, 4]))
    assert taken == {True, False}


@pytest.mark.parametrize(("return_routes", "message"), [(True, "routes: 1 wrong by more than"), (False, "out: ")])
def test_a_route_a_hundredth_of_a_deviation_from_its_threshold_may_not(context, return_routes, message):
    trial = planted(context, "sol_attention", with_other_tau(0.02))
    args = trial.inputs(T=384, alike=1.0, return_routes=return_routes)
    with pytest.raises(Fault, match=message):
        trial.verify(args | {"tau": tau_at_a_tie(args) - 0.01})


def test_out_must_follow_the_routes_that_were_returned(context):
    def boasting(q, k, v, **options):
        return with_other_tau(1.0)(q, k, v, **options)[0], plain.sol_attention(q, k, v, **options)[1]

    with pytest.raises(Fault, match=r"^out: "):
        run_check(planted(context, "sol_attention", boasting), r"strict\[T450-alike")


def tipping(factor):
    """Takes every other key for that much greater."""

    def select_blocks(probs, *args, **options):
        return plain.select_blocks(
            probs * factor ** (torch.arange(probs.shape[2], device=probs.device) % 2), *args, **options
        )

    return select_blocks


@pytest.mark.parametrize(("gap", "legal"), [(0.0, True), (2.0**-22, True), (2.0**-15, False)])
def test_a_block_may_win_against_one_that_is_better_only_within_rounding(context, gap, legal):
    trial = planted(context, "select_blocks", tipping(1.001), "float32")
    args = trial.inputs(lengths=(6,), size=1, stride=1, block_size=1, top_k=4)
    args["probs"][:] = args["probs"].new_tensor([0, 0.5, 0.5 + gap / 2, 0, 0, 0])
    assert trial.run(args)["indices"][0, 5].tolist() == [0, 1, 4, 5]
    if legal:
        trial.verify(args)
    else:
        with pytest.raises(Fault, match="wrong by more than the rounding"):
            trial.verify(args)


@pytest.mark.parametrize(
    ("row", "message"),
    [
        ([0, 4, 1, 5], "must rise"),
        ([-1, 0, 4, 5], "must rise"),
        ([0, 4, 5, -1], "wrong by more"),
        ([0, 4, 4, 5], "chosen twice"),
        ([1, 2, 4, 5], "wrong by more"),
        ([0, 4, 5, 6], "without being a candidate"),
    ],
    ids=["unordered", "padding-first", "too-few", "twice", "forced-left-out", "future"],
)
def test_a_malformed_row_fails_though_all_scores_are_equal(context, row, message):
    def edited(*args, **options):
        indices = plain.select_blocks(*args, **options)
        indices[0, 5] = indices.new_tensor(row)
        return indices

    trial = planted(context, "select_blocks", edited)
    with pytest.raises(Fault, match=message):
        trial.verify(trial.inputs(lengths=(8,), size=1, stride=1, block_size=1, top_k=4, levels=0))
