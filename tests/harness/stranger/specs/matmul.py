from kernelgate.kernels.matmul import matmul
from kernelgate.references import matmul as references
from kernelgate.spec import Case, Input, Output, Spec


def make_inputs(draw, *, M, N, K):
    return {"a": draw.normal(M, K), "b": draw.normal(K, N, std=K**-0.5)}


SPEC = Spec(
    kernel=matmul,
    inputs=[Input("a", ("row", "inner")), Input("b", ("inner", "column"))],
    outputs=[Output("out", ("row", "column"))],
    make_inputs=make_inputs,
    cases=[
        Case("M33-N17-K65", {"M": 33, "N": 17, "K": 65}, probe=True, loose=True),
        Case("M16-N16-K2001", {"M": 16, "N": 16, "K": 2001}),
    ],
    reference=references.matmul,
)
