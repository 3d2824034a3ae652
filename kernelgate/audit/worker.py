"""The two processes that judge one mutant at a time. Both run in the copy of the suite, and see no GPU."""

import functools
import sys
import tempfile
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Literal

from kernelgate.audit.mutants import Mutant
from kernelgate.errors import Fault, SetupError
from kernelgate.isolation import runs
from kernelgate.isolation.pipes import Channel, Died
from kernelgate.isolation.sidecar import Sidecar
from kernelgate.isolation.trees import Tree

ALLCLOSE = "allclose"
"""The check that stands for a usual test: one regular shape, to within 1e-2."""
LEFT_OUT = ("loose", "opcheck", "torch_compile", "compiles")
"""These checks spend their time in torch.compile or in the compiler's back end."""

_COMPILER_SECONDS, _COMPILER_ATTEMPTS = 300, 2


@dataclass(frozen=True)
class Test:
    id: str
    kernel: str
    check: str
    case: str
    """The case's id, or the name of a kernel's own test."""
    probe: bool = False


@dataclass
class Outcome:
    failure: Literal["", "failed check", "exception", "crash", "hang"] = ""
    message: str = ""
    seconds: float = 0.0
    """CPU time, which doesn't depend on what else the machine does."""
    reached: dict[str, list[int]] = field(default_factory=dict)
    """Lines by file."""
    launches: dict[str, bytes] = field(default_factory=dict)
    """The pickled launches that reached the mutant, by signature."""
    imported: list[str] = field(default_factory=list)
    """The modules that the test's process has had to import."""


class Worker:
    def __init__(self, tree: Tree, kernels: Sequence[str], files: Sequence[str], scratch: str) -> None:
        self._tree, self._kernels, self._files, self._scratch = tree, list(kernels), list(files), scratch
        self._log = Path(tempfile.mkdtemp(dir=scratch), "pytest.log")
        options = ["-n0", "--tb=native", "-q", runs.option("device", "cpu")]
        options += [*(runs.option("kernel", kernel) for kernel in kernels), "-p", "kernelgate.isolation.unattended"]
        # Neither CUDA nor a pool of threads survives a fork.
        single = dict.fromkeys(("OMP_NUM_THREADS", "MKL_NUM_THREADS", "OPENBLAS_NUM_THREADS"), "1")
        with self._log.open("wb") as log:
            self._pytest = Channel.spawn(
                lambda pipe: tree.pytest("-p", "kernelgate.audit.server", f"--audit-pipe={pipe}", *options, "tests"),
                tree.environment() | single | {"CUDA_VISIBLE_DEVICES": ""},
                tree.root,
                log,
            )
        self._compiler = Sidecar(_COMPILER_SECONDS, tree)

    @functools.cached_property
    def tests(self) -> list[Test]:
        """The suite's tests, once pytest has collected them. Ask for them before any `run`."""
        return self._ask(self._files)

    def run(self, test: str, mutant: Mutant | None = None, cpu_seconds: float = 0) -> Outcome:
        """Runs the `test` with this id on `mutant`, or else on the kernels as they are, noting the lines reached.

        It counts as hung after `cpu_seconds`. 0 leaves that to --hang-timeout.
        """
        return self._ask((test, mutant, cpu_seconds))

    def refusal(self, mutant: Mutant, launches: list[bytes]) -> str:
        """Returns why `mutant` doesn't compile for one of these `launches`, or "" if the compiler doesn't refuse it.

        A compiler that dies or hangs has said nothing, since it may have been killed or starved. The mutant then stays
        in the score.
        """
        for _ in range(_COMPILER_ATTEMPTS):
            try:
                return self._compiler.call(_refusal, self._tree, self._kernels, self._scratch, mutant, launches)
            except Died as error:
                cause = str(error)
                if not self._pytest.open:
                    raise SetupError("the audit was stopped") from None
            except Fault as error:
                raise SetupError(f"can't ask the compiler about {mutant.name.function}:\n{error}") from None
        print(f"The compiler gave no answer on {mutant.name.id}, which stays in the score: {cause}", file=sys.stderr)
        return ""

    def close(self) -> None:
        self._pytest.close()
        self._compiler.close()

    def _ask(self, question: Any) -> Any:
        try:
            return self._pytest.ask(question)
        except Died as error:
            last_words = runs.tail(self._log).replace(str(self._tree.top), str(self._tree.origin))
            raise SetupError(f"pytest ended with status {error.status}:\n{last_words}") from None


def _refusal(tree: Tree, kernels: list[str], scratch: str, mutant: Mutant, launches: list[bytes]) -> str:
    """Runs in the sidecar, so that the audit's own process never imports torch."""
    from kernelgate.audit import frontend

    frontend.load(tree.root, tuple(kernels), scratch)
    return frontend.refusal(tree.root, mutant, launches)
