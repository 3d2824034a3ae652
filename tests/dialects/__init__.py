"""Calls other projects' attention kernels, in their own signatures, as `packed_attention` and `paged_attention`.

Each module holds all that we know of one project's conventions. A translation takes their function and a `Call` of
ours. It declines what the signature can't say, builds the metadata that a server would, and returns the call itself.
"""

from . import flash, flashmla, sglang, vllm

PACKED = flash.PACKED
PAGED = [*flash.PAGED, vllm.DIALECT, *sglang.DIALECTS, flashmla.DIALECT]
