"""Shows one example of each cause of failure in place of every traceback, and escapes control characters."""

import copy
from typing import Any

import pytest

from kernelgate.plugin import Wrapper, recording, settings
from kernelgate.plugin.context import is_worker
from kernelgate.report import causes, text

_KINDS = ("failed", "error")


class _ByCause:
    """Prints our failures by cause. It hides them from pytest's `stats` while pytest prints those of other tests."""

    def __init__(self) -> None:
        self.hidden: dict[str, list[pytest.TestReport]] = {}

    @pytest.hookimpl(wrapper=True, tryfirst=True, specname="pytest_terminal_summary")
    def pytest_terminal_summary_hide(self, terminalreporter: Any) -> Wrapper[None]:
        stats = terminalreporter.stats
        whole = {kind: stats[kind] for kind in _KINDS if kind in stats}
        for kind, reports in whole.items():
            self.hidden[kind] = [report for report in reports if recording.attached(report)]
            stats[kind] = [report for report in reports if not recording.attached(report)]
        try:
            return (yield)
        finally:
            stats.update(whole)

    @pytest.hookimpl(tryfirst=True)
    def pytest_terminal_summary(self, terminalreporter: Any, config: pytest.Config) -> None:
        for kind, reports in self.hidden.items():
            terminalreporter.stats[kind] += map(_in_one_line, reports)
        found = [(recording.attached(report), report) for reports in self.hidden.values() for report in reports]
        reports_by_record = {id(record): report for record, report in found}
        groups = causes.groups(record for record, _ in found if record)
        if not groups or config.option.no_summary:
            return
        terminalreporter.section("FAILURES BY CAUSE")
        for group in groups:
            report = reports_by_record[id(group.example)]
            terminalreporter.write_sep("_", text.plain(group.title), red=True, bold=True)
            terminalreporter.line(text.plain(group.extent))
            terminalreporter.line(f"{'the smallest: ' if group.records[1:] else ''}{report.nodeid}\n")
            terminalreporter.line(report.longreprtext)
            for name, content in report.sections:
                if config.option.showcapture == "all" or config.option.showcapture in name.split():
                    terminalreporter.write_sep("-", name)
                    terminalreporter.line(content.removesuffix("\n"))
        if len(found) > len(groups):
            option = settings.word(config, "all-failures", "").removesuffix("=")
            terminalreporter.line(f"\n{option} shows each of the {len(found):,}, and --full-trace every frame too.")


def _in_one_line(report: pytest.TestReport) -> pytest.TestReport:
    """Shortens a report for pytest's short summary, which in CI would print each whole message again."""
    short, record = copy.copy(report), recording.attached(report)
    if record:
        line = text.first_line(record.message)
        short.longrepr = text.plain(causes.cause_of(record) if line.endswith(":") else line)
    return short


def pytest_configure(config: pytest.Config) -> None:
    option = config.option
    each_one = settings.Settings.of(config).all_failures or option.fulltrace or option.tbstyle in ("no", "line")
    if not is_worker(config) and not each_one:
        config.pluginmanager.register(_ByCause())


@pytest.hookimpl(wrapper=True, tryfirst=True)
def pytest_runtest_makereport() -> Wrapper[pytest.TestReport]:
    """Escapes what a kernel's test printed or gave as a reason, so that it can't act on a terminal or a CI log."""
    report = yield
    if recording.attached(report):
        report.sections = [(name, text.without_commands(content)) for name, content in report.sections]
        if isinstance(report.longrepr, tuple):
            report.longrepr = (*report.longrepr[:2], text.plain(report.longrepr[2]))
        if hasattr(report, "wasxfail"):
            report.wasxfail = text.plain(report.wasxfail)
    return report


@pytest.hookimpl(tryfirst=True)
def pytest_warning_recorded(warning_message: Any) -> None:
    if text.without_commands(message := str(warning_message.message)) != message:
        warning_message.message = text.plain(message)


@pytest.hookimpl(wrapper=True)
def pytest_report_to_serializable() -> Wrapper[Any]:
    """Escapes lone surrogates in any test's report, since a worker can't send them."""
    return text.encodable((yield))
