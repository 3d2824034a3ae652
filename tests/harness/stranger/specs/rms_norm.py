from kernelgate.kernels.rms_norm import rms_norm
from kernelgate.references import rms_norm as references
from kernelgate.spec import Case, Input, Output, Spec

ROWS = ("token", "channel")


def make_inputs(draw, *, T, D, **options):
    return {"x": draw.normal(T, D), "residual": draw.normal(T, D), "weight": draw.normal(D, mean=1), **options}


SPEC = Spec(
    kernel=rms_norm,
    inputs=[Input("x", ROWS, "dx"), Input("residual", ROWS, "dresidual"), Input("weight", ("channel",), "dweight")],
    outputs=[Output("out", ROWS, differentiable=True)],
    make_inputs=make_inputs,
    cases=[
        Case("T3-D65", {"T": 3, "D": 65, "eps": 1e-5}, probe=True),
        Case("T8-D1000", {"T": 8, "D": 1000}, loose=True),
    ],
    reference=references.rms_norm,
    benchmarks=[Case("T8192-D4096", {"T": 8192, "D": 4096})],
)
