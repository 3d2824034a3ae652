"""Seeded random tensors, from which a spec builds a kernel's arguments."""

import math
import zlib
from collections.abc import Callable, Sequence

import torch
from torch import Tensor

# Smaller tensors are drawn on the host, so that a GPU failure can be studied on a CPU with the same numbers.
_DRAWN_ON_HOST = 2**21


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

    def normal(self, *shape: int, mean: float | Tensor = 0.0, std: float | Tensor = 1.0) -> Tensor:
        return self._random(torch.randn, shape).mul_(std).add_(mean).to(self.dtype)

    def uniform(self, *shape: int, bound: float = 1.0) -> Tensor:
        """Uniform in ±bound."""
        return self._random(torch.rand, shape).mul_(2 * bound).sub_(bound).to(self.dtype)

    def full(self, *shape: int, value: float) -> Tensor:
        return torch.full(shape, value, dtype=self.dtype, device=self.device)

    def int32(self, values: Sequence[int]) -> Tensor:
        """These keep their values even beside meta tensors, since the work of a case may depend on them."""
        return torch.tensor(values, dtype=torch.int32, device="cpu" if self.device.type == "meta" else self.device)

    def _random(self, sampler: Callable[..., Tensor], shape: tuple[int, ...]) -> Tensor:
        self._drawn += 1
        if self.device.type == "meta":
            return torch.empty(shape, device="meta", dtype=torch.float32)
        source = self.device if math.prod(shape) > _DRAWN_ON_HOST else torch.device("cpu")
        generator = torch.Generator(source).manual_seed(stable_seed(self._seed, self._drawn))
        return sampler(shape, generator=generator, device=source, dtype=torch.float32).to(self.device)
