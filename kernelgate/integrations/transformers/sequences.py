"""Turns a batch of rows, with padding or packing, into the sequences that the packed and paged kernels take.

transformers holds q, k and v as [B,H,S,D]. A *token* here is a position in the flattened [B·S] grid, and `keep` [B,Sk]
is true for the keys that aren't padding. The functions work out indices once, and all layers share the result.
"""

from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import pad

from kernelgate.integrations.transformers.rules import Rule
from kernelgate.kernels.packed_attention import packed_attention
from kernelgate.kernels.paged_attention import paged_attention


class Sizes(NamedTuple):
    batch: int
    queries: int
    keys: int
    device: torch.device

    def range(self, count: int) -> Tensor:
        return torch.arange(count, dtype=torch.int32, device=self.device)


class Packed:
    """Sequences whose tokens are gathered end to end. `queries` and `keys` list them, and None stands for all."""

    def __init__(self, cu_q: Tensor, cu_k: Tensor, queries: Tensor | None = None, keys: Tensor | None = None) -> None:
        self.cu_q, self.cu_k, self.queries, self.keys = cu_q, cu_k, queries, keys

    def attend(self, q: Tensor, k: Tensor, v: Tensor, options: dict[str, Any]) -> Tensor:
        """Returns out [B,Sq,Hq,Dv] for q, k and v as transformers holds them, with the kernel's keyword `options`."""
        # Only under a window can many sequences share a key, whose gradient must then be summed in float32.
        dtype = torch.float32 if self.keys is not None and options["window"][0] is not None else k.dtype
        keys, values = (gather(tensor.to(dtype), self.keys).to(tensor.dtype) for tensor in (k, v))
        longest = q.shape[2], k.shape[2]
        out = packed_attention(gather(q, self.queries), keys, values, self.cu_q, self.cu_k, *longest, **options)
        return scatter(out, self.queries, q)


class Paged:
    """Sequences whose keys stay in the cache, as pages of one token. Key j of sequence s is k[rows[s], :, slots[s, j]].

    No other size of page fits any padding, and stays the same as the cache grows, so that nothing is compiled again.
    """

    def __init__(self, cu_q: Tensor, lengths: Tensor, rows: Tensor, slots: Tensor, queries: Tensor | None = None):
        self.cu_q, self.lengths, self.rows, self.slots, self.queries = cu_q, lengths, rows, slots, queries
        self.tables: dict[int, Tensor] = {}

    def attend(self, q: Tensor, k: Tensor, v: Tensor, options: dict[str, Any]) -> Tensor:
        """Returns out [B,Sq,Hq,Dv] for q, k and v as transformers holds them, with the kernel's keyword `options`."""
        _, heads, keys, _ = k.shape
        if heads not in self.tables:
            self.tables[heads] = self.slots.add(self.rows[:, None], alpha=heads * keys)
        tensors = gather(q, self.queries), _pages(k), _pages(v), self.cu_q, self.lengths, self.tables[heads]
        return scatter(paged_attention(*tensors, q.shape[2], keys, **options), self.queries, q)


def gather(tensor: Tensor, tokens: Tensor | None) -> Tensor:
    """Returns [T,H,D]: those `tokens` of a [B,H,S,D] `tensor`, or with None all of them."""
    flat = tensor.squeeze(2) if tensor.shape[2] == 1 else tensor.transpose(1, 2).flatten(0, 1)
    return flat if tokens is None else flat.index_select(0, tokens)


def scatter(out: Any, tokens: Tensor | None, q: Tensor) -> Tensor:
    """Returns [B,Sq,Hq,Dv], with the rows of `out` at the `tokens` of `q` that were gathered, and 0 elsewhere."""
    (batch, heads, queries, _), dim = q.shape, out.shape[2]
    if tokens is not None:
        out = out.new_zeros(batch * queries, heads, dim).index_copy_(0, tokens, out)
    return out.view(batch, queries, heads, dim)


def _pages(cache: Tensor) -> Tensor:
    """Views [B,H,S,D] as overlapping pages, of which number b·H·S + j is token j of row b. Caches are contiguous."""
    batch, heads, keys, dim = cache.shape
    return cache.contiguous().as_strided((((batch - 1) * heads + 1) * keys, 1, heads, dim), (dim, dim, keys * dim, 1))


def by_row(sizes: Sizes, keep: Tensor | None, paged: bool) -> Packed | Paged:
    """Makes one sequence of each row's queries and kept keys, without waiting for the device.

    Args:
        sizes: Those of the batch.
        keep: The keys that aren't padding, or None for all.
        paged: Whether to leave the keys in place, which allows no gradient.
    """
    batch, queries, keys, _ = sizes
    rows = sizes.range(batch + 1)
    cu_q = rows if queries == 1 else rows * queries
    if keep is None:
        if paged:
            return Paged(cu_q, rows.new_full((batch,), keys), rows[:-1], sizes.range(keys))
        return Packed(cu_q, rows * keys)
    lengths = keep.sum(1, dtype=torch.int32)
    if paged:
        return Paged(cu_q, lengths, rows[:-1], _kept_first(keep).int())
    return Packed(cu_q, _prefix_sums(lengths), keys=_kept_first(keep.flatten()))


def by_contents(sizes: Sizes, rule: Rule, shift: int | Tensor, keep: Tensor | None, paged: bool) -> Packed | Paged:
    """Makes as many sequences as the padding and the documents call for, and so waits for the device.

    Args:
        sizes: Those of the batch.
        rule: A causal rule, or without padding any rule that has documents.
        shift: The position of the first query among the keys.
        keep: The keys that aren't padding, or None for all.
        paged: Whether to leave the keys in place, which allows no gradient.
    """
    if keep is None and rule.documents is not None:
        return _by_document(rule.documents)
    return _by_run(sizes, rule, shift, keep, paged)


def _by_document(documents: Tensor) -> Packed:
    starts = pad(documents[:, 1:] != documents[:, :-1], (1, 0), value=True)
    sums = _where(pad(starts.flatten(), (0, 1), value=True)).int()
    return Packed(sums, sums)


def _by_run(sizes: Sizes, rule: Rule, shift: int | Tensor, keep: Tensor | None, paged: bool) -> Packed | Paged:
    """Makes the sequences of any causal rule under any padding. It leaves out the queries that are padding.

    Counting only kept keys, a query sees a range of them, from `low` up to `high`. It joins the sequence of the query
    before it if the kernel's band then gives it that range. So a row or a document is one sequence, except that a
    window which spans a hole holds fewer keys than the band would give, and its query starts a sequence of its own.
    """
    batch, queries, keys, device = sizes
    keep = torch.ones(batch, keys, dtype=torch.bool, device=device) if keep is None else keep
    counts, rows = _prefix_sums(keep.flatten()), sizes.range(batch)[:, None]

    def kept_before(positions: Tensor) -> Tensor:
        return counts[rows * keys + positions.clamp(0, keys)].flatten()

    own = sizes.range(queries) + shift
    first = torch.zeros_like(own) if rule.left is None else own - rule.left
    if rule.documents is not None:
        first = torch.maximum(first, torch.searchsorted(rule.documents, rule.documents))
    low, high = kept_before(first), kept_before(own + 1)
    # Generation reads a row's last query even where that is padding.
    always = (own >= keys) | (sizes.range(queries) == queries - 1)
    tokens = _where((high > kept_before(own)) | always.repeat(batch))

    # The first query is compared with itself, and so starts a sequence.
    previous = torch.cat([tokens[:1], tokens[:-1]])
    banded = low[previous] if rule.left is None else torch.maximum(low[previous], high[tokens] - rule.left - 1)
    joins = (tokens // queries == previous // queries) & (high[tokens] == high[previous] + 1) & (low[tokens] == banded)
    cu_q = _where(pad(~joins, (0, 1), value=True)).int()
    firsts, lasts = tokens[cu_q[:-1]], tokens[cu_q[1:] - 1]
    low, lengths = low[firsts], high[lasts] - low[firsts]

    kept = _kept_first(keep.flatten())
    if paged:
        ranks = (low[:, None] + sizes.range(keys)).clamp(max=batch * keys - 1)
        return Paged(cu_q, lengths, (firsts // queries).int(), (kept % keys).int()[ranks], tokens)
    cu_k = _prefix_sums(lengths)
    offsets = (low - cu_k[:-1]).repeat_interleave(lengths)
    return Packed(cu_q, cu_k, tokens, kept[offsets + sizes.range(len(offsets))])


def _prefix_sums(counts: Tensor) -> Tensor:
    return pad(counts.cumsum(0, dtype=torch.int32), (1, 0))


def _kept_first(keep: Tensor) -> Tensor:
    """The indices of the true entries in order, and then those of the others."""
    return keep.to(torch.int8).argsort(dim=-1, descending=True, stable=True)


def _where(flags: Tensor) -> Tensor:
    return flags.nonzero()[:, 0]
