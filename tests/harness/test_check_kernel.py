"""`check_kernel` finds a fault of every kind from one example, and leaves its caller's state as it was."""

import re
import subprocess
import sys

import pytest
import torch
import triton
import triton.language as tl

from kernelgate import Draw, check_kernel
from kernelgate.runtime import layouts
from kernelgate.standalone import running

from . import serving

# Each graph takes a second to compile, and test_repeated_calls.py plants the faults that need one.
QUICK = {"waives": {"repeated_calls": "slow"}}


@pytest.fixture
def draw(context):
    return Draw(torch.bfloat16, context.device, 0)


def causes(*args, **options):
    """The heading of each group of failures."""
    with pytest.raises(AssertionError) as raised:
        check_kernel(*args, **QUICK | options)
    return [part.partition("\n")[0] for part in str(raised.value).split("\n\n")[1:-1]]


def scale(x, w):
    return x * w


def remembering(key):
    known = {}
    return lambda x: known.setdefault(key(x), (x, x.clone()))[1]


class _DenseGradient(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return x.clone()

    @staticmethod
    def backward(ctx, grad):
        return grad if grad.stride(1) == 1 else grad.flip(1)


def _in_the_default_dtype(x, w):
    return (x * w).to(torch.get_default_dtype()).to(x.dtype) * (torch.get_default_dtype() == torch.float32)


FAULTS = {
    r"layout\[x-transposed": lambda x, w: (x if x.stride(1) == 1 else x.flip(1)) * w,
    r"layout\[grad_out-transposed": lambda x, w: _DenseGradient.apply(x * w),
    r"huge_offsets\[x-axis 0": lambda x, w: x * w * (x.stride(0) < 2**20),
    r"inference\[inference_mode": lambda x, w: x * w * (not x.is_inference()),
    r"value_range\[times-8": lambda x, w: x.clamp(-8, 8) * w,
    r"value_range\[tiny": lambda x, w: x * w * bool(x.abs().max() > 0.01),
    "autocast": lambda x, w: x * w * (not torch.is_autocast_enabled(x.device.type)),
    "default_dtype": _in_the_default_dtype,
}


@pytest.mark.parametrize("test", FAULTS)
def test_a_fault_fails_in_the_check_for_its_kind(draw, test):
    args = draw.normal(5, 67).requires_grad_(), draw.normal(67)
    assert re.search(test, causes(FAULTS[test], scale, args)[0])


def test_each_cause_has_one_example_and_the_way_out(draw):
    args, stale = (draw.normal(5, 67), draw.normal(67, mean=5)), remembering(torch.Tensor.data_ptr)

    def kernel(x, w):
        return (x if x.is_contiguous() else -x) * stale(w)

    with pytest.raises(AssertionError) as raised:
        check_kernel(kernel, scale, args, waives={"cuda_graph": "on a GPU, the cache would fail there too"})
    _, layout, cache, rest = str(raised.value).split("\n\n")
    assert re.match(r"out is wrong, in layout ×\d.*repeated_calls.*\n  with x at strides .* or declare that", layout)
    assert cache.startswith("out is wrong, in new_values\n  in a second call, with new values in the same buffers")
    assert re.search("Passed: strict, .*\nNot checked:\n", rest)
    assert causes(kernel, scale, args, layouts={"x": "contiguous"})[0] == "out is wrong, in new_values"


def test_a_wrong_first_call_ends_it(draw):
    with pytest.raises(AssertionError, match=r"(?s)differs from its reference.*out: max error.*all other checks"):
        check_kernel(lambda x, w: x + w, scale, (draw.normal(5, 67), draw.normal(67)))


def test_a_softmax_that_keeps_its_maximum_overflows(draw):
    def softmax(x):
        return (x.float().exp() / x.float().exp().sum(1, keepdim=True)).to(x.dtype)

    assert "in value_range[huge-x]" in causes(softmax, lambda x: x.softmax(1), [draw.normal(5, 67)])[0]


def test_a_declared_range_has_positive_inputs_varied(draw):
    args, root = [draw.normal(5, 67).abs()], lambda x: x.clamp(max=9).sqrt()
    assert "other ranges of x" in str(check_kernel(root, torch.sqrt, args, **QUICK))
    assert "value_range" in causes(root, torch.sqrt, args, ranges={"x": (0, 1e4)})[0]


@pytest.mark.parametrize(("lens", "key"), [((70, 1, 35), len), ((1, 35, 70), torch.Tensor.data_ptr)])
def test_lengths_that_were_read_once_fail(draw, lens, key):
    stale = remembering(key)

    def decode(q, k, v, table, lens, longest):
        return serving.decoder()(q, k, v, table, stale(lens))

    found = causes(decode, serving.gathering, (), serving.paged_inputs(draw, lens), ordinary=False)
    assert "out is wrong, in new_values" in found


def test_prefix_sums_that_were_read_once_fail(draw):
    stale, args = remembering(len), serving.PACKED.make_inputs(draw)
    found = causes(lambda x, sums: serving.centring()(x, stale(sums)), serving.centred, (), args, ordinary=False)
    assert "out is wrong, in new_values" in found


def test_reading_the_tail_of_a_page_fails_unless_it_is_declared_finite(draw):
    call = serving.decoder(tail=True), serving.masking, (), serving.paged_inputs(draw)
    assert causes(*call, ordinary=False) == ["out is wrong, in unused_elements"]
    check_kernel(*call, ordinary=False, unused={"v": "finite"}, **QUICK)


def tuned(wrong_block):
    @triton.autotune([triton.Config({"BLOCK": block}) for block in (32, 64)], key=["count"])
    @triton.jit
    def double(x_ptr, out_ptr, count, WRONG: tl.constexpr, BLOCK: tl.constexpr):
        at = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
        tl.store(out_ptr + at, tl.load(x_ptr + at, at < count) * (3 if BLOCK == WRONG else 2), at < count)

    def kernel(x):
        out = x.new_empty(x.shape)
        double[lambda meta: (triton.cdiv(len(x), meta["BLOCK"]),)](x.contiguous(), out, len(x), wrong_block)
        return out

    return kernel, double


@pytest.mark.usefixtures("interpreter_only")
def test_a_configuration_that_loses_the_tuning_is_checked_too(draw):
    assert causes(tuned(64)[0], lambda x: 2 * x, [draw.normal(100)]) == ["out is wrong, in configurations"]


def test_the_autotuner_keeps_its_choices(draw):
    (kernel, tuner), x = tuned(0), draw.normal(100)
    kernel(x)
    choices = dict.fromkeys(tuner.cache, tuner.configs[1])
    tuner.cache.update(choices)
    assert "configurations" in {x.check for x in check_kernel(kernel, lambda x: 2 * x, [x]).with_outcome("passed")}
    assert tuner.cache == choices


def test_a_compiled_kernel_keeps_its_allowance_of_graphs(draw):
    kernel = torch.compile(lambda x: 2 * x, backend="eager", fullgraph=True, dynamic=False)
    with torch._dynamo.config.patch(recompile_limit=2):
        check_kernel(kernel, lambda x: 2 * x, [draw.normal(5, 67)], **QUICK)
        assert kernel(draw.full(3, value=1)).tolist() == [2, 2, 2]


def test_tensors_modules_and_generators_stay_as_they_were(draw):
    norm = torch.nn.BatchNorm1d(24, device=draw.device)
    x, total = draw.normal(40, 24).float().requires_grad_(), draw.normal(24).float()

    def kernel(x, total):
        total += x.detach().sum(0)
        # On CUDA, its backward pass fails huge_offsets.
        return norm(x.contiguous())

    def state():
        return [each.clone() for each in (x, total, *norm.state_dict().values(), torch.get_rng_state())]

    before = state()
    check_kernel(kernel, kernel, (x, total), in_place=["total"])
    assert all(map(torch.equal, before, state()))
    assert [each.grad for each in (x, *norm.parameters())] == [None] * 3
    assert (x._version, total._version, torch.is_grad_enabled()) == (0, 0, True)


def test_changing_bits_fail_unless_declared(draw):
    calls = iter(range(10_000))

    def kernel(x, w):
        return x * w * (1 + 2**-23 * (next(calls) % 2))

    args = draw.normal(5, 67).float(), draw.normal(67).float()
    assert "in first_call" in causes(kernel, scale, args)[0]
    check_kernel(kernel, scale, args, repeatable=False, **QUICK)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"layouts": {"y": "contiguous"}}, "layouts: there is no input 'y'"),
        ({"layouts": {"x": "dense"}}, "'contiguous' or 'dense_rows' or 'fixed', not 'dense'"),
        ({"layouts": ["x"]}, "layouts takes a dict"),
        ({"ranges": {"x": (0, 1)}}, r"x has values outside \(0, 1\)"),
        ({"waives": {"layouts": "why"}}, "the nearest is 'layout'"),
        ({"waives": {"layout": ""}}, "must give a reason"),
        ({"layout": {}}, "unknown keyword 'layout'; the nearest is 'layouts'"),
    ],
)
def test_a_bad_declaration_is_refused_before_the_kernel_runs(draw, options, message):
    with pytest.raises((TypeError, ValueError), match=message):
        check_kernel(lambda x, w: pytest.fail("it ran"), scale, (draw.normal(5, 67), draw.normal(67)), **options)


def test_it_stops_when_a_failure_has_lost_the_device(draw, monkeypatch):
    lost = []
    monkeypatch.setattr(running, "device_error", lambda device: "".join(lost))

    def kernel(x, w):
        if x.is_inference():
            lost.append("an illegal memory access")
        if lost:
            raise RuntimeError(lost[0])
        return x * w

    with pytest.raises(AssertionError, match=r"(?s)failed 1 of .*illegal memory access.*all further checks: .*restart"):
        check_kernel(kernel, scale, (draw.normal(5, 67), draw.normal(67)))


@pytest.mark.gpu
def test_a_cuda_graph_is_replayed_unless_the_kernel_waits(draw):
    args, other = (draw.normal(5, 67), draw.normal(67)), torch.cuda.Stream()

    def waiting(x, w):
        return x * w * bool(x.isfinite().all())

    def on_another_stream(x, w):
        if not torch.cuda.is_current_stream_capturing():
            return x * w
        out = torch.empty_like(x)
        with torch.cuda.stream(other):
            return torch.mul(x, w, out=out)

    assert "cuda_graph" in {x.check for x in check_kernel(scale, scale, args, **QUICK).with_outcome("passed")}
    assert "cuda_graph: it waits for the device" in str(check_kernel(waiting, scale, args, **QUICK))
    assert causes(on_another_stream, scale, args) == ["out is wrong, in cuda_graph"]


def test_an_offset_that_overflows_stays_within_the_margin():
    values = torch.arange(6, dtype=torch.uint8).view(3, 2)
    spread = layouts.spread_out(values, 0, margin=2**31)
    wrapped = spread.storage_offset() + int(torch.tensor(2 * spread.stride(0)).int())
    assert torch.equal(spread, values)
    assert 0 <= wrapped < spread.storage_offset()


def test_a_plain_script_gets_a_summary_and_no_skip(tmp_path):
    script = """
import sys, torch
from kernelgate import check_kernel
assert "triton" not in sys.modules
check_kernel(torch.tanh, torch.tanh, [torch.randn(5, 67)], waives={"repeated_calls": "it is slow"})
"""
    done = subprocess.run([sys.executable, "-c", script], cwd=tmp_path, capture_output=True, text=True, timeout=300)
    assert (done.returncode, done.stderr) == (0, "")
    assert re.match(r"tanh passed \d+ tests\.\nPassed: strict, ", done.stdout)
    assert "waived: it is slow" in done.stdout
    assert "cuda_graph: it needs a GPU" in done.stdout
