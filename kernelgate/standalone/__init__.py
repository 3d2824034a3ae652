"""`check_kernel`: every generic check that one example allows, with no plugin, spec or table."""

from collections.abc import Mapping, Sequence
from typing import Any, Literal, Unpack

from kernelgate.errors import suggest
from kernelgate.example import Options, example_of
from kernelgate.spec import Function, LayoutContract, Unused
from kernelgate.standalone.report import Report


def check_kernel(
    kernel: Function,
    reference: Function,
    args: Sequence[Any],
    kwargs: Mapping[str, Any] | None = None,
    *,
    layouts: Mapping[str, LayoutContract] | None = None,
    ranges: Mapping[str, tuple[float, float] | Literal["fixed"]] | None = None,
    unused: Mapping[str, Unused] | None = None,
    repeatable: bool = True,
    waives: Mapping[str, str] | None = None,
    **options: Unpack[Options],
) -> Report:
    """Does what `assert_correct` does, and then again in other layouts, on other values and in other calling modes.

    It prints how many tests passed, and what it couldn't run. The caller's tensors stay as they are.

    Args:
        kernel: a function or module.
        reference: the formula in plain PyTorch, as a function or module.
        args: the positional arguments of both. Keep them small, since the kernel is called some hundred times.
        kwargs: their keyword arguments.
        layouts: by input, the layout that the kernel may assume: "contiguous", "dense_rows", or "fixed" for the one
            that it has. Without one, the kernel must be right on any layout, or raise.
        ranges: by input, the least and the most that it may hold, or "fixed". By default, only inputs that look like
            noise around zero are given other values.
        unused: by input, what it may hold where the reference doesn't depend on it: "anything" or "finite". By default
            only a paged cache may hold anything.
        repeatable: False if equal inputs may give other bits, as with atomic additions.
        waives: checks to leave out, each with the reason.
        options: the keywords of `assert_correct`.

    Returns:
        The record of each test.

    Raises:
        AssertionError: shows one failure for each cause.
    """
    __tracebackhide__ = True
    # The checks import Triton, which has to wait until the caller has chosen its interpreter or not.
    from kernelgate.standalone import running

    known = [*running.Declarations.__annotations__, *Options.__annotations__]
    for key in options.keys() - {*known}:
        raise TypeError(f"unknown keyword '{key}'; {suggest(key, known)}")
    example = example_of(kernel, reference, args, kwargs, **options)
    declared = running.Declarations(layouts or {}, ranges or {}, unused or {}, repeatable, waives or {})
    report = Report(example.name, running.run(example, declared, [*args, *(kwargs or {}).values()]))
    if report.with_outcome("failed"):
        raise AssertionError(str(report))
    print(report)
    return report
