"""The dialects, against mocks that follow each project's conventions: right code passes, and faults show through."""

import contextlib
import dataclasses
import functools
import math
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

from kernelgate import Case, Fault
from kernelgate.bench.checked import CheckedCall
from kernelgate.bench.workload import Workload
from kernelgate.errors import Unsupported
from kernelgate.numerics import calling
from kernelgate.runtime import layouts
from kernelgate.runtime.memory import watched
from kernelgate.search.limits import Limits
from kernelgate.suite import implementations

from .._sequences import sequence_lengths
from ..dialects import _calls, sglang
from ..peers import _serving
from . import their_kernels
from .running import run_check, trial_of

pytestmark = pytest.mark.usefixtures("interpreter_only")

PACKED, PAGED = "packed_attention", "paged_attention"
# Each dialect's mock, and the least number of written cases that it must take.
MOCKS = {
    (PACKED, "fa2"): ("fa2_varlen", 18),
    (PACKED, "fa3"): ("fa3_varlen", 4),
    (PACKED, "fa4"): ("fa4_varlen", 18),
    (PACKED, "vllm-fa2"): ("vllm_flash_varlen", 4),
    (PACKED, "vllm-fa3"): ("vllm_flash_varlen", 18),
    (PACKED, "vllm-fa4"): ("vllm_flash_varlen", 4),
    (PACKED, "torch-varlen"): ("varlen_attn", 4),
    (PAGED, "fa2"): ("fa2_varlen", 4),
    (PAGED, "fa2-kvcache"): ("fa2_kvcache", 2),
    (PAGED, "fa3-kvcache"): ("fa3_kvcache", 25),
    (PAGED, "fa4"): ("fa4_varlen", 25),
    (PAGED, "vllm-fa2"): ("vllm_flash_varlen", 2),
    (PAGED, "vllm-fa3"): ("vllm_flash_varlen", 25),
    (PAGED, "vllm-fa4"): ("vllm_flash_varlen", 6),
    (PAGED, "vllm"): ("unified_attention", 40),
    (PAGED, "sglang-decode"): ("decode_attention_fwd", 10),
    (PAGED, "sglang-extend"): ("extend_attention_fwd", 35),
    (PAGED, "flashmla"): ("flash_mla_with_kvcache", 1),
}
# These share nearly all of their code with another, and get a third of the cases.
ALIKE = ("fa3", "vllm-fa2", "vllm-fa4", "torch-varlen")
SMALL = {"H": 4, "Hk": 2, "D": 64}
MLA = {"H": 2, "Hk": 1, "D": 576, "Dv": 512, "P": 64, "memory": "view"}
# What the written cases leave out: pages of 256, and one length for all queries, with each option.
MORE = [
    {"Lq": 1, "Lk": (600, 0, 9), **SMALL, "P": 256, "causal": True, "window": (40, 0), "softcap": 5.0},
    {"Lq": 1, "Lk": (70, 9), **SMALL, "sinks": 3, "narrow_sinks": True, "window": (20, None)},
    {"Lq": 3, "Lk": (300, 2), **SMALL, "P": 256, "window": (2**40, 1)},
    {"Lq": 2, "Lk": (70, 1), **MLA, "causal": True},
    {"Lq": 1, "Lk": (70, 5), **MLA},
    {"Lq": (1, 0, 1), "Lk": (70, 9, 5), **SMALL, "P": 256, "padding": 1},
]


@pytest.fixture
def mock(context):
    def trial(dialect, kernel=PAGED, wrap=None):
        found = trial_of(context, kernel, f"{their_kernels.__name__}:{MOCKS[kernel, dialect][0]}@{dialect}")
        if wrap is None:
            return found
        function = getattr(their_kernels, MOCKS[kernel, dialect][0])
        (declared,) = (each for each in found.spec.dialects if each.name == dialect)
        return found.with_function(declared.adapt(functools.wraps(function)(functools.partial(wrap, function))))

    their_kernels.paths.clear()
    return trial


def is_short(params):
    return all(keys + queries < 450 for queries, keys in sequence_lengths(**params))


def test_every_dialect_has_a_mock(context):
    assert {(name, each.name) for name, spec in context.suite.specs.items() for each in spec.dialects} == {*MOCKS}


@pytest.mark.parametrize(("kernel", "dialect"), MOCKS)
def test_a_right_kernel_passes_whatever_is_not_declined(mock, monkeypatch, kernel, dialect):
    """Each call is made a second time as in a CUDA graph, where the translation can't read any values."""
    trial, passed = mock(dialect, kernel), 0
    cases = [case.params for case in trial.spec.cases if case.small and is_short(case.params)]
    for params in cases[:: 3 if dialect in ALIKE else 1] + MORE * (kernel == PAGED):
        args = trial.inputs(**params)
        with contextlib.suppress(Unsupported), monkeypatch.context() as patch:
            call = trial.verify(args)
            patch.setattr(_calls.Call, "may_read", False)
            torch.testing.assert_close(trial.run(args, call.grads), call.results, rtol=0, atol=0)
            passed += 1
    assert passed >= MOCKS[kernel, dialect][1]


@pytest.mark.parametrize(("kernel", "dialect"), MOCKS)
def test_a_captured_translation_reads_no_values(context, monkeypatch, kernel, dialect):
    """Meta tensors have none."""
    monkeypatch.setattr(_calls.Call, "may_read", False)
    spec = context.suite.specs[kernel]
    params = {"Lq": 1, "Lk": (300, 9), **(MLA if dialect == "flashmla" else {**SMALL, "window": (20, 0)})}
    args = {name: x.to("meta") if torch.is_tensor(x) else x for name, x in spec.meta_inputs(torch.half, params).items()}

    class Reached(Exception):
        pass

    def function(*args, **options):
        raise Reached

    function = functools.wraps(getattr(their_kernels, MOCKS[kernel, dialect][0]))(function)
    (declared,) = (each for each in spec.dialects if each.name == dialect)
    positional = [args.pop(name) for name in list(args) if name not in ("window", "return_lse")]
    with pytest.raises(Reached):
        declared.adapt(function)(*positional, **args | {"return_lse": False})


@pytest.mark.parametrize(("kernel", "dialect"), [(PACKED, "fa2"), (PAGED, "vllm-fa3"), (PAGED, "vllm")])
def test_any_layout_is_passed_on_or_declined(mock, kernel, dialect):
    trial, outcomes = mock(dialect, kernel), set()
    args = trial.inputs(Lq=(3, 2), Lk=(35, 9), **SMALL, causal=True)
    for name, tensor in calling.tensors(args).items():
        for layout in layouts.distinct_layouts(tensor):
            try:
                trial.verify(args | {name: layout(tensor)})
                outcomes.add("passed")
            except Unsupported:
                outcomes.add("declined")
    assert outcomes == {"passed", "declined"}


@pytest.mark.parametrize(
    ("dialect", "params", "reason"),
    [
        ("vllm", {"window": (7, None)}, "two equal sides"),
        ("vllm", {"fp8": "e4m3", "k_scale": "heads"}, "one scale"),
        ("vllm", {"batch_invariant": True}, "VLLM_BATCH_INVARIANT"),
        ("sglang-decode", {"Lq": (2, 0)}, "same number of queries"),
        ("sglang-extend", {"Lq": (3, 10)}, "a new key with each query"),
        ("sglang-extend", {"window": (0, 0)}, "window of 0"),
        ("fa2-kvcache", {}, "divisible by 256"),
        ("fa3-kvcache", {"sinks": 1}, "no parameter `sinks`"),
        ("fa3-kvcache", {"Lq": (70, 1), "P": 256}, "must be finite"),
        ("vllm-fa3", {"sinks": 1}, "bf16 dtype for S aux"),
    ],
)
def test_a_declined_call_has_its_reason(mock, dialect, params, reason):
    trial = mock(dialect)
    with pytest.raises(Unsupported, match=reason):
        trial.run(trial.inputs(**{"Lq": 1, "Lk": (70, 9), **SMALL} | params))


@pytest.mark.parametrize("error", ["CUDA error: operation not supported", "out must have shape (1, 2)"])
def test_another_error_of_flash_attention_is_not_taken_for_a_limit(mock, error):
    def broken(*args, **options):
        raise RuntimeError(error)

    trial = mock("fa3-kvcache", wrap=broken)
    with pytest.raises(RuntimeError, match=error[:9]):
        trial.run(trial.inputs(Lq=1, Lk=(9,), **SMALL))


def skips_empty_sequences(function, q, k, v, **options):
    before = options["out"].clone()
    function(q, k, v, **options)
    options["out"].copy_(options["out"].where(options["seqused_k"].view(-1, 1, 1) > 0, before))


def multiplies_unused_slots(function, q, k, v, **options):
    function(q, k, v, **options)
    options["o" if "o" in options else "out"].add_(0 * v.sum())


def uses_the_whole_table(function, q, k, v, **options):
    for row in options["block_table"]:
        their_kernels.gather(k, row, 0, 70)
    function(q, k, v, **options)


@pytest.mark.parametrize(
    ("dialect", "fault"),
    [
        ("vllm", skips_empty_sequences),
        ("vllm", multiplies_unused_slots),
        ("vllm", uses_the_whole_table),
        ("sglang-decode", multiplies_unused_slots),
    ],
)
def test_a_fault_shows_through(mock, dialect, fault):
    trial = mock(dialect, wrap=fault)
    args = trial.inputs(Lq=1, Lk=(70, 0, 5), **SMALL, spare=0)
    with pytest.raises(Fault if fault is not uses_the_whole_table else AssertionError), watched(trial):
        trial.verify(args)


def test_an_unbuilt_flash_attention_of_vllm_declines_with_the_cause(mock, monkeypatch):
    monkeypatch.setattr(their_kernels, "FA3_UNAVAILABLE_REASON", "no library", raising=False)
    trial = mock("vllm-fa3")
    with pytest.raises(Unsupported, match="doesn't load: no library"):
        trial.run(trial.inputs(Lq=1, Lk=(9,), **SMALL))


def test_vllm_gets_its_buffers_for_split_keys(mock):
    trial = mock("vllm")
    trial.verify(trial.inputs(Lq=1, Lk=(70, 5), **SMALL))
    assert their_kernels.paths == ["split"]


def test_an_earlier_release_declines_only_what_it_lacks(mock):
    def earlier(
        q, k, v, out, cu_seqlens_q, max_seqlen_q, seqused_k, max_seqlen_k, softmax_scale, causal, window_size,
        block_table, softcap, q_descale, k_descale, v_descale,
    ):  # fmt: skip
        their_kernels.unified_attention(**locals())

    trial = mock("vllm")
    (dialect,) = (each for each in trial.spec.dialects if each.name == "vllm")
    trial = trial.with_function(dialect.adapt(earlier))
    trial.verify(trial.inputs(Lq=1, Lk=(70, 5), **SMALL))
    with pytest.raises(Unsupported, match="no parameter `sinks`"):
        trial.run(trial.inputs(Lq=1, Lk=(70, 5), **SMALL, sinks=1))
    with pytest.raises(Unsupported, match="`mine` is unknown"):
        trial.with_function(dialect.adapt(lambda q, k, v, mine, **_: None)).run(trial.inputs(Lq=1, Lk=(5,), **SMALL))


@pytest.mark.parametrize("dialect", ["sglang-decode", "sglang-extend", "vllm"])
def test_new_lengths_in_the_same_tensors_are_followed(mock, dialect):
    run_check(mock(dialect), r"new_values\[Lq1-Lk70_5_33")


def test_the_search_learns_a_triton_kernels_limits_without_calling_it(mock):
    limits = Limits(mock("vllm"))
    params = {"Lq": 1, "Lk": (9,), **SMALL, "lse": True}
    assert [limits.accepts(params | more) for more in ({}, {"Dv": 128})] == [True, False]
    assert not their_kernels.paths


def timed_call(trial, **params):
    return CheckedCall(
        Workload(trial, Case("timed", {"Lq": 1, "Lk": (70, 5), "stale": 1, **params}, ordinary=False)), trial, False
    )


@pytest.mark.parametrize("dialect", ["sglang-decode", "sglang-extend", "flashmla"])
def test_metadata_is_built_for_each_timed_call_and_before_it(mock, monkeypatch, dialect):
    index = sglang._index
    monkeypatch.setattr(
        sglang, "_index", lambda *args, **more: their_kernels.paths.append("index") or index(*args, **more)
    )
    call = timed_call(mock(dialect), **MLA)
    for _ in range(2):
        their_kernels.paths.clear()
        call.load()
        assert their_kernels.paths
        their_kernels.paths.clear()
        call()
        assert not their_kernels.paths
        call.judge()


def test_a_benchmark_that_asks_for_lse_times_a_function_without_one(mock):
    assert list(timed_call(mock("vllm"), **SMALL, lse=True)()) == ["out"]


def test_a_declined_benchmark_is_unsupported(mock):
    with pytest.raises(Unsupported, match="one query"):
        timed_call(mock("sglang-decode"), **SMALL, Lq=2)


def test_the_suites_own_kernel_cannot_move_work_out_of_its_time(mock):
    trial = mock("flashmla")
    call = timed_call(dataclasses.replace(trial, impl=dataclasses.replace(trial.impl, own=True)), **MLA)
    call.load()
    their_kernels.paths.clear()
    call()
    assert their_kernels.paths == ["plan"]


@pytest.mark.parametrize("peer", ["fa2", "varlen"])
def test_pytorchs_copy_gets_the_window_in_both_passes(context, peer):
    """The mock takes the place of its CUDA kernels."""

    def run(q, k, v, sums_q, sums_k, max_q, causal, options):
        window = options["window_size_left"], options["window_size_right"]
        return their_kernels.flash(
            2, q, k, v, sums_q, max_q, sums_k=sums_k, scale=options["scale"], causal=causal, window=window
        )

    def forward(q, k, v, sums_q, sums_k, max_q, max_k, dropout, causal, mask, **options):
        return *run(q, k, v, sums_q, sums_k, max_q, causal, options), *torch.empty(3, 2)

    def backward(grad, q, k, v, out, lse, sums_q, sums_k, max_q, max_k, dropout, causal, *_, **options):
        assert not (lse == -math.inf).any()
        leaves = [x.detach().requires_grad_() for x in (q, k, v)]
        # Inside an operator, autograd works only in another thread.
        with ThreadPoolExecutor() as pool:
            out, _ = pool.submit(run, *leaves, sums_q, sums_k, max_q, causal, options).result()
            return pool.submit(torch.autograd.grad, out, leaves, grad).result()

    trial = trial_of(context, PACKED, peer)
    with torch.library._scoped_library("aten", "IMPL") as library:
        library.impl("_flash_attention_forward", forward, "CPU")
        library.impl("_flash_attention_backward", backward, "CPU")
        call = trial.verify(trial.inputs(Lq=(35, 0, 9), Lk=(40, 3, 5), **SMALL, window=(7, 2), padding=3))
    assert {*call.results} == {"out", "lse", "dq", "dk", "dv"}


@pytest.mark.parametrize(
    ("avoid", "params", "declined"),
    [
        (_serving._avoid_faults_of_2, {"Lq": (9,), "Lk": (5,), "window": (2, None)}, True),
        (_serving._avoid_faults_of_2, {"Lq": (9,), "Lk": (5,), "window": (None, 5)}, True),
        (_serving._avoid_faults_of_2, {"Lq": (9,), "Lk": (5,), "window": (2, 4)}, False),
        (_serving._avoid_faults_of_2, {"Lq": (6,), "Lk": (5,), "window": (2, None)}, False),
        (_serving._avoid_faults_of_3, {"Lq": (9,), "sinks": 200, "lse": False}, True),
        (_serving._avoid_faults_of_3, {"Lq": (9,), "sinks": 3, "lse": False}, False),
        (_serving._avoid_faults_of_3, {"Lq": (9,), "D": 72, "window": (3, 0)}, True),
        (_serving._avoid_faults_of_3, {"Lq": (9,), "D": 72, "causal": True}, False),
    ],
)
def test_a_named_peer_declines_its_known_faults_and_no_more(mock, avoid, params, declined):
    trial = mock("fa4", PACKED)
    translate = functools.partial(_serving.flash.varlen, 4)
    trial = trial.with_function(_serving._avoiding(_calls.Call.packed, avoid, translate, their_kernels.fa4_varlen))
    with pytest.raises(Unsupported, match="known fault") if declined else contextlib.nullcontext():
        trial.verify(trial.inputs(**SMALL | params))


def test_peers_that_are_not_installed_are_named_as_absent(context):
    spec = context.suite.specs[PAGED]
    found, absent = implementations.installed(spec, spec.peers)
    assert len(found) + len(absent) == len(spec.peers)
    assert all("No module named" in sentence or "doesn't load" in sentence for sentence in absent)
