"""The two processes behind one job of the audit. Both run in the copy of the suite, and see no GPU."""

import contextlib
import functools
import os
import signal
import subprocess
import tempfile
from collections.abc import Sequence
from multiprocessing.connection import Pipe
from typing import Any

from kernelgate.audit.messages import Job, Outcome, Test
from kernelgate.audit.mutants import Mutant
from kernelgate.errors import Fault, SetupError
from kernelgate.isolation.sidecar import Died, Sidecar
from kernelgate.isolation.trees import Tree

_COMPILER_SECONDS = 300
_LOG_LINES = 20


class Worker:
    def __init__(self, tree: Tree, kernels: Sequence[str], files: Sequence[str], scratch: str) -> None:
        self._tree, self._kernels, self._scratch = tree, list(kernels), scratch
        self._log = tempfile.TemporaryFile(dir=scratch)  # noqa: SIM115
        self._pipe, theirs = Pipe()
        options = ["-n0", "--device=cpu", "--tb=native", "-q", *(f"--kernel={kernel}" for kernel in kernels)]
        # Neither CUDA nor a pool of threads survives a fork.
        single = dict.fromkeys(("OMP_NUM_THREADS", "MKL_NUM_THREADS", "OPENBLAS_NUM_THREADS"), "1")
        with theirs:
            self._process = subprocess.Popen(
                tree.pytest("-p", "kernelgate.audit.server", f"--audit-pipe={theirs.fileno()}", *options, "tests"),
                cwd=tree.root,
                env=tree.environment() | single | {"CUDA_VISIBLE_DEVICES": "", "TMPDIR": scratch},
                stdin=subprocess.DEVNULL,
                stdout=self._log,
                stderr=subprocess.STDOUT,
                pass_fds=[theirs.fileno()],
                start_new_session=True,
            )
        self._files = list(files)
        self._compiler = Sidecar(_COMPILER_SECONDS, tree)

    @functools.cached_property
    def tests(self) -> list[Test]:
        """The first thing to ask for. It waits until pytest has collected them."""
        return self._ask(self._files)

    def run(self, job: Job) -> Outcome:
        return self._ask(job)

    def refusal(self, mutant: Mutant, launches: list[bytes]) -> str:
        """Why the mutant doesn't compile for one of these launches, if it doesn't."""
        try:
            return self._compiler.call(_refusal, self._tree, self._kernels, self._scratch, mutant, launches)
        except Died as error:
            return f"the compiler failed: {error}"
        except Fault as error:
            raise SetupError(f"can't ask the compiler about {mutant.name.function}:\n{error}") from None

    def close(self) -> None:
        with contextlib.suppress(ProcessLookupError):
            os.killpg(self._process.pid, signal.SIGKILL)
        self._process.wait()
        self._compiler.close()

    def _ask(self, question: Any) -> Any:
        try:
            self._pipe.send(question)
            return self._pipe.recv()
        except (EOFError, ConnectionError):
            status = self._process.wait()
            self._log.seek(0)
            last_words = "\n".join(self._log.read().decode(errors="replace").strip().splitlines()[-_LOG_LINES:])
            last_words = last_words.replace(str(self._tree.top), str(self._tree.origin))
            raise SetupError(f"pytest ended with status {status}:\n{last_words}") from None


def _refusal(tree: Tree, kernels: list[str], scratch: str, mutant: Mutant, launches: list[bytes]) -> str:
    """Runs in the sidecar, so that the audit's own process never imports torch."""
    from kernelgate.audit import frontend

    frontend.load(tree.root, tuple(kernels), scratch)
    return frontend.refusal(tree.root, mutant, launches)
