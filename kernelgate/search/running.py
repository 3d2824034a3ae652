"""Runs draws within an implementation's limits, and turns a failure into a small case and a command that repeats it."""

import contextlib
import contextvars
import copy
import dataclasses
import itertools
import random
import shlex
import time
import traceback
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import NoReturn

import pytest
import torch

from kernelgate.domain import Point
from kernelgate.errors import Fault, Unsupported
from kernelgate.isolation.sidecar import Sidecar
from kernelgate.records import Record
from kernelgate.runtime.loading import Target
from kernelgate.search import modes, notation, shrinking
from kernelgate.search.drawing import CPU_BUDGET, Space
from kernelgate.search.limits import limits_of
from kernelgate.search.notation import CallingMode
from kernelgate.suite import Location
from kernelgate.suite.tolerances import dtype_name
from kernelgate.trial import Trial, explaining

_SHRINKING_CALLS = {"cuda": 600, "cpu": 150}
# Each crash costs a new process. This bounds how small the case gets, and never the verdict.
_SHRINKING_SECONDS = 90
# Between draws. A dozen processes that each kept the memory of their largest draw would fill any card.
_MOST_CACHED_BYTES = 1.5 * 2**30
_MOST_SUBSETS = 32


@dataclass(frozen=True)
class Drawn:
    """One draw: a point of the domain, and how it is called."""

    point: Point
    mode: CallingMode


def plain_command(dtype: str, case: str, mode: str, start: str = "pytest") -> str:
    """The command `start`, with the options that select one draw."""
    return f"{start} {shlex.join([f'--dtype={dtype}', f'--case={case}', f'--calling={mode}'])}"


@dataclass(frozen=True)
class Host:
    """What the search needs from whatever runs it: pytest or `kernelgate fuzz`."""

    announce: Callable[[Drawn, str], None] = lambda draw, description: None
    """Called before each draw is run, in case it ends the process."""
    command: Callable[[str, str, str], str] = plain_command
    """Returns the command that repeats a draw, given its dtype, case and calling mode."""
    shrinks: bool = True
    retries_out_of_memory: bool = False
    """Whether the host starts the test again if the GPU is full. Otherwise the draw is left out, with a note."""


HOST = contextvars.ContextVar("host", default=Host())  # noqa: B039


def device_error(device: torch.device) -> str:
    """Returns the error, such as an illegal address, that has made `device` unusable in this process, if any has."""
    try:
        if device.type == "cuda":
            torch.cuda.synchronize()
    except RuntimeError as error:
        return str(error).splitlines()[0]
    return ""


@dataclass(frozen=True)
class Search:
    """Runs draws on one trial, whose suite lies at `where`."""

    trial: Trial
    where: Location
    find_variants: modes.FindVariants

    @property
    def space(self) -> Space:
        return Space(self.trial.spec, self.trial.dtype)

    def run_random(self, seed: int, budget: float) -> None:
        """Makes the draw that `seed` gives, at a cost of at most `budget`, and runs it."""
        chance = random.Random(seed)
        point = self.space.draw(chance, budget)
        mode = modes.choose(self.trial, self.space.case(point), chance, self.find_variants)
        fallbacks = [dataclasses.replace(mode, layouts={}), CallingMode()]
        self._run_first_accepted(self._candidates(Drawn(point, mode), fallbacks, chance, budget))

    def run_fixed(self, point: Point, layouts: dict[str, str], budget: float) -> None:
        """Runs the strict check on `point`, with as many of the `layouts` as the implementation accepts."""
        subsets = (itertools.combinations(layouts.items(), count) for count in reversed(range(1, len(layouts))))
        fewer = itertools.islice(itertools.chain.from_iterable(subsets), _MOST_SUBSETS)
        fallbacks = [*(CallingMode(layouts=dict(subset)) for subset in fewer), CallingMode()]
        draw = Drawn(point, CallingMode(layouts=layouts))
        self._run_first_accepted(self._candidates(draw, fallbacks, random.Random(0), budget))

    def _candidates(
        self, draw: Drawn, fallbacks: list[CallingMode], chance: random.Random, budget: float
    ) -> Iterator[Drawn]:
        """The draw, and then the nearest point that the implementation accepts, in ever plainer calling modes."""
        yield draw
        point = limits_of(self.trial).nearest(draw.point, chance, budget) if self.trial.impl.partial else draw.point
        if point is not None:
            distinct = {str(mode): mode for mode in (draw.mode, *fallbacks)}.values()
            yield from (Drawn(point, mode) for mode in distinct if Drawn(point, mode) != draw)

    def _run_first_accepted(self, candidates: Iterator[Drawn]) -> None:
        record = self.trial.record
        for draw in candidates:
            try:
                if self._attempt(draw):
                    record.draws += 1
                    return
            except (Unsupported, pytest.skip.Exception):
                continue
            except torch.OutOfMemoryError:
                if HOST.get().retries_out_of_memory:
                    raise
                record.skip_cause = "memory"
                return record.note("some draws didn't fit in the GPU's memory")
            except Exception as error:
                self._raise_shrunk(draw, error)
        raise Unsupported("it declined every case that was tried")

    def _attempt(self, draw: Drawn) -> bool:
        trial = self.trial
        HOST.get().announce(draw, self.describe(draw, draw))
        if trial.transcript:
            trial.transcript.clear()
        ran = modes.run(trial, self.space.case(draw.point), draw.mode, self.find_variants)
        if trial.device.type == "cuda":
            # An illegal address must be charged to this draw, and not to the next.
            torch.cuda.synchronize()
            if torch.cuda.memory_reserved() > _MOST_CACHED_BYTES:
                torch.cuda.empty_cache()
        return ran

    def _error_of(self, draw: Drawn) -> Exception | None:
        try:
            self._attempt(draw)
        except (Unsupported, pytest.skip.Exception, torch.OutOfMemoryError):
            return None
        except Exception as error:
            traceback.clear_frames(error.__traceback__)
            return error
        return None

    def describe(self, draw: Drawn, small: Drawn) -> str:
        """The start of the message about a failed `draw`, which was shrunk to `small`."""
        case, large = self.space.case(small.point), self.space.cost(small.point) > 16 * CPU_BUDGET
        pasted = dataclasses.replace(case, probe=small.mode != CallingMode() and not large, gpu_only=large)
        command = HOST.get().command(dtype_name(self.trial.dtype), notation.written(case.params), str(small.mode))
        heading = "a drawn case fails"
        if small.point != draw.point:
            heading += f", shrunk from {notation.written(self.space.case(draw.point).params)} to"
        return f"{heading}:\n    {notation.source(pasted)},\nthis case alone: {command}\ncalled as {small.mode}"

    def _raise_shrunk(self, draw: Drawn, error: Exception) -> NoReturn:
        """Raises the error of the smallest failing case, with the command that repeats it."""
        traceback.clear_frames(error.__traceback__)
        trial, small = self.trial, draw
        if HOST.get().shrinks and device_error(trial.device):
            small = self.shrink_in_sidecar(draw)
        elif HOST.get().shrinks:
            unrecorded = dataclasses.replace(trial, record=Record("", trial.spec.name, "search"), transcript=None)
            error_of = dataclasses.replace(self, trial=unrecorded)._error_of
            smaller = self._shrink(draw, lambda each: error_of(each) is not None, lambda: device_error(trial.device))
            # Once more, so that the heat maps and any saved tensors are those of the small case.
            heat_maps, trial.record.heat_maps = trial.record.heat_maps, []
            transcript = copy.copy(trial.transcript)
            if not device_error(trial.device) and (again := self._error_of(smaller)):
                small, error = smaller, again
            else:
                trial.record.heat_maps, trial.transcript = heat_maps, transcript
        with explaining(self.describe(draw, small)):
            raise error from None

    def _shrink(self, draw: Drawn, fails: Callable[[Drawn], bool], must_stop: Callable[[], object]) -> Drawn:
        """Simplifies the calling mode first, since a plain call is the cheapest, and then the case."""
        space, calls_left = self.space, _SHRINKING_CALLS[self.trial.device.type]
        deadline, budget = time.monotonic() + _SHRINKING_SECONDS, max(space.cost(draw.point), CPU_BUDGET)

        def go_on() -> bool:
            return calls_left > 0 and time.monotonic() < deadline and not must_stop()

        def still_fails(point: Point, mode: CallingMode) -> bool:
            nonlocal calls_left
            calls_left -= 1
            # Leaving a parameter out can make a case larger, as when a length then follows another.
            return space.cost(point) <= budget and fails(Drawn(point, mode))

        mode = draw.mode
        for simpler in (CallingMode(), CallingMode(layouts=mode.layouts), CallingMode(mode.check, mode.label)):
            if simpler != mode and go_on() and still_fails(draw.point, simpler):
                mode = simpler
                break
        for name in mode.layouts if len(mode.layouts) > 1 else ():
            fewer = dataclasses.replace(mode, layouts={key: each for key, each in mode.layouts.items() if key != name})
            if go_on() and still_fails(draw.point, fewer):
                mode = fewer
        return Drawn(shrinking.shrink(space.domain, draw.point, lambda point: still_fails(point, mode), go_on), mode)

    def shrink_in_sidecar(self, draw: Drawn) -> Drawn:
        """Shrinks a `draw` whose failure ends its process or its CUDA context."""
        trial, device = self.trial, self.trial.device
        names = trial.spec.name, trial.impl.request, dtype_name(trial.dtype), device.type
        target = Target(self.where, *names, worker=device.index or 0)
        with contextlib.closing(Sidecar(_SHRINKING_SECONDS)) as sidecar:

            def fails(other: Drawn) -> bool:
                try:
                    return sidecar.call(_fails, target, self.find_variants, other)
                except Fault:
                    sidecar.close()
                    return True

            small = self._shrink(draw, fails, must_stop=lambda: False)
        HOST.get().announce(small, self.describe(draw, small))
        return small


def _fails(target: Target, find_variants: modes.FindVariants, draw: Drawn) -> bool:
    """Runs in the sidecar."""
    trial = target.trial("search")
    error = Search(trial, target.where, find_variants)._error_of(draw)
    if device_error(trial.device):
        raise Fault("the CUDA context is lost")
    return error is not None
