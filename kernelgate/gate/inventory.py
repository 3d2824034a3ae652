"""What a kernel's spec demands, as plain data that can be compared between trees."""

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
    cases: dict[str, Item]
    benchmarks: dict[str, Item]
    backends: dict[str, Item]
    """The public function first, then those that load here."""
    differentiable: bool
