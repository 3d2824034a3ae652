"""A test suite for GPU kernels: is it right, how fast is it, and did this change make either worse?

The names in `__all__` are the public API: see docs/api.md. They load on first use, since every pytest in the
environment imports this package, and most of them need torch.
"""

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from kernelgate.assertion import assert_correct
    from kernelgate.choices import Nearest, Threshold, TopK
    from kernelgate.domain import Domain, Maybe, OneOf, Several, Size
    from kernelgate.draw import Draw
    from kernelgate.errors import Fault, SetupError, Unsupported
    from kernelgate.expected import Expected, Rounding, Sample
    from kernelgate.recording.session import record
    from kernelgate.records import Record, Run
    from kernelgate.spec import Batch, Case, Impl, Input, Invalid, Output, Query, Spec, Work
    from kernelgate.standalone import check_kernel
    from kernelgate.trial import Call, Trial

__version__ = "0.2.0"

__all__ = [
    "Batch",
    "Call",
    "Case",
    "Domain",
    "Draw",
    "Expected",
    "Fault",
    "Impl",
    "Input",
    "Invalid",
    "Maybe",
    "Nearest",
    "OneOf",
    "Output",
    "Query",
    "Record",
    "Rounding",
    "Run",
    "Sample",
    "SetupError",
    "Several",
    "Size",
    "Spec",
    "Threshold",
    "TopK",
    "Trial",
    "Unsupported",
    "Work",
    "__version__",
    "assert_correct",
    "check_kernel",
    "record",
]

# Lightest first: a name is taken from the first of these that has it.
_PUBLIC_MODULES = (
    "errors",
    "records",
    "recording.session",
    "domain",
    "draw",
    "choices",
    "expected",
    "spec",
    "trial",
    "assertion",
    "standalone",
)

if not TYPE_CHECKING:

    def __getattr__(name: str) -> Any:
        for short in _PUBLIC_MODULES if name in __all__ else ():
            if hasattr(module := importlib.import_module(f"{__name__}.{short}"), name):
                return getattr(module, name)
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__})
