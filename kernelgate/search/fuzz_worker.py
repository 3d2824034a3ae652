"""What runs in each process of `kernelgate fuzz`. It may die at any moment, so it notes each call before making it."""

import dataclasses
import functools
import pickle
import time
import traceback
from dataclasses import dataclass
from pathlib import Path

import torch

from kernelgate.draw import stable_seed
from kernelgate.errors import Fault, SetupError, Unsupported
from kernelgate.records import Record
from kernelgate.runtime import devices, loading
from kernelgate.runtime.loading import Target
from kernelgate.search import notation, running
from kernelgate.search.drawing import CPU_BUDGET, GPU_BUDGET
from kernelgate.search.modes import FindVariants
from kernelgate.suite import Location
from kernelgate.suite import load as load_suite
from kernelgate.suite.tolerances import dtype_name

# Now and then the interpreter gets a long input, though that takes it many seconds.
_LONG_ON_A_CPU, _LONG_EVERY = 2**22, 10


@dataclass(frozen=True)
class DrawRequest:
    target: Target
    find_variants: FindVariants
    seed: int
    number: int
    without: tuple[str, ...]
    """Calling modes that are left out."""
    command: str
    """Starts a run of pytest on this target."""
    note: Path
    """Where the call in progress is written."""


def survey(
    where: Location, kernels: list[str], impls: list[str], dtypes: list[str], device: str | None
) -> tuple[list[Target], dict[str, str], list[str]]:
    """Checks the command's options. Returns what to search, the run's environment, and notes on what is left out."""
    kind = devices.choose(device)
    environment = devices.environment(devices.activate(kind))
    suite = load_suite(where.root, where.table_path, kernels)
    if not (specs := {name: spec for name, spec in suite.specs.items() if spec.domain}):
        raise SetupError(f"there is nothing to search: no domain is declared for {', '.join(suite.specs)}")
    not_covered = [f"{name} wasn't searched: its spec declares no domain" for name in suite.specs if name not in specs]
    chosen, absent = loading.select(dataclasses.replace(suite, specs=specs), impls, dtypes, kind == "cuda")
    targets = [
        Target(where, kernel, impl.request, dtype, kind)
        for kernel, found in chosen.items()
        for impl in found
        if impls or kind == "cuda" or not (impl.declared.gpu_only or impl.dispatcher)
        for dtype in suite.rows(kernel)
        if not dtypes or dtype in map(dtype_name, dtypes)
    ]
    return targets, environment, not_covered + absent


def _search(request: DrawRequest) -> running.Search:
    trial = request.target.trial("search")
    record = trial.record
    record.check, record.device = "search", devices.name(trial.device)
    waives = {**trial.impl.declared.waives, **dict.fromkeys(request.without, "--without")}
    trial.impl = dataclasses.replace(trial.impl, declared=dataclasses.replace(trial.impl.declared, waives=waives))
    search = running.Search(trial, request.target.where, request.find_variants)

    def announce(draw: running.Drawn, _: str) -> None:
        if not record.heat_maps:
            record.variant = f"{notation.written(search.space.domain.params_at(draw.point))} {draw.mode}"
        request.note.write_bytes(pickle.dumps(draw))

    running.HOST.set(running.Host(announce, functools.partial(running.plain_command, start=request.command)))
    return search


def draw(request: DrawRequest) -> tuple[Record, int]:
    """Runs the requested draw. Returns its record, and the most bytes that it held on the GPU."""
    search, seed = _search(request), stable_seed(request.seed, request.number)
    record, on_gpu = search.trial.record, search.trial.device.type == "cuda"
    on_a_cpu = 4 * CPU_BUDGET if seed % _LONG_EVERY else _LONG_ON_A_CPU
    if on_gpu:
        torch.cuda.reset_peak_memory_stats()
    began = time.monotonic()
    try:
        search.run_random(seed, GPU_BUDGET if on_gpu else on_a_cpu)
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


def explain_death(request: DrawRequest, cause: str) -> Record:
    """In a new process, shrinks the draw on which the last one died of `cause`. Returns the failure's record."""
    search = _search(request)
    record = search.trial.record
    record.outcome, record.message = "failed", cause
    if request.note.exists():
        large = pickle.loads(request.note.read_bytes())
        record.message = f"{search.describe(large, search.shrink_in_sidecar(large))}:\n{cause}"
    return record
