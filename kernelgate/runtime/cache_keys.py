"""Makes a kernel's key in Triton's disk cache the same in every process.

Triton 3.6 adds the constants that a helper uses to its caller's key only if it has hashed that helper before. So the
key depends on which kernels the process called earlier, and another process often compiles the kernel again.
"""

import functools
from typing import Any

from triton.runtime.jit import DependenciesFinder


@functools.cache
def hash_helpers_first() -> None:
    if not (update := getattr(DependenciesFinder, "_update_hash", None)):
        return

    def update_after_hashing(finder: Any, helper: Any) -> None:
        _ = helper.cache_key
        update(finder, helper)

    DependenciesFinder._update_hash = update_after_hashing
