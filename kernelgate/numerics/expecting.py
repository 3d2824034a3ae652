"""Asks a spec what a call should have given, and fills in what its own `expected` leaves to the defaults."""

import dataclasses
import functools
from collections.abc import Iterator, Mapping, Sequence

import torch
from torch import Tensor

from kernelgate.choices import Choice
from kernelgate.expected import Expected, Format, Rounding, is_float8
from kernelgate.numerics import calling, compare, in_place, judging, magnitudes
from kernelgate.numerics.captured import Parameter
from kernelgate.numerics.precision import true_float32
from kernelgate.numerics.rounding import Narrowing
from kernelgate.numerics.spread import Spread
from kernelgate.spec import Arguments, Query, Spec

Answer = dict[str, Expected]
"""What is expected of each result, by name."""


class Answers:
    """What a spec says of one call. With default magnitudes, that grows surer with each draw of noise.

    Args:
        spec: the kernel's contract.
        query: the call, with its tensors as the kernel got them, and with all its results as `actual`.
        float64: whether the spec's own `expected` works in float64, and not in float32.
        parameters: the weights that the reference holds itself.
    """

    @true_float32()
    def __init__(self, spec: Spec, query: Query, float64: bool, parameters: Sequence[Parameter] = ()) -> None:
        self._spec, self._query, self._float64, self._parameters = spec, query, float64, parameters
        self._reference, self._own = self._ask(query.args)
        self._scores: dict[tuple[str, Format | None], Expected] = {}
        self._left_alone = self._unwritten()

    @property
    def by_default(self) -> bool:
        """Whether the magnitudes are the default ones."""
        return self._reference is not None

    @property
    def names(self) -> dict[str, None]:
        """The names of the results."""
        return dict.fromkeys(self._own if self._reference is None else self._reference.values)

    @property
    def has_products(self) -> bool:
        """Whether the reference may have a matrix product."""
        return self._reference is None or self._reference.longest_product > 0

    def after(
        self, draws: Sequence[int], narrowing: Narrowing = Narrowing.AS_WRITTEN, declared: Format | None = None
    ) -> Iterator[Answer]:
        """Yields the answer after each number of `draws`, or the only one if the spec has its own magnitudes.

        `narrowing` says what is rounded to 16 bits, and `declared` stands in for each result's precision.
        """
        spec, query, reference = self._spec, self._query, self._reference
        if reference is None:
            yield self._completed(self._own, {}, declared)
            return
        formats = {
            name: declared or judging.declared_format(spec.results[name], query.dtype) for name in reference.values
        }
        runs = {each: reference.estimates(query.seed, draws, narrowing, each) for each in formats.values()}
        for _ in draws:
            with true_float32():
                spreads = {each: next(run) for each, run in runs.items()}
            spread_of = {name: spreads[each].get(name) for name, each in formats.items()}
            found = {name: self._by_default(reference, name, spread_of[name], each) for name, each in formats.items()}
            yield self._completed(found, spread_of, declared)

    def _ask(self, args: Arguments) -> tuple[magnitudes.Reference | None, Answer]:
        spec, query = self._spec, self._query
        if not spec.expected:
            return magnitudes.reference_of(spec, args, query.grads, self._parameters), {}

        def widened(tensors: Mapping[str, Tensor]) -> Arguments:
            real = torch.float64 if self._float64 else torch.float32
            return calling.map_floats(tensors, lambda tensor: tensor.to(real))

        narrow = [each.name for each in spec.inputs if not each.widened]
        wide = args | widened({name: value for name, value in args.items() if name not in narrow})
        copies, outputs = calling.cloned(wide, spec.changed_by_forward), calling.without_gradients(spec, query.actual)
        return None, calling.flattened(
            spec.expected(Query(copies, widened(query.grads), query.dtype, outputs, query.seed))
        )

    def _by_default(
        self, reference: magnitudes.Reference, name: str, spread: Spread | None, declared: Format | None
    ) -> Expected:
        actual, dtype = self._query.actual.get(name), self._query.dtype
        stored = (self._spec.results[name].dtype or dtype) if actual is None else actual.dtype
        if is_float8(stored):
            # `judging.with_precision` takes it from there to FP8's roundoffs.
            return reference.expected(name, spread, declared or dtype)
        return reference.expected(name, spread, stored, declared)

    def _completed(self, found: Answer, spreads: Mapping[str, Spread | None], declared: Format | None) -> Answer:
        spec, query, found = self._spec, self._query, dict(found)
        before = calling.select(calling.tensors(query.args), [each.name for each in spec.inputs if each.in_place])
        for name, old in before.items():
            if name in found and (new := found[name]).kept is None:
                kept = compare.same_values(judging.covered(old, new), new.value.to(old.device))
                # An element that is computed may equal its old value by chance, but not under noise.
                found[name] = dataclasses.replace(
                    new, kept=kept & spread.unmoved if (spread := spreads.get(name)) else kept
                )
        for name, where in self._left_alone.items():
            filler = judging.covered(query.actual[name], found[name]).to(found[name].value)
            found[name] = dataclasses.replace(
                found[name], value=filler.where(where.to(filler.device), found[name].value)
            )
        for output in spec.outputs:
            if output.choice and output.name in found and (each := found[output.name]).scores is None:
                if each.sample:
                    raise ValueError(
                        f"`expected` gives a sample of {output.name}, so it must give the `scores` as well"
                    )
                key = output.name, declared or judging.declared_format(output, query.dtype)
                if key not in self._scores:
                    self._scores[key] = self._scores_of(output.choice, key[1])
                found[output.name] = dataclasses.replace(each, scores=self._scores[key])
        if spec.coordinates:
            coordinates = functools.partial(spec.coordinates, query.args)
            found = {name: dataclasses.replace(each, coordinates=coordinates) for name, each in found.items()}
        return found

    def _unwritten(self) -> dict[str, Tensor]:
        """Returns, for write-only inputs, where both the kernel and the reference leave the filler."""
        names = [each.name for each in self._spec.inputs if each.write_only]
        results = calling.select(self._query.actual, names)
        if not (filled := {name: x for name, x in results.items() if in_place.is_filler(x).any()}):
            return {}
        args = calling.cloned(self._query.args, filled)
        for tensor in calling.select(calling.tensors(args), filled).values():
            in_place.fill(tensor)
        reference, own = self._ask(args)
        found = own if reference is None else {name: Expected(x, x) for name, x in reference.values.items()}
        parts = {name: judging.covered(x, found[name]) for name, x in filled.items() if name in found}
        return {
            name: in_place.is_filler(part) & compare.same_values(part, found[name].value.to(part.device))
            for name, part in parts.items()
            if part.shape == found[name].value.shape
        }

    @true_float32()
    def _scores_of(self, choice: Choice, declared: Format | None) -> Expected:
        spec, query = self._spec, self._query

        def formula(args: Arguments, _: Mapping[str, Tensor]) -> calling.Results:
            return {"scores": calling.apply(spec, choice.scores, args)}

        reference = magnitudes.Reference(formula, query.args, {}, spec.changed_by_forward, self._parameters)
        value = reference.values["scores"]
        # An input that is ranked as it stands has met no rounding.
        if any(
            x.shape == value.shape and bool((x.double() == value).all()) for x in calling.floats(query.args).values()
        ):
            return Expected(value, torch.zeros_like(value))
        spread = next(reference.estimates(query.seed, [16], Narrowing.AS_WRITTEN, declared)).get("scores")
        scores = reference.expected("scores", spread, torch.float32, declared)
        # The scores may be rounded once more, to the dtype that PyTorch gives them, which errs by a roundoff at most.
        last = Rounding(reference.dtypes["scores"]).unit / Rounding(declared or torch.float32, scores.terms).unit / 3
        return dataclasses.replace(scores, magnitude=scores.magnitude.maximum(last * value.abs()))
