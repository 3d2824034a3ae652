"""The mask that transformers makes once in a forward pass, and hands to every layer."""

from collections.abc import Callable
from typing import Any, NoReturn

import torch
from torch import Tensor
from torch.compiler import is_compiling
from transformers import masking_utils
from transformers.utils.import_utils import is_tracing

from kernelgate.integrations.transformers.compiled import Deferred
from kernelgate.integrations.transformers.rules import Rule, rule_of
from kernelgate.integrations.transformers.sequences import Packed, Paged, Sizes, by_contents, by_row
from kernelgate.kernels._attention_parts import Workspaces

Sequences = Packed | Paged | Deferred

_NO_TENSOR = (
    'attn_implementation="kernelgate" doesn\'t fit this model, which computes with the attention mask itself '
    'instead of handing it to the attention function: use "eager"'
)


def make_mask(
    batch_size: int,
    q_length: int,
    kv_length: int,
    q_offset: int | Tensor = 0,
    kv_offset: int = 0,
    mask_function: Callable[..., Any] = masking_utils.causal_mask_function,
    attention_mask: Any = None,
    **options: Any,
) -> "Mask | Tensor | None":
    """Describes a mask, as an `AttentionMaskInterface`. One that follows no `Rule` is built as it is for `eager`.

    Args:
        batch_size: The number of rows.
        q_length: The queries in a row.
        kv_length: The keys in a row, with the unused slots of a static cache.
        q_offset: The position of the first query.
        kv_offset: The position of the first key.
        mask_function: Says of (batch, head, query, key) whether that key is visible.
        attention_mask: For each row and position, whether it isn't padding.
        options: The rest of what transformers passes to such a function.
    """
    # With a static cache, `generate` makes the mask, and the model then passes it through here again.
    if isinstance(attention_mask, Mask):
        return attention_mask
    # `use_vmap` marks a model's own code, which may do anything with a symbol.
    rule = None if options.get("use_vmap") else rule_of(mask_function)
    if rule is None or (rule.documents is not None and not _fit(rule.documents, batch_size, q_length, kv_length)):
        given = batch_size, q_length, kv_length, q_offset, kv_offset, mask_function, attention_mask
        return masking_utils.eager_mask(*given, **options)

    keep = masking_utils.prepare_padding_mask(attention_mask, kv_length, kv_offset)
    if keep is not None:
        if keep.shape != (batch_size, kv_length):
            keep = keep[:, kv_offset : kv_offset + kv_length].expand(batch_size, -1)
        # A decoding step waits for the device only where `sdpa` does, to spare every layer the work of padding.
        may_wait = q_length > 1 or options.get("allow_is_causal_skip") or options.get("allow_is_bidirectional_skip")
        if may_wait and not is_tracing(keep) and keep.all():
            keep = None
    sizes = Sizes(batch_size, q_length, kv_length, torch.device(options.get("device", "cpu")))
    # Subtracting also copies a static cache's counter, which the first layer will raise.
    return Mask(sizes, rule, q_offset - kv_offset, keep, packable=attention_mask is None)


def _fit(documents: Tensor, batch: int, queries: int, keys: int) -> bool:
    """Whether the documents are those of both the queries and the keys, and each one's tokens are neighbours."""
    if queries != keys or documents.shape != (batch, keys):
        return False
    return is_tracing(documents) or bool((documents[:, 1:] >= documents[:, :-1]).all())


class Mask:
    """Which keys each query sees: those that `rule` and `keep` [B,Sk] allow, with the first query at position `shift`.

    It is no tensor, and a model that uses it as one gets an error: that model wouldn't be running our kernels.

    Attributes:
        packable: Whether positions that restart may yet divide the rows into documents.
        full: Whether the last query stands at the last key, as the kernels assume. A static cache has slots after it.
        paged: Whether the keys are better left in place than gathered.
        dense: Whether `attention` takes the batch as it is, with `bias`.
        workspaces: What the layers share in a decoding step.
    """

    ndim = 4
    """Tells transformers that this is no padding mask."""

    def __init__(
        self, sizes: Sizes, rule: Rule, shift: int | Tensor, keep: Tensor | None = None, packable: bool = False
    ) -> None:
        (_, queries, keys, _), (left, right, documents) = sizes, rule
        self.full = (not isinstance(shift, Tensor) and shift + queries == keys) or (left is None and right is None)
        if self.full and left is not None and left >= keys - 1:
            left = None
        if self.full and right is not None and right >= queries - 1:
            right = None
        self.sizes, self.rule, self.shift, self.keep = sizes, Rule(left, right, documents), shift, keep
        bounded = left is not None or right is not None
        if queries == 1 and (bounded or documents is not None):
            self.rule, self.keep, bounded = Rule(), self.visible()[:, 0, 0].expand(sizes.batch, -1), False
        if not bounded:
            # A compiled decoding step must not depend on a number that changes each time.
            self.shift = 0

        self.packable = packable and self.full and right == 0 and queries == keys and documents is None
        self.paged = not torch.is_grad_enabled() and (keys > queries or (left is not None and keep is not None))
        self.bias = self.keep.contiguous()[:, None, None] if queries == 1 and self.keep is not None else None
        simple = self.full and self.rule.left is None and not self.rule.right and self.rule.documents is None
        self.dense = simple and (self.keep is None or queries == 1)
        self.workspaces: Workspaces = {}
        self._remembered: dict[Any, Any] = {}
        if queries > 1 and not self.dense:
            self._remembered["sequences"] = self._make_sequences()

    def sequences(self) -> Sequences | None:
        """Returns the batch as sequences, or None if only a bias can express this mask."""
        return self._remember("sequences", self._make_sequences)

    def _make_sequences(self) -> Sequences | None:
        sizes, (left, right, documents), keep = self.sizes, self.rule, self.keep
        if documents is None and ((self.full and keep is None) or (left is None and right is None)):
            return by_row(sizes, keep, self.paged)
        if right == 0 or (documents is not None and keep is None):
            return (Deferred if is_compiling() else by_contents)(sizes, self.rule, self.shift, keep, self.paged)
        # That leaves an encoder's window. Without holes, the padding on each side can count as a document.
        padded = documents is None and self.full and sizes.queries == sizes.keys
        if padded and keep is not None and not is_compiling() and not _has_holes(keep):
            return by_contents(sizes, Rule(left, right, keep), 0, None, paged=False)
        return None

    def visible(self) -> Tensor:
        """Builds the mask: booleans that broadcast to [B,1,Sq,Sk]."""
        (left, right, documents), sizes = self.rule, self.sizes
        keep = torch.ones(1, 1, dtype=torch.bool, device=sizes.device) if self.keep is None else self.keep
        visible = keep[:, None]
        if left is not None or right is not None:
            own, key = sizes.range(sizes.queries)[:, None] + self.shift, sizes.range(sizes.keys)
            visible = visible if left is None else visible & (key >= own - left)
            visible = visible if right is None else visible & (key <= own + right)
        if documents is not None:
            visible = visible & (documents[:, :, None] == documents[:, None])
        return visible[:, None]

    def on(self, device: torch.device) -> "Mask":
        """Returns this mask on another `device`, for a model that is spread over several."""

        def moved() -> Mask:
            parts: list[Any] = [self.rule.documents, self.shift, self.keep]
            documents, shift, keep = (part.to(device) if isinstance(part, Tensor) else part for part in parts)
            return Mask(Sizes(*self.sizes[:3], device), Rule(*self.rule[:2], documents), shift, keep, self.packable)

        return self._remember(device, moved)

    def divided(self, source: Any, documents_of: Callable[[Any, Sizes], Tensor | None]) -> "Mask":
        """Returns this mask for a packed batch, whose documents only the layers are told.

        Args:
            source: What they are told.
            documents_of: Turns that into the `documents` of a `Rule`, or into None if each row is one.
        """

        def made() -> Mask | None:
            documents = documents_of(source, self.sizes)
            if documents is None:
                return None
            return Mask(self.sizes, Rule(*self.rule[:2], documents), self.shift, self.keep)

        return self._remember("divided", made) or self

    def _remember(self, key: Any, make: Callable[[], Any]) -> Any:
        if key in self._remembered:
            return self._remembered[key]
        made = make()
        # A compiled layer may change no object while its activations are checkpointed.
        if not (is_compiling() and torch.is_grad_enabled()):
            self._remembered[key] = made
        return made

    def _refuse(self, *_: Any, **__: Any) -> NoReturn:
        raise NotImplementedError(_NO_TENSOR)

    __getitem__ = __eq__ = __lt__ = __add__ = __radd__ = __rsub__ = __mul__ = __truediv__ = __invert__ = _refuse

    def __getattr__(self, name: str) -> NoReturn:
        raise AttributeError(f"{_NO_TENSOR} (it asked for {name})")


def _has_holes(keep: Tensor) -> bool:
    return bool((keep[:, 0] + (keep[:, 1:] & ~keep[:, :-1]).sum(1) > 1).any())
