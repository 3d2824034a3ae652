"""`kernelgate audit` from end to end, in a stranger's suite."""

import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from kernelgate import cli
from kernelgate.audit import equivalents, mutants
from kernelgate.audit.sources import Sources
from kernelgate.isolation import trees
from kernelgate.records import Run

from ._audited import FILES, write_suite

EVERY = [mutant for file, text in FILES.items() if file.endswith(".py") for mutant in mutants.mutants_of(file, text)]
PLANTED = {
    name: next(mutant for mutant in EVERY if mutant.name.now == now)
    for name, now in {
        "tail": "return tl.load(row_ptr + column, mask=column <= columns, other=0.0)",
        "gross": "total = load_part(x_ptr + row * columns, start + tl.arange(0, BLOCK), columns)",
        "hang": "start = tl.full([], BLOCK, tl.int64)",
        "crash": "tl.store(out_ptr, tl.sum(total))",
        "retyped": "start = tl.program_id(1)",
        "harmless": "start <= columns",
        "unreached": "total = total",
    }.items()
}


def kernelgate(root, *words):
    command = [sys.executable, "-m", "kernelgate", *words]
    return subprocess.run(command, cwd=root, capture_output=True, text=True, timeout=600, check=False)


def only(*names):
    return [f"--mutant={PLANTED[name].name.id}" for name in names]


@pytest.fixture(scope="module")
def audited(tmp_path_factory):
    root = write_suite(tmp_path_factory.mktemp("audited"))
    return root, kernelgate(root, "audit", "--jobs=2", *only(*PLANTED))


@pytest.fixture
def resumable(audited, tmp_path):
    return shutil.copytree(audited[0], tmp_path / "suite")


def test_each_mutant_meets_its_fate(audited):
    _, process = audited
    assert process.returncode == 1, process.stderr
    news = dict(re.findall(r"\] (\w+) .*: (killed|SURVIVED|doesn't compile)", process.stderr))
    assert {name: news[mutant.name.id] for name, mutant in PLANTED.items()} == {
        **dict.fromkeys(["tail", "gross", "hang", "crash"], "killed"),
        **dict.fromkeys(["harmless", "unreached"], "SURVIVED"),
        # The interpreter runs it, and gets the right result.
        "retyped": "doesn't compile",
    }
    assert all(way in process.stdout for way in ("failed check ×2", "hang ×1", "crash ×1"))


def test_the_score_leaves_out_what_does_not_compile_and_allclose_misses_the_tail(audited):
    assert re.search(r"^all +7 +1 +0 +2 +4 +66.7% +50.0%$", audited[1].stdout, re.MULTILINE), audited[1].stdout
    assert "allclose ran on row_sum triton-float32-C64" in audited[1].stdout


def test_survivors_are_shown_as_diffs_and_gluon_as_not_audited(audited):
    text = audited[1].stdout
    assert "-    while start < columns:\n+    while start <= columns:" in text
    assert f"{PLANTED['unreached'].name.id} (operator): no test reaches it" in text
    assert re.search("Not audited: kernels/row_parts.py .*: on_hopper", text)


def test_the_suite_gains_nothing_but_the_journal(audited):
    root = audited[0]
    found = {str(path.relative_to(root)): path for path in root.rglob("*") if path.is_file()}
    assert found.pop(".kernelgate/audit.sqlite")
    assert {name: path.read_text() for name, path in found.items()} == FILES


def test_a_second_run_decides_nothing_again(audited, resumable):
    process = kernelgate(resumable, "audit", "--min-score=66", *only(*PLANTED))
    assert process.stderr == "Resuming: 7 of 7 mutants are decided.\n"
    assert (process.returncode, process.stdout) == (0, audited[1].stdout)


def test_an_equivalent_mutant_leaves_the_score_and_a_stale_entry_is_named(resumable):
    seed = next(seed for seed in range(10**4) if _first_two(seed) == {PLANTED["harmless"], PLANTED["tail"]})
    names = [PLANTED["harmless"].name, PLANTED["harmless"].name._replace(now="gone")]
    entries = "\n".join(map(equivalents.entry, names)).replace('reason = ""', 'reason = "The extra part is masked."')
    (resumable / equivalents.FILE_NAME).write_text(entries)
    process = kernelgate(resumable, "audit", "--sample=2", f"--seed={seed}")
    assert process.returncode == 0
    assert re.search(r"^all +2 +0 +1 +0 +1 +100.0%", process.stdout, re.MULTILINE)
    assert "no longer exists, in row_sum._sum: gone" in process.stdout


def test_a_list_and_a_journal_still_serve_after_a_file_has_gained_an_underscore(resumable):
    (resumable / "kernels/row_parts.py").rename(resumable / "kernels/_row_parts.py")
    kernel = resumable / "kernels/row_sum.py"
    kernel.write_text(kernel.read_text().replace("row_parts", "_row_parts"))
    assert PLANTED["tail"].file == "kernels/row_parts.py"
    entries = "\n".join(equivalents.entry(mutant.name) for mutant in EVERY)
    (resumable / equivalents.FILE_NAME).write_text(entries.replace('reason = ""', 'reason = "Why."'), "utf-16")
    process = kernelgate(resumable, "audit")
    assert re.search(rf"^all +{len(EVERY)} +0 +{len(EVERY)} ", process.stdout, re.MULTILINE), process.stderr
    assert "no longer exists" not in process.stdout


def _first_two(seed):
    return set(mutants.sample(EVERY, 2, seed))


def test_a_kernel_that_fails_as_it_is_gets_no_score_though_the_journal_has_one(resumable):
    path = resumable / "kernels/row_parts.py"
    path.write_text(path.read_text().replace("other=0.0", "other=1.0"))
    process = kernelgate(resumable, "audit", *only("gross"))
    assert (process.returncode, process.stdout) == (2, "")
    assert "the suite must pass before it is audited" in process.stderr


@pytest.mark.parametrize(
    ("file", "text", "matters"),
    [
        ("kernels/row_parts.py", "LIMIT = 1", True),
        ("tests/test_row_sum_more.py", "def test_more(): ...", True),
        ("tolerances.toml", "out.strict.max = 9", True),
        ("tolerances.toml", "# A remark.", False),
        ("kernels/other.py", "LIMIT = 1", False),
        ("README.md", "Words.", False),
    ],
)
def test_results_are_dropped_only_after_an_edit_that_can_affect_them(tmp_path, file, text, matters):
    tree = trees.Tree(*[write_suite(tmp_path.resolve())] * 3)
    before = Sources(tree).fingerprint("row_sum")
    with (tmp_path / file).open("a") as stream:
        stream.write(text)
    assert (Sources(tree).fingerprint("row_sum") != before) == matters


def test_bundled_kernels_have_fingerprints_of_their_own_which_other_kernels_leave_alone(tmp_path):
    tree = trees.copy_working_tree(Path(__file__).parents[2], tmp_path / "tree")
    kernels = ["attention", "sliding_window", "select_blocks"]
    before = list(map(Sources(tree).fingerprint, kernels))
    with (tree.root / "kernels/select_blocks.py").open("a") as stream:
        stream.write("LIMIT = 1")
    after = list(map(Sources(tree).fingerprint, kernels))
    assert after[:2] == before[:2]
    assert len({*before, *after}) == 4


def test_a_part_of_one_bundled_kernel_leaves_the_fingerprints_of_the_others_alone(tmp_path, monkeypatch):
    tree = trees.copy_working_tree(Path(__file__).parents[2], tmp_path / "tree")
    monkeypatch.setattr("kernelgate.__file__", str(tree.root / "kernelgate" / "__init__.py"))
    kernels = ["attention", "sol_prepare"]
    before = list(map(Sources(tree).fingerprint, kernels))
    with (tree.root / "kernels/_sol_prepare_blocks.py").open("a") as stream:
        stream.write("LIMIT = 1")
    after = list(map(Sources(tree).fingerprint, kernels))
    assert [old == new for old, new in zip(before, after, strict=True)] == [True, False]


@pytest.mark.parametrize("module", ["interpreter/arithmetic.py", "new/package/module.py", "kernels/_helpers.py"])
def test_results_are_dropped_after_an_edit_anywhere_in_kernelgate(tmp_path, monkeypatch, module):
    (tmp_path / "suite").mkdir()
    tree = trees.Tree(*[write_suite(tmp_path.resolve() / "suite")] * 3)
    monkeypatch.setattr("kernelgate.__file__", str(tmp_path / "kernelgate" / "__init__.py"))
    path = tmp_path / "kernelgate" / module
    path.parent.mkdir(parents=True)
    path.write_text("")
    before = Sources(tree).fingerprint("row_sum")
    path.write_text("EDITED = True")
    assert Sources(tree).fingerprint("row_sum") != before


@pytest.mark.parametrize(
    ("option", "complaint"),
    [
        ("--kernel=rowsum", "the nearest is 'row_sum'"),
        ("--sample=0", "--sample must be 1 or more"),
        ("--min-score=nan", "--min-score must be 0 to 100"),
        ("--mutant=0", "there is no such mutant"),
        ("--journal=conftest.py", "can't use conftest.py"),
    ],
)
def test_a_bad_option_is_refused_with_its_cause(tmp_path, monkeypatch, capsys, option, complaint):
    monkeypatch.chdir(write_suite(tmp_path))
    assert cli.main(["audit", option]) == 2
    assert complaint in capsys.readouterr().err
    assert (tmp_path / "conftest.py").read_text() == FILES["conftest.py"]


def test_calibrate_measures_ours_and_an_outside_function_there_too(tmp_path):
    root = write_suite(tmp_path)
    (root / "mine.py").write_text("def total(x):\n    return x.sum(1)\n")
    words = ["--impl=mine.py:total", "--seeds=3", "--device=cpu", "--dtype=fp32", "-n0", "-k=test_strict"]
    words.append("--save-run=run.json")
    process = kernelgate(root, "calibrate", *words, "--write")
    assert "12 tests of mine.py:total, triton" in process.stdout, process.stderr
    assert len(Run.load(root / "run.json").records) == 12
    again = kernelgate(root, "calibrate", "run.json").stdout
    _, _, worst, limit, _, proposed, *_ = next(line for line in again.splitlines() if line.startswith("  max")).split()
    assert float(worst) < float(limit) == float(proposed)
