"""`pytest --cases` checks and times a recording's calls, and is never green without having judged one."""

import shlex

import pytest
import torch

from kernelgate import cli, record
from kernelgate.kernels.paged_attention import paged_attention
from kernelgate.report import replayed

from . import test_benchmarks
from ._gated import Repository
from ._recorded import attend, normal, record_doubling, sdpa
from .running import run_pytest, saved_run

pytestmark = pytest.mark.usefixtures("interpreter_only")

MINE = """
def wrong_at_777(x):
    out = x * 2
    return out + (out - out.detach()) * (len(x) == 777)

def only_dense(x):
    if not x.stride(0):
        raise NotImplementedError("no broadcasts")
    return x * 2

def only_short(x):
    if len(x) > 500:
        raise NotImplementedError("too long")
    return x * 2

def never(x):
    raise NotImplementedError("not yet")
"""
# A call takes a microsecond for each element. The stand-in's own stopwatch serves the copy that it is compared with.
CLOCK = """
class ByLength(Stopwatch):
    def __init__(self, call):
        result = call()
        self.seconds = 1e-6 if isinstance(result, float) else 1e-6 * max(map(len, result.values()))

timing.Stopwatch = ByLength
"""


@pytest.fixture(scope="module")
def root(tmp_path_factory):
    repository = Repository.create(tmp_path_factory.mktemp("replay"), "double")
    repository.write("mine.py", MINE)
    repository.write("stand_in_gpu.py", test_benchmarks.PLUGIN + CLOCK)
    repository.write("pytest.ini", "[pytest]\n")
    record_doubling(repository.root, "calls", [100, 100, 100, 200, 300, 300, 777], trained=[777])
    return repository.root


def test_a_wrong_gradient_at_a_recorded_shape_fails_and_its_rerun_does_too(root):
    options = ["--cases=calls", "--impl=mine.py:wrong_at_777", "-k", "test_strict", "-n0"]
    process, run = saved_run(root, *options, cwd=root)
    (failure,) = (each for each in run.records if each.outcome == "failed")
    assert (process.returncode, failure.variant[:4], failure.message[:3]) == (1, "777-", "dx:")
    assert "was judged on 7 of 7 recorded calls, in 4 of 4 kinds" in process.stdout
    again = run_pytest(*shlex.split(failure.rerun)[1:], "-n0", cwd=root)
    assert " 1 failed" in again.stdout


def test_an_impl_that_declines_every_call_fails_though_another_passes(root):
    impls = ["--impl=mine.py:never", "--impl=mine.py:only_short"]
    process = run_pytest("--cases=calls", *impls, "-k", "test_strict", "-n0", cwd=root)
    assert (process.returncode, replayed.NONE_JUDGED in process.stdout) == (1, True)
    assert "(mine.py:only_short) was judged on 6 of 7 recorded calls, in 3 of 4 kinds" in process.stdout


@pytest.mark.parametrize(
    ("lengths", "dtype", "status", "message"),
    [
        ([5], torch.float16, 4, "1 call can't be replayed, since the table has no row for float16"),
        ([2**23], torch.bfloat16, 1, "this run proves nothing"),
    ],
)
def test_a_replay_that_judges_nothing_fails(root, tmp_path, lengths, dtype, status, message):
    record_doubling(root, tmp_path / "calls", lengths, dtype=dtype)
    process = run_pytest("--cases", tmp_path / "calls", "-n0", cwd=root)
    assert (process.returncode, message in process.stdout) == (status, True), process.stdout


def test_a_recording_of_only_dropout_fails_and_says_why(root, tmp_path):
    with record(tmp_path / "calls"):
        attend(3, 3, dropout_p=0.1)
    process = run_pytest("--cases", tmp_path / "calls", cwd=root)
    assert (process.returncode, "no contract has dropout" in process.stdout) == (4, True)


def test_a_total_weighs_each_time_by_its_count_and_interpolates_the_rest(root):
    impls = ["--impl=mine.py:only_dense", "--impl=mine.py:only_short"]
    process, run = saved_run(root, *test_benchmarks.OPTIONS, "--cases=calls", "--kinds=3", *impls, cwd=root)
    assert process.returncode == 0, process.stdout
    rows = {row[1]: row[2:] for row in replayed.totals(run)}
    assert rows["mine.py:only_dense"] == ["1.877", "0.777", "2.654", "7 of 7 forward and 1 of 1 backward calls"]
    assert rows["mine.py:only_short"] == ["-", "-", "-", "6 of 7 forward and 0 of 1 backward calls"]
    assert "this run takes 3 of its 4 kinds" in process.stdout
    assert cli.main(["report", str(root / "run.json"), "-o", str(root / "page.html")]) == 0
    assert all("2.654" in text for text in (process.stdout, (root / "page.html").read_text()))


def test_our_kernels_pass_on_a_padded_batch_and_on_fp8_pages(tmp_path):
    q, k = (normal(2, heads, 9, 16, dtype=torch.float16).requires_grad_() for heads in (2, 1))
    visible = torch.ones(9, 9).tril().bool() & (torch.arange(9) >= torch.tensor([4, 0]).view(2, 1, 1, 1))
    mask = torch.zeros(visible.shape, dtype=q.dtype).masked_fill(~visible, torch.finfo(q.dtype).min)
    pool, (sums, lengths) = normal(5, 16, 1, 16, dtype=q.dtype), torch.tensor([[0, 1], [20, 0]], dtype=torch.int32)
    with record(tmp_path / "calls", values=True):
        sdpa(q, k, k, mask, enable_gqa=True).sum().backward()
        table = torch.tensor([[4, 2]], dtype=torch.int32)
        pool = pool.to(torch.float8_e4m3fn)
        paged_attention(q.detach()[:1, :, 0], pool, pool, sums, lengths[:1], table, 1, 32)
    process, run = saved_run(tmp_path, "--cases", tmp_path / "calls", "-n0", "-k", "test_strict or paged and opcheck")
    assert process.returncode == 0, process.stdout
    judged = {(each.kernel, "values" in each.variant, x.output) for each in run.records for x in each.measures}
    assert judged >= {("attention", False, "dk"), ("attention", True, "dk"), ("paged_attention", True, "out")}
