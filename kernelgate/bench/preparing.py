"""Keeps a dialect's translation of the arguments out of the timed call."""

import contextlib
import functools
from collections.abc import Callable

from kernelgate.bench.workload import Values, Workload
from kernelgate.numerics import calling
from kernelgate.spec import Arguments
from kernelgate.suite import signatures
from kernelgate.trial import Trial


def forward_call(trial: Trial, workload: Workload, values: Values) -> Callable[[], calling.Results]:
    """Returns `trial`'s forward call, for when `workload`'s inputs hold `values`.

    A function in a dialect gets its metadata now, as a server builds it once for all layers. That is done anew for
    every call, and may wait for the device.
    """
    spec, prepare = trial.spec, signatures.first_step(trial.impl.function)
    # The suite's own kernels are timed whole.
    if prepare and not trial.impl.own:
        workload.inputs.fill(calling.tensors(values.args))
        unasked = {output.only_if: False for output in spec.outputs if output.only_if}
        for args in (workload.args, workload.args | unasked):
            with contextlib.suppress(NotImplementedError):
                return _prepared(trial, prepare, args)
    return lambda: trial.forward(workload.args)


def _prepared(trial: Trial, prepare: signatures.Prepare, args: Arguments) -> Callable[[], calling.Results]:
    positional, keywords = calling.split(trial.spec, args)
    call = prepare(*positional, **keywords)
    trial.record.note("the translation of its arguments isn't timed")
    return functools.partial(trial.with_function(lambda *_, **__: call()).forward, args)
