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
    """The case's id, or the name of a kernel's own test."""
    probe: bool = False


@dataclass(frozen=True)
class RunRequest:
    test: str
    mutant: Mutant | None = None
    """Without one, the kernels run as they are, and report each statement that they reach."""
    cpu_seconds: float = 0.0
    """The test counts as hung after this long. 0 leaves that to --hang-timeout."""


@dataclass
class Outcome:
    failure: Failure = ""
    message: str = ""
    seconds: float = 0.0
    """CPU time, which doesn't depend on what else the machine does."""
    reached: set[tuple[str, int]] = field(default_factory=set)
    """Files and lines."""
    launches: dict[str, bytes] = field(default_factory=dict)
    """The pickled launches that reached the mutant, by signature."""
