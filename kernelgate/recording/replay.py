"""Turns a recording's calls of one kernel into cases, and says what they leave out."""

import dataclasses
import functools
import hashlib
import inspect
import itertools
import zlib
from collections import Counter
from collections.abc import Collection
from dataclasses import dataclass

import torch

from kernelgate.draw import Draw
from kernelgate.errors import SetupError
from kernelgate.integrations.calls import contracts
from kernelgate.numerics import calling
from kernelgate.recording import file, selection
from kernelgate.recording.file import Kind, Recording
from kernelgate.recording.inputs import RecordedCall
from kernelgate.records import Recorded, grouped
from kernelgate.spec import Arguments, Case, Spec
from kernelgate.suite.tolerances import dtype_name

MOST_CHECKED, MOST_TIMED = 64, 24
"""The kinds of each kernel that a run takes by default."""

_MOST_PROBES = 2
# Where a kind can't be replayed, the next takes its place, but not without end.
_TRIES_PER_CASE = 4
_LARGEST_POOL = {False: 2**24, True: 2**31}
# Beyond either, the interpreter would take a quarter of a minute or more for each call.
_CPU_COST, _CPU_BYTES = 2**22, 2**28
_LARGEST_PROBE_BYTES = 2**29
_UNFIT = (ValueError, TypeError, LookupError, AttributeError, RuntimeError, OverflowError, SetupError, zlib.error)


def call_of(case: Case) -> RecordedCall | None:
    """Returns the recorded call behind `case`, if it has one."""
    call = case.params.get("recorded")
    return call if isinstance(call, RecordedCall) else None


def spec_for(spec: Spec, cases: list[Case]) -> Spec:
    """Returns `spec` with these recorded `cases` alone. Only what got a gradient in the program gets one."""
    trained = cases[0].params["recorded"].trained
    return dataclasses.replace(
        spec,
        inputs=[each if each.name in trained else dataclasses.replace(each, grad=None) for each in spec.inputs],
        outputs=[each if trained else dataclasses.replace(each, differentiable=False) for each in spec.outputs],
        make_inputs=functools.partial(_make_inputs, spec),
        cases=cases,
        benchmarks=cases,
        domain=None,
    )


def _make_inputs(spec: Spec, draw: Draw, recorded: RecordedCall) -> Arguments:
    return recorded.make(draw, spec)


@dataclass
class Replay:
    """The part of a recording that a run takes for one kernel."""

    specs: list[Spec]
    """One for each set of inputs that got gradients."""
    calls: dict[tuple[str, str], float]
    """The recorded calls for which a case stands, by its id and the pass. A check stands only for its own kind's."""
    recorded: Recorded
    gaps: list[str]
    """Sentences on what is left out or changed."""

    @property
    def cases(self) -> list[Case]:
        return [case for spec in self.specs for case in spec.cases]

    @classmethod
    def of(
        cls, recording: Recording, spec: Spec, dtypes: Collection[str], on_gpu: bool, timing: bool, most: int | None
    ) -> "Replay":
        """Picks the cases.

        Args:
            recording: the calls, of any kernels.
            spec: the kernel to replay.
            dtypes: the names of those for which the table has rows.
            on_gpu: whether there is room for large pools of pages.
            timing: whether the cases are for benchmarks, and not for checks.
            most: the number of kinds to take, if not the default. Checks get all samples of values too.
        """
        own = [kind for kind in recording.kinds if kind.kernel == spec.name]
        kinds, most = [kind for kind in own if not kind.has_values], most or (MOST_TIMED if timing else MOST_CHECKED)
        unfit: Counter[str] = Counter()

        def case_of(kind: Kind) -> Case | None:
            blobs = {name: recording.blobs[name] for name in kind.blobs}
            try:
                return _case(spec, RecordedCall(kind, blobs, _LARGEST_POOL[on_gpu]), dtypes)
            except _UNFIT as error:
                unfit[str(error).partition("\n")[0][:200]] += max(kind.calls, 1)
                return None

        tried = itertools.islice(selection.by_priority(kinds, edges=not timing), _TRIES_PER_CASE * most)
        cases = list({case.id: case for case in itertools.islice(filter(None, map(case_of, tried)), most)}.values())
        picked = [case.params["recorded"].kind for case in cases]
        passes = {"forward": lambda kind: kind.calls, "backward": lambda kind: kind.backward}
        forward, backward = (sum(map(count, kinds)) for count in passes.values())
        recorded = Recorded(kinds=len(kinds), forward=forward, backward=backward)
        if timing:
            weights = {name: selection.weights(kinds, picked, count) for name, count in passes.items()}
        else:
            weights = {"forward": [kind.count for kind in picked]}
        calls = {(case.id, name): each[at] for name, each in weights.items() for at, case in enumerate(cases)}
        if not timing:
            # A sample has no counts, and is trained if calls like it were.
            trained = {kind.family for kind in kinds if kind.backward}
            samples = (kind.plus(0, 0, kind.family in trained) for kind in own if kind.has_values)
            cases = [*_with_probes(cases, kinds), *filter(None, map(case_of, samples))]

        gaps = [f"{spec.name}: {file.calls(count)} can't be replayed, since {why}" for why, count in unfit.items()]
        if len(picked) < len(kinds):
            what = f"{len(picked):,} of its {len(kinds):,} kinds of call, spread over their lengths"
            gaps.append(f"{spec.name}: this run takes {what}. --kinds N takes more")
        if any(case.params["recorded"].shrinks_pool for case in cases):
            gaps.append(f"{spec.name}: large pools keep only the pages that their tables name, under new numbers")
        if cases and not timing and not any(case.probe for case in cases):
            gaps.append(f"{spec.name}: no call is small enough for the checks that vary a probe")
        groups = grouped(cases, lambda case: case.params["recorded"].trained).values()
        return cls([spec_for(spec, group) for group in groups], calls, recorded, gaps)


def _case(spec: Spec, call: RecordedCall, dtypes: Collection[str]) -> Case:
    """Returns the case of one `call`. Raises one of `_UNFIT` if it doesn't fit the `spec`, the table or our limits."""
    kind, nbytes = call.kind, call.nbytes()
    args = call.make(Draw(torch.float32, "meta", 0), spec)
    inspect.signature(spec.kernel).bind(**args)
    floats = [(each, x) for each in spec.inputs for x in calling.select(calling.floats(args), [each.name]).values()]
    under_test = [tensor.dtype for each, tensor in floats if not each.dtype]
    if not under_test or dtype_name(under_test[0]) not in dtypes:
        raise ValueError(f"the table has no row for {dtype_name(under_test[0]) if under_test else 'its dtypes'}")
    if (fixed := [each.name for each, _ in floats if each.range == "fixed"]) and not kind.has_values:
        raise ValueError(f"the values of {fixed[0]} can't be drawn: record with --values")

    ordinary, cost = False, float(sum(tensor.numel() for tensor in calling.tensors(args).values()))
    if _has_our_params(spec) and (params := contracts.case_params(spec.name, args)) and spec.domain:
        # Real and repeated values round in a correlated way.
        ordinary = spec.domain.is_ordinary(params) and not kind.has_values and not call.has_broadcast
        cost = spec.domain.cost(**params) if spec.domain.cost else cost
    digest = hashlib.sha256(kind.identity).hexdigest()[:8]
    name = "-".join(filter(None, [kind.label, "values" * kind.has_values, digest]))
    large = cost > _CPU_COST or nbytes > _CPU_BYTES
    return Case(name, {"recorded": call}, ordinary=ordinary, gpu_only=large, dtypes=(under_test[0],))


def _has_our_params(spec: Spec) -> bool:
    """Another suite may have a kernel of the same name as one of ours."""
    return {"H", "Hk", "D"} <= inspect.signature(spec.make_inputs).parameters.keys()


def _with_probes(cases: list[Case], kinds: list[Kind]) -> list[Case]:
    """Makes probes of the smallest cases of the families with the most work, since a probe gets about 100 tests."""
    by_kind = {id(case.params["recorded"].kind): case for case in cases}
    smallest: list[Case] = []
    for family in selection.families(kinds):
        usable = (by_kind[id(kind)] for kind in family if id(kind) in by_kind and _may_be_probe(by_kind[id(kind)]))
        smallest += itertools.islice(usable, 1)
    smallest.sort(key=lambda case: case.gpu_only)
    result = {case.id: case for case in cases}
    for group in grouped(smallest, lambda case: (case.dtypes, case.params["recorded"].trained)).values():
        for case in group[:_MOST_PROBES]:
            if (call := case.params["recorded"]).has_broadcast:
                params = {"recorded": dataclasses.replace(call, broadcasts=False)}
                case = dataclasses.replace(case, id=f"{case.id}-dense", params=params)
            result[case.id] = dataclasses.replace(case, probe=True)
    return list(result.values())


def _may_be_probe(case: Case) -> bool:
    """An empty tensor has no layout, and no element to spoil."""
    call: RecordedCall = case.params["recorded"]
    return all(0 not in each.shape for each in call.kind.tensors.values()) and call.nbytes() <= _LARGEST_PROBE_BYTES
