"""Turns a call's tensors into plain data, in the form of `file.Kind`. It changes no tensor, and keeps none."""

import hashlib
import json
import math
import numbers
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from kernelgate.integrations.calls import Call, Inexpressible, contracts
from kernelgate.recording import limits

# Older models hide keys by −10,000, which bfloat16 rounds to −9,984.
_HIDING = -9000
# A kernel reads the keys once for each tile of queries, so up to this many queries cost as much as one.
_FEW_QUERIES = 16


def without_repeats(tensor: Tensor) -> Tensor:
    """Returns `tensor` with only the first item along each axis whose stride is 0."""
    return tensor[tuple(slice(None if stride else 1) for stride in tensor.stride())]


def named_pages(table: Tensor, pages: int) -> Tensor:
    """Returns the entries of `table` that lie in a pool of so many `pages`: each once, in rising order."""
    return table[(table >= 0) & (table < pages)].unique().long()


class Description:
    """The `kind` of a `call` that the program made through `function`, and the uncompressed blobs of its `runs`."""

    def __init__(self, call: Call, function: str, training: bool) -> None:
        self._call, self._tensors = call, dict(_tensors(call.args))
        self.runs: dict[str, bytes] = {}
        operands = {name: self._operand(name, tensor, training) for name, tensor in self._tensors.items()}
        listed = {name.partition("[")[0] for name in operands}
        options = {name: _plain(name, value) for name, value in call.args.items() if name not in listed}
        written = ",".join(f"{name}={value!r}" for name, value in options.items())
        contracts.require(len(written) <= limits.LONGEST_TEXT, "its options are too long to store")
        self.kind: dict[str, Any] = {"kernel": call.kernel, "function": function}
        self.kind |= {"tensors": operands, "options": written}

        try:
            params = contracts.case_params(call.kernel, call.args)
        except ValueError as error:
            raise Inexpressible(str(error)) from None
        label, length, size, traits = _of_sequences(params) if params else _of_shapes(list(self._tensors.values()))
        settings = {name: repr(value) for name, value in options.items() if not name.startswith("max_")}
        layouts = {name: _layout(tensor, operands[name]) for name, tensor in self._tensors.items()}
        family = _digest(json.dumps([call.kernel, function, traits, settings, layouts]).encode())
        self.kind |= {"label": label[:100], "family": family, "length": length, "size": size}

    def sample_bytes(self) -> int:
        """Returns the size of the values that `sample` would keep."""
        return sum(
            x.element_size() * (len(self._pages(name)) * x[:1].numel() if name in self._call.pools else x.numel())
            for name, x in self._sampled().items()
        )

    def sample(self) -> tuple[dict[str, Any], dict[str, bytes]]:
        """Returns the kind with its values, and their blobs."""
        operands, blobs = dict(self.kind["tensors"]), {}
        for name, tensor in self._sampled().items():
            values = self._call.pools[name](self._pages(name)) if name in self._call.pools else tensor
            blob = _bytes(values)
            blobs[_digest(blob)], operands[name] = blob, operands[name] | {"values": _digest(blob)}
        return self.kind | {"tensors": operands}, blobs

    def _sampled(self) -> dict[str, Tensor]:
        own = {name: x for name, x in self._tensors.items() if "view_of" not in self.kind["tensors"][name]}
        return {name: without_repeats(x) for name, x in own.items() if x.is_floating_point() and x.numel()}

    def _pages(self, name: str) -> Tensor:
        return named_pages(self._tensors[self._call.table], len(self._tensors[name]))

    def _operand(self, name: str, tensor: Tensor, training: bool) -> dict[str, Any]:
        contracts.require(tensor.dim() <= 8 and not tensor.is_complex(), f"`{name}` is a tensor that can't be stored")
        found: dict[str, Any] = {"dtype": str(tensor.dtype).removeprefix("torch.")}
        found |= {"shape": tensor.shape, "strides": tensor.stride()}
        found["offset"] = tensor.data_ptr() % limits.ALIGNMENT // tensor.element_size()
        found["trained"] = training and tensor.requires_grad
        if name in self._call.pools:
            found["table"], (first, *_) = self._call.table, self._call.pools
            pool = self._tensors[first]
            shared = (tensor.data_ptr(), tensor.stride()) == (pool.data_ptr(), pool.stride()) and tensor.data_ptr()
            if name != first and shared and tensor.shape[-1] <= pool.shape[-1]:
                found["view_of"] = first
        elif not tensor.is_floating_point():
            found["runs"] = self._keep_runs(name, without_repeats(tensor))
        elif name in self._call.masks and tensor.numel():
            codes, found["lowest"] = _mask_codes(without_repeats(tensor.detach()))
            found["runs"] = self._keep_runs(name, codes)
        return found

    def _keep_runs(self, name: str, tensor: Tensor) -> str:
        """Finds the runs on the tensor's device, so that little of a large mask or table is copied to the host."""
        flat = tensor.flatten()
        starts = torch.ones_like(flat, dtype=torch.bool)
        torch.ne(flat[1:], flat[:-1], out=starts[1:])
        if len(flat) > limits.MOST_RUNS:
            contracts.require(starts.count_nonzero() <= limits.MOST_RUNS, f"`{name}` is too irregular to store")
        places = starts.nonzero()[:, 0]
        blob = _bytes(torch.cat([flat[places].long(), places.diff(append=places.new_full((1,), len(flat)))]))
        self.runs[name := _digest(blob)] = blob
        return name


def _tensors(args: dict[str, Any]) -> Iterator[tuple[str, Tensor]]:
    for name, value in args.items():
        if isinstance(value, Tensor):
            yield name, value
        elif isinstance(value, list | tuple) and value and all(isinstance(each, Tensor) for each in value):
            yield from ((f"{name}[{number}]", each) for number, each in enumerate(value))


def _plain(name: str, value: Any) -> Any:
    """Returns an option in types whose `repr` is a literal."""
    if value is None or type(value) in (bool, str, torch.dtype):
        return value
    if isinstance(value, list | tuple):
        return tuple(_plain(name, each) for each in value)
    if isinstance(value, numbers.Integral):
        return int(value)
    if isinstance(value, numbers.Real) and float(value) > -math.inf:
        return float(value)
    raise Inexpressible(f"`{name}` is a {type(value).__name__} that can't be stored")


def _mask_codes(mask: Tensor) -> tuple[Tensor, float]:
    """Returns the `limits.MASK_CODES` of a floating-point mask, and its least finite hiding number."""
    hidden, infinite = mask <= _HIDING, mask == -math.inf
    lowest = float(mask.nan_to_num(0, 0, 0).min())
    drawn = bool(((mask != 0) & ~hidden).any())
    codes = torch.full_like(mask, limits.DRAWN if drawn else limits.ZERO, dtype=torch.int8)
    codes.masked_fill_(hidden, limits.LOWEST).masked_fill_(infinite, limits.MINUS_INFINITY)
    return codes, lowest if lowest <= _HIDING else 0.0


def _of_sequences(params: dict[str, Any]) -> tuple[str, int, int, Any]:
    """Returns the label, length and size of a call with these `case_params`, and what its family shares."""
    sequences = contracts.sequences(params)
    queries, keys = (max((each[side] for each in sequences), default=0) for side in (1, 2))
    label = f"B{sum(each[0] for each in sequences)}-Sq{queries}-Sk{keys}-H{params['H']}-Hk{params['Hk']}-D{params['D']}"
    size = sum(copies * max(rows, _FEW_QUERIES) * columns for copies, rows, columns in sequences if rows)
    rest = {name: repr(value) for name, value in params.items() if name not in contracts.LENGTHS}
    return label, keys, size, [rest, queries > 1, queries > _FEW_QUERIES]


def _of_shapes(tensors: list[Tensor]) -> tuple[str, int, int, Any]:
    """The same for a kernel of which we know only the tensors."""
    shape = tensors[0].shape if tensors else ()
    widths = [x.shape[-1:] for x in tensors if x.is_floating_point() and x.dim() > 2]
    return "x".join(map(str, shape)), max(shape[:-1] or shape, default=0), sum(map(Tensor.numel, tensors)), widths


def _layout(tensor: Tensor, operand: dict[str, Any]) -> Any:
    """Returns what stays the same about a tensor when its lengths change."""
    axes = [axis for axis, size in enumerate(tensor.shape) if size > 1 and tensor.is_floating_point()]
    order = sorted(axes, key=lambda axis: -tensor.stride()[axis])
    swapped = [axis for axis, place in zip(order, axes, strict=True) if axis != place]
    repeated = [axis for axis in axes if not tensor.stride(axis)]
    return operand["dtype"], operand["trained"], bool(operand["offset"]), swapped, repeated


def _bytes(tensor: Tensor) -> bytes:
    dense = torch.empty(tensor.numel(), dtype=tensor.dtype, device="cpu")
    dense.view(tensor.shape).copy_(tensor.detach())
    return dense.view(torch.uint8).numpy().tobytes() if len(dense) else b""


def _digest(data: bytes) -> str:
    return hashlib.sha256(data).hexdigest()[:20]
