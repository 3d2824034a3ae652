"""Names the tests that ran earlier in a process, in few characters, so that a rerun command can repeat them.

A test is named by a hash of its id. `A-B` stands for the tests of one module from A to B, in the order of a whole run.
"""

import argparse
import hashlib
import itertools
import re
from collections.abc import Generator, Sequence

import pytest

from kernelgate.errors import SetupError
from kernelgate.plugin.collection import dtype_order
from kernelgate.plugin.context import CONTEXT

_DIGITS = 6
_RANGE = f"[0-9a-f]{{{_DIGITS}}}(-[0-9a-f]{{{_DIGITS}}})?"

_PREVIOUS = pytest.StashKey[pytest.Item]()
"""The test before this one, if nothing were deselected."""
_RANGES = pytest.StashKey[dict[str, list[list[pytest.Item]]]]()
"""By kernel, the first and last test of each range."""
_EARLIER = pytest.StashKey[str]()


def checked(text: str) -> str:
    if not re.fullmatch(f"{_RANGE}(,{_RANGE})*", text):
        raise argparse.ArgumentTypeError(f"must be copied whole from a rerun command, not {text!r}")
    return text


def name(item: pytest.Item) -> str:
    test = f"{item.path.name}::{item.nodeid.partition('::')[2]}"
    return hashlib.sha256(test.encode(errors="backslashreplace")).hexdigest()[:_DIGITS]


def earlier(item: pytest.Item) -> str:
    """The same kernel's tests that this process ran before `item`."""
    return item.stash.get(_EARLIER, "")


def named(text: str, items: Sequence[pytest.Item]) -> list[pytest.Item]:
    """The tests among `items` that `text`, a value of `--after`, names."""
    by_name = {name(item): item for item in items}
    found = []
    for ends in (part.split("-") for part in text.split(",")):
        first, item = by_name.get(ends[0]), by_name.get(ends[-1])
        backwards = []
        while item is not None and item is not first:
            backwards.append(item)
            item = item.stash.get(_PREVIOUS, None)
        if item is None:
            raise SetupError(f"the suite no longer has the tests {'-'.join(ends)}; run it again for a new command")
        found += [item, *reversed(backwards)]
    return found


@pytest.hookimpl(wrapper=True, trylast=True)
def pytest_make_collect_report(
    collector: pytest.Collector,
) -> Generator[None, pytest.CollectReport, pytest.CollectReport]:
    """Links each test to the one before it. A module yields all its tests here, even if only some were asked for."""
    report = yield
    if collector.config.stash[CONTEXT].kernel_of(collector.path):
        items = sorted((node for node in report.result if isinstance(node, pytest.Item)), key=dtype_order)
        for previous, item in itertools.pairwise(items):
            item.stash[_PREVIOUS] = previous
    return report


@pytest.hookimpl(wrapper=True)
def pytest_runtest_protocol(item: pytest.Item) -> Generator[None, object, object]:
    # Benchmarks run in the sidecar, each with its rivals.
    if (kernel := item.config.stash[CONTEXT].kernel_of(item.path)) and not item.config.option.benchmark_only:
        ranges = item.config.stash.setdefault(_RANGES, {}).setdefault(kernel, [])
        item.stash[_EARLIER] = ",".join("-".join(dict.fromkeys(map(name, ends))) for ends in ranges)
        if ranges and ranges[-1][1] is item.stash.get(_PREVIOUS, None):
            ranges[-1][1] = item
        else:
            ranges.append([item, item])
    return (yield)
