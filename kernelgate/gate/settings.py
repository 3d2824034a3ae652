"""What the user chose."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path


@dataclass(frozen=True)
class Settings:
    device: str | None = None
    threshold: float = 0.03
    memory_threshold: float = 0.1
    patience: float = 20.0
    """Seconds after which a timing that is still unsure is given up."""
    skipped_benchmarks: Sequence[str] = ()
    workers: int | None = None
    output: Path | None = None
    host_threshold: float = 0.05
    """The fraction by which the time that a call takes to return may grow."""
