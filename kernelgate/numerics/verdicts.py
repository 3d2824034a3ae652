"""Judges a call by as few draws of noise as it takes, and says so when the allowance is too wide to judge by."""

import dataclasses
from collections.abc import Callable, Collection, Iterable, Mapping
from dataclasses import dataclass

import torch

from kernelgate.errors import Fault
from kernelgate.expected import Expected, Format, is_float8
from kernelgate.numerics import judging
from kernelgate.numerics.compare import Comparison
from kernelgate.numerics.expecting import Answer, Answers
from kernelgate.numerics.rounding import Narrowing

DRAWS = (16, 48)
"""After how many draws a result is compared, until it passes."""
HASTY_DRAWS = (0, 4, *DRAWS)
"""The same, where only the verdict counts, and not the size of the error."""

_MUCH = 0.25
_EXPLANATIONS: dict[Format, str] = {
    "tf32": "TF32 products, which `tl.dot` and cuDNN use for float32 by default. Ask for IEEE products, as with "
    '`input_precision="ieee"`, or declare precision="tf32"',
    torch.float8_e4m3fn: "FP8 products. If the kernel means to round their operands, declare "
    "precision=torch.float8_e4m3fn",
}
_IN_16_BITS = (
    "rounding to {dtype} where the reference doesn't, as in a narrow accumulator, or cuBLAS's partial sums. "
    "Keep those in float32, or declare precision={declared}"
)


@dataclass(frozen=True)
class Finding:
    """What the comparison of one result showed.

    Args:
        expected: what it was compared with, in its own unit.
        comparison: its errors, unless it didn't come to that.
        problem: what else is wrong, if anything.
        final: whether other magnitudes would change nothing, as for a wrong shape or an integer.
        blind: the share of it in which an error of 10% would have passed, if that is much.
    """

    expected: Expected
    comparison: Comparison | None = None
    problem: str = ""
    final: bool = False
    blind: float = 0.0

    @property
    def passed(self) -> bool:
        """Whether nothing is wrong."""
        return not self.problem and self.comparison is not None and self.comparison.passed


Examine = Callable[[str, Mapping[str, Expected], Format | None], Finding]
"""Compares the result of that name with an answer, as if it were declared to have that format, if one is given."""


def settle(
    answers: Answers, examine: Examine, names: Collection[str], draws: Iterable[int], ordinary: bool
) -> dict[str, Finding]:
    """Returns the finding for each result.

    Args:
        answers: what the spec says.
        examine: compares one result.
        names: those of the results.
        draws: `DRAWS` or `HASTY_DRAWS`.
        ordinary: whether the limits on `rms` and `bias` apply.
    """
    findings: dict[str, Finding] = {}
    # Where so much may be rounded that the allowance says little, a kernel can still pass by rounding less.
    for narrowing in Narrowing:
        found = _first_passes(answers.after(tuple(draws), narrowing), examine, names)
        for name, finding in found.items():
            blind = judging.blind_share(finding.expected, ordinary) if finding.passed and answers.by_default else 0
            if name not in findings or (finding.passed and blind <= _MUCH):
                findings[name] = dataclasses.replace(finding, blind=blind if blind > _MUCH else 0)
        if not (names := [name for name, finding in found.items() if finding.passed and findings[name].blind]):
            break
    return findings


def _first_passes(answers: Iterable[Answer], examine: Examine, names: Collection[str]) -> dict[str, Finding]:
    found: dict[str, Finding] = {}
    for answer in answers:
        found |= {name: examine(name, answer, None) for name in names}
        if not (names := [name for name in names if not found[name].passed and not found[name].final]):
            break
    return found


class TooWide(Fault):
    """Some results pass, but by so wide an allowance that this says little. `blind` has the `Finding.blind` of each."""

    def __init__(self, blind: Mapping[str, float]) -> None:
        shares = " and ".join(f"{share:.0%} of {name}" for name, share in blind.items())
        super().__init__(
            f"on these inputs, rounding alone moves the reference so far that an error of 10% would pass in {shares}, "
            "and the kernel needs that allowance. Use inputs on which less cancels, a finer dtype, or your own "
            f"`expected`. To accept it, pass ill_conditioned={list(blind)}, or in a spec give the case ordinary=False"
        )


def explanation(answers: Answers, examine: Examine, failed: Collection[str], inputs: Collection[torch.dtype]) -> str:
    """Names a coarser format that would give just the errors of the `failed` results, or nothing.

    `answers` and `examine` are `settle`'s, and `inputs` are the dtypes of the inputs.
    """
    narrow = next((each for each in (torch.bfloat16, torch.float16) if each in inputs), None)
    formats: list[Format] = ["tf32"] if answers.has_products and torch.float32 in inputs else []
    formats += [narrow] if narrow else [torch.float32] if torch.float64 in inputs else [torch.bfloat16]
    # Nearly any error is within FP8's, so more must speak for it.
    if answers.has_products and (any(map(is_float8, inputs)) or (narrow and answers.names.keys() <= {*failed})):
        formats.append(torch.float8_e4m3fn)
    for each in formats:
        answer = next(answers.after((4,), declared=each))
        findings = [examine(name, answer, each) for name in failed]
        measures = [measure for finding in findings if finding.comparison for measure in finding.comparison.measures]
        # Rounding spreads over all elements. A few wrong ones may be small enough too, but leave `rms` far lower.
        if all(finding.passed for finding in findings) and any(x.metric == "rms" and x.value > 0.05 for x in measures):
            cause = _EXPLANATIONS.get(each) or _IN_16_BITS.format(dtype=each, declared='"inputs"' if narrow else each)
            return f"The errors are of the size of {cause}."
    return ""
