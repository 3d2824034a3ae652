"""The two processes that judge one mutant at a time. Both run in the copy of the suite, and see no GPU."""

import functools
import sys
import tempfile
from collections.abc import Sequence
from typing import Any

from kernelgate.audit.messages import Outcome, RunRequest, Test
from kernelgate.audit.mutants import Mutant
from kernelgate.errors import Fault, SetupError
from kernelgate.isolation import runs
from kernelgate.isolation.pipes import Channel, Died
from kernelgate.isolation.sidecar import Sidecar
from kernelgate.isolation.trees import Tree

_COMPILER_SECONDS, _COMPILER_ATTEMPTS = 300, 2
_LOG_LINES = 20


class Worker:
    def __init__(self, tree: Tree, kernels: Sequence[str], files: Sequence[str], scratch: str) -> None:
        self._tree, self._kernels, self._scratch = tree, list(kernels), scratch
        self._log = tempfile.TemporaryFile(dir=scratch)  # noqa: SIM115
        options = ["-n0", "--tb=native", "-q", runs.option("device", "cpu")]
        options += [*(runs.option("kernel", kernel) for kernel in kernels), "-p", "kernelgate.isolation.unattended"]
        # Neither CUDA nor a pool of threads survives a fork.
        single = dict.fromkeys(("OMP_NUM_THREADS", "MKL_NUM_THREADS", "OPENBLAS_NUM_THREADS"), "1")
        self._pytest = Channel.spawn(
            lambda pipe: tree.pytest("-p", "kernelgate.audit.server", f"--audit-pipe={pipe}", *options, "tests"),
            tree.environment() | single | {"CUDA_VISIBLE_DEVICES": ""},
            tree.root,
            self._log,
        )
        self._files = list(files)
        self._compiler = Sidecar(_COMPILER_SECONDS, tree)

    @functools.cached_property
    def tests(self) -> list[Test]:
        """The suite's tests, once pytest has collected them. Ask for them before any `run`."""
        return self._ask(self._files)

    def run(self, request: RunRequest) -> Outcome:
        return self._ask(request)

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
            self._log.seek(0)
            last_words = "\n".join(self._log.read().decode(errors="replace").strip().splitlines()[-_LOG_LINES:])
            last_words = last_words.replace(str(self._tree.top), str(self._tree.origin))
            raise SetupError(f"pytest ended with status {error.status}:\n{last_words}") from None


def _refusal(tree: Tree, kernels: list[str], scratch: str, mutant: Mutant, launches: list[bytes]) -> str:
    """Runs in the sidecar, so that the audit's own process never imports torch."""
    from kernelgate.audit import frontend

    frontend.load(tree.root, tuple(kernels), scratch)
    return frontend.refusal(tree.root, mutant, launches)
