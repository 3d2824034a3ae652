"""More tiny items than the second and third axes of a CUDA grid can hold."""

from kernelgate.checks import Subject, Variant, check
from kernelgate.interpreter import memcheck
from kernelgate.search.limits import Limits
from kernelgate.spec import Case
from kernelgate.trial import Trial


def _variants(subject: Subject) -> list[Variant]:
    return [Variant(case) for case in subject.cases(lambda case: case.many_programs)]


@check(_variants, stand_in=Limits.with_many_items)
def huge_grid(trial: Trial, case: Case) -> None:
    """Judges the case on a GPU. On a CPU, it holds each launch's grid to CUDA's limits without running it."""
    if trial.device.type == "cuda":
        trial.verify_case(case)
        return
    with memcheck.grids_only() as grids:
        call = trial.attempt(trial.inputs(**case.params), trial.gradients)
    if grids:
        trial.record.note("huge grids were held to CUDA's limits, but not run")
    else:
        trial.assess(call, case.ordinary, case.float64)
