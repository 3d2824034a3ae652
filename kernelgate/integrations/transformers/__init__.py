"""Runs the attention of Hugging Face's transformers on our kernels: see docs/transformers.md.

Once in each forward pass, transformers calls `masks.make_mask`, which reads the mask's rule (`rules`) and describes it
without building it. Each layer then calls `layer.attend`, which picks a kernel. Where the batch isn't dense,
`sequences` turns it into the sequences that the packed and paged kernels take. Under `torch.compile`, `compiled`
puts that off until the graph runs.
"""

from transformers import AttentionInterface, AttentionMaskInterface

from kernelgate.integrations.transformers.layer import attend
from kernelgate.integrations.transformers.masks import make_mask

__all__ = ["register"]


def register() -> None:
    """Lets models be made with `attn_implementation="kernelgate"`. Calling it again changes nothing."""
    AttentionInterface.register("kernelgate", attend)
    AttentionMaskInterface.register("kernelgate", make_mask)
