"""Correct kernels of every kind, with faults planted in them: the measure of `assert_correct`'s default magnitudes.

`python -m tests.harness.corpus --help` runs it. Each group is a module with a function `cases()`.
"""

import importlib
import importlib.util
import zlib
from collections.abc import Callable
from dataclasses import dataclass, field

import torch

BF16, FP16, FP32 = DTYPES = (torch.bfloat16, torch.float16, torch.float32)

GROUPS = {
    "opinfo": ["expecttest"],
    "authors": [],
    "models": ["transformers"],
    "liger": ["liger_kernel"],
    "fla": ["fla", "einops"],
}
"""Each group's module, with the packages that it needs."""


@dataclass
class Problem:
    """The arguments of an `assert_correct` that must pass, and `wrong` kernels that must fail, by their faults."""

    kernel: Callable
    reference: Callable
    args: tuple
    kwargs: dict = field(default_factory=dict)
    options: dict = field(default_factory=dict)
    wrong: dict = field(default_factory=dict)


class Unavailable(Exception):
    """The case can't be made on this device."""


class Random:
    """Makes tensors that are the same on every device. Floating-point ones require a gradient, unless told not to."""

    def __init__(self, dtype, device):
        self.dtype, self.device = dtype, torch.device(device)

    def of(self, values, dtype=None, grad=True):
        if not (values.is_floating_point() or values.is_complex()):
            return values.to(self.device, dtype)
        dtype = dtype or (values.dtype if values.is_complex() else self.dtype)
        return values.to(self.device, dtype).requires_grad_(grad)

    def __call__(self, *shape, mean=0.0, std=1.0, dtype=None, grad=True):
        return self.of(torch.randn(shape) * std + mean, dtype, grad)

    def integers(self, high, *shape):
        return self.of(torch.randint(high, shape))


@dataclass(frozen=True)
class Case:
    """A problem by name. `make` takes a `Random`."""

    group: str
    name: str
    dtype: torch.dtype
    make: Callable

    @property
    def id(self):
        return f"{self.group}/{self.name}/{str(self.dtype).removeprefix('torch.')}"

    @property
    def held_out(self):
        """A third of the kernels, in all their dtypes, which the rule isn't tuned on."""
        return zlib.crc32(self.name.partition("-")[0].encode()) % 3 == 0

    def problem(self, device, seed):
        torch.manual_seed(zlib.crc32(f"{self.id}/{seed}".encode()))
        return self.make(Random(self.dtype, device))


class Registry(list):
    """The cases of one group."""

    def __init__(self, group):
        self.group = group

    def add(self, name, make, dtypes=DTYPES):
        self.extend(Case(self.group, name, dtype, make) for dtype in dtypes)

    def __call__(self, *dtypes, **variants):
        """Decorates a function that makes a problem. Each of `variants` names further arguments for it."""

        def register(make):
            for label, more in (variants or {"": ()}).items():
                name = "-".join(filter(None, [make.__name__, label]))
                self.add(name, lambda random, more=more: make(random, *more), dtypes or DTYPES)

        return register


def missing(group):
    """The packages that a group needs and that aren't installed."""
    return [name for name in GROUPS[group] if importlib.util.find_spec(name) is None]


def cases_of(group):
    return importlib.import_module(f"{__name__}.{group}").CASES
