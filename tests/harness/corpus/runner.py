"""Runs the corpus in a pool of processes, and prints the counts for each group."""

import argparse
import collections
import contextlib
import dataclasses
import json
import multiprocessing
import os
import random
import re
import time
import zipfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from . import GROUPS, Unavailable, cases_of, missing
from .losses import reason_for

_FILES, _FILE_BYTES = 4, 12 * 10**6


def _options():
    parser = argparse.ArgumentParser(prog="python -m tests.harness.corpus", description=__doc__)
    parser.add_argument("groups", nargs="*", default=list(GROUPS), help=f"of {', '.join(GROUPS)}; by default all")
    parser.add_argument("-k", default="", help="a regular expression for the ids of the cases")
    parser.add_argument("--part", choices=["tuned", "held-out"], help="only that part")
    parser.add_argument("--sample", type=int, help="at most so many cases of each group")
    parser.add_argument("--seed", type=int, default=0, help="for the inputs, the sample and the faults")
    parser.add_argument("--faults", type=int, default=3, help="how many to plant in the results of each case")
    parser.add_argument("--device", default="auto", choices=["auto", "cpu", "cuda"])
    parser.add_argument("--workers", type=int, default=len(os.sched_getaffinity(0)))
    parser.add_argument("--seconds", type=float, default=float("inf"), help="then it stops, with what it has")
    parser.add_argument("--case-seconds", type=float, default=600, help="then a case counts as hanging")
    parser.add_argument("--defer", nargs="*", default=[], metavar="GROUP", help="only save these groups' calls")
    parser.add_argument("--output", type=Path, help="a folder for the outcomes, and for the calls that didn't pass")
    parser.add_argument("--again", type=Path, metavar="OUTPUT", help="judge the calls in that folder on the CPU")
    parser.add_argument("-v", action="store_true", help="print every message and missed fault")
    options = parser.parse_args()
    for group in set(options.groups + options.defer) - GROUPS.keys():
        parser.error(f"there is no group '{group}'")
    return options


def _activate(device):
    import torch

    from kernelgate.runtime import devices

    torch.set_num_threads(1)
    # Otherwise PyTorch's own products, which serve as correct kernels, would add up in 16 bits or use TF32.
    torch.backends.cuda.matmul.allow_bf16_reduced_precision_reduction = False
    torch.backends.cuda.matmul.allow_fp16_reduced_precision_reduction = False
    torch.backends.cudnn.allow_tf32 = False
    os.environ.setdefault("TORCHINDUCTOR_COMPILE_THREADS", "1")
    return devices.activate(devices.choose(device))


def _serve(pipe, options):
    """A worker. It answers a group's name with its ids, and an id with outcomes, and ends each answer with None."""
    device = _activate(options.device)
    from kernelgate.search.running import device_error

    from . import judging

    while request := pipe.recv():
        group = request.partition("/")[0]
        cases = {case.id: case for case in cases_of(group)}
        if request == group:
            pipe.send([case.id for case in _chosen(cases.values(), options)])
        else:
            for outcome in judging.run(cases[request], device, options.seed, options.faults, group in options.defer):
                pipe.send(dataclasses.asdict(outcome))
        if device_error(device):
            return
        pipe.send(None)


def _chosen(cases, options):
    wanted = [
        x for x in cases if re.search(options.k, x.id) and options.part in (None, "held-out" if x.held_out else "tuned")
    ]
    wanted = random.Random(options.seed).sample(wanted, min(len(wanted), options.sample or len(wanted)))
    # If time runs out, each kernel should have run in one dtype.
    counts = collections.Counter()
    return [x for _, _, x in sorted((counts.update([x.name]) or counts[x.name], at, x) for at, x in enumerate(wanted))]


class _Worker:
    """A process that is started again after it has crashed or hung."""

    def __init__(self, options, deadline):
        self._options, self._deadline, self._process = options, deadline, None

    def ask(self, request):
        """Returns the last answer to `request`, and what went wrong, if anything."""
        if self._process is None:
            self._pipe, other = multiprocessing.Pipe()
            self._process = multiprocessing.get_context("spawn").Process(target=_serve, args=(other, self._options))
            self._process.start()
            other.close()
        last, end = None, min(self._deadline, time.monotonic() + self._options.case_seconds)
        try:
            self._pipe.send(request)
            while self._pipe.poll(max(0, end - time.monotonic())):
                if (answer := self._pipe.recv()) is None:
                    return last, ""
                last = answer
            problem = "time ran out" if end == self._deadline else "it hangs"
        except (EOFError, OSError):
            problem = "its process ended"
        self.stop()
        return last, problem

    def stop(self):
        if self._process is not None:
            self._process.kill()
            self._process.join()
        self._process = None


def _run(options, groups):
    """Returns the outcomes. Each worker starts on one group, so that it imports little, and then helps the others."""
    deadline, queues, outcomes = time.monotonic() + options.seconds, {}, []
    # The last groups take the longest.
    order = [group for at, group in enumerate(groups) for _ in range(1 + 3 * (group == "fla") + (group == "opinfo"))][
        ::-1
    ]

    def work(number):
        worker, first = _Worker(options, deadline), number % len(order)
        for group in dict.fromkeys(order[first:] + order):
            if group not in queues and time.monotonic() < deadline:
                ids, problem = worker.ask(group)
                queues.setdefault(group, collections.deque(ids or []))
                if problem:
                    print(f"{group} couldn't be listed: {problem}")
            while time.monotonic() < deadline and (case := _next(queues[group])):
                outcome, problem = worker.ask(case)
                if outcome is None:
                    outcome = {
                        "id": case,
                        "verdict": "unjudged" if problem == "time ran out" else "failed",
                        "message": problem,
                    }
                outcomes.append(outcome)
                if options.v:
                    _show(outcome)
        worker.stop()

    with ThreadPoolExecutor(options.workers) as pool:
        list(pool.map(work, range(options.workers)))
    return outcomes + [{"id": case, "verdict": "unjudged"} for queue in queues.values() for case in queue]


def _next(queue):
    try:
        return queue.popleft()
    except IndexError:
        return None


def _again(options):
    _activate("cpu")
    from . import judging

    stored = json.loads((options.again / "outcomes.json").read_text())
    outcomes = {
        outcome["id"]: outcome for outcome in stored["outcomes"] if outcome["id"].split("/")[0] in options.groups
    }
    for path in sorted(options.again.glob("calls*.zip")):
        with zipfile.ZipFile(path) as calls:
            for name in filter(re.compile(options.k).search, outcomes.keys() & calls.namelist()):
                case = next(case for case in cases_of(name.partition("/")[0]) if case.id == name)
                if options.part in (None, "held-out" if case.held_out else "tuned"):
                    with contextlib.suppress(Unavailable):
                        outcomes[name] = dataclasses.asdict(judging.run_again(case, stored["seed"], calls.read(name)))
                    if options.v:
                        _show(outcomes[name])
    return [outcome for name, outcome in outcomes.items() if re.search(options.k, name)]


def _write(outcomes, options):
    options.output.mkdir(parents=True, exist_ok=True)
    room = [_FILE_BYTES] * _FILES
    for outcome in sorted(outcomes, key=lambda outcome: len(outcome.get("call", b""))):
        call = outcome.pop("call", b"")
        if call and (number := next((at for at, left in enumerate(room) if left > len(call)), None)) is not None:
            with zipfile.ZipFile(
                options.output / f"calls{number}.zip", "w" if room[number] == _FILE_BYTES else "a"
            ) as calls:
                calls.writestr(outcome["id"], call)
            room[number] -= len(call) + 300
    (options.output / "outcomes.json").write_text(
        json.dumps({"version": 1, "seed": options.seed, "outcomes": outcomes})
    )


def _show(outcome):
    known = outcome["verdict"] == "failed" and reason_for(outcome["id"], outcome["message"])
    if outcome["verdict"] in ("failed", "not run") and not known:
        print(f"{outcome['id']} {outcome['verdict']}: {outcome['message']}", flush=True)
    for fault in outcome.get("missed", ()):
        print(f"{outcome['id']} missed: {fault}", flush=True)


def _summarise(outcomes):
    """Prints the counts, and returns whether they meet the targets."""
    columns = ["passed", "failed", "real loss", "not run", "unjudged", "faults", "caught"]
    rows = collections.defaultdict(collections.Counter)
    for outcome in outcomes:
        known = outcome["verdict"] == "failed" and reason_for(outcome["id"], outcome["message"])
        caught, missed = len(outcome.get("caught", ())), len(outcome.get("missed", ()))
        for row in (outcome["id"].partition("/")[0], *["held out"] * outcome.get("held_out", 0), "all"):
            rows[row].update(
                {"real loss" if known else outcome["verdict"]: 1, "faults": caught + missed, "caught": caught}
            )
    print(f"{'':10}", *(f"{column:>10}" for column in columns))
    for name in filter(rows.__contains__, [*GROUPS, "held out", "all"]):
        print(f"{name:10}", *(f"{rows[name][column]:10}" for column in columns))
    few_fail = all(
        row["failed"] <= 0.01 * (row["passed"] + row["failed"] + row["real loss"])
        for name, row in rows.items()
        if name in GROUPS
    )
    return rows["all"]["passed"] > 0 and few_fail and rows["all"]["caught"] >= 0.97 * rows["all"]["faults"]


def main():
    options = _options()
    for group in filter(missing, options.groups):
        print(f"{group} is left out: it needs {' and '.join(missing(group))}")
    groups = [group for group in options.groups if not missing(group)]
    outcomes = _again(options) if options.again else _run(options, groups) if groups else []
    if options.output:
        _write(outcomes, options)
    return 0 if _summarise(outcomes) else 1
