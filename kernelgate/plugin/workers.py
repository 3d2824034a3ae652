"""Starts xdist's workers, and sees that replacing them comes to an end."""

import argparse
from pathlib import Path
from typing import Any

import pytest

from kernelgate.plugin import Wrapper, watchdog
from kernelgate.plugin.context import is_worker
from kernelgate.plugin.neighbours import WANTED
from kernelgate.report import text

_DIES_WITH_PARENT = "kernelgate_dies_with_parent"


def use_by_default(option: argparse.Namespace) -> None:
    """Makes a run use a worker even without -n, so that it survives a crash."""
    in_this_process = option.benchmark_only or option.usepdb or option.trace or option.capture == "no"
    if option.numprocesses is None and not option.tx and not in_this_process:
        option.numprocesses = 1
    if (option.numprocesses or option.tx) and not option.usepdb:
        # pytest-benchmark times nothing in a worker, and would warn of that even if no test asked it to.
        option.benchmark_disable = not option.benchmark_only
        if option.dist == "no":
            # Neighbouring tests share compiled kernels, and this scheduler keeps them together.
            option.dist = "worksteal"
    if option.maxworkerrestart is None:
        # Each crash uses up a test, or counts toward the bound in `_Replacements`.
        option.maxworkerrestart = str(10**6)


class _Replacements:
    """On the controller: ends the run when a new worker could only die in the same way."""

    def __init__(self) -> None:
        self._collected: set[object] = set()
        self._spare_deaths = 0

    @pytest.hookimpl(optionalhook=True)
    def pytest_xdist_setupnodes(self, config: pytest.Config, specs: list[object]) -> None:
        self._spare_deaths = len(specs) + 1
        _pass_paths_to_remote_workers(config)

    @pytest.hookimpl(optionalhook=True)
    def pytest_configure_node(self, node: Any) -> None:
        # A worker on a socket is part of a server that others started.
        node.workerinput[_DIES_WITH_PARENT] = bool(node.gateway.spec.popen or node.gateway.spec.ssh)

    @pytest.hookimpl(optionalhook=True)
    def pytest_xdist_node_collection_finished(self, node: object) -> None:
        self._collected.add(node)

    @pytest.hookimpl(optionalhook=True)
    def pytest_handlecrashitem(self, report: Any) -> None:
        self._spare_deaths += 1
        # xdist doesn't count a crash toward -x and --maxfail.
        report.node.config.pluginmanager.getplugin("dsession")._handlefailures(report)

    @pytest.hookimpl(optionalhook=True)
    def pytest_testnodedown(self, node: Any, error: object) -> None:
        if not error or error == "keyboard-interrupt":
            return
        self._spare_deaths -= 1
        if node not in self._collected:
            when = "before it had collected the tests, as from a crash or a hang on import"
        elif self._spare_deaths < 0:
            when = "outside any test, as others did before it"
        else:
            return
        last_line = str(error).strip().rpartition("\n")[2]
        reason = f"worker {node.gateway.id} died {when}, so the run ends here: {last_line}"
        pytest.exit(text.plain(reason), pytest.ExitCode.INTERRUPTED)

    @pytest.hookimpl(optionalhook=True, wrapper=True)
    def pytest_xdist_make_scheduler(self) -> Wrapper[Any]:
        from xdist.scheduler import LoadScopeScheduling

        scheduler = yield
        if isinstance(scheduler, LoadScopeScheduling):
            _never_repeat_a_crash(scheduler)
        return scheduler


def _pass_paths_to_remote_workers(config: pytest.Config) -> None:
    """Passes paths on to remote workers as they are. xdist would refuse one to a local file that it didn't copy."""
    from xdist import workermanage

    relative_to_a_copy, here = workermanage.make_reltoroot, config.invocation_params.dir

    def passed_on(roots: list[Path], argument: str) -> str:
        try:
            return str(relative_to_a_copy(roots, [argument])[0])
        except ValueError:
            return argument.removeprefix(f"{here}/")

    patch = pytest.MonkeyPatch()
    patch.setattr(workermanage, "make_reltoroot", lambda roots, args: [passed_on(roots, each) for each in args])
    config.add_cleanup(patch.undo)


def _never_repeat_a_crash(scheduler: Any) -> None:
    """Marks a crashed test as done. loadscope, loadfile and loadgroup would hand it to the next worker, for ever."""
    remove_node = scheduler.remove_node

    def remove(node: object) -> str | None:
        units = scheduler.assigned_work[node]
        crashed = next((test for unit in units.values() for test, done in unit.items() if not done), None)
        for scope, unit in list(units.items()):
            if crashed in unit:
                unit[crashed] = True
            if all(unit.values()):
                del units[scope]
        remove_node(node)
        return crashed

    scheduler.remove_node = remove


@pytest.hookimpl(wrapper=True)
def pytest_cmdline_main(config: pytest.Config) -> Wrapper[int]:
    """Sets xdist's options. It is a wrapper so that it comes before xdist's hook, whichever was loaded first."""
    if not config.stash[WANTED]:
        return (yield)
    if is_worker(config):
        # Nobody sees a worker's summary, and Hypothesis takes a second to import for its part of one.
        config.option.benchmark_disable = config.option.no_summary = True
        if vars(config)["workerinput"].get(_DIES_WITH_PARENT):
            watchdog.die_with_parent()
    elif hasattr(config.option, "numprocesses"):
        use_by_default(config.option)
        config.pluginmanager.register(_Replacements())
    return (yield)
