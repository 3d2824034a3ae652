"""Faults that can be planted in any result. Each returns the spoilt values, or None where it would be no fault."""

import torch

from kernelgate import Rounding
from kernelgate.expected import coarsest


def _rms(x):
    return x.square().mean().sqrt()


def scaled(x, dtype, chance):
    return x * (1 + chance.choice([-1, 1]) * chance.uniform(0.01 if x.count_nonzero() >= 256 else 0.025, 0.03))


def one_element(x, dtype, chance):
    at, x = chance.randrange(x.numel()), x.clone()
    x.view(-1)[at] += 0.25 * max(x.view(-1)[at].abs(), _rms(x))
    return x


def dropped_tail(x, dtype, chance):
    if not x.dim():
        return None
    wrong = x.clone()
    tail = wrong.select(chance.randrange(x.dim()), -1)
    return (tail.zero_(), wrong)[1] if tail.abs().max() > 0.25 * _rms(x) else None


def off_by_one(x, dtype, chance):
    wrong = x.roll(1, chance.randrange(x.dim())) if x.dim() else x
    return wrong if _rms(wrong - x) > 0.1 * _rms(x) else None


def one_row_scaled(x, dtype, chance):
    """As a wrong epsilon or a missing term of a row's sum does. The row may be a small one."""
    if x.dim() < 2 or x.shape[-1] < 16:
        return None
    wrong = x.clone()
    row = wrong.view(-1, x.shape[-1])[chance.randrange(x.numel() // x.shape[-1])].mul_(1.15)
    return wrong if _rms(row) > max(1e-3 * _rms(x), 8 * Rounding(dtype).floor) else None


def coarser(x, dtype, chance):
    """A step in the next coarser format: bfloat16 for float16, float16's digits for float32, FP8's for bfloat16."""
    digits = {torch.bfloat16: 4, torch.float16: 8, "tf32": 7, torch.float32: 11, torch.float64: 24}.get(dtype)
    if digits is None or x.count_nonzero() < 64:
        return None
    mantissa, exponent = x.frexp()
    wrong = torch.ldexp((mantissa * 2**digits).round() / 2**digits, exponent)
    return wrong if _rms(wrong - x) > 2**-digits / 8 * _rms(x) else None


def missing_term(x, dtype, chance):
    """Another term, a tenth as large, such as the mean's in a normalisation's gradient."""
    other = x.flatten()[torch.randperm(x.numel(), generator=torch.Generator().manual_seed(0))].view_as(x)
    return x + 0.1 * other if x.numel() >= 16 else None


FAULTS = [scaled, one_element, dropped_tail, off_by_one, one_row_scaled, coarser, missing_term]


def planted(results, working, chance, count):
    """Yields up to `count` times a fault's name, and the results with that fault in one of them.

    `working` is the coarsest format in which the kernel works.
    """
    sound = {name: x for name, x in results.items() if x.is_floating_point() and x.itemsize > 1 and x.numel()}
    # Where all is zero or underflows, or infinite, a change in proportion is none.
    wide = {name: x.double().contiguous() for name, x in sound.items()}
    names = [
        name
        for name, x in wide.items()
        if x.isfinite().all() and _rms(x) > max(1e-6, Rounding(sound[name].dtype).floor)
    ]
    for fault in chance.sample(FAULTS, len(FAULTS)) if names else ():
        name = chance.choice(names)
        if count and (wrong := fault(wide[name], coarsest([sound[name].dtype, working]), chance)) is not None:
            count -= 1
            yield f"{fault.__name__} in {name}", results | {name: wrong.to(sound[name].dtype)}
