"""The header, the closing tables and the saved run. All of it happens in the process that the user started."""

import dataclasses
import datetime
from typing import Any

import pytest

from kernelgate.errors import SetupError
from kernelgate.plugin import Wrapper, recording
from kernelgate.plugin.collection import checks_without_a_case
from kernelgate.plugin.context import CONTEXT, Context, is_worker
from kernelgate.plugin.settings import Settings
from kernelgate.records import Record, Run
from kernelgate.report import replayed, terminal, text
from kernelgate.runtime import devices

_NOT_ON_A_CPU = (
    "A CPU run does not cover: the code that a GPU would execute (it is interpreted, and ours is also compiled), "
    "the large cases, CUDA graphs and streams, or speed."
)
_NOTHING_COMPARED = "No numerical check ran, so this run proves nothing, and fails."
_WEIGHTS = {"passed": 1, "failed": 2}
_MEMORY_HELD = "Another process held the GPU's memory, so tests that this card can run were skipped, and the run fails."


def _empty_run(context: Context) -> Run:
    """A run without records: the environment of this process, and what it can't cover."""
    environment = devices.environment(context.device) | {"tolerances": str(context.suite.location.table_path)}
    gpu_only = [
        f"{kernel}: {impl.name} needs a GPU, and is {'only compiled' if impl.declared.compile_for else 'not run'}"
        for kernel, impls in context.implementations.items()
        for impl in impls
        if impl.declared.gpu_only
    ]
    not_covered = [*([] if context.on_gpu else [_NOT_ON_A_CPU, *gpu_only]), *context.absent]
    recorded = {kernel: replay.recorded for kernel, replay in context.replays.items()}
    return Run(environment, [], not_covered=not_covered, recorded=recorded)


def _no_case(config: pytest.Config) -> dict[str, list[str]]:
    context = config.stash[CONTEXT]
    if config.option.benchmark_only or Settings.of(config).case or context.recording:
        return {}
    found = {
        Record("", kernel, "", impl.name).subject: checks_without_a_case(context, kernel, impl)
        for kernel, impls in context.implementations.items()
        for impl in impls
        if not impl.own
    }
    return {subject: checks for subject, checks in found.items() if checks}


class _Summary:
    def __init__(self, config: pytest.Config) -> None:
        self._config = config
        self._records: dict[str, Record] = {}
        self._remote = config.stash[CONTEXT].remote
        self._run = Run({}, []) if self._remote else _empty_run(config.stash[CONTEXT])
        self._unsaved = ""

    def pytest_report_header(self) -> list[str]:
        if self._remote:
            return ["kernelgate: each worker chooses its own device, which the summary names"]
        facts, option = dict(self._run.environment), Settings.of(self._config)
        device, table = facts.pop("device"), facts.pop("tolerances")
        lines = [
            f"kernelgate: {device}; {', '.join(f'{name} {version}' for name, version in facts.items())}",
            f"tolerances: {table}; seed: {option.seed}" + (f"; impl: {', '.join(option.impl)}" if option.impl else ""),
            *self._run.not_covered,
        ]
        return [text.plain(line) for line in lines]

    def pytest_runtest_logreport(self, report: pytest.TestReport) -> None:
        # A test that was only set up has no outcome yet.
        if (report.when == "call" or not report.passed) and (record := recording.attached(report)):
            # With `--dist each`, every worker runs the test.
            earlier = self._records.get(report.nodeid)
            if earlier is None or _WEIGHTS.get(record.outcome, 0) > _WEIGHTS.get(earlier.outcome, 0):
                self._records[report.nodeid] = record

    @pytest.hookimpl(optionalhook=True)
    def pytest_testnodedown(self, node: Any) -> None:
        if theirs := getattr(node, "workeroutput", {}).get("kernelgate"):
            self._run.environment = self._run.environment or theirs["environment"]
            self._run.not_covered = list(dict.fromkeys([*self._run.not_covered, *theirs["not_covered"]]))
            self._run.no_case |= theirs["no_case"]
            self._run.recorded |= theirs["recorded"]

    def pytest_sessionfinish(self, session: pytest.Session) -> None:
        run = self._run
        run.records = sorted(self._records.values(), key=lambda record: record.test)
        trials = [record for record in run.records if record.impl]
        # If all that was asked for passed, it was a deliberate choice of checks that compare no numbers.
        proven = any(record.measures for record in trials) or all(record.outcome == "passed" for record in trials)
        if not proven and session.exitstatus == pytest.ExitCode.OK:
            session.exitstatus = pytest.ExitCode.TESTS_FAILED
            run.not_covered.append(_NOTHING_COMPARED)
        if session.exitstatus == pytest.ExitCode.OK and replayed.judged_none(run, bool(Settings.of(self._config).impl)):
            session.exitstatus = pytest.ExitCode.TESTS_FAILED
            run.not_covered.append(replayed.NONE_JUDGED)
        if any(record.skip_cause == "memory held" for record in run.records):
            session.exitstatus = session.exitstatus or pytest.ExitCode.TESTS_FAILED
            run.not_covered.append(_MEMORY_HELD)
        if run.records and not self._remote:
            run.no_case = _no_case(self._config)
        run.exit_status = int(session.exitstatus)
        run.environment["date"] = datetime.datetime.now(datetime.UTC).isoformat(timespec="seconds")
        if path := Settings.of(self._config).save_run:
            try:
                run.save(self._config.invocation_params.dir / path)
            except SetupError as error:
                self._unsaved = text.plain(str(error))
                if run.records:
                    session.exitstatus = session.exitstatus or pytest.ExitCode.USAGE_ERROR

    @pytest.hookimpl(wrapper=True, tryfirst=True)
    def pytest_terminal_summary(self, terminalreporter: Any) -> Wrapper[None]:
        try:
            return (yield)
        finally:
            if self._run.records:
                terminalreporter.section("kernelgate")
                for line in terminal.summary(self._run):
                    terminalreporter.line(line, red=line in (_NOTHING_COMPARED, _MEMORY_HELD, replayed.NONE_JUDGED))
            if self._unsaved:
                terminalreporter.line(self._unsaved, red=True)


def pytest_configure(config: pytest.Config) -> None:
    if is_worker(config):
        run = dataclasses.replace(_empty_run(config.stash[CONTEXT]), no_case=_no_case(config))
        vars(config)["workeroutput"]["kernelgate"] = text.encodable(dataclasses.asdict(run))
    else:
        config.pluginmanager.register(_Summary(config))
