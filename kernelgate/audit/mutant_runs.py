"""Judges each mutant with as few test runs as it can."""

import dataclasses
import math
import sys
import time
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import as_completed
from dataclasses import dataclass, field
from typing import Literal

from kernelgate.audit.journal import Journal
from kernelgate.audit.mutants import Mutant
from kernelgate.audit.worker import ALLCLOSE, Outcome, Test, Worker
from kernelgate.errors import SetupError
from kernelgate.isolation.pool import Pool

# A mutant hangs if it takes this many times the test's clean CPU time, and this many seconds more.
_HANG_FACTOR, _HANG_SECONDS = 10, 3
# Both judge a whole case, and the first watches its memory as well.
_THOROUGHNESS = {"guarded_memory": 3, "strict": 2}
# Kinds of mutant that only few tests can see, and words in the ids of those tests.
_SPECIALISTS = {"precision": ("float32",), "upcast": ("huge_offsets", "int32")}

Verdict = Literal["undecided", "killed", "survived", "invalid", "equivalent"]


@dataclass
class MutantResult:
    function: str
    fingerprint: str = ""
    """A hash of all that the verdict depends on."""
    verdict: Verdict = "undecided"
    killer: str = ""
    failure: str = ""
    message: str = ""
    allclose: bool | None = None
    """Whether `allclose` kills it, once that is known."""
    passed: list[str] = field(default_factory=list)
    """The tests that it has passed, while it isn't killed."""
    passed_earlier: list[str] = field(default_factory=list)
    """The same from before the sources changed, which makes them unlikely killers."""


@dataclass
class Profile:
    """What one test does without any mutant: its CPU time, the lines that it reaches, and its error if it fails."""

    fingerprint: str
    seconds: float
    reached: dict[str, list[int]]
    """Lines by file."""
    complaint: str


class MutantRunner:
    """Judges mutants for all workers. It uses outdated results and profiles only to choose which tests to try first."""

    def __init__(self, journal: Journal, users: Mapping[str, Sequence[str]], fingerprints: Mapping[str, str]) -> None:
        self._journal, self._users, self._fingerprints = journal, users, fingerprints
        self._results = {key: MutantResult(**value) for key, value in journal.read("fates").items()}
        self._profiles = {key: Profile(**value) for key, value in journal.read("profiles").items()}

    def result(self, mutant: Mutant) -> MutantResult:
        """What is known of `mutant`, for the sources as they are now."""
        fingerprint = "".join(self._fingerprints[kernel] for kernel in self._users[mutant.file])
        known = self._results.get(mutant.name.id, MutantResult(mutant.name.function))
        if known.fingerprint == fingerprint:
            return known
        earlier = sorted({*known.passed, *known.passed_earlier})
        return MutantResult(known.function, fingerprint, killer=known.killer, passed_earlier=earlier)

    def judge_all(self, mutants: list[Mutant], jobs: int, start: Callable[[], Worker]) -> dict[Mutant, MutantResult]:
        """Returns the results of `mutants`. Those that the journal lacks go to `jobs` workers, which `start` makes."""
        results = {mutant: self.result(mutant) for mutant in mutants}
        undecided = [mutant for mutant, result in results.items() if result.verdict == "undecided"]
        if resumed := len(mutants) - len(undecided):
            print(f"Resuming: {resumed} of {len(mutants)} mutants are decided.", file=sys.stderr)
        began = time.monotonic()
        with Pool(start() for _ in undecided[:jobs]) as pool:
            running = {pool.submit(self._judge, mutant): mutant for mutant in undecided}
            for decided, future in enumerate(as_completed(running), resumed + 1):
                mutant = running[future]
                result = results[mutant] = future.result()
                killed = f"killed by {result.killer.rpartition('::')[2]}"
                news = {"killed": killed, "survived": "SURVIVED", "invalid": "doesn't compile"}[result.verdict]
                progress = f"[{decided}/{len(mutants)}, {time.monotonic() - began:.0f} s]"
                print(f"{progress} {mutant.name.id} {mutant.file}:{mutant.line} {mutant.kind}: {news}", file=sys.stderr)
        return results

    def _judge(self, worker: Worker, mutant: Mutant) -> MutantResult:
        """Runs the tests that reach `mutant` on `worker`, until one fails. The journal gets each step."""
        result = self.result(mutant)
        tests = [test for test in worker.tests if test.kernel in self._users[mutant.file]]
        for test in self._likeliest_first([test for test in tests if test.check != ALLCLOSE], mutant.kind, result):
            profile = self._profile(worker, test)
            if profile.complaint:
                raise SetupError(f"the suite must pass before it is audited, but {test.id} fails:\n{profile.complaint}")
            if test.id in result.passed or not _reaches(profile, mutant):
                continue
            outcome = _attempt(worker, test, mutant, profile)
            if outcome.launches and (refusal := worker.refusal(mutant, list(outcome.launches.values()))):
                result.verdict, result.message, result.passed, result.killer = "invalid", refusal, [], test.id
                return self._saved(mutant, result)
            if outcome.failure:
                result.verdict, result.killer, result.passed = "killed", test.id, []
                result.failure, result.message = outcome.failure, outcome.message[:500]
                break
            result.passed.append(test.id)
            self._saved(mutant, result)
        else:
            result.verdict = "survived"
        baselines = filter(None, (self._baseline(worker, kernel) for kernel in self._users[mutant.file]))
        result.allclose = any(
            _reaches(profile := self._profiles[test.id], mutant) and _attempt(worker, test, mutant, profile).failure
            for test in baselines
        )
        return self._saved(mutant, result)

    def baselines(self) -> dict[str, str]:
        """By kernel, the test that stands for `allclose`. Empty if the kernel itself fails every candidate."""
        saved = self._journal.read("baselines")
        return {kernel: saved[mark] for kernel, mark in self._fingerprints.items() if mark in saved}

    def _baseline(self, worker: Worker, kernel: str) -> Test | None:
        """The first `allclose` test that the kernel passes: 1e-2 may be too tight for bfloat16."""
        candidates = (test for test in worker.tests if test.kernel == kernel and test.check == ALLCLOSE)
        test = next((test for test in candidates if not self._profile(worker, test).complaint), None)
        self._journal.write("baselines", self._fingerprints[kernel], test.id if test else "")
        return test

    def _profile(self, worker: Worker, test: Test) -> Profile:
        """Each test runs clean only once a mutant needs it, so a small sample doesn't pay for the whole suite."""
        known, fingerprint = self._profiles.get(test.id), self._fingerprints[test.kernel]
        if known and known.fingerprint == fingerprint and (not known.complaint or test.check == ALLCLOSE):
            return known
        outcome = worker.run(test.id)
        profile = self._profiles[test.id] = Profile(fingerprint, outcome.seconds, outcome.reached, outcome.message)
        self._journal.write("profiles", test.id, dataclasses.asdict(profile))
        return profile

    def _likeliest_first(self, tests: list[Test], kind: str, result: MutantResult) -> list[Test]:
        """Orders tests by cost for each expected kill. Those of one case or check tend to find the same faults."""
        kills: Counter[str] = Counter()
        for other in list(self._results.values()):
            kills[other.killer] += 10 if other.function == result.function else 1

        def cost(test: Test) -> float:
            seconds = self._profiles[test.id].seconds if test.id in self._profiles else 0.5
            # A longer test has more tiles, and so finds more.
            effort = math.sqrt(0.2 + seconds) / (1 + test.probe) / _THOROUGHNESS.get(test.check, 1)
            return effort / (1 + math.log2(1 + kills[test.id]))

        cases: Counter[tuple[str, str]] = Counter()
        checks: Counter[tuple[str, str]] = Counter()
        ranks = {}
        for test in sorted(tests, key=cost):
            cases[test.kernel, test.case] += 1
            checks[test.kernel, test.check] += 1
            specialist = any(word in test.id for word in _SPECIALISTS.get(kind, ()))
            rank = cost(test) * math.sqrt(cases[test.kernel, test.case] * checks[test.kernel, test.check])
            ranks[test] = (test.id != result.killer, test.id in result.passed_earlier, not specialist, rank)
        return sorted(tests, key=ranks.__getitem__)

    def _saved(self, mutant: Mutant, result: MutantResult) -> MutantResult:
        self._results[mutant.name.id] = result
        self._journal.write("fates", mutant.name.id, dataclasses.asdict(result))
        return result


def _reaches(profile: Profile, mutant: Mutant) -> bool:
    return mutant.line in profile.reached.get(mutant.file, ())


def _attempt(worker: Worker, test: Test, mutant: Mutant, profile: Profile) -> Outcome:
    return worker.run(test.id, mutant, _HANG_FACTOR * profile.seconds + _HANG_SECONDS)
