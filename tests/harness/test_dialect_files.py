"""How `--impl` finds a function's dialect, and imports a fork's file without the package around it."""

import importlib
import subprocess
import sys
from pathlib import Path

import pytest

from kernelgate.errors import SetupError
from kernelgate.suite import implementations, signatures
from kernelgate.suite.engines import UnknownToStandIn

from ..dialects import sglang, vllm
from . import their_kernels
from .running import saved_run

OPS = "vllm/v1/attention/ops"
FORK = f"""
import vllm.envs as envs
from vllm.logger import init_logger
from vllm.platforms import current_platform
from vllm.triton_utils import tl, triton
from vllm.v1.attention.ops.helpers import ORIGIN
from {their_kernels.__name__} import unified_attention

init_logger(__name__).debug_once("imported")
INVARIANT = envs.VLLM_BATCH_INVARIANT

def later():
    from . import helpers
    return helpers.ORIGIN
"""
HEAVY = "raise RuntimeError('the whole engine')"


def write(root, files):
    for name, text in files.items():
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_text(text)
    return root / next(iter(files))


def checkout(root, origin):
    packages = {f"{folder}/__init__.py": HEAVY for folder in ("vllm", "vllm/v1", "vllm/platforms", OPS)}
    return write(
        root, {f"{OPS}/triton_unified_attention.py": FORK, f"{OPS}/helpers.py": f"ORIGIN = {origin!r}", **packages}
    )


@pytest.fixture
def site(tmp_path, monkeypatch):
    """A folder for installed packages, which hides any real vLLM."""
    write(tmp_path / "site", {"vllm/__init__.py": HEAVY})
    monkeypatch.syspath_prepend(tmp_path / "site")
    return tmp_path / "site"


@pytest.fixture
def paged(context):
    return context.suite.specs["paged_attention"]


def test_a_checkout_imports_without_its_packages_and_names_its_stand_ins(paged, tmp_path, site):
    impl = implementations.load(paged, f"{checkout(tmp_path / 'fork', 'fork')}:unified_attention")
    assert "dialect vllm; stand-ins for vllm.envs, vllm.logger, vllm.platforms, vllm.triton_utils; " in impl.remark
    assert "vllm" not in sys.modules


def test_a_fork_and_the_installed_copy_each_get_their_own_helpers(tmp_path, site):
    checkout(site, "installed")
    fork, _ = vllm.PACKAGE.import_file(checkout(tmp_path / "fork", "fork"))
    installed = vllm.PACKAGE.import_installed("vllm.v1.attention.ops.triton_unified_attention")
    assert (fork.ORIGIN, fork.later(), installed.ORIGIN, installed.later()) == ("fork", "fork", *["installed"] * 2)


@pytest.mark.parametrize("beside", [True, False])
def test_a_lone_file_prefers_the_helpers_beside_it(tmp_path, site, beside):
    checkout(site, "installed")
    files = {"mine.py": FORK} | ({"helpers.py": "ORIGIN = 'mine'"} if beside else {})
    module, remark = vllm.PACKAGE.import_file(write(tmp_path, files))
    assert module.ORIGIN == module.later() == ("mine" if beside else "installed")
    assert remark.endswith("imported helpers.py" if beside else str(site / OPS / "helpers.py"))


def test_a_lone_file_without_its_helpers_says_what_to_copy(paged, tmp_path, site):
    with pytest.raises(SetupError, match=r"mine.py:6: .* Copy its file beside yours"):
        implementations.load(paged, f"{write(tmp_path, {'mine.py': FORK})}:unified_attention")


def test_a_neighbour_by_its_bare_name_gets_the_stand_ins_too(tmp_path, site):
    files = {"mine.py": "import vllm\nfrom my_tiles import tl", "my_tiles.py": "from vllm.triton_utils import tl"}
    assert vllm.PACKAGE.import_file(write(tmp_path, files))[0].tl is importlib.import_module("triton.language")


def test_the_checkouts_own_settings_come_before_a_stand_in(tmp_path, site):
    path = checkout(tmp_path / "fork", "fork")
    write(tmp_path / "fork", {"vllm/envs.py": "VLLM_BATCH_INVARIANT = 'theirs'"})
    assert vllm.PACKAGE.import_file(path)[0].INVARIANT == "theirs"


@pytest.mark.parametrize(
    ("package", "source"),
    [
        (vllm, "from vllm.platforms import current_platform as p\nFAST = getattr(p, 'is_fast', False)"),
        (vllm, "import vllm.envs\nFAST = hasattr(vllm.envs, 'is_fast')"),
        (sglang, "try:\n    from sglang.srt.utils import is_fast\nexcept ImportError:\n    is_fast = None"),
    ],
)
def test_a_stand_in_never_lets_a_file_take_another_path(tmp_path, site, package, source):
    with pytest.raises(UnknownToStandIn, match=r"no `is_fast`.*MODULE:FUNCTION"):
        package.PACKAGE.import_file(write(tmp_path, {"mine.py": source}))


def test_an_optional_module_that_is_absent_is_named(tmp_path, site):
    source = "try:\n    from vllm.fast import go\nexcept ImportError:\n    go = None"
    assert vllm.PACKAGE.import_file(write(tmp_path, {"mine.py": source}))[1] == "did without vllm.fast"


def test_a_member_of_a_package_comes_from_its_init(tmp_path, site):
    write(site, {"vllm/utils/__init__.py": "from .numbers import *", "vllm/utils/numbers.py": "TILE = 32"})
    assert vllm.PACKAGE.import_file(write(tmp_path, {"mine.py": "from vllm.utils import TILE"}))[0].TILE == 32


@pytest.mark.parametrize(
    ("kernel", "mock", "name", "dialect"),
    [
        ("packed_attention", "fa2_varlen", "flash_attn_varlen_func", "fa2"),
        ("packed_attention", "fa3_varlen", "flash_attn_varlen_func", "fa3"),
        ("packed_attention", "fa4_varlen", "flash_attn_varlen_func", "fa4"),
        ("packed_attention", "vllm_flash_varlen", "flash_attn_varlen_func", "vllm-fa3"),
        ("paged_attention", "fa2_kvcache", "flash_attn_with_kvcache", "fa2-kvcache"),
        ("paged_attention", "fa3_kvcache", "flash_attn_with_kvcache", "fa3-kvcache"),
        ("paged_attention", "extend_attention_fwd", "extend_attention_fwd", "sglang-extend"),
    ],
)
def test_a_usual_name_and_its_parameters_tell_the_dialect(context, tmp_path, kernel, mock, name, dialect):
    path = write(tmp_path, {"me@home/mine.py": f"from {their_kernels.__name__} import {mock} as {name}"})
    impl = implementations.load(context.suite.specs[kernel], f"{path}:{name}")
    assert impl.remark == f"called in the dialect {dialect}"
    assert signatures.first_step(impl.function)


@pytest.mark.parametrize(
    ("source", "tail", "message"),
    [
        ("def f(*args): ...", "f@vlm", "no dialect 'vlm'; the nearest is 'vllm'"),
        ("def f(*args): ...", "f@", "no dialect ''"),
        ("def flash_attn_with_kvcache(*a, **k): ...", "flash_attn_with_kvcache", "@fa3-kvcache, @fa2-kvcache"),
        (f"from {their_kernels.__name__} import unified_attention as f", "f", "requires softmax_scale.*@vllm,"),
        ("def f(q, k, v, qv=None, a=0, b=0, c=0, d=0): ...", "f", "cu_seqlens_q as its option qv. Check --kernel"),
        ("import no_such_engine", "f", "no_such_engine.*@vllm,"),
    ],
)
def test_a_dialect_that_is_wrong_or_missing_is_one_message(paged, tmp_path, source, tail, message):
    with pytest.raises(SetupError, match=message):
        implementations.load(paged, f"{write(tmp_path, {'mine.py': source})}:{tail}")


@pytest.mark.parametrize("tail", ["f", "f@vllm"])
def test_a_function_declares_itself_batch_invariant(paged, tmp_path, tail):
    path = write(tmp_path, {"mine.py": "def f(*args, **options): ...\nf.batch_invariant = True"})
    assert implementations.load(paged, f"{path}:{tail}").declared.batch_invariant


def test_files_of_one_name_are_told_apart(paged, tmp_path, site):
    requests = [f"{checkout(tmp_path / name, name)}:unified_attention" for name in ("old", "new")]
    assert [impl.name for impl in implementations.requested([paged], requests, False)[paged.name]] == requests


def test_a_run_finds_a_forks_fault_and_saves_a_script_that_shows_it(tmp_path):
    source = (
        Path(their_kernels.__file__).read_text().replace("causal, (side, side), softcap", "causal, (side, -1), softcap")
    )
    write(tmp_path, {"fork.py": f"from vllm.triton_utils import tl\n{source}\nmine = unified_attention"})
    options = ["--kernel=paged_attention", f"--impl={tmp_path}/fork.py:mine@vllm", "--dtype=bf16", "--device=cpu"]
    process, run = saved_run(tmp_path, *options, "-k", "strict and window", f"--save-failures={tmp_path / 'saved'}")
    assert [record.variant for record in run.records if record.outcome == "failed"] == [
        case for case in (record.variant for record in run.records) if "window7_7" in case
    ], process.stdout
    assert "called in the dialect vllm; stand-ins for vllm.triton_utils" in process.stdout
    (script,) = (tmp_path / "saved").glob("*/show_fault.py")
    shown = subprocess.run([sys.executable, script], capture_output=True, text=True, timeout=300)
    assert "out: " in shown.stderr, shown.stderr
    assert " wrong. At " in shown.stderr
