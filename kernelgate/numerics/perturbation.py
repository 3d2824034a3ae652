"""Default magnitudes for any operation, from how much its results move when its inputs are nudged.

M² = f(x)² + the mean of ((f(x·(1 ± h)) − f(x)) / h)² over random signs.
"""

import torch
from torch import Tensor

from kernelgate.expected import Expected
from kernelgate.numerics.calling import call_with_gradients, floats, map_floats
from kernelgate.spec import Query, Spec

_DRAWS = 16
_STEP = 2.0**-10


def expected_by_perturbation(spec: Spec, query: Query) -> dict[str, Expected]:
    tensors = floats(query.args).values()
    generator = torch.Generator(next(iter(tensors)).device).manual_seed(query.seed)

    def nudged(tensor: Tensor) -> Tensor:
        signs = torch.randint(2, tensor.shape, generator=generator, device=tensor.device) * 2 - 1
        return tensor.double() * (1 + _STEP * signs.double())

    # Float64 keeps the reference's own noise, which is divided by h, out of the magnitudes.
    values = call_with_gradients(
        spec, spec.reference, map_floats(query.args, Tensor.double), map_floats(query.grads, Tensor.double)
    )
    squares = {name: value.double().square() for name, value in values.items()}
    for _ in range(_DRAWS):
        moved = call_with_gradients(
            spec, spec.reference, map_floats(query.args, nudged), map_floats(query.grads, nudged)
        )
        for name, value in values.items():
            squares[name] += ((moved[name] - value) / _STEP).square() / _DRAWS
    terms = max((size for tensor in tensors for size in tensor.shape), default=1)
    return {name: Expected(value, squares[name].sqrt(), terms) for name, value in values.items()}
