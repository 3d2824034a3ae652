"""Follows each element of one storage through one launch: may it be touched, was it ever written, and by whom?"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Literal

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

Kind = Literal["load", "store", "atomic"]

POISON = 0xFFF5
"""Fills fresh memory, 16 bits at a time. It is a NaN in every float dtype, and one that no arithmetic makes."""

_NOBODY = -1


@dataclass(frozen=True)
class Violation:
    what: str
    offset: int
    """In bytes from the start of the storage."""
    other: int | None = None
    """The other program in a race."""


def _repeated(pattern: int, width: int) -> int:
    return int.from_bytes(pattern.to_bytes(2, "little") * (width // 2), "little")


class Shadow:
    def __init__(
        self,
        memory: NDArray[np.uint8],
        width: int,
        inputs: Sequence[Tensor],
        writable: Sequence[Tensor] = (),
        blank: int | None = None,
    ) -> None:
        """`inputs` are the call's inputs in this storage. Only they may be read, and only the `writable` written.

        With a `blank`, what was never written may be loaded, and holds those 16 bits.
        """
        self._width = width
        self._words = memory[: len(memory) // width * width].view(f"u{width}")
        self._poison = _repeated(POISON, width) if width > 1 else None
        self._blank = None if blank is None else _repeated(blank, width)
        self._is_input = bool(inputs)
        self._owned = self._cells_of(inputs) if inputs else np.ones(len(self._words), np.bool_)
        self._writable = self._cells_of(writable)
        self._writer = np.full(len(self._words), _NOBODY, np.int32)
        self._reader = self._writer.copy()
        self._atomic = np.zeros(len(self._words), np.bool_)

    def access(self, kind: Kind, offsets: Any, program: int, values: Any, synchronised: bool) -> Violation | None:
        cells = offsets // self._width
        writer, reader = self._writer[cells], self._reader[cells]
        rules: list[tuple[str, Any, Any]] = [("out of bounds", ~self._owned[cells], None)]
        if self._is_input and kind != "load":
            rules.append(("an input is changed", self._changes(cells, values) & ~self._writable[cells], None))
        if not self._is_input and kind != "store" and self._poison is not None:
            unwritten = (self._words[cells] == self._poison) & (writer == _NOBODY)
            if kind == "load" and self._blank is not None:
                self._words[cells[unwritten]] = self._blank
            else:
                rules.append(("never written", unwritten, None))
        if not synchronised:
            # Atomics may meet each other, and programs may all store the same value.
            clash = ~self._atomic[cells] if kind == "atomic" else kind == "load" or self._changes(cells, values)
            rules.append(("race with a write by", clash & (writer != _NOBODY) & (writer != program), writer))
            if kind != "load":
                earlier = (reader != _NOBODY) & (reader != program)
                rules.append(("race with a read by", earlier & self._changes(cells, values), reader))
        for what, broken, others in rules:
            if broken.any():
                lane = int(broken.argmax())
                return Violation(what, int(offsets[lane]), None if others is None else int(others[lane]))
        if kind == "load":
            # Programs run one after another, so if several read a cell, the first differs from any later writer.
            self._reader[cells[reader == _NOBODY]] = program
        else:
            self._writer[cells] = program
            self._atomic[cells] = kind == "atomic"
        return None

    def _cells_of(self, views: Sequence[Tensor]) -> NDArray[np.bool_]:
        cells = torch.zeros(len(self._words), dtype=torch.bool, device="cpu")
        for view in views:
            if view.element_size() == self._width:
                cells.as_strided(view.shape, view.stride(), view.storage_offset()).numpy()[...] = True
            else:
                cells.fill_(True)
        return cells.numpy()

    def _changes(self, cells: Any, values: Any) -> Any:
        if values is None or values.itemsize != self._width:
            return np.ones(len(cells), np.bool_)
        return self._words[cells] != values.view(self._words.dtype)
