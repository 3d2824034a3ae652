"""The plain data that passes between the gate and each tree's process."""

from dataclasses import dataclass, field

SMALL, STRICT = "run on a CPU (gpu_only)", "given the strict check (many_programs)"
RUNS_ON_A_CPU = frozenset([SMALL, STRICT])


@dataclass(frozen=True)
class Item:
    """A case, a benchmark or a back end."""

    demands: frozenset[str] = frozenset()
    """Whatever makes it test more, each as the words that follow "it is no longer"."""
    params: dict[str, str] = field(default_factory=dict)
    shapes: dict[str, tuple[int, ...]] = field(default_factory=dict)
    dtypes: tuple[str, ...] = ()

    def is_same_problem(self, other: "Item") -> bool:
        """`make_inputs` may gain an argument, but not resize one."""
        resized = any(other.shapes.get(name, shape) != shape for name, shape in self.shapes.items())
        return self.params == other.params and not resized


@dataclass(frozen=True)
class Inventory:
    """What a kernel's spec demands."""

    cases: dict[str, Item]
    benchmarks: dict[str, Item]
    backends: dict[str, Item]
    """The public function first, then those that load here."""
    differentiable: bool
    contract: Item | None = None
    """What its declarations demand. This field and the next two are missing from what the first release sends."""
    waivers: tuple[tuple[str, str], ...] = ()
    """What is waived, and why."""
    has_domain: bool = False


@dataclass(frozen=True)
class Machine:
    device: str
    """cuda or cpu"""
    environment: dict[str, str]
    free_bytes: int = 0
    """Of the GPU."""


@dataclass(frozen=True)
class Problem:
    kernel: str
    case: str
    dtype: str
    impl: str = ""
    """By default, the public function."""


@dataclass(frozen=True)
class Estimate:
    """A first look at a call."""

    seconds: float
    host_seconds: float
    peak_bytes: int
    times_host: bool = False
    """Whether that side has `bench:host_block`. The first release sends no such field."""


# Pickle sends a class by name, and every release knows this one.
Glance = Estimate
Estimate.__qualname__ = "Glance"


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
