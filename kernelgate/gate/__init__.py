"""`kernelgate gate`: is the working tree (head) worse than a commit (base)? Start at `procedure`.

What changed: `change`, `recordings`.
Tests: `pytest_runs` and `witness` run them, `outcomes` reads them, and `provenance` checks which code they loaded.
Does head ask less of a kernel: `weakening`, `domains`.
Speed and memory: `speed`, `timing`, `interval`, `selftest`.
Each tree's own process: `sides` and `messages` reach it, and `worker` and `bench` run in it.
The result: `findings`, `reports`, `output`.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path


@dataclass(frozen=True)
class Settings:
    """The gate's options. Thresholds are fractions: 0.03 allows a growth of 3%."""

    device: str | None = None
    threshold: float = 0.03
    host_threshold: float = 0.05
    memory_threshold: float = 0.1
    patience: float = 20.0
    """Seconds after which a timing that is still unsure is given up."""
    skipped_benchmarks: Sequence[str] = ()
    skipped_tests: Sequence[Path] = ()
    recordings: Sequence[Path] = ()
    """Absolute paths in the working tree, where a change may have removed them."""
    workers: int | None = None
    output: Path | None = None
