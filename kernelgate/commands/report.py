"""Turn runs saved by `pytest --save-run` into one HTML page, or into a Markdown page of benchmarks."""

import argparse
from pathlib import Path

from kernelgate.errors import SetupError
from kernelgate.records import Run, starts_with, write_atomically
from kernelgate.report import GENERATOR, benchmarks, chart, page
from kernelgate.report.text import encodable, plain


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("runs", nargs="+", type=Path, metavar="RUN.json")
    add = parser.add_mutually_exclusive_group().add_argument
    add("-o", "--output", type=Path, default=Path("report.html"), metavar="FILE", help="default: report.html")
    add(
        "--benchmarks",
        type=Path,
        metavar="PAGE.md",
        help=f"instead, put tables between {benchmarks.BEGIN} and {benchmarks.END} there, and a chart in PAGE.svg",
    )


def main(options: argparse.Namespace) -> int:
    runs = {str(path): Run.load(path) for path in options.runs}
    try:
        if options.benchmarks:
            documents = _benchmark_page(runs, options.benchmarks)
        else:
            documents = {_replaceable(options.output): page.html(runs)}
        for path, text in documents.items():
            write_atomically(path, encodable(text))
            print(plain(f"wrote {path}"))
    except OSError as error:
        raise SetupError(f"can't write {options.benchmarks or options.output}: {error.strerror}") from None
    return 0


def _benchmark_page(runs: dict[str, Run], path: Path) -> dict[Path, str]:
    for name, run in runs.items():
        if not any(record.timing for record in run.records):
            raise SetupError(f"{name} holds no timing; save a run of `pytest --benchmark-only`")
    if path.suffix != ".md":
        raise SetupError(f"--benchmarks {path}: name a Markdown file, ending in .md")
    picture = _replaceable(path.with_suffix(".svg"))
    try:
        old = path.read_bytes().decode() if path.exists() else f"# Benchmarks\n\n{benchmarks.BEGIN}\n{benchmarks.END}\n"
        text = benchmarks.spliced(old, benchmarks.region(list(runs.values()), picture.name))
    except (SetupError, UnicodeDecodeError) as error:
        raise SetupError(f"{path}: {error}") from None
    return {path: text, picture: chart.svg(list(runs.values()))}


def _replaceable(path: Path) -> Path:
    if path.exists() and not starts_with(path, rf"\Z|.{{,512}}{GENERATOR}"):
        raise SetupError(f"{path} exists, and this command did not write it; remove it, or choose another name")
    return path
