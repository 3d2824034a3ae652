"""The plain data that passes between the gate and each tree's process."""

from dataclasses import dataclass, field

PROTOCOL = 1
"""Raise it when a tree with the previous kernelgate could no longer answer: see `worker`, `bench` and `witness`."""

PROBE, SMALL, STRICT = "a probe", "run on a CPU (gpu_only)", "given the strict check (many_programs)"


@dataclass(frozen=True)
class Coverage:
    """What a case, a benchmark, a back end or a spec's declarations test."""

    demands: frozenset[str] = frozenset()
    """Whatever makes it test more, each as the words that follow "it is no longer"."""
    params: dict[str, str] = field(default_factory=dict)
    shapes: dict[str, tuple[int, ...]] = field(default_factory=dict)
    dtypes: tuple[str, ...] = ()
    defaults: dict[str, str] = field(default_factory=dict)
    """The value of each parameter that a case may leave out."""

    def differences(self, head: "Coverage") -> list[str]:
        """How `head` poses another problem. It may gain a tensor, and spell out a parameter's default."""
        old = {name: (head.defaults | self.defaults).get(name, "unset") for name in head.params} | self.params
        new = dict.fromkeys(old, "unset") | head.params
        before, after = (old, new) if old != new else (self.shapes, self.shapes | head.shapes)
        return [f"{name} from {before[name]} to {after[name]}" for name in before if before[name] != after[name]]


@dataclass(frozen=True)
class Inventory:
    """What a kernel's spec demands."""

    cases: dict[str, Coverage]
    benchmarks: dict[str, Coverage] = field(default_factory=dict)
    backends: dict[str, Coverage] = field(default_factory=dict)
    """The public function first, then those that load here."""
    contract: Coverage = field(default_factory=Coverage)
    differentiable: bool = False
    outputs: frozenset[str] = frozenset()
    """With the gradients, in lower case."""
    waivers: dict[str, str] = field(default_factory=dict)
    """The reasons, by "CHECK" or "CHECK on BACKEND"."""
    domain: bytes = b""
    """A `domains.Outline`. It stays pickled, since the gate's own process imports no torch and no user's module."""

    @property
    def parts(self) -> dict[str, Coverage]:
        """By the names that the reports give them."""
        kinds = {"case": self.cases, "benchmark": self.benchmarks, "back end": self.backends}
        named = {f"{kind} {name}": part for kind, parts in kinds.items() for name, part in parts.items()}
        return named | {"the spec": self.contract}


@dataclass(frozen=True)
class Machine:
    device: str
    """cuda or cpu"""
    environment: dict[str, str]
    free_bytes: int = 0
    """Of the GPU."""


@dataclass(frozen=True)
class BenchmarkId:
    """What is to be measured. Without an `impl`, it is the public function."""

    kernel: str
    case: str
    dtype: str
    impl: str = ""
    pickled_case: bytes = b""
    """A case from a recording, which no spec lists."""


@dataclass(frozen=True)
class Estimate:
    """A call's rough times, and its peak memory."""

    seconds: float
    host_seconds: float
    peak_bytes: int


@dataclass(frozen=True)
class Pace:
    """How both sides take a block of samples."""

    samples: int
    host_seconds: float
    """The stopwatch idles the GPU for a time that depends on this, and a GPU that idles longer runs faster."""
    afresh: bool
    """On newly allocated tensors, and after one sample that is thrown away."""
    spin: int | None = None
    """The self-test's planted slowdown: cycles for which the GPU spins after the call."""
