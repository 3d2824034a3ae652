"""`--cases`: puts a recording's calls in place of each spec's own cases and benchmarks."""

import pytest

from kernelgate.errors import SetupError
from kernelgate.plugin.context import CONTEXT, Context, as_usage_error
from kernelgate.plugin.settings import Settings
from kernelgate.recording import file
from kernelgate.recording.replay import Replay
from kernelgate.suite.tolerances import dtype_name

# These need the spec's own cases, or change a case's params.
_LEFT_OUT = ("options_varied", "compiles", "refusal", "gradient_contract", "changed_option", "changed_dtype")
_OWN_CASES = (
    "Only recorded calls ran. A run without --cases adds the spec's cases, the search, loose, huge_grid, "
    + ", ".join(_LEFT_OUT)
)


def pytest_configure(config: pytest.Config) -> None:
    context, settings, timing = config.stash[CONTEXT], Settings.of(config), config.option.benchmark_only
    if not (recording := context.recording) or context.remote:
        return
    for kernel in recording.kernels:
        if kernel in context.implementations:
            spec, rows = context.suite.specs[kernel], context.suite.rows(kernel)
            context.replays[kernel] = Replay.of(recording, spec, rows, context.on_gpu, timing, settings.kinds)
            context.absent += context.replays[kernel].gaps
        else:
            count = sum(kind.calls for kind in recording.kinds if kind.kernel == kernel)
            context.absent.append(f"{kernel}: {file.calls(count)} left out, since this run doesn't test that kernel")
    context.absent += recording.gaps
    with as_usage_error():
        _require_cases(context, settings.dtype)
    context.absent += [] if timing else [_OWN_CASES]
    context.checks = [check for check in context.checks if check.name not in _LEFT_OUT]


def _require_cases(context: Context, asked: list[str]) -> None:
    recorded = sorted({dtype_name(dtype) for kernel in context.replays for dtype in context.dtypes(kernel)})
    if not recorded:
        raise SetupError(f"--cases: there is no call to replay. {'. '.join(context.absent)}")
    if asked and {*map(dtype_name, asked)}.isdisjoint(recorded):
        raise SetupError(f"--dtype {asked[0]}: calls are replayed as they were recorded, in {' and '.join(recorded)}")
