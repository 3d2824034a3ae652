"""What one process compiles, another finds on disk."""

import contextlib

import triton
import triton.language as tl

from kernelgate.isolation.sidecar import Sidecar
from kernelgate.runtime import cache_keys

HALF = tl.constexpr(0.5)


@triton.jit
def halved(x):
    return x * HALF


@triton.jit
def halve_kernel(x):
    tl.store(x, halved(tl.load(x)))


def keys():
    """In a process without the interpreter: before the helper has been hashed, and after."""
    cache_keys.hash_helpers_first()
    return [triton.jit(halve_kernel.fn).cache_key for _ in range(2)]


def test_a_kernels_key_doesnt_depend_on_what_was_called_before():
    with contextlib.closing(Sidecar(120)) as sidecar:
        first, later = sidecar.call(keys)
    assert first == later
