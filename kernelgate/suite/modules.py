"""Makes a suite's own kernels/ and references/ importable as kernelgate.kernels and kernelgate.references."""

import functools
import importlib
import sys
import traceback
from pathlib import Path
from types import ModuleType

from kernelgate.errors import SetupError


def expose(root: Path) -> None:
    """Adds the suite at `root`, whose files replace ours of the same names. This imports Triton."""
    for name in ("kernels", "references"):
        package, folder = importlib.import_module(f"kernelgate.{name}"), root / name
        known = list(package.__path__)
        if not folder.is_dir() or folder.resolve() in (Path(other).resolve() for other in known):
            continue
        from kernelgate.suite import overrides

        ours = importlib.import_module(f"{package.__name__}._helpers")
        package.__path__ = [str(folder), *known]
        if (folder / "_helpers.py").is_file():
            # `launch` needs our switches, whatever the suite's file calls `overrides`.
            importlib.import_module("kernelgate.kernels._plans")
            theirs = _in_place_of(ours, folder / "_helpers.py")
            # A copy of our file has switches of its own, which no check would reach.
            if hasattr(vars(theirs).get("overrides"), "choice"):
                vars(theirs)["overrides"] = overrides.overrides


def blame(error: BaseException) -> str:
    """Returns ' at FILE:LINE: Error: message' for the `error` of an import, with the last module-level line."""
    frames = [frame for frame in traceback.extract_tb(error.__traceback__) if frame.name == "<module>"]
    place = f" at {frames[-1].filename}:{frames[-1].lineno}" if frames else ""
    return f"{place}: {type(error).__name__}: {error}"


def _in_place_of(ours: ModuleType, path: Path) -> ModuleType:
    """Imports the suite's `_helpers`, and lets it fall back on ours: our kernels and `init`'s example need those."""
    del sys.modules[ours.__name__]
    try:
        theirs = importlib.import_module(ours.__name__)
    except Exception as error:
        raise SetupError(f"importing {path} failed{blame(error)}") from None
    vars(theirs).setdefault("__getattr__", functools.partial(getattr, ours))
    return theirs
