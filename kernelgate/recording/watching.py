"""Finds the functions to record, and reroutes their calls. It imports no torch: the program decides when that loads.

A function keeps its identity, and gets other code for a while. So a call is seen however the function was imported or
stored, and the function is as it was afterwards.
"""

import contextlib
import functools
import gc
import inspect
import itertools
import os
import sys
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from importlib.machinery import SourceFileLoader
from pathlib import Path
from types import CodeType, FrameType, FunctionType, ModuleType
from typing import TYPE_CHECKING, Any

from kernelgate.integrations import calls
from kernelgate.recording import journal

if TYPE_CHECKING:
    from kernelgate.recording.recorder import Recorder

_OWN_KERNELS = "kernelgate.kernels."
_numbers = itertools.count()
_REROUTED = """
def outer({cells}):
    def function(*args, **kwargs):
        {nonlocals}
        if {route}.is_compiling():
            {route}.note_compiled()
            return {route}.original(*args, **kwargs)
        return {route}.call(args, kwargs)
"""


@dataclass(frozen=True)
class Watched:
    """A function to record, and how its arguments are read: by a dialect's `reader`, or as those of a `kernel`."""

    name: str
    place: str = ""
    """The real path of its file, or the name of its module. Empty for one that is recorded unasked."""
    reader: str = ""
    kernel: str = ""
    required: Sequence[str] = ()
    """The kernel's first parameters, which the function may name as it likes."""
    optional: Sequence[str] | None = None
    """The kernel's other parameters, unless they are the function's own."""


class Watcher:
    """Records this process's calls into the `session`'s folder, with `values` or not, until it is stopped.

    `named` are the functions that the user has added to the usual ones.
    """

    active: "Watcher | None" = None

    def __init__(self, session: Path, values: bool, named: Sequence[Watched]) -> None:
        self._session, self._values, self._named = session, values, named
        self.recorder: Recorder | None = None
        self._rerouted: set[FunctionType] = set()
        self._undo = contextlib.ExitStack()

    def start(self, given: Mapping[Callable[..., Any], Watched] | None = None) -> None:
        """Watches the `given` functions, those that are loaded already, and those that will be."""
        Watcher.active = self
        execute = SourceFileLoader.exec_module

        def exec_module(loader: SourceFileLoader, module: ModuleType) -> None:
            execute(loader, module)
            if Watcher.active is self:
                with self._sparing_the_program():
                    self._search(vars(module))
                    if module.__name__ == "torch":
                        self._start_recorder()

        SourceFileLoader.exec_module = exec_module  # type: ignore[method-assign,assignment]
        self._undo.callback(setattr, SourceFileLoader, "exec_module", execute)
        if any(each.place for each in self._named):
            sys.addaudithook(self._notice_script)
        if "torch" in sys.modules:
            self._start_recorder()
        for function, watched in (given or {}).items():
            self._reroute(function, watched)
        # A file that was loaded by its path needn't be in sys.modules.
        functions = [each for each in gc.get_objects() if type(each) is FunctionType]
        spaces = [*(each.__globals__ for each in functions), *(vars(m) for m in _modules())]
        for names in {id(names): names for names in spaces}.values():
            self._search(names)

    def stop(self) -> None:
        """Leaves every function as it was."""
        Watcher.active = None
        self._undo.close()

    @contextlib.contextmanager
    def _sparing_the_program(self) -> Iterator[None]:
        """The program may have a Python or a torch that we can't watch. Then it runs on unrecorded."""
        try:
            yield
        except Exception as error:
            self.stop()
            journal.give_up(self._session, f"it needs Python 3.11 and torch 2.11 or later, and got {error!r}")

    def _start_recorder(self) -> None:
        if self.recorder is None:
            from kernelgate.recording.recorder import Recorder

            self.recorder = Recorder(self._session, self._values)
            self._undo.callback(self.recorder.close)

    def _search(self, names: Mapping[str, Any]) -> None:
        """Reroutes the functions that are wanted among a module's global `names`."""
        module = str(names.get("__name__"))
        for each in self._named:
            if each.name in names and each.place in _places(names):
                self._reroute(names[each.name], each)
        kernel = module.removeprefix(_OWN_KERNELS)
        if kernel != module and not kernel.startswith("_") and kernel in names:
            self._reroute(names[kernel], Watched(kernel, kernel=kernel))
        for name, (reader, mark) in calls.FUNCTIONS.items():
            if isinstance(function := names.get(name), FunctionType) and mark in inspect.signature(function).parameters:
                self._reroute(function, Watched(name, reader=reader))

    def _notice_script(self, event: str, args: tuple[Any, ...]) -> None:
        """A script is never done loading. If one defines a named function, this follows it line by line until then."""
        if event != "exec" or Watcher.active is not self or not isinstance(code := args[0], CodeType):
            return
        defined = {each.co_name for each in code.co_consts if isinstance(each, CodeType)}
        if not (awaited := [each for each in self._named if each.name in defined]):
            return
        earlier = sys.gettrace()

        def follow(frame: FrameType, event: str, _: object) -> Any:
            if frame.f_code is not code:
                return None
            here = [each.name for each in awaited if each.place in _places(frame.f_globals)]
            if event != "return" and not all(name in frame.f_globals for name in here):
                return follow
            sys.settrace(earlier)
            frame.f_trace = None
            with self._sparing_the_program():
                self._search(frame.f_globals)
            return None

        sys.settrace(follow)

    def _reroute(self, function: Any, watched: Watched) -> None:
        if isinstance(function, FunctionType) and function not in self._rerouted:
            self._rerouted.add(function)
            self._undo.enter_context(_rerouted(function, functools.partial(_Route, self, watched)))


class _Route:
    """What a rerouted function calls. Under `torch.compile`, the graph gets the `original` and nothing of ours."""

    def __init__(self, watcher: Watcher, watched: Watched, original: FunctionType) -> None:
        self.original, self._watcher, self._watched = original, watcher, watched
        self._signature = inspect.signature(original)
        # A module of the program may come before torch.
        self.is_compiling: Callable[[], bool] = bool
        if "torch.compiler" in sys.modules:
            self.is_compiling = sys.modules["torch.compiler"].is_compiling

        def note_compiled() -> None:
            if watcher.recorder:
                watcher.recorder.note_compiled(watched.name)

        # As `torch.compiler.assume_constant_result` does, which would import Triton: it runs once, while tracing.
        vars(note_compiled)["_dynamo_marked_constant"] = True
        self.note_compiled = note_compiled

    def call(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if self._watcher.recorder is None:
            # Without torch, the call has no tensors.
            return self.original(*args, **kwargs)
        return self._watcher.recorder.call(self._watched, self._signature, self.original, args, kwargs)


@contextlib.contextmanager
def _rerouted(function: FunctionType, make_route: Callable[[FunctionType], _Route]) -> Iterator[None]:
    code, attributes = function.__code__, dict(vars(function))
    original = FunctionType(code, function.__globals__, function.__name__, function.__defaults__, function.__closure__)
    original.__kwdefaults__, original.__annotations__ = function.__kwdefaults__, function.__annotations__
    vars(original).update(attributes)
    # The new code must have as many cells as the function's closure.
    route, cells = f"_kernelgate_route_{next(_numbers)}", ", ".join(f"cell{n}" for n in range(len(code.co_freevars)))
    source = _REROUTED.format(route=route, cells=cells, nonlocals=f"nonlocal {cells}" if cells else "")
    new = compile(source, f"<recording {code.co_name}>", "exec")
    for _ in range(2):
        new = next(each for each in new.co_consts if isinstance(each, CodeType))
    added = {"__wrapped__": original, "__signature__": inspect.signature(function)}
    # The route stays, for a thread that is still in the new code at the end.
    function.__globals__[route] = make_route(original)
    function.__code__ = new.replace(co_name=code.co_name, co_qualname=code.co_qualname)
    vars(function).update(added | attributes)
    try:
        yield
    finally:
        function.__code__ = code
        for name in added.keys() - attributes.keys():
            del vars(function)[name]


def _modules() -> list[ModuleType]:
    """The loaded modules, but none that would load more when it is looked at."""
    return [module for module in list(sys.modules.values()) if type(module) is ModuleType]


def _places(names: Mapping[str, Any]) -> list[Any]:
    """What `Watched.place` may call the module with these global `names`."""
    file = names.get("__file__")
    path = os.path.realpath(file) if isinstance(file, str) else None
    return [names.get("__name__"), getattr(names.get("__spec__"), "name", None), path]
