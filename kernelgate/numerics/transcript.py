"""Writes a trial's calls and failed comparisons down as lines of plain PyTorch, with copies of their tensors."""

import re
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from kernelgate.expected import Sample
from kernelgate.numerics import calling, compare
from kernelgate.spec import Function
from kernelgate.suite import signatures

MOST_BYTES = 2**30


@dataclass
class Transcript:
    """The body of the script that `--save-failures` writes.

    Its `lines` call the function `kernel`, and read the dict `saved`, which is `tensors`. Those are all copies.
    """

    lines: list[str] = field(default_factory=list)
    tensors: dict[str, Tensor] = field(default_factory=dict)
    asserts: bool = False
    """Whether the lines end in an assertion that fails."""
    obstacle: str = ""
    """Why it is incomplete, if it is."""
    _bytes: int = 0
    _calls: int = 0
    _buffers: dict[tuple[Any, ...], tuple[str, Tensor]] = field(default_factory=dict)
    """Each input's variable and its last values, by its address and layout."""
    _variables: dict[int, str] = field(default_factory=dict)
    """The expression for each tensor that a later backward pass may need, by its `id`."""
    _results: list[tuple[str, str, Tensor]] = field(default_factory=list)
    """Each result's name, its expression, and its values."""

    def clear(self) -> None:
        """Forgets all that was written."""
        vars(self).update(vars(Transcript()))

    def watching(self, function: Function, names: Mapping[int, str]) -> Function:
        """Returns `function` wrapped to write its calls down. `names` has the name of each input tensor by its `id`."""

        def watched(*given: Any, **options: Any) -> Any:
            args, kwargs = signatures.translated(function, given, options)
            seen: dict[int, str] = {}
            self._calls += 1
            words = [self._spelt(value, names, seen) for value in args]
            words += [f"{name}={self._spelt(value, names, seen)}" for name, value in kwargs.items()]
            before = len(self.lines)
            self.lines += _in_global_state(f"returned{self._calls} = kernel({', '.join(words)})")
            try:
                returned = function(*given, **options)
            except NotImplementedError:
                del self.lines[before:]
                raise
            self._variables |= {
                id(x): name for name, x in calling.tensors({f"returned{self._calls}": returned}).items()
            }
            return returned

        return watched

    def note_outputs(self, outputs: Mapping[str, Tensor]) -> None:
        """Remembers which variable holds each of the last call's `outputs`."""
        for name, tensor in outputs.items():
            updated = self._buffers.get(_place(tensor), ("", None))[0]
            if variable := self._variables.get(id(tensor), updated):
                self._note(name, variable, tensor)

    def before_backward(
        self, leaves: Mapping[str, Tensor], outputs: Mapping[str, Tensor], grads: Mapping[str, Tensor], retain: bool
    ) -> None:
        """Writes a backward pass down. The arguments are `Trial.backward`'s, but `leaves` go by gradient name."""
        connected = [name for name in grads if outputs[name].requires_grad]
        if self.obstacle or not connected or not leaves:
            return
        self._calls += 1
        incoming = [self._spelt(grads[name], {id(grads[name]): f"grad_{name}"}, {}) for name in connected]
        ends = [self._variables.get(id(outputs[name]), "") for name in connected]
        starts = [self._buffers.get(_place(leaf), ("", None))[0] for leaf in leaves.values()]
        if not all([*ends, *starts]):
            self.obstacle = self.obstacle or "its forward pass was not made by the trial"
        lists = ", ".join(f"[{', '.join(words)}]" for words in (ends, starts, incoming))
        options = f"{'retain_graph=True, ' if retain else ''}materialize_grads=True"
        self.lines.append(f"gradients{self._calls} = torch.autograd.grad({lists}, {options})")

    def note_gradients(self, found: Mapping[str, Tensor]) -> None:
        """Remembers which variable holds each gradient in `found`. With none, it takes the backward pass back."""
        if not found and self.lines and self.lines[-1].startswith("gradients"):
            self.lines.pop()
        for index, (name, tensor) in enumerate(found.items()):
            self._note(name, f"gradients{self._calls}[{index}]", tensor)

    def demand(self, name: str, actual: Tensor, attribute: str, wanted: Any) -> None:
        """Writes an assertion that the `attribute` of the result `actual`, called `name`, is `wanted`."""
        if result := self._result(name, actual):
            self.lines.append(f"assert {result[0]}.{attribute} == {wanted}, ({name!r}, {result[0]}.{attribute})")
            self.asserts = True

    def compare(self, name: str, actual: Tensor, sample: Sample | None, comparison: compare.Comparison) -> None:
        """Writes down a failed `comparison` of the result `actual`, called `name`, or of a `sample` of it."""
        if not (result := self._result(name, actual)) or comparison.find_allowed is None:
            return
        variable, values = result
        # A check may have blanked the part that it doesn't judge.
        judged = compare.same_bits(values, actual.detach())
        for dim, index in sample.indices.items() if sample else ():
            variable += f".index_select({dim}, {self._kept(f'{name} indices', index.to(actual.device))})"
        allowed = comparison.find_allowed().where(sample.take(judged) if sample else judged, torch.inf)
        words = [repr(name), variable, self._kept(f"true {name}", comparison.reference.to(actual.device))]
        words.append(self._kept(f"allowed in {name}", allowed))
        limits = {measure.metric: measure for measure in comparison.measures}
        if "rms" in limits:
            # The script measures in shares of what one element is allowed.
            unit = limits["max"].limit + limits["max"].slack
            words += [f"{key}={(limits[key].limit + limits[key].slack) / unit:.4g}" for key in ("rms", "bias")]
            words.append(f"count={comparison.count}")
        self.lines.append(f"check({', '.join(words)})")
        self.asserts = True

    def _result(self, name: str, actual: Tensor) -> tuple[str, Tensor] | None:
        """Returns the variable and values of the recorded result that is most like `actual`, and the last of those."""
        alike = [
            (variable, values)
            for other, variable, values in reversed(self._results)
            if (other, values.shape, values.dtype) == (name, actual.shape, actual.dtype)
        ]
        return max(alike, key=lambda pair: int(compare.same_bits(pair[1], actual.detach()).sum()), default=None)

    def _note(self, name: str, variable: str, tensor: Tensor) -> None:
        if self._has_room(tensor.numel() * tensor.element_size(), tensor):
            self._results.append((name, variable, tensor.detach().clone()))

    def _has_room(self, size: int, tensor: Tensor) -> bool:
        self._bytes += size
        if self._bytes > MOST_BYTES:
            self.obstacle = f"its tensors take more than {MOST_BYTES / 2**30:g} GiB"
        elif tensor.is_cuda and torch.cuda.is_current_stream_capturing():
            self.obstacle = "it captures a CUDA graph"
        return not self.obstacle

    def _kept(self, name: str, tensor: Tensor) -> str:
        key = name if name not in self.tensors else f"{name} {len(self.tensors)}"
        self.tensors[key] = tensor
        return f"saved[{key!r}]"

    def _spelt(self, value: Any, names: Mapping[int, str], seen: dict[int, str]) -> str:
        if isinstance(value, Tensor):
            if id(value) not in seen:
                seen[id(value)] = self._variable(names.get(id(value), "tensor"), value)
            return seen[id(value)]
        if type(value) in (list, tuple):
            items = [self._spelt(item, names, seen) for item in value]
            return f"[{', '.join(items)}]" if type(value) is list else f"({', '.join(items)}{',' * (len(items) == 1)})"
        if not (value is None or isinstance(value, bool | int | float | str | torch.dtype)):
            self.obstacle = f"an argument is a {type(value).__name__}, which a script can't spell"
        return f"float('{value}')" if isinstance(value, float) and value - value != 0 else repr(value)

    def _variable(self, name: str, tensor: Tensor) -> str:
        """Returns an input's variable. Memory that an earlier call got keeps its own, as a cache may go by address."""
        if not self._has_room(tensor.untyped_storage().nbytes(), tensor):
            return name
        with torch.inference_mode(False), torch.no_grad():
            # The whole storage, so that strides, alignment and whatever lies around the tensor stay as they are.
            copy = torch.empty(0, dtype=tensor.dtype, device=tensor.device)
            copy.set_(tensor.untyped_storage().clone(), tensor.storage_offset(), tensor.shape, tensor.stride())
        variable, before = self._buffers.get(_place(tensor), ("", None))
        if before is None or 0 in tensor.stride():
            variable = f"{re.sub(r'[^0-9A-Za-z]+', '_', name).rstrip('_')}_{self._calls}"
            self.lines.append(f"{variable} = {self._kept(variable, copy)}")
        elif not compare.same_bits(before, copy).all():
            self.lines.append(f"{variable}.detach().copy_({self._kept(variable, copy)})")
        self._buffers[_place(tensor)] = variable, copy
        if tensor.requires_grad or before is not None:
            self.lines.append(f"{variable}.requires_grad_({tensor.requires_grad})")
        # Autograd lets no kernel change a leaf in place.
        return variable if tensor.is_leaf else f"{variable}.clone()"


def _place(tensor: Tensor) -> tuple[Any, ...]:
    return tensor.data_ptr(), tensor.dtype, tensor.shape, tensor.stride()


def _in_global_state(line: str) -> list[str]:
    scopes = [
        f"torch.autocast({kind!r}, {torch.get_autocast_dtype(kind)})"
        for kind in ("cpu", "cuda")
        if torch.is_autocast_enabled(kind)
    ]
    if not torch.is_grad_enabled():
        scopes.append("torch.inference_mode()" if torch.is_inference_mode_enabled() else "torch.no_grad()")
    lines = [f"with {', '.join(scopes)}:", f"    {line}"] if scopes else [line]
    if (default := torch.get_default_dtype()) != torch.float32:
        return [f"torch.set_default_dtype({default})", *lines, "torch.set_default_dtype(torch.float32)"]
    return lines
