"""Steers how kernels are launched: which configuration they take, and whether they tune or run at all."""

import contextlib
import hashlib
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any
from unittest import mock

import torch
from triton.runtime.autotuner import Autotuner
from triton.runtime.errors import OutOfResources
from triton.runtime.jit import JITFunction

from kernelgate.interpreter import memcheck
from kernelgate.suite.overrides import Gpu, overrides

Pick = tuple[str, int, str]
"""A list of candidates, its length, and the one that was taken."""


def stand_in_timer(run: bool) -> contextlib.AbstractContextManager[Any]:
    """Lets `triton.autotune` work without a GPU: the first configuration wins. With `run`, each is called once."""

    def timer(call: Callable[[], None], **_: Any) -> list[float]:
        if run:
            call()
        return [1.0, 1.0, 1.0]

    return mock.patch.object(Autotuner, "do_bench", property(lambda _: timer))


@contextlib.contextmanager
def tuning_afresh() -> Iterator[None]:
    """Makes each autotuned kernel forget its results for now, so that its next call is like a process's first."""
    run, forgotten = Autotuner.run, set()

    def forgetful(tuner: Any, *args: Any, **kwargs: Any) -> Any:
        if id(tuner) not in forgotten:
            forgotten.add(id(tuner))
            stack.enter_context(mock.patch.dict(tuner.cache, clear=True))
        with mock.patch.object(tuner, "cache_results", False), stand_in_timer(run=True):
            return run(tuner, *args, **kwargs)

    with contextlib.ExitStack() as stack, mock.patch.object(Autotuner, "run", forgetful):
        yield


@contextlib.contextmanager
def forcing(config_index: int = 0, gpu: Gpu | None = None) -> Iterator[list[Pick]]:
    """Makes each `choose` and `triton.autotune` take one candidate, and yields the list of what they picked.

    Args:
        config_index: the candidate, modulo their number.
        gpu: the card that launchers should take themselves to be on, if not the real one.
    """
    picks: list[Pick] = []
    run = Autotuner.run

    def take(candidates: Sequence[Any]) -> Any:
        chosen = candidates[config_index % len(candidates)]
        picks.append((", ".join(map(str, candidates)), len(candidates), str(chosen)))
        return chosen

    def forced(tuner: Any, *args: Any, **kwargs: Any) -> Any:
        tuner.nargs = dict(zip(tuner.arg_names, args, strict=False))
        candidates = list(tuner.prune_configs(kwargs)) if len(tuner.configs) > 1 else tuner.configs
        with mock.patch.object(tuner, "configs", [take(candidates)]):
            return run(tuner, *args, **kwargs)

    with mock.patch.multiple(overrides, choice=take, gpu=gpu), mock.patch.object(Autotuner, "run", forced):
        yield picks


def compiling_instead(then: Callable[[Any], None]) -> contextlib.AbstractContextManager[Any]:
    """Makes launches compile their Triton kernels and hand them to `then`, without running them."""
    run = JITFunction.run

    def compile_instead(function: Any, *args: Any, **kwargs: Any) -> Any:
        if kernel := run(function, *args, **{**kwargs, "warmup": True}):
            then(kernel)
        return kernel

    return mock.patch.object(JITFunction, "run", compile_instead)


@contextlib.contextmanager
def compiling_once(claims: Path) -> Iterator[None]:
    """As `compiling_instead`. Of the processes that share `claims`, one compiles each kernel."""
    compile_kernel = JITFunction._do_compile

    def compile_unclaimed(function: Any, key: str, *args: Any) -> Any:
        try:
            (claims / hashlib.sha256(f"{function.cache_key}{key}".encode()).hexdigest()).touch(exist_ok=False)
        except FileExistsError:
            return None
        return compile_kernel(function, key, *args)

    def build_launcher(kernel: Any) -> None:
        """It is C code, which is built when it is first asked for."""
        with contextlib.suppress(OutOfResources):
            _ = kernel.run

    with compiling_instead(build_launcher), mock.patch.object(JITFunction, "_do_compile", compile_unclaimed):
        yield


@contextlib.contextmanager
def not_running(device: torch.device) -> Iterator[None]:
    """Lets launchers do their work on `device`, but compiles and runs no Triton kernel."""
    stopped = memcheck.grids_only() if device.type == "cpu" else mock.patch.object(JITFunction, "run")
    with stopped:
        yield
