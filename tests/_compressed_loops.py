"""Small float64 calls, and their logits from plain loops, against which the compressed references are checked."""

import math

import torch

from kernelgate.draw import Draw

from ._compressed import make_inputs, packed

CALLS = {
    "usual": packed([13, 0, 2, 21], 4, 2, heads=(6, 2), dim=8),
    "own-key-counts": packed([0, 17, 9, 0], 2, 3, keys=[1, 2, 7, 0], spare=2, heads=(2, 2), dim=8, scale=-0.7),
}


def float64_inputs(params):
    return make_inputs(Draw(torch.float64, "cpu", seed=0), **params)


def visible_logits(args):
    """Yields (head, key head, packed query, the natural logits of the keys that the query sees)."""
    q, k, cu_q, cu_k = (args[name].tolist() for name in ("q", "k", "cu_seqlens_q", "cu_seqlens_k"))
    heads, dim = args["q"].shape[1:]
    scale = args.get("scale", 1 / math.sqrt(dim))
    for head in range(heads):
        key_head = head * args["k"].shape[1] // heads
        for sequence in range(len(cu_q) - 1):
            for t, row in enumerate(range(cu_q[sequence], cu_q[sequence + 1])):
                logits = []
                for j, key in enumerate(k[cu_k[sequence] : cu_k[sequence + 1]]):
                    if j * args["kernel_stride"] + args["kernel_size"] <= t + 1:
                        logits.append(
                            scale * math.fsum(a * b for a, b in zip(q[row][head], key[key_head], strict=True))
                        )
                yield head, key_head, row, logits
