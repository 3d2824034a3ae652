"""What makes the interpreter faster changes no bit of a result."""

import math

import numpy as np
import pytest
import torch
import triton
import triton.language as tl
from hypothesis import given
from hypothesis import strategies as st
from triton.runtime import interpreter as stock

from kernelgate.errors import Fault

DTYPES = [torch.int8, torch.int32, torch.int64, torch.uint8, torch.float16, torch.bfloat16, torch.float32]
CONSTANTS = [0, 1, True, 1.0, 0.0, -0.0, 2**31, -3, math.inf, math.nan]
OPERATORS = ["__add__", "__rsub__", "__mul__", "__truediv__", "__mod__", "__rshift__", "__and__", "__lt__", "__eq__"]

pytestmark = pytest.mark.usefixtures("interpreter_only")


def outcome(call, *operands, **options):
    try:
        result = call(*operands, **options)
    except (TypeError, ValueError, AssertionError, OverflowError, tl.semantic.IncompatibleTypeErrorImpl) as error:
        return repr(error)
    return str(result), result.handle.data.dtype, result.handle.data.tobytes()


@triton.jit
def with_tiles(x_ptr, y_ptr, BODY: tl.constexpr):
    rows, columns = tl.arange(0, 4)[:, None], tl.arange(0, 2)[None, :]
    for start in range(0, 12, 4):
        BODY(tl.load(x_ptr + start + rows), tl.load(y_ptr + start + columns), tl.load(x_ptr + start + rows + 1))


@given(*[st.sampled_from(each) for each in (DTYPES, DTYPES, OPERATORS)])
def test_a_cached_operation_gives_what_the_front_end_gives(first, second, operator):
    compared = []

    def compare(x, y, like_x):
        # `x` twice comes first: its steps must not be taken for those of `x` and another tile.
        calls = [(getattr(tl.tensor, operator), x, other) for other in (x, like_x, y, *CONSTANTS)]
        calls += [(tl.where, x > 0, y, other) for other in (x, *CONSTANTS)] + [(tl.cast, x, y.dtype)]
        for call in calls:
            with np.errstate(all="ignore"):
                assert outcome(*call) == outcome(*call, _semantic=stock.interpreter_semantic)
            compared.append(call)

    values = torch.linspace(0.3, 99, 16)
    with_tiles[(1,)](values.to(first), values.flip(0).to(second), compare)
    assert len(compared) == 3 * (2 * len(CONSTANTS) + 5)


@triton.jit
def move(source_ptr, from_ptr, target_ptr, to_ptr, LANES: tl.constexpr):
    lanes = tl.program_id(0) * LANES + tl.arange(0, LANES)
    origins, places = tl.load(from_ptr + lanes), tl.load(to_ptr + lanes)
    tl.store(target_ptr + places, tl.load(source_ptr + origins, origins >= 0, other=7), places >= 0)


def test_a_cached_load_is_still_checked_and_names_its_line():
    places = torch.arange(4096)
    with pytest.raises(Fault, match=r"(?s)out of bounds: load at offset 3,000 .* program \(2, 0, 0\).*origins >= 0"):
        move[(4,)](torch.zeros(3000), places, torch.zeros(4096), places, 1024)
