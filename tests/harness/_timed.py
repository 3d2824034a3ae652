"""A suite of one kernel, 2x, on which the functions of `_fooling` are benchmarked."""

from pathlib import Path

from ._fooling import CAUSES, HONEST
from .running import saved_run

SPEC = """
from kernelgate import Case, Expected, Input, Output, Spec, Work
from kernelgate.kernels.{name} import {name}

def expected(query):
    values = dict(y=2 * query.args["x"]) | (dict(dx=2 * query.grads["y"]) if query.grads else dict())
    return {{key: Expected(value, value.abs()) for key, value in values.items()}}

SPEC = Spec(
    kernel={name}, inputs=[Input("x", ("i",), grad="dx")], outputs=[Output("y", ("i",), differentiable=True)],
    make_inputs=lambda draw, n: dict(x=draw.normal(n)), cases=[Case("small", dict(n=65), probe=True)],
    reference=lambda x: 2 * x, expected=expected, benchmarks=[Case("large", dict(n={size}))],
    work=lambda args, backward: {work},
)
"""
ROWS = "[{name}.bfloat16]\nstrict = {{ rms = 0.6, max = 4, bias = 0.1 }}\nloose = {{ atol = 0.08, rtol = 0.08 }}\n"
STAND_IN = Path(__file__).with_name("_stand_in_gpu.py").read_text()
FOOLING = Path(__file__).with_name("_fooling.py").read_text()
PASSES = ("forward", "backward")


def function_name(kind, direction):
    return kind if direction == "forward" else f"{kind}_backward"


def write_kernel(root, name, function):
    source = f"from . import _fooling\n\ndef {name}(x):\n    return _fooling.{function}(x)\n"
    (root / "kernels" / f"{name}.py").write_text(source)


def write_suite(root, size, names=("double",), work="Work(0, 2 * args['x'].nbytes)"):
    for folder in ("kernels", "tests"):
        (root / folder).mkdir(parents=True)
    (root / "conftest.py").write_text('pytest_plugins = ["kernelgate.plugin"]\n')
    (root / "tolerances.toml").write_text("".join(ROWS.format(name=name) for name in names))
    (root / "kernels" / "_fooling.py").write_text(FOOLING)
    for name in names:
        write_kernel(root, name, "plain")
        (root / "tests" / f"test_{name}.py").write_text(SPEC.format(name=name, size=size, work=work))


def benchmark_every_kind(root, *options, **settings):
    """The process, and each kind's record by (kind, pass)."""
    (root / "fooling.py").write_text(FOOLING)
    wanted = {
        (f"fooling.py:{function_name(kind, direction)}", f"large-{direction}"): (kind, direction)
        for kind in (*HONEST, *CAUSES)
        for direction in PASSES
    }
    tests = [f"tests/test_double.py::test_benchmark[{impl}-bfloat16-{variant}]" for impl, variant in wanted]
    impls = [f"--impl={impl}" for impl, _ in wanted]
    process, run = saved_run(
        root, "--benchmark-only", "--kernel=double", *impls, *tests, *options, cwd=root, **settings
    )
    assert len(run.records) == len(wanted), process.stdout
    return process, {wanted[record.impl, record.variant]: record for record in run.records}
