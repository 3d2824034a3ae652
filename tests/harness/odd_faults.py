"""Faults that no listed case triggers, as wrappers around our own kernels: odd shapes, and odd ways of calling."""

import functools

import torch

from kernelgate.kernels.attention import attention
from kernelgate.kernels.compressed_scores import compressed_scores
from kernelgate.kernels.sliding_window import sliding_window

# What the faulty caches hold. A test empties it first.
remembered = {}


def _on_out(result, change):
    return (change(result[0]), result[1]) if isinstance(result, tuple) else change(result)


def decoding_keeps_the_wrong_strides(q, k, v, **options):
    if q.shape[1] == 1 and k.shape[2]:
        q = q.unflatten(2, (-1, k.shape[2])).transpose(2, 3).flatten(2, 3)
    return attention(q, k, v, **options)


def a_long_window_is_switched_off(q, k, v, window=17, **options):
    longest = window if isinstance(window, int) else max(window)
    return sliding_window(q, k, v, longest if longest >= q.shape[1] else window, **options)


def positions_have_16_bits(q, k, v, *, causal=False, **options):
    position = (torch.arange(q.shape[1], device=q.device) + max(k.shape[1] - q.shape[1], 0)).short()
    result = attention(q, k, v, causal=causal, **options)
    wraps = causal and k.shape[1] > 2**15
    return _on_out(result, lambda out: out * (position >= 0)[:, None, None]) if wraps else result


def reads_far_outside_at_an_odd_shape(q, k, v, *args, **options):
    """Only for a GPU, where it ends the CUDA context."""
    if q.shape[1] >= 300 and q.shape[2] >= 3 * k.shape[2] > 0 and q.numel():
        torch.zeros(1, device=q.device)[torch.full((1,), 2**40, device=q.device)].sum().item()
    return sliding_window(q, k, v, *args, **options)


class _Window(torch.autograd.Function):
    """`sliding_window`, with a hook for what is saved, and one for the backward pass."""

    @staticmethod
    def forward(ctx, q, k, v, call, save, differentiate):
        ctx.call, ctx.differentiate, ctx.kept = call, differentiate, save([x.detach().clone() for x in (q, k, v)])
        return call(q, k, v)

    @staticmethod
    def backward(ctx, grad):
        def true(grad):
            leaves = [x.detach().requires_grad_() for x in ctx.kept]
            with torch.enable_grad():
                return torch.autograd.grad(ctx.call(*leaves), leaves, grad)

        return *ctx.differentiate(ctx, true, grad), None, None, None


def _window_with(save=lambda tensors: tensors, differentiate=lambda ctx, true, grad: true(grad)):
    def window(q, k, v, window=17, *, scale=None):
        call = functools.partial(sliding_window, window=window, scale=scale)
        return _Window.apply(q, k, v, call, save, differentiate)

    return window


def _only_if_q_trains(ctx, true, grad):
    return true(grad if ctx.needs_input_grad[0] else grad * 0)


def _spoiling(ctx, true, grad):
    found = true(grad)
    ctx.kept[0].mul_(2)
    return found


def _in_one_workspace(tensors):
    workspace = remembered.setdefault(str([(x.shape, x.dtype) for x in tensors]), tensors)
    return [old.copy_(new) for old, new in zip(workspace, tensors, strict=True)]


right = _window_with()
gradients_need_q_to_train = _window_with(differentiate=_only_if_q_trains)
backward_spoils_what_was_saved = _window_with(differentiate=_spoiling)
calls_share_a_workspace = _window_with(save=_in_one_workspace)
an_intermediate_overflows = _window_with(differentiate=lambda ctx, true, grad: [x / 8 for x in true(grad * 8)])


def inference_drops_the_scale(q, k, v, window=17, *, scale=None):
    return sliding_window(q, k, v, window, scale=scale if q.requires_grad else None)


def no_grad_drops_the_scale(q, k, v, window=17, *, scale=None):
    return sliding_window(q, k, v, window, scale=None if q.requires_grad and not torch.is_grad_enabled() else scale)


def inference_mode_drops_the_scale(q, k, v, window=17, *, scale=None):
    return sliding_window(q, k, v, window, scale=None if q.is_inference() else scale)


def a_cache_ignores_the_scale(q, k, v, window=17, *, scale=None):
    return sliding_window(q, k, v, window, scale=remembered.setdefault((q.shape, k.shape), scale))


def a_cache_ignores_the_strides(q, k, v, *args, **options):
    if v.stride() != remembered.setdefault(v.shape, v.stride()):
        v = v.as_strided(v.shape, remembered[v.shape])
    return sliding_window(q, k, v, *args, **options)


def a_cache_ignores_the_dtype(q, k, v, *args, **options):
    return sliding_window(q, k, v, *args, **options).to(remembered.setdefault(q.shape, q.dtype)).to(q.dtype)


def autocast_casts_the_inputs(q, k, v, *args, **options):
    dtype = torch.get_autocast_dtype(q.device.type) if torch.is_autocast_enabled(q.device.type) else q.dtype
    return sliding_window(q.to(dtype), k.to(dtype), v.to(dtype), *args, **options).to(q.dtype)


def a_buffer_has_the_default_dtype(q, k, v, *args, **options):
    return torch.empty(q.shape, device=q.device).copy_(sliding_window(q, k, v, *args, **options)).to(q.dtype)


def a_head_stride_of_0_is_mended(q, k, v, *args, **options):
    return sliding_window(q, k, v if v.stride(2) or v.shape[2] < 2 else v.roll(1, 1), *args, **options)


def equal_inputs_share_a_gradient(q, k, v, *args, **options):
    return sliding_window(q, k, v.detach() + 0 * v if v is k else v, *args, **options)


def nan_is_swallowed(q, k, v, *args, **options):
    return sliding_window(q, k, v, *args, **options).nan_to_num(0, torch.inf, -torch.inf)


def nan_spreads_over_the_batch(q, k, v, *args, **options):
    return sliding_window(q, k, v + 0 * v.detach().roll(1, 0), *args, **options)


def prefix_sums_are_taken_for_dense(q, k, size, stride, cu_q, *rest, **options):
    return compressed_scores(q, k, size, stride, cu_q.as_strided(cu_q.shape, [1]), *rest, **options)


def prefix_sums_are_kept_by_address(q, k, size, stride, cu_q, *rest, **options):
    kept = remembered.setdefault(cu_q.data_ptr(), (cu_q, cu_q.clone()))[1]
    return compressed_scores(q, k, size, stride, kept, *rest, **options)


def prefix_sums_are_kept_by_shape(q, k, size, stride, cu_q, *rest, **options):
    known = remembered.setdefault((q.shape, cu_q.shape), (cu_q, cu_q.clone()))
    return compressed_scores(q, k, size, stride, cu_q if known[0] is cu_q else known[1], *rest, **options)
