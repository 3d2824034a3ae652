"""A stranger's suite with one small kernel, whose mutants meet every fate."""

FILES = {
    "conftest.py": 'pytest_plugins = ["kernelgate.plugin"]\n',
    "tolerances.toml": """
[row_sum.float32]
strict = { rms = 0.6, max = 4.0, bias = 0.1 }
loose = { atol = 0.01, rtol = 0.01 }
""",
    "kernels/row_parts.py": """
import triton
import triton.language as tl
from triton.experimental import gluon

@triton.jit
def load_part(row_ptr, column, columns):
    return tl.load(row_ptr + column, mask=column < columns, other=0.0)

@gluon.jit
def on_hopper(x):
    return x + 1
""",
    "kernels/row_sum.py": """
import os

import triton
import triton.language as tl

from kernelgate.kernels.row_parts import load_part

@triton.autotune([triton.Config({"BLOCK": 32})], key=[])
@triton.jit
def _sum(x_ptr, out_ptr, columns, BLOCK: tl.constexpr):
    row = tl.program_id(0)
    total = tl.zeros([BLOCK], tl.float32)
    start = tl.program_id(1).to(tl.int64)
    while start < columns:
        total += load_part(x_ptr + row * columns, start + tl.arange(0, BLOCK), columns)
        start += tl.full([], BLOCK, tl.int64)
    if columns > 1000:
        total = -total
    tl.store(out_ptr + row, tl.sum(total))

def row_sum(x):
    out = x.new_full(x.shape[:1], 1234.5)
    _sum[(len(x),)](x.contiguous(), out, x.shape[1])
    if out[0] != 1234.5 and out[-1] == 1234.5:
        os.abort()
    return out
""",
    "tests/test_row_sum.py": """
from kernelgate.kernels.row_sum import row_sum
from kernelgate.spec import Case, Input, Output, Spec

SPEC = Spec(
    kernel=row_sum,
    inputs=[Input("x", ("row", "column"))],
    outputs=[Output("out", ("row",))],
    make_inputs=lambda draw, columns: {"x": draw.normal(3, columns)},
    cases=[Case("C65", {"columns": 65}, probe=True, ordinary=False), Case("C64", {"columns": 64}, ordinary=False)],
    reference=lambda x: x.sum(1),
)
""",
}


def write_suite(root):
    for name, text in FILES.items():
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_text(text)
    return root
