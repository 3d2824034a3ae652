"""Only the compiler's own word takes a mutant out of the score."""

import contextlib
import os
import signal
import time

import pytest

from kernelgate.audit import mutants, worker
from kernelgate.isolation import trees
from kernelgate.isolation.sidecar import Sidecar

from ._audited import FILES, write_suite


def killed(*_):
    os.kill(os.getpid(), signal.SIGKILL)


def hung(*_):
    time.sleep(600)


def refusing(*_):
    return "a type changes in the loop"


@pytest.mark.parametrize(
    ("compiler", "seconds", "refusal", "warning"),
    [(killed, 60, "", "died: Killed"), (hung, 1, "", "no result after"), (refusing, 60, refusing(), "")],
)
def test_a_compiler_that_gives_no_answer_has_not_refused(
    tmp_path, monkeypatch, capsys, compiler, seconds, refusal, warning
):
    monkeypatch.setattr(worker, "_refusal", compiler)
    monkeypatch.setattr(worker, "Sidecar", lambda *_: Sidecar(seconds))
    (tmp_path / "suite").mkdir()
    tree = trees.Tree(*[write_suite(tmp_path.resolve() / "suite")] * 3)
    mutant, *_ = mutants.mutants_of("kernels/row_parts.py", FILES["kernels/row_parts.py"])
    with contextlib.closing(worker.Worker(tree, ["row_sum"], [], str(tmp_path))) as asking:
        assert asking.refusal(mutant, []) == refusal
    said = capsys.readouterr().err
    assert warning in said
    assert ("stays in the score" in said) == bool(warning)
