"""Keeps a record of each kernel test, and sends it along on pytest's reports, so that no shared disk is needed."""

import dataclasses
from collections.abc import Generator

import pytest

from kernelgate.errors import Fault, Unsupported
from kernelgate.plugin import settings
from kernelgate.plugin.collection import PLAN, RECORD, dtype_name
from kernelgate.plugin.context import CONTEXT
from kernelgate.records import Record
from kernelgate.runtime import devices

COMMAND_VARIABLE = settings.COMMAND_VARIABLE


def command(item: pytest.Item, test: str = "", /, **options: object) -> str:
    """Runs `test` in the item's module, or all of it, with this run's kernel, implementations, device, table and seed.

    `options` are further ones of ours, such as `case="N=3"`. A list repeats one, and an empty value leaves it out.
    """
    config, context = item.config, item.config.stash[CONTEXT]
    words = [
        settings.word(config, name.replace("_", "-"), each)
        for name, given in options.items()
        for each in (given if isinstance(given, list) else [given])
        if each
    ]
    if config.option.benchmark_only:
        words.append("--benchmark-only")
    return settings.command(config, item.path, test, context.kernel_of(item.path) or "", context.device.type, *words)


def rerun_command(item: pytest.Item, kernel: str = "") -> str:
    given = settings.Settings.of(item.config)
    test = item.nodeid.partition("::")[2]
    return command(item, test, seeds=given.seeds > 1 and given.seeds, case=given.case, calling=given.calling)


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
        rerun=rerun_command(item, kernel),
    )
    if item.get_closest_marker("gpu") and not context.on_gpu:
        record.skip_cause = "no GPU"
    if plan := item.stash.get(PLAN, None):
        record.impl, record.dtype = plan.subject.impl.name, dtype_name(plan.subject.dtype)
        record.variant = plan.variant.id if plan.variant else ""


@pytest.hookimpl(wrapper=True)
def pytest_runtest_call(item: pytest.Item) -> Generator[None, None, None]:
    try:
        return (yield)
    except Unsupported as reason:
        item.stash[RECORD].outcome = "unsupported"
        pytest.skip(f"unsupported by {item.stash[RECORD].impl}: {reason}")


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport(
    item: pytest.Item, call: pytest.CallInfo[None]
) -> Generator[None, pytest.TestReport, pytest.TestReport]:
    report = yield
    if RECORD not in item.stash:
        return report
    record = item.stash[RECORD]
    record.seconds += report.duration
    if report.failed:
        record.outcome, record.message, text = "failed", report.longreprtext, report.longreprtext
        if call.excinfo and isinstance(call.excinfo.value, Fault):
            record.message = text = str(call.excinfo.value)
        elif call.excinfo:
            record.message = call.excinfo.exconly()
        report.longrepr = f"{text}\n\nrerun: {record.rerun}"
    elif report.skipped:
        record.outcome = "unsupported" if record.outcome == "unsupported" else "skipped"
        reason = (
            report.longrepr[2] if isinstance(report.longrepr, tuple) else f"expected to fail: {report.longreprtext}"
        )
        record.message = reason.removeprefix("Skipped: ")
    elif record.outcome == "passed" and record.heat_maps:
        # The test wanted a comparison to fail, so its errors are not those of the implementation.
        record.measures, record.heat_maps = [], []
    attach(report, record)
    return report


def attach(report: pytest.TestReport, record: Record) -> None:
    """xdist carries any attribute of a report that is plain data."""
    vars(report)["kernelgate"] = dataclasses.asdict(record)


def attached(report: pytest.TestReport) -> Record | None:
    return Record.from_dict(vars(report)["kernelgate"]) if "kernelgate" in vars(report) else None
