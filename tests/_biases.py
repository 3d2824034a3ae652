"""Biases as models make them: additive, with −∞, as padding masks, and boolean."""

import math

import torch


def draw_bias(draw, axes, sizes, fill="normal", float32=False):
    """Returns a bias for attention of these `sizes`, which are (B, Hq, Sq, Sk).

    Args:
        axes: the last letters of "BHQK", with _ for each axis along which it is broadcast. "B__K" is a padding mask.
        fill: "normal"; "holes", where some are −∞; "bool", which hides the same; "lowest", which hides by the lowest
            finite number, as transformers does; or "alibi", which falls steeply with the distance.
        float32: whether it is float32 whatever the dtype of q.
    """
    shape = [1 if letter == "_" else size for letter, size in zip(axes, sizes[4 - len(axes) :], strict=True)]
    dtype = torch.float32 if float32 else draw.dtype
    if draw.device.type == "meta":
        return torch.empty(shape, dtype=torch.bool if fill == "bool" else dtype, device="meta")
    values = draw.normal(*shape, std=2, dtype=dtype)
    if fill == "normal":
        return values
    # One draw for each row, and each key's position.
    of_row = draw.uniform(*shape[:-1], *[1][: len(shape)], dtype=torch.float32)
    keys = torch.arange(shape[-1], device=draw.device) if shape else torch.zeros((), device=draw.device)
    if fill == "alibi":
        return (of_row.abs() * (keys - sizes[3])).clamp(min=-4000).to(dtype)
    hidden = draw.uniform(*shape, dtype=torch.float32) > 0.5
    if fill == "lowest":
        # Padding on the right. The first key stays, since a row of nothing but this number has no one right result.
        return values.masked_fill((keys > 0) & (hidden | (keys > of_row.abs() * sizes[3])), torch.finfo(dtype).min)
    # Half of the rows start with hidden keys, and some have no others.
    hidden |= keys < 1.2 * of_row * keys.numel()
    return {"bool": ~hidden, "holes": values.masked_fill(hidden, -math.inf)}[fill]
