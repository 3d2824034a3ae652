"""Seeded random tensors, from which a spec builds a kernel's arguments."""

import math
import zlib
from collections.abc import Callable, Sequence

import torch
from torch import Tensor

# Smaller tensors are drawn on the host, so that a GPU failure can be studied on a CPU with the same numbers.
_DRAWN_ON_HOST = 2**21
_HOST = torch.device("cpu")
# PyTorch never gives pinned memory back.
_MOST_PINNED_BYTES = 2**25


def stable_seed(*parts: object) -> int:
    """A seed that depends on `parts` alone, whatever the process or the order of the tests."""
    return zlib.crc32("/".join(map(str, parts)).encode())


class Draw:
    """Makes tensors of one dtype on one device. On the meta device it costs nothing, which is how cases are sized."""

    def __init__(self, dtype: torch.dtype, device: torch.device | str, seed: int) -> None:
        self.dtype = dtype
        self.device = torch.device(device)
        self._seed = seed
        self._drawn = 0

    def normal(
        self, *shape: int, mean: float | Tensor = 0.0, std: float | Tensor = 1.0, dtype: torch.dtype | None = None
    ) -> Tensor:
        return self._random(torch.randn, shape, std, mean, dtype)

    def uniform(self, *shape: int, bound: float = 1.0, dtype: torch.dtype | None = None) -> Tensor:
        """Uniform in ±bound."""
        return self._random(torch.rand, shape, 2 * bound, -bound, dtype)

    def full(self, *shape: int, value: float, dtype: torch.dtype | None = None) -> Tensor:
        return torch.full(shape, value, dtype=dtype or self.dtype, device=self.device)

    def integers(self, *shape: int, low: int = 0, high: int, dtype: torch.dtype = torch.int64) -> Tensor:
        """Uniform from `low` to `high` − 1. Like those of `int32`, they keep their values beside meta tensors."""
        if high <= low and 0 not in shape:
            raise ValueError(f"there is no integer from low={low} up to high={high}, which is excluded")
        values = torch.randint(low, max(high, low + 1), shape, generator=self._generator(_HOST), device=_HOST)
        return self._sent(values.to(dtype))

    def permutation(self, count: int, dtype: torch.dtype = torch.int64) -> Tensor:
        """0 to `count` − 1 in a random order. Its first few are distinct indices, such as the pages of a cache."""
        return self._sent(torch.randperm(count, generator=self._generator(_HOST), device=_HOST).to(dtype))

    def int32(self, values: Sequence[int]) -> Tensor:
        """These keep their values even beside meta tensors, since the work of a case may depend on them."""
        return self._sent(torch.tensor(values, dtype=torch.int32, device=_HOST))

    def _sent(self, values: Tensor) -> Tensor:
        """Through pinned memory, since any other copy waits for the GPU, which other processes may be using."""
        if self.device.type == "cuda" and values.is_cpu and values.nbytes <= _MOST_PINNED_BYTES:
            return values.pin_memory().to(self.device, non_blocking=True)
        return values if self.device.type == "meta" else values.to(self.device)

    def _generator(self, device: torch.device) -> torch.Generator:
        self._drawn += 1
        return torch.Generator(device).manual_seed(stable_seed(self._seed, self._drawn))

    def _random(
        self,
        sampler: Callable[..., Tensor],
        shape: tuple[int, ...],
        factor: float | Tensor,
        offset: float | Tensor,
        dtype: torch.dtype | None,
    ) -> Tensor:
        dtype = dtype or self.dtype
        if self.device.type == "meta":
            self._drawn += 1
            return torch.empty(shape, device="meta", dtype=dtype)
        source = self.device if math.prod(shape) > _DRAWN_ON_HOST else _HOST
        pinned = source.type == "cpu" and self.device.type == "cuda"
        values = sampler(
            shape, generator=self._generator(source), device=source, dtype=torch.float32, pin_memory=pinned
        )
        values = self._sent(values).mul_(factor).add_(offset)
        if dtype.is_floating_point and dtype.itemsize == 1:
            # Beyond FP8's narrow range, a cast would give NaN or infinity.
            values.clamp_(torch.finfo(dtype).min, torch.finfo(dtype).max)
        return values.to(dtype)
