"""What each test found, and the file in which a run is saved. Everything that reports on a run reads these."""

import dataclasses
import json
import os
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Literal

from kernelgate.errors import SetupError

FORMAT = "kernelgate-run"
VERSION = 2
"""From version 2 on, a reader passes over fields that it doesn't know, so a new field needs no new version."""
HUGE = 1e30
"""Stands for an infinite error, which JSON can't hold."""

Outcome = Literal["passed", "failed", "skipped", "unsupported"]
SkipCause = Literal["", "no GPU", "memory", "memory held", "waived"]
"""Why a test was skipped, where a verdict depends on that. With "memory held", the card is large enough."""

_VERSION_1_FIELDS = {
    "Run": ("environment", "records", "exit_status", "not_covered"),
    "Record": ("test", "kernel", "check", "impl", "dtype", "variant", "device", "outcome", "message", "rerun",
               "seconds", "measures", "notes", "heat_maps", "timing"),
    "Measure": ("output", "metric", "value", "limit", "slack"),
    "HeatMap": ("output", "axes", "starts", "sizes", "cells"),
    "Timing": ("case", "direction", "seconds", "host_seconds", "peak_bytes", "flops", "bytes", "copy_seconds",
               "matmul_rate", "source"),
}  # fmt: skip
# Version 1 had only the message to tell.
_VERSION_1_SKIPS: dict[str, SkipCause] = {"needs a GPU": "no GPU", "needs about ": "memory"}


@dataclass(frozen=True)
class Measure:
    """One error beside its limit. `metric` is max, rms or bias for the strict check, and loose for the other."""

    output: str
    metric: str
    value: float
    limit: float
    slack: float = 0.0
    """Added to the table's `limit` for the sampling noise of a small tensor."""

    @property
    def share(self) -> float:
        """The share of the limit that is used. Above 1, the check fails."""
        allowed = self.limit + self.slack
        return min(self.value / allowed, HUGE) if allowed else HUGE * bool(self.value)


@dataclass(frozen=True)
class HeatMap:
    """The worst error in each block of two axes, as a share of the limit on a single element."""

    output: str
    axes: list[str]
    """The names of the rows' axis and of the columns'."""
    starts: list[list[int]]
    """For each of the two axes, the first index of each block."""
    sizes: list[int]
    cells: list[list[float]]


@dataclass(frozen=True)
class Timing:
    """Medians in seconds. The two ceilings were measured in the same run."""

    case: str
    direction: str
    """forward or backward"""
    seconds: float
    host_seconds: float
    peak_bytes: int
    """Allocated during the call, results included."""
    flops: float
    bytes: float
    copy_seconds: float
    """Of a device-to-device copy that moves `bytes`."""
    matmul_rate: float
    """FLOP/s of a large matrix product."""
    source: str = ""
    """The package or build behind a peer."""

    @property
    def compute_bound(self) -> bool:
        return self.flops / self.matmul_rate > self.copy_seconds

    @property
    def ceiling_seconds(self) -> float:
        return max(self.flops / self.matmul_rate, self.copy_seconds)

    @property
    def rate(self) -> str:
        if self.compute_bound:
            return f"{self.flops / self.seconds / 1e12:.0f} TFLOP/s"
        return f"{self.bytes / self.seconds / 1e12:.2f} TB/s"


@dataclass
class Record:
    """One test. `impl` and `dtype` are empty for a test that calls no implementation, such as that of a reference."""

    test: str
    """Its node id, relative to the suite."""
    kernel: str
    check: str
    impl: str = ""
    dtype: str = ""
    variant: str = ""
    device: str = ""
    outcome: Outcome = "passed"
    message: str = ""
    """Why it failed, was skipped or is unsupported."""
    rerun: str = ""
    seconds: float = 0.0
    measures: list[Measure] = field(default_factory=list)
    """The worst of each output and metric."""
    notes: list[str] = field(default_factory=list)
    """What was waived or left unchecked."""
    heat_maps: list[HeatMap] = field(default_factory=list)
    timing: Timing | None = None
    skip_cause: SkipCause = ""
    draws: int = 0
    """How many of the search's draws the implementation took."""

    @property
    def worst(self) -> Measure | None:
        return max(self.measures, key=lambda measure: measure.share, default=None)

    def add(self, new: Measure) -> None:
        rivals = [old for old in self.measures if (old.output, old.metric) == (new.output, new.metric)]
        self.measures = [old for old in self.measures if old not in rivals]
        self.measures.append(max([*rivals, new], key=lambda measure: measure.share))

    def note(self, text: str) -> None:
        if text not in self.notes:
            self.notes.append(text)

    @classmethod
    def from_dict(cls, data: dict[str, Any]) -> "Record":
        record = cls(**_known(cls, data))
        record.measures = [Measure(**_known(Measure, measure)) for measure in data["measures"]]
        record.heat_maps = [HeatMap(**_known(HeatMap, heat_map)) for heat_map in data["heat_maps"]]
        record.timing = Timing(**_known(Timing, data["timing"])) if data["timing"] else None
        if "skip_cause" not in data and record.outcome == "skipped":
            causes = (cause for start, cause in _VERSION_1_SKIPS.items() if record.message.startswith(start))
            record.skip_cause = next(causes, "")
        return record


@dataclass
class Run:
    environment: dict[str, str]
    """The device, the library versions, the table and the date."""
    records: list[Record]
    exit_status: int = 0
    not_covered: list[str] = field(default_factory=list)
    """Sentences on what this run couldn't check, absent implementations included."""

    def save(self, path: Path, version: int = VERSION) -> None:
        """Version 1 is for the first release's gate, which refuses any other, and any field that it doesn't know."""
        data = _as_version_1(self) if version == 1 else dataclasses.asdict(self)
        write_atomically(path, json.dumps({"format": FORMAT, "version": version, **data}) + "\n")

    @classmethod
    def load(cls, path: Path) -> "Run":
        try:
            data = json.loads(path.read_bytes())
            if data.pop("format") != FORMAT:
                raise ValueError
            if (version := data.pop("version")) not in range(1, VERSION + 1):
                raise SetupError(f"{path} has format version {version}, but this release reads up to {VERSION}")
            data["records"] = [Record.from_dict(record) for record in data["records"]]
            return cls(**_known(cls, data))
        except OSError as error:
            raise SetupError(f"can't read {path}: {error.strerror}") from None
        except (ValueError, TypeError, KeyError, AttributeError):
            raise SetupError(f"{path} is not a whole run saved by `pytest --save-run`") from None


def _known(kind: Any, data: dict[str, Any]) -> dict[str, Any]:
    return {known.name: data[known.name] for known in dataclasses.fields(kind) if known.name in data}


def _as_version_1(value: Any) -> Any:
    if dataclasses.is_dataclass(value):
        return {name: _as_version_1(getattr(value, name)) for name in _VERSION_1_FIELDS[type(value).__name__]}
    return [_as_version_1(item) for item in value] if isinstance(value, list) else value


def write_atomically(path: Path, text: str, encoding: str = "utf-8") -> None:
    """Leaves either the old file or the new one, whatever happens. Line ends are written as given."""
    path = path.resolve()
    path.parent.mkdir(parents=True, exist_ok=True)
    draft = path.with_name(f".{path.name}.{os.getpid()}")
    try:
        draft.write_bytes(text.encode(encoding))
        if path.exists():
            draft.chmod(path.stat().st_mode)
        draft.replace(path)
    finally:
        draft.unlink(missing_ok=True)
