"""Seeded random tensors, from which a spec builds a kernel's arguments."""

import math
import zlib
from collections.abc import Callable, Sequence

import torch
from torch import Tensor

# Smaller tensors are drawn on the host, so that a GPU failure can be studied on a CPU with the same numbers.
_DRAWN_ON_HOST = 2**21
_HOST = torch.device("cpu")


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
        return self._rounded(self._random(torch.randn, shape).mul_(std).add_(mean), dtype)

    def uniform(self, *shape: int, bound: float = 1.0, dtype: torch.dtype | None = None) -> Tensor:
        """Uniform in ±bound."""
        return self._rounded(self._random(torch.rand, shape).mul_(2 * bound).sub_(bound), dtype)

    def full(self, *shape: int, value: float, dtype: torch.dtype | None = None) -> Tensor:
        return torch.full(shape, value, dtype=dtype or self.dtype, device=self.device)

    def integers(self, *shape: int, low: int = 0, high: int, dtype: torch.dtype = torch.int64) -> Tensor:
        """Uniform from `low` to `high` − 1. Like those of `int32`, they keep their values beside meta tensors."""
        if high <= low and 0 not in shape:
            raise ValueError(f"there is no integer from low={low} up to high={high}, which is excluded")
        values = torch.randint(low, max(high, low + 1), shape, generator=self._generator(_HOST), device=_HOST)
        return values.to(self._integer_device, dtype)

    def permutation(self, count: int, dtype: torch.dtype = torch.int64) -> Tensor:
        """0 to `count` − 1 in a random order. Its first few are distinct indices, such as the pages of a cache."""
        return torch.randperm(count, generator=self._generator(_HOST), device=_HOST).to(self._integer_device, dtype)

    def int32(self, values: Sequence[int]) -> Tensor:
        """These keep their values even beside meta tensors, since the work of a case may depend on them."""
        return torch.tensor(values, dtype=torch.int32, device=self._integer_device)

    @property
    def _integer_device(self) -> torch.device:
        return _HOST if self.device.type == "meta" else self.device

    def _rounded(self, values: Tensor, dtype: torch.dtype | None) -> Tensor:
        dtype = dtype or self.dtype
        if dtype.is_floating_point and dtype.itemsize == 1:
            # Beyond FP8's narrow range, a cast would give NaN or infinity.
            values = values.clamp_(torch.finfo(dtype).min, torch.finfo(dtype).max)
        return values.to(dtype)

    def _generator(self, device: torch.device) -> torch.Generator:
        self._drawn += 1
        return torch.Generator(device).manual_seed(stable_seed(self._seed, self._drawn))

    def _random(self, sampler: Callable[..., Tensor], shape: tuple[int, ...]) -> Tensor:
        if self.device.type == "meta":
            self._drawn += 1
            return torch.empty(shape, device="meta", dtype=torch.float32)
        source = self.device if math.prod(shape) > _DRAWN_ON_HOST else _HOST
        values = sampler(shape, generator=self._generator(source), device=source, dtype=torch.float32)
        return values.to(self.device, non_blocking=True)
