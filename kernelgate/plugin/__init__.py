"""The pytest plugin. A suite's conftest.py loads it with `pytest_plugins = ["kernelgate.plugin"]`.

Its parts are below. pytest calls the hooks of later parts first, and their wrappers are the outer ones, unless a hook
says `tryfirst` or `trylast`. Around one test, from the outside in: `crash_recovery` watches for hangs, `saving` keeps a
failure's tensors, `recording` turns a declined call into a skip, and `replay` repeats a test that passes alone.

The other modules have no place in the list: `context` holds what a process knows, `watchdog` is the hang timer,
`frames` trims tracebacks, and only `kernelgate run` loads `bundled`.
"""

from collections.abc import Generator
from typing import TypeVar

_Result = TypeVar("_Result")
Wrapper = Generator[None, _Result, _Result]
"""The type of a hook wrapper: its `yield` runs the other hooks and gives their result, which it then returns."""

pytest_plugins = [
    # These three stay when a run includes none of our tests.
    "kernelgate.plugin.settings",  # the spellings and values of our options
    "kernelgate.plugin.options",  # declares them, and loads the suite before any other part is configured
    "kernelgate.plugin.neighbours",  # turns the rest off if they aren't needed
    "kernelgate.plugin.workers",  # starts and replaces xdist's workers
    "kernelgate.plugin.collection",  # turns each SPEC into tests, and provides `trial`
    "kernelgate.plugin.recording",  # gives each test a record and a rerun command
    "kernelgate.plugin.failures",  # prints failures by cause
    "kernelgate.plugin.crash_recovery",  # turns a crash or a hang into one failed test
    "kernelgate.plugin.gpu_lock",  # shares the GPU's memory
    "kernelgate.plugin.replay",  # notes which tests ran earlier in a process, and repeats them for --after
    "kernelgate.plugin.benchmarks",  # --benchmark-only
    "kernelgate.plugin.baselines",  # --benchmark-save and --benchmark-compare
    "kernelgate.plugin.search",  # --case and --calling, and the search's reports
    "kernelgate.plugin.saving",  # --save-failures
    "kernelgate.plugin.warming",  # compiles ahead on spare cores
    "kernelgate.plugin.summary",  # the header, the summary, the exit status and --save-run
    "kernelgate.plugin.cases",  # --cases, which must be configured before the summary is
]
