"""One pass of one implementation, as a call that gets other values each time and whose every result is judged."""

import itertools
import time
from collections.abc import Callable, Mapping
from typing import Any

import torch

from kernelgate.bench import InvalidTiming, preparing, snapshots, timing
from kernelgate.bench.workload import Values, Workload
from kernelgate.errors import Fault, Unsupported
from kernelgate.expected import Expected
from kernelgate.numerics import calling, compare
from kernelgate.numerics.calling import Results
from kernelgate.spec import declared_name
from kernelgate.trial import Trial

_UNJOINED = "work is left on another stream that is never joined: {} was right only after the whole device had finished"
_UNWRITTEN = "work is cached or skipped: {} was not written, or only in part, when the call was repeated on new values"
_STALE = "work is cached or skipped: {} is that of an earlier call, though the inputs have new values"
_EARLY = (
    "work starts early on another stream, which doesn't wait for the current one, or is skipped now and then: "
    "{} was wrong when the inputs arrived just before the call, and right when they were there long before"
)
_WRONG = "work is cached or skipped, at least in part: {} was right at first, and wrong in a later call"
_LEAST_DELAY_SECONDS = 0.05
_MOST_RECHECKS = 3
_REPEATABILITY_CHECKS = frozenset(["first_call", "same_bits"])


class CheckedCall(timing.Staged):
    """A call in five stages: prepare, load, the call, snapshot and judge. Each runs earlier ones that were skipped.

    Creating it checks both known draws against the reference. Later results must agree with those two.
    """

    def __init__(self, workload: Workload, trial: Trial, backward: bool) -> None:
        self.workload, self.trial, self.backward = workload, trial, backward
        self.epilogue: Callable[[], None] | None = None
        """Timed with the call: the self-test's planted slowdown."""
        self.result_bytes = self.new_bytes = 0
        """The bytes of all results, and of those that the timed pass doesn't leave in an input's memory."""
        self._checked: dict[Values, dict[str, snapshots.Checked]] = {}
        self._rechecks = 0
        self._reset()
        self.rewind()
        for values in workload.known:
            seconds = self._check(values)
        self.prepare()
        with timing.delaying_other_streams(_LEAST_DELAY_SECONDS + 2 * seconds):
            timing.host_sample(self)
            self.snapshot()
        self.judge()

    def rewind(self) -> None:
        """Makes the next call get the first of the two sets of values."""
        self._draws = itertools.cycle(self.workload.known)

    def _reset(self) -> None:
        self._values: Values | None = None
        self._leaves: dict[str, Any] = {}
        self._outputs: Results = {}
        self._saved: Results = {}
        self._results: Results | None = None
        self._snapshot: Results = {}
        self._copies: list[torch.Tensor] = []
        self._loaded = False

    def prepare(self, values: Values | None = None) -> None:
        """Zeroes what the timed pass reads, until `load` fills it. For a backward pass, it first runs the forward."""
        if self._values is not None and self._results is None:
            return
        self.judge()
        workload = self.workload
        values = values or next(self._draws)
        if self.backward:
            workload.inputs.fill(calling.tensors(values.args))
            timing.synchronize()
            self._leaves = calling.with_leaves(self.trial.spec, workload.args)
            self._outputs = self.trial.forward(self._leaves)
            workload.draw_gradients(values, self._outputs)
            # Backward may use up an input, and with it an output that lies there.
            self._saved = {name: x.detach().clone() for name, x in self._outputs.items() if workload.holds(x)}
        else:
            self._forward = preparing.forward_call(self.trial, workload, values)
        (workload.grads if self.backward else workload.inputs).blank()
        timing.synchronize()
        self._values = values

    def load(self) -> None:
        self.prepare()
        assert self._values is not None
        if self.backward:
            self.workload.grads.fill(self._values.grads)
        else:
            self.workload.inputs.fill(calling.tensors(self._values.args))
        self._loaded = True

    def __call__(self) -> Results:
        if not self._loaded:
            self.load()
        self._loaded = False
        if self.backward:
            self._results = self.trial.backward(self._leaves, self._outputs, self.workload.grads.tensors, retain=True)
        else:
            self._results = self._forward()
        if self.epilogue:
            self.epilogue()
        return self._results

    def snapshot(self) -> None:
        self._snapshot = self._take()

    def judge(self) -> None:
        """Raises InvalidTiming with the cause, if the last call's results were wrong at the moment when it ended."""
        if self._values is None or self._results is None:
            return
        timing.synchronize()
        try:
            if self._values in self._checked:
                self._compare(self._values, self._snapshot or self._take())
        finally:
            self.discard()

    def discard(self) -> None:
        """Ends a call without judging it."""
        timing.synchronize()
        # A snapshot of a small result has its size and its values, so the allocator would offer it as the next one.
        for tensor in (*self._all_results().values(), *self._copies):
            if not self.workload.holds(tensor):
                snapshots.poison(tensor)
        self._reset()

    def _all_results(self) -> Results:
        return calling.detached(self._outputs | self._saved | (self._results or {}))

    def _take(self) -> Results:
        """Takes a snapshot of each result, the timed pass's first. They last until the call is discarded."""
        results = self._results or {}
        taken = {name: snapshots.take(tensor) for name, tensor in (results | self._all_results()).items()}
        self._copies.extend(taken.values())
        return taken

    def _call_alone(self, values: Values) -> float:
        """Makes a call with the device idle before and after, so that streams don't matter. Returns its seconds."""
        self.prepare(values)
        started = time.perf_counter()
        timing.host_sample(self)
        timing.synchronize()
        return time.perf_counter() - started

    def _check(self, values: Values) -> float:
        seconds = self._call_alone(values)
        if not self._results:
            raise Unsupported("it has no backward pass")
        found = self._take()
        try:
            expected = self._verify(values)
        except Fault as fault:
            for earlier in self._checked.values():
                for name, checked in earlier.items():
                    if checked.unwritten(found[name]):
                        raise InvalidTiming(f"{_UNWRITTEN.format(name)}\n{fault}") from None
            if self._checked:
                raise InvalidTiming(f"{self._stale(values, found) or _WRONG.format('the result')}\n{fault}") from None
            raise
        self._checked[values] = {name: self._with_limits(name, found[name].clone(), expected[name]) for name in found}
        self.result_bytes = sum(tensor.nbytes for tensor in self._all_results().values())
        self.new_bytes = sum(tensor.nbytes for tensor in self._results.values() if not self.workload.holds(tensor))
        self.discard()
        return seconds

    def _verify(self, values: Values) -> Mapping[str, Expected]:
        trial, results = self.trial, self._all_results()
        expected = self.workload.expect(values, results, self.backward)
        if reason := trial.impl.declared.approximate:
            trial.record.note(f"timed after a coarser check, since {reason}")
            trial.judge_by(compare.coarse, results, expected)
        else:
            trial.judge(results, expected, self.workload.case.ordinary)
        return expected

    def _with_limits(self, name: str, found: torch.Tensor, expected: Expected) -> snapshots.Checked:
        if not found.is_floating_point() or not found.numel():
            return snapshots.Checked(found)
        rtol = self.trial.row.for_output(declared_name(name))["rtol"]
        typical = snapshots.take(expected.magnitude).double().nan_to_num(0, 0, 0).square().mean().sqrt()
        # Neighbouring values of a narrow dtype may be further apart than rtol.
        least = torch.finfo(found.dtype).eps
        return snapshots.Checked(found, max(rtol, least), rtol * float(typical), expected.sample is not None)

    def _compare(self, values: Values, found: Results) -> None:
        checked, declared = self._checked[values], self.trial.impl.declared
        if found.keys() != checked.keys():
            raise InvalidTiming(_WRONG.format("the set of results"))
        changed = [name for name in checked if not snapshots.same(found[name], checked[name].values)]
        if not changed:
            return
        settled = self._take()
        if late := [name for name in changed if not snapshots.same(found[name], settled[name])]:
            raise InvalidTiming(_UNJOINED.format(late[0]))
        far = [name for name in changed if not checked[name].accepts(found[name])]
        waived = _REPEATABILITY_CHECKS & {*self.trial.spec.waives, *declared.waives}
        repeatable = declared.repeatable and not waived
        if far and (repeatable or any(checked[name].sampled for name in far)):
            raise InvalidTiming(self._cause(values, far[0], found))
        # Where results may change, as a tie's indices or a random mask do, only the reference can tell.
        if far or (repeatable and self._rechecks < _MOST_RECHECKS):
            self._rechecks += 1
            try:
                self._verify(values)
            except Fault as fault:
                cause = self._cause(values, far[0], found) if far else _WRONG.format(changed[0])
                raise InvalidTiming(f"{cause}\n{fault}") from None

    def _cause(self, values: Values, name: str, found: Results) -> str:
        checked = self._checked[values][name]
        if checked.unwritten(found[name]):
            return _UNWRITTEN.format(name)
        if stale := self._stale(values, {name: found[name]}):
            return stale
        return (_EARLY if self._right_alone(values, name) else _WRONG).format(name)

    def _right_alone(self, values: Values, name: str) -> bool:
        """Whether a call on an idle device is right, on new values too: reused memory may hold a known result."""
        self.discard()
        self._call_alone(values)
        if not self._checked[values][name].accepts(self._take()[name]):
            return False
        self.discard()
        unseen = self.workload.unseen(self.backward)
        self._call_alone(unseen)
        try:
            self._verify(unseen)
        except Fault:
            return False
        return True

    def _stale(self, values: Values, found: Results) -> str:
        others = [checked for other, checked in self._checked.items() if other is not values]
        names = [name for checked in others for name in found if snapshots.same(found[name], checked[name].values)]
        return _STALE.format(names[0]) if names else ""
