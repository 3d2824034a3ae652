"""The typed description of a kernel. A test module that defines `SPEC = Spec(...)` inherits every generic check."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import KW_ONLY, dataclass, field
from typing import Any, Literal

import torch
from torch import Tensor

from kernelgate.choices import Choice
from kernelgate.domain import Domain
from kernelgate.errors import suggest
from kernelgate.expected import Expected

Arguments = dict[str, Any]
"""A call's arguments by the kernel's parameter names. Those left out take their defaults."""

Function = Callable[..., Any]
"""Takes the kernel's arguments, and returns a tensor or a tuple of them in the order of `Spec.outputs`."""

Precision = torch.dtype | Literal["inputs"] | None
"""The dtype whose rounding a result carries, if that is coarser than its own. "inputs" is the dtype under test."""


def declared_name(name: str) -> str:
    """`xs` for `xs[0]`, which is one tensor of a list."""
    return name.partition("[")[0]


def _check_precision(name: str, precision: Precision) -> None:
    if precision not in (None, "inputs") and not (isinstance(precision, torch.dtype) and precision.is_floating_point):
        raise ValueError(f'the precision of {name} must be "inputs" or a floating-point dtype, not {precision!r}')


@dataclass(frozen=True)
class Input:
    """A tensor argument, or a list of them. `grad` names its gradient in the table and in messages, if it has one."""

    name: str
    axes: tuple[str, ...]
    grad: str | None = None
    dtype: torch.dtype | None = None
    """Its dtype and its gradient's, if that isn't the dtype under test."""
    _: KW_ONLY
    in_place: bool = False
    """The forward pass updates it. The new value is a result of this name, and what isn't written keeps its bits."""
    write_only: bool = False
    """The forward pass fills it, as with `out=`. The new value is a result of this name; the old means nothing."""
    used_up_by: Literal["forward", "backward"] | None = None
    """From this pass on, it may hold anything."""
    range: tuple[float, float] | Literal["fixed"] | None = None
    """The least and the most that it may hold. "fixed" is for values with a structure, which no check may alter."""
    precision: Precision = None
    """Of its gradient and its new value."""

    def __post_init__(self) -> None:
        _check_precision(self.name, self.precision)
        if self.used_up_by not in (None, "forward", "backward"):
            raise ValueError(f'{self.name}: used_up_by must be "forward" or "backward", not {self.used_up_by!r}')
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
    """A returned tensor, in the input dtype unless `dtype` says otherwise.

    One with the name of an input that is `in_place` or `write_only` is that input, returned.
    """

    name: str
    axes: tuple[str, ...]
    dtype: torch.dtype | None = None
    differentiable: bool = False
    only_if: str | None = None
    """The argument that asks for this output, if it isn't always returned."""
    _: KW_ONLY
    is_list: bool = False
    """A list or tuple of such tensors, which are called `name[0]`, `name[1]` and so on."""
    precision: Precision = None
    """For a `choice`, that of its scores, which is otherwise float32's."""
    choice: Choice | None = None
    """How an integer or boolean output is decided. Without this, it must equal the reference's."""
    grad_used_up: bool = False
    """The backward pass may overwrite the incoming gradient."""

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
    """Each tensor of a list has the list's entry."""

    def __missing__(self, name: str) -> Output:
        if declared_name(name) == name:
            raise KeyError(name)
        return self[declared_name(name)]


@dataclass(frozen=True)
class Case:
    """One problem: `params` go to `Spec.make_inputs`. The id also seeds the inputs."""

    id: str
    params: Mapping[str, Any] = field(default_factory=dict)
    _: KW_ONLY
    ordinary: bool = True
    """Random inputs and lengths of 63 or more, so that errors are independent and `rms` and `bias` apply too."""
    loose: bool = False
    """Also compared with the compiled low-precision reference. For logits of order 1 only."""
    probe: bool = False
    """Small and awkward: the checks of layouts, memory, ranges, state and configurations vary this case."""
    gpu_only: bool = False
    """Too large for the interpreter."""
    many_programs: bool = False
    """Tiny items, more than 65,535 of them. On a CPU its grids are checked without running them."""
    float64: bool = False
    """The values are extreme, so the reference works in float64."""
    dtypes: tuple[torch.dtype, ...] | None = None
    """Limits the case to these among the table's dtypes. A benchmark without any is timed in the table's first."""
    rivals: tuple[str, ...] | None = None
    """Limits the peers that a benchmark times, `compiled` among them: some take minutes to tune for each shape."""


@dataclass(frozen=True)
class Invalid:
    """A call that must raise `ValueError` or `TypeError`: the first probe's arguments, with those that `edit` returns.

    Our own message must name `argument`. With `everyone`, outside implementations must refuse the call as well.
    """

    id: str
    argument: str
    edit: Callable[[Arguments], Arguments]
    everyone: bool = False


@dataclass(frozen=True)
class Impl:
    """A named implementation. `load` returns the function, or raises `ImportError` with why it can't run here."""

    name: str
    load: Callable[[], Function]
    _: KW_ONLY
    partial: bool = True
    """May raise `NotImplementedError` for a call that it doesn't support."""
    repeatable: bool = True
    """Gives the same bits on every call. False waives that, and the summary says so."""
    compile_for: tuple[int, ...] = ()
    """The architectures for which a run without a GPU compiles this back end, such as (80, 90)."""
    gpu_only: bool = False
    """Can't run under the interpreter."""
    source: Callable[[], str] | None = None
    """Says which package or build stands behind the name, for saved results."""
    approximate: str | None = None
    """Why this peer is known to miss the strict limits. It is then timed after a coarser check, and marked as such."""
    waives: Mapping[str, str] = field(default_factory=dict)
    """Checks that it is excused from, each with the reason."""


@dataclass(frozen=True)
class Query:
    """What `Spec.expected` is asked about. Floating-point tensors are float32, or float64 for an extreme case."""

    args: Arguments
    grads: Mapping[str, Tensor]
    """Incoming gradients by output name. Empty if only the forward pass is checked."""
    dtype: torch.dtype
    """The dtype in which the kernel got its inputs."""
    actual: Mapping[str, Tensor]
    """The kernel's outputs as returned, for a contract that defines one output in terms of another."""
    seed: int
    """For choosing a `Sample` of a large case."""


@dataclass(frozen=True)
class Work:
    """The least that a pass must do: tensor-core operations, and bytes read plus written."""

    flops: float
    bytes: float


@dataclass(frozen=True, kw_only=True, eq=False)
class Spec:
    """A kernel's contract. Its name is that of `kernel`, of its test module and of its rows in the table."""

    kernel: Function
    inputs: Sequence[Input]
    outputs: Sequence[Output]
    make_inputs: Callable[..., Arguments]
    """Called as `make_inputs(draw, **case.params)`. It must not read tensor values: `draw` may be on `meta`."""
    cases: Sequence[Case]
    reference: Function
    """The formula in plain PyTorch, given float32 or float64 tensors."""
    expected: Callable[[Query], Mapping[str, Expected]] | None = None
    """Values and magnitudes by output and gradient name. By default they come from perturbing `reference`."""
    low_precision: Function | None = None
    """The formula as a model author would write it, in the input dtype. By default, `reference` given that dtype."""
    compiled: Function | None = None
    """What the loose check calls. By default, `low_precision` under `torch.compile(fullgraph=True)`."""
    factors: tuple[str, str] | None = None
    """Two inputs whose product is a logit. The range check drives it far above and below zero."""
    invalid: Sequence[Invalid] = ()
    backends: Sequence[Impl] = ()
    """Our back ends, if `kernel` chooses among several. Otherwise `kernel` itself is the back end `triton`."""
    backend_argument: str | None = None
    """The parameter that selects among `backends`, which therefore no case needs to vary."""
    peers: Sequence[Impl] = ()
    benchmarks: Sequence[Case] = ()
    work: Callable[[Arguments, bool], Work] | None = None
    """Called as `work(args, backward)`. By default, no operations and one pass over every tensor."""
    domain: Domain | None = None
    """What the search draws from. Without one, the kernel isn't searched."""
    independent: Sequence[str] = ()
    """Axes along which an input's items reach only the same items of the results, so that a NaN must stay there."""
    propagates_nan: Sequence[str] = ()
    """Inputs whose NaN must come out wherever the reference's does."""
    waives: Mapping[str, str] = field(default_factory=dict)
    """Checks that every implementation is excused from, each with the reason."""
    compile_for: tuple[int, ...] = (80, 90)
    """The architectures for which a run without a GPU compiles `kernel`. Each of `backends` names its own."""
    rows_optional: bool = False
    """For a kernel that is newer than tables in use: one without its rows leaves it out, unless it is asked for."""

    def __post_init__(self) -> None:
        known = {
            "independent": [axis for tensor in self.inputs for axis in tensor.axes],
            "propagates_nan": [tensor.name for tensor in self.inputs],
        }
        for option, names in known.items():
            if isinstance(given := getattr(self, option), str):
                raise ValueError(f"{option} takes a list of names, such as [{given!r}]")
            for name in set(given).difference(names):
                raise ValueError(f"{option}: no input has the name or axis '{name}'; {suggest(name, sorted({*names}))}")
        if not isinstance(self.waives, Mapping) or not all(isinstance(x, str) and x for x in self.waives.values()):
            raise ValueError("waives must give a reason for each check, as in {'cuda_graph': 'why'}")

    @property
    def name(self) -> str:
        return self.kernel.__name__

    @property
    def differentiable(self) -> bool:
        return any(output.differentiable for output in self.outputs)

    @property
    def probes(self) -> list[Case]:
        return [case for case in self.cases if case.probe]

    @property
    def updated(self) -> list[str]:
        """The inputs whose new values are results."""
        return [tensor.name for tensor in self.inputs if tensor.in_place or tensor.write_only]

    @property
    def in_place(self) -> list[str]:
        """The inputs that the forward pass may change."""
        return self.updated + [tensor.name for tensor in self.inputs if tensor.used_up_by == "forward"]

    @property
    def used_up_inputs(self) -> list[str]:
        return [tensor.name for tensor in self.inputs if tensor.used_up_by]

    @property
    def used_up(self) -> list[str]:
        """The inputs that the backward pass may destroy, and the outputs whose incoming gradients it may."""
        return self.used_up_inputs + [output.name for output in self.outputs if output.grad_used_up]

    @property
    def writable(self) -> list[str]:
        """The inputs that either pass may change."""
        return list(dict.fromkeys(self.updated + self.used_up_inputs))

    @property
    def results(self) -> dict[str, Output]:
        """Every output, new value of an input, and gradient by name."""
        results = _ByName({output.name: output for output in self.outputs})
        for tensor in self.inputs:
            for name in filter(None, [(tensor.in_place or tensor.write_only) and tensor.name, tensor.grad]):
                results.setdefault(str(name), Output(str(name), tensor.axes, tensor.dtype, precision=tensor.precision))
        return results

    def input(self, name: str) -> Input | None:
        """The declaration of an argument, or of the list that holds a tensor such as `xs[0]`."""
        return next((tensor for tensor in self.inputs if tensor.name in (name, declared_name(name))), None)
