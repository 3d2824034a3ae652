"""What the audit and its pytest process say to each other."""

from dataclasses import dataclass, field
from typing import Literal

from kernelgate.audit.mutants import Mutant

ALLCLOSE = "allclose"
"""The check that stands for a usual test: one regular shape, to within 1e-2."""
LEFT_OUT = ("loose", "opcheck", "torch_compile", "compiles")
"""These checks spend their time in torch.compile or in the compiler's back end."""

Failure = Literal["", "failed check", "exception", "crash", "hang"]


@dataclass(frozen=True)
class Test:
    id: str
    kernel: str
    check: str
    case: str
    """Its id, or for a kernel's own test the name of that."""
    probe: bool = False


@dataclass(frozen=True)
class Job:
    test: str
    mutant: Mutant | None = None
    """Without one, the kernels run as they are, and report each statement that they reach."""
    cpu_seconds: float = 0.0
    """After which the test counts as hung. 0 leaves that to --hang-timeout."""


@dataclass
class Outcome:
    failure: Failure = ""
    message: str = ""
    seconds: float = 0.0
    """Of CPU time, which doesn't depend on what else the machine does."""
    reached: set[tuple[str, int]] = field(default_factory=set)
    """Files and lines."""
    launches: dict[str, bytes] = field(default_factory=dict)
    """Those that reached the mutant, packed, by signature."""
