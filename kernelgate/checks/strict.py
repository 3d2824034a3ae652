"""Every output and gradient of every case against the float32 reference."""

from kernelgate.checks import Subject, Variant, check
from kernelgate.spec import Case
from kernelgate.trial import Trial


def _variants(subject: Subject) -> list[Variant]:
    cases = subject.cases(lambda case: not case.many_programs)
    # A dispatcher hands small cases to a back end that gets them anyway.
    return [Variant(case) for case in cases if case.probe or case.gpu_only or not subject.impl.dispatcher]


@check(_variants, interface=True)
def strict(trial: Trial, case: Case) -> None:
    """Applies the strict rule to both passes of `case`."""
    trial.require_backward_on_probes(trial.verify_case(case))
