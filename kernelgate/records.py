"""What each test found, and the file in which a run is saved. Everything that reports on a run reads these."""

import contextlib
import dataclasses
import errno
import json
import math
import os
import re
import tempfile
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Literal, TypedDict, TypeVar, get_args

import msgspec

from kernelgate.errors import SetupError

FORMAT = "kernelgate-run"
VERSION = 2
"""From version 2 on, a reader passes over fields that it doesn't know, so a new field needs no new version."""
HUGE = 1e30
"""Stands for an infinite error, which JSON can't hold."""
LARGEST_RUN = 256 * 2**20
"""In bytes. A test takes about 1 KB, and a failure with its heat maps some 20 times that."""

Outcome = Literal["passed", "failed", "skipped", "unsupported"]
SkipCause = Literal["", "no GPU", "memory", "memory held", "waived"]
"""Why a test or some of its draws were skipped. "memory held": the card is large enough, but others had filled it."""

_Item = TypeVar("_Item")
_Key = TypeVar("_Key")
_MALFORMED = (msgspec.MsgspecError, ValueError, TypeError, LookupError, AttributeError, RecursionError, OverflowError)
# A run of version 1 stores no cause, but its messages start with these words.
_VERSION_1_SKIPS: dict[str, SkipCause] = {"needs a GPU": "no GPU", "needs about ": "memory"}


@dataclass(frozen=True)
class Measure:
    """One error beside its limit. `metric` is max, rms or bias for the strict check, and loose for the other."""

    output: str
    metric: str
    value: float
    limit: float
    slack: float = 0.0
    """Added to the table's `limit` for the sampling noise of a small tensor, and for the drift of a long sum."""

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
    worst: str = ""
    """Where the worst element lies, if the spec says what the indices stand for, such as a sequence and a page."""

    @property
    def is_sound(self) -> bool:
        """Whether it can be drawn: it has two axes, and a cell for each pair of blocks."""
        two_axes = len(self.axes) == len(self.starts) == len(self.sizes) == 2 and all(self.starts)
        return two_axes and [len(row) for row in self.cells] == [len(self.starts[1])] * len(self.starts[0])


@dataclass(frozen=True)
class Timing:
    """A benchmark's median times, with the speeds of a copy and of a matrix product from the same run."""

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
    wall_seconds: float = 0.0
    """From the call until the device is done. A run of version 1 has none."""

    @property
    def is_sound(self) -> bool:
        amounts = (self.host_seconds, self.wall_seconds, self.peak_bytes, self.flops, self.bytes, self.copy_seconds)
        divisors = (self.seconds, self.matmul_rate)
        return all(map(math.isfinite, amounts)) and all(1 / HUGE < divisor < HUGE for divisor in divisors)

    @property
    def compute_bound(self) -> bool:
        return self.flops / self.matmul_rate > self.copy_seconds

    @property
    def ceiling_seconds(self) -> float:
        return max(self.flops / self.matmul_rate, self.copy_seconds)

    @property
    def of_ceiling(self) -> str:
        return f"{self.ceiling_seconds / self.seconds:.0%} of {'matmul' if self.compute_bound else 'copy'}"

    @property
    def rate(self) -> str:
        if self.compute_bound:
            return f"{self.flops / self.seconds / 1e12:.0f} TFLOP/s"
        return f"{self.bytes / self.seconds / 1e12:.2f} TB/s"


class Recorded(TypedDict):
    """How much a recording has of one kernel: kinds of call, calls, and backward passes."""

    kinds: int
    forward: int
    backward: int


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
    cause: str = ""
    """A few words that failures of the same kind share."""
    traceback: str = ""
    """Of an exception, with the user's frames alone."""
    elements: int = 0
    """In the inputs of a test that failed, where that is known."""
    references: dict[str, dict[str, float]] = field(default_factory=dict)
    """In the gate's runs, a few figures on the first reference for each result: see `numerics.summary`."""
    calls: float = 0.0
    """With `--cases`, the recorded calls for which its case stands."""

    @property
    def subject(self) -> str:
        return f"{self.kernel} ({self.impl})" if self.impl else self.kernel

    def add(self, new: Measure) -> None:
        """Keeps `new` if it is the worst measure so far of its output and metric."""
        rivals = [old for old in self.measures if (old.output, old.metric) == (new.output, new.metric)]
        self.measures = [old for old in self.measures if old not in rivals]
        self.measures.append(max([*rivals, new], key=lambda measure: measure.share))

    def note(self, text: str) -> None:
        if text not in self.notes:
            self.notes.append(text)

    @classmethod
    def from_dict(cls, data: dict[str, Any]) -> "Record":
        """Rebuilds a record from plain `data` of any version. Raises ValueError if a value is out of place."""
        # A later release may know further causes.
        cause = data["skip_cause"] if data.get("skip_cause") in get_args(SkipCause) else ""
        if "skip_cause" not in data and data["outcome"] == "skipped":
            cause = next((why for start, why in _VERSION_1_SKIPS.items() if data["message"].startswith(start)), "")
        return msgspec.convert(data | {"skip_cause": cause}, cls)


@dataclass
class Run:
    """The records of one run of pytest, as `--save-run` stores them."""

    environment: dict[str, str]
    """The device, the library versions, the table and the date."""
    records: list[Record]
    exit_status: int = 0
    not_covered: list[str] = field(default_factory=list)
    """Sentences on what this run couldn't check, absent implementations included."""
    no_case: dict[str, list[str]] = field(default_factory=dict)
    """By `Record.subject`, the checks for which the spec gives an outside implementation no test."""
    recorded: dict[str, Recorded] = field(default_factory=dict)
    """With `--cases`, what the recording has of each kernel."""

    @classmethod
    def check_target(cls, path: Path) -> None:
        """Refuses a `path` that can't be written, or that holds anything but a saved run. Call it before the run."""
        require_replaceable(path, cls._is_replaceable, "run", "saved run")

    @classmethod
    def _is_replaceable(cls, path: Path) -> bool:
        # Another tool may have sorted the keys.
        with contextlib.suppress(SetupError):
            return starts_with(path, rf'\Z|\s*{{\s*"format":\s*"{FORMAT}"') or (path.is_file() and bool(cls.load(path)))
        return False

    def save(self, path: Path) -> None:
        """Writes the run to `path`. It replaces only a saved run, and never with an empty one."""
        self.check_target(path)
        if not self.records and path.exists() and path.stat().st_size:
            raise SetupError(f"no kernel test ran, so {path} stays as it was")
        text = json.dumps({"format": FORMAT, "version": VERSION, **dataclasses.asdict(self)})
        try:
            write_atomically(path, text + "\n")
        except OSError as error:
            raise unwritable(path, "run", error) from None

    @classmethod
    def load(cls, path: Path) -> "Run":
        """Reads the run, of any version, that was saved at `path`. Raises SetupError for any other file."""
        try:
            data = json.loads(read_at_most(path, LARGEST_RUN, "a saved run"))
            if data.pop("format") != FORMAT or type(version := data.pop("version")) is not int:
                raise ValueError
            if version not in range(1, VERSION + 1):
                raise SetupError(f"{path} has format version {version:.6g}, but this release reads up to {VERSION}")
            run = msgspec.convert(data | {"records": []}, cls)
            run.records = list(map(Record.from_dict, msgspec.convert(data["records"], list[dict])))
            if not all(part.is_sound for each in run.records for part in (*each.heat_maps, each.timing) if part):
                raise ValueError
        except OSError as error:
            raise SetupError(f"can't read {path}: {error.strerror}") from None
        except _MALFORMED:
            raise SetupError(f"{path} is not a whole run saved by `pytest --save-run`") from None
        return run


def grouped(items: Iterable[_Item], key: Callable[[_Item], _Key]) -> dict[_Key, list[_Item]]:
    """Groups records, or any other `items`, by `key`, in the order in which they come."""
    groups: dict[_Key, list[_Item]] = {}
    for item in items:
        groups.setdefault(key(item), []).append(item)
    return groups


def worst_of(records: Iterable[Record]) -> tuple[Measure, Record] | None:
    """The measure in `records` that uses the most of its limit, with its test."""
    measures = ((measure, record) for record in records for measure in record.measures)
    return max(measures, key=lambda pair: pair[0].share, default=None)


def require_replaceable(path: Path, is_ours: Callable[[Path], bool], what: str, kind: str) -> None:
    """Refuses to save `what` at a `path` that can't be written, or whose file isn't of that `kind` by `is_ours`."""
    try:
        if path.exists() and not is_ours(path):
            found = "is a folder" if path.is_dir() else f"exists, and is not a {kind}"
            raise SetupError(f"can't save the {what}: {path} {found}; name another file")
        if path.exists() and not os.access(path, os.W_OK):
            raise SetupError(f"can't save the {what}: {path} is read-only")
        probe_folder(path.resolve().parent)
    except (OSError, RuntimeError) as error:
        raise unwritable(path, what, error) from None


def unwritable(path: Path, what: str, error: Exception) -> SetupError:
    """Returns the error for `what`, which `error` kept from being saved at `path`."""
    return SetupError(f"can't save the {what} as {path}: {getattr(error, 'strerror', None) or error}")


def probe_folder(folder: Path) -> None:
    """Raises OSError unless files can be written in `folder`, which need not exist yet."""
    tempfile.TemporaryFile(dir=next(filter(os.path.lexists, (folder, *folder.parents)))).close()


def starts_with(path: Path, pattern: str) -> bool:
    """Whether `path` is a file whose start matches `pattern`. That is how we tell the files that we may replace."""
    if not path.is_file():
        return False
    with path.open("rb") as file:
        return bool(re.match(pattern.encode(), file.read(4096), re.DOTALL))


def read_at_most(path: Path, limit: int, kind: str) -> bytes:
    """Reads the file, pipe or device at `path`, up to `limit` bytes. `kind` says what it is, in the error."""
    if path.stat().st_size <= limit:
        with path.open("rb") as file:
            if len(data := file.read(limit + 1)) <= limit:
                return data
    raise SetupError(f"{path} is larger than {limit / 2**20:g} MiB, the most for {kind}")


def read_text(path: Path, limit: int, kind: str) -> tuple[str, str]:
    """Like `read_at_most`, but gives the text of a file that users edit, and the encoding in which to write it back."""
    data = read_at_most(path, limit, kind)
    encoding = json.detect_encoding(data)
    return data.decode(encoding), encoding


def write_atomically(path: Path, text: str | bytes, encoding: str = "utf-8") -> None:
    """Writes `text` to `path`, with its line ends as given. After any failure, the old file is still whole."""
    path = path.resolve()
    if path.exists() and not os.access(path, os.W_OK):
        raise PermissionError(errno.EACCES, "it is read-only", str(path))
    path.parent.mkdir(parents=True, exist_ok=True)
    draft = path.with_name(f".{path.name}.{os.getpid()}")
    try:
        with draft.open("wb") as file:
            file.write(text.encode(encoding) if isinstance(text, str) else text)
            file.flush()
            # Some file systems report a full disk only now.
            os.fsync(file)
        if path.exists():
            draft.chmod(path.stat().st_mode)
        draft.replace(path)
    finally:
        draft.unlink(missing_ok=True)
