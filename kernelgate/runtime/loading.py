"""Loads the implementations under test: those that a run selects, and one that is named to a child process."""

import functools
from collections.abc import Sequence
from dataclasses import dataclass

import torch

from kernelgate.errors import SetupError, suggest
from kernelgate.records import Record
from kernelgate.runtime import devices
from kernelgate.suite import Location, Suite, implementations
from kernelgate.suite.implementations import Implementation
from kernelgate.suite.tolerances import dtype_name
from kernelgate.trial import Trial


@functools.cache
def activate(kind: str, worker: int = 0) -> torch.device:
    """Readies this process to run kernels on the `kind` of device, "cuda" or "cpu". `worker` picks among GPUs."""
    device = devices.activate(kind, worker)
    if kind == "cpu":
        from kernelgate.runtime import launches  # Imports Triton, which had to wait for the choice of device.

        launches.stand_in_timer(run=False).__enter__()
    return device


def select(
    suite: Suite, impls: Sequence[str], dtypes: Sequence[str], on_gpu: bool, peers: bool = False
) -> tuple[dict[str, list[Implementation]], list[str]]:
    """Returns the implementations to test by kernel, and a sentence for each back end or peer that isn't installed.

    They are the `impls` that the user named, or else our own and, with `peers`, the peers. It refuses one that needs a
    GPU unless the run is `on_gpu`, and any of the `dtypes` for which no selected kernel has a row.
    """
    chosen = implementations.requested(list(suite.specs.values()), impls, on_gpu)
    absent = [f"{impl.name}: {impl.remark}" for found in chosen.values() for impl in found if impl.remark]
    for spec in () if impls else suite.specs.values():
        found, missing = implementations.installed(spec, [*spec.backends, *(spec.peers if peers else [])])
        chosen[spec.name] = [implementations.public(spec), *found]
        absent += missing
    known = dict.fromkeys(name for kernel in chosen for name in suite.rows(kernel))
    for spelling in dtypes:
        if (name := dtype_name(spelling)) not in known:
            raise SetupError(f"--dtype {spelling}: no selected kernel has a row for it; {suggest(name, known)}")
    return chosen, absent


@functools.cache
def load_suite(where: Location, kernel: str, device: str, worker: int = 0) -> Suite:
    """Activates `device` for this `worker`, and then loads the suite at `where` with one `kernel` selected."""
    activate(device, worker)
    # Many such processes run side by side.
    torch.set_num_threads(1)
    return where.load(kernel)


@dataclass(frozen=True)
class Target:
    """Names one implementation in one dtype on one device, so that another process can load it."""

    where: Location
    kernel: str
    impl: str
    """As --impl takes it. Empty for the kernel's public function."""
    dtype: str
    device: str
    worker: int = 0

    @property
    def suite(self) -> Suite:
        return load_suite(self.where, self.kernel, self.device, self.worker)

    @functools.cache  # noqa: B019
    def implementation(self) -> Implementation:
        spec = self.suite.specs[self.kernel]
        return implementations.load(spec, self.impl) if self.impl else implementations.public(spec)

    def trial(self, inputs: str, seed: int = 0, record: Record | None = None) -> Trial:
        """Loads the target, and returns a trial of it. `inputs`, `seed` and `record` are those of `Trial.of`."""
        dtype, device = getattr(torch, self.dtype), activate(self.device, self.worker)
        return Trial.of(self.suite, self.kernel, self.implementation(), dtype, device, inputs, seed, record)
