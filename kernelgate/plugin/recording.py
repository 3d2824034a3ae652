"""Keeps a record of each kernel test, and sends it along on pytest's reports, so that no shared disk is needed."""

import contextlib
import dataclasses
import os
import shlex

import pytest

from kernelgate.errors import Fault, Unsupported
from kernelgate.numerics import calling
from kernelgate.plugin import Wrapper, frames, replay, settings
from kernelgate.plugin.collection import PLAN, RECORD, needs_gpu
from kernelgate.plugin.context import CONTEXT
from kernelgate.records import Record
from kernelgate.report import causes, text
from kernelgate.runtime import devices
from kernelgate.suite.tolerances import dtype_name

_COMMAND_VARIABLE = "KERNELGATE_COMMAND"
"""What stands for `pytest` in the commands that we print. `kernelgate run` sets it."""


def command(item: pytest.Item, test: str = "", /, **options: object) -> str:
    """The command that runs `test` in the item's module, or all of it, as this run does.

    `options` are further ones of ours, such as `case="N=3"`. A list repeats one, and an empty value leaves it out.
    """
    config, context, given = item.config, item.config.stash[CONTEXT], settings.Settings.of(item.config)
    shared = {"kernel": given.impl and context.kernel_of(item.path), "impl": given.impl, "device": context.device.type}
    words = [
        settings.word(config, name, each)
        for name, value in (shared | {"tolerances": given.tolerances, "seed": given.seed} | options).items()
        for each in (value if isinstance(value, list) else [value])
        if each
    ]
    if config.option.benchmark_only:
        words.append("--benchmark-only")
    # `kernelgate run` takes paths from its own suite, wherever it is started.
    start = config.rootpath if _COMMAND_VARIABLE in os.environ else config.invocation_params.dir
    target = os.path.relpath(item.path, start) + (f"::{test}" if test else "")
    return f"{os.environ.get(_COMMAND_VARIABLE, 'pytest')} {shlex.join([target, *words])}"


def rerun_command(item: pytest.Item, failed: bool = False) -> str:
    """The command that runs `item` again. If it `failed`, that names the tests before it, which may be the cause."""
    given, test = settings.Settings.of(item.config), item.nodeid.partition("::")[2]
    seeds, after = given.seeds > 1 and given.seeds, failed and (item.stash.get(replay.EARLIER, "") or given.after)
    cases = {"case": given.case, "calling": given.calling, "cases": given.cases, "kinds": given.kinds}
    return command(item, test, seeds=seeds, **cases, after=after)


@pytest.hookimpl(tryfirst=True)
def pytest_runtest_protocol(item: pytest.Item) -> None:
    context = item.config.stash[CONTEXT]
    if not (kernel := context.kernel_of(item.path)):
        return
    record = item.stash[RECORD] = Record(
        test=f"{context.name_of(item.path)}::{item.nodeid.partition('::')[2]}",
        kernel=kernel,
        check=getattr(item, "originalname", item.name).removeprefix("test_"),
        device=devices.name(context.device),
        rerun=rerun_command(item),
    )
    if needs_gpu(item) and not context.on_gpu:
        record.skip_cause = "no GPU"
    if plan := item.stash.get(PLAN, None):
        record.impl, record.dtype = plan.subject.impl.name, dtype_name(plan.subject.dtype)
        record.check, record.variant = plan.check or record.check, plan.variant.id if plan.variant else ""
        if plan.variant and kernel in context.replays:
            direction = plan.variant.label if plan.check == "benchmark" else "forward"
            record.calls = context.replays[kernel].calls.get((plan.variant.case.id, direction), 0)


@pytest.hookimpl(wrapper=True)
def pytest_runtest_call(item: pytest.Item) -> Wrapper[None]:
    try:
        return (yield)
    except Unsupported as reason:
        if RECORD not in item.stash:
            raise
        item.stash[RECORD].outcome = "unsupported"
        pytest.skip(f"unsupported by {item.stash[RECORD].impl}: {reason}")


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport(item: pytest.Item, call: pytest.CallInfo[None]) -> Wrapper[pytest.TestReport]:
    report = yield
    if RECORD not in item.stash:
        return report
    record = item.stash[RECORD]
    record.seconds += report.duration
    if report.failed:
        _note_failure(item, report, call.excinfo.value if call.excinfo else None)
    elif hasattr(report, "wasxfail") and report.skipped:
        reason = report.wasxfail.removeprefix("reason: ") or "no reason given"
        record.outcome, record.message = "skipped", f"expected to fail: {reason}"
    elif report.skipped:
        record.outcome = "unsupported" if record.outcome == "unsupported" else "skipped"
        reason = report.longrepr[2] if isinstance(report.longrepr, tuple) else report.longreprtext
        record.message = reason.removeprefix("Skipped: ")
    elif record.outcome == "passed" and record.heat_maps:
        # The test wanted a comparison to fail, so its errors are not those of the implementation.
        record.measures, record.heat_maps = [], []
    attach(report, record)
    return report


def _note_failure(item: pytest.Item, report: pytest.TestReport, error: BaseException | None) -> None:
    record, whole = item.stash[RECORD], item.config.option.fulltrace
    record.outcome, record.rerun = "failed", rerun_command(item, failed=True)
    record.elements = record.elements or _elements(item)
    if isinstance(error, Fault):
        record.message = str(error) if whole else frames.trimmed(str(error))
        record.cause = record.cause or causes.from_measures(record) or _cause_of_fault(error)
    elif error is None or isinstance(error, pytest.FixtureLookupError):
        record.message = report.longreprtext
    else:
        record.message = pytest.ExceptionInfo.from_exception(error).exconly()
        record.traceback = frames.of(error)
        place = frames.place(record.traceback)
        record.cause = f"{type(error).__name__}{place}" if place else causes.from_message(record.message)
    report.longrepr = failure_text(record, report.longreprtext if whole else "")


def _cause_of_fault(fault: Fault) -> str:
    """The cause by which failures are grouped: from the first message, before any check added its circumstances."""
    while isinstance(fault.__context__, Fault) and str(fault).endswith(str(fault.__context__)):
        fault = fault.__context__
    message = frames.trimmed(str(fault))
    return causes.from_message(message) + frames.place(message)


def _elements(item: pytest.Item) -> int:
    plan = item.stash.get(PLAN, None)
    # Some variants stand for many cases, and the failure may be that the inputs can't be made.
    with contextlib.suppress(Exception):
        if plan and plan.variant:
            inputs = calling.tensors(plan.subject.meta_inputs(plan.variant.case))
            return sum(tensor.numel() for tensor in inputs.values())
    return 0


def failure_text(record: Record, instead: str = "") -> str:
    return text.plain(f"{instead or record.traceback or record.message}\n\nrerun: {record.rerun}")


def attach(report: pytest.TestReport, record: Record) -> None:
    """Puts `record` on `report` as plain data, which xdist carries from a worker to the controller."""
    vars(report)["kernelgate"] = text.encodable(dataclasses.asdict(record))


def attached(report: pytest.TestReport) -> Record | None:
    return Record.from_dict(vars(report)["kernelgate"]) if "kernelgate" in vars(report) else None
