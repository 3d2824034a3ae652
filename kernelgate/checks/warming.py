"""Makes a test's calls in a spare process, which only compiles them, so that the test finds its kernels on disk."""

import contextlib
import dataclasses
import importlib
import os
from collections.abc import Callable
from pathlib import Path
from typing import NoReturn
from unittest import mock

import pytest
import torch

from kernelgate import draw
from kernelgate.checks import Subject, all_checks, search, searching
from kernelgate.checks.searching import Reporter, Target
from kernelgate.errors import Fault
from kernelgate.numerics import fetching
from kernelgate.trial import Trial

_LOWEST_PRIORITY = 19


@dataclasses.dataclass(frozen=True)
class Job:
    target: Target
    check: str
    variant: str
    first_dtype: bool
    seed: int


class _Compiled(Exception):
    """The calls have been made, and the reference would come next."""


def _skip(*_: object, **__: object) -> None:
    """The check goes on to its next call."""


def _none_marked(*_: object) -> Callable[[], list[object]]:
    return list


def _stop(*_: object, **__: object) -> NoReturn:
    raise _Compiled


def prepare(target: Target) -> None:
    """All that a new process has to do before its first job."""
    os.environ.setdefault("TORCHINDUCTOR_COMPILE_THREADS", "1")
    os.setpriority(os.PRIO_PROCESS, 0, _LOWEST_PRIORITY)
    target.load()
    # The first call of an operator would.
    importlib.import_module("torch._dynamo")


def warm(job: Job, claims: Path) -> None:
    """Raises Fault if this process can't go on. Any other error is left for the test itself to meet."""
    prepare(job.target)
    trial, context = job.target.load()
    from kernelgate.runtime import launches  # Imports Triton, which had to wait for the choice of device.

    check = next(check for check in all_checks() if check.name == job.check)
    variants = check.variants(Subject(trial.spec, trial.impl, trial.dtype, job.first_dtype))
    variant = next(variant for variant in variants if variant.id == job.variant)
    trial = dataclasses.replace(trial, seed=draw.stable_seed(trial.spec.name, variant.case.id, job.seed))
    searching.REPORTER.set(Reporter(shrinks=False))
    quietly = contextlib.suppress(Exception, pytest.skip.Exception)
    with (
        launches.tuning_afresh(),
        launches.compiling_once(claims),
        mock.patch.multiple(Trial, assess=_skip, expect=_stop),
        # Any values will do, and nothing needs to wait for the GPU.
        mock.patch.object(draw, "_DRAWN_ON_HOST", 0),
        mock.patch.object(fetching, "marked", _none_marked),
    ):
        if check.function is search.search:
            # A worker that has begun this test is met halfway.
            for seed, budget in reversed(search.draws_of(trial, context)):
                with quietly:
                    searching.run_draw(trial, context, seed, budget)
        else:
            with quietly:
                check.run(trial, variant, context)
    if searching.context_is_lost(trial.device):
        raise Fault("the CUDA context is lost")
    torch.cuda.empty_cache()
