"""`assert_correct`: the strict rule on one call, in any test, with no plugin, spec or table."""

from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any

from kernelgate.choices import Choice
from kernelgate.errors import Fault
from kernelgate.example import example_of
from kernelgate.expected import Expected
from kernelgate.numerics.verdicts import TooWide
from kernelgate.spec import Function, Precision, Query


def assert_correct(
    kernel: Function,
    reference: Function,
    args: Sequence[Any],
    kwargs: Mapping[str, Any] | None = None,
    *,
    in_place: Collection[str] = (),
    write_only: Collection[str] = (),
    used_up: Collection[str] = (),
    nondifferentiable: Collection[str] = (),
    ill_conditioned: Collection[str] = (),
    choices: Mapping[str, Choice] | None = None,
    precision: Precision = None,
    expected: Callable[[Query], Mapping[str, Expected]] | None = None,
    outputs: Sequence[str] | None = None,
    ordinary: bool = True,
    limits: Mapping[str, float] | None = None,
    check_dtype: bool = True,
    seed: int = 0,
) -> None:
    """Asserts that `kernel(*args, **kwargs)` differs from `reference` by no more than a correct kernel's rounding.

    The gradients of all inputs and parameters that require one are checked too, except under `torch.no_grad()`. The
    kernel works on copies in guarded memory, so the caller's tensors stay as they are. Inputs have the names of the
    kernel's parameters, and outputs are called `out`, or `out[0]`, `out['lse']` and so on.

    Args:
        kernel: a function or module. It returns a tensor, None, or tuples, lists and dicts of them.
        reference: the formula in plain PyTorch, as a function or module. Whatever its dtypes, it runs in float64.
        args: the positional arguments of both.
        kwargs: their keyword arguments.
        in_place: inputs that the kernel updates, as the reference does too. What it leaves alone must keep its bits.
        write_only: inputs that both fill, as with `out=`.
        used_up: inputs that may hold anything afterwards, and outputs whose incoming gradients may.
        nondifferentiable: outputs and parameters whose gradients aren't to be judged.
        ill_conditioned: results that may pass even where the allowance is so wide that an error of 10% would.
        choices: a `TopK`, `Threshold` or `Nearest` for integer or boolean outputs. The others must be exact.
        precision: the coarser format in which the kernel works inside: "tf32", a dtype, or "inputs" for theirs.
        expected: gives values and magnitudes, as `Spec.expected` does. The gradient of `x` is then called `dx`.
        outputs: other names for the tensors that are returned, in order.
        ordinary: False for structured inputs, whose errors aren't independent. Only `max` then applies.
        limits: other values for `rms`, `max` or `bias`, in roundoffs.
        check_dtype: False accepts outputs in any dtype, and judges them in it.
        seed: for the incoming gradients.

    Raises:
        AssertionError: says which result is wrong, by how much and where, or why it can't be judged.
    """
    __tracebackhide__ = True
    example = example_of(
        kernel,
        reference,
        args,
        kwargs,
        in_place=in_place,
        write_only=write_only,
        used_up=used_up,
        nondifferentiable=nondifferentiable,
        ill_conditioned=ill_conditioned,
        choices=choices,
        precision=precision,
        expected=expected,
        outputs=outputs,
        ordinary=ordinary,
        limits=limits,
        check_dtype=check_dtype,
        seed=seed,
    )
    try:
        with example.ready():
            example.verify()
        return
    except Fault as fault:
        message, verdict = str(fault), "can't be judged" if isinstance(fault, TooWide) else "differs from its reference"
    raise AssertionError(f"{example.name} {verdict}:\n{message}")
