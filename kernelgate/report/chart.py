"""An SVG chart of benchmarks: a row for each case, with a bar for ours and a mark for each of the others."""

import itertools
import math
from collections.abc import Sequence

from kernelgate.records import Run
from kernelgate.report import render, speed

# Five shapes and seven colours, so that the first 35 names differ, and the first five even without colour.
_SHAPES = (
    "M-4-4h8v8h-8z",
    "M0-5.5l5.5 5.5l-5.5 5.5l-5.5-5.5z",
    "M0-5l5.5 9.5h-11z",
    "M-4.5 0a4.5 4.5 0 1 0 9 0a4.5 4.5 0 1 0-9 0",
    "M0 5l5.5-9.5h-11z",
)
_COLOURS = ("#d55e00", "#009e73", "#222222", "#cc79a7", "#e69f00", "#6a3d9a", "#0b4f8a")
_CHARACTER_WIDTH = 6.8


def svg(runs: Sequence[Run]) -> str:
    """Draws the usual shapes of each of `runs`, or else its first group of shapes."""
    panels = [(run.environment.get("device", ""), next(iter(speed.benchmarks_of(run).values()))) for run in runs]
    benchmarks = [benchmark for _, members in panels for benchmark in members]
    names = sorted({entry.impl for benchmark in benchmarks for entry in benchmark.others})
    longest_share = max((entry.share for benchmark in benchmarks for entry in benchmark.entries), default=1)
    return render(
        "chart.svg",
        panels=panels,
        marks=dict(zip(names, zip(itertools.cycle(_SHAPES), itertools.cycle(_COLOURS)), strict=False)),
        kernel_width=_width([f"{benchmark.kernel} {benchmark.direction}" for benchmark in benchmarks]),
        case_width=_width([benchmark.case for benchmark in benchmarks]),
        tenths=max(10, math.ceil(10 * longest_share)),
    )


def _width(labels: list[str]) -> int:
    return round(max(map(len, labels)) * _CHARACTER_WIDTH) + 16
