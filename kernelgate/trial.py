"""One implementation in one dtype, put to the test: inputs → call → comparison → record."""

import contextlib
import functools
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from kernelgate.draw import Draw, stable_seed
from kernelgate.errors import Fault, Unsupported
from kernelgate.expected import Expected
from kernelgate.numerics import calling, compare, locate
from kernelgate.numerics.calling import Results
from kernelgate.numerics.perturbation import expected_by_perturbation
from kernelgate.numerics.precision import true_float32
from kernelgate.records import Record
from kernelgate.spec import Arguments, Case, Query, Spec
from kernelgate.suite import Suite
from kernelgate.suite.implementations import Implementation
from kernelgate.suite.tolerances import Limits, Row, dtype_name

Grads = Mapping[str, Tensor]
"""Incoming gradients by output name."""

Rule = Callable[[str, Tensor, Expected, Limits], compare.Comparison]

# Larger inputs aren't copied to see whether a call changes them.
_WATCHED_ELEMENTS = 2**24


@dataclass(frozen=True)
class Call:
    args: Arguments
    grads: Grads
    results: Results


@dataclass
class Trial:
    """The `trial` fixture."""

    spec: Spec
    impl: Implementation
    dtype: torch.dtype
    device: torch.device
    row: Row
    seed: int
    record: Record
    observers: list[Callable[[Arguments], contextlib.AbstractContextManager[Any]]] = field(default_factory=list)
    """Entered around each call of the implementation, with its arguments."""
    spoiled_process: bool = False
    """Set while a failure would leave this process unfit for further tests."""

    @classmethod
    def of(
        cls,
        suite: Suite,
        kernel: str,
        impl: Implementation,
        dtype: torch.dtype,
        device: torch.device,
        inputs: str,
        seed: int = 0,
        record: Record | None = None,
    ) -> "Trial":
        """The values depend on the kernel, on `inputs`, such as a case's id, and on `seed` alone."""
        name = dtype_name(str(dtype))
        record = record or Record("", kernel, "", impl.name, name)
        row = suite.rows(kernel)[name]
        return cls(suite.specs[kernel], impl, dtype, device, row, stable_seed(kernel, inputs, seed), record)

    @functools.cached_property
    def draw(self) -> Draw:
        return Draw(self.dtype, self.device, self.seed)

    def inputs(self, **params: Any) -> Arguments:
        return self.spec.make_inputs(self.draw, **params)

    def gradients(self, results: Results) -> dict[str, Tensor]:
        """Random incoming gradients for the differentiable outputs."""
        outputs = {
            out.name: results[out.name] for out in self.spec.outputs if out.differentiable and out.name in results
        }
        return {
            name: Draw(tensor.dtype, self.device, stable_seed(self.seed, name)).normal(*tensor.shape)
            for name, tensor in outputs.items()
        }

    def run(self, args: Arguments, grads: Grads | None = None) -> Results:
        """The outputs, and with `grads` also the gradients."""
        return self.attempt(args, (lambda _: grads) if grads else None).results

    def attempt(self, args: Arguments, make_grads: Callable[[Results], Grads] | None) -> Call:
        """One forward call, then one backward call if `make_grads` gives gradients for its outputs."""
        differentiate = make_grads is not None and self.spec.differentiable
        leaves = calling.with_leaves(self.spec, args) if differentiate else args
        grads: Grads = {}
        with self._unchanged(args), contextlib.ExitStack() as stack:
            for observer in self.observers:
                stack.enter_context(observer(args))
            results = self.forward(leaves)
            if make_grads is not None and differentiate:
                grads = make_grads(results)
                with self._unchanged({f"the gradient of {name}": grad for name, grad in grads.items()}):
                    found = self.backward(leaves, results, grads)
                results, grads = results | found, grads if found else {}
        return Call(args, grads, calling.detached(results))

    def forward(self, args: Arguments) -> Results:
        """The bare call, which never waits for the device."""
        try:
            return calling.call(self.spec, self.impl.function, args)
        except NotImplementedError as error:
            if self.impl.partial:
                raise Unsupported(str(error) or "no reason given") from None
            raise

    def backward(self, leaves: Arguments, outputs: Results, grads: Grads, retain: bool = False) -> Results:
        """The bare backward pass. Empty, with a note in the record, if the implementation has none."""
        try:
            found = calling.backward(self.spec, leaves, outputs, grads, retain)
        except NotImplementedError:
            if not self.impl.partial:
                raise
            found = {}
        if not found:
            if not self.impl.partial:
                raise Fault(f"{' and '.join(grads)} carries no gradient")
            self.record.note("backward is unsupported")
        return found

    def expect(
        self, args: Arguments, results: Results, grads: Grads | None = None, float64: bool = False
    ) -> Mapping[str, Expected]:
        def widened(tensors: Mapping[str, Any]) -> Arguments:
            return calling.map_floats(tensors, lambda tensor: tensor.to(torch.float64 if float64 else torch.float32))

        outputs = {output.name: results[output.name] for output in self.spec.outputs if output.name in results}
        query = Query(widened(args), widened(grads or {}), self.dtype, outputs, self.seed)
        with true_float32():
            return self.spec.expected(query) if self.spec.expected else expected_by_perturbation(self.spec, query)

    def judge(
        self,
        results: Results,
        expected: Mapping[str, Expected],
        ordinary: bool = False,
        dtype: torch.dtype | None = None,
    ) -> None:
        """Applies the strict rule to each of `results`, which are in `dtype` if that is given."""
        self.judge_by(functools.partial(compare.strict, ordinary=ordinary), results, expected, dtype)

    def judge_by(
        self, rule: Rule, results: Results, expected: Mapping[str, Expected], dtype: torch.dtype | None = None
    ) -> None:
        problems = [self._problem(rule, name, actual, expected[name], dtype) for name, actual in results.items()]
        if any(problems):
            raise Fault("\n".join(filter(None, problems)))

    def assess(self, call: Call, ordinary: bool = False, float64: bool = False) -> None:
        self.judge(call.results, self.expect(call.args, call.results, call.grads, float64), ordinary)

    def verify(self, args: Arguments, ordinary: bool = False, float64: bool = False) -> Call:
        """Runs forward and backward, and applies the strict rule to everything."""
        call = self.attempt(args, self.gradients)
        self.assess(call, ordinary, float64)
        return call

    def verify_case(self, case: Case) -> Call:
        return self.verify(self.inputs(**case.params), case.ordinary, case.float64)

    def _problem(self, rule: Rule, name: str, actual: Tensor, expected: Expected, dtype: torch.dtype | None) -> str:
        result, sample = self.spec.results[name], expected.sample
        shape = tuple(sample.shape if sample else expected.value.shape)
        if actual.shape != shape:
            return f"{name} has shape {tuple(actual.shape)}, but should have {shape}"
        if actual.dtype != (dtype := dtype or result.dtype or self.dtype):
            return f"{name} is {actual.dtype}, but should be {dtype}"
        if actual.device.type != self.device.type:
            return f"{name} is on {actual.device}, but the inputs are on {self.device}"
        comparison = rule(name, sample.take(actual) if sample else actual, expected, self.row.for_output(name))
        for measure in comparison.measures:
            self.record.add(measure)
        if not comparison.passed:
            axes = locate.axes_of(result.axes, shape, sample)
            self.record.heat_maps.append(locate.heat_map(name, axes, comparison.excess))
            return locate.explain(name, axes, comparison)
        if sample and actual.numel():
            extremes = torch.stack([actual.amin(), actual.amax()])
            if extremes.isnan().any() or (extremes.isinf().any() and not expected.value.isinf().any()):
                return f"{name} holds NaN or ±∞ outside the part that was compared"
        return ""

    @contextlib.contextmanager
    def _unchanged(self, args: Mapping[str, Any]) -> Iterator[None]:
        watched = {
            name: tensor for name, tensor in calling.tensors(args).items() if tensor.numel() <= _WATCHED_ELEMENTS
        }
        before = {name: tensor.detach().clone() for name, tensor in watched.items()}
        yield
        names = {tensor.name: tensor.axes for tensor in self.spec.inputs}
        for name, tensor in watched.items():
            changed = ~compare.same_bits(tensor.detach(), before[name])
            if changed.any():
                axes = locate.axes_of(names.get(name, ()), tensor.shape)
                raise Fault(f"the call changed {name}: {locate.whereabouts(axes, changed)}")


@contextlib.contextmanager
def explaining(context: str | Callable[[], str]) -> Iterator[None]:
    """Says under which conditions a failure came about. A function is asked only then."""
    try:
        yield
    except Exception as error:
        text = context() if callable(context) else context
        if isinstance(error, Fault):
            raise Fault(f"{text}:\n{error}") from None
        error.add_note(text)
        raise
