"""A sum that every thread agrees on."""

import triton
import triton.language as tl


@triton.jit
def sum_of_products(left: tl.tensor, right: tl.tensor, axis: tl.constexpr) -> tl.tensor:
    """Returns Σ left·right along an axis, which is kept. Use it where a thread may hold only one of the terms.

    The compiler would fuse each thread's own product with the first addition, so that their copies of the sum differ in
    the last bit, and then race to one place in shared memory. Adding zero rounds the product first.
    """
    return tl.sum(tl.fma(left, right, 0.0), axis, keep_dims=True)
