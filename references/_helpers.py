"""What the references share."""

from kernelgate.numerics.precision import Compiled, true_float32

__all__ = ["Compiled", "true_float32"]
