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
    """Returns a seed that depends on `parts` alone, whatever the process or the order of the tests."""
    return zlib.crc32("/".join(map(str, parts)).encode())


class Draw:
    """Makes seeded random tensors. A spec's `make_inputs` gets one as its first argument.

    Args:
        dtype: the dtype of floating-point tensors, unless a method is given another.
        device: where the tensors go. On "meta" they take no memory, but integers keep their values, on the host.
        seed: decides the values, together with the order of the calls.
    """

    def __init__(self, dtype: torch.dtype, device: torch.device | str, seed: int) -> None:
        self.dtype = dtype
        self.device = torch.device(device)
        self._seed = seed
        self._drawn = 0

    def normal(
        self, *shape: int, mean: float | Tensor = 0.0, std: float | Tensor = 1.0, dtype: torch.dtype | None = None
    ) -> Tensor:
        """Returns a tensor of `shape` and `dtype`, with normal values of that `mean` and standard deviation `std`."""
        return self._random(torch.randn, shape, std, mean, dtype)

    def uniform(self, *shape: int, bound: float = 1.0, dtype: torch.dtype | None = None) -> Tensor:
        """Returns a tensor of `shape` and `dtype`, with uniform values from −`bound` to `bound`."""
        return self._random(torch.rand, shape, 2 * bound, -bound, dtype)

    def full(self, *shape: int, value: float, dtype: torch.dtype | None = None) -> Tensor:
        """Returns a tensor of `shape` and `dtype` that is filled with `value`."""
        return torch.full(shape, value, dtype=dtype or self.dtype, device=self.device)

    def integers(self, *shape: int, low: int = 0, high: int, dtype: torch.dtype = torch.int64) -> Tensor:
        """Returns a tensor of `shape` and `dtype`, with uniform integers from `low` to `high` − 1."""
        if high <= low and 0 not in shape:
            raise ValueError(f"there is no integer from low={low} up to high={high}, which is excluded")
        values = torch.randint(low, max(high, low + 1), shape, generator=self._generator(_HOST), device=_HOST)
        return self._sent(values.to(dtype))

    def permutation(self, count: int, dtype: torch.dtype = torch.int64) -> Tensor:
        """Returns 0 to `count` − 1 in a random order, in `dtype`: distinct indices, such as the pages of a cache."""
        return self._sent(torch.randperm(count, generator=self._generator(_HOST), device=_HOST).to(dtype))

    def int32(self, values: Sequence[int]) -> Tensor:
        """Returns `values` as an int32 tensor."""
        return self._sent(torch.tensor(values, dtype=torch.int32, device=_HOST))

    def _sent(self, values: Tensor) -> Tensor:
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
        values = sampler(shape, generator=self._generator(source), device=source, dtype=torch.float32)
        values = self._sent(values).mul_(factor).add_(offset)
        if dtype.is_floating_point and dtype.itemsize == 1:
            # Beyond FP8's narrow range, a cast would give NaN or infinity.
            values.clamp_(torch.finfo(dtype).min, torch.finfo(dtype).max)
        return values.to(dtype)
