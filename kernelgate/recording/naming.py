"""Works out how to read the calls of a function that the user names."""

import ast
import contextlib
import dataclasses
import os
import sys
from collections.abc import Callable
from pathlib import Path
from types import FunctionType
from typing import Any

from kernelgate import suite
from kernelgate.errors import SetupError, suggest
from kernelgate.integrations import calls
from kernelgate.recording.watching import Watched
from kernelgate.suite import bundled


def named_function(request: str) -> Watched:
    """Reads the `request` FILE.py:FUNCTION or MODULE:FUNCTION, which may end in @DIALECT or @KERNEL."""
    place, _, tail = request.rpartition(":")
    name, _, form = tail.partition("@")
    if not place or not name.isidentifier():
        raise SetupError(f"--function {request}: write FILE.py:FUNCTION@FORM or MODULE:FUNCTION@FORM")
    if place.endswith(".py") or "/" in place:
        if not os.path.isfile(place):
            raise SetupError(f"--function {request}: there is no file {place}")
        place = os.path.realpath(place)
    return dataclasses.replace(_watched(name, form), place=place)


def given_function(function: Callable[..., Any], form: str) -> Watched:
    """The same for a `function` object of this `form`. Another process knows it only by its file and name."""
    if not isinstance(function, FunctionType):
        raise SetupError(f"only a Python function can be recorded, and not a {type(function).__name__}")
    path = getattr(sys.modules.get(function.__module__), "__file__", None)
    place = os.path.realpath(path) if path else function.__module__
    return dataclasses.replace(_watched(function.__name__, form), place=place)


def _watched(name: str, form: str) -> Watched:
    """`form` is a dialect or a kernel. Without one, the function must have the `name` of either."""
    if reader := calls.DIALECTS.get(form) or (not form and calls.FUNCTIONS.get(name, [""])[0]):
        return Watched(name, reader=reader)
    roots = dict.fromkeys(suite.kernel_files(bundled.ROOT), bundled.ROOT)
    with contextlib.suppress(SetupError):
        root = suite.find_root([Path.cwd()])
        roots |= dict.fromkeys(suite.kernel_files(root), root)
    if (kernel := form or name) not in roots:
        known = suggest(kernel, [*roots, *calls.DIALECTS])
        raise SetupError(f"to record {name}, add its dialect or the kernel whose signature it has, after an @; {known}")
    # Importing the kernel would import Triton, before the program has set it up.
    with contextlib.suppress(OSError, SyntaxError):
        for node in ast.parse((roots[kernel] / "kernels" / f"{kernel}.py").read_bytes()).body:
            if isinstance(node, ast.FunctionDef) and node.name == kernel:
                names = [each.arg for each in (*node.args.posonlyargs, *node.args.args)]
                required = len(names) - len(node.args.defaults)
                optional = [*names[required:], *(each.arg for each in node.args.kwonlyargs)]
                return Watched(name, kernel=kernel, required=names[:required], optional=optional)
    return Watched(name, kernel=kernel)
