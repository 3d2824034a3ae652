"""What runs in each process of a campaign. It may die at any moment, so it notes each call before it makes it."""

import dataclasses
import functools
import pickle
import time
import traceback
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

import torch

from kernelgate.checks import searching
from kernelgate.checks.searching import Drawn, Reporter, Target
from kernelgate.draw import stable_seed
from kernelgate.errors import Fault, SetupError, Unsupported, suggest
from kernelgate.records import Record
from kernelgate.runtime import devices
from kernelgate.search import notation
from kernelgate.search.drawing import CPU_BUDGET, GPU_BUDGET, Space
from kernelgate.suite import Location, implementations
from kernelgate.suite import load as load_suite
from kernelgate.suite.tolerances import dtype_name
from kernelgate.trial import Trial

# Now and then the interpreter gets a long input, though that takes it many seconds.
_LONG_ON_A_CPU, _LONG_EVERY = 2**22, 10


@dataclass(frozen=True)
class Job:
    target: Target
    seed: int
    number: int
    without: tuple[str, ...]
    """Ways of calling that are left out."""
    command: str
    """Starts a run of pytest on this target."""
    note: Path
    """Where the call in progress is written."""


@dataclass(frozen=True)
class Survey:
    targets: list[Target]
    environment: dict[str, str]
    not_covered: list[str]


def survey(where: Location, kernels: list[str], impls: list[str], dtypes: list[str], device: str | None) -> Survey:
    """Checks the options, and lists what is to be searched."""
    kind = devices.choose(device)
    environment = devices.environment(devices.activate(kind))
    suite = load_suite(where.root, where.table_path, kernels)
    specs = [spec for spec in suite.specs.values() if spec.domain]
    not_covered = [
        f"{name} wasn't searched: its spec declares no domain" for name, spec in suite.specs.items() if not spec.domain
    ]
    if not specs:
        raise SetupError(f"there is nothing to search: no domain is declared for {', '.join(suite.specs)}")
    chosen = implementations.requested(specs, impls, kind == "cuda")
    for spec in [] if impls else specs:
        found, absent = implementations.installed(spec, spec.backends)
        every = [implementations.public(spec), *found]
        chosen[spec.name] = [
            each for each in every if kind == "cuda" or not (each.declared.gpu_only or each.dispatcher)
        ]
        not_covered += absent
    known = list(dict.fromkeys(dtype for kernel in chosen for dtype in suite.rows(kernel)))
    for name in set(map(dtype_name, dtypes)).difference(known):
        raise SetupError(f"--dtype {name}: the table has no such row; {suggest(name, known)}")
    targets = [
        Target(where, kernel, impl.request, dtype, kind)
        for kernel, found in chosen.items()
        for impl in found
        for dtype in suite.rows(kernel)
        if not dtypes or dtype in map(dtype_name, dtypes)
    ]
    return Survey(targets, environment, not_covered)


def _trial(job: Job) -> Trial:
    trial = job.target.load()[0]
    record = Record("", trial.spec.name, "search", trial.impl.name, job.target.dtype, device=devices.name(trial.device))
    waives = {**trial.impl.declared.waives, **dict.fromkeys(job.without, "--without")}
    impl = dataclasses.replace(trial.impl, declared=dataclasses.replace(trial.impl.declared, waives=waives))
    return dataclasses.replace(trial, impl=impl, record=record)


def _reporter(job: Job, trial: Trial) -> Reporter:
    def announce(draw: Drawn, _: Callable[[], str]) -> None:
        params = Space(trial.spec, trial.dtype).domain.params_at(draw.point)
        if not trial.record.heat_maps:
            trial.record.variant = f"{notation.written(params)} {draw.way}"
        job.note.write_bytes(pickle.dumps(draw))

    return Reporter(announce, functools.partial(searching.plain_command, start=job.command))


def draw(job: Job) -> tuple[Record, int]:
    """Its record, and the most bytes that it held on the GPU."""
    trial = _trial(job)
    record, on_gpu = trial.record, trial.device.type == "cuda"
    seed = stable_seed(job.seed, job.number)
    on_a_cpu = 4 * CPU_BUDGET if seed % _LONG_EVERY else _LONG_ON_A_CPU
    searching.REPORTER.set(_reporter(job, trial))
    if on_gpu:
        torch.cuda.reset_peak_memory_stats()
    began = time.monotonic()
    try:
        searching.run_draw(trial, job.target.load()[1], seed, GPU_BUDGET if on_gpu else on_a_cpu)
    except Unsupported as reason:
        record.outcome, record.message = "unsupported", str(reason)
    except SetupError:
        raise
    except Fault as fault:
        record.outcome, record.message = "failed", str(fault)
    except Exception as error:
        record.outcome, record.message = "failed", "".join(traceback.format_exception(error, limit=-3)).strip()
    record.seconds = time.monotonic() - began
    return record, torch.cuda.max_memory_allocated() if on_gpu else 0


def explain_death(job: Job, cause: str) -> Record:
    """In a new process, after the one that had this job is gone."""
    trial = _trial(job)
    trial.record.outcome, trial.record.message = "failed", cause
    if job.note.exists():
        large, reporter = pickle.loads(job.note.read_bytes()), _reporter(job, trial)
        searching.REPORTER.set(reporter)
        small = searching.shrink_elsewhere(trial, job.target, large, reporter)
        trial.record.message = f"{searching.account(trial, large, small)}:\n{cause}"
    return trial.record
