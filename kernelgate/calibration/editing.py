"""Changes strict limits in the text of a tolerance table, and leaves every other character as it is.

TOML has many ways to write one table. Rather than know them all, each edit is tried out on the table's own parser.
"""

import codecs
import contextlib
import itertools
import json
import re
import tomllib
from collections.abc import Iterator, Mapping
from pathlib import Path

from kernelgate.calibration import Key
from kernelgate.errors import SetupError
from kernelgate.records import write_atomically
from kernelgate.suite import tolerances

_LIMIT = re.compile(r"""(?P<name>\b(?:rms|max|bias)\b)["']?[ \t]*=[ \t]*(?P<number>[-+]?\d[\w.+-]*)""", re.IGNORECASE)
_ENCODINGS = {codecs.BOM_UTF16_LE: "utf-16-le", codecs.BOM_UTF16_BE: "utf-16-be"}


def rewrite(path: Path, values: Mapping[Key, float]) -> bool:
    """Says whether anything had to change. These codecs pass a byte-order mark through as a character."""
    try:
        data = path.read_bytes()
        encoding = _ENCODINGS.get(data[:2], "utf-8")
        before = data.decode(encoding)
        if (after := edited(before, values)) != before:
            write_atomically(path, after, encoding)
    except OSError as error:
        raise SetupError(f"can't rewrite {path}: {error.strerror}") from None
    return after != before


def edited(text: str, values: Mapping[Key, float]) -> str:
    for key, value in values.items():
        numbers = flattened(text)
        if numbers.get(key) != value:
            text = _first_that_reads_as(numbers | {key: value}, _drafts(text, key, value), key)
    return text


def flattened(text: str) -> dict[Key, float]:
    return {
        Key(kernel, dtype, output, metric): value
        for kernel, rows in tolerances.parse(text).items()
        for dtype, row in rows.items()
        for output, limits in {"": row.limits, **row.overrides}.items()
        for metric, value in limits.items()
    }


def _first_that_reads_as(wanted: Mapping[Key, float], drafts: Iterator[str], key: Key) -> str:
    for draft in drafts:
        with contextlib.suppress(SetupError):
            if flattened(draft) == wanted:
                return draft
    name = ".".join(filter(None, key[:3]))
    raise SetupError(f"found no place for strict.{key.metric} of [{name}], so nothing was written; add it by hand")


def _places(text: str) -> dict[Key, re.Match[str]]:
    """Where each strict limit is written: every candidate gets its index as its value, and the parser tells."""
    matches, count = list(_LIMIT.finditer(text)), itertools.count()
    numbered = _LIMIT.sub(lambda match: match[0].removesuffix(match["number"]) + str(next(count)), text)
    strict = tolerances.KEYS["strict"]
    return {key: matches[int(index)] for key, index in flattened(numbered).items() if key.metric in strict}


def _drafts(text: str, key: Key, value: float) -> Iterator[str]:
    def inserted(place: int, words: str) -> str:
        return text[:place] + words + text[place:]

    places, entry = _places(text), f"{key.metric} = {value!r}"
    if match := places.get(key):
        yield text[: match.start("number")] + repr(value) + text[match.end("number") :]
        return
    newline = "\r\n" if "\r\n" in text else "\n"
    # Beside another strict limit of the same output.
    for match in (match for other, match in places.items() if other[:3] == key[:3]):
        yield inserted(match.end(), f", {entry}")
        start = text.rfind("\n", 0, match.start()) + 1
        yield inserted(start, text[start : match.start()] + entry + newline)
    # In a section of its own, after the row and its other overrides.
    last = max(match.end() for other, match in places.items() if other[:2] == key[:2])
    line_ends = [match.start() for match in re.finditer(r"(?<!\r)\r?\n|\Z", text)]
    kernel = next(name for name in tomllib.loads(text.removeprefix("\ufeff")) if name.lower() == key.kernel)
    header = ".".join(
        name if re.fullmatch(r"[\w-]+", name, re.ASCII) else json.dumps(name) for name in (kernel, *key[1:3])
    )
    line = f"{newline}strict = {{ {entry} }}"
    yield from (inserted(end, f"{newline * 2}[{header}]{line}") for end in line_ends if end >= last)
    # In the output's section, if that holds loose limits alone.
    yield from (inserted(end, line) for end in line_ends)
