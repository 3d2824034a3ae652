"""Default magnitudes for any reference: how far its results move when it rounds wherever a correct kernel may."""

import contextlib
import math
import sys
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace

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
from kernelgate.spec import Arguments, Spec

# The first draws have their noise scaled down, and their deviations scaled up. That gives the first-order effect, in
# which no comparison tips. Later draws have it in full, for kernels whose own rounding tips one.
_FIRST_ORDER_DRAWS = 16
_FIRST_ORDER_SCALE = 2.0**-20
# Tensor cores truncate their float32 sum once in 16 terms, by up to 2⁻²³ of it.
_DRIFT_A_TERM = 2.0**-27

Formula = Callable[[Arguments, Mapping[str, Tensor]], Results]
"""Takes the arguments and the incoming gradients, and returns results by name. It may write to the arguments."""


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
        self.widened = False
        """Whether the formula refuses the kernel's dtypes, and is given float64."""
        try:
            mode, results = self._run(InFloat64)
        except (RuntimeError, TypeError, AssertionError) as error:
            if isinstance(error, torch.OutOfMemoryError) or dtypes <= {torch.float64}:
                raise
            self.widened = True
            try:
                mode, results = self._run(InFloat64)
            except (RuntimeError, TypeError, AssertionError) as other:
                error.add_note(f"The reference fails on float64 tensors as well: {other}")
                raise error from None
        self.double = dtypes == {torch.float64} or (torch.float64 in dtypes and not self.widened)
        """Whether the kernel works in float64."""
        self.dtypes = {name: tensor.dtype for name, tensor in results.items()}
        """The dtype that PyTorch would give each result."""
        self.values = {name: mode.wide(tensor.detach()).resolve_conj() for name, tensor in results.items()}
        self.terms, self.longest_product = mode.longest_sum, mode.longest_product
        self._decisions = mode.integer_ranges
        self.overwritten = [x for x in mode.overwritten if not compare.same_values(mode.held(x), x.detach()).all()]
        """The tensors from outside that the formula would have changed."""

    def estimates(
        self, seed: int, draws: Sequence[int], narrowing: Narrowing, declared: Format | None
    ) -> Iterator[dict[str, "Spread"]]:
        """Yields the spread of each inexact result after each number of `draws`. The next step changes it.

        `seed`, `narrowing` and `declared` are those of `Noise`.
        """
        spreads = {name: Spread(value) for name, value in self.values.items() if is_inexact(value.dtype)}
        double = self.double and not declared
        for start, stop in zip([0, *draws], draws, strict=False):
            for draw in range(start, stop if spreads else 0):
                scale = _FIRST_ORDER_SCALE if draw < _FIRST_ORDER_DRAWS and not double else 1
                noise = Noise(stable_seed(seed, draw), scale, narrowing, declared, double, self.widened)
                for name, moved in self._moved(noise).items():
                    if name in spreads and moved.shape == spreads[name].value.shape:
                        spreads[name].add(moved, scale)
            yield spreads

    def expected(self, name: str, spread: "Spread | None", stored: Format, declared: Format | None = None) -> Expected:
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

    def _moved(self, noise: Noise) -> Results:
        """Returns the results under `noise`, or none if it breaks the formula, as it may a Cholesky factorisation."""
        try:
            mode, results = self._run(lambda origins: WithNoise(noise, origins, self._decisions))
        except torch.OutOfMemoryError:
            raise
        except (RuntimeError, LookupError, ValueError, AssertionError):
            return {}
        return {name: mode.wide(tensor.detach()) for name, tensor in results.items()}

    def _run(self, make_mode: Callable[..., InFloat64]) -> tuple[InFloat64, Results]:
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
                tensors, grads = views.widened(tensors), views.widened(grads)
                pairs = zip([*tensors.values(), *grads.values()], narrow, strict=True)
                origins += [(wide, origin_of(tensor.dtype)) for wide, tensor in pairs]
            mode = make_mode() if make_mode is InFloat64 else make_mode(origins)
            for name in copies:
                mode.adopt(tensors[name])
            with mode.running():
                results = self._formula(calling.with_tensors(self._args, tensors), grads)
        for name in given.keys() - calling.select(given, self._changed).keys() if not mode.rounds else ():
            now = mode.held(tensors[name])
            written = tensors[name]._version if name in copies else now is not tensors[name]
            if written and not compare.same_values(now, given[name].detach()).all():
                raise ValueError(
                    f"the reference writes to {name}. Declare it `in_place` if the kernel must do the same, "
                    "`write_only` if its old values don't matter, or used up if its new ones don't"
                )
        return mode, results


@dataclass
class Spread:
    """How far a result has moved from its true `value` in the draws so far."""

    value: Tensor
    draws: int = 0
    _squares: Tensor | None = None
    _largest: Tensor | None = None
    """The largest deviation in a draw with noise in full."""
    _slopes: list[float] = field(default_factory=list)
    """For each draw, by what share the result as a whole has grown."""

    def __post_init__(self) -> None:
        self.typical = _typical(self.value)

    @property
    def unmoved(self) -> Tensor | bool:
        """Where no noise has reached the result."""
        return True if self._squares is None else self._squares == 0

    def add(self, moved: Tensor, scale: float) -> None:
        """Takes in the result `moved` of a draw whose noise was multiplied by `scale`."""
        deviation = (moved - self.value).nan_to_num_(0, 0, 0)
        size = self.value.abs().nan_to_num_(0, 0).add_(self.typical + 1e-300)
        if scale < 1:
            # What would be many times the value is a jump, as at a tie, and didn't shrink with the noise.
            deviation = (
                torch.where(deviation.abs() > 16 * scale * size, deviation, deviation / scale)
                if self.typical
                else deviation / scale
            )
        else:
            self._largest = deviation.abs() if self._largest is None else self._largest.maximum(deviation.abs())
        # What has cancelled would swamp the rest.
        weights = (self.value / size).nan_to_num_(0, 0, 0).mul_(deviation.abs() < size / 4).flatten()
        along, whole = torch.vdot(weights, (deviation / size).flatten()).real, weights.norm().square()
        self._slopes.append(float(along / whole) if whole else 0.0)
        squares = deviation.abs().square_()
        self._squares = squares if self._squares is None else self._squares.add_(squares)
        self.draws += 1

    def magnitude(self, unit: float) -> tuple[Tensor, float]:
        """Returns the magnitudes for roundoffs of `unit`, and the drift."""
        own = self.value.abs()
        if self._squares is None or not own.numel():
            return own, 0.0
        spread = (self._squares / self.draws).sqrt_()
        # A few draws may all be small by chance. The rest of the row shows that.
        spread = (spread.mean(-1, keepdim=True) / 2).minimum(spread * _luck(self.draws)).maximum(spread)
        if self._largest is not None:
            spread = spread.maximum(self._largest / 3)
        magnitude = spread.div_(unit).hypot_(own).clamp_(max=1e300)
        # A rounded factor that many elements share moves them all one way.
        shares = (own / magnitude).nan_to_num_(0)
        slope = math.hypot(*self._slopes) / math.sqrt(self.draws) * (1.25 if self.draws >= _FIRST_ORDER_DRAWS else 0.5)
        count = int(shares.count_nonzero())
        return magnitude, min(unit, slope * float(shares.norm()) / math.sqrt(count)) if count >= 16 else 0.0


def _luck(draws: int) -> float:
    return 4.0 if draws < _FIRST_ORDER_DRAWS else 2.0


def _typical(value: Tensor) -> float:
    """Returns about the size of a middling element of `value`. Far larger ones, such as masked logits, don't count."""
    flat = (torch.view_as_real(value) if value.is_complex() else value).flatten()
    counts = sum(
        torch.bincount((x.view(torch.int64) >> 52).bitwise_and_(2047), minlength=2048)
        for x in flat.split(compare.block_of(flat))
    )
    assert isinstance(counts, Tensor)
    lowest: list[tuple[int, int]] = []
    total = 0
    for exponent, count in enumerate(counts.tolist()[1:-1], 1):
        if count:
            if total >= 4 and exponent - lowest[-1][0] > 5:
                break
            total += count
            lowest.append((exponent, total))
    return next((2.0 ** (exponent - 1021) for exponent, below in lowest if 4 * below >= total and exponent < 2046), 0.0)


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
