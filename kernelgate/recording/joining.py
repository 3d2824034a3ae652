"""Joins the journals of a program's processes into one recording, within a file's limits."""

import dataclasses
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import msgspec

from kernelgate.recording import journal, limits
from kernelgate.recording.file import Kind, Recording
from kernelgate.records import grouped


def joined(folders: Iterable[Path]) -> Recording:
    """Returns the calls of the journals in these `folders`."""
    return within_limits(Recording.joined(map(_read_journal, folders)))


def _read_journal(folder: Path) -> Recording:
    recording = Recording()
    for (count, similar, backward), entry in journal.read(folder):
        if "kind" in entry:
            kind = msgspec.convert(entry["kind"], Kind).plus(count, similar, backward)
            recording.kinds.append(kind)
            recording.blobs |= {name: (folder / name).read_bytes() for name in kind.blobs - recording.blobs.keys()}
        elif "missed" in entry:
            recording.missed[entry["missed"]] += count
        else:
            recording.remarks.append(entry["remark"])
    return recording


def within_limits(recording: Recording) -> Recording:
    """Returns as much of `recording` as one file may hold. Kinds without room are counted under similar ones."""
    bands = grouped((x for x in recording.kinds if not x.has_values), lambda kind: limits.band(kind.family, kind.size))
    result, kept = dataclasses.replace(recording, missed=recording.missed.copy()), dict[Any, Kind]()
    blobs, nbytes = set[str](), 0

    def fits(kind: Kind, most_kinds: int, most_bytes: int) -> bool:
        nonlocal nbytes
        size = len(msgspec.json.encode(kind)) + sum(len(recording.blobs[name]) for name in kind.blobs - blobs)
        if len(kept) >= most_kinds or nbytes + size > most_bytes:
            return False
        blobs.update(kind.blobs)
        nbytes += size
        return True

    # Every band gets one kind, before any gets a second.
    for place, band in sorted((place, band) for band, kinds in bands.items() for place in range(len(kinds))):
        if fits(kind := bands[band][place], limits.MOST_KINDS, limits.MOST_BYTES):
            kept[band, place] = kind
        elif (band, 0) in kept:
            kept[band, 0] = kept[band, 0].plus(0, kind.calls, kind.backward)
        else:
            result.missed[f"{kind.function}: {journal.FULL}"] += kind.calls
    # The further MiB is for the samples' own descriptions.
    most = len(kept) + limits.MOST_SAMPLES, nbytes + limits.MOST_SAMPLE_BYTES + 2**20
    for number, kind in enumerate(recording.kinds):
        if kind.has_values and fits(kind, *most):
            kept[number] = kind
    result.kinds = sorted(kept.values(), key=lambda kind: (kind.kernel, kind.family, kind.size, kind.identity))
    return result
