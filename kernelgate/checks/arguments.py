"""Bad arguments are refused, and no option goes untested."""

import re

import pytest

from kernelgate.checks import Subject, Variant, check
from kernelgate.errors import Fault, Unsupported
from kernelgate.numerics import calling
from kernelgate.spec import Case, Invalid
from kernelgate.trial import Trial


def _invalid_variants(subject: Subject) -> list[Variant]:
    own, public = subject.impl.own, subject.impl.public
    calls = [
        invalid for invalid in subject.spec.invalid if (public and subject.first_dtype if own else invalid.everyone)
    ]
    return [Variant(case, invalid.id, {"invalid": invalid}) for case in subject.probes[:1] for invalid in calls]


@check(_invalid_variants, interface=True)
def refusal(trial: Trial, case: Case, invalid: Invalid) -> None:
    """Requires the call that `invalid` describes to raise."""
    args = trial.inputs(**case.params)
    if not trial.impl.own:
        # Whatever declines the valid call would seem to refuse the invalid one.
        trial.run(args)
    # Someone else's code may refuse in any way that it likes. A Fault is ours: it means that a kernel ran.
    accepted = (ValueError, TypeError) if trial.impl.own else Exception
    try:
        trial.run(args | invalid.edit(args))
    except Fault as fault:
        raise Fault(f"the call must be refused ({invalid.id}), but it ran:\n{fault}") from None
    except Unsupported:
        return
    except accepted as error:
        if trial.impl.own and not re.search(rf"\b{re.escape(invalid.argument)}\b", str(error)):
            raise Fault(f"the message doesn't name the argument {invalid.argument}: {error}") from None
        return
    raise Fault(f"the call must be refused because of {invalid.argument} ({invalid.id}), but it returned")


def _option_variants(subject: Subject) -> list[Variant]:
    return [Variant(Case("all"), options={"subject": subject})] if subject.impl.public and subject.first_dtype else []


@check(_option_variants, interface=True)
def options_varied(trial: Trial, _: Case, subject: Subject) -> None:
    """Requires each optional argument to differ from its default in some small case."""
    parameters = calling.signature(trial.spec.kernel).parameters.values()
    options = [option for option in parameters if option.default is not option.empty]
    options = [option for option in options if option.name != trial.spec.backend_argument]
    if not options:
        pytest.skip("the kernel has no optional arguments")
    calls = [subject.meta_inputs(case) for case in trial.spec.cases if case.small]
    same = [x for x in options if all(repr(args.get(x.name, x.default)) == repr(x.default) for args in calls)]
    if same:
        raise Fault(
            f"no small case varies {', '.join(f'{each.name} (by default {each.default!r})' for each in same)}.\n"
            "Give each another value in some case. To leave options out of the contract, make the spec's kernel a "
            "function without them, or waive options_varied"
        )
