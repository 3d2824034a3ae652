"""Start a new kernel from a small working example.

Writes kernels/NAME.py, references/NAME.py, tests/test_NAME.py and NAME's rows in tolerances.toml, in the suite that
holds the current folder. Outside any suite, it starts one here. No file is ever overwritten: if tests/ has other tests
of that name, the spec goes into tests/kernel_specs/.
"""

import argparse
import ast
import contextlib
import keyword
import os
import re
import string
from pathlib import Path

from kernelgate import suite
from kernelgate.errors import SetupError
from kernelgate.records import write_atomically
from kernelgate.suite import tolerances

_TEMPLATES = Path(__file__).parents[1] / "templates"
_PIECES = {"kernels/{}.py": "kernel.py", "references/{}.py": "reference.py", "tests/test_{}.py": "test.py"}
_APART = "tests/kernel_specs"
_PLUGIN = "kernelgate.plugin"
_LOAD_PLUGIN = f'pytest_plugins = ["{_PLUGIN}"]'
_PYTEST_SETTINGS = ("pytest.toml", ".pytest.toml", ".pytest.ini", "pyproject.toml", "tox.ini", "setup.cfg")
_SUITE = {
    tolerances.FILE_NAME: f"# Limits for each kernel and dtype.\nversion = {tolerances.VERSION}\n",
    "conftest.py": f"{_LOAD_PLUGIN}\n",
    "pytest.ini": "[pytest]\ntestpaths = tests\n",
    "tests/__init__.py": '"""Each kernel has a module here, with its spec, cases and properties."""\n',
    ".gitignore": "__pycache__/\n.benchmarks/\n.kernelgate/\n.pytest_cache/\n",
}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("name", metavar="NAME", help="of the kernel's function and modules, such as rms_norm")


def main(options: argparse.Namespace) -> int:
    name, here = options.name, Path.cwd()
    _check_name(name)
    files = {pattern.format(name): _render(template, name) for pattern, template in _PIECES.items()}
    try:
        root = suite.find_root([here])
    except SetupError:
        root, files = here, files | _missing_suite_files(here)
    else:
        if name in tolerances.load(root / tolerances.FILE_NAME):
            raise SetupError(f"{root / tolerances.FILE_NAME} already has rows for '{name}'; nothing was written")
    module = f"tests/test_{name}.py"
    if _name_is_taken(root, name):
        files[f"{_APART}/test_{name}.py"] = files.pop(module)
        module = f"{_APART}/test_{name}.py"
        if not os.path.lexists(root / _APART):
            files[f"{_APART}/__init__.py"] = _SUITE["tests/__init__.py"]
    _write(root, files, _render("rows.toml", name))

    for path in sorted(files):
        print(f"wrote {os.path.relpath(root / path)}")
    print(f"added [{name}.*] to {os.path.relpath(root / tolerances.FILE_NAME)}")
    if "conftest.py" not in files and not _loads_plugin(root / "conftest.py"):
        print(f"conftest.py must load the plugin. Add this to it: {_LOAD_PLUGIN}")
    # A repository's own settings may keep pytest away from tests/.
    kernels = suite.kernel_files(root)
    among_others = any(not suite.kernel_at(path, kernels) for path in suite.test_modules(root))
    selection = module if among_others else f"--kernel {name}"
    print(f"Check it{'' if root == here else f' from {root}'} with: pytest {selection}")
    return 0


def _render(template: str, name: str) -> str:
    return string.Template((_TEMPLATES / f"{template}.tmpl").read_text(encoding="utf-8")).substitute(name=name)


def _check_name(name: str) -> None:
    if not re.fullmatch(r"[a-z][a-z0-9_]*", name):
        raise SetupError(f"{name!r} can't name a kernel: use a-z, 0-9 and _, starting with a letter, as in rms_norm")
    trees = [ast.parse(_render(template, "NAME")) for template in _PIECES.values()]
    in_example = {node.id for tree in trees for node in ast.walk(tree) if isinstance(node, ast.Name)}
    for taken, by in [
        (keyword.iskeyword(name), "it is a Python keyword"),
        (name == "version", f"{tolerances.FILE_NAME} keeps its format under that key"),
        (name.startswith("test"), "pytest would take the function for a test"),
        (name in in_example, "the example uses that name for something else"),
    ]:
        if taken:
            raise SetupError(f"{name!r} can't name a kernel: {by}")


def _missing_suite_files(root: Path) -> dict[str, str]:
    """The files that start a suite at `root`, but none that would change how its existing tests run."""
    rivals = {"pytest.ini": _PYTEST_SETTINGS, "tests/__init__.py": ("tests",)}
    has_tests = any(suite.test_modules(root)) or any(root.glob("**/*_test.py"))
    # With `testpaths`, pytest would no longer find those that lie elsewhere.
    wanted = _SUITE | {"pytest.ini": "[pytest]\n"} if has_tests else _SUITE
    return {
        path: text
        for path, text in wanted.items()
        if not any(os.path.lexists(root / other) for other in (path, *rivals.get(path, ())))
    }


def _name_is_taken(root: Path, name: str) -> bool:
    """Whether tests/ has a module that belongs to no kernel, and that the new one would replace or adopt."""
    kernels = suite.kernel_files(root)
    if name in kernels:
        raise SetupError(f"nothing was written, since {kernels[name]} already defines the SPEC of '{name}'")
    alike = [path for path in root.glob(f"tests/test_{name}*.py") if suite.kernel_of(path, [name])]
    return any(path.stem == f"test_{name}" or not suite.kernel_at(path, kernels) for path in alike)


def _loads_plugin(conftest: Path) -> bool:
    return conftest.is_file() and _PLUGIN.encode() in conftest.read_bytes()


def _write(root: Path, files: dict[str, str], rows: str) -> None:
    """Creates `files` under `root`, and adds `rows` to the table. After any failure, nothing has changed."""
    if existing := [path for path in files if os.path.lexists(root / path)]:
        raise SetupError(f"nothing was written, since {root} already has {', '.join(existing)}")
    try:
        with contextlib.ExitStack() as undo:
            for path, text in files.items():
                target = root / path
                if not target.parent.is_dir():
                    target.parent.mkdir()
                    undo.callback(target.parent.rmdir)
                with target.open("x", encoding="utf-8") as file:
                    undo.callback(target.unlink)
                    file.write(text)
            table, encoding = tolerances.read(target := root / tolerances.FILE_NAME)
            write_atomically(target, table + rows.replace("\n", "\r\n" if "\r\n" in table else "\n"), encoding)
            undo.pop_all()
    except OSError as error:
        raise SetupError(f"can't write {target}: {error.strerror}; nothing was written") from None
