"""A suite of one kernel in plain torch, for tests of the plugin."""

import textwrap

SPEC = """
from kernelgate import Case, Input, Output, Spec
from kernelgate.kernels.halve import halve

SPEC = Spec(
    kernel=halve,
    inputs=[Input("x", ("row",))],
    outputs=[Output("out", ("row",))],
    make_inputs=lambda draw, rows: {"x": draw.normal(rows)},
    cases=[Case(f"R{rows}", {"rows": rows}, probe=rows == 33) for rows in (900, 33, 500, 70)],
    reference=lambda x: x / 2,
    waives={"excused": "it waits for the device"},
)
"""
ROW = "strict = { rms = 0.6, max = 4.0, bias = 0.1 }\nloose = { atol = 0.08, rtol = 0.08 }\n"
FILES = {
    "conftest.py": 'pytest_plugins = ["kernelgate.plugin"]\n',
    "pytest.ini": "[pytest]\ntestpaths = tests\n",
    "tolerances.toml": f"version = 1\n[halve.bfloat16]\n{ROW}[halve.float32]\n{ROW}",
    "kernels/halve.py": "def halve(x):\n    return x * 0.5\n",
}
ON_A_CPU = {"KERNELGATE_DEVICE": "cpu"}


def write(folder, files):
    for name, text in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(textwrap.dedent(text))
    return folder


def make(folder, files, spec_at="tests/test_halve.py"):
    return write(folder, FILES | {spec_at: SPEC} | files)
