"""Kernels and references stay independent of each other, and the machinery knows no kernel by name."""

import ast
import re
import sys

import pytest

from kernelgate import suite

from .running import ROOT

ALLOWED = {
    "kernels": ("torch", "triton", "tilelang", "kernelgate.kernels", "kernelgate.interpreter"),
    "references": (
        "torch",
        "kernelgate.references",
        "kernelgate.errors",
        "kernelgate.expected",
        "kernelgate.spec",
        "kernelgate.numerics.precision",
    ),
}


def imports(path):
    for node in ast.walk(ast.parse(path.read_text())):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            yield from (f"{'.' * node.level}{node.module or ''}.{alias.name}" for alias in node.names)


@pytest.mark.parametrize("folder", ALLOWED)
def test_each_folder_imports_only_what_it_may(folder):
    allowed = (*ALLOWED[folder], *sys.stdlib_module_names)
    found = [(path.name, name) for path in (ROOT / folder).glob("*.py") for name in imports(path)]
    assert found
    assert [(file, name) for file, name in found if not any(f"{name}.".startswith(f"{ok}.") for ok in allowed)] == []


def test_the_kernel_folder_is_flat_and_cannot_shadow_hugging_faces_package():
    assert [path.name for path in (ROOT / "kernels").rglob("*.py") if path.parent != ROOT / "kernels"] == []
    assert not (ROOT / "kernels" / "__init__.py").exists()


@pytest.mark.parametrize("kernel", suite.kernel_files(ROOT))
def test_a_kernel_has_one_name_which_the_machinery_never_uses(kernel):
    assert (ROOT / "kernels" / f"{kernel}.py").is_file()
    assert (ROOT / "references" / f"{kernel}.py").is_file()
    machinery = [path for path in (ROOT / "kernelgate").rglob("*.py") if path.resolve() == path]
    machinery = [path for path in machinery if not path.is_relative_to(ROOT / "kernelgate" / "integrations")]
    naming = re.compile(rf"""["']{kernel}["']|(kernels|references)\.{kernel}\b""")
    assert [path.name for path in machinery if naming.search(path.read_text())] == []
