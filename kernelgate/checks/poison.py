"""NaN around every input and in every fresh buffer, and guard bands around everything."""

from kernelgate.checks import Subject, Variant, check
from kernelgate.runtime import guarding, layouts
from kernelgate.spec import Case
from kernelgate.trial import Trial, explaining


def _variants(subject: Subject) -> list[Variant]:
    """Tails differ from case to case, so the first dtype gets every small case, and the others the probes."""
    return [Variant(case) for case in subject.cases(lambda case: case.probe or (subject.first_dtype and case.small))]


@check(_variants)
def guarded_memory(trial: Trial, case: Case) -> None:
    """Finds reads and writes outside a tensor. On a CPU it checks each load and store, for races too."""
    fixed = any(each.layout == "fixed" for each in trial.spec.inputs)
    surround = layouts.surrounded_as_it_is if fixed else layouts.surrounded
    call = guarding.attempt(trial, trial.inputs(**case.params), trial.gradients, surround)
    with explaining("with NaN around every input and in every fresh buffer"):
        trial.assess(call, case.ordinary, case.float64)
