"""Runs a numbered draw within the implementation's limits, and turns a failure into a small case and a command."""

import contextlib
import contextvars
import copy
import dataclasses
import functools
import random
import shlex
import time
import traceback
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import NoReturn

import pytest
import torch

from kernelgate.checks import RunContext, drawn
from kernelgate.domain import Point
from kernelgate.errors import Fault, Unsupported
from kernelgate.isolation.sidecar import Sidecar
from kernelgate.records import Record
from kernelgate.runtime import devices
from kernelgate.search import notation, shrinking
from kernelgate.search.drawing import CPU_BUDGET, Space
from kernelgate.search.limits import limits_of
from kernelgate.search.notation import Calling
from kernelgate.suite import Location, Suite, implementations
from kernelgate.suite.tolerances import dtype_name
from kernelgate.trial import Trial, explaining

_SHRINKING_CALLS = {"cuda": 600, "cpu": 150}
# Each crash costs a new process. This bounds how small the case gets, and never the verdict.
_SHRINKING_SECONDS = 90


@dataclass(frozen=True)
class Drawn:
    point: Point
    way: Calling


def plain_command(dtype: torch.dtype, case: str, way: str, start: str = "pytest") -> str:
    return f"{start} {shlex.join([f'--dtype={dtype_name(str(dtype))}', f'--case={case}', f'--calling={way}'])}"


@dataclass(frozen=True)
class Reporter:
    """What the search needs of whoever runs it."""

    announce: Callable[[Drawn, Callable[[], str]], None] = lambda draw, text: None
    """Told before each call, in case it ends the process."""
    command: Callable[[torch.dtype, str, str], str] = plain_command
    """Spells the command for a dtype, a case and a way of calling."""
    shrinks: bool = True
    make_room: Callable[[], None] = lambda: None
    """Waits until the run's other tests hold none of the GPU's memory."""
    kept_bytes: float = 1.5 * 2**30
    """Of GPU memory between draws. A dozen processes that each kept that of their largest would fill any card."""


REPORTER = contextvars.ContextVar("reporter", default=Reporter())  # noqa: B039


@dataclass(frozen=True)
class Target:
    """All that another process needs to make the same trial."""

    where: Location
    kernel: str
    impl: str
    dtype: str
    device: str
    worker: int = 0

    @functools.cache  # noqa: B019
    def load(self) -> tuple[Trial, "_Context"]:
        device = _activated(self.device, self.worker)
        suite = self.where.load(self.kernel)
        impl = implementations.load(suite.specs[self.kernel], self.impl)
        return Trial.of(suite, self.kernel, impl, getattr(torch, self.dtype), device, "search"), _Context(suite)


@dataclass
class _Context:
    suite: Suite
    sidecar: Sidecar = dataclasses.field(default_factory=lambda: Sidecar(_SHRINKING_SECONDS))


@functools.cache
def _activated(kind: str, worker: int) -> torch.device:
    device = devices.activate(kind, worker)
    torch.set_num_threads(1)
    if kind == "cpu":
        from kernelgate.runtime import launches  # Imports Triton, which had to wait for the choice of device.

        launches.stand_in_timer(run=False).__enter__()
    return device


def run_draw(trial: Trial, context: RunContext, seed: int, budget: float) -> None:
    """Raises Unsupported if the implementation takes nothing in this dtype."""
    for candidate in _candidates(trial, seed, budget):
        try:
            if _attempt_with_room(trial, context, candidate):
                trial.record.draws += 1
                return
        except (Unsupported, pytest.skip.Exception):
            continue
        except torch.OutOfMemoryError:
            trial.record.skip_cause = "memory"
            return trial.record.note("some draws didn't fit in the GPU's memory")
        except Exception as error:
            _raise_shrunk(trial, context, candidate, error)
    raise Unsupported("it declined every case that was tried")


def _candidates(trial: Trial, seed: int, budget: float) -> Iterator[Drawn]:
    """The draw, and then what is left of it as the implementation declines its case, its layouts or its check."""
    space, chance = Space(trial.spec, trial.dtype), random.Random(seed)
    wish = space.draw(chance, budget)
    way = drawn.choose_calling(trial, space.case(wish), chance)
    yield Drawn(wish, way)
    point = limits_of(trial).nearest(wish, chance, budget) if trial.impl.partial else wish
    if point is None:
        return
    ways = [way, dataclasses.replace(way, layouts={}), Calling()]
    for other in {str(other): other for other in ways}.values():
        if (point, other) != (wish, way):
            yield Drawn(point, other)


def _attempt_with_room(trial: Trial, context: RunContext, draw: Drawn) -> bool:
    """Which draws run must not depend on the large test that another worker happens to be in."""
    with contextlib.suppress(torch.OutOfMemoryError):
        return _attempt(trial, context, draw)
    REPORTER.get().make_room()
    return _attempt(trial, context, draw)


def _attempt(trial: Trial, context: RunContext, draw: Drawn) -> bool:
    REPORTER.get().announce(draw, lambda: account(trial, draw, draw))
    if trial.transcript:
        trial.transcript.clear()
    ran = drawn.run(trial, Space(trial.spec, trial.dtype).case(draw.point), draw.way, context)
    if trial.device.type == "cuda":
        # An illegal address must be charged to this draw, and not to the next.
        torch.cuda.synchronize()
        if torch.cuda.memory_reserved() > REPORTER.get().kept_bytes:
            torch.cuda.empty_cache()
    return ran


def context_is_lost(device: torch.device) -> bool:
    try:
        if device.type == "cuda":
            torch.cuda.synchronize()
    except RuntimeError:
        return True
    return False


def description(trial: Trial, draw: Drawn) -> str:
    space = Space(trial.spec, trial.dtype)
    case = space.case(draw.point)
    large = space.cost(draw.point) > 16 * CPU_BUDGET
    pasted = dataclasses.replace(case, probe=draw.way != Calling() and not large, gpu_only=large)
    command = REPORTER.get().command(trial.dtype, notation.written(case.params), str(draw.way))
    return f"    {notation.source(pasted)},\nthis case alone: {command}"


def _raise_shrunk(trial: Trial, context: RunContext, draw: Drawn, error: Exception) -> NoReturn:
    """Raises the error of the smallest failing case, with what repeats it."""
    traceback.clear_frames(error.__traceback__)
    small, reporter = draw, REPORTER.get()
    if reporter.shrinks and context_is_lost(trial.device):
        dtype, worker = dtype_name(str(trial.dtype)), trial.device.index or 0
        target = Target(context.suite.location, trial.spec.name, trial.impl.request, dtype, "cuda", worker)
        small = shrink_elsewhere(trial, target, draw, reporter)
    elif reporter.shrinks:
        smaller = _shrunk(trial, draw, lambda other: _error_of(_unrecorded(trial), context, other) is not None)
        # Once more, so that the heat maps and any saved tensors are those of the small case.
        heat_maps, trial.record.heat_maps = trial.record.heat_maps, []
        transcript = copy.copy(trial.transcript)
        if not context_is_lost(trial.device) and (again := _error_of(trial, context, smaller)):
            small, error = smaller, again
        else:
            trial.record.heat_maps, trial.transcript = heat_maps, transcript
    with explaining(account(trial, draw, small)):
        raise error from None


def account(trial: Trial, draw: Drawn, small: Drawn) -> str:
    """What comes before the cause in a failure's message."""
    large = notation.written(Space(trial.spec, trial.dtype).case(draw.point).params)
    heading = "a drawn case fails" if small.point == draw.point else f"a drawn case fails, shrunk from {large} to"
    return f"{heading}:\n{description(trial, small)}\ncalled as {small.way}"


def _unrecorded(trial: Trial) -> Trial:
    return dataclasses.replace(trial, record=Record("", trial.spec.name, "search"), transcript=None)


def _error_of(trial: Trial, context: RunContext, draw: Drawn) -> Exception | None:
    try:
        _attempt(trial, context, draw)
    except (Unsupported, pytest.skip.Exception, torch.OutOfMemoryError):
        return None
    except Exception as error:
        traceback.clear_frames(error.__traceback__)
        return error
    return None


def _shrunk(trial: Trial, draw: Drawn, fails: Callable[[Drawn], bool], lost: Callable[[], bool] | None = None) -> Drawn:
    """The way of calling first, since a plain call is the cheapest, and then the case."""
    space, left = Space(trial.spec, trial.dtype), _SHRINKING_CALLS[trial.device.type]
    deadline, budget = time.monotonic() + _SHRINKING_SECONDS, max(space.cost(draw.point), CPU_BUDGET)

    def go_on() -> bool:
        return left > 0 and time.monotonic() < deadline and not (lost or (lambda: context_is_lost(trial.device)))()

    def still_fails(other: Drawn) -> bool:
        nonlocal left
        left -= 1
        # Leaving a parameter out can make a case larger, as when a length then follows another.
        return space.cost(other.point) <= budget and fails(other)

    way = draw.way
    for simpler in (Calling(), Calling(layouts=way.layouts), Calling(way.check, way.label)):
        if simpler != way and go_on() and still_fails(Drawn(draw.point, simpler)):
            way = simpler
            break
    for name in way.layouts if len(way.layouts) > 1 else ():
        fewer = dataclasses.replace(way, layouts={key: value for key, value in way.layouts.items() if key != name})
        if go_on() and still_fails(Drawn(draw.point, fewer)):
            way = fewer
    return Drawn(shrinking.shrink(space.domain, draw.point, lambda point: still_fails(Drawn(point, way)), go_on), way)


def shrink_elsewhere(trial: Trial, target: Target, draw: Drawn, reporter: Reporter) -> Drawn:
    """For a failure that ends its process or its CUDA context."""
    with contextlib.closing(Sidecar(_SHRINKING_SECONDS)) as sidecar:

        def fails(other: Drawn) -> bool:
            try:
                return sidecar.call(_fails, target, other)
            except Fault:
                sidecar.close()
                return True

        small = _shrunk(trial, draw, fails, lost=lambda: False)
    reporter.announce(small, lambda: account(trial, draw, small))
    return small


def _fails(target: Target, draw: Drawn) -> bool:
    trial, context = target.load()
    error = _error_of(_unrecorded(trial), context, draw)
    if context_is_lost(trial.device):
        raise Fault("the CUDA context is lost")
    return error is not None
