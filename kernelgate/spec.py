"""The typed description of a kernel. A test module that defines `SPEC = Spec(...)` inherits every generic check."""

import inspect
from collections.abc import Callable, Mapping, Sequence
from dataclasses import KW_ONLY, dataclass, field
from pathlib import Path
from types import ModuleType
from typing import Any, Literal, get_args

import torch
from torch import Tensor

from kernelgate.choices import Choice
from kernelgate.domain import Domain
from kernelgate.draw import Draw
from kernelgate.errors import suggest
from kernelgate.expected import Coordinates, Expected

Arguments = dict[str, Any]
"""A call's arguments by the kernel's parameter names. Those left out take their defaults."""

Function = Callable[..., Any]
"""Takes the kernel's arguments, and returns a tensor or a tuple of them in the order of `Spec.outputs`."""

Precision = torch.dtype | Literal["inputs", "tf32"] | None
"""The dtype whose rounding a result carries, if that is coarser than its own. "inputs" is the dtype under test."""

LayoutContract = Literal["contiguous", "dense_rows", "fixed"]
Unused = Literal["anything", "finite"]


def declared_name(name: str) -> str:
    """Returns the declared name behind a tensor's `name`: `xs` for `xs[0]`, which is one tensor of a list."""
    return name.partition("[")[0]


def _check_precision(name: str, precision: Precision) -> None:
    if precision not in (None, "inputs", "tf32") and not (
        isinstance(precision, torch.dtype) and precision.is_floating_point
    ):
        raise ValueError(
            f'the precision of {name} must be "inputs", "tf32" or a floating-point dtype, not {precision!r}'
        )


@dataclass(frozen=True)
class Input:
    """Declares a tensor argument, or a list of them.

    Args:
        name: the kernel's parameter.
        axes: a name for each axis. Axes that share a name have the same size. A tensor may lack the first ones.
        grad: the name of its gradient in the table and in messages. Only a floating-point tensor has one.
        dtype: its dtype and its gradient's, if that isn't the dtype under test.
        in_place: the forward pass updates it. The new value is a result, and what isn't written must keep its bits.
        write_only: the forward pass fills it, as with `out=`. The new value is a result; the old means nothing.
        used_up_by: the pass from which on it may hold anything.
        range: the least and the most that it may hold, or "fixed" for values that no check may alter.
        precision: the coarser dtype whose rounding its gradient and its new value carry.
        widened: False hands it to `Spec.expected` in its own dtype, as for a large cache of which little is read.
        layout: what the kernel may assume, so that no check tries anything else: "contiguous", "dense_rows" for a
            stride of 1 in the last axis, or "fixed" for the very strides that it is made with.
        unused: what its elements may hold where the reference doesn't depend on them: "anything", NaN included, or
            only "finite" values, which a kernel may multiply by 0. By default only a paged cache may hold anything.
    """

    name: str
    axes: tuple[str, ...]
    grad: str | None = None
    dtype: torch.dtype | None = None
    _: KW_ONLY
    in_place: bool = False
    write_only: bool = False
    used_up_by: Literal["forward", "backward"] | None = None
    range: tuple[float, float] | Literal["fixed"] | None = None
    precision: Precision = None
    widened: bool = True
    layout: LayoutContract | None = None
    unused: Unused | None = None

    def __post_init__(self) -> None:
        _check_precision(self.name, self.precision)
        words = {"used_up_by": ("forward", "backward"), "layout": get_args(LayoutContract), "unused": get_args(Unused)}
        for option, valid in words.items():
            if (word := getattr(self, option)) not in (None, *valid):
                raise ValueError(f"{self.name}: {option} must be {' or '.join(map(repr, valid))}, not {word!r}")
        if self.in_place + self.write_only + (self.used_up_by == "forward") > 1:
            raise ValueError(f'{self.name} can be only one of in_place, write_only and used_up_by="forward"')
        if self.write_only and self.grad:
            raise ValueError(f"{self.name} is write_only, so it has no gradient")
        match self.range:
            case None | "fixed":
                pass
            case (int() | float() as least, int() | float() as most) if least <= most:
                pass
            case _:
                raise ValueError(f'the range of {self.name} must be (least, most) or "fixed", not {self.range!r}')


@dataclass(frozen=True)
class Output:
    """Declares a returned tensor.

    Args:
        name: its name in the table and in messages. With that of an updated input, it is that input, returned.
        axes: a name for each axis.
        dtype: its dtype, if that isn't the dtype under test.
        differentiable: whether it carries a gradient.
        only_if: the argument that asks for it, if it isn't always returned.
        is_list: it is a list or tuple of such tensors, which are called `name[0]`, `name[1]` and so on.
        precision: the coarser dtype whose rounding it carries. For a `choice`, that of the scores, or else float32.
        choice: how an integer or boolean output is decided. Without one, it must equal the reference's.
        grad_used_up: the backward pass may overwrite its incoming gradient.
    """

    name: str
    axes: tuple[str, ...]
    dtype: torch.dtype | None = None
    differentiable: bool = False
    only_if: str | None = None
    _: KW_ONLY
    is_list: bool = False
    precision: Precision = None
    choice: Choice | None = None
    grad_used_up: bool = False

    def __post_init__(self) -> None:
        _check_precision(self.name, self.precision)
        if self.choice is not None:
            if not isinstance(self.choice, Choice) or type(self.choice) is Choice or not callable(self.choice.scores):
                raise ValueError(f"the choice of {self.name} must be a TopK, Threshold or Nearest of a function")
            if self.dtype is None or self.dtype.is_floating_point or self.is_list:
                raise ValueError(f"{self.name} is a choice, so it must be one tensor with an integer or boolean dtype")
        if self.grad_used_up and not self.differentiable:
            raise ValueError(f"{self.name} isn't differentiable, so it has no gradient to use up")


class _ByName(dict[str, Output]):
    """Looks up a tensor of a list, such as `xs[0]`, under the list's name."""

    def __missing__(self, name: str) -> Output:
        if declared_name(name) == name:
            raise KeyError(name)
        return self[declared_name(name)]


@dataclass(frozen=True)
class Case:
    """One problem to test or to time.

    Args:
        id: its name in the ids of tests. It also seeds the inputs.
        params: the keyword arguments of `Spec.make_inputs`.
        ordinary: it has random inputs and lengths of 63 or more, so that the limits on `rms` and `bias` apply too.
        loose: it is also compared with the compiled low-precision formula. This is for logits of order 1 only.
        probe: it is small and awkward, so the checks of layouts, memory, ranges and calling modes vary it.
        gpu_only: it is too large for the interpreter.
        many_programs: it has more than 65,535 tiny items. On a CPU its grids are checked without running them.
        float64: its values are extreme, so `Spec.expected` is given float64.
        dtypes: limits it to these of the table's dtypes. A benchmark without any is timed in the table's first.
        rivals: limits the peers that a benchmark times, `compiled` among them. Some take minutes to tune.
    """

    id: str
    params: Mapping[str, Any] = field(default_factory=dict)
    _: KW_ONLY
    ordinary: bool = True
    loose: bool = False
    probe: bool = False
    gpu_only: bool = False
    many_programs: bool = False
    float64: bool = False
    dtypes: tuple[torch.dtype, ...] | None = None
    rivals: tuple[str, ...] | None = None

    @property
    def small(self) -> bool:
        """Whether the interpreter can run it."""
        return not self.gpu_only and not self.many_programs


@dataclass(frozen=True)
class Invalid:
    """A call that must raise `ValueError` or `TypeError`.

    Args:
        id: its name in the ids of tests.
        argument: the argument that the suite's own kernel must name in its message.
        edit: takes the first probe's arguments, and returns those to replace.
        everyone: outside implementations must refuse the call as well, with any error.
    """

    id: str
    argument: str
    edit: Callable[[Arguments], Arguments]
    everyone: bool = False


@dataclass(frozen=True)
class Batch:
    """Says how a call's items lie in its tensors, so that the check `batch_invariance` can put them in other batches.

    Args:
        axis: the axis that has one entry for each item, such as a sequence.
        invariant: True if an item's results keep their bits in any batch, or the name of the option that asks for
            that. With False, only an `Impl` that is `batch_invariant` is held to it.
        packed: for each axis along which the items lie end to end, the input with their prefix sums.
        pages: for each axis of a pool's pages, the input with their numbers, whose last axis may be wider than needed.
        maxima: for each integer argument that bounds the lengths, the input with those lengths or their prefix sums.
    """

    axis: str
    _: KW_ONLY
    invariant: bool | str = True
    packed: Mapping[str, str] = field(default_factory=dict)
    pages: Mapping[str, str] = field(default_factory=dict)
    maxima: Mapping[str, str] = field(default_factory=dict)


@dataclass(frozen=True)
class Impl:
    """Declares a named implementation: a back end of the kernel, or a peer.

    Args:
        name: what `--impl` takes.
        load: returns the function, or raises `ImportError` with why it can't run here.
        partial: it may raise `NotImplementedError` for a call that it doesn't support.
        repeatable: it gives the same bits on every call. False waives that, and the summary says so.
        compile_for: the architectures for which a run without a GPU compiles this back end, such as (80, 90).
        gpu_only: it can't run under the interpreter.
        source: says which package or build stands behind the name, for saved runs.
        approximate: why this peer is known to miss the strict limits. It is then timed after a coarser check.
        waives: checks that it is excused from, each with the reason.
        batch_invariant: an item's results keep their bits in any batch, without being asked to. See `Spec.batch`.
    """

    name: str
    load: Callable[[], Function]
    _: KW_ONLY
    partial: bool = True
    repeatable: bool = True
    compile_for: tuple[int, ...] = ()
    gpu_only: bool = False
    source: Callable[[], str] | None = None
    approximate: str | None = None
    waives: Mapping[str, str] = field(default_factory=dict)
    batch_invariant: bool = False


@dataclass(frozen=True)
class Dialect:
    """Declares a signature other than the kernel's, in which `--impl FILE.py:FUNCTION@DIALECT` can call a function.

    Args:
        name: what follows the @.
        function: the usual name of such a function. One of this name needs no @.
        adapt: takes such a function, and returns one with the kernel's signature.
        mark: a parameter that tells it from other dialects of the same `function`. The first that fits is taken.
        import_file: imports a file that needs special care, and returns it with a remark for the summary. For any
            other file it returns None.
        repeatable: such a function gives the same bits on every call.
        waives: checks that it is excused from, each with the reason.
    """

    name: str
    function: str
    adapt: Callable[[Function], Function]
    _: KW_ONLY
    mark: str | None = None
    import_file: Callable[[Path], tuple[ModuleType, str] | None] | None = None
    repeatable: bool = True
    waives: Mapping[str, str] = field(default_factory=dict)


@dataclass(frozen=True)
class Query:
    """The call that `Spec.expected` is asked about.

    Args:
        args: the arguments. Floating-point tensors are float32, or float64 for an extreme case.
        grads: the incoming gradients by output name. Empty if only the forward pass is checked.
        dtype: the dtype in which the kernel got its inputs.
        actual: the kernel's outputs as returned, for a contract that defines one output by another.
        seed: for choosing a `Sample` of a large case.
    """

    args: Arguments
    grads: Mapping[str, Tensor]
    dtype: torch.dtype
    actual: Mapping[str, Tensor]
    seed: int


@dataclass(frozen=True)
class Work:
    """The least that a pass must do: `flops` operations on tensor cores, and `bytes` read plus written."""

    flops: float
    bytes: float


@dataclass(frozen=True, kw_only=True, eq=False)
class Spec:
    """A kernel's contract, from which every generic check follows.

    Args:
        kernel: the public function. Its name is also that of its test module and of its rows in the table.
        inputs: its tensor arguments.
        outputs: what it returns, in order.
        make_inputs: takes a `Draw` and a case's params, and returns the arguments by name. It must not read the values
            of floating-point tensors, since they may be meta tensors.
        cases: the problems to test. At least one is a probe.
        reference: the formula in plain PyTorch, for tensors in the kernel's dtypes and in float64.
        expected: returns values and magnitudes by result name. By default they come from how `reference` rounds.
        coordinates: takes the arguments, and says for messages what the indices along some axes stand for.
        low_precision: the formula as a model author would write it, in the input dtype. By default, `reference`.
        compiled: what the loose check calls. By default, `low_precision` under `torch.compile(fullgraph=True)`.
        factors: two inputs whose product is a logit. The range check drives it far above and below zero.
        invalid: calls that must be refused.
        backends: the back ends among which `kernel` chooses. Without any, `kernel` is the back end `triton`.
        backend_argument: the parameter that selects a back end, which therefore no case needs to vary.
        peers: other people's kernels, for `--impl` and the benchmarks.
        dialects: other people's signatures, in which `--impl` can call a function.
        benchmarks: the problems to time.
        work: takes the arguments, and whether the pass is backward. By default, one pass over every tensor.
        domain: what the search draws from. Without one, the kernel isn't searched.
        independent: axes along which items don't mix, so that a NaN in one must leave the others alone.
        propagates_nan: inputs whose NaN must come out wherever the reference's does.
        waives: checks that every implementation is excused from, each with the reason.
        compile_for: the architectures for which a run without a GPU compiles `kernel`. A back end names its own.
        rows_optional: a table without this kernel's rows leaves it out, unless `--kernel` names it.
        batch: what the items of a batch are, and whether their results must keep their bits in any other.
        takes_any_layout: `kernel` and its back ends may refuse no layout, except as an `Input` declares.
    """

    kernel: Function
    inputs: Sequence[Input]
    outputs: Sequence[Output]
    make_inputs: Callable[..., Arguments]
    cases: Sequence[Case]
    reference: Function
    expected: Callable[[Query], Mapping[str, Expected]] | None = None
    coordinates: Callable[[Arguments], Coordinates] | None = None
    low_precision: Function | None = None
    compiled: Function | None = None
    factors: tuple[str, str] | None = None
    invalid: Sequence[Invalid] = ()
    backends: Sequence[Impl] = ()
    backend_argument: str | None = None
    peers: Sequence[Impl] = ()
    dialects: Sequence[Dialect] = ()
    benchmarks: Sequence[Case] = ()
    work: Callable[[Arguments, bool], Work] | None = None
    domain: Domain | None = None
    independent: Sequence[str] = ()
    propagates_nan: Sequence[str] = ()
    waives: Mapping[str, str] = field(default_factory=dict)
    compile_for: tuple[int, ...] = (80, 90)
    rows_optional: bool = False
    batch: Batch | None = None
    takes_any_layout: bool = False

    def __post_init__(self) -> None:
        axes, inputs = {axis for each in self.inputs for axis in each.axes}, {each.name for each in self.inputs}
        uses = [("independent", self.independent, axes), ("propagates_nan", self.propagates_nan, inputs)]
        if batch := self.batch:
            options = [*batch.maxima, *([batch.invariant] if isinstance(batch.invariant, str) else [])]
            uses += [
                ("batch", [batch.axis, *batch.packed, *batch.pages], axes),
                ("batch", [*batch.packed.values(), *batch.pages.values(), *batch.maxima.values()], inputs),
                ("batch", options, set(inspect.signature(self.kernel).parameters)),
            ]
        for option, given, known in uses:
            if isinstance(given, str):
                raise ValueError(f"{option} takes a list of names, such as [{given!r}]")
            for name in set(given) - known:
                raise ValueError(f"{option}: no input has the name or axis '{name}'; {suggest(name, sorted(known))}")
        if not isinstance(self.waives, Mapping) or not all(isinstance(x, str) and x for x in self.waives.values()):
            raise ValueError("waives must give a reason for each check, as in {'cuda_graph': 'why'}")

    @property
    def name(self) -> str:
        """The kernel's name."""
        return self.kernel.__name__

    @property
    def differentiable(self) -> bool:
        """Whether any output carries a gradient."""
        return any(output.differentiable for output in self.outputs)

    @property
    def probes(self) -> list[Case]:
        """The small, awkward cases that checks vary."""
        return [case for case in self.cases if case.probe]

    @property
    def updated(self) -> list[str]:
        """The inputs whose new values are results."""
        return [tensor.name for tensor in self.inputs if tensor.in_place or tensor.write_only]

    @property
    def changed_by_forward(self) -> list[str]:
        """The inputs that the forward pass may change."""
        return self.updated + [tensor.name for tensor in self.inputs if tensor.used_up_by == "forward"]

    @property
    def used_up_inputs(self) -> list[str]:
        """The inputs that may hold anything after a call."""
        return [tensor.name for tensor in self.inputs if tensor.used_up_by]

    @property
    def writable(self) -> list[str]:
        """The inputs that either pass may change."""
        return list(dict.fromkeys(self.updated + self.used_up_inputs))

    @property
    def results(self) -> dict[str, Output]:
        """The declaration of every output, new value of an input, and gradient, by name."""
        results = _ByName({output.name: output for output in self.outputs})
        for tensor in self.inputs:
            for name in filter(None, [(tensor.in_place or tensor.write_only) and tensor.name, tensor.grad]):
                results.setdefault(str(name), Output(str(name), tensor.axes, tensor.dtype, precision=tensor.precision))
        return results

    def meta_inputs(self, dtype: torch.dtype, params: Mapping[str, Any]) -> Arguments:
        """Returns the arguments for `params` in `dtype` as meta tensors, which have shapes but take no memory."""
        return self.make_inputs(Draw(dtype, "meta", 0), **params)

    def layout_of(self, name: str) -> LayoutContract | None:
        """Returns the layout that the kernel may assume for the tensor `name`, if one is declared."""
        return declared.layout if (declared := self.input(name)) else None

    def input(self, name: str) -> Input | None:
        """Returns the declaration of the argument `name`, or of the list that holds a tensor such as `xs[0]`."""
        return next((tensor for tensor in self.inputs if tensor.name in (name, declared_name(name))), None)
