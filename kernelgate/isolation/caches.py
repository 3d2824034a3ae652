"""Gives a tree's processes build and compile caches of their own, except where the content is known to be the key.

`cpp_extension.load` files a build under the extension's name, and torch.compile files a graph under its operators'
names. Other libraries and build scripts do likewise, in the home folder, the temporary one, or one that a variable
names. Two trees that shared any of these could run each other's code.
"""

import contextlib
import os
import re
import site
from collections.abc import Iterator
from pathlib import Path

SHARED = "KERNELGATE_SHARED_CACHES"
"""More names to share, with commas between them: of variables, and of folders in ~ or ~/.cache."""

_BY_CONTENT = (".triton", ".nv", ".tilelang", ".ccache", "ccache", "sccache", "huggingface", "torch", "pip", "uv")
_SETTINGS_AND_TOOLS = (".config", ".local", ".ssh", ".aws", ".cargo", ".rustup", ".conda", ".pyenv")
_NAMES_A_CACHE = re.compile(r"CACHE|BUILD|JIT|EXTENSIONS?_|_WORKSPACE_")
_NOT_A_BUILD = ("TRITON_", "CUDA_CACHE_", "TILELANG_", "CCACHE_", "SCCACHE_", "HF_", "HUGGINGFACE_", "TRANSFORMERS_",
                "PIP_", "UV_", "RUNNER_", "BUILDKITE_", "CI_", "CODEBUILD_", "PYTHON", "KERNELGATE_")  # fmt: skip


def variables(private: Path) -> dict[str, str]:
    """Makes a home, temporary and cache folders in `private`, and returns the variables that name them."""
    shared = os.environ.get(SHARED, "").split(",")
    named = [
        name
        for name, value in os.environ.items()
        if _NAMES_A_CACHE.search(name) and not name.startswith(_NOT_A_BUILD)
        if os.path.isabs(value) and os.pathsep not in value and not os.path.isfile(value)
    ]
    folders = {name: private / name.lower() for name in (*named, "TORCH_EXTENSIONS_DIR", "TORCHINDUCTOR_CACHE_DIR")}
    home = private / "home"
    folders |= {"HOME": home, "XDG_CACHE_HOME": home / ".cache", "TMPDIR": private / "tmp"}
    for folder in folders.values():
        folder.mkdir(parents=True, exist_ok=True)
    for original, name in _kept(shared):
        with contextlib.suppress(FileExistsError):
            (home / name).symlink_to(original)
    ours = {name: str(folder) for name, folder in folders.items() if name not in shared}
    return ours | {"PYTHONUSERBASE": site.getuserbase(), "TRITON_HOME": os.environ.get("TRITON_HOME", str(_home()))}


def shared_folders() -> list[Path]:
    """The caches that all trees share, since they look compiled code up by its source."""
    homes = (_home(), _cache(), Path(os.environ.get("TRITON_HOME", _home())))
    named = [value for name, value in os.environ.items() if name in ("TRITON_CACHE_DIR", "TILELANG_CACHE_DIR")]
    return [path.resolve() for path in (*(home / name for home in homes for name in _BY_CONTENT), *map(Path, named))]


def _kept(shared: list[str]) -> Iterator[tuple[Path, str]]:
    """What a tree's home links to: everything but the hidden folders in which tools may keep builds."""
    wanted = {*_BY_CONTENT, *_SETTINGS_AND_TOOLS, *shared}
    for path in _home().glob("*"):
        if not path.name.startswith(".") or os.path.isfile(path) or path.name in wanted:
            yield path, path.name
    yield from ((path, f".cache/{path.name}") for path in _cache().glob("*") if path.name in wanted)


def _home() -> Path:
    return Path(os.path.expanduser("~"))


def _cache() -> Path:
    return Path(os.environ.get("XDG_CACHE_HOME") or _home() / ".cache")
