"""Which mutants the audit makes, what it calls them, and how it reads the list of equivalent ones."""

import ast
import re

import pytest
from hypothesis import given
from hypothesis import strategies as st

from kernelgate.audit import equivalents, mutants
from kernelgate.audit.mutants import Name
from kernelgate.errors import SetupError

HEAD = "import triton\n\n@triton.jit\ndef f(a, b, c, row_stride, head_stride):\n"


def mutants_of(*lines, head=HEAD):
    return list(mutants.mutants_of("kernels/k.py", head + "".join(f"    {line}\n" for line in lines)))


@pytest.mark.parametrize(
    ("line", "kind", "now"),
    [
        ("x = a < b", "comparison", "x = a <= b"),
        ("x = tl.minimum(a + 1, b) * c", "bound", "x = (a + 1) * c"),
        ("x = tl.cdiv(a + b, c)", "bound", "x = (a + b) // c"),
        ("for i in range(a, b, c): pass", "bound", "range(a, b - 1, c)"),
        ("x = tl.load(a, mask=b, other=0.0)", "mask", "x = tl.load(a)"),
        ("tl.store(a, b, c)", "mask", "tl.store(a, b)"),
        ("x = (a < 1) & (b < 2)", "mask", "x = b < 2"),
        ("x = tl.where(a, -float('inf'), b)", "mask", "x = b"),
        ("x = a * row_stride", "stride", "x = a * head_stride"),
        ("x = tl.full([4], -float('inf'), a)", "constant", "x = tl.full([4], 0.0, a)"),
        ("x = (a + b).to(tl.int64) * c", "upcast", "x = (a + b) * c"),
        ("x = tl.dot(a, b, x * c[:, None])", "dropped factor", "x = tl.dot(a, b, x)"),
        ("x *= a", "dropped factor", "pass"),
        ("x += a", "dropped term", "x = a"),
        ("x = tl.exp2(a)", "function", "x = tl.exp(a)"),
        ("x = tl.dot(a, b, input_precision='ieee')", "precision", "x = tl.dot(a, b, input_precision='tf32')"),
    ],
)
def test_each_kind_of_slip_is_planted(line, kind, now):
    assert (kind, now) in [(mutant.kind, mutant.name.now) for mutant in mutants_of(line)]


def test_shapes_hints_and_docstrings_are_left_alone():
    lines = ['"""a + 1"""', "tl.static_assert(a > 1)", "x = tl.zeros((2 * a, 4), c)[:, 0]", "x = tl.arange(0, 2 * a)"]
    assert mutants_of(*lines) == []


def test_only_triton_functions_are_mutated_and_the_others_are_named():
    text = (
        "from triton import jit as device\nfrom triton.experimental import gluon\n"
        "@device(debug=True)\ndef ours(a): return -a\n"
        "@gluon.jit\ndef special(a): return -a\n"
        "def launch(a):\n    @device\n    def nested(b): return -b\n    return -a\n"
    )
    assert [mutant.name.function for mutant in mutants.mutants_of("kernels/k.py", text)] == ["k.ours"]
    assert mutants.other_device_functions(text) == ["special", "nested"]


def test_a_diff_changes_the_real_line_and_keeps_its_comment():
    (mutant,) = mutants_of('x = g("é", a<b)  # λ')
    assert mutant.diff().splitlines()[-3:-1] == ['-    x = g("é", a<b)  # λ', '+    x = g("é", a <= b)  # λ']


def test_names_outlive_unrelated_edits_and_tell_twin_statements_apart():
    before = {mutant.name for mutant in mutants_of("x = a < b", "x = a < b")}
    after = {mutant.name for mutant in mutants_of("y = -c", "x = (  # why", "a<b)", "", "x = a < b")}
    assert len(before) == 2
    assert before < after


expressions = st.recursive(
    st.sampled_from(["a", "row_stride", "2", "0.5", "-float('inf')"]),
    lambda inner: st.builds(
        str.format,
        st.sampled_from(
            [
                "{} - {}",
                "{} * {}",
                "({} // {})",
                "({} < {})",
                "-{} & {}",
                "tl.maximum({},\n {})",
                "({} + {}).to(tl.int64)",
            ]
        ),
        inner,
        inner,
    ),
    max_leaves=6,
)


@given(expressions)
def test_each_mutant_is_distinct_and_its_source_reads_as_its_name_says(expression):
    found = mutants_of(f"x = {expression}")
    assert len({mutant.name.id for mutant in found}) == len(found)
    for mutant in found:
        assert ast.unparse(ast.parse(mutant.source).body[1].body[0]) == mutant.name.now != mutant.name.was


def test_a_sample_follows_its_seed_and_lies_in_every_larger_one():
    every = mutants_of(*(f"x = a + {number}" for number in range(20)))
    assert mutants.sample(every, 10, seed=1) == mutants.sample(reversed(every), 30, seed=1)[:10]
    assert mutants.sample(every, 10, seed=1) != mutants.sample(every, 10, seed=2)
    assert len(mutants.sample(every, 1000, seed=1)) == len(every)


def test_a_printed_entry_is_accepted_once_it_has_a_reason(tmp_path):
    name, path = Name("k.f", "x = g('a\\n', \"'\")", "x = λ", occurrence=2), tmp_path / "list.toml"
    path.write_text(equivalents.entry(name))
    with pytest.raises(SetupError, match="needs a text for 'reason'"):
        equivalents.load(path)
    path.write_text(equivalents.entry(name).replace('reason = ""', 'reason = "Because."'))
    assert equivalents.load(path) == {name: "Because."}


@pytest.mark.parametrize(
    ("text", "complaint"),
    [
        ("version = 2", "reads version 1"),
        ("[[mutant", "can't read"),
        ("[mutant]", "only `version` and [[mutant]]"),
        ("[[mutant]]\nreasn = 'x'", "the nearest is 'reason'"),
    ],
)
def test_a_bad_list_of_equivalents_is_refused(tmp_path, text, complaint):
    (tmp_path / "list.toml").write_text(text)
    with pytest.raises(SetupError, match=re.escape(complaint)):
        equivalents.load(tmp_path / "list.toml")
