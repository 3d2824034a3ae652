"""What the launchers share: argument checks, the device and its streams, and the choice of a launch configuration."""

import contextlib
import functools
import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, NoReturn, TypeVar

import torch
import triton
from torch import Tensor

LOG2_E = math.log2(math.e)
DTYPES = (torch.bfloat16, torch.float16, torch.float32)
SHARED_MEMORY = {80: 166_912, 86: 101_376, 89: 101_376, 90: 232_448, 100: 232_448, 120: 101_376}
"""The bytes that one program may use, by capability. The compiler doesn't check this; the launch would."""

Config = TypeVar("Config")
_NO_SWITCH = contextlib.nullcontext()


class Gpu(NamedTuple):
    capability: int
    """80 for sm_80, 90 for sm_90."""
    multiprocessors: int

    @property
    def shared_bytes(self) -> int:
        """For one program. A card that isn't listed is taken to have the least."""
        return SHARED_MEMORY.get(self.capability, min(SHARED_MEMORY.values()))


@dataclass
class Overrides:
    """How a test steers the launchers. Process-wide, because autograd runs backward passes on threads of its own."""

    gpu: Gpu | None = None
    """What CPU tensors stand for, under the interpreter or when compiling without a GPU."""
    choice: Callable[[Sequence[Any]], Any] | None = None
    """Picks among the candidates of every `choose`."""


overrides = Overrides()


def choose(candidates: Sequence[Config], best: int = 0) -> Config:
    """Picks a launch configuration, in a way that lets the suite force each candidate in turn.

    Args:
        candidates: The configurations. Every one must be right for this call.
        best: The index of the one to take outside the suite.
    """
    return candidates[best] if overrides.choice is None else overrides.choice(candidates)


def gpu_of(tensor: Tensor) -> Gpu:
    if tensor.is_cuda:
        return _cuda_gpu(tensor.get_device())
    # Few multiprocessors, so that persistent loops take several steps on small cases.
    return overrides.gpu or Gpu(capability=90, multiprocessors=3)


@functools.cache
def _cuda_gpu(index: int) -> Gpu:
    properties = torch.cuda.get_device_properties(index)
    return Gpu(10 * properties.major + properties.minor, properties.multi_processor_count)


def cdiv(dividend: int, divisor: int) -> int:
    """Divides and rounds up. Triton's function of this name takes a microsecond on the host."""
    return -(-dividend // divisor)


def next_power_of_2(size: int) -> int:
    return 1 << (size - 1).bit_length()


def persistent_programs(tensor: Tensor, items: int, residents: int = 1) -> int:
    """The size of a grid with so many programs on each multiprocessor. With 0, each item has a program of its own."""
    return min(items, gpu_of(tensor).multiprocessors * residents) if residents else items


def on_device_of(tensor: Tensor) -> contextlib.AbstractContextManager[Any]:
    """Returns a context in which Triton launches on the device of `tensor`, and on that device's current stream."""
    if tensor.is_cuda:
        index = tensor.get_device()
        return _NO_SWITCH if index == torch._C._cuda_getDevice() else torch.cuda.device(index)
    if overrides.gpu is None and not triton.knobs.runtime.interpret:
        raise ValueError(f"the inputs must be on a CUDA device, not {tensor.device}, unless Triton is interpreting")
    return _NO_SWITCH


def on_supported_gpu(tensor: Tensor) -> contextlib.AbstractContextManager[Any]:
    """`on_device_of`, for kernels that need bfloat16 tensor cores and NVIDIA's compiler options."""
    # ROCm's cards report NVIDIA's capabilities: an MI200 would be taken for Hopper.
    if torch.version.hip and tensor.is_cuda:
        raise RuntimeError("kernelgate's kernels need an NVIDIA GPU, and don't run on ROCm")
    if (capability := gpu_of(tensor).capability) < 80:
        raise RuntimeError(f"kernelgate's kernels need sm_80 (Ampere) or later, but {tensor.device} is sm_{capability}")
    return on_device_of(tensor)


@contextlib.contextmanager
def alongside(tensor: Tensor, launch: Callable[[], None]) -> Iterator[None]:
    """Launches on a second stream, after the current one's earlier work and before whatever follows this block.

    The allocator knows nothing of that stream: `launch` must not allocate, and its tensors must outlive the block.
    """
    if not tensor.is_cuda:
        # As late as it may run on a GPU.
        yield
        launch()
        return
    current, second = torch.cuda.current_stream(tensor.device), torch.cuda.Stream(tensor.device)
    second.wait_stream(current)
    with torch.cuda.stream(second):
        launch()
    try:
        yield
    finally:
        current.wait_stream(second)


def check_tensors(**tensors: tuple[Tensor, int]) -> None:
    """Raises unless the tensors have their ranks, and share one device and one of bfloat16, float16 and float32.

    Args:
        tensors: `name=(tensor, rank)` for each argument to check.
    """
    first_name, dtype, device = "", None, None
    for name, (tensor, rank) in tensors.items():
        if not isinstance(tensor, Tensor):
            raise TypeError(f"{name} must be a tensor, not {type(tensor).__name__}")
        if tensor.dim() != rank:
            raise ValueError(f"{name} must have {rank} dimensions, not shape {tuple(tensor.shape)}")
        if tensor.dtype not in DTYPES:
            raise TypeError(f"{name} must be bfloat16, float16 or float32, not {tensor.dtype}")
        if not first_name:
            first_name, dtype, device = name, tensor.dtype, tensor.device
        elif tensor.dtype != dtype:
            raise TypeError(f"{name} is {tensor.dtype}, but {first_name} is {dtype}")
        elif tensor.device != device:
            raise ValueError(f"{name} is on {tensor.device}, but {first_name} is on {device}")


def check_alike(rank: int, q: Tensor, k: Tensor, v: Tensor) -> None:
    """`check_tensors` for the usual three, in a third of its time when they are right."""
    plain = type(q) is type(k) is type(v) is Tensor and q.dim() == k.dim() == v.dim() == rank
    if not (plain and q.dtype is k.dtype is v.dtype in DTYPES and q.device == k.device == v.device):
        check_tensors(q=(q, rank), k=(k, rank), v=(v, rank))


def check_head_dim(name: str, dim: int) -> None:
    if dim % 8 or not 8 <= dim <= 256:
        raise ValueError(f"the head dimension of {name} must be a multiple of 8 from 8 to 256, not {dim}")


def check_head_groups(query_heads: int, key_heads: int, name: str = "k") -> None:
    if query_heads % key_heads if key_heads else query_heads:
        raise ValueError(f"the {key_heads} heads of {name} must divide the {query_heads} heads of q")


def check_number(name: str, value: float) -> float:
    """Returns `value` as a float. Unless it is a finite number, raises an error about the argument `name`."""
    if isinstance(value, bool) or not isinstance(value, (int, float)):
        raise TypeError(f"{name} must be a number, not {type(value).__name__}")
    if not -math.inf < value < math.inf:
        raise ValueError(f"{name} must be finite, not {value}")
    return float(value)


def check_integer(name: str, value: int, least: int) -> None:
    if type(value) is not int and (isinstance(value, bool) or not isinstance(value, (int, torch.SymInt))):
        raise TypeError(f"{name} must be an int, not {type(value).__name__}")
    if value < least:
        raise ValueError(f"{name} must be at least {least}, not {value}")


def resolve_scale(scale: float | None, dim: int) -> float:
    return dim**-0.5 if scale is None else check_number("scale", scale)


def is_aligned(tensor: Tensor) -> bool:
    """Whether its rows are dense and start on 16-byte boundaries."""
    strides = tensor.stride()
    return strides[-1] == 1 and (tensor.data_ptr() | math.gcd(*strides[:-1]) * tensor.itemsize) % 16 == 0


def aligned(tensor: Tensor) -> Tensor:
    """Returns the tensor itself if it `is_aligned`, else a contiguous copy.

    Vector loads and TMA need such rows, and one layout spares a compilation for each unusual one.
    """
    return tensor if is_aligned(tensor) else tensor.clone(memory_format=torch.contiguous_format)


def forbid_backward(operator: Any, name: str) -> None:
    """Makes a backward pass through a forward-only custom operator raise, where it would drop gradients silently."""

    def backward(ctx: Any, *grads: Tensor) -> NoReturn:
        raise RuntimeError(f"{name} is forward only: it has no backward pass")

    operator.register_autograd(backward)
