"""Benchmark runs as Markdown, for the marked region of a page."""

from collections.abc import Iterator, Sequence
from urllib.parse import quote

from kernelgate.errors import SetupError
from kernelgate.records import Run
from kernelgate.report import GENERATOR, VERSION, gaps, replayed, speed
from kernelgate.report.text import escaped

BEGIN, END = "<!-- benchmarks:begin -->", "<!-- benchmarks:end -->"
_HEADER = (
    "| Kernel | Case | Ours, ms | Wall, ms | Rate | Ceiling | Peak MiB | Host µs | Others: ms (ratio; peak MiB) |",
    "|---|---|--:|--:|--:|--:|--:|--:|---|",
)


def region(runs: Sequence[Run], chart_name: str) -> str:
    """The tables of `runs`, below a link to the chart."""
    lines = [f"<!-- {GENERATOR} {VERSION} rewrites this region. -->", ""]
    lines += [f"![Speed as a share of the ceiling]({quote(chart_name)})", "", speed.METHOD]
    return "\n".join([*lines, *(line for run in runs for line in _run(run))])


def spliced(page: str, text: str) -> str:
    """`page` with `text` between its markers, in its own line ends."""
    before, begin, rest = page.partition(BEGIN)
    _, end, after = rest.partition(END)
    if not end or page.count(BEGIN) != 1 or page.count(END) != 1:
        raise SetupError(f"it must hold the line {BEGIN} and after it the line {END}, once each")
    return before + f"{begin}\n{text}\n\n{end}".replace("\n", "\r\n" if "\r\n" in page else "\n") + after


def _run(run: Run) -> Iterator[str]:
    facts = {name: value for name, value in run.environment.items() if name != "tolerances"}
    device, date = facts.pop("device", "An unnamed device"), facts.pop("date", "undated")
    groups = speed.benchmarks_of(run)
    dtypes = [benchmark.dtype for benchmarks in groups.values() for benchmark in benchmarks]
    usual_dtype = max(dtypes, key=dtypes.count)
    matmul_rate = next(record.timing.matmul_rate for record in run.records if record.timing)
    versions = ", ".join(f"{name} {value}" for name, value in facts.items())
    yield from ("", f"### {escaped(device)}, {escaped(date.partition('T')[0])}", "")
    yield escaped(f"With {versions}; {usual_dtype} unless named; a matmul ran at {matmul_rate / 1e12:.0f} TFLOP/s.")
    if run.exit_status:
        yield f"**This run did not pass: pytest ended with exit status {run.exit_status}.**"
    if totals := [f"| {' | '.join(map(escaped, row))} |" for row in replayed.totals(run)]:
        rule = "|---|---|--:|--:|--:|---|"
        yield from ("", "#### The recorded calls", "", replayed.TOTALS_METHOD, "", totals[0], rule, *totals[1:])
    for group, benchmarks in groups.items():
        yield from ("", f"#### {group}", "", *_HEADER)
        yield from (_row(benchmark, usual_dtype) for benchmark in benchmarks)
    if notes := [*speed.sources(run), *gaps.left_out(run.records), *run.not_covered]:
        yield from ("", "#### Peers, and what was left out", "", *(f"- {escaped(note)}" for note in notes))


def _row(benchmark: speed.Benchmark, usual_dtype: str) -> str:
    named = benchmark.dtype == usual_dtype or benchmark.dtype in benchmark.case
    case = benchmark.case if named else f"{benchmark.case}, {benchmark.dtype}"
    figures = benchmark.ours.figures if benchmark.ours else {"ms": "not timed"}
    ours = [figures.get(name, "") for name in ("ms", "wall", "rate", "ceiling", "peak", "host")]
    others = [*map(_other, benchmark.others), *(f"{record.impl}: {record.outcome}" for record in benchmark.untimed)]
    cells = list(map(escaped, [f"{benchmark.kernel} {benchmark.direction}", case, *ours]))
    cells.append("<br>".join(map(escaped, others)))
    return f"| {' | '.join(cells)} |"


def _other(entry: speed.Entry) -> str:
    figures = entry.figures
    return f"{entry.impl} {figures['ms']} ({'; '.join(filter(None, [figures['ratio'], figures['peak']]))})"
