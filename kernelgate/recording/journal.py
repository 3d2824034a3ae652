"""One process's calls, written as they happen, since a server's workers are often killed.

A journal is a folder with the file `calls`, and a file for each blob. A line of `calls` holds three counts of fixed
width, which are rewritten in place, and then a JSON object with a "kind", a "missed" reason or a "remark".
"""

import contextlib
import json
import os
import sys
import tempfile
import zlib
from collections import Counter
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from kernelgate.recording import limits

COUNT, SIMILAR, BACKWARD = range(3)
FULL = "the recording was full"
INTACT = "intact"
"""A file in the session's folder, which a process removes if it can't go on recording. That needs no free space."""
_WIDTH = 16


@dataclass
class Line:
    """The place and the counts of one line."""

    offset: int
    counts: list[int] = field(default_factory=lambda: [0, 0, 0])

    def __bytes__(self) -> bytes:
        return b"".join(b"%*d" % (_WIDTH, count) for count in self.counts)


class Journal:
    """Writes a new journal in the `session`'s folder. It keeps no file open, which a program could close or inherit."""

    def __init__(self, session: Path) -> None:
        self._folder = Path(tempfile.mkdtemp(prefix="journal-", dir=session))
        self._lines: dict[str, Line] = {}
        self._bands: dict[tuple[str, int], Line] = {}
        self._families: Counter[str] = Counter()
        self._end = self._kinds = self._bytes = self._samples = self._sample_bytes = 0

    def count(self, line: Line, which: int) -> None:
        """Adds 1 to the count of `line` that `which` names."""
        line.counts[which] += 1
        self._write(bytes(line), line.offset)

    def note(self, key: str, text: str) -> None:
        """Counts a call that is "missed" for the reason `text`, or makes a "remark", as `key` says."""
        entry = json.dumps({key: text.encode(errors="replace").decode()[: limits.LONGEST_TEXT]})
        self.count(self._lines.get(entry) or self._append(entry), COUNT)

    def find(self, kind: Mapping[str, Any], exactly: bool = False) -> Line | None:
        """Returns the line on which calls of this `kind` are counted. Unless `exactly`, that may be a similar one's."""
        similar = None if exactly else self._bands.get(limits.band(kind["family"], kind["size"]))
        return self._lines.get(json.dumps({"kind": kind}), similar)

    def add(self, kind: Mapping[str, Any], runs: Mapping[str, bytes]) -> Line | None:
        """Counts a call of this `kind`, whose uncompressed blobs are `runs`. Returns its line, if it has found room."""
        entry, band = json.dumps({"kind": kind}), limits.band(kind["family"], kind["size"])
        if not (line := self._lines.get(entry)):
            if band in self._bands and (self._kinds >= limits.EXACT_KINDS or self._bytes >= limits.EXACT_BYTES):
                self.count(self._bands[band], SIMILAR)
                return self._bands[band]
            if self._kinds >= limits.MOST_KINDS or self._bytes >= limits.MOST_BYTES:
                self.note("missed", f"{kind['function']}: {FULL}")
                return None
            new = {name: zlib.compress(blob, 3) for name, blob in runs.items() if not (self._folder / name).exists()}
            line = self._append(entry, new)
            self._kinds, self._bytes = self._kinds + 1, self._bytes + len(entry) + sum(map(len, new.values()))
            self._bands.setdefault(band, line)
        self.count(line, COUNT)
        return line

    def sample(
        self, family: str, nbytes: Callable[[], int], take: Callable[[], tuple[Any, Mapping[str, bytes]]]
    ) -> None:
        """Keeps the values of the 1st, 3rd, 9th, … call of a `family`, which spreads them over layers and lengths.

        `nbytes` returns their size, and `take` the kind with its blobs. Later samples leave room for other families.
        """
        self._families[family] += 1
        number, room = self._families[family], limits.MOST_SAMPLE_BYTES - self._sample_bytes
        if 3**40 % number or self._samples >= limits.MOST_SAMPLES // (1 if number == 1 else 2):
            return
        if (size := nbytes()) <= (room if number == 1 else room // 8):
            kind, blobs = take()
            self._append(json.dumps({"kind": kind}), blobs)
            self._samples, self._sample_bytes = self._samples + 1, self._sample_bytes + size
        elif number == 1:
            self.note("remark", f"some calls' values didn't fit in the sample of {limits.MOST_SAMPLE_BYTES >> 20} MiB")

    def _append(self, entry: str, blobs: Mapping[str, bytes] | None = None) -> Line:
        for name, blob in (blobs or {}).items():
            # A blob that has its name is whole.
            (self._folder / "draft").write_bytes(blob)
            (self._folder / "draft").replace(self._folder / name)
        line = Line(self._end)
        self._write(data := bytes(line) + entry.encode() + b"\n", line.offset)
        self._end, self._lines[entry] = self._end + len(data), line
        return line

    def _write(self, data: bytes, offset: int) -> None:
        descriptor = os.open(f"{self._folder}/calls", os.O_WRONLY | os.O_CREAT, 0o600)
        try:
            while data:
                written = os.pwrite(descriptor, data, offset)
                data, offset = data[written:], offset + written
        finally:
            os.close(descriptor)


def give_up(session: Path, why: str) -> None:
    """Marks the recording in the `session`'s folder as incomplete, and says `why`."""
    # A process may outlive the recording, whose folder is then gone.
    with contextlib.suppress(OSError):
        (session / INTACT).unlink()
        print(f"kernelgate: process {os.getpid()} is no longer recorded: {why}", file=sys.stderr)


def read(folder: Path) -> Iterator[tuple[list[int], dict[str, Any]]]:
    """Yields the counts and the object of each whole line of the journal in `folder`."""
    path = folder / "calls"
    for line in path.read_bytes().split(b"\n")[:-1] if path.exists() else ():
        try:
            yield [int(line[at * _WIDTH :][:_WIDTH]) for at in range(3)], json.loads(line[3 * _WIDTH :])
        except ValueError:
            # Ctrl-C cut a line short, and a shorter one took its place.
            continue
