"""PyTorch's own samples of its operators. Each operator is the kernel in a narrow dtype, and the reference as well."""

import functools
import random

import torch
from torch.testing._internal.common_methods_invocations import op_db
from torch.utils._pytree import tree_leaves, tree_map_only

from . import Problem, Registry, Unavailable

CASES = Registry("opinfo")

_LEFT_OUT = {
    "it returns uninitialised memory": """empty empty_like empty_strided empty_permuted new_empty new_empty_strided
        resize_ resize_as_ torch.ops.aten._flash_attention_forward""",
    "it has no one right result": """svd linalg.svd svd_lowrank pca_lowrank linalg.eig linalg.eigvals linalg.eigh
        linalg.lstsq linalg.ldl_factor linalg.ldl_factor_ex nn.functional.max_unpool1d nn.functional.max_unpool2d
        nn.functional.max_unpool3d""",
    "it reads memory outside its tensor": "as_strided as_strided_copy as_strided_scatter",
    "it takes or gives sparse tensors": "to_sparse sparse.sampled_addmm sparse.mm",
}
_NAMES = {name for names in _LEFT_OUT.values() for name in names.split()}


def _problem(op, make):
    if make.dtype not in op.supported_dtypes(make.device.type):
        raise Unavailable("PyTorch lacks this dtype")
    backward = op.supports_autograd and make.dtype in op.supported_backward_dtypes(make.device.type)
    chance = random.Random(torch.initial_seed())
    samples = list(op.sample_inputs("cpu", make.dtype, requires_grad=backward))
    # The samples are small, so the larger half says more.
    samples.sort(key=lambda sample: sum(x.numel() for x in _tensors([sample.input, sample.args, sample.kwargs])))
    if not samples or not _tensors(call := _call_of(chance.choice(samples[len(samples) // 2 :]), make.device)):
        raise Unavailable("it takes no tensor")

    def function(*args, **kwargs):
        return op(*args, **kwargs)

    args, kwargs = call
    copies = tree_map_only(torch.Tensor, lambda x: x.detach().clone(), call)
    try:
        returned = tree_leaves(function(*copies[0], **copies[1]))
    except RuntimeError as error:
        raise Unavailable(str(error)) from None
    if not returned or not all(isinstance(x, torch.Tensor) for x in returned):
        raise Unavailable("it returns no tensor")
    named = lambda call: {**{f"arg{at}": x for at, x in enumerate(call[0])}, **call[1]}  # noqa: E731
    changed = [
        name
        for name, x in named(call).items()
        if torch.is_tensor(x) and not torch.allclose(x.detach(), named(copies)[name], 0, 0, True)
    ]
    return Problem(function, function, args, kwargs, {"in_place": changed})


def _call_of(sample, device):
    def moved(x):
        y = x.detach() if device.type == "cpu" or x.layout != torch.strided else x.detach().to(device)
        return y.requires_grad_(x.requires_grad)

    args, kwargs = tree_map_only(torch.Tensor, moved, ((sample.input, *sample.args), dict(sample.kwargs)))
    return args, kwargs | ({"device": device} if "device" in kwargs else {})


def _tensors(tree):
    return [x for x in tree_leaves(tree) if isinstance(x, torch.Tensor)]


for _op in op_db:
    if _op.name not in _NAMES and not _op.name.startswith("jiterator"):
        _dtypes = [x for x in (torch.bfloat16, torch.float16, torch.float32) if x in {*_op.dtypes, *_op.dtypesIfCUDA}]
        CASES.add("-".join(filter(None, [_op.name, _op.variant_test_name])), functools.partial(_problem, _op), _dtypes)
