"""A recording, and the safetensors file that holds one.

The file's only metadata is {FORMAT: VERSION}, and all its tensors are bytes. `index` is zlib-compressed JSON, laid out
as `_Index`. The others are the blobs that the kinds name.
"""

import dataclasses
import json
import math
import zlib
from collections import Counter
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Annotated

import msgspec
import safetensors

from kernelgate.errors import SetupError
from kernelgate.recording import limits
from kernelgate.records import read_at_most, require_replaceable, starts_with, unwritable, write_atomically

FORMAT, VERSION = "kernelgate-recording", 1
_START = rf'.{{8}}\s*{{\s*"__metadata__":\s*{{\s*"{FORMAT}"'
_MALFORMED = (msgspec.MsgspecError, safetensors.SafetensorError, zlib.error, ValueError, LookupError, RecursionError)

Count = Annotated[int, msgspec.Meta(ge=0, le=2**62)]
Name = Annotated[str, msgspec.Meta(pattern=r"\A[\w.+\[\]-]*\Z", max_length=200)]
Text = Annotated[str, msgspec.Meta(max_length=limits.LONGEST_TEXT)]
Sizes = Annotated[tuple[Count, ...], msgspec.Meta(max_length=8)]


@dataclass(frozen=True)
class Operand:
    """A tensor argument. Strides count elements, and blobs leave out the repeats along a stride of 0."""

    dtype: Name
    shape: Sizes
    strides: Sizes
    offset: Annotated[int, msgspec.Meta(ge=0, lt=limits.ALIGNMENT)] = 0
    """The elements by which it starts past an aligned address."""
    trained: bool = False
    """It required a gradient."""
    runs: Name = ""
    """The blob with all of an integer or boolean tensor, or with the `limits.MASK_CODES` of a floating-point one.

    It is zlib-compressed int64: the value of each run of equal elements, and then the length of each.
    """
    lowest: float = 0.0
    """The finite number by which a floating-point mask hides keys."""
    values: Name = ""
    """The blob with its bytes, if they were kept. Of a pool, it has the pages that the table names, in rising order."""
    table: Name = ""
    """For a pool of pages, the argument with their numbers."""
    view_of: Name = ""
    """The earlier pool of which this one is the first channels."""


@dataclass(frozen=True)
class Kind:
    """Calls that are alike in all but their values. A sample of values is a kind of its own, with a count of 0."""

    kernel: Name
    function: Text
    """What the program called."""
    tensors: dict[Name, Operand]
    options: Text
    """The other arguments, written as for `--case`."""
    label: Name
    family: Name
    """Kinds that differ only in their lengths and tables share this."""
    length: Count
    """The keys of its longest sequence."""
    size: Count
    """Within a family, a call's work grows with this."""
    count: Count = 0
    similar: Count = 0
    """Calls of nearly its size, which came when the recording had no room for further kinds."""
    backward: Count = 0
    """How many of all those calls had a backward pass."""

    @property
    def calls(self) -> int:
        return self.count + self.similar

    @property
    def blobs(self) -> set[str]:
        return {name for each in self.tensors.values() for name in (each.runs, each.values) if name}

    @property
    def has_values(self) -> bool:
        return any(each.values for each in self.tensors.values())

    @property
    def identity(self) -> bytes:
        """All of it but the counts."""
        return msgspec.json.encode([self.kernel, self.function, self.tensors, self.options])

    def plus(self, count: int, similar: int, backward: int) -> "Kind":
        """Returns this kind with these counts added."""
        counts = {"count": self.count + count, "similar": self.similar + similar, "backward": self.backward + backward}
        return dataclasses.replace(self, **counts)  # type: ignore[arg-type]


@dataclass(frozen=True)
class _Index:
    kinds: Annotated[list[Kind], msgspec.Meta(max_length=limits.MOST_KINDS + limits.MOST_SAMPLES)]
    missed: dict[Text, Count]
    remarks: list[Text]
    checksums: dict[Name, int]
    """The CRC-32 of each blob."""


@dataclass
class Recording:
    """The calls of one program, or of several."""

    kinds: list[Kind] = field(default_factory=list)
    missed: Counter[str] = field(default_factory=Counter)
    """The calls that were seen but not kept, counted by function and reason."""
    remarks: list[str] = field(default_factory=list)
    """Sentences on calls that couldn't even be counted."""
    blobs: dict[str, bytes] = field(default_factory=dict)

    @property
    def kernels(self) -> list[str]:
        return sorted({kind.kernel for kind in self.kinds})

    @property
    def gaps(self) -> list[str]:
        """A sentence on each thing that the recording lacks."""
        return [*(f"not recorded: {calls(n)} of {why}" for why, n in sorted(self.missed.items())), *self.remarks]

    @classmethod
    def joined(cls, parts: Iterable["Recording"]) -> "Recording":
        """Returns all calls of these `parts`, with the counts of equal kinds added."""
        whole, kinds = cls(), dict[bytes, Kind]()
        for part in parts:
            for kind in part.kinds:
                earlier = kinds.get(identity := kind.identity)
                kinds[identity] = earlier.plus(kind.count, kind.similar, kind.backward) if earlier else kind
            whole.missed += part.missed
            whole.remarks = list(dict.fromkeys([*whole.remarks, *part.remarks]))
            whole.blobs |= part.blobs
        whole.kinds = list(kinds.values())
        return whole

    def save(self, path: Path) -> None:
        """Writes the recording to `path`. It replaces only a recording, which is still whole after any failure."""
        # Every command imports this module, and few need numpy.
        import numpy as np
        from safetensors.numpy import save

        check_target(path)
        blobs = {name: self.blobs[name] for kind in self.kinds for name in kind.blobs}
        checksums = {name: zlib.crc32(blobs[name]) for name in sorted(blobs)}
        blobs["index"] = zlib.compress(msgspec.json.encode(_Index(self.kinds, self.missed, self.remarks, checksums)))
        tensors = {name: np.frombuffer(blob, np.uint8) for name, blob in blobs.items()}
        try:
            write_atomically(path, save(tensors, {FORMAT: str(VERSION)}))
        except OSError as error:
            raise unwritable(path, "recording", error) from None

    @classmethod
    def load(cls, path: Path) -> "Recording":
        """Reads the recording at `path`. Raises SetupError for any other file."""
        try:
            if path.exists() and not starts_with(path, _START):
                raise SetupError(f"{path} is not a recording: `kernelgate record` makes one")
            data = read_at_most(path, limits.LARGEST_FILE, "a recording")
            if (header := int.from_bytes(data[:8], "little")) > limits.LARGEST_INDEX:
                raise ValueError
            if (version := int(str(json.loads(data[8 : 8 + header])["__metadata__"][FORMAT]))) != VERSION:
                raise SetupError(f"{path} has format version {version!s:.9}, but this release reads up to {VERSION}")
            blobs = {name: bytes(tensor["data"]) for name, tensor in safetensors.deserialize(data)}
            index = msgspec.json.decode(inflated(blobs.pop("index"), limits.LARGEST_INDEX), type=_Index)
            whole = index.checksums == {name: zlib.crc32(blob) for name, blob in blobs.items()}
            if not whole or not all(_is_sound(kind, blobs) for kind in index.kinds):
                raise ValueError
        except OSError as error:
            raise SetupError(f"can't read {path}: {error.strerror}") from None
        except _MALFORMED:
            raise SetupError(f"{path} is damaged, and no longer a whole recording") from None
        return cls(index.kinds, Counter(index.missed), index.remarks, blobs)


def calls(count: float) -> str:
    """Writes a `count` of calls in words."""
    return f"{count:,.0f} call{'s' * (round(count) != 1)}"


def inflated(blob: bytes, limit: int) -> bytes:
    """Decompresses `blob`. Raises ValueError if it holds more than `limit` bytes, or isn't whole."""
    stream = zlib.decompressobj()
    data = stream.decompress(blob, limit + 1)
    if len(data) > limit or not stream.eof:
        raise ValueError("a blob is too large, or cut short")
    return data


def _is_sound(kind: Kind, blobs: Mapping[str, bytes]) -> bool:
    tensors = kind.tensors.values()
    linked = all(name in kind.tensors for each in tensors for name in (each.table, each.view_of) if name)
    shaped = all(len(each.shape) == len(each.strides) and math.isfinite(each.lowest) for each in tensors)
    return linked and shaped and kind.blobs <= blobs.keys()


def is_recording(path: Path) -> bool:
    """Whether `path` starts as a recording does."""
    return starts_with(path, _START)


def check_target(path: Path) -> None:
    """Refuses a `path` that can't be written, or that holds anything but a recording."""
    require_replaceable(path, lambda found: starts_with(found, rf"\Z|{_START}"), "recording", "recording")
