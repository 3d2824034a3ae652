"""The typed description of a kernel. A test module that defines `SPEC = Spec(...)` inherits every generic check."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import KW_ONLY, dataclass, field
from typing import Any

import torch
from torch import Tensor

from kernelgate.domain import Domain
from kernelgate.expected import Expected

Arguments = dict[str, Any]
"""A call's arguments by the kernel's parameter names. Those left out take their defaults."""

Function = Callable[..., Any]
"""Takes the kernel's arguments, and returns a tensor or a tuple of them in the order of `Spec.outputs`."""


@dataclass(frozen=True)
class Input:
    """A tensor argument. `grad` names its gradient in the table and in messages, if it has one."""

    name: str
    axes: tuple[str, ...]
    grad: str | None = None
    dtype: torch.dtype | None = None
    """Its dtype and its gradient's, if that isn't the dtype under test."""


@dataclass(frozen=True)
class Output:
    """A returned tensor, in the input dtype unless `dtype` says otherwise."""

    name: str
    axes: tuple[str, ...]
    dtype: torch.dtype | None = None
    differentiable: bool = False
    only_if: str | None = None
    """The argument that asks for this output, if it isn't always returned."""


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
    def results(self) -> dict[str, Output]:
        """Every output and gradient by name."""
        gradients = [Output(tensor.grad, tensor.axes, tensor.dtype) for tensor in self.inputs if tensor.grad]
        return {result.name: result for result in (*self.outputs, *gradients)}
