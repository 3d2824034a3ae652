"""Observes calls inside the user's program, which gets the same results whatever goes wrong here.

SDPA is observed in PyTorch's dispatcher, below autocast. That sees it however it was imported, also from C++ and from
compiled graphs, and leaves the Python function alone, which many libraries know by its identity.
"""

import contextlib
import functools
import inspect
import os
import threading
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor
from torch._C._dynamo import eval_frame

from kernelgate.integrations import calls
from kernelgate.integrations.calls import Call, Given, Inexpressible, contracts
from kernelgate.recording.describing import Description
from kernelgate.recording.journal import BACKWARD, Journal, Line, give_up

if TYPE_CHECKING:
    from kernelgate.recording.watching import Watched

_COMPILED = f"compiled {calls.OPERATOR}"
_BELOW_SELECTION = torch._C._dispatch_keyset_full_after(torch._C.DispatchKey.BackendSelect)
_CAPTURED = "a CUDA graph captured them, and its replays can't be seen. Record without graphs"
_ONLY_FUSED = f"under torch.compile or on special tensors, {calls.OPERATOR} is counted only as a fused kernel"
_NOT_PLAIN = "its tensors are of a special kind, such as nested, batched or distributed"


def never_compiled(function: Any, nor_its_callees: bool = True) -> Any:
    """Does what `torch.compiler.disable` does, without importing the compiler and with it Triton."""
    skip, usual = eval_frame._FrameAction.SKIP, eval_frame._FrameAction.DEFAULT
    strategy = eval_frame._FrameExecStrategy(skip, skip if nor_its_callees else usual)
    eval_frame.set_code_exec_strategy(function.__code__, strategy)
    return function


class _Thread(threading.local):
    inside = False
    """Whether a call that is being recorded is under way. Calls within it are its own business."""


class Recorder:
    """Writes this process's calls to a journal in the `session`'s folder, with a sample of their `values` or not."""

    def __init__(self, session: Path, values: bool) -> None:
        self._session, self._values, self._thread = session, values, _Thread()
        self._stopped = self._saw_compiled = False
        self._journal: Journal | None = None
        self._lock = threading.RLock()
        os.register_at_fork(after_in_child=self._forget)
        self._library = torch.library.Library("aten", "IMPL")
        operator = getattr(torch.ops.aten, calls.OPERATOR).default
        for key in ("AutogradCPU", "AutogradCUDA"):
            self._observe(operator, key, "sdpa:read", torch.library.get_kernel(operator, key).call_boxed)
        # Inference mode goes past the keys above.
        self._observe(operator, "BackendSelect", "sdpa:read")
        for name, reader in calls.FUSED_OPERATORS.items():
            for each in (name, f"{name}_backward"):
                self._observe(getattr(torch.ops.aten, each).default, "BackendSelect", reader)
        _forget_kernels()

    def close(self) -> None:
        """Stops recording, and leaves PyTorch's operators as they were."""
        self._stopped = True
        self._library._destroy()
        _forget_kernels()

    def note_compiled(self, function: str) -> None:
        """Notes that `torch.compile` has taken a call of this `function` into a graph."""
        if not self._thread.inside:
            advice = "Set TORCH_COMPILE_DISABLE=1 to record them"
            self._note("remark", f"not counted: the calls of {function} inside torch.compile. {advice}")

    def call(
        self, watched: "Watched", signature: inspect.Signature, function: Any, args: Any, kwargs: dict[str, Any]
    ) -> Any:
        """Calls the `watched` `function` of this `signature` with `args` and `kwargs`, and records that."""
        if self._thread.inside:
            return function(*args, **kwargs)
        self._thread.inside = True
        try:
            result = function(*args, **kwargs)
            self._after_function(watched, signature, args, kwargs, result)
            return result
        finally:
            self._thread.inside = False

    @never_compiled
    def _after_function(self, watched: "Watched", signature: Any, args: Any, kwargs: Any, result: Any) -> None:
        with self._observing(watched.name):
            given, changed = _bound(signature, args, kwargs)
            if (kind := _tensor_kind(given)) == "plain":
                self._record(watched.name, lambda: _read(watched, given, changed), result)
            elif kind == "special":
                raise Inexpressible(_NOT_PLAIN)

    def _observe(self, operator: Any, key: str, reader: str, proceed: Callable[..., Any] | None = None) -> None:
        """Puts a kernel under the dispatch `key` of `operator`. It goes on with `proceed`, or with the next key."""
        name, parameters = operator._schema.name.removeprefix("aten::"), operator._schema.arguments
        defaults = {each.name: each.default_value for each in parameters}
        function = name if name == calls.OPERATOR else _COMPILED

        @never_compiled
        def kernel(keys: Any, *args: Any, **kwargs: Any) -> Any:
            run, keys = (proceed, keys) if proceed else (operator.redispatch, keys & _BELOW_SELECTION)
            given = defaults | dict(zip(defaults, args, strict=False)) | kwargs
            if self._thread.inside or _tensor_kind(given) != "plain":
                # A graph, a subclass or a transform passes plain tensors on to a fused operator, where they are seen.
                if not self._thread.inside and function != _COMPILED:
                    self._note("remark", _ONLY_FUSED)
                return run(keys, *args, **kwargs)
            self._thread.inside = True
            try:
                result = run(keys, *args, **kwargs)
                if not name.endswith("_backward"):
                    self._saw_compiled |= function == _COMPILED
                    with self._observing(function):
                        self._record(function, lambda: Given(given, ()).read(reader), result)
                elif self._saw_compiled:
                    with self._observing(""):
                        self._record_backward(lambda: Given(given, ()).read(reader))
                return result
            finally:
                self._thread.inside = False

        self._library.impl(name, kernel, key, with_keyset=True)

    @contextlib.contextmanager
    def _observing(self, function: str) -> Iterator[None]:
        """Hides our operations from the program's modes. An error inside only means that the call is missed."""
        try:
            with torch._C.DisableTorchFunction(), torch._C._DisableTorchDispatch():
                yield
        except Exception as error:
            why = str(error) if isinstance(error, Inexpressible) else f"reading it raised {type(error).__name__}"
            if function:
                self._note("missed", f"{function}: {why}")

    def _record(self, function: str, read: Callable[[], Call], result: Any) -> None:
        contracts.require(not _is_capturing(), _CAPTURED)
        contracts.require(not torch.jit.is_tracing(), "torch.jit.trace was running")
        outputs = result if isinstance(result, list | tuple) else [result]
        node = next((each.grad_fn for each in outputs if isinstance(each, Tensor) and each.grad_fn), None)
        call, line = read(), None
        with torch.no_grad():
            found = Description(call, function, training=node is not None)
            with self._writing() as journal:
                line = journal and journal.add(found.kind, found.runs)
                if journal and self._values and line and journal.find(found.kind, exactly=True):
                    journal.sample(found.kind["family"], found.sample_bytes, found.sample)
        if node is not None and line:
            node.register_prehook(functools.partial(self._before_backward, self._journal, line))

    def _record_backward(self, read: Callable[[], Call]) -> None:
        """A compiled graph's backward pass is another operator, with the arguments of the forward one."""
        if not _is_capturing():
            kind = Description(read(), _COMPILED, training=False).kind
            with self._writing() as journal:
                if journal and (line := journal.find(kind)):
                    journal.count(line, BACKWARD)

    @never_compiled
    def _before_backward(self, owner: Journal, line: Line, _: object) -> None:
        if not torch.compiler.is_compiling():
            with self._writing() as journal:
                if journal is owner:
                    journal.count(line, BACKWARD)

    def _note(self, key: str, text: str) -> None:
        with self._writing() as journal:
            if journal:
                journal.note(key, text)

    @contextlib.contextmanager
    def _writing(self) -> Iterator[Journal | None]:
        """Gives the journal to one thread at a time. If it can't be written, this process records no more."""
        with self._lock:
            if not self._stopped and self._journal is None:
                with self._stopping_on_failure():
                    self._journal = Journal(self._session)
            with self._stopping_on_failure():
                yield None if self._stopped else self._journal

    @contextlib.contextmanager
    def _stopping_on_failure(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            self._stopped = True
            give_up(self._session, f"can't write in {self._session}: {error.strerror}")

    def _forget(self) -> None:
        """A forked process starts a journal of its own."""
        self._journal, self._lock = None, threading.RLock()


never_compiled(Recorder.call, nor_its_callees=False)


def _forget_kernels() -> None:
    """The dispatcher of `torch.compile` remembers which kernel serves a key. With a stale one, gradients are lost."""
    getattr(torch.ops.aten, calls.OPERATOR).default._dispatch_cache.clear()


def _tensor_kind(args: Mapping[str, Any]) -> str:
    """Whether the tensors are "plain", or only "traced" and without values, or "special" in another way."""
    tensors = [each for each in args.values() if isinstance(each, Tensor)]
    if any(isinstance(x, torch._subclasses.FakeTensor) or x.is_meta for x in tensors) or torch.compiler.is_compiling():
        return "traced"
    wrapped = torch._C._functorch.is_functorch_wrapped_tensor
    special = any(
        x.is_nested or wrapped(x) or torch._C._dispatch_keys(x).has(torch.DispatchKey.Python) for x in tensors
    )
    return "special" if special else "plain"


def _is_capturing() -> bool:
    """Reading a tensor would end the capture of a CUDA graph with an error."""
    return torch.cuda.is_initialized() and torch.cuda.is_current_stream_capturing()


def _bound(signature: inspect.Signature, args: Any, kwargs: Any) -> tuple[dict[str, Any], list[str]]:
    """Returns all arguments by name, and the names of those that are neither None nor at their defaults."""
    bound = signature.bind(*args, **kwargs)
    bound.apply_defaults()
    given: dict[str, Any] = {}
    for name, value in bound.arguments.items():
        kind = signature.parameters[name].kind
        if kind is inspect.Parameter.VAR_POSITIONAL:
            given |= {f"{name}{number}": each for number, each in enumerate(value)}
        else:
            given |= value if kind is inspect.Parameter.VAR_KEYWORD else {name: value}

    def is_default(name: str, value: Any) -> bool:
        default = signature.parameters[name].default if name in signature.parameters else None
        return value is None or value is default or (isinstance(value, int | float | str) and value == default)

    return given, [name for name, value in given.items() if not is_default(name, value)]


def _read(watched: "Watched", given: dict[str, Any], changed: list[str]) -> Call:
    if watched.reader:
        return Given(given, changed).read(watched.reader)
    if watched.optional is not None:
        known = {*watched.required, *watched.optional}
        names = {name: name for name in given if name in known}
        # As for `--impl`, the required parameters go by position.
        names |= {
            name: ours for name, ours in zip(given, watched.required, strict=False) if name not in watched.optional
        }
        if unknown := [f"`{name}`" for name in changed if name not in names]:
            raise Inexpressible(f"{watched.kernel} has no {', '.join(unknown)}")
        given = {names[name]: value for name, value in given.items() if name in names}
    return contracts.ours(watched.kernel, given)
