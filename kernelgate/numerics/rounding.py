"""Runs a reference with noise wherever a correct kernel may round. See "Default magnitudes" in docs/tolerances.md.

A value gets its noise when an operator reads it, and other noise for each reader, since a kernel may round it for one
use and not for another. Inputs, masks and whatever else a dtype holds exactly get none, and neither does a result.
"""

import enum
import functools
import itertools
import math
import random
import weakref
from collections.abc import Callable, Collection, Iterable, Iterator
from dataclasses import dataclass, replace

import torch
from torch import Tensor, UntypedStorage
from torch.utils._python_dispatch import _disable_current_modes

from kernelgate.expected import Format, Rounding, coarsest, is_float8, is_inexact, real_dtype
from kernelgate.numerics import operators
from kernelgate.numerics.compare import block_of
from kernelgate.numerics.operators import Kind
from kernelgate.numerics.shadows import InFloat64, Step, Trace
from kernelgate.numerics.views import has_storage

# A GPU's fast exp, division and root err by about two units in the last place. That is an eighth of a sum's noise.
_ONE_OPERATOR = 1 / 8
# No formula has more roundings in a row than this, but a loop has.
_LONGEST_CHAIN = 24
_SUMS = (Kind.SUM, Kind.PRODUCT)


class Narrowing(enum.Enum):
    """Which of the values that come from 16-bit inputs are rounded to 16 bits."""

    AS_WRITTEN = enum.auto()
    """All, but for those that a loop carries in float32."""
    NOT_IN_LOOPS = enum.auto()
    """All, but for those that a loop carries."""
    ONLY_TERMS = enum.auto()
    """Only what goes into a sum or a product, and what the reference itself holds in 16 bits."""
    NONE = enum.auto()


@dataclass(frozen=True)
class Origin:
    """Where the values in a storage come from.

    Args:
        dtype: the dtype in which a kernel may hold them.
        computed: whether they may have more digits than that.
        terms: the length of the sum that gave them, or 0.
        chain: how many roundings to 16 bits lie behind them, one after another.
        loose: whether they get noise although they are exact: FP8 numbers, whose products tensor cores add up with
            about 14 bits, and what the formula has rounded, which a kernel may take unrounded.
        regrouped: whether they are a backward pass's product, or multiples of one. A kernel may get their sum from
            other rounded factors, as FlashAttention does from its output, and then one that is small by chance errs
            like the rest of its row.
        least: for such multiples, the same multiples of that row's size.
    """

    dtype: torch.dtype
    computed: bool = False
    terms: int = 0
    chain: int = 0
    loose: bool = False
    regrouped: bool = False
    least: Tensor | None = None


@dataclass(frozen=True)
class Noise:
    """The settings of one run.

    Args:
        seed: decides the noise.
        scale: multiplies it.
        narrowing: where 16-bit noise goes.
        declared: a coarser format in which the kernel is declared to work.
        double: whether float64 values have only float64's noise.
        widened: whether the reference was given float64 tensors in place of the kernel's.
    """

    seed: int
    scale: float
    narrowing: Narrowing
    declared: Format | None
    double: bool
    widened: bool


class WithNoise(InFloat64):
    """Adds noise to the operands of each operator.

    Args:
        working: as for `InFloat64`.
        noise: how much.
        origins: for the tensors whose dtypes don't tell theirs.
        trace: that of a run without noise. An index beyond its ranges might end the process on a GPU.
    """

    rounds = True

    def __init__(
        self,
        working: Collection[torch.dtype],
        noise: Noise,
        origins: Iterable[tuple[Tensor, Origin]],
        trace: Trace,
    ) -> None:
        super().__init__(working)
        self._ranges, self._into_maxima = iter(trace.integer_ranges), iter(trace.into_maxima)
        self._noise, self._chance, self._narrowed = noise, random.Random(noise.seed), False
        self._origins: weakref.WeakKeyDictionary[UntypedStorage, Origin] = weakref.WeakKeyDictionary(
            {tensor.untyped_storage(): origin for tensor, origin in origins if has_storage(tensor)}
        )

    def origin(self, tensor: Tensor) -> Origin:
        """Returns where the values of `tensor` come from."""
        known = self._origins.get(tensor.untyped_storage()) if has_storage(tensor) else None
        origin, declared = known or origin_of(tensor.dtype), self._noise.declared
        if isinstance(declared, torch.dtype) and declared.itemsize == 2 and origin.dtype.itemsize > 2:
            return replace(origin, dtype=declared, computed=True)
        return origin

    def reading(self, step: Step) -> Callable[[Tensor], Tensor] | None:
        self._narrowed = False
        # In the first order, a selection stays as it is.
        if (
            step.kind in (Kind.COPY, Kind.NATIVE)
            or (step.kind is Kind.SELECTION and self._noise.scale < 1)
            or (step.kind is Kind.CAST and not (self.really_rounds(step) or _rounds_its_source(step)))
        ):
            return None
        # One multiplier hashes all operands, so that equal values stay equal, and round alike.
        return functools.partial(self._read, step, self._chance.getrandbits(63) | 1)

    def leaving(self, tensor: Tensor) -> None:
        """What happens out there is hidden, as in an operator that isn't PyTorch's own."""
        if tensor.is_floating_point() and 0 not in tensor.stride():
            step = Step(Tensor.numpy, Kind.SUM, (tensor,), [tensor], [], tensor.dtype)
            self.writable(tensor).data.copy_(self._read(step, self._chance.getrandbits(63) | 1, tensor.detach()))

    def into_maximum(self, grad: Tensor) -> Tensor:
        """Mirrors the noise in `grad` in half of the draws.

        A maximum that only shifts logits has a gradient of 0, which kernels leave out. In autograd it is the sum of the
        row's errors, negated, and would cancel them.
        """
        true = next(self._into_maxima, None)
        if true is None or true.shape != grad.shape or self._chance.getrandbits(1):
            return grad
        mirrored = grad.clone()
        with _disable_current_modes():
            self.writable(mirrored).data.neg_().add_(true, alpha=2)
        return mirrored

    def finished(self, step: Step, results: list[Tensor]) -> None:
        if step.makes_integers and results[0].numel() and (bounds := next(self._ranges, None)):
            self.held(results[0]).clamp_(*bounds)
        moves = step.kind in (Kind.COPY, Kind.CAST, Kind.SELECTION)
        origins = [self.origin(x) for x in step.operands]
        # A mask or a scale in 16 bits doesn't make float32 data narrow.
        most = 0 if moves or step.kind is Kind.PRODUCT else max((x.numel() for x in step.operands), default=0)
        dtypes = [origin.dtype for origin, x in zip(origins, step.operands, strict=True) if x.numel() >= most]
        chain = max((origin.chain for origin in origins), default=0) + self._narrowed
        regrouped, least = self._regrouping(step, origins, moves)
        for result in results:
            if not is_inexact(result.dtype) or not has_storage(result):
                continue
            dtype = coarsest([origin_of(result.dtype).dtype, *dtypes])
            if (loose := self.really_rounds(step)) or (step.kind is Kind.CAST and self._narrowed):
                origin = Origin(dtype, chain=chain, loose=loose)
            elif moves:
                computed = not origins or any(each.computed or each.dtype != dtype for each in origins)
                terms = max((each.terms for each in origins), default=0)
                origin = Origin(dtype, computed, terms, chain, any(each.loose for each in origins))
            else:
                origin = Origin(dtype, True, step.terms, chain)
            self._origins[result.untyped_storage()] = (
                replace(origin, regrouped=True, least=least) if regrouped else origin
            )

    def _regrouping(self, step: Step, origins: list[Origin], moves: bool) -> tuple[bool, Tensor | None]:
        """Returns `regrouped` and `least` for the results of `step`, whose operands have these `origins`."""
        if step.kind is Kind.PRODUCT:
            return torch._C._current_autograd_node() is not None, None
        sources = [at for at, origin in enumerate(origins) if origin.regrouped]
        if sources and moves:
            return True, origins[sources[0]].least
        if len(sources) == 1 and len(origins) == 2 and step.operator is torch.ops.aten.mul.Tensor:
            source, factor = step.operands[sources[0]], step.operands[1 - sources[0]]
            return True, self.wide(factor).abs() * self._least(source)
        return False, None

    def _least(self, tensor: Tensor) -> Tensor:
        """Returns how large each element of a `regrouped` tensor counts as, however small it is."""
        least = self.origin(tensor).least
        if least is not None and (least.shape, least.stride()) == (tensor.shape, tensor.stride()):
            return least
        squares = self.wide(tensor).abs().nan_to_num_(0, 0).square_()
        return squares.mean(-1, keepdim=True).sqrt_().div_(2).expand(tensor.shape) if tensor.dim() else squares.sqrt_()

    def _read(self, step: Step, multiplier: int, tensor: Tensor) -> Tensor:
        values = self.wide(tensor)
        if not has_storage(values) or not values.numel():
            return values
        parts = torch.view_as_real(values.resolve_conj()) if values.is_complex() else values.resolve_neg()
        narrow = self._narrow_format(step, tensor, parts)
        size = Rounding(narrow).unit if narrow else self._fine_noise(step, tensor, parts)
        if not size:
            return values
        self._narrowed |= narrow is not None
        # Equal terms meet different partial sums, so within a sum they don't round alike.
        by_place = not narrow and (step.kind is Kind.PRODUCT or operators.is_reduction(step.operator))
        leasts = _blocks(self._least(tensor)) if self.origin(tensor).regrouped and parts.shape == values.shape else None
        noisy = torch.empty_like(parts)
        for number, (block, out) in enumerate(zip(_blocks(parts), _blocks(noisy), strict=True)):
            hashes = block.view(torch.int64) * (_multipliers(multiplier, block, number) if by_place else multiplier)
            # Uniform, with a root mean square of `size`.
            out.copy_(hashes).mul_(math.sqrt(3) * 2.0**-63 * size * self._noise.scale)
            if narrow == "tf32":
                # Tensor cores cut the last bits off, so all values err one way, and a later step may magnify that.
                out += (multiplier // 2 % 2 - 0.5) * size * self._noise.scale
            if narrow == torch.float16:
                # What underflows has fewer digits, down to none.
                out *= (Rounding(narrow).floor / block.abs()).clamp_(1, 0.5 / size)
            if leasts:
                finite = block.nan_to_num(0, 0, 0)
                out.mul_(finite.hypot(next(leasts).nan_to_num(0, 0))).mul_(finite != 0).add_(block)
            else:
                out.add_(1).mul_(block)
        noisy = torch.view_as_complex(noisy.contiguous()) if values.is_complex() else noisy
        others = [x for x in step.operands if x is not tensor and x.shape == tensor.shape]
        if len(others) == 1 and operators.name_of(step.operator) == "add":
            # Adding 0 rounds nothing. Autograd does so at each step of a loop over `x[t]`.
            return torch.where(self.held(others[0]) == 0, values, noisy, out=noisy)
        return noisy

    def _narrow_format(self, step: Step, tensor: Tensor, values: Tensor) -> Format | None:
        """Returns the format coarser than float32 to which a kernel may round this operand, if there is one."""
        noise, origin = self._noise, self.origin(tensor)
        if noise.narrowing is Narrowing.NONE:
            return None
        # Tensor cores take both operands in one dtype.
        dtype = coarsest(self.origin(x).dtype for x in step.operands) if step.kind is Kind.PRODUCT else origin.dtype
        if step.kind in _SUMS and noise.declared:
            return coarsest([noise.declared, dtype])
        if dtype.itemsize > 2:
            return None
        # A loss's backward pass multiplies its incoming gradient by a constant, such as 1/n.
        factor = not tensor.dim() and operators.name_of(step.operator).endswith("loss_backward")
        term_by_term = step.kind is Kind.SUM and operators.may_round_terms(step.operator, step.terms)
        multiplied = step.kind is Kind.PRODUCT or (tensor.itemsize == 2 and step.kind is not Kind.CAST)
        if factor or (origin.loose and multiplied):
            return dtype
        as_written = tensor.itemsize == 2 or (noise.widened and tensor.dtype == torch.float64)
        in_reach = origin.chain < _LONGEST_CHAIN or (as_written and noise.narrowing is Narrowing.AS_WRITTEN)
        in_reach &= noise.narrowing is not Narrowing.ONLY_TERMS or tensor.itemsize == 2
        if term_by_term and in_reach and tensor.numel() > 1 and not _holds(torch.int8, values, 0):
            return dtype
        may_differ = origin.computed or origin.regrouped or origin.dtype != dtype
        return dtype if (in_reach or step.kind in _SUMS) and may_differ and not _holds(dtype, values, 2**-16) else None

    def _fine_noise(self, step: Step, tensor: Tensor, values: Tensor) -> float:
        """Returns the relative noise of float32, or of float64, that this operand may have."""
        origin = self.origin(tensor)
        dtype = torch.float64 if self._noise.double and real_dtype(tensor.dtype) == torch.float64 else torch.float32
        counts = operators.name_of(step.operator) in ("sum", "cumsum") and _holds(torch.int32, values, 0)
        if step.kind in _SUMS and not counts:
            return Rounding(dtype, max(step.terms, origin.terms)).noise
        exact = not origin.computed or _holds(torch.float32, values, 0)
        if exact and step.kind is not Kind.FUNCTION:
            return 0
        return Rounding(dtype, origin.terms).noise * (1 if origin.terms and not exact else _ONE_OPERATOR)


@functools.cache
def origin_of(dtype: torch.dtype) -> Origin:
    """Returns the origin of an input of `dtype`."""
    return Origin(torch.bfloat16, loose=True) if is_float8(dtype) else Origin(real_dtype(dtype))


def _rounds_its_source(cast: Step) -> bool:
    """Whether a cast reads 16 bits for a wider dtype, or decides on an integer or an FP8 number."""
    source = cast.args[1] if cast.written else cast.args[0]
    if cast.dtype is None or not isinstance(source, Tensor) or not source.is_floating_point():
        return False
    if not is_inexact(cast.dtype) or is_float8(cast.dtype):
        return source.dtype != cast.dtype
    return not cast.written and source.itemsize == 2 < cast.dtype.itemsize


def _blocks(values: Tensor) -> Iterator[Tensor]:
    """Yields views of whole rows of `values`, few enough at a time for a CPU's cache."""
    if values.dim() < 2 or values.numel() <= (most := block_of(values)):
        yield values
    elif values.dim() == 2 or values[0].numel() <= most:
        yield from values.split(max(1, most // values[0].numel()))
    else:
        for part in values:
            yield from _blocks(part)


def _holds(dtype: torch.dtype, values: Tensor, within: float) -> bool:
    """Whether `dtype` holds all `values`, to `within` a share of each. A glance at the last few mostly settles it."""
    glance = values[(-1,) * (values.dim() - 1)][-32:] if values.dim() else values
    parts = itertools.chain([glance], _blocks(values))
    return not any(bool(((x.to(dtype) - x).abs_() > within * x.abs()).any()) for x in parts)


def _multipliers(multiplier: int, block: Tensor, number: int) -> Tensor:
    """Returns a multiplier for each place along the last two axes of the `block` of that `number`."""
    shape = block.shape[-2:]
    places = torch.arange(shape.numel(), device=block.device).view(shape).add_(1 + (number << 32)).mul_(multiplier)
    return places.bitwise_xor_(places >> 29).mul_(multiplier).bitwise_or_(1)
