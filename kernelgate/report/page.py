"""One self-contained HTML page, with a section for each run."""

from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass

from kernelgate.records import Run
from kernelgate.report import causes, gaps, grid, heat, render, speed, terminal, text


@dataclass(frozen=True)
class _Section:
    name: str
    run: Run
    problem: str
    counts: str
    grid: grid.Grid
    causes: list[causes.Group]
    numbers: dict[int, int]
    """Of the failures, by the identity of their records."""
    benchmarks: dict[str, list[speed.Benchmark]]
    sources: list[str]
    not_covered: list[str]


def html(runs: Mapping[str, Run]) -> str:
    """`runs` are by name. Each has a section to itself, since they may come from different devices."""
    sections = [_section(name, run) for name, run in runs.items()]
    helpers = {"picture_of": heat.picture_of, "levels": heat.LEVELS, "method": speed.METHOD, "identity": id}
    return text.encodable(render("page.html", sections=sections, **helpers))


def _section(name: str, run: Run) -> _Section:
    groups = causes.groups(run.records)
    failures = [record for group in groups for record in group.records]
    outcomes = Counter(record.outcome for record in run.records)
    counts = ", ".join(f"{count:,} {outcome}" for outcome, count in sorted(outcomes.items()))
    benchmarks = speed.benchmarks_of(run)
    not_covered = [*run.not_covered, *terminal.left_out(run.records), *gaps.never_ran(run)]
    if not benchmarks:
        not_covered.append("This run timed nothing: that takes --benchmark-only and a GPU.")
    elif all(record.check == "benchmark" for record in run.records):
        not_covered.append("A benchmark run checks only the results that it times, and runs no other check.")
    return _Section(
        name,
        run,
        _problem(run),
        "; ".join([counts, *gaps.draws(run.records)]),
        grid.grid_of(run.records),
        groups,
        {id(record): number for number, record in enumerate(failures)},
        benchmarks,
        speed.sources(run),
        not_covered,
    )


def _problem(run: Run) -> str:
    """Empty for a run that passed."""
    if any(record.outcome == "failed" for record in run.records):
        return "Failed" if run.exit_status in (0, 1) else "Failed, and ended early"
    if run.exit_status:
        return f"Not passed: pytest ended with exit status {run.exit_status}"
    return "" if any(record.outcome == "passed" for record in run.records) else "No kernel was tested"
