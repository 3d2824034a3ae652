"""Default magnitudes for any reference: how far its results move when it rounds wherever a correct kernel may."""

import contextlib
import sys
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import replace

import torch
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel

from kernelgate.draw import stable_seed
from kernelgate.expected import Expected, Format, Rounding, coarsest, is_inexact, real_dtype
from kernelgate.numerics import calling, compare, views
from kernelgate.numerics.calling import Results
from kernelgate.numerics.captured import Parameter
from kernelgate.numerics.rounding import Narrowing, Noise, WithNoise, origin_of
from kernelgate.numerics.shadows import InFloat64
from kernelgate.numerics.spread import FIRST_ORDER_DRAWS, Spread
from kernelgate.spec import Arguments, Spec

_FIRST_ORDER_SCALE = 2.0**-20
# Tensor cores truncate their float32 sum once in 16 terms, by up to 2⁻²³ of it.
_DRIFT_A_TERM = 2.0**-27

Formula = Callable[[Arguments, Mapping[str, Tensor]], Results]
"""Takes the arguments and the incoming gradients, and returns results by name. It may write to the arguments."""


class _UndeclaredWrite(ValueError):
    """The formula writes to an input that isn't declared to change."""


class Reference:
    """A formula on one set of arguments, with its true results.

    Args:
        formula: what to compute.
        args: the arguments, in the kernel's dtypes.
        grads: the incoming gradients.
        changed: the inputs that the formula may write to.
        parameters: the weights that it holds itself.

    Raises:
        ValueError: the formula writes to another input.
    """

    def __init__(
        self,
        formula: Formula,
        args: Arguments,
        grads: Mapping[str, Tensor],
        changed: Sequence[str] = (),
        parameters: Sequence[Parameter] = (),
    ) -> None:
        self._formula, self._args, self._grads, self._changed = formula, args, grads, changed
        self._parameters = parameters
        dtypes = {real_dtype(x.dtype) for x in calling.tensors(args).values() if is_inexact(x.dtype)}
        self._working = dtypes | {x.dtype for x in grads.values()} | {each.kernel.dtype for each in parameters}
        self.widened: torch.dtype | None = None
        """The dtype that the formula is given, if it refuses the kernel's."""
        mode, results = self._first_run([torch.float64, torch.float32] if dtypes - {torch.float64} else [])
        self.double = dtypes == {torch.float64} or (torch.float64 in dtypes and not self.widened)
        """Whether the kernel works in float64."""
        self.dtypes = {name: tensor.dtype for name, tensor in results.items()}
        """The dtype that PyTorch would give each result."""
        self.values = {name: mode.wide(tensor.detach()).resolve_conj() for name, tensor in results.items()}
        self.terms, self.longest_product = mode.longest_sum, mode.longest_product
        self._trace = mode.trace
        self.overwritten = [x for x in mode.overwritten if not compare.same_values(mode.held(x), x.detach()).all()]
        """The tensors from outside that the formula would have changed."""

    def estimates(
        self, seed: int, draws: Sequence[int], narrowing: Narrowing, declared: Format | None
    ) -> Iterator[dict[str, Spread]]:
        """Yields the spread of each inexact result after each number of `draws`. The next step changes it.

        `seed`, `narrowing` and `declared` are those of `Noise`.
        """
        spreads = {name: Spread(value) for name, value in self.values.items() if is_inexact(value.dtype)}
        double, widened = self.double and not declared, self.widened == torch.float64
        for start, stop in zip([0, *draws], draws, strict=False):
            for draw in range(start, stop if spreads else 0):
                scale = _FIRST_ORDER_SCALE if draw < FIRST_ORDER_DRAWS and not double else 1
                noise = Noise(stable_seed(seed, draw), scale, narrowing, declared, double, widened)
                self._draw(noise, spreads)
            yield spreads

    def expected(self, name: str, spread: Spread | None, stored: Format, declared: Format | None = None) -> Expected:
        """Returns the value of the result `name`, with the magnitudes that its `spread` gives.

        They are for a result that is `stored` in that format, and may be `declared` to have a coarser one.
        """
        value = self.values[name]
        if spread is None:
            return Expected(value, value.new_zeros((), dtype=torch.float64))
        inside = torch.float64 if self.double else torch.float32
        precision = coarsest([stored, declared or inside, inside])
        rounding = Rounding(precision, self.terms)
        magnitude, drift = spread.magnitude(rounding.unit)
        drift += 0 if self.double else _DRIFT_A_TERM * self.longest_product
        floor = spread.typical * rounding.ratio
        return Expected(value, magnitude, self.terms, drift=drift, precision=precision, floor=floor)

    def _first_run(self, others: Sequence[torch.dtype]) -> tuple[InFloat64, Results]:
        """Runs the formula without noise, on the kernel's dtypes or else on the first of the `others` that it takes."""
        errors = []
        for self.widened in (None, *others):
            try:
                return self._run()
            except (torch.OutOfMemoryError, _UndeclaredWrite):
                raise
            except (RuntimeError, TypeError, ValueError, AssertionError) as error:
                errors.append(error)
        if others:
            errors[0].add_note(f"The reference fails on float32 tensors as well, and on float64 ones: {errors[1]}")
        raise errors[0]

    def _draw(self, noise: Noise, spreads: Mapping[str, Spread]) -> None:
        """Adds the results under `noise` to `spreads`, unless it breaks the formula, as it may a factorisation."""
        try:
            mode, results = self._run(noise)
        except torch.OutOfMemoryError:
            raise
        except (RuntimeError, LookupError, ValueError, AssertionError):
            return
        for name, spread in spreads.items():
            if name in results and results[name].shape == spread.value.shape:
                spread.add(mode.wide(results.pop(name).detach()), noise.scale)

    def _run(self, noise: Noise | None = None) -> tuple[InFloat64, Results]:
        given, recording = calling.tensors(self._args), bool(self._grads) or torch.is_grad_enabled()
        with torch.inference_mode(False), torch.set_grad_enabled(recording), _as_a_reference(given):
            copies = views.copied(given, calling.select(given, self._changed))
            tensors = {name: views.alias(copies.get(name, tensor)) for name, tensor in given.items()}
            grads = {name: views.alias(grad) for name, grad in self._grads.items()}
            origins = [
                (each.reference, replace(origin_of(each.kernel.dtype), computed=True))
                for each in self._parameters
                if each.kernel.dtype != each.reference.dtype
            ]
            if self.widened:
                narrow = [*tensors.values(), *grads.values()]
                tensors, grads = views.widened(tensors, self.widened), views.widened(grads, self.widened)
                pairs = zip([*tensors.values(), *grads.values()], narrow, strict=True)
                origins += [(wide, origin_of(tensor.dtype)) for wide, tensor in pairs]
            mode = WithNoise(self._working, noise, origins, self._trace) if noise else InFloat64(self._working)
            for name in copies:
                mode.adopt(tensors[name])
            with mode.running():
                results = self._formula(calling.with_tensors(self._args, tensors), grads)
        for name in given.keys() - calling.select(given, self._changed).keys() if noise is None else ():
            now = mode.held(tensors[name])
            written = tensors[name]._version if name in copies else now is not tensors[name]
            if written and not compare.same_values(now, given[name].detach()).all():
                raise _UndeclaredWrite(
                    f"the reference writes to {name}. Declare it `in_place` if the kernel must do the same, "
                    "`write_only` if its old values don't matter, or used up if its new ones don't"
                )
        return mode, results


@contextlib.contextmanager
def _as_a_reference(tensors: Mapping[str, Tensor]) -> Iterator[None]:
    """Makes PyTorch take its plainest operators, in this thread, and draw the same random numbers in each run."""
    with contextlib.ExitStack() as stack:
        stack.enter_context(same_random_numbers(tensors))
        stack.enter_context(sdpa_kernel(SDPBackend.MATH))
        stack.enter_context(torch.autograd.set_multithreading_enabled(False))
        # Their public switches are refused once PyTorch's testing tools have been imported.
        for backend in ("mkldnn", "cudnn"):
            switch = getattr(torch._C, f"_set_{backend}_enabled")
            stack.callback(switch, getattr(torch.backends, backend).enabled)
            switch(False)
        if "torch._dynamo" in sys.modules:
            stack.enter_context(torch.compiler.set_stance("force_eager"))
        yield


def same_random_numbers(tensors: Mapping[str, Tensor]) -> contextlib.AbstractContextManager[None]:
    """Returns a context after which the random generators of the devices of `tensors` are as they were."""
    return torch.random.fork_rng({x.device for x in tensors.values() if x.is_cuda})


def reference_of(
    spec: Spec, args: Arguments, grads: Mapping[str, Tensor], parameters: Sequence[Parameter] = ()
) -> Reference:
    """Returns `spec`'s reference on `args`, with the gradients of inputs and `parameters` if there are `grads`."""
    weights = {each.grad: each.reference for each in parameters if each.grad}

    def formula(args: Arguments, grads: Mapping[str, Tensor]) -> Results:
        leaves = calling.with_leaves(spec, args) if grads else args
        outputs = calling.call_writing(spec, spec.reference, leaves)
        if grads:
            outputs |= calling.backward(spec, leaves, outputs, grads, parameters=weights)
        return outputs

    return Reference(formula, args, grads, spec.changed_by_forward, parameters)


def exact_results(spec: Spec, args: Arguments, grads: Mapping[str, Tensor] | None = None) -> Results:
    """Returns the results of `spec`'s reference for `args` in float64, with the gradients if there are `grads`."""
    return reference_of(spec, args, grads or {}).values
