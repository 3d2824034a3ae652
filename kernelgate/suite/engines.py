"""Imports one file of a serving engine without the rest, which takes many seconds to import, or isn't installed.

The file's imports from its own package are answered from its folder, then its checkout, then the installed copy, and
no parent package's `__init__.py` runs. The modules get names of their own, so a fork can run beside its original.

A few modules that would pull in the whole engine have stand-ins, which describe the card at hand. A stand-in raises
for whatever it doesn't know, so it never answers with a guess.
"""

import builtins
import functools
import hashlib
import importlib.machinery
import importlib.metadata
import importlib.util
import re
import sys
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from types import ModuleType
from typing import Any, NoReturn

import torch

_SUFFIXES = (".py", *importlib.machinery.EXTENSION_SUFFIXES)
_WHOLE_PACKAGE = "To import the whole package instead, install it, and write --impl MODULE:FUNCTION"

Members = Callable[[], Mapping[str, Any]]


class UnknownToStandIn(Exception):
    """Not an AttributeError or ImportError, which their code might catch and go on in another way."""


def stand_in(name: str, **members: Any) -> ModuleType:
    """Returns an object that is called `name` in messages, and has these `members` and no others."""

    def unknown(member: str) -> NoReturn:
        if member.startswith("__"):
            raise AttributeError(member)
        raise UnknownToStandIn(f"kernelgate's stand-in for {name} has no `{member}`. {_WHOLE_PACKAGE}")

    module = ModuleType(name)
    vars(module).update(members, __getattr__=unknown)
    return module


def _on_gpu() -> bool:
    import triton

    return torch.cuda.is_available() and not triton.knobs.runtime.interpret


def capability() -> tuple[int, int]:
    """Returns the compute capability of the current card. The interpreter stands in for an H100."""
    return torch.cuda.get_device_capability() if _on_gpu() else (9, 0)


def multiprocessors() -> int:
    """Returns how many multiprocessors that card has."""
    return torch.cuda.get_device_properties().multi_processor_count if _on_gpu() else 132


@dataclass(frozen=True, eq=False)
class Package:
    """A package whose files can be imported on their own.

    Args:
        name: its top-level name.
        homes: the packages in which its kernels lie. A lone file's neighbours count as modules of these.
        stand_ins: the members of each module that is never imported.
        if_absent: the same for modules that are imported if their files are there.
    """

    name: str
    homes: tuple[str, ...]
    stand_ins: Mapping[str, Members]
    if_absent: Mapping[str, Members] = field(default_factory=dict)

    @functools.cache  # noqa: B019
    def import_file(self, path: Path) -> tuple[ModuleType, str] | None:
        """Imports `path` if it belongs to this package, and returns it with a remark on what its imports got."""
        checkouts = [folder / self.name for folder in path.parents if self._is_root(folder / self.name)][:1]
        inside = [root for root in checkouts if path.is_relative_to(root)]
        if not inside and not re.search(rb"^\s*(from|import) %b\b" % self.name.encode(), path.read_bytes(), re.M):
            return None
        parts = (self.name, *path.parent.relative_to(inside[0]).parts) if inside else (self.homes[0],)
        copy = _PrivateCopy(self, [*checkouts, *self._installed()], path)
        return copy.load(".".join([*parts, path.stem]), path), copy.remark()

    def import_installed(self, module: str) -> ModuleType:
        """Imports the `module` of this name from the installed package, or raises ImportError."""
        folders = [root.parent.joinpath(*module.split(".")[:-1]) for root in self._installed()]
        if not (path := _find(module.rpartition(".")[2], folders)):
            raise ModuleNotFoundError(f"No module named '{module if folders else self.name}'", name=module)
        try:
            imported = self.import_file(path)
        except UnknownToStandIn as error:
            raise ImportError(str(error)) from None
        assert imported is not None
        return imported[0]

    def source(self) -> str:
        """Names the installed package with its version, or else with its place."""
        try:
            return f"{self.name} {importlib.metadata.version(self.name)}"
        except importlib.metadata.PackageNotFoundError:
            return f"{self.name} in {', '.join(map(str, self._installed()))}"

    def _is_root(self, folder: Path) -> bool:
        return any(folder.parent.joinpath(*home.split(".")).is_dir() for home in self.homes)

    def _installed(self) -> list[Path]:
        found = importlib.util.find_spec(self.name)
        return [Path(folder).resolve() for folder in (found and found.submodule_search_locations) or ()]


def _find(stem: str, folders: Sequence[Path]) -> Path | None:
    files = (folder / f"{stem}{suffix}" for folder in folders for suffix in _SUFFIXES)
    return next((file for file in files if file.is_file()), None)


class _PrivateCopy:
    """The modules of `package` that the file `start` imports. `roots` are the package's folders, the nearest first."""

    def __init__(self, package: Package, roots: Sequence[Path], start: Path) -> None:
        self._package, self._roots, self._start = package, roots, start
        self._prefix = f"kernelgate_impl_{hashlib.sha256(bytes(start)).hexdigest()[:8]}_"
        self._modules: dict[str, ModuleType] = {}
        self._files: list[Path] = []
        self._stood_in: list[str] = []
        self._missing: list[str] = []

    def remark(self) -> str:
        """Says which stand-ins the file got, what it did without, and which other files it runs."""
        others = [str(file.name if file.parent == self._start.parent else file) for file in self._files[1:]]
        lists = {"stand-ins for": sorted(self._stood_in), "did without": self._missing, "imported": others}
        return "; ".join(f"{words} {', '.join(names)}" for words, names in lists.items() if names)

    def load(self, name: str, path: Path) -> ModuleType:
        """Runs the file `path` as the module `name`."""
        spec = importlib.util.spec_from_file_location(self._prefix + name, path)
        if spec is None or spec.loader is None:
            raise ImportError("not a Python file")
        module = importlib.util.module_from_spec(spec)
        parent = name.rpartition(".")[0]
        vars(module)["__builtins__"] = {**vars(builtins), "__import__": functools.partial(self._import, parent)}
        self._modules[name] = sys.modules[spec.name] = module
        self._files.append(path)
        try:
            spec.loader.exec_module(module)
        except BaseException:
            del self._modules[name], sys.modules[spec.name]
            raise
        return module

    def _import(
        self, parent: str, name: str, globals: Any = None, locals: Any = None, fromlist: Any = (), level: int = 0
    ) -> ModuleType:
        """Does what `__import__` does, for a module of the package `parent`."""
        name = importlib.util.resolve_name("." * level + name, parent)
        top = name.partition(".")[0]
        if top == self._package.name:
            module = self._module(name)
            return module if fromlist else self._module(top)
        if name not in sys.modules and name not in sys.stdlib_module_names and _find(name, [self._start.parent]):
            # A lone file may import its neighbour by its bare name.
            return self._module(f"{self._package.homes[0]}.{name}")
        return builtins.__import__(name, globals, locals, fromlist)

    def _folders(self, name: str) -> list[Path]:
        beside = [self._start.parent] if name in self._package.homes else []
        return [*beside, *(root.joinpath(*name.split(".")[1:]) for root in self._roots)]

    def _module(self, name: str) -> ModuleType:
        if module := self._modules.get(name) or self._create(name):
            return module
        self._missing.append(name)
        advice = "Copy its file beside yours, or name" if name.rpartition(".")[0] in self._package.homes else "Name"
        raise ModuleNotFoundError(f"{name} isn't installed or built. {advice} your file within its checkout", name=name)

    def _create(self, name: str) -> ModuleType | None:
        package, (parent, _, stem) = self._package, name.rpartition(".")
        if name not in package.stand_ins and parent and (path := _find(stem, self._folders(parent))):
            return self.load(name, path)
        known = [*package.homes, *package.stand_ins, *package.if_absent]
        if members := package.stand_ins.get(name) or package.if_absent.get(name):
            self._stood_in.append(name)
            self._modules[name] = stand_in(name, **members())
        elif any(f"{other}.".startswith(f"{name}.") for other in known) or any(map(Path.is_dir, self._folders(name))):
            self._modules[name] = ModuleType(name)
            vars(self._modules[name])["__getattr__"] = functools.partial(self._member_of_package, name)
        return self._modules.get(name)

    def _member_of_package(self, name: str, member: str) -> Any:
        """Returns a submodule. Only for another `member` does the package's `__init__.py` run."""
        if member.startswith("__"):
            raise AttributeError(member)
        if module := self._modules.get(f"{name}.{member}") or self._create(f"{name}.{member}"):
            return module
        if not member.startswith("_") and _find("__init__", self._folders(name)):
            return getattr(self._module(f"{name}.__init__"), member)
        return self._module(f"{name}.{member}")
