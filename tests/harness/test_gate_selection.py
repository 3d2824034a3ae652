"""Which kernels are compared with base."""

from pathlib import Path

import pytest

from kernelgate.errors import SetupError
from kernelgate.gate.change import Change, changed_files
from kernelgate.isolation import trees

from ._gated import Repository

ALL = ["one", "one_more", "two"]


@pytest.fixture
def repository(tmp_path):
    repository = Repository.create(tmp_path / "user", *ALL)
    for name in ("kernels/shared", "kernels/lazy", "kernels/backend", "kernels/orphan", "src/mylib/__init__"):
        repository.write(f"{name}.py", "")
    repository.write("src/mylib/ops.py", "")
    repository.write("kernels/one.py", "from . import shared\n", "a")
    repository.write("kernels/two.py", "def later():\n    import kernelgate.kernels.lazy\n", "a")
    repository.write("kernels/lazy.py", "from kernelgate.kernels.shared import x\nfrom mylib.ops import y\n")
    repository.write("tests/test_one_more.py", 'load("backend")\nimport_module(f"kernelgate.kernels.{name}")\n', "a")
    repository.write("tests/test_one_properties.py", "")
    repository.write("tests/harness/test_tools.py", "from ._tools import x\nimport kernelgate.kernels.orphan\n")
    repository.write("tests/harness/_tools.py", "")
    repository.commit()
    return repository


def change_of(repository, commit="HEAD"):
    return Change.between(repository.root, commit, repository.top.parent / "scratch")


def picked(repository, commit="HEAD"):
    change = change_of(repository, commit)
    return list(change.picked(change.of_kernels + change.of_judge))


@pytest.mark.parametrize(
    ("path", "kernels"),
    [
        ("kernels/one.py", ["one"]),
        ("kernels/shared.py", ["one", "two"]),
        ("kernels/lazy.py", ["two"]),
        ("kernels/backend.py", ["one_more"]),
        ("src/mylib/__init__.py", ["two"]),
        ("references/one_more.py", ["one_more"]),
        ("tests/test_one_properties.py", ["one"]),
        ("tests/test_one_more_properties.py", ["one_more"]),
        *((path, []) for path in ("README.md", "LICENSE", "docs/speed.svg", ".github/workflows/gpu.yml")),
        *((path, ALL) for path in ("tests/harness/test_tools.py", "tests/harness/_tools.py", "tolerances.toml")),
        *((path, ALL) for path in ("conftest.py", "tests/conftest.py", "tests/__init__.py", "pytest.ini")),
        *((path, ALL) for path in ("kernels/orphan.py", "kernels/tiles.cu", "tests/golden.png", "requirements.txt")),
        ("kernelgate/checks/strict.py", ALL),
    ],
)
def test_a_file_affects_the_kernels_that_can_reach_it(repository, path, kernels):
    repository.write(path, "\n# edited\n", "a")
    assert picked(repository) == kernels


def test_a_deleted_file_affects_those_who_imported_it(repository):
    (repository.root / "kernels/lazy.py").unlink()
    assert picked(repository) == ["two"]


def test_an_import_that_cannot_be_followed_may_reach_anything(repository):
    repository.write("kernels/two.py", "importlib.import_module(os.environ['BACKEND'])\n", "a")
    repository.commit()
    repository.write("kernels/one.py", "# edited\n", "a")
    assert picked(repository) == ["one", "two"]


def test_what_a_conftest_in_a_subfolder_imports_reaches_the_kernels_below_it(repository):
    repository.write("tests/ops/conftest.py", "import kernelgate.kernels.lazy\n")
    repository.git("mv", "tests/test_one.py", "tests/ops")
    repository.commit()
    repository.write("kernels/lazy.py", "# edited\n", "a")
    assert picked(repository) == ["one", "two"]


def test_every_kernel_is_picked_where_base_has_no_suite(tmp_path):
    repository = Repository.create(tmp_path / "user", *ALL, folder="suite")
    repository.git("rm", "-r", "--cached", "--quiet", "suite")
    repository.git("commit", "--message=Empty")
    assert picked(repository) == ALL


def test_an_ignored_suite_is_refused(repository):
    repository.git("rm", "-r", "--cached", "--quiet", ".")
    repository.write("nested/tolerances.toml", "")
    repository.write(".gitignore", "nested/\n")
    with pytest.raises(SetupError, match="git ignores the suite"):
        change_of(Repository(repository.top, repository.root / "nested"))


def test_the_crossed_tree_has_heads_kernels_and_all_of_bases_judge(repository, tmp_path):
    repository.write("kernelgate/checks/strict.py", "")
    (repository.root / "kernelgate/kernels").symlink_to("../kernels")
    repository.commit()
    judge = ["conftest.py", "kernelgate/checks/strict.py", "references/one.py", "tests/conftest.py", "tolerances.toml"]
    for path in ("kernels/one.py", *judge):
        repository.write(path, "# edited\n", "a")
    change = change_of(repository)
    crossed = change.crossed(tmp_path / "crossed")
    assert changed_files(change.base, crossed) == change.of_kernels == [Path("kernels/one.py")]
    assert changed_files(change.head, crossed) == change.of_judge == list(map(Path, judge))
    assert (crossed.root / "kernelgate/kernels/one.py").resolve() == crossed.root / "kernels/one.py"


def test_in_this_repository_a_back_end_or_a_shared_pass_picks_just_its_users(tmp_path):
    tree = trees.copy_working_tree(Path(__file__).parents[2], tmp_path / "copy")
    for part in ("_attention_ws", "_attention_backward"):
        users = Change(tree, tree, [], [], []).picked([Path(f"kernels/{part}.py")]).keys()
        assert users & {"attention", "sliding_window", "attn_residual", "sol_prepare"} == {
            "attention",
            "sliding_window",
        }
