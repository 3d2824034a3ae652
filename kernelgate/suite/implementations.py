"""Finds what a run tests: our back ends, named peers, or anyone's function."""

import dataclasses
import importlib
import importlib.util
import sys
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from types import ModuleType

from kernelgate.errors import SetupError, suggest
from kernelgate.spec import Dialect, Function, Impl, Spec
from kernelgate.suite import signatures
from kernelgate.suite.modules import blame

DEFAULT = "default"


@dataclass(frozen=True)
class Implementation:
    """An `Impl` that has been loaded."""

    declared: Impl
    function: Function
    own: bool
    """Part of the suite, so that the checks of error messages and operator registration apply."""
    public: bool = False
    """The kernel's public function, called as users call it."""
    dispatcher: bool = False
    """Only picks among back ends that are tested on their own."""
    location: str | None = None
    """FILE.py:FUNCTION or MODULE:FUNCTION, for one from outside that is called with the kernel's arguments."""
    in_dialect: str | None = None
    """The same with @DIALECT, for one that is called in a dialect."""
    cannot_ask: tuple[str, ...] = ()
    """The arguments that ask for an optional output, and that its signature lacks."""
    remark: str = ""
    """What the summary says about how it was loaded and is called."""

    @property
    def request(self) -> str:
        """The name by which `load` finds it again."""
        return self.location or self.in_dialect or self.name

    @property
    def name(self) -> str:
        """The name that tests and reports show."""
        return self.declared.name

    @property
    def partial(self) -> bool:
        """Whether it may decline a call."""
        return self.declared.partial


def public(spec: Spec) -> Implementation:
    """Returns the public function of `spec`'s kernel as an implementation."""
    if spec.backends:
        declared = Impl(DEFAULT, lambda: spec.kernel, partial=False)
    else:
        declared = Impl("triton", lambda: spec.kernel, partial=False, compile_for=spec.compile_for)
    return Implementation(declared, spec.kernel, own=True, public=True, dispatcher=bool(spec.backends))


def names(spec: Spec) -> list[str]:
    """Returns the names of all implementations that `spec` declares."""
    return [public(spec).name, *(impl.name for impl in (*spec.backends, *spec.peers))]


def load(spec: Spec, name: str) -> Implementation:
    """Loads `spec`'s implementation `name`, or FILE.py:FUNCTION. Raises ImportError for one that isn't installed."""
    if ":" in name:
        return _outside(spec, name)
    if name == public(spec).name:
        return public(spec)
    declared = next(impl for impl in (*spec.backends, *spec.peers) if impl.name == name)
    if name == "triton":
        declared = dataclasses.replace(declared, partial=False)
    return Implementation(declared, declared.load(), own=name in (impl.name for impl in spec.backends))


def installed(spec: Spec, candidates: Sequence[Impl]) -> tuple[list[Implementation], list[str]]:
    """Returns those of `spec`'s `candidates` that load, and a sentence for each optional one that is absent."""
    found, absent = [], []
    for impl in candidates:
        try:
            found.append(load(spec, impl.name))
        except ImportError as error:
            if not impl.partial or (error.name or "").startswith("kernelgate"):
                raise SetupError(f"{spec.name}'s back end {impl.name} doesn't load: {error}") from None
            absent.append(f"{spec.name}: {impl.name} is absent ({error})")
    return found, absent


def requested(specs: Sequence[Spec], requests: Sequence[str], on_gpu: bool) -> dict[str, list[Implementation]]:
    """Loads what the `requests` of `--impl` name, for each of `specs` that has any of them.

    One that needs a GPU is refused unless the run is `on_gpu`.
    """
    known = list(dict.fromkeys(name for spec in specs for name in names(spec)))
    chosen: dict[str, list[Implementation]] = {}
    for request in dict.fromkeys(requests):
        if ":" in request and len(specs) != 1:
            raise SetupError(f"--impl {request} needs exactly one --kernel, to say what it implements")
        if ":" not in request and request not in known:
            hint = f"write {request}:FUNCTION" if request.endswith(".py") else suggest(request, known)
            raise SetupError(f"--impl {request}: unknown implementation; {hint}")
        for spec in specs:
            if ":" in request or request in names(spec):
                chosen.setdefault(spec.name, []).append(_usable(spec, request, on_gpu))
    return {kernel: [_told_apart(impl, found) for impl in found] for kernel, found in chosen.items()}


def _told_apart(impl: Implementation, found: Sequence[Implementation]) -> Implementation:
    """Names `impl` by its whole path if another has the same file name, as a fork and its original do."""
    if sum(other.name == impl.name for other in found) < 2:
        return impl
    return dataclasses.replace(impl, declared=dataclasses.replace(impl.declared, name=impl.request))


def _usable(spec: Spec, request: str, on_gpu: bool) -> Implementation:
    try:
        impl = load(spec, request)
    except ImportError as error:
        raise SetupError(f"--impl {request} can't be loaded: {error}") from None
    if impl.declared.gpu_only and not on_gpu:
        raise SetupError(f"--impl {request} needs a GPU, and this run is on the CPU")
    return impl


def _outside(spec: Spec, request: str) -> Implementation:
    """Loads FILE.py:FUNCTION or MODULE:FUNCTION, which may end in @DIALECT."""
    where, _, tail = request.rpartition(":")
    name, at, wanted = tail.partition("@")
    if not where or not name:
        raise SetupError(f"--impl {request}: write FILE.py:FUNCTION or MODULE:FUNCTION")
    dialects = [each for each in spec.dialects if (each.name == wanted if at else each.function == name)]
    if at and not dialects:
        known = [each.name for each in spec.dialects]
        raise SetupError(f"--impl {request}: {spec.name} has no dialect '{wanted}'; {suggest(wanted, known)}")
    function, remark = _outside_function(spec, request, where, name, dialects)
    if not dialects:
        if spec.dialects and (misfit := signatures.misfit(spec.kernel, function)):
            raise SetupError(
                f"--impl {request} lacks {spec.name}'s signature: {misfit}. {_dialect_hint(spec.dialects)}"
            )
        options = [output.only_if for output in spec.outputs if output.only_if]
        cannot_ask = signatures.missing_parameters(spec.kernel, function, options)
        fitted = signatures.fitted(spec.kernel, function, optional=cannot_ask)
        declared = _declaration(request, function, fitted)
        return Implementation(declared, fitted, own=False, location=request, cannot_ask=cannot_ask)
    dialect = dialects[0] if at else _inferred(request, function, dialects)
    adapted = dialect.adapt(function)
    declared = _declaration(request, function, adapted, dialect)
    # The script of a saved failure loads it again, from any folder.
    in_dialect = f"{Path(where).absolute()}:{tail}" if _is_file(where) else request
    remark = "; ".join(filter(None, [f"called in the dialect {dialect.name}", remark]))
    return Implementation(declared, adapted, own=False, in_dialect=in_dialect, remark=remark)


def _declaration(request: str, function: Function, adapted: Function, dialect: Dialect | None = None) -> Impl:
    """Declares `adapted`. The attributes of the `function` behind it come before its `dialect`'s settings."""
    return Impl(
        Path(request).name,
        lambda: adapted,
        repeatable=bool(getattr(function, "repeatable", dialect is None or dialect.repeatable)),
        batch_invariant=bool(getattr(function, "batch_invariant", False)),
        waives={**(dialect.waives if dialect else {}), **_waivers(request, function)},
    )


def _inferred(request: str, function: Function, dialects: Sequence[Dialect]) -> Dialect:
    """Picks among the `dialects` in which a function has the name that `function` has."""
    for dialect in dialects:
        if dialect.mark is None or signatures.has_parameter(function, dialect.mark):
            return dialect
    raise SetupError(f"--impl {request}: its parameters don't tell which dialect it has. {_dialect_hint(dialects)}")


def _dialect_hint(dialects: Sequence[Dialect]) -> str:
    return f"Check --kernel, or add its dialect: one of {', '.join(f'@{each.name}' for each in dialects)}"


def _is_file(where: str) -> bool:
    return where.endswith(".py") or "/" in where


def _outside_function(
    spec: Spec, request: str, where: str, name: str, dialects: Sequence[Dialect]
) -> tuple[Function, str]:
    """Returns the function `name` of the file or module `where`, and any remark on how that was imported."""
    if _is_file(where) and not Path(where).is_file():
        raise SetupError(f"--impl {request}: there is no file {where}")
    try:
        module, remark = _import(where, dialects)
    except (Exception, SystemExit) as error:
        # A dialect may be able to do without the missing package.
        hint = isinstance(error, ImportError) and spec.dialects and not dialects
        ending = f". {_dialect_hint(spec.dialects)}" if hint else ""
        raise SetupError(f"--impl {request}: importing {where} failed{blame(error)}{ending}") from None
    function = getattr(module, name, None)
    if not callable(function):
        functions = [key for key, value in vars(module).items() if callable(value) and not key.startswith("_")]
        raise SetupError(f"--impl {request}: {where} has no function '{name}'; {suggest(name, functions)}")
    return function, remark


def _import(where: str, dialects: Sequence[Dialect]) -> tuple[ModuleType, str]:
    if not _is_file(where):
        return _import_module(where), ""
    path = Path(where).resolve()
    imported = (dialect.import_file(path) for dialect in dialects if dialect.import_file)
    return next(filter(None, imported), None) or (_import_file(path), "")


def _waivers(request: str, function: Function) -> dict[str, str]:
    waives = getattr(function, "waives", {})
    if not isinstance(waives, Mapping) or not all(
        isinstance(text, str) and text for text in (*waives, *waives.values())
    ):
        raise SetupError(f"--impl {request}: `waives` must give a reason for each check, as in {{'cuda_graph': 'why'}}")
    return dict(waives)


def _import_module(name: str) -> ModuleType:
    _search(Path.cwd())
    return importlib.import_module(name)


def _import_file(path: Path) -> ModuleType:
    """Imports a file under a name that can clash with no other, and lets it import its neighbours."""
    if (path.parent / "__init__.py").exists():
        return import_from_package(path)
    name = f"kernelgate_impl_{path.stem}"
    if getattr(sys.modules.get(name), "__file__", None) != str(path):
        found = importlib.util.spec_from_file_location(name, path)
        if found is None or found.loader is None:
            raise ImportError("not a Python file")
        _search(path.parent)
        sys.modules[name] = importlib.util.module_from_spec(found)
        try:
            found.loader.exec_module(sys.modules[name])
        except BaseException:
            del sys.modules[name]
            raise
    return sys.modules[name]


def import_from_package(path: Path) -> ModuleType:
    """Imports the file `path` under the name that pytest gives it, which makes relative imports work."""
    parts, folder = [path.stem], path.parent
    while (folder / "__init__.py").exists():
        parts, folder = [folder.name, *parts], folder.parent
    if str(folder) not in sys.path:
        sys.path.insert(0, str(folder))
    module = importlib.import_module(".".join(parts))
    if Path(module.__file__ or "").resolve() != path.resolve():
        raise ImportError(f"the name {module.__name__} is taken by {module.__file__}")
    return module


def _search(folder: Path) -> None:
    if str(folder) not in sys.path:
        sys.path.append(str(folder))
