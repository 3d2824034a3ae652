"""Makes the interpreter faster by describing each type once.

Every operation builds the type and the shape of its result anew, which takes longer than its arithmetic.
"""

from collections.abc import Callable, Hashable
from typing import Any

import triton.language as tl


def share() -> None:
    """For a process that only interprets: Triton's compiler may edit a shape in place."""
    new_block = _remembering(tl.block_type.__init__)
    new_tensor = _remembering(tl.tensor.__init__)

    def block(self: Any, element_ty: Any, shape: Any) -> None:
        sizes = [size.value if type(size) is tl.constexpr else size for size in shape]
        # Whatever is unusual meets Triton's own checks each time: 16.0 equals 16, but is no size.
        usual = isinstance(element_ty, tl.dtype) and all(type(size) is int for size in sizes)
        new_block((element_ty.name, type(shape), *sizes) if usual else None, self, element_ty, shape)
        self.element_ty = element_ty

    def tensor(self: Any, handle: Any, type: Any) -> None:
        new_tensor(type.name if isinstance(type, tl.dtype) else None, self, None, type)
        self.handle, self.type, self.dtype = handle, type, type.scalar

    tl.block_type.__init__, tl.tensor.__init__ = block, tensor


def _remembering(initialise: Callable[..., None]) -> Callable[..., None]:
    """An object gets the attributes of the first that had its key. One without a key gets its own."""
    known: dict[Hashable, dict[str, Any]] = {}

    def initialise_once(key: Hashable, instance: Any, *args: Any) -> None:
        if key in known:
            vars(instance).update(known[key])
            return
        initialise(instance, *args)
        if key is not None:
            known[key] = dict(vars(instance))

    return initialise_once
