"""Keeps the plugin from affecting a repository's other tests."""

import contextlib
import re
import sys
from collections.abc import Generator, Iterator
from pathlib import Path
from types import ModuleType

import pytest

from kernelgate import plugin, suite
from kernelgate.errors import SetupError
from kernelgate.plugin import settings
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


def uses_kernelgate(path: Path) -> bool:
    """Whether a test module, or the conftest.py beside it, imports kernelgate."""
    return any(
        file.is_file() and _IMPORTS_US.search(file.read_bytes()) for file in (path, path.with_name("conftest.py"))
    )


def _asks_for_us(config: pytest.Config) -> bool:
    if (
        settings.any_given(config)
        or config.option.pyargs
        or config.pluginmanager.has_plugin(f"{plugin.__name__}.bundled")
    ):
        return True
    here = config.invocation_params.dir
    asked = [(here / str(arg).partition("::")[0]).resolve() for arg in config.args]
    ignored = [(here / path).resolve() for path in config.option.ignore or ()]
    try:
        files = suite.kernel_files(root_of(config))
    except (SetupError, OSError):
        return True

    def modules() -> Iterator[Path]:
        yield from (file for file in files.values() if any(file.is_relative_to(path) for path in asked))
        for path in asked:
            yield from suite.test_modules(path) if path.is_dir() else [path]

    return any(
        suite.kernel_at(path, files) or uses_kernelgate(path)
        for path in modules()
        if not any(path.is_relative_to(other) for other in ignored)
    )


@pytest.hookimpl(wrapper=True, tryfirst=True)
def pytest_cmdline_main(config: pytest.Config) -> Generator[None, int, int]:
    """Unregisters most of the plugin if the run includes none of our tests."""
    config.stash[WANTED] = not (config.option.help or config.option.markers) and _asks_for_us(config)
    if not config.stash[WANTED]:
        for name in set(plugin.pytest_plugins) - set(_ALWAYS):
            config.pluginmanager.unregister(name=name)
    return (yield)


@pytest.hookimpl(wrapper=True)
def pytest_make_collect_report(
    collector: pytest.Collector,
) -> Generator[None, pytest.CollectReport, pytest.CollectReport]:
    """Lets a kernel's test module and another of the same name both load, by swapping their entry of sys.modules."""
    config, name = collector.config, collector.path.stem
    if CONTEXT in config.stash and isinstance(collector, pytest.Module) and name in sys.modules:
        ours, modules = collector.path.resolve(), config.stash.setdefault(_MODULES, {})
        holder = Path(getattr(sys.modules[name], "__file__", None) or ours).resolve()
        in_a_package = collector.path.with_name("__init__.py").exists()
        if holder != ours and not in_a_package and any(map(config.stash[CONTEXT].kernel_of, (holder, ours))):
            modules[holder] = sys.modules.pop(name)
            with contextlib.suppress(KeyError):
                sys.modules[name] = modules[ours]
            sys.path.insert(0, str(collector.path.parent))
    return (yield)
