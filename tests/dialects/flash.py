"""FlashAttention-2, -3 and -4, the builds of them in vLLM, and `torch.nn.attention.varlen`.

A window is (left, right), in which −1 is no bound, or None in FlashAttention-4. lse is [H,T]. FlashAttention-2 marks
a row that sees nothing with +∞. None of them writes rows past the last sequence.

We decline here what would crash them or be misread. Limits that they check themselves differ between builds, and
are declined in their own words.
"""

import contextlib
import functools
import math
import re
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor

from kernelgate.spec import Dialect

from ..peers._common import GRID_LIMIT, require, require_vector_loads, with_aligned_gradient
from . import vllm
from ._calls import Call, Callee, Outputs, Ready, Translation, adapt

_REFUSAL = re.compile(r"only support|not support|n't support|Only Hopper|must be divisible by \d")
# FlashAttention-3's and -4's smallest tile. Where whole tiles fit in a page, they may load them with TMA.
_LEAST_TILE = 64


@contextlib.contextmanager
def declining_refusals() -> Iterator[None]:
    """Turns the error with which a build names one of its limits into a declined call."""
    try:
        yield
    except (RuntimeError, AssertionError) as error:
        reason = str(error).partition("\n")[0]
        if _REFUSAL.search(reason) and "CUDA error" not in reason:
            raise NotImplementedError(reason) from None
        raise


def require_loadable(call: Call) -> None:
    """Declines what none of FlashAttention's CUDA kernels can take."""
    call.require_filled()
    require(call.k.dtype == call.q.dtype, "takes FP8 pages only under FP8 queries")
    require_vector_loads(call.q, call.k, call.v)
    call.require_dense_rows(call.cu_seqlens_q, call.cu_seqlens_k, call.seqlens_k, call.page_table, call.sinks)
    require(max(call.batch, call.q.shape[1]) <= GRID_LIMIT, "takes at most 65,535 sequences and as many heads")
    require(call.softmax_scale > 0, "takes row maxima before it scales, so the scale must be positive")
    require(not call.batch_invariant, "doesn't promise batch invariance")


def _require_version(call: Call, version: int) -> None:
    require_loadable(call)
    if version == 2:
        require(call.q.shape[2] == call.v.shape[-1], "takes values as wide as the keys only")
        require(call.sinks is None, "has no sinks")
    # FlashAttention-2's tiles divide a page of 256, and it clears their tails.
    if call.is_paged and (version > 2 or call.k.shape[1] % 256):
        reason = "multiplies values beside those that it sees by 0, so unused slots must be finite"
        call.require_values(lambda: _values_beside_sequences(call, version).isfinite(), reason)
    elif version > 2:
        for rows, sums in [(call.q, call.cu_seqlens_q), (call.k, call.cu_seqlens_k), (call.v, call.cu_seqlens_k)]:
            reason = "its tiles run past a sequence's end, so rows of padding must be finite"
            call.require_values(lambda rows=rows, sums=sums: rows[int(sums[-1]) :].isfinite(), reason)


def _values_beside_sequences(call: Call, version: int) -> Tensor:
    """Returns the unused values that a tile may cover: in the last freed page, and under TMA past a sequence's end."""
    table, size, lengths = call.table_with_null_pages(), call.k.shape[1], call.seqlens_k
    active = call.cu_seqlens_q.diff() > 0
    # A tile has at most 256 keys.
    columns = call.first_keys()[:, None] // size - 1 - torch.arange(-(-256 // size), device=table.device)
    freed = table.gather(1, columns.clamp(min=0).long())[active[:, None] & (columns >= 0)]
    found = [call.v[freed.unique()].flatten()]
    long_enough = version == 4 or call.max_seqlen_q * call.group > _LEAST_TILE
    if version > 2 and size >= _LEAST_TILE and size % 16 == 0 and long_enough:
        ragged = (active & (lengths % size > 0)).nonzero()[:, 0]
        unused = torch.arange(size, device=table.device) >= lengths[ragged, None] % size
        found.append(call.v[table[ragged, lengths[ragged] // size]][unused].flatten())
    return torch.cat(found)


def _require_no_folded_heads(call: Call) -> None:
    """With one query for each sequence, FlashAttention-2 folds a group's heads into rows, and ignores the sums."""
    if call.max_seqlen_q == 1 and call.group > 1 and call.sides[0] is None:
        call.queries_of_each()


def _options(call: Call, version: int) -> dict[str, Any]:
    """Returns the keywords that all versions share. Those that aren't needed are None."""
    left, right = call.sides
    causal, unbounded = right == 0, None if version == 4 else -1
    window = tuple(unbounded if side is None else side for side in (left, right))
    return {
        "softmax_scale": call.softmax_scale,
        "causal": causal,
        "window_size": None if left is None and (causal or right is None) else window,
        "softcap": call.softcap,
    }


def _tensors(call: Call, version: int) -> tuple[tuple[Tensor, Tensor, Tensor], Tensor | None]:
    """Returns q, k and v, and `qv`. For MLA, later versions take the channels that meet the values apart, as `qv`."""
    if version > 2 and call.is_mla:
        return (call.q[..., 512:], call.k[..., 512:], call.v), call.q[..., :512]
    if call.is_paged:
        return (call.q, call.k, call.v), None
    pairs = [(call.q, call.cu_seqlens_q), (call.k, call.cu_seqlens_k), (call.v, call.cu_seqlens_k)]
    q, k, v = (_without_gradient_in_padding(call, *pair) for pair in pairs)
    return (q, k, v), None


def _without_gradient_in_padding(call: Call, tensor: Tensor, sums: Tensor) -> Tensor:
    if not (tensor.requires_grad and torch.is_grad_enabled()) or (used := call.rows_in_use(tensor, sums)) is None:
        return tensor
    view = tensor.view_as(tensor)
    view.register_hook(lambda grad: None if grad is None else grad.where(used, 0))
    return view


def _ready(call: Call, version: int, function: Callable[[], Any]) -> Ready:
    """`function` returns out alone, or a tuple that starts with out and lse."""
    used = call.rows_in_use(call.q, call.cu_seqlens_q)

    def ready() -> Outputs:
        with declining_refusals():
            returned = function()
        out, lse = (returned, None) if isinstance(returned, Tensor) else returned[:2]
        require(lse is not None or not call.return_lse, "this release returns no lse")
        if call.return_lse and version == 2:
            lse = lse.detach().masked_fill(lse == math.inf, -math.inf)
        return call.finish(used, with_aligned_gradient(out), lse)

    return ready


def _maxima(call: Call) -> dict[str, Any]:
    return {"cu_seqlens_q": call.cu_seqlens_q, "max_seqlen_q": call.max_seqlen_q, "max_seqlen_k": call.max_seqlen_k}


def _asking_for_lse(callee: Callee, call: Call, *names: str) -> dict[str, bool]:
    """Early releases of FlashAttention-3 have no such parameter, and return lse always or never."""
    name = callee.spelling(*names)
    return {name: True} if call.return_lse and callee.takes(name) else {}


def varlen(version: int, callee: Callee, call: Call) -> Ready:
    """Translates `call` for `flash_attn_varlen_func` of this `version` of FlashAttention."""
    _require_version(call, version)
    tensors, qv = _tensors(call, version)
    needed = {**_options(call, version), **_maxima(call), "cu_seqlens_k": call.cu_seqlens_k, "qv": qv}
    needed[callee.spelling("learnable_sink", "sinks", "s_aux")] = call.sinks
    asking = ("return_lse",) if version == 4 else ("return_attn_probs", "return_softmax_lse")
    if version == 2:
        _require_no_folded_heads(call)
    if call.is_paged and version == 2:
        sums = torch.nn.functional.pad(call.seqlens_k.cumsum(0, dtype=torch.int32), (1, 0))
        needed |= {"cu_seqlens_k": sums, "block_table": call.table_with_null_pages()}
    elif call.is_paged:
        needed |= {"seqused_k": call.seqlens_k, "page_table": call.table_with_null_pages()}
    # With 0 it chooses how to split the keys, as servers let it.
    neutral = {"num_splits": 0, "cu_seqlens_k": None} if call.is_paged else {}
    return _ready(call, version, callee.bind(tensors, needed | _asking_for_lse(callee, call, *asking), neutral))


def with_kvcache(version: int, callee: Callee, call: Call) -> Ready:
    """Translates `call` for `flash_attn_with_kvcache`. Nothing is appended, so `cache_seqlens` counts all keys."""
    _require_version(call, version)
    (q, k, v), qv = _tensors(call, version)
    needed = {**_options(call, version), "cache_seqlens": call.seqlens_k, "qv": qv}
    needed |= _asking_for_lse(callee, call, "return_softmax_lse")
    needed[callee.spelling("sinks", "s_aux")] = call.sinks
    if version > 2:
        needed |= {**_maxima(call), "max_seqlen_k": None, "page_table": call.table_with_null_pages()}
        return _ready(call, version, callee.bind((q, k, v), needed, {}))
    needed["block_table"] = call.table_with_null_pages()
    function = callee.bind((q.unflatten(0, (call.batch, call.queries_of_each())), k, v), needed, {})
    return _ready(call, version, lambda: from_batch(function()))


def from_batch(returned: Any) -> Any:
    """Packs out [B,S,H,Dv], or out and lse [B,H,S]."""
    if isinstance(returned, Tensor):
        return returned.flatten(0, 1)
    return returned[0].flatten(0, 1), returned[1].transpose(0, 1).flatten(1)


def vllm_varlen(version: int, callee: Callee, call: Call) -> Ready:
    """Translates `call` for vLLM's `flash_attn_varlen_func`, which is forward only, and takes the `version`."""
    unavailable = callee.module.get(f"FA{version}_UNAVAILABLE_REASON")
    require(not unavailable, f"its FlashAttention-{version} doesn't load: {unavailable}")
    _require_version(call, version)
    if version == 2:
        _require_no_folded_heads(call)
    if version == 3 and call.q.is_cuda:
        require(torch.cuda.get_device_capability(call.q.device)[0] == 9, "needs a Hopper GPU; try @vllm-fa2")
    with torch.no_grad():
        tensors, qv = _tensors(call, version)
    # Its own wrapper turns −1 into None for FlashAttention-4.
    needed = {**_options(call, min(version, 3)), **_maxima(call), "cu_seqlens_k": call.cu_seqlens_k}
    needed |= {"fa_version": version, "q_v": qv, "s_aux": None if call.sinks is None else call.sinks.detach()}
    needed["return_softmax_lse"] = call.return_lse or None
    if call.is_paged:
        needed |= {"seqused_k": call.seqlens_k, "block_table": call.table_with_null_pages()}
    function = callee.bind(tuple(tensor.detach() for tensor in tensors), needed, {})
    return _ready(call, version, function)


def torch_varlen(callee: Callee, call: Call) -> Ready:
    """Translates `call` for `torch.nn.attention.varlen.varlen_attn`, whose causal mask is the window (−1, 0)."""
    from torch.nn.attention.varlen import AuxRequest

    _require_version(call, 2)
    _require_no_folded_heads(call)
    require(call.softcap is None, "has no soft cap")
    needed = {
        "cu_seq_q": call.cu_seqlens_q,
        "cu_seq_k": call.cu_seqlens_k,
        "max_q": call.max_seqlen_q,
        "max_k": call.max_seqlen_k,
        "scale": call.softmax_scale,
        "window_size": tuple(-1 if side is None else side for side in call.sides),
        "return_aux": AuxRequest(lse=True) if call.return_lse else None,
    }
    # Later releases take grouped heads only on request.
    return _ready(call, 2, callee.bind(_tensors(call, 2)[0], needed, {"enable_gqa": call.group > 1}))


def _dialect(kernel: Callable[..., Call], name: str, function: str, translate: Translation, **settings: Any) -> Dialect:
    return Dialect(name, function, functools.partial(adapt, kernel, translate), **settings)


def _of_vllm(kernel: Callable[..., Call]) -> list[Dialect]:
    settings = {"mark": "fa_version", "import_file": vllm.PACKAGE.import_file}
    return [
        _dialect(kernel, f"vllm-fa{n}", "flash_attn_varlen_func", functools.partial(vllm_varlen, n), **settings)
        for n in (3, 2, 4)
    ]


def _of_flash_attn(kernel: Callable[..., Call], versions: tuple[int, ...], **settings: Any) -> list[Dialect]:
    marks = {4: "learnable_sink", 3: "qv", 2: "alibi_slopes"}
    return [
        _dialect(kernel, f"fa{n}", "flash_attn_varlen_func", functools.partial(varlen, n), mark=marks[n], **settings)
        for n in versions
    ]


# Their backward passes add up dq with atomics, in whatever order the blocks finish.
PACKED = [
    *_of_vllm(Call.packed),
    *_of_flash_attn(Call.packed, (4, 3, 2), repeatable=False),
    _dialect(Call.packed, "torch-varlen", "varlen_attn", torch_varlen, repeatable=False),
]
PAGED = [
    *_of_vllm(Call.paged),
    *_of_flash_attn(Call.paged, (4, 2)),
    *(
        _dialect(Call.paged, f"fa{n}-kvcache", "flash_attn_with_kvcache", functools.partial(with_kvcache, n), mark=mark)
        for n, mark in [(3, "page_table"), (2, "block_table")]
    ),
]
