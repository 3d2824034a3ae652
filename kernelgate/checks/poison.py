"""NaN around every input and in every fresh buffer, and guard bands around everything."""

from kernelgate.checks import Subject, Variant, check
from kernelgate.numerics import calling
from kernelgate.runtime import layouts, memory
from kernelgate.spec import Case
from kernelgate.trial import Trial, explaining


def variants(subject: Subject) -> list[Variant]:
    """Tails differ from case to case, so one dtype gets every small one."""
    every_case = subject.first_dtype
    cases = subject.cases(lambda case: case.probe or (every_case and not case.gpu_only and not case.many_programs))
    return [Variant(case) for case in cases]


@check(variants)
def guarded_memory(trial: Trial, case: Case) -> None:
    """On a CPU this also checks each load and store: bounds, memory that was never written, and races."""
    args = trial.inputs(**case.params)
    args = calling.with_tensors(args, {name: layouts.surrounded(x) for name, x in calling.tensors(args).items()})
    with memory.watched(trial):
        call = trial.attempt(args, lambda results: calling.map_floats(trial.gradients(results), layouts.surrounded))
    memory.check_surroundings(args, call.grads)
    with explaining("with NaN around every input and in every fresh buffer"):
        memory.check_written(trial, call.results)
        trial.assess(call, case.ordinary, case.float64)
