"""Makes the arguments of a recorded call: its own strides, lengths and tables, with drawn or kept values."""

import dataclasses
import math
import re
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor

from kernelgate.draw import Draw
from kernelgate.numerics.views import span
from kernelgate.recording import file, limits
from kernelgate.recording.describing import named_pages, without_repeats
from kernelgate.recording.file import Kind, Operand
from kernelgate.search import notation
from kernelgate.spec import Arguments, Input, Spec

_HOST = torch.device("cpu")


@dataclass(frozen=True, repr=False)
class RecordedCall:
    """All that it takes to make one recorded call's arguments, also in another process."""

    kind: Kind
    blobs: Mapping[str, bytes]
    largest_pool: int
    """In bytes. A larger pool keeps only the pages that its table names, and they get new numbers."""
    broadcasts: bool = True
    """Whether floating-point tensors keep their strides of 0. Checks that change single elements need them not to."""

    @property
    def trained(self) -> frozenset[str]:
        """The arguments that got a gradient. A compiled graph doesn't tell, so there it is all but a mask."""
        tensors = self.kind.tensors if self.kind.backward else {}
        names = [name for name, each in tensors.items() if each.trained] or [x for x in tensors if not tensors[x].runs]
        return frozenset(name.partition("[")[0] for name in names)

    @property
    def shrinks_pool(self) -> bool:
        return any(each.table and _nbytes(each) > self.largest_pool for each in self.kind.tensors.values())

    @property
    def has_broadcast(self) -> bool:
        return any(_is_broadcast(each) for each in self.kind.tensors.values())

    def nbytes(self) -> int:
        """Returns the memory that `make` allocates. Raises ValueError if that passes a limit, or a blob doesn't fit."""
        integers = [each for each in self.kind.tensors.values() if _is_integer(each)]
        if sum(_nbytes(each) // _dtype(each).itemsize for each in integers) > limits.MOST_INTEGERS:
            raise ValueError(f"its tables have more than {limits.MOST_INTEGERS:,} entries")
        operands, tables = self._operands()
        if (nbytes := sum(_nbytes(each) for each in operands.values() if not each.view_of)) > limits.LARGEST_CALL:
            raise ValueError(f"its tensors take more than {limits.LARGEST_CALL >> 30} GiB")
        for each in operands.values():
            if each.runs or not _dtype(each).is_floating_point:
                self._runs(each)
            wanted = math.prod(_stored_shape(each, tables)) * _dtype(each).itemsize
            if each.values and len(self.blobs[each.values]) != wanted:
                raise ValueError("its values don't fit its shapes")
        return nbytes

    def make(self, draw: Draw, spec: Spec) -> Arguments:
        """Returns the arguments for `spec`'s kernel on `draw`'s device, with drawn values unless some were kept."""
        (operands, tables), tensors = self._operands(), dict[str, Tensor]()
        for name, each in operands.items():
            if each.view_of:
                tensors[name] = tensors[each.view_of][..., : each.shape[-1]]
            elif draw.device.type == "meta" and name not in tables:
                tensors[name] = torch.empty_strided(each.shape, each.strides, dtype=_dtype(each), device="meta")
            else:
                # As with `Draw`, integers have their values even among meta tensors.
                tensors[name] = _allocated(each, _HOST if draw.device.type == "meta" else draw.device)
                target = without_repeats(tensors[name])
                target.copy_(tables[name] if name in tables else self._values(each, draw, spec.input(name), tables))
            if _is_broadcast(each) and not self.broadcasts:
                tensors[name] = tensors[name].contiguous()
        args: dict[str, Any] = {}
        for name, tensor in tensors.items():
            listed = re.fullmatch(r"(\w+)\[\d+\]", name)
            args |= {listed[1]: [*args.get(listed[1], []), tensor]} if listed else {name: tensor}
        options = notation.parse(self.kind.options)
        return args | {name: value for name, value in options.items() if name != spec.backend_argument}

    def _operands(self) -> tuple[dict[str, Operand], dict[str, Tensor]]:
        """Returns the operands with any large pool shrunk, and the values of those that are integers."""
        operands = dict(self.kind.tensors)
        tables = {name: self._expanded(each, _HOST) for name, each in operands.items() if _is_integer(each)}
        if self.shrinks_pool:
            pools = {name: each for name, each in operands.items() if each.table}
            name, count = next((each.table, each.shape[0]) for each in pools.values())
            table, pages = tables[name], named_pages(tables[name], count)
            # Entries outside the pool stay outside the smaller one.
            tables[name] = torch.searchsorted(pages, table).where((table >= 0) & (table < count), table)
            operands |= {name: _with_pages(each, max(len(pages), 1)) for name, each in pools.items()}
        return operands, tables

    def _runs(self, operand: Operand) -> Tensor:
        """Returns the values and the lengths of the operand's runs, as two rows."""
        data = file.inflated(self.blobs[operand.runs], 16 * limits.MOST_RUNS)
        runs = torch.from_numpy(np.frombuffer(data, "<i8").reshape(2, -1).copy())
        count = math.prod(_stored_shape(operand))
        if not ((runs[1] > 0) & (runs[1] <= count)).all() or runs[1].sum() != count:
            raise ValueError("its tables don't fit their shapes")
        return runs

    def _expanded(self, operand: Operand, device: torch.device) -> Tensor:
        values, lengths = self._runs(operand).to(device)
        if _is_integer(operand):
            return values.repeat_interleave(lengths).view(_stored_shape(operand))
        # A mask may be large, and this takes one byte for each element.
        steps = torch.zeros(int(lengths.sum()), dtype=torch.int8, device=device)
        steps[lengths.cumsum(0) - lengths] = values.diff(prepend=values.new_zeros(1)).to(torch.int8)
        return steps.cumsum(0, dtype=torch.int8).view(_stored_shape(operand))

    def _values(self, operand: Operand, draw: Draw, declared: Input | None, tables: Mapping[str, Tensor]) -> Tensor:
        dtype, shape = _dtype(operand), _stored_shape(operand)
        if not dtype.is_floating_point:
            return self._expanded(operand, draw.device)
        values = _drawn(draw, shape, dtype, declared)
        if operand.values:
            data = torch.frombuffer(bytearray(self.blobs[operand.values]), dtype=torch.uint8)
            kept = data.view(dtype).view(_stored_shape(operand, tables)).to(draw.device)
            if not operand.table:
                return kept
            values[named_pages(tables[operand.table], shape[0]).to(draw.device)] = kept
        elif operand.runs:
            codes = self._expanded(operand, draw.device)
            for code, value in [(limits.ZERO, 0), (limits.LOWEST, operand.lowest), (limits.MINUS_INFINITY, -math.inf)]:
                values.masked_fill_(codes == code, value)
        return values


def _dtype(operand: Operand) -> torch.dtype:
    if not isinstance(dtype := vars(torch).get(operand.dtype), torch.dtype):
        raise ValueError(f"this PyTorch has no dtype {operand.dtype}")
    return dtype


def _is_integer(operand: Operand) -> bool:
    return not _dtype(operand).is_floating_point and _dtype(operand) != torch.bool


def _is_broadcast(operand: Operand) -> bool:
    return _dtype(operand).is_floating_point and _stored_shape(operand) != operand.shape


def _stored_shape(operand: Operand, tables: Mapping[str, Tensor] | None = None) -> tuple[int, ...]:
    """Returns its shape without the repeats. With the `tables`, a pool has only the pages that they name."""
    shape = tuple(size if stride else min(size, 1) for size, stride in zip(operand.shape, operand.strides, strict=True))
    return (len(named_pages(tables[operand.table], shape[0])), *shape[1:]) if tables and operand.table else shape


def _nbytes(operand: Operand) -> int:
    """A mask is never expanded in memory, but checks may make dense copies of other broadcast tensors."""
    shape = _stored_shape(operand) if operand.runs and not _is_integer(operand) else operand.shape
    return max(span(operand.shape, operand.strides), math.prod(shape)) * _dtype(operand).itemsize


def _with_pages(pool: Operand, pages: int) -> Operand:
    """Returns the `pool` with so many `pages`. An axis that lies outside the pages in memory gets a smaller stride."""
    (count, *rest), (step, *strides) = pool.shape, pool.strides
    strides = [stride * pages // count if stride >= count * step else stride for stride in strides]
    return dataclasses.replace(pool, shape=(pages, *rest), strides=(step, *strides))


def _allocated(operand: Operand, device: torch.device) -> Tensor:
    """Returns memory in the operand's layout. Its gaps hold a number that shows in a result, as a program's would."""
    count = operand.offset + span(operand.shape, operand.strides)
    filler = 7 if _dtype(operand).is_floating_point else 0
    memory = torch.full((count,), filler, dtype=_dtype(operand), device=device)
    return memory.as_strided(operand.shape, operand.strides, operand.offset)


def _drawn(draw: Draw, shape: tuple[int, ...], dtype: torch.dtype, declared: Input | None) -> Tensor:
    """Returns normal values, or uniform ones near 0 in the input's declared range."""
    if declared is None or not isinstance(declared.range, tuple | list):
        return draw.normal(*shape, dtype=dtype)
    least, most = declared.range
    low = max(least, min(most, 1) - 2)
    high = min(most, max(low, 0) + 1)
    return (draw.uniform(*shape, bound=0.49, dtype=torch.float32) * (high - low) + (low + high) / 2).to(dtype)
