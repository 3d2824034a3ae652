"""Imports torch with the garbage collector paused, which saves each process a quarter of that time."""

import gc
import sys

if "torch" not in sys.modules and gc.isenabled():
    gc.disable()
    try:
        import torch  # noqa: F401
    finally:
        # Modules live to the end, so later collections needn't look at them either.
        gc.freeze()
        gc.enable()
