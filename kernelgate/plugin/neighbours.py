"""Keeps the plugin from affecting a repository's other tests."""

import functools
import itertools
import re
import sys
from pathlib import Path
from types import ModuleType

import pytest

from kernelgate import plugin, suite
from kernelgate.errors import SetupError
from kernelgate.plugin import Wrapper, settings
from kernelgate.plugin.context import CONTEXT, root_of

GPU = "kernelgate_gpu"
"""The mark on each test of ours that needs a GPU. They also get `gpu`, unless the repository has its own."""
GPU_MARK_LINE = "gpu: needs a GPU, and is skipped without one"
WANTED = pytest.StashKey[bool]()
"""Whether the run includes a test that needs this plugin."""

_IMPORTS_US = re.compile(rb"^\s*(from|import) kernelgate\b", re.MULTILINE)
_ALWAYS = (__name__, settings.__name__, "kernelgate.plugin.options")
_MODULES = pytest.StashKey[dict[Path, ModuleType]]()


def gpu_mark_is_ours(config: pytest.Config) -> bool:
    return not any(re.match(r"\s*gpu\s*(\(|:|$)", line) for line in set(config.getini("markers")) - {GPU_MARK_LINE})


@functools.cache
def uses_kernelgate(path: Path) -> bool:
    """Whether a test module, or the conftest.py beside it, imports kernelgate."""
    files = filter(Path.is_file, (path, path.with_name("conftest.py")))
    return any(_IMPORTS_US.search(file.read_bytes()) for file in files)


def _asks_for_us(config: pytest.Config) -> bool:
    given = settings.Settings.of(config)
    if given.kernel or given.impl or given.dtype or given.case or given.cases or given.after or given.save_run:
        return True
    if config.option.pyargs or config.pluginmanager.has_plugin("kernelgate.plugin.bundled"):
        return True
    here = config.invocation_params.dir
    asked = [(here / str(arg).partition("::")[0]).resolve() for arg in config.args]
    ignored = [(here / path).resolve() for path in config.option.ignore or ()]
    try:
        files = suite.kernel_files(root_of(config))
    except (SetupError, OSError):
        return True
    specs = (file for file in files.values() if any(map(file.is_relative_to, asked)))
    modules = itertools.chain(specs, *(suite.test_modules(path) if path.is_dir() else [path] for path in asked))
    kept = (path for path in modules if not any(map(path.is_relative_to, ignored)))
    return any(suite.kernel_at(path, files) or uses_kernelgate(path) for path in kept)


@pytest.hookimpl(wrapper=True, tryfirst=True)
def pytest_cmdline_main(config: pytest.Config) -> Wrapper[int]:
    """Unregisters most of the plugin if the run includes none of our tests."""
    config.stash[WANTED] = not (config.option.help or config.option.markers) and _asks_for_us(config)
    if not config.stash[WANTED]:
        for name in set(plugin.pytest_plugins) - set(_ALWAYS):
            config.pluginmanager.unregister(name=name)
    return (yield)


@pytest.hookimpl(wrapper=True)
def pytest_make_collect_report(collector: pytest.Collector) -> Wrapper[pytest.CollectReport]:
    """Lets a kernel's test module and another of the same name both load, by swapping their entry of sys.modules."""
    config, name = collector.config, collector.path.stem
    if CONTEXT in config.stash and isinstance(collector, pytest.Module) and name in sys.modules:
        ours, modules = collector.path.resolve(), config.stash.setdefault(_MODULES, {})
        holder = Path(getattr(sys.modules[name], "__file__", None) or ours).resolve()
        in_a_package = collector.path.with_name("__init__.py").exists()
        if holder != ours and not in_a_package and any(map(config.stash[CONTEXT].kernel_of, (holder, ours))):
            modules[holder] = sys.modules.pop(name)
            if ours in modules:
                sys.modules[name] = modules[ours]
            sys.path.insert(0, str(collector.path.parent))
    return (yield)
