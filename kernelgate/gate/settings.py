"""The gate's options. Thresholds are fractions: 0.03 allows a growth of 3%."""

from dataclasses import dataclass, field
from pathlib import Path


@dataclass(frozen=True)
class Settings:
    device: str | None = None
    threshold: float = 0.03
    host_threshold: float = 0.05
    memory_threshold: float = 0.1
    patience: float = 20.0
    """Seconds after which a timing that is still unsure is given up."""
    skipped_benchmarks: list[str] = field(default_factory=list)
    skipped_tests: list[Path] = field(default_factory=list)
    workers: int | None = None
    output: Path | None = None
