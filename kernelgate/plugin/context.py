"""What one process of a run knows: the suite, the device, and the implementations under test."""

import contextlib
import functools
import re
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path

import pytest
import torch

from kernelgate import suite
from kernelgate.checks import Check, all_checks
from kernelgate.errors import SetupError, suggest
from kernelgate.isolation.sidecar import Sidecar
from kernelgate.plugin.settings import Settings
from kernelgate.recording.file import Recording
from kernelgate.recording.replay import Replay
from kernelgate.report import text
from kernelgate.runtime import devices, loading
from kernelgate.spec import Spec
from kernelgate.suite.implementations import Implementation


def is_worker(config: pytest.Config) -> bool:
    return hasattr(config, "workerinput")


def root_of(config: pytest.Config) -> Path:
    """The suite that holds the paths on the command line, or else the root folder."""
    paths = (config.invocation_params.dir / str(arg).split("::")[0] for arg in config.args)
    return suite.find_root([*paths, config.rootpath]).resolve()


@contextlib.contextmanager
def as_usage_error() -> Iterator[None]:
    """Makes pytest show a SetupError as one line, and stop."""
    try:
        yield
    except SetupError as error:
        raise pytest.UsageError(text.plain(str(error))) from None


@dataclass(eq=False)
class Context:
    suite: suite.Suite
    device: torch.device
    sidecar: Sidecar
    remote: bool
    """The tests run on other machines, so this process's device says nothing about them."""
    implementations: dict[str, list[Implementation]] = field(default_factory=dict)
    """By kernel."""
    absent: list[str] = field(default_factory=list)
    """A sentence on each thing that the run leaves out."""
    checks: list[Check] = field(default_factory=all_checks)
    """The generic checks to run. `--case` and `--calling` narrow them."""
    recording: Recording | None = None
    replays: dict[str, Replay] = field(default_factory=dict)
    """With `--cases`, what the run takes from the recording, by kernel."""

    @classmethod
    def of(cls, config: pytest.Config) -> "Context":
        option, settings, here = config.option, Settings.of(config), config.invocation_params.dir
        remote = not is_worker(config) and any(tx.split("*")[-1] != "popen" for tx in vars(option).get("tx", ()))
        kind = "cpu" if remote else devices.choose(settings.device)
        if option.benchmark_only and kind != "cuda":
            raise SetupError(
                "--benchmark-only needs a GPU, and this run has none: the interpreter's times mean nothing"
            )
        # Workers are called gw0, gw1 and so on, unless --tx names them.
        worker = re.sub(r"\D", "", getattr(config, "workerinput", {}).get("workerid", ""))
        device = loading.activate(kind, int(worker or 0))
        recording = Recording.joined(Recording.load(here / path) for path in settings.cases) if settings.cases else None
        kernels = _recorded_kernels(recording, root_of(config), settings.kernel) if recording else settings.kernel
        loaded = suite.load(root_of(config), settings.tolerances and here / settings.tolerances, kernels)
        context = cls(loaded, device, Sidecar(settings.hang_timeout, option="--hang-timeout"), remote)
        context.recording = recording
        if not kernels:
            left_out = [name for name in loaded.kernels if name not in loaded.specs]
            context.absent += [f"{name} wasn't tested: the table has no row for it" for name in left_out]
        if not remote:
            selected = loading.select(loaded, settings.impl, settings.dtype, context.on_gpu, option.benchmark_only)
            context.implementations, absent = selected
            context.absent += [*absent, *context._unknown_waivers()]
            if not settings.case and not recording and not option.benchmark_only:
                undeclared = [name for name in context.implementations if loaded.specs[name].domain is None]
                context.absent += [f"{name} wasn't searched: its spec declares no domain" for name in undeclared]
        return context

    def _unknown_waivers(self) -> Iterator[str]:
        """Warns of waivers that name no check. It is no error, since a module may make tests that its text lacks."""
        for kernel, impls in self.implementations.items():
            waived = {name for impl in impls for name in (*self.suite.specs[kernel].waives, *impl.declared.waives)}
            modules = suite.kernel_modules(self.suite.location.root, kernel) if waived else []
            # Kernels may share tests that a helper module defines.
            modules += [helper for module in modules[:1] for helper in module.parent.glob("_*.py")]
            own = [name.decode() for path in modules for name in re.findall(rb"\btest_(\w+)", path.read_bytes())]
            known = list(dict.fromkeys([*(check.name for check in all_checks()), "benchmark", *own]))
            for name in sorted(waived.difference(known)):
                yield f"{kernel} waives '{name}', which is no check; {suggest(name, known).partition(' (')[0]}"

    @property
    def on_gpu(self) -> bool:
        return self.device.type == "cuda"

    def dtypes(self, kernel: str) -> list[torch.dtype]:
        """Those of the table in which `kernel` is tested."""
        dtypes = [getattr(torch, name) for name in self.suite.rows(kernel)]
        if kernel not in self.replays:
            return dtypes
        return [dtype for dtype in dtypes if any(case.dtypes == (dtype,) for case in self.replays[kernel].cases)]

    def specs(self, kernel: str) -> list[Spec]:
        """The spec of `kernel`, or those with a recording's cases in place of its own."""
        return self.replays[kernel].specs if kernel in self.replays else [self.suite.specs[kernel]]

    @functools.cache  # noqa: B019
    def kernel_of(self, path: Path) -> str | None:
        """The kernel to which the test module at `path` belongs, if any."""
        return suite.kernel_at(path, self._kernel_files)

    def name_of(self, path: Path) -> str:
        """The `path` of a kernel's test module, relative to the suite."""
        folder = self._kernel_files[self.kernel_of(path) or ""].parent
        return (folder / path.name).relative_to(self.suite.location.root).as_posix()

    @functools.cached_property
    def _kernel_files(self) -> dict[str, Path]:
        return suite.kernel_files(self.suite.location.root)


def _recorded_kernels(recording: Recording, root: Path, asked: list[str]) -> list[str]:
    """The kernels of the suite at `root` that the `recording` calls. If any are `asked` for, it is among those."""
    known = suite.kernel_files(root)
    kernels = [name for name in asked or known if name in recording.kernels or name not in known]
    if not kernels:
        held = f"It has calls of {', '.join(recording.kernels)}" if recording.kernels else ". ".join(recording.gaps)
        raise SetupError(
            f"--cases: the recording has no call of {' or '.join(asked) or 'a kernel of this suite'}. {held}"
        )
    return kernels


CONTEXT = pytest.StashKey[Context]()
