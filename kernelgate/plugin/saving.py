"""`--save-failures`: for each failed test, its tensors and a script that shows the fault without the suite."""

import functools
import inspect
import re
import string
import sys
from pathlib import Path

import pytest
import torch

from kernelgate import records
from kernelgate.draw import stable_seed
from kernelgate.errors import Fault, Unsupported
from kernelgate.numerics.transcript import Transcript
from kernelgate.plugin import Wrapper
from kernelgate.plugin.collection import TRIAL
from kernelgate.plugin.context import CONTEXT
from kernelgate.plugin.settings import Settings
from kernelgate.report import text
from kernelgate.runtime.counting import counting_launches
from kernelgate.suite import Location
from kernelgate.trial import Trial

_TEMPLATE = Path(__file__).parents[1] / "templates/failure.py.tmpl"
_SCRIPT, _TENSORS = "show_fault.py", "tensors.pt"
_HEADING = "# Written by kernelgate for "
_LONGEST_NAME = 120

_INTERPRETER = """\
# Without a GPU, Triton's interpreter stands in, which needs kernelgate's patches for bfloat16 and for autotuning.
importlib.import_module("kernelgate.runtime.loading").activate("cpu")"""


def pytest_configure(config: pytest.Config) -> None:
    if folder := _folder(config):
        try:
            records.probe_folder(folder)
        except OSError as error:
            raise pytest.UsageError(f"--save-failures {folder}: {error.strerror}") from None


def _folder(config: pytest.Config) -> Path | None:
    folder = Settings.of(config).save_failures
    return folder and config.invocation_params.dir / folder


@pytest.hookimpl(wrapper=True)
def pytest_runtest_call(item: pytest.Item) -> Wrapper[None]:
    if TRIAL not in item.stash or not (folder := _folder(item.config)) or item.config.option.benchmark_only:
        return (yield)
    trial = item.stash[TRIAL]
    trial.transcript = Transcript()
    try:
        with counting_launches() as launches:
            return (yield)
    except Unsupported:
        raise
    except Exception as error:
        outcome = _save(folder, trial, error, item.config.stash[CONTEXT].suite.location, bool(launches))
        if isinstance(error, Fault):
            error.args = (f"{error}\n{outcome}",)
        else:
            error.add_note(outcome)
        raise
    finally:
        trial.transcript = None


def _save(folder: Path, trial: Trial, error: Exception, where: Location, launched: bool) -> str:
    """Saves a failure in `folder`, and returns a line that says where, or why not."""
    transcript, test = trial.transcript, trial.record.test
    assert transcript is not None
    if transcript.obstacle or not transcript.lines:
        return f"not saved: {transcript.obstacle or 'this check calls the kernel in a way of its own'}"
    name = re.sub(r"[^\w.+-]+", "-", f"{trial.spec.name}-{test.partition('::')[2].removeprefix('test_')}").strip("-")
    folder = folder / f"{name[:_LONGEST_NAME]}-{stable_seed(test) % 2**16:04x}"
    try:
        if folder.exists() and any(folder.iterdir()) and not records.starts_with(folder / _SCRIPT, _HEADING):
            return f"not saved: {folder} holds other files"
        folder.mkdir(parents=True, exist_ok=True)
        (folder / _SCRIPT).write_text(_script(trial, transcript, error, where, launched), encoding="utf-8")
        torch.save(transcript.tensors, folder / _TENSORS)
    except (OSError, RuntimeError) as failure:
        # A RuntimeError comes from a GPU that the fault has made unusable.
        return f"not saved in {folder}: {str(failure).splitlines()[0]}"
    return f"saved: {folder / _SCRIPT}"


def _script(trial: Trial, transcript: Transcript, error: Exception, where: Location, launched: bool) -> str:
    loading = _loading(trial, where)
    if trial.device.type == "cpu" and launched:
        loading.insert(0, _INTERPRETER)
    ending = "The fault does not show."
    if isinstance(error, Fault) and not transcript.asserts:
        ending = "These were the calls. The fault above is no error in their values, so only the suite can see it."
    comment = text.plain(f"{_HEADING[2:]}{trial.record.test}, which failed so:\n\n{error}").splitlines()
    return string.Template(_TEMPLATE.read_text(encoding="utf-8")).substitute(
        comment="".join(f"# {line}".rstrip() + "\n" for line in comment),
        loading="\n".join(loading),
        device=repr(trial.device.type),
        calls="\n".join([*transcript.lines, *(["torch.cuda.synchronize()"] if trial.device.type == "cuda" else [])]),
        ending=repr(ending),
    )


def _loading(trial: Trial, where: Location) -> list[str]:
    """Lines that define `kernel`."""
    if location := trial.impl.location:
        source, _, name = location.rpartition(":")
        if not (file := Path(source).resolve()).is_file():
            return _importing(Path.cwd(), source, name)
        root = next(folder for folder in file.parents if not (folder / "__init__.py").exists())
        return _importing(root, ".".join(file.with_suffix("").relative_to(root).parts), name)
    given = trial.impl.function
    partial = given if isinstance(given, functools.partial) and not given.args else None
    function, keywords = (partial.func, partial.keywords) if partial else (given, {})
    module, name = sys.modules.get(getattr(function, "__module__", "")), getattr(function, "__name__", "")
    if module and getattr(module, name, None) is function and all(type(v) in (str, int) for v in keywords.values()):
        file = Path(inspect.getfile(module))
        if not module.__name__.startswith("kernelgate."):
            lines = _importing(file.parents[module.__name__.count(".")], module.__name__, name)
        else:
            # A suite's own kernels/ is a part of this package.
            lines = [
                f"package = importlib.import_module({module.__package__!r})",
                f"package.__path__ = [{str(file.parent)!r}, *package.__path__]",
                f"kernel = importlib.import_module({module.__name__!r}).{name}",
            ]
        bound = f'kernel = importlib.import_module("functools").partial(kernel, **{keywords!r})'
        return [*lines, bound] if keywords else lines
    place = f"Location(Path({str(where.root)!r}), Path({str(where.table_path)!r}))"
    return [
        "# Only the suite knows how this implementation is put together.",
        "from kernelgate.suite import Location, implementations",
        f"spec = {place}.load({trial.spec.name!r}).specs[{trial.spec.name!r}]",
        f"kernel = implementations.load(spec, {trial.impl.request!r}).function",
    ]


def _importing(folder: Path, module: str, name: str) -> list[str]:
    return [f"sys.path.insert(0, {str(folder)!r})", f"kernel = importlib.import_module({module!r}).{name}"]
