"""The references keep within the bound of docs/search.md on the costliest draws of each shape."""

import itertools
import random
import weakref

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from kernelgate import Draw, Query
from kernelgate.numerics import calling
from kernelgate.search.drawing import GPU_BUDGET, Space

BOUND = 4 * 2**30


class PeakMemory(TorchDispatchMode):
    """Works on meta tensors, which hold nothing."""

    def __init__(self):
        super().__init__()
        self.live, self.peak = {}, 0

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        if function is torch.ops.aten._local_scalar_dense.default and args[0].is_meta:
            return 0.0
        result = function(*args, **(kwargs or {}))
        for storage in (leaf.untyped_storage() for leaf in tree_leaves(result) if isinstance(leaf, torch.Tensor)):
            if id(storage) not in self.live:
                self.live[id(storage)] = storage.nbytes()
                weakref.finalize(storage, self.live.pop, id(storage))
        self.peak = max(self.peak, sum(self.live.values()))
        return result


def peak_of_expected(spec, params):
    args = spec.make_inputs(Draw(torch.float32, "meta", 0), **params)
    with PeakMemory():
        outputs = calling.call_reference(spec, spec.reference, args)
    grads = {output.name: outputs[output.name] for output in spec.outputs if output.differentiable}
    with PeakMemory() as memory:
        spec.expected(Query(args, grads, torch.bfloat16, outputs, 0))
    return memory.peak


@pytest.mark.parametrize(
    ("kernel", "params"),
    [
        ("attention", {"H": 4, "Hk": 1, "Sq": 3, "Sk": 65_536, "D": 256}),
        ("attention", {"H": 64, "Hk": 1, "Sq": 1024, "Sk": 2048, "D": 256}),
        ("sliding_window", {"H": 16, "N": 1024, "B": 4, "D": 256, "window": 2}),
        ("attn_residual", {"N": 32, "S": 32, "B": 4, "T": 65_536, "D": 1}),
        ("attn_residual", {"N": 32, "S": 32, "B": 1, "T": 8192, "D": 32}),
        ("sol_attention", {"T": 16_384, "H": 4, "D": 256}),
        ("sol_attention", {"T": 1024, "B": 4, "H": 16, "D": 256}),
        ("selected_attention", {"lengths": (1024,), "H": 64, "D": 256}),
        ("selected_attention", {"lengths": (20_000, 300, 0, 20_000), "H": 1, "D": 256}),
        ("selected_attention", {"lengths": (33_000, 30_000), "H": 1, "D": 256, "top_k": 2, "block_size": 2}),
        ("sliding_window", {"H": 1, "N": 65_536, "D": 256, "window": 1}),
    ],
)
def test_a_reference_keeps_within_the_bound(context, kernel, params):
    spec = context.suite.specs[kernel]
    assert GPU_BUDGET / 4 <= spec.domain.cost(**params) <= GPU_BUDGET
    assert 2**28 < peak_of_expected(spec, params) < BOUND


def test_decoding_keeps_no_float64_copy_of_every_heads_gradients(context):
    """Written cases have no budget, and each head's part of dk and dv is most of what theirs hold."""
    parts = 2 * 64 * 4096 * 256 * torch.float32.itemsize
    peak = peak_of_expected(context.suite.specs["attention"], {"H": 64, "Hk": 1, "Sq": 1, "Sk": 4096, "D": 256})
    assert parts < peak < 2.5 * parts


def test_a_size_of_zero_hides_no_large_mask(context):
    for kernel, spec in context.suite.specs.items():
        space = Space(spec, torch.bfloat16)

        def is_empty(params, spec=spec):
            sketches = calling.floats(spec.make_inputs(Draw(torch.float32, "meta", 0), **params)).values()
            return not all(x.numel() for x in sketches) and sum(x.numel() for x in sketches) < 2**16

        drawn = (space.case(space.draw(random.Random(seed), GPU_BUDGET)).params for seed in range(600))
        empty = list(itertools.islice(filter(is_empty, drawn), 30))
        assert empty, kernel
        for params in empty:
            args = spec.make_inputs(Draw(torch.float32, "cpu", 0), **params)
            with PeakMemory() as memory:
                outputs = calling.call_reference(spec, spec.reference, args)
                spec.expected(Query(args, {}, torch.bfloat16, outputs, 0))
            assert memory.peak < BOUND, (kernel, params)
