"""Tells a fault of the kernel from a call that asks too much, by giving the reference the same call."""

import contextlib
from collections.abc import Mapping, Sequence
from dataclasses import replace

import torch
from torch import Tensor

from kernelgate.draw import Draw
from kernelgate.expected import widest
from kernelgate.numerics import calling, compare, magnitudes
from kernelgate.numerics.calling import Results
from kernelgate.records import Record
from kernelgate.trial import Call, Trial

# A smooth formula doesn't notice the first, and a tie that breaks the other way moves it by more than the second.
_NUDGE, _JUMP = 2.0**-40, 2.0**-10
# Its square overflows float32.
_VAST = 2.0**64


class Control:
    """The reference of `trial` in the kernel's place. `example` is the kernel's first call, which has passed."""

    def __init__(self, trial: Trial, example: Call) -> None:
        weights = [replace(each, kernel=each.reference) for each in trial.parameters]
        self._trial = replace(trial.with_function(trial.spec.reference), parameters=weights, record=Record("", "", ""))
        self._kernel, self._example = trial, example

    def excuse(self, record: Record, error: Exception, latest: Sequence[Call]) -> str:
        """Says why the `error` in the test `record` shows no fault, if it doesn't. `latest` holds its last call."""
        if isinstance(error, torch.OutOfMemoryError):
            return "the GPU has too little free memory"
        if record.check == "cuda_graph" and "synchronizing CUDA operation" in str(error):
            return "it waits for the device, so it can't be captured"
        alone = self._trial.spec.input(record.variant) if record.check == "frozen_inputs" else None
        if alone and "carries no gradient" in str(error) and not self._example.results[str(alone.grad)].any():
            return "no result depends smoothly on this input"
        plain = self._plainly(self._example)
        if record.check == "autocast" and plain:
            with torch.autocast(self._trial.device.type, torch.bfloat16):
                cast = self._plainly(self._example)
            if not cast or not is_part_of(cast, plain):
                return "the reference changes under autocast, so the kernel may"
        # The reference may multiply by 0 what that check poisons.
        for call in latest if record.check != "unused_elements" else ():
            results = self._plainly(call) if plain else self._rounded(self._exactly(call))
            if not results or self.spoilt(results):
                return "on these values the reference itself overflows, gives NaN or raises"
            if self._has_ties(call) and not self._has_ties(self._example):
                return "these values have ties, which the kernel may break in another way than the reference"
            if self._has_repeats(call) and not self._is_right_on_copies(call):
                return "on such repeated values it misses the limits in separate, dense tensors too"
        return ""

    def spoilt(self, results: Results) -> list[str]:
        """Returns the names of the `results` that hold more NaN, ±∞ and vast values than for the example."""

        def count(tensor: Tensor) -> int:
            return int((~(tensor.to(widest(tensor.dtype)).abs() < _VAST)).sum())

        return [name for name, x in results.items() if count(x) > count(self._example.results.get(name, x))]

    def _plainly(self, call: Call) -> Results:
        """Returns what PyTorch makes of the reference in the kernel's dtypes, or nothing if it raises."""
        dense = dense_copy(call)
        with contextlib.suppress(Exception):
            return self._trial.run(dense.args, dense.grads)
        return {}

    def _exactly(self, call: Call) -> Results:
        dense = dense_copy(call)
        with contextlib.suppress(Exception):
            return magnitudes.exact_results(self._trial.spec, dense.args, dense.grads)
        return {}

    def _rounded(self, results: Results) -> Results:
        return {name: x.to(self._example.results.get(name, x).dtype) for name, x in results.items()}

    def _has_repeats(self, call: Call) -> bool:
        """Whether a check has broadcast a tensor or passed one twice, which can make everything cancel."""

        def repeats(tensors: list[Tensor]) -> int:
            return sum(0 in x.stride() for x in tensors) + len(tensors) - len({x.data_ptr() for x in tensors})

        return repeats([*call.args.values(), *call.grads.values()]) > repeats([*self._example.args.values()])

    def _is_right_on_copies(self, call: Call) -> bool:
        """Only errors of size count, since a NaN or an exception is a fault on any values."""
        dense, trial = dense_copy(call), replace(self._kernel, record=Record("", "", ""))
        with contextlib.suppress(Exception):
            made = trial.attempt(dense.args, (lambda _: dense.grads) if dense.grads else trial.gradients)
            if not self.spoilt(made.results):
                trial.assess(made)
        return not trial.record.heat_maps

    def _has_ties(self, call: Call) -> bool:
        spec, draw = self._trial.spec, Draw(torch.float64, self._trial.device, 0)
        wide = calling.map_floats(call.args, Tensor.double)
        free = calling.select(calling.floats(wide), [each.name for each in spec.inputs if each.range != "fixed"])
        nudged = {name: x * (1 + _NUDGE * draw.normal(*x.shape).to(x.device)) for name, x in free.items()}
        grads = calling.map_floats(call.grads, Tensor.double)
        before, after = (self._exactly(Call(args, grads, {})) for args in (wide, wide | nudged))
        for name in (name for name in before if name in after and not spec.results[name].choice):
            first, second, usual = (
                x[name].to(torch.complex128) for x in (before, after, before | self._example.results)
            )
            allowed = _JUMP * (first.abs() + compare.largest_of(usual.abs().nan_to_num(0, 0)))
            if first.shape != second.shape or ((first - second).abs() > allowed).any():
                return True
        return False


def dense_copy(call: Call) -> Call:
    """Returns `call` with a contiguous copy of each tensor."""

    def copies(tensors: Mapping[str, Tensor]) -> Results:
        return {name: x.detach().clone(memory_format=torch.contiguous_format) for name, x in tensors.items()}

    return Call(copies(call.args), copies(call.grads), copies(call.results))


def is_part_of(part: Mapping[str, Tensor], whole: Mapping[str, Tensor]) -> bool:
    """Whether each tensor in `part` has the shape, dtype, device and bits of its namesake in `whole`."""

    def form(tensor: Tensor) -> tuple[object, ...]:
        return tensor.shape, tensor.dtype, tensor.device

    return all(
        name in whole and form(x) == form(whole[name]) and compare.same_bits(x.detach(), whole[name]).all()
        for name, x in part.items()
    )
