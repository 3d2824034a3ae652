"""Hides `sequences.by_contents` from `torch.compile`, in an operator whose shapes don't depend on the data.

How many sequences and tokens a batch has is known only when the graph runs. By default the compiler would break its
graph there, and Inductor fails on such sizes in a checkpointed layer.
"""

import functools
from typing import Any, NamedTuple

import torch
from torch import Tensor

from kernelgate.integrations.transformers.rules import Rule
from kernelgate.integrations.transformers.sequences import Packed, Paged, Sizes, by_contents, gather, scatter
from kernelgate.kernels._attention_sinks_backward import sinks_backward
from kernelgate.kernels.packed_attention import _backward, packed_attention

_WAITS = (torch.Tag.cudagraph_unsafe,)
_ARGUMENTS = (
    "Tensor q, Tensor k, Tensor v, Tensor? sinks, Tensor? keep, Tensor? documents, Tensor? counter, SymInt shift, "
    "SymInt? left, SymInt? right, float scale, float? softcap, bool paged"
)


class Deferred(NamedTuple):
    """The arguments of `by_contents`, which stand for the sequences that it will make."""

    sizes: Sizes
    rule: Rule
    shift: int | Tensor
    keep: Tensor | None
    paged: bool

    def attend(self, q: Tensor, k: Tensor, v: Tensor, options: dict[str, Any]) -> Tensor:
        """Returns out [B,Sq,Hq,Dv] for q, k and v as transformers holds them, with the kernel's keyword `options`."""
        shifts = (self.shift, 0) if isinstance(self.shift, Tensor) else (None, self.shift)
        scale = q.shape[3] ** -0.5 if options["scale"] is None else options["scale"]
        mask = self.keep, self.rule.documents, *shifts, *options["window"]
        paged = self.paged and not torch.is_grad_enabled()
        return _attend(q, k, v, options["sinks"], *mask, scale, options["softcap"], paged)[0]


def _sequences(q: Tensor, k: Tensor, mask: list[Any], paged: bool) -> Any:
    """Looks the sequences up by the mask's contents, so that only the first layer has to make them."""
    keep, documents, counter, shift, left, right = mask
    contents = [None if part is None else part.int().cpu().numpy().tobytes() for part in (keep, documents)]
    sizes = Sizes(q.shape[0], q.shape[2], k.shape[2], q.device)
    return _recent(sizes, left, right, shift if counter is None else int(counter), paged, *contents)


@functools.lru_cache(maxsize=4)
def _recent(
    sizes: Sizes, left: int | None, right: int | None, shift: int, paged: bool, *contents: bytes | None
) -> Packed | Paged:
    keep, documents = (
        None
        if part is None
        else torch.frombuffer(bytearray(part), dtype=torch.int32).view(sizes.batch, -1).to(sizes.device)
        for part in contents
    )
    return by_contents(sizes, Rule(left, right, documents), shift, None if keep is None else keep.bool(), paged)


def _gathered(packed: Packed, q: Tensor, k: Tensor, v: Tensor) -> tuple[Tensor, Tensor, Tensor, Tensor, Tensor]:
    return gather(q, packed.queries), gather(k, packed.keys), gather(v, packed.keys), packed.cu_q, packed.cu_k


def _empty_lse(q: Tensor) -> Tensor:
    """[Hq,B·Sq], whose first columns are for the queries that were gathered."""
    return q.new_empty(q.shape[1], q.shape[0] * q.shape[2], dtype=torch.float32)


@torch.library.custom_op(
    "kernelgate::masked", mutates_args=(), schema=f"({_ARGUMENTS}) -> (Tensor, Tensor)", tags=_WAITS
)
def _attend(*arguments: Any) -> tuple[Tensor, Tensor]:
    q, k, v, sinks, *mask, scale, softcap, paged = arguments
    options = {"window": mask[-2:], "scale": scale, "softcap": softcap, "sinks": sinks}
    sequences, all_lse = _sequences(q, k, mask, paged), _empty_lse(q)
    if paged:
        return sequences.attend(q, k, v, options), all_lse
    out, lse = packed_attention(*_gathered(sequences, q, k, v), q.shape[2], k.shape[2], **options, return_lse=True)
    all_lse[:, : lse.shape[1]] = lse
    return scatter(out, sequences.queries, q), all_lse


@torch.library.custom_op(
    "kernelgate::masked_backward",
    mutates_args=(),
    schema=f"(Tensor g, Tensor out, Tensor lse, {_ARGUMENTS}) -> Tensor[]",
    tags=_WAITS,
)
def _gradients(*arguments: Any) -> list[Tensor]:
    """Returns those of q, k and v as [B,S,H,D], and then that of the sinks, if there are any."""
    g, out, lse, q, k, v, sinks, *mask, scale, softcap, _ = arguments
    packed = _sequences(q, k, mask, paged=False)
    g, out = (gather(tensor.transpose(1, 2), packed.queries) for tensor in (g, out))
    lse = lse[:, : len(out)].contiguous()
    dq, dk, dv = _backward(*_gathered(packed, q, k, v), out, lse, g, k.shape[2], *mask[-2:], scale, softcap, False)
    gradients = [scatter(dq, packed.queries, q), _summed(dk, packed.keys, k), _summed(dv, packed.keys, v)]
    return gradients if sinks is None else [*gradients, sinks_backward(sinks, out, lse, g)]


def _summed(gradient: Tensor, tokens: Tensor | None, source: Tensor) -> Tensor:
    """As `scatter`, where a token may have been gathered several times."""
    batch, heads, length, dim = source.shape
    if tokens is not None:
        sums = gradient.new_zeros(batch * length, heads, dim, dtype=torch.float32)
        gradient = sums.index_add_(0, tokens, gradient.float()).to(source.dtype)
    return gradient.view(batch, length, heads, dim)


def _save(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, Tensor]) -> None:
    ctx.save_for_backward(*output, *inputs[:7])
    ctx.settings = inputs[7:]


def _differentiate(ctx: Any, g: Tensor, _: Tensor) -> tuple[Tensor | None, ...]:
    gradients = _gradients(g, *ctx.saved_tensors, *ctx.settings)
    dsinks = gradients[3] if len(gradients) == 4 else None
    return *(gradient.transpose(1, 2) for gradient in gradients[:3]), dsinks, *(None,) * 9


@_attend.register_fake
def _empty_results(q: Tensor, k: Tensor, v: Tensor, *_: Any) -> tuple[Tensor, Tensor]:
    return q.new_empty(q.shape[0], q.shape[2], q.shape[1], v.shape[3]), _empty_lse(q)


@_gradients.register_fake
def _empty_gradients(*arguments: Any) -> list[Tensor]:
    *tensors, sinks = arguments[3:7]
    gradients = [tensor.new_empty(tensor.transpose(1, 2).shape) for tensor in tensors]
    return gradients if sinks is None else [*gradients, sinks.new_empty(sinks.shape)]


_attend.register_autograd(_differentiate, setup_context=_save)
