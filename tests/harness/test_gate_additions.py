"""A change that only adds is no weakening of the judge, and an addition hides none."""

import pytest

from ._gated import ROWS, Repository, found, gate

ADDITIONS = ("option", "default", "probe", "dtype", "backend", "output", "drawn")
SMALL = '        Case("small", dict(n=65), probe=True),\n'
INVALID = "invalid=[Invalid('flat', 'x', lambda args: dict(x=args['x'][None]))], benchmarks="
REFUSING = "    if x.dim() != 1:\n        raise ValueError('x must have one axis')\n    return"


@pytest.fixture(scope="module")
def report(tmp_path_factory):
    folder = tmp_path_factory.mktemp("additions")
    names = (*ADDITIONS, "deselected", "unvaried", "parked")
    repository = Repository.create(folder / "user", *names)
    edit = repository.edit
    edit("pytest.ini", "test_own", "test_refusal or test_options_varied")
    for name in names:
        edit(f"tests/test_{name}.py", "import Case,", "import Case, Impl, Invalid,")
        edit(f"tests/test_{name}.py", "benchmarks=", INVALID)
        edit(f"kernels/{name}.py", "    return", REFUSING)
    for room in ("kernels", "references"):
        edit(f"{room}/drawn.py", "x * 2", "x * 1.37")
    edit("tests/test_dtype.py", "dict(n=1000)", "dict(n=1000), dtypes=['bfloat16']")
    repository.commit()

    for name in ("option", "default", "unvaried"):
        edit(f"tests/test_{name}.py", "n: dict(x=draw.normal(n)", "n, **options: dict(x=draw.normal(n), **options")
        for room in ("kernels", "references"):
            edit(f"{room}/{name}.py", "(x):", "(x, negate=False):")
            edit(f"{room}/{name}.py", "x * 2", "x * (-2 if negate else 2)")
    for name in ("option", "default"):
        edit(f"tests/test_{name}.py", SMALL, f'{SMALL}        Case("negated", dict(n=65, negate=True)),\n')
    edit("tests/test_default.py", "n=4001", "n=4001, negate=False")
    for name, more in {"probe": "", "deselected": "", "parked": ", gpu_only=True"}.items():
        edit(f"tests/test_{name}.py", SMALL, f'        Case("tiny", dict(n=63), probe=True{more}),\n{SMALL}')
    edit("pytest.ini", "addopts =", "addopts = --deselect=tests/test_deselected.py::test_strict[triton-bfloat16-small]")
    rows = ROWS.format(name="dtype")
    edit("tolerances.toml", rows, rows.replace("bfloat16", "float16") + rows)
    ours = "Impl('triton', lambda: backend, compile_for=(80, 90))"
    new = "Impl('other', lambda: backend, waives={'cuda_graph': 'it waits'})"
    edit("tests/test_backend.py", "benchmarks=", f"backends=[{ours}, {new}], benchmarks=")
    for room in ("kernels", "references"):
        edit(f"{room}/output.py", "(x):", "(x, both=False):")
        edit(f"{room}/output.py", "x * 2", "(x * 2, x.detach() * 4) if both else x * 2")
    edit(
        "tests/test_output.py", "differentiable=True)", "differentiable=True), Output('more', ('row',), only_if='both')"
    )
    edit("tests/test_output.py", "n: dict(x=draw.normal(n)", "n, **options: dict(x=draw.normal(n), **options")
    edit("tests/test_output.py", SMALL, f'{SMALL}        Case("both", dict(n=65, both=True)),\n')
    repository.write("tolerances.toml", "[output.bfloat16.more]\nstrict = { max = 8 }\n", "a")
    # Every old case gets other random values.
    edit("tests/test_drawn.py", "dict(x=draw.normal(n))", "dict(x=(draw.normal(1), draw.normal(n))[1])")
    return gate(repository.root, folder / "out", "--base=HEAD", "--device=cpu", "--workers=1")[1]


@pytest.mark.parametrize("kernel", ADDITIONS)
def test_an_addition_passes(report, kernel):
    assert found(report, kernel, "failed") + found(report, kernel, "not judged") == []
    assert {"checks", "base's checks"} <= {topic for topic, *_ in found(report, kernel, "passed")}


@pytest.mark.parametrize(
    ("kernel", "topic", "subject"),
    [
        ("deselected", "coverage", "1 of base's tests (strict)"),
        ("parked", "coverage", "1 of base's tests (refusal)"),
        ("unvaried", "checks", "tests/test_unvaried.py::test_options_varied[triton-bfloat16-all]"),
    ],
)
def test_a_weakening_beside_an_addition_fails(report, kernel, topic, subject):
    assert found(report, kernel, "failed")[0][:2] == (topic, subject)
