"""Fills two gaps in Triton's interpreter that public kernels meet."""

import os
import sys


def supply():
    """Defines libdevice's functions, which return None there. Call it before a module imports them by name."""
    if os.environ.get("TRITON_INTERPRET") != "1":
        return
    import numpy as np
    import triton.language as tl
    from triton.language.extra import libdevice
    from triton.runtime.interpreter import TensorHandle

    def elementwise(function):
        def interpreted(*operands):
            values = function(*(x.to(tl.float32).handle.data if isinstance(x, tl.tensor) else x for x in operands))
            like = operands[0].to(tl.float32)
            return tl.tensor(TensorHandle(values.astype(np.float32), tl.float32), like.type)

        return interpreted

    functions = {"tanh": np.tanh, "expm1": np.expm1, "log1p": np.log1p, "pow": np.power, "exp": np.exp, "log": np.log}
    for name, function in (functions | {"rsqrt": lambda x: 1 / np.sqrt(x)}).items():
        setattr(libdevice, name, elementwise(function))


def bind_late(name):
    """The interpreter replaces `tl`'s functions at each launch, which misses FLA's own names for them."""
    import triton.language as tl

    for module in [module for path, module in sys.modules.items() if path.startswith("fla.")]:
        if vars(module).get(name) is getattr(tl, name):
            setattr(module, name, lambda *args, **kwargs: getattr(tl, name)(*args, **kwargs))
