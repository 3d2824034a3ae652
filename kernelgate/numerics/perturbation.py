"""Default magnitudes for any operation, from how much its results move when its inputs are nudged.

M² = f(x)² + the mean of ((f(x·(1 ± h)) − f(x)) / h)² over random signs.
"""

import dataclasses
import functools
from collections.abc import Callable, Collection, Mapping

import torch
from torch import Tensor

from kernelgate.choices import Choice
from kernelgate.expected import Expected, Rounding
from kernelgate.numerics import calling, compare
from kernelgate.numerics.calling import Results, floats, map_floats
from kernelgate.spec import Arguments, Query, Spec

_DRAWS = 16
_STEP = 2.0**-10

_Evaluate = Callable[[Arguments, Mapping[str, Tensor]], Results]


def expected_by_perturbation(spec: Spec, query: Query) -> dict[str, Expected]:
    """Returns the value and default magnitude of each of `spec`'s results for `query`."""
    evaluate = functools.partial(calling.call_with_gradients, spec, spec.reference)
    found = _perturbed(evaluate, query, [tensor.name for tensor in spec.inputs if tensor.in_place])
    return _with_underflow(evaluate, query, found) if query.dtype == torch.float16 else found


def scores_by_perturbation(spec: Spec, choice: Choice, query: Query) -> Expected:
    """Returns the scores of a `choice` of `spec` for `query`, with their default magnitudes."""

    def evaluate(args: Arguments, _: Mapping[str, Tensor]) -> Results:
        positional, keywords = calling.split(spec, args)
        return {"scores": choice.scores(*positional, **keywords).detach()}

    scores = _perturbed(evaluate, query, ())["scores"]
    # An input that is ranked as it stands has met no rounding.
    given = any(x.shape == scores.value.shape and bool((x == scores.value).all()) for x in floats(query.args).values())
    return Expected(scores.value, torch.zeros_like(scores.magnitude)) if given else scores


def _with_underflow(evaluate: _Evaluate, query: Query, found: dict[str, Expected]) -> dict[str, Expected]:
    """Widens the magnitudes for a float16 intermediate that underflows and is then multiplied, as in silu(a)·b.

    It does so only where the formula itself errs in float16, and only up to one underflow of the largest input.
    """
    sizes = [
        x.abs().nan_to_num(0, 0).amax() for x in (*floats(query.args).values(), *query.grads.values()) if x.numel()
    ]
    if (largest := max(map(float, sizes), default=0)) <= 1:
        return found
    try:
        halves = evaluate(map_floats(query.args, Tensor.half), map_floats(query.grads, Tensor.half))
    except RuntimeError:
        return found
    rounding, widened = Rounding(torch.float16), {}
    for name, half in floats(halves).items():
        expected = found[name]
        errors = (half.double() - expected.value).abs() / rounding.unit
        underflow = errors.where(errors <= rounding.floor * largest, 0)
        widened[name] = dataclasses.replace(expected, magnitude=expected.magnitude.maximum(underflow))
    return found | widened


def _perturbed(evaluate: _Evaluate, query: Query, in_place: Collection[str]) -> dict[str, Expected]:
    generators = functools.cache(lambda device: torch.Generator(device).manual_seed(query.seed))

    def nudged(tensor: Tensor) -> Tensor:
        signs = torch.randint(2, tensor.shape, generator=generators(tensor.device), device=tensor.device) * 2 - 1
        return tensor.double() * (1 + _STEP * signs.double())

    def unchanged(args: Arguments, results: Results) -> dict[str, Tensor]:
        before = calling.select(calling.tensors(args), in_place)
        return {name: compare.same_values(old, results[name]) for name, old in before.items()}

    # Float64 keeps the reference's own noise, which is divided by h, out of the magnitudes.
    args = map_floats(query.args, Tensor.double)
    values = evaluate(args, map_floats(query.grads, Tensor.double))
    kept = unchanged(args, values)
    values = map_floats(values, Tensor.double)
    squares = {name: value.square() for name, value in floats(values).items()}
    for _ in range(_DRAWS if squares else 0):
        args = map_floats(query.args, nudged)
        moved = evaluate(args, map_floats(query.grads, nudged))
        for name in squares:
            # A nudge may leave the function's domain, as past 1 for √(1 − x).
            squares[name] += ((moved[name].double() - values[name]) / _STEP).nan_to_num(0, 0, 0).square() / _DRAWS
        # An element that is computed may equal its old value by chance, but not after every nudge.
        kept = {name: kept[name] & same for name, same in unchanged(args, moved).items()}
    terms = max((size for tensor in floats(query.args).values() for size in tensor.shape), default=1)
    magnitudes = {name: squares[name].sqrt() if name in squares else values[name].new_zeros(()) for name in values}
    return {name: Expected(value, magnitudes[name], terms, kept=kept.get(name)) for name, value in values.items()}
