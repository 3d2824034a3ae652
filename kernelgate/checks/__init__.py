"""The generic checks that every kernel inherits from its spec.

To add one, add a module to this package that decorates a function with `check`. Nothing else has to change.
"""

import dataclasses
import functools
import importlib
import pkgutil
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any, Protocol

import pytest
import torch

from kernelgate.errors import Unsupported
from kernelgate.isolation.sidecar import Sidecar
from kernelgate.numerics import calling
from kernelgate.search import notation
from kernelgate.search.limits import Limits, limits_of
from kernelgate.spec import Arguments, Case, Spec
from kernelgate.suite import Suite
from kernelgate.suite.implementations import Implementation
from kernelgate.trial import Trial, explaining


class RunContext(Protocol):
    """What a check may ask of the run."""

    suite: Suite
    sidecar: Sidecar


@dataclass(frozen=True)
class Subject:
    """What is being tested: an implementation of a spec in a dtype, which may be the first in the table."""

    spec: Spec
    impl: Implementation
    dtype: torch.dtype
    first_dtype: bool

    def cases(self, wanted: Callable[[Case], bool]) -> list[Case]:
        """Returns the cases in this dtype for which `wanted` is true."""
        return [case for case in self.spec.cases if wanted(case) and self.dtype in (case.dtypes or [self.dtype])]

    @property
    def probes(self) -> list[Case]:
        """The probes in this dtype."""
        return self.cases(lambda case: case.probe)

    @property
    def in_full(self) -> bool:
        """Whether this dtype gets the checks that don't depend on one. An outside kernel may take only one."""
        return self.first_dtype or not self.impl.own

    def meta_inputs(self, case: Case) -> Arguments:
        """Returns the arguments of `case` as meta tensors, which have shapes but take no memory."""
        return self.spec.meta_inputs(self.dtype, case.params)

    def traffic(self, case: Case, backward: bool = False) -> float:
        """Returns about how many bytes the forward or `backward` pass of `case` reads and writes."""
        args = self.meta_inputs(case)
        if self.spec.work:
            return self.spec.work(args, backward).bytes
        return 2 * sum(tensor.nbytes for tensor in calling.tensors(args).values())


@dataclass(frozen=True)
class Variant:
    """One test of a check, which is called as `function(trial, case, **options)`.

    A function with a parameter `context` also gets the run's `RunContext`.
    """

    case: Case
    label: str = ""
    options: Mapping[str, Any] = field(default_factory=dict)
    extra_bytes: int = 0
    """GPU memory that it needs beyond that of the case."""

    @property
    def id(self) -> str:
        """Its part of the test's id."""
        return "-".join(filter(None, [self.case.id, self.label]))


Variants = Callable[[Subject], Iterable[Variant]]

StandIn = Callable[[Limits, Case], Case | None]
"""Finds a case for one that was declined. Probes need none of their own."""


@dataclass(frozen=True)
class Check:
    """A registered check. `check` explains the fields."""

    function: Callable[..., None]
    variants: Variants
    needs: str | None
    interface: bool
    stand_in: StandIn | None = None

    @property
    def name(self) -> str:
        """The name by which tests and waivers know it."""
        return self.function.__name__

    def run(self, trial: Trial, variant: Variant, context: RunContext | None = None) -> None:
        """Does what `call` does. If the implementation declines the case, one that it accepts takes its place."""
        try:
            self.call(trial, variant, context)
        except Unsupported:
            if (case := self._stand_in(trial, variant.case)) is None:
                raise
            trial.record.note("declined cases gave way to the most awkward that it accepts")
            with explaining(f"on {notation.source(case)}, since it declines {variant.case.id}"):
                self.call(trial, dataclasses.replace(variant, case=case), context)

    def call(self, trial: Trial, variant: Variant, context: RunContext | None = None) -> None:
        """Runs one `variant` of the check on `trial`, and passes `context` on if the check takes it."""
        wants_context = "context" in calling.signature(self.function).parameters
        self.function(trial, variant.case, **variant.options, **({"context": context} if wants_context else {}))

    def _stand_in(self, trial: Trial, declined: Case) -> Case | None:
        if trial.spec.domain is None or not (self.stand_in or declined.probe):
            return None
        limits = limits_of(trial)
        # It may have taken the case, and declined what the check did to it.
        if limits.accepts(dict(declined.params)):
            return None
        return self.stand_in(limits, declined) if self.stand_in else limits.most_awkward


def skip_if_waived(trial: Trial, check: str) -> None:
    """Skips the test if `trial` is excused from `check`: a generic check, or a kernel's own test without `test_`."""
    if reason := trial.waives.get(check):
        trial.record.skip_cause = "waived"
        pytest.skip(f"waived: {reason}")


_registered: list[Check] = []


def check(
    variants: Variants, *, needs: str | None = None, interface: bool = False, stand_in: StandIn | None = None
) -> Callable[[Callable[..., None]], Callable[..., None]]:
    """Returns a decorator that registers a check. The check takes a trial, a case, and its variant's options.

    Args:
        variants: lists the check's tests for a subject.
        needs: "cuda" or "cpu", if it runs on only one of them.
        interface: whether it also applies to a public function that merely picks among back ends.
        stand_in: finds a case to run in place of one that the implementation declines.
    """

    def register(function: Callable[..., None]) -> Callable[..., None]:
        _registered.append(Check(function, variants, needs, interface, stand_in))
        return function

    return register


def each_probe(subject: Subject) -> list[Variant]:
    """Returns a variant for each of `subject`'s probes."""
    return [Variant(case) for case in subject.probes]


def first_probe(subject: Subject) -> list[Variant]:
    """Returns the variants of a check that depends on neither `subject`'s shapes nor its dtype."""
    return each_probe(subject)[:1] if subject.in_full else []


def each_probe_of_public_function(subject: Subject) -> list[Variant]:
    """Returns `subject`'s variants of a check that concerns only a suite's own public function, in one dtype."""
    return each_probe(subject) if subject.impl.public and subject.first_dtype else []


@functools.cache
def all_checks() -> list[Check]:
    """Returns every check, with `strict` first: it is the likeliest to fail, and the easiest to read."""
    for module in pkgutil.iter_modules(__path__):
        importlib.import_module(f"{__name__}.{module.name}")
    return sorted(_registered, key=lambda check: (check.name != "strict", check.function.__module__))
