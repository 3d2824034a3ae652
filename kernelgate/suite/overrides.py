"""The switches through which checks steer launchers: always ours, even if a suite has a `_helpers.py` of its own."""

from kernelgate.kernels._helpers import SHARED_MEMORY, Gpu, Overrides, overrides

__all__ = ["SHARED_MEMORY", "Gpu", "Overrides", "overrides"]
