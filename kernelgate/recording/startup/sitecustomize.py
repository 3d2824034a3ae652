"""Starts the recorder in every Python of a recorded program, whose PYTHONPATH begins with this folder."""

import importlib.machinery
import importlib.util
import json
import os
import sys


def _run_the_hidden_sitecustomize() -> None:
    here = os.path.dirname(os.path.abspath(__file__))
    sys.path[:] = [entry for entry in sys.path if os.path.abspath(entry) != here]
    if importlib.machinery.PathFinder.find_spec(__name__):
        del sys.modules[__name__]
        importlib.import_module(__name__)


def _start(session: str) -> None:
    from pathlib import Path

    # The program may have an environment of its own, without kernelgate.
    if not importlib.util.find_spec("kernelgate"):
        found = importlib.util.spec_from_file_location("kernelgate", Path(__file__).parents[2] / "__init__.py")
        assert found is not None
        assert found.loader is not None
        sys.modules[found.name] = importlib.util.module_from_spec(found)
        found.loader.exec_module(sys.modules[found.name])
    from kernelgate.recording.watching import Watched, Watcher

    settings = json.loads(Path(session, "settings.json").read_bytes())
    Watcher(Path(session), settings["values"], [Watched(**each) for each in settings["named"]]).start()


try:
    _run_the_hidden_sitecustomize()
finally:
    if os.path.isdir(_session := os.environ.get("KERNELGATE_RECORDING", "")):
        _start(_session)
