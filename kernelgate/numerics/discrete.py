"""Judges integer and boolean results. They are exact, unless they are a choice that rounding may tip."""

import dataclasses
import math

import torch
from torch import Tensor

from kernelgate.choices import Choice, Threshold, TopK
from kernelgate.expected import Expected, Rounding
from kernelgate.numerics.compare import Comparison, largest_of
from kernelgate.records import HUGE, Measure
from kernelgate.suite.tolerances import Limits

Flaws = dict[str, Tensor]
"""Masks of the elements that no rounding can excuse, by what is wrong with them."""


def exact(name: str, actual: Tensor, expected: Expected, limits: Limits) -> Comparison:
    """Requires `actual` to equal the `expected` value. The arguments are those of `compare.strict`."""
    got, want = _numbers(actual), _numbers(expected.value).to(actual.device)
    flaws = {"unlike the reference, which must be met exactly": got != want}
    nothing = torch.zeros_like(got, dtype=torch.float64)
    return dataclasses.replace(_comparison(name, got, want, nothing, flaws, limits), find_allowed=lambda: nothing)


def chosen(name: str, actual: Tensor, expected: Expected, limits: Limits, choice: Choice) -> Comparison:
    """Requires `actual` to be a right `choice` once each score is moved by at most `max` roundoffs."""
    assert expected.scores is not None
    got, want = _numbers(actual), _numbers(expected.value).to(actual.device)
    scores = expected.scores.value.to(actual.device, torch.float64)
    magnitude = expected.scores.magnitude.to(scores).expand(scores.shape).where(scores.isfinite(), 0)
    if not bool((magnitude.isfinite() & (magnitude >= 0)).all()):
        raise ValueError(f"the reference gave the scores of {name} a magnitude that is NaN, infinite or negative")
    rounding = Rounding(expected.precision or torch.float32, expected.scores.terms)
    roundoff = (rounding.unit * (magnitude + rounding.floor + expected.scores.floor)).where(magnitude > 0, 0)
    if isinstance(choice, TopK):
        errors, flaws = _top_k(name, choice, actual.dtype == torch.bool, got, want, scores, roundoff, limits["max"])
        return _comparison(name, got, want, errors, flaws, limits)
    if scores.shape != got.shape:
        raise ValueError(f"the scores of {name} have shape {tuple(scores.shape)}, but {name} has {tuple(got.shape)}")
    if isinstance(choice, Threshold):
        distance, flaws = scores.abs(), {"neither 0 nor 1": (got != 0) & (got != 1)}
    else:
        distance, flaws = ((got - scores).abs() - 0.5).clamp(min=0), {}
    errors = (distance / roundoff).nan_to_num(math.inf, math.inf).where((got != want) & (distance > 0), 0)
    return _comparison(name, got, want, errors, flaws, limits)


def _top_k(
    name: str, choice: TopK, is_mask: bool, got: Tensor, want: Tensor, scores: Tensor, roundoff: Tensor, limit: float
) -> tuple[Tensor, Flaws]:
    shape, dropped = got.shape, got.dim() == scores.dim() - 1
    got, want = ((x.unsqueeze(choice.dim) if dropped else x).movedim(choice.dim, -1) for x in (got, want))
    scores, roundoff = (x.movedim(choice.dim, -1) for x in (scores if choice.largest else -scores, roundoff))
    if got.shape[:-1] != scores.shape[:-1] or (is_mask and got.shape != scores.shape):
        raise ValueError(f"the scores of {name} must have its shape {tuple(shape)}, except along axis {choice.dim}")
    # A last candidate that nobody wants stands for padding, and for indices that name no other.
    scores, roundoff = (torch.nn.functional.pad(x, (0, 1), value=v) for x, v in ((scores, -math.inf), (roundoff, 0)))
    count = scores.shape[-1] - 1
    if is_mask:
        index = torch.arange(count, device=got.device).where(got != 0, count)
        miscounted = ((got != 0).sum(-1, keepdim=True) != (want != 0).sum(-1, keepdim=True)).expand(got.shape)
        flaws = {"in rows with too many or too few choices": miscounted, "neither 0 nor 1": got > 1}
    else:
        padded = got == choice.padding if choice.padding is not None else torch.zeros_like(got, dtype=torch.bool)
        inside = (got >= 0) & (got < count) & ~padded
        index = got.where(inside, count)
        repeated = torch.zeros_like(scores).scatter_add_(-1, index, inside.double()).gather(-1, index) > 1
        flaws = {"out of range": ~inside & ~padded, "chosen twice": repeated & inside}
        if choice.padding is not None:
            flaws["chosen without being a candidate"] = inside & (scores.gather(-1, index) == -math.inf)

    def behind(rival: Tensor) -> Tensor:
        lead = scores.gather(-1, rival) - scores.gather(-1, index)
        return (lead / (roundoff.gather(-1, rival) + roundoff.gather(-1, index))).where(lead > 0, 0)

    # If a choice can beat the rival whose score is surely highest, it can beat them all.
    at_least = scores - limit * roundoff
    errors = behind(at_least.scatter(-1, index, -math.inf).argmax(-1, keepdim=True).expand(index.shape))
    errors = errors.where(at_least.scatter(-1, index, -math.inf).amax(-1, keepdim=True) > -math.inf, 0)
    if is_mask:
        errors = errors.where(got != 0, 0)
    elif choice.ordered and index.numel():
        later = at_least.gather(-1, index).flip(-1).cummax(-1).indices.flip(-1)
        errors = errors.maximum(behind(index.flip(-1).gather(-1, later)))
    ranked = ~scores.isnan().any(-1, keepdim=True)

    def restored(tensor: Tensor) -> Tensor:
        return tensor.movedim(-1, choice.dim).reshape(shape)

    return restored(errors.where(ranked, 0)), {what: restored(where & ranked) for what, where in flaws.items()}


def _numbers(tensor: Tensor) -> Tensor:
    """Returns the values in 64 bits. Booleans are read as bytes, since one that was never written isn't 0 or 1."""
    if tensor.is_floating_point():
        return tensor.double()
    return (tensor.view(torch.uint8) if tensor.dtype == torch.bool else tensor).long()


def _comparison(name: str, got: Tensor, want: Tensor, errors: Tensor, flaws: Flaws, limits: Limits) -> Comparison:
    flaws = {**flaws, "wrong by more than the rounding of the scores": errors > limits["max"]}
    sums, flawed = [], torch.zeros_like(got, dtype=torch.bool)
    for where in flaws.values():
        sums.append((where & ~flawed).sum(dtype=torch.float64))
        flawed = flawed | where
    excess = (errors / limits["max"]).where(errors != 0, 0).masked_fill(flawed, math.inf)
    *counts, largest = torch.stack([*sums, largest_of(errors)]).tolist()
    found = [f"{count:,.0f} {what}" for what, count in zip(flaws, counts, strict=True) if count]
    worst = HUGE if found else largest
    return Comparison(got, want, lambda: excess, [Measure(name, "max", worst, limits["max"])], "; ".join(found))
