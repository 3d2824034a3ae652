"""The manual's way from recording SmolLM2 to a fault works as it stands."""

import re
import shlex
import sys

import pytest

from ._recorded import kernelgate
from .running import ROOT

PAGE = (ROOT / "docs/recording.md").read_text()


def test_smollm2s_shapes_show_a_fault_that_the_suites_own_cases_dont(tmp_path, interpreter_only):
    transformers = pytest.importorskip("transformers")
    try:
        transformers.AutoConfig.from_pretrained(re.search(r'name = "(.*)"', PAGE)[1])
    except OSError as error:
        pytest.skip(f"the model can't be downloaded: {str(error).splitlines()[0]}")
    for name, source in re.findall(r"This `(\w+\.py)`.*?```python\n(.*?)```", PAGE, re.DOTALL):
        (tmp_path / name).write_text(source)

    statuses = []
    for command, shown in re.findall(r"^\$ kernelgate (.*)\n((?:[^$`].*\n)+)", PAGE, re.MULTILINE):
        words = [sys.executable if word == "python" else word for word in shlex.split(command)]
        status, output = kernelgate(tmp_path, *words)
        statuses.append(status)
        for line in shown.splitlines():
            assert re.search(f"^{re.escape(line).replace('…', '.*')}$", output, re.MULTILINE), output
    assert statuses == [0, 0, 1]

    (tmp_path / "mine.py").write_text((tmp_path / "mine.py").read_text().replace("64): 4", "64): 3"))
    status, output = kernelgate(tmp_path, *words)
    assert (status, " 4 passed" in output) == (0, True), output
