"""Tracebacks that show the user's code, and not the machinery around it."""

import functools
import importlib.util
import re
import sysconfig
import traceback
from pathlib import Path

_PACKAGE = Path(__file__).resolve().parents[1]
_LIBRARIES = ("_pytest", "pytest", "pluggy", "xdist", "execnet", "pytest_benchmark", "torch", "triton", "numpy")
_SUITE = ("kernels", "references", "bundled")
_FRAME = re.compile(
    r'^  File "(?P<file>.*)", line (?P<line>\d+), in .*\n(?:    .*\n|  \[Previous line .*\n)*', re.MULTILINE
)
_EMPTY_HEADING = re.compile(r"^Traceback \(most recent call last\):\n(?!  File )", re.MULTILINE)


@functools.cache
def _is_users(file: str) -> bool:
    if file.startswith("<"):
        return False
    path = Path(file).resolve()
    if path.is_relative_to(_PACKAGE):
        return path.relative_to(_PACKAGE).parts[0] in _SUITE
    if path.is_relative_to(Path(sysconfig.get_path("stdlib")).resolve()) and "site-packages" not in path.parts:
        return False
    libraries = [Path(spec.origin or "").resolve() for spec in map(importlib.util.find_spec, _LIBRARIES) if spec]
    return path.name not in ("pytest", "py.test") and not any(path.is_relative_to(each.parent) for each in libraries)


def trimmed(text: str) -> str:
    """Removes all but the user's frames from any tracebacks in `text`."""
    kept = _FRAME.sub(lambda frame: frame[0] if _is_users(frame["file"]) else "", text + "\n")
    return _EMPTY_HEADING.sub("", kept).rstrip()


def of(error: BaseException) -> str:
    """The trimmed traceback of `error` and of its causes: Triton's interpreter wraps what a kernel raises."""
    return trimmed("".join(traceback.format_exception(error)))


def place(text: str) -> str:
    """' at FILE:LINE' of the innermost frame in the first traceback of trimmed text, if there is one."""
    first = next((part for part in text.split("Traceback (most recent call last):") if _FRAME.search(part + "\n")), "")
    frames = list(_FRAME.finditer(first + "\n"))
    return f" at {Path(frames[-1]['file']).name}:{frames[-1]['line']}" if frames else ""
