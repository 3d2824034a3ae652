"""Calls repeat their bits, carry nothing over to the next, and launch everything on the current stream."""

import contextlib
import warnings
from collections.abc import Iterator

import torch

from kernelgate.checks import Subject, Variant, check, each_probe
from kernelgate.errors import Fault
from kernelgate.numerics import calling, compare, locate
from kernelgate.runtime import launches
from kernelgate.runtime.redrawing import redrawn, refill
from kernelgate.spec import Case
from kernelgate.trial import Call, Trial, explaining


@check(each_probe)
def first_call(trial: Trial, case: Case) -> None:
    """Judges the call in which autotuning happens, and requires the same bits of the second call."""
    args = trial.inputs(**case.params)
    with launches.tuning_afresh():
        with explaining("in the first call, during which any autotuning happens"):
            first = trial.verify(args, case.ordinary)
        kept = calling.cloned(first.results)
        second = trial.attempt(args, trial.gradients)
    if not trial.impl.declared.repeatable:
        trial.record.note("repeatability is waived")
        with explaining("in the second call"):
            return trial.assess(second, case.ordinary)
    with explaining("in two calls (if it adds with atomics, declare it not `repeatable`)"):
        _require_same(trial, kept, second.results, "differs between two calls with the same inputs")


def _large_cases(subject: Subject) -> list[Variant]:
    return [Variant(case) for case in subject.cases(lambda case: case.gpu_only) if subject.impl.declared.repeatable]


@check(_large_cases, stand_in=lambda limits, _: limits.largest)
def same_bits(trial: Trial, case: Case) -> None:
    """Runs a large case twice. A race needs a busy GPU, and may spoil one row that a sampled reference misses."""
    args = trial.inputs(**case.params)
    first, second = (trial.attempt(args, trial.gradients).results for _ in range(2))
    _require_same(trial, first, second, "differs between two calls with the same inputs")


@check(each_probe)
def new_values(trial: Trial, case: Case) -> None:
    """Judges later calls on new values: in the same buffers, and in new tensors where freed ones lay."""
    args = trial.inputs(**case.params)
    first = trial.attempt(args, trial.gradients).results
    # A result may be a view of an input.
    buffers = {tensor.untyped_storage().data_ptr() for tensor in calling.tensors(args).values()}
    first = {name: tensor for name, tensor in first.items() if tensor.untyped_storage().data_ptr() not in buffers}
    kept = calling.cloned(first)
    refill(args, redrawn(trial, case.params, args, step=1))
    with explaining("in a second call, with new values in the same buffers"):
        trial.verify(args, case.ordinary)
    third = refill(args, redrawn(trial, case.params, args, step=2, longer=True))
    with explaining("in a third call, without gradients and with new values in the same buffers"), torch.no_grad():
        trial.assess(trial.attempt(third, None), case.ordinary)
    del third
    for step, make_grads in ((1, trial.gradients), (0, None)):
        values = redrawn(trial, case.params, args, step, longer=not step)
        del args
        args = calling.cloned(values)
        with explaining("in a later call, with new tensors made after the earlier ones were freed"):
            trial.assess(trial.attempt(args, make_grads), case.ordinary)
    _require_same(trial, kept, first, "of an earlier call was overwritten by a later one")


@check(each_probe, needs="cuda", interface=True)
def cuda_graph(trial: Trial, case: Case) -> None:
    """Captures both passes in a CUDA graph, and judges a replay on new values."""
    args = trial.inputs(**case.params)
    stream, graph = torch.cuda.Stream(), torch.cuda.CUDAGraph()
    # A graph that its user still holds would tie a module's gradients to another stream.
    if holds_weights := any(each.grad for each in trial.parameters):
        trial.record.note("the backward pass of a function that holds its own weights wasn't captured in a CUDA graph")
    grads = trial.attempt(args, None if holds_weights else trial.gradients).grads
    fresh_grads = calling.map_floats(grads, lambda grad: grad.float().neg().to(grad.dtype))

    def step() -> calling.Results:
        leaves = calling.with_leaves(trial.spec, args) if grads else args
        outputs = trial.forward(leaves)
        return calling.detached(outputs | (trial.backward(leaves, outputs, grads) if grads else {}))

    torch.cuda.synchronize()
    with torch.cuda.stream(stream):
        with explaining("a call must not wait for the device"), _no_waiting():
            step()
        stream.synchronize()
        # A capture that fails leaves PyTorch's allocator and generators halfway.
        trial.spoiled_process = True
        with explaining("while capturing a CUDA graph: is every kernel launched on the current stream?"):
            graph.capture_begin()
            results = step()
            graph.capture_end()
        trial.spoiled_process = False
    fresh = redrawn(trial, case.params, args)
    refill(args, fresh)
    refill(dict(grads), fresh_grads)
    graph.replay()
    with explaining("in the replay of a CUDA graph with new values: is every kernel launched on the current stream?"):
        trial.assess(Call(fresh, fresh_grads, results), case.ordinary)


@contextlib.contextmanager
def _no_waiting() -> Iterator[None]:
    before = torch.cuda.get_sync_debug_mode()
    with warnings.catch_warnings(action="ignore"):
        # It warns that it may miss some waits. Capturing the graph finds those.
        torch.cuda.set_sync_debug_mode("error")
    try:
        yield
    finally:
        torch.cuda.set_sync_debug_mode(before)


def _require_same(trial: Trial, before: calling.Results, after: calling.Results, complaint: str) -> None:
    for name, tensor in before.items():
        if (differs := compare.other_bits(tensor, after[name])).any():
            axes = locate.axes_of(trial.spec.results[name].axes, tensor.shape)
            raise Fault(f"{name} {complaint}: {locate.whereabouts(axes, differs)}")
