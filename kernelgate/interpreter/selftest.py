"""Compares the patched interpreter with PyTorch, on everything that the patches change. It takes some milliseconds."""

import torch
import triton
import triton.language as tl

from kernelgate.errors import Fault

_SIDE = tl.constexpr(16)


@triton.jit
def _exercise(
    narrow_ptr: tl.tensor, wide_ptr: tl.tensor, out_ptr: tl.tensor, steps: tl.tensor, stride: tl.int64
) -> None:
    offsets = tl.arange(0, _SIDE)[:, None] * _SIDE + tl.arange(0, _SIDE)[None, :]
    narrow, wide = tl.load(narrow_ptr + offsets), tl.load(wide_ptr + offsets)
    out_ptr += offsets * 9
    tl.store(out_ptr, narrow * narrow + narrow)
    tl.store(out_ptr + 1, narrow < narrow.T)
    tl.store(out_ptr + 2, wide.to(tl.bfloat16))
    tl.store(out_ptr + 3, tl.dot(narrow, narrow))
    tl.store(out_ptr + 4, tl.dot(wide, (offsets % (_SIDE + 1) == 0).to(tl.float32), input_precision="tf32"))
    tl.store(out_ptr + 5, tl.max(narrow, 1)[:, None] + tl.sum(narrow * 0 + 1, 1)[:, None].to(tl.float32))
    for step in range(steps):
        tl.store(out_ptr + 6, step * 2**30)
    tl.store(out_ptr + 7, stride * 2**30)
    tl.store(out_ptr + 8, wide.to(tl.float8e4nv).to(tl.float32) + narrow.to(tl.float8e5).to(tl.bfloat16))


def problems() -> list[str]:
    """Returns what the interpreter gets wrong, whatever the caller's default dtype and autocast are."""
    side = _SIDE.value
    wide = torch.randn(side, side, dtype=torch.float32, device="cpu", generator=torch.Generator().manual_seed(0))
    narrow = wide.bfloat16()
    expected = {
        "bfloat16 arithmetic": narrow * narrow + narrow,
        "bfloat16 comparison": narrow < narrow.T,
        "cast": narrow,
        "bfloat16 dot": narrow.double() @ narrow.double(),
        "TF32": (wide.view(torch.int32) & -(2**13)).view(torch.float32),
        "reduction": narrow.amax(1, keepdim=True).float() + side,
        "loop": wide.new_tensor(-(2**31)),
        "declared type": wide.new_tensor(2**32),
        "FP8": wide.to(torch.float8_e4m3fn).float() + narrow.to(torch.float8_e5m2).float(),
    }
    out = wide.new_zeros(side, side, len(expected))
    _exercise[(1,)](narrow, wide, out, 3, 4)
    results = zip(expected.items(), out.unbind(2), strict=True)
    found = [f"wrong {name}" for (name, want), got in results if not torch.allclose(got, want.float(), 0, 1e-5)]
    try:
        # The slice is a storage of its own inside `narrow`, so nothing is harmed if the access goes unseen.
        _exercise[(1,)](narrow.new_empty(0).set_(narrow.untyped_storage()[: 2 * side]), wide, out, 0, 4)
    except Fault:
        return found
    return [*found, "a load out of bounds went unseen"]
