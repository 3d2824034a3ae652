"""A run's benchmarks, grouped as they were timed: ours beside the others on one case and pass."""

import re
from dataclasses import dataclass

from kernelgate.records import Record, Run, Timing, grouped

USUAL, NEARBY, TENFOLD = "Usual shapes", "Nearby shapes", "Ten times the usual size"
METHOD = (
    "Times are median device times with a cold L2, and a wall time runs from the call until the device is done. Ours "
    "is the public function, and the others are peers and our single back ends. A ratio is their device time over "
    "ours, so above 1 ours is faster. The ceiling is the slower of PyTorch's matmul for as many operations and its "
    "copy of as many bytes, both measured in the same run, so a kernel can pass it. Peak memory includes the results."
)
# The public function is `default` where a kernel has several back ends.
_OURS = ("default", "triton")


@dataclass(frozen=True)
class Entry:
    """One implementation's result in a benchmark."""

    impl: str
    timing: Timing
    ratio: float | None
    """Its time over ours. None for ours, and where ours wasn't timed."""

    @property
    def share(self) -> float:
        """Its speed as a share of the ceiling."""
        return self.timing.ceiling_seconds / self.timing.seconds

    @property
    def figures(self) -> dict[str, str]:
        timing = self.timing
        return {
            "ms": _rounded(timing.seconds * 1e3),
            "wall": _rounded(timing.wall_seconds * 1e3) if timing.wall_seconds else "",
            "ratio": "" if self.ratio is None else f"{self.ratio:.2f}×",
            "rate": timing.rate,
            "ceiling": timing.of_ceiling,
            "peak": _rounded(timing.peak_bytes / 2**20),
            "host": f"{timing.host_seconds * 1e6:,.0f}",
        }


@dataclass(frozen=True)
class Benchmark:
    kernel: str
    case: str
    dtype: str
    direction: str
    ours: Entry | None
    others: list[Entry]
    """The fastest first."""
    untimed: list[Record]

    @property
    def entries(self) -> list[Entry]:
        return [self.ours, *self.others] if self.ours else self.others

    @property
    def group(self) -> str:
        return TENFOLD if self.case.endswith("-x10") else NEARBY if self.case.startswith("near-") else USUAL


def benchmarks_of(run: Run) -> dict[str, list[Benchmark]]:
    """The benchmarks of `run`, by group of shapes."""
    records = [record for record in run.records if record.check == "benchmark"]
    found = [_benchmark(group) for group in grouped(records, lambda r: (r.kernel, r.dtype, r.variant)).values()]
    found.sort(key=lambda each: (each.kernel, each.direction != "forward", _natural(each.case), each.dtype))
    groups = {name: [benchmark for benchmark in found if benchmark.group == name] for name in (USUAL, NEARBY, TENFOLD)}
    return {name: members for name, members in groups.items() if members}


def sources(run: Run) -> list[str]:
    """Which package or build stood behind each peer."""
    named = {(record.impl, record.timing.source) for record in run.records if record.timing and record.timing.source}
    return [f"{impl} is {source}" for impl, source in sorted(named)]


def _benchmark(records: list[Record]) -> Benchmark:
    first = records[0]
    case, _, direction = first.variant.rpartition("-")
    public = next((name for name in _OURS if any(record.impl == name for record in records)), "")
    timings = {record.impl: record.timing for record in records if record.timing}
    base = timings.pop(public, None)
    others = [Entry(impl, timing, timing.seconds / base.seconds if base else None) for impl, timing in timings.items()]
    others.sort(key=lambda entry: entry.timing.seconds)
    ours = Entry(public, base, None) if base else None
    return Benchmark(first.kernel, case, first.dtype, direction, ours, others, [r for r in records if not r.timing])


def _natural(text: str) -> list[str]:
    """Puts S4096 before S16384."""
    return [part.zfill(20) if part.isdigit() else part for part in re.split(r"(\d+)", text)]


def _rounded(value: float) -> str:
    return f"{value:,.0f}" if value >= 99.95 else f"{value:#.3g}"
