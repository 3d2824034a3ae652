"""One self-contained HTML page, with a section for each run."""

from collections import Counter
from collections.abc import Mapping
from typing import Any

from kernelgate.records import Run
from kernelgate.report import causes, gaps, grid, heat, render, replayed, speed, text


def html(runs: Mapping[str, Run]) -> str:
    """The page for `runs`, which are by name. Each has a section, since they may come from different devices."""
    sections = [_section(name, run) for name, run in runs.items()]
    return text.encodable(render("page.html", sections=sections, heat=heat, method=speed.METHOD, identity=id))


def _section(name: str, run: Run) -> dict[str, Any]:
    outcomes = Counter(record.outcome for record in run.records)
    counts = ", ".join(f"{count:,} {outcome}" for outcome, count in sorted(outcomes.items()))
    groups, benchmarks = causes.groups(run.records), speed.benchmarks_of(run)
    not_covered = [*replayed.coverage(run), *run.not_covered, *gaps.left_out(run.records), *gaps.never_ran(run)]
    if not benchmarks:
        not_covered.append("This run timed nothing: that takes --benchmark-only and a GPU.")
    elif all(record.check == "benchmark" for record in run.records):
        not_covered.append("A benchmark run checks only the results that it times, and runs no other check.")
    return {
        "name": name,
        "environment": run.environment,
        "verdict": _verdict(run.exit_status, outcomes),
        "counts": "; ".join([counts, *gaps.draws(run.records)]),
        "not_covered": not_covered,
        "grid": grid.grid_of(run.records),
        "causes": groups,
        "numbers": {id(record): number for number, record in enumerate(r for group in groups for r in group.records)},
        "benchmarks": benchmarks,
        "totals": replayed.totals(run),
        "totals_method": replayed.TOTALS_METHOD,
        "sources": speed.sources(run),
    }


def _verdict(exit_status: int, outcomes: Mapping[Any, int]) -> str:
    if "failed" in outcomes:
        return "Failed" if exit_status in (0, 1) else "Failed, and ended early"
    if exit_status:
        return f"Not passed: pytest ended with exit status {exit_status}"
    return "Passed" if "passed" in outcomes else "No kernel was tested"
