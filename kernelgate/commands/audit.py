"""Plant small faults in the kernels' Triton source, one at a time, and list those that no check finds.

Mutants run in a copy of the suite, under the interpreter. Exits with 1 if the score is below --min-score.
"""

import argparse
import contextlib
import functools
from collections.abc import Iterator
from pathlib import Path

from kernelgate import suite
from kernelgate.audit import equivalents, journal, mutants, scores
from kernelgate.audit.mutant_runs import MutantResult, MutantRunner
from kernelgate.audit.mutants import Mutant, Name
from kernelgate.audit.sources import Sources
from kernelgate.audit.worker import LEFT_OUT, Worker
from kernelgate.errors import SetupError, suggest
from kernelgate.isolation import processes, trees
from kernelgate.suite import tolerances


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("--kernel", action="append", default=[], metavar="NAME", help="only this kernel's mutants; repeatable")
    add("--sample", type=int, metavar="N", help="only N mutants, drawn at random")
    add("--seed", type=int, default=0, metavar="N", help="another sample (default: 0)")
    add("--mutant", action="append", default=[], metavar="ID", help="only this one, even if equivalent; repeatable")
    add("-n", "--jobs", type=int, default=1, metavar="N", help="mutants at a time (default: 1)")
    add("--min-score", type=float, default=100, metavar="PERCENT", help="the least that passes (default: 100)")
    add("--journal", type=Path, metavar="FILE", help=f"where results are kept for resuming (default: {journal.PATH})")


def main(options: argparse.Namespace) -> int:
    for name in ("sample", "jobs"):
        if (count := getattr(options, name)) is not None and count < 1:
            raise SetupError(f"--{name} must be 1 or more, not {count}")
    if not 0 <= options.min_score <= 100:
        raise SetupError(f"--min-score must be 0 to 100, not {options.min_score}")
    root = suite.find_root([Path.cwd()])
    tolerances.load(root / tolerances.FILE_NAME)
    known = list(suite.kernel_files(root))
    for name in set(options.kernel) - set(known):
        raise SetupError(f"--kernel {name}: unknown kernel; {suggest(name, known)}")
    kernels = [name for name in known if name in (options.kernel or known)]
    listed = equivalents.load(root / equivalents.FILE_NAME)

    with processes.interruptible(), processes.scratch("kernelgate-audit-") as scratch:
        tree = trees.copy_working_tree(root, scratch / "tree")
        sources = Sources(tree)
        every = [each for file, text in sources.device_code(kernels).items() for each in mutants.mutants_of(file, text)]
        chosen = _chosen(every, options)
        names = {mutant.name for mutant in every}
        equivalent = [equivalents.current_name(name, names) for name in listed]
        labelled = [] if options.mutant else [mutant for mutant in chosen if mutant.name in equivalent]
        # Shared code is tested through every kernel that imports it.
        involved = [name for name in known if any(name in sources.users[mutant.file] for mutant in chosen)]
        start = functools.partial(Worker, tree, involved, list(sources.device_code(involved)), str(scratch))
        with contextlib.closing(journal.Journal(options.journal or root / journal.PATH)) as notes:
            runner = MutantRunner(notes, sources.users, {name: sources.fingerprint(name) for name in involved})
            results = runner.judge_all([each for each in chosen if each not in labelled], options.jobs, start)
            baselines = runner.baselines()
        unaudited = [f"Not audited: {what}" for what in sources.not_audited(kernels)]

    results |= {mutant: MutantResult(mutant.name.function, verdict="equivalent") for mutant in labelled}
    print(*scores.survivors(results), *scores.tables(results, sources.users, kernels), sep="\n")
    print(f"These are {len(chosen):,} of {len(every):,} mutants. Checks left out: {', '.join(LEFT_OUT)}, and a GPU's.")
    for kernel, test in baselines.items():
        print(f"allclose ran on {test}" if test else f"allclose kills nothing for {kernel}, which itself fails it")
    for line in [*unaudited, *_stale(equivalent, names, options.kernel)]:
        print(line)
    if (score := scores.score(results.values())) is None:
        raise SetupError("there is no score, since each of these mutants is equivalent or doesn't compile")
    return int(score < options.min_score)


def _chosen(every: list[Mutant], options: argparse.Namespace) -> list[Mutant]:
    if not every:
        raise SetupError("found no `triton.jit` function to mutate in kernels/NAME.py or the siblings that it imports")
    for unknown in set(options.mutant) - {mutant.name.id for mutant in every}:
        raise SetupError(f"--mutant {unknown}: there is no such mutant; an id changes with its statement")
    wanted = [mutant for mutant in every if not options.mutant or mutant.name.id in options.mutant]
    return mutants.sample(wanted, options.sample, options.seed)


def _stale(listed: list[Name], names: set[Name], selected: list[str]) -> Iterator[str]:
    functions = {name.function for name in names}
    for name in listed:
        if name not in names and (not selected or name.function in functions):
            yield f"{equivalents.FILE_NAME} lists a mutant that no longer exists, in {name.function}: {name.now}"
