"""A kernel that is right only in the first call of a shape fails, in whichever calling mode that happens."""

import re

import pytest
import torch

from kernelgate import Case, Fault, Input, Output, Spec

from . import plain
from .running import run_check, trial_for, trial_of

IN_MODE = {
    "gradients": lambda x: x.requires_grad,
    "no_grad": lambda x: not torch.is_grad_enabled(),
    "inference_mode": lambda x: x.is_inference(),
    "default_device": lambda x: torch._C._is_torch_function_mode_enabled(),
    "compile": lambda x: torch.compiler.is_compiling() and not x.requires_grad,
    "compile_gradients": lambda x: torch.compiler.is_compiling() and x.requires_grad,
}


def product(a, b):
    return a * b


SPEC_OF_PRODUCT = Spec(
    kernel=product,
    inputs=[Input("a", ("row", "column"), "da"), Input("b", ("row", "column"), "db")],
    outputs=[Output("out", ("row", "column"), differentiable=True)],
    make_inputs=lambda draw: {"a": draw.normal(5, 67), "b": draw.normal(5, 67)},
    cases=[Case("small", probe=True)],
    reference=product,
)


@pytest.fixture
def run_mode(context):
    def run(function, mode, **declared):
        trial = trial_for(context, SPEC_OF_PRODUCT, function, **declared)
        run_check(trial, rf"repeated_calls.*-{mode}\]")
        assert trial.record.measures

    return run


def remembering(goes_wrong):
    """Decides in the first call of some strides what all later ones do, as a recorded plan does."""
    plans = {}

    def replayed(a, b):
        key = (a.stride(), b.stride())
        if plans.get(key):
            b = b.flip(1)
        if key not in plans:
            plans[key] = goes_wrong(b)
        return a * b

    return replayed


@pytest.mark.parametrize("mode", IN_MODE)
def test_a_wrong_replay_fails_in_its_mode_whatever_ran_before(run_mode, mode):
    kernel = remembering(lambda b: b.stride(1) != 1 and IN_MODE[mode](b))
    run_mode(kernel, "no_grad" if mode == "gradients" else "gradients")
    with pytest.raises(Fault, match=r"b at strides .*, in a second call.*\nout: "):
        run_mode(kernel, mode)


def test_a_wrong_replay_of_one_broadcast_input_fails(run_mode):
    with pytest.raises(Fault, match=r"b at strides \(0, .*, in a second call"):
        run_mode(remembering(lambda b: b.stride(0) == 0), "inference_mode")


def test_lengths_that_were_read_once_fail(context):
    known = {}

    def scores(q, k, size, stride, cu_q, *rest, **options):
        frozen = known.setdefault((q.shape, q.stride()), cu_q.tolist())
        return plain.compressed_scores(q, k, size, stride, cu_q.new_tensor(frozen), *rest, **options)

    trial = trial_for(context, trial_of(context, "compressed_scores", "triton").spec, scores)
    with pytest.raises(Fault, match=r"in a second call.*\nscores: "):
        run_check(trial, "repeated_calls.*-no_grad")


@pytest.mark.parametrize("check", ["new_values", "repeated_calls.*-no_grad"])
@pytest.mark.parametrize("key", [torch.Tensor.data_ptr, torch.Tensor.size], ids=["address", "shape"])
def test_a_greatest_length_that_was_read_once_fails(context, check, key):
    known = {}

    def scores(q, k, size, stride, cu_q, *rest, **options):
        longest = known.setdefault(key(cu_q), (cu_q, int(cu_q.diff().max())))[1]
        found = plain.compressed_scores(q, k, size, stride, cu_q, *rest, **options)
        position = torch.cat([torch.arange(length) for length in cu_q.diff().tolist()]).to(q.device)
        return found.index_fill(found.shape.index(len(q)), (position >= longest).nonzero()[:, 0], 0)

    trial = trial_for(context, trial_of(context, "compressed_scores", "triton").spec, scores)
    run_check(trial, r"strict\[T7")
    with pytest.raises(Fault, match=r"in a third call.*\nscores: "):
        run_check(trial, check)


@pytest.mark.parametrize("mode", ["no_grad", "compile"])
def test_a_layout_that_is_declined_hides_no_other(run_mode, mode):
    def choosy(function):
        def kernel(a, b):
            if not a.is_contiguous():
                raise NotImplementedError("a must be contiguous")
            return function(a, b)

        return kernel

    run_mode(choosy(product), mode)
    with pytest.raises(Fault, match="with b at strides"):
        run_mode(choosy(remembering(lambda b: b.stride(1) != 1)), mode)


def test_a_kernel_that_is_excused_from_layouts_gets_dense_inputs(run_mode):
    run_mode(lambda a, b: (a.view(-1) * b.view(-1)).view_as(a), "inference_mode", waives={"layout": "dense only"})


def test_a_kernel_may_owe_its_precision_to_its_own_compilation(run_mode):
    """Without fusion, the sum is rounded to bfloat16."""
    run_mode(torch.compile(lambda a, b: (a * b + 1) - 1), "compile", waives={"layout": "one graph is quicker"})


def test_a_kernel_that_cannot_be_traced_is_skipped_and_left_as_it_was(run_mode):
    def untraceable(a, b):
        a = a * 1
        torch._dynamo.graph_break()
        return a * b

    with pytest.raises(pytest.skip.Exception, match=re.escape("torch.compile can't make one graph of it")):
        run_mode(untraceable, "compile")
    graphs = []
    with torch._dynamo.config.patch(recompile_limit=1):
        torch.compile(untraceable, backend=lambda graph, _: graphs.append(graph) or graph)(*torch.ones(2, 3))
    assert len(graphs) == 2
