"""A pytest plugin that collects the tests once, and then runs those that the audit asks for, in forked children.

No kernel ever runs in this process, so each child starts clean, with torch and the suite already imported.
"""

import contextlib
import functools
import gc
import importlib
import sys
from collections.abc import Callable, Iterator
from multiprocessing.connection import Connection

import pytest
import torch

from kernelgate.audit import child
from kernelgate.audit.mutants import Mutant
from kernelgate.audit.worker import ALLCLOSE, LEFT_OUT, Test
from kernelgate.checks import Subject
from kernelgate.errors import Fault
from kernelgate.isolation.pipes import Channel
from kernelgate.numerics import calling
from kernelgate.plugin import Wrapper
from kernelgate.plugin.collection import PLAN, TrialPlan
from kernelgate.plugin.context import CONTEXT, Context
from kernelgate.spec import Case
from kernelgate.trial import Trial

_TOLERANCE = 1e-2
_ERROR = pytest.StashKey[BaseException]()
_Runnable = Callable[[], BaseException | None]


def pytest_addoption(parser: pytest.Parser) -> None:
    parser.addoption("--audit-pipe", type=int, help="the descriptor on which `kernelgate audit` sends requests")


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport(item: pytest.Item, call: pytest.CallInfo[None]) -> Wrapper[pytest.TestReport]:
    report = yield
    if report.failed:
        item.stash.setdefault(_ERROR, call.excinfo.value if call.excinfo else AssertionError(report.longreprtext))
    return report


@pytest.hookimpl(tryfirst=True)
def pytest_runtestloop(session: pytest.Session) -> bool:
    if session.testsfailed:
        raise session.Interrupted("the tests can't be collected")
    context, pipe = session.config.stash[CONTEXT], Connection(session.config.option.audit_pipe)
    found = dict([*_checks(session, context), *_baselines(session, context)])
    tests = {test.id: run for test, run in found.items()}
    files = pipe.recv()
    pipe.send(list(found))
    _preload(["kernelgate.audit.frontend"])
    # One child runs the kernels as they are, and one the latest mutant.
    children: dict[bool, tuple[Mutant | None, Channel]] = {}
    with contextlib.suppress(EOFError):
        while True:
            test, mutant, cpu_seconds = pipe.recv()
            planted, channel = children.get(clean := mutant is None, (None, None))
            if channel and planted != mutant:
                channel.close()
            if not channel or not channel.open:
                channel = child.fork(context.suite.location.root, files, tests, mutant)
                children[clean] = mutant, channel
            pipe.send(outcome := child.run(channel, test, cpu_seconds))
            if clean:
                _preload(outcome.imported)
    return True


def _preload(modules: list[str]) -> None:
    """Imports here what a child had to. torch imports much on first use, which would cost each mutant seconds."""
    if missing := [name for name in modules if name not in sys.modules]:
        for name in missing:
            # Not every entry of sys.modules can be imported. A child that needs it will make it as before.
            with contextlib.suppress(Exception):
                importlib.import_module(name)
        # A collection in a child would copy every page that holds an object.
        gc.freeze()


def _checks(session: pytest.Session, context: Context) -> Iterator[tuple[Test, _Runnable]]:
    for item in session.items:
        check, plan = getattr(item, "originalname", item.name).removeprefix("test_"), item.stash.get(PLAN, None)
        if (kernel := context.kernel_of(item.path)) and check not in LEFT_OUT and not item.get_closest_marker("gpu"):
            case = plan.variant.case if plan and plan.variant else Case(check)
            yield Test(item.nodeid, kernel, check, case.id, case.probe), functools.partial(_run, item)


def _run(item: pytest.Item) -> BaseException | None:
    item.ihook.pytest_runtest_protocol(item=item, nextitem=None)
    return item.stash.get(_ERROR, None)


def _baselines(session: pytest.Session, context: Context) -> Iterator[tuple[Test, _Runnable]]:
    """For each kernel, its most regular case in each dtype that has it, the table's first dtype first."""
    for kernel in context.suite.specs:
        plans = [
            (plan, plan.variant.case)
            for item in session.items
            if getattr(item, "originalname", "") == "test_strict" and not item.get_closest_marker("gpu")
            if (plan := item.stash[PLAN]).subject.spec.name == kernel and not plan.subject.impl.dispatcher
            if plan.variant
        ]
        if plans:
            _, regular = max(plans, key=lambda pair: _regularity(pair[0].subject, pair[1]))
            for plan in (plan for plan, case in plans if case is regular):
                test = Test(f"{kernel} {plan.id(session.config)}", kernel, ALLCLOSE, regular.id)
                yield test, functools.partial(_run_allclose, plan, regular, context)


def _regularity(subject: Subject, case: Case) -> tuple[bool, int]:
    """Greatest for a case named regular-..., else for the one whose inputs' sizes are the largest powers of 2."""
    sizes = [size for tensor in calling.tensors(subject.meta_inputs(case)).values() for size in tensor.shape]
    return case.id.startswith("regular"), sum(size.bit_length() for size in sizes if size.bit_count() == 1)


def _run_allclose(plan: TrialPlan, case: Case, context: Context) -> BaseException | None:
    """The test that most kernels ship with: every output and gradient within 1e-2 of the float32 reference."""
    subject = plan.subject
    trial = Trial.of(context.suite, subject.spec.name, subject.impl, subject.dtype, context.device, case.id, plan.seed)
    try:
        call = trial.attempt(trial.inputs(**case.params), trial.gradients)
        expected = trial.expect(call.args, call.results, call.grads)
        for name, actual in call.results.items():
            value, sample = expected[name].value.double(), expected[name].sample
            if not torch.allclose((sample.take(actual) if sample else actual).double(), value, _TOLERANCE, _TOLERANCE):
                return Fault(f"{name} is not within {_TOLERANCE} of the reference")
    except Exception as error:
        return error
    return None
