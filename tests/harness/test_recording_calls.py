"""A recorded call means what the program's call meant, and recording changes nothing."""

import errno
import functools
import importlib.util
import inspect
import math
import os
import threading

import pytest
import torch
from torch.nn.attention.bias import causal_lower_right
from torch.utils.checkpoint import checkpoint

from kernelgate import Draw, SetupError
from kernelgate.integrations import calls
from kernelgate.kernels.attention import attention
from kernelgate.kernels.sliding_window import sliding_window
from kernelgate.numerics import calling
from kernelgate.recording import limits
from kernelgate.recording.inputs import RecordedCall
from kernelgate.recording.session import record

from . import their_kernels as theirs
from ._recorded import arguments, attend, counts, normal, recording, reference_of_sample, sdpa

pytestmark = pytest.mark.usefixtures("interpreter_only")

HOLES = normal(2, 1, 5, 9) > -0.5
SDPA_CALLS = {
    "plain": ([(2, 4, 5, 16), (2, 4, 9, 16)], {"scale": 0.3}),
    "grouped": ([(2, 4, 5, 16), (2, 2, 9, 16)], {"enable_gqa": True}),
    "causal": ([(2, 4, 5, 16), (2, 4, 5, 16)], {"is_causal": True}),
    "causal, more keys": ([(2, 4, 5, 16), (2, 4, 9, 16)], {"is_causal": True}),
    "causal, one query": ([(2, 4, 1, 16), (2, 4, 9, 16)], {"is_causal": True}),
    "causal, more queries": ([(2, 4, 9, 16), (2, 4, 5, 16)], {"is_causal": True}),
    "causal and a mask": ([(2, 4, 5, 16), (2, 4, 9, 16)], {"is_causal": True, "attn_mask": HOLES}),
    "boolean mask": ([(2, 4, 5, 16), (2, 4, 9, 16)], {"attn_mask": HOLES.expand(2, 4, 5, 9)}),
    "bias": ([(2, 4, 5, 16), (2, 4, 9, 16)], {"attn_mask": normal(4, 5, 9)}),
    "2-D": ([(5, 16), (9, 16)], {}),
    "3-D": ([(4, 5, 16), (4, 9, 16)], {"attn_mask": normal(4, 5, 9)}),
    "3-D, grouped": ([(4, 5, 16), (2, 9, 16)], {"enable_gqa": True}),
    "5-D": ([(3, 2, 4, 5, 16), (3, 1, 4, 9, 16)], {"attn_mask": HOLES}),
    "broadcast keys": ([(2, 4, 5, 16), (1, 1, 9, 16)], {}),
    "broadcast queries": ([(1, 1, 5, 16), (2, 4, 9, 16)], {}),
    "wider values": ([(2, 4, 5, 16), (2, 4, 5, 16), (2, 4, 5, 24)], {"is_causal": True}),
}


@pytest.mark.parametrize(("shapes", "options"), SDPA_CALLS.values(), ids=SDPA_CALLS)
def test_the_contract_gives_what_sdpa_gave(context, tmp_path, shapes, options):
    tensors = [normal(*shape, seed=n) for n, shape in enumerate([*shapes, shapes[-1]][:3])]
    try:
        unrecorded = sdpa(*tensors, **options)
    except RuntimeError as refusal:
        if "should not be set when is_causal" not in str(refusal):
            raise
        pytest.skip(f"torch {torch.__version__} takes no mask with is_causal")
    with recording(tmp_path, values=True) as recorded:
        out = sdpa(*tensors, **options)
    assert torch.equal(out, unrecorded)
    ours = reference_of_sample(context, recorded)
    wanted = out[None].transpose(-2, -3) if out.dim() > 2 else out
    torch.testing.assert_close(ours.flatten(), wanted.flatten())


def test_strides_alignment_and_a_masks_pattern_are_kept_but_no_value(context, tmp_path):
    fused = normal(2, 9, 3 * 64 + 1, dtype=torch.bfloat16)[..., 1:]
    q, k, v = (part.unflatten(2, (4, 16)).transpose(1, 2) for part in fused.chunk(3, 2))
    lowest = torch.finfo(q.dtype).min
    mask = torch.zeros(2, 1, 1, 9, dtype=q.dtype).index_fill(3, torch.tensor([7]), lowest)
    mask[1, ..., 8] = -math.inf
    with recording(tmp_path) as recorded:
        sdpa(q, k, v, mask.expand(2, 4, 9, 9))
        sdpa(q, k, v, mask + normal(2, 1, 1, 9, dtype=q.dtype))
    assert not any(kind.has_values for kind in recorded.kinds)
    biased, masked = sorted((arguments(context, recorded, x) for x in recorded.kinds), key=lambda x: x["bias"].numel())
    for name, tensor in zip("qkv", (q, k, v), strict=True):
        assert masked[name].stride() == tensor.transpose(1, 2).stride()
        assert masked[name].data_ptr() % 16 == tensor.data_ptr() % 16 == 2
    assert masked["bias"].stride() == mask.expand(2, 4, 9, 9).stride()
    assert torch.equal(masked["bias"][:, :1, :1], mask)
    assert torch.equal(biased["bias"][..., 7:].clamp(max=-1e4), mask[..., 7:].clamp(max=-1e4))
    assert biased["bias"][..., :7].all()
    assert not torch.equal(biased["bias"], mask + normal(2, 1, 1, 9, dtype=q.dtype))


def test_calls_that_no_contract_has_are_counted_and_named(tmp_path):
    with recording(tmp_path) as recorded:
        for _ in range(2):
            attend(3, 3, dropout_p=0.5)
        attend(3, 3, dim=12)
        attend(3, 3, dtype=torch.float64)
        with pytest.raises(RuntimeError):
            attend(3, 3, attn_mask=normal(7, 7))
    assert not recorded.kinds
    assert recorded.gaps == [
        "not recorded: 2 calls of scaled_dot_product_attention: no contract has dropout",
        "not recorded: 1 call of scaled_dot_product_attention: no contract has heads of 12",
        "not recorded: 1 call of scaled_dot_product_attention: no contract has queries in torch.float64",
    ]


def test_threads_inference_mode_and_backward_passes_are_counted(tmp_path):
    q = normal(1, 2, 3, 16).requires_grad_()
    with recording(tmp_path) as recorded:
        threads = [threading.Thread(target=lambda: [attend(1, 7) for _ in range(50)]) for _ in range(4)]
        for step in (threading.Thread.start, threading.Thread.join):
            list(map(step, threads))
        with torch.inference_mode():
            attend(1, 7)
        sdpa(q, q, q)
        sdpa(q, q, q).sum().backward()
    attend(1, 7)
    assert counts(recorded) == [("B1-Sq1-Sk7-H2-Hk2-D16", 201, 0), ("B1-Sq3-Sk3-H2-Hk2-D16", 2, 1)]


def layer(x, mask=None):
    q = (x * 1.5).transpose(1, 2)
    return sdpa(q, q.sin(), q.cos(), mask).tanh()


def under_autocast(x):
    with torch.autocast("cpu", torch.bfloat16):
        return layer(x)


WAYS = {
    "autocast": (under_autocast, ("bfloat16", 1, 1)),
    "checkpoint": (lambda x: checkpoint(layer, x, normal(5, 5), use_reentrant=False), ("float32", 2, 1)),
    "dropout": (lambda x: sdpa(x, x, x, dropout_p=0.5) + layer(x).transpose(1, 2), ("float32", 1, 1)),
    "compile": (
        lambda x: torch.compile(layer, fullgraph=True, backend="aot_eager")(x, HOLES[..., :5]),
        ("float32", 1, 1),
    ),
    "dynamo alone": (lambda x: torch.compile(layer, fullgraph=True, backend="eager")(x), ("float32", 1, 1)),
    "a subclass as the mask": (lambda x: layer(x, causal_lower_right(5, 5)), ("float32", 1, 1)),
    "torch.func": (lambda x: torch.func.vjp(layer, x)[0], ("float32", 1, 1)),
}


@pytest.mark.parametrize(("function", "expected"), WAYS.values(), ids=WAYS)
def test_results_and_gradients_keep_their_bits(tmp_path, function, expected):
    def step():
        torch.compiler.reset()
        torch.manual_seed(0)
        out = function(x := normal(2, 5, 2, 16).requires_grad_())
        return out, *torch.autograd.grad(out.sum(), x), torch.rand(1)

    with recording(tmp_path, values=True) as recorded:
        during = step()
    assert all(map(torch.equal, during, step()))
    kinds = [kind for kind in recorded.kinds if not kind.has_values]
    assert [(kind.tensors["q"].dtype, kind.count, kind.backward) for kind in kinds] == [expected]


def test_our_kernels_are_recorded_and_inside_a_compiled_graph_they_are_named(context, tmp_path):
    q = normal(1, 5, 1, 16, dtype=torch.bfloat16)
    with recording(tmp_path) as recorded:
        eager = attention(q, q, q, causal=True, backend="triton")
        compiled = torch.compile(attention, fullgraph=True, backend="aot_eager")(q, q, q, causal=True)
        sliding_window(q, q, q, (2, 0))
    assert torch.equal(eager, compiled)
    assert [(kind.kernel, kind.count) for kind in recorded.kinds] == [("attention", 1), ("sliding_window", 1)]
    assert "backend" not in arguments(context, recorded, recorded.kinds[0])
    assert arguments(context, recorded, recorded.kinds[1])["window"] == (2, 0)
    assert "not counted: the calls of attention inside torch.compile" in recorded.gaps[0]


def test_nothing_is_read_while_a_cuda_graph_is_captured(tmp_path, monkeypatch):
    with recording(tmp_path, values=True) as recorded, monkeypatch.context() as patch:
        patch.setattr(torch.cuda, "is_initialized", lambda: True)
        patch.setattr(torch.cuda, "is_current_stream_capturing", lambda: True)
        attend(5, 9, attn_mask=HOLES[:1])
    assert not recorded.kinds
    assert "1 call of scaled_dot_product_attention: a CUDA graph captured them" in recorded.gaps[0]


PAGED = {"Lq": (1, 3), "Lk": (70, 35), "H": 4, "Hk": 2, "D": 64, "causal": True, "stale": 1, "lse": False}
PACKED = {"Lq": (9, 3), "Lk": (20, 5), "H": 4, "Hk": 2, "D": 64, "window": (7, 2), "scale": 0.2}
DECODE = PAGED | {"Lq": 1}
MLA = DECODE | {"Hk": 1, "D": 576, "Dv": 512, "P": 64, "memory": "view"}
OPTIONS = {"window": (20, 0), "softcap": 5.0}
IN_DIALECTS = [
    ("fa2", theirs.fa2_varlen, PACKED | {"softcap": 3.0}),
    ("fa2", theirs.fa2_varlen, PAGED | {"P": 256}),
    ("fa2-kvcache", theirs.fa2_kvcache, PAGED | {"P": 256, "Lq": 2, **OPTIONS}),
    ("fa3", theirs.fa3_varlen, PACKED | {"lse": False}),
    ("fa3-kvcache", theirs.fa3_kvcache, PAGED),
    ("fa3-kvcache", theirs.fa3_kvcache, MLA),
    ("fa4", theirs.fa4_varlen, PACKED | {"window": (None, 2), "sinks": 2}),
    ("fa4", theirs.fa4_varlen, PAGED | OPTIONS),
    ("vllm-fa3", theirs.vllm_flash_varlen, PAGED | {"sinks": 2, "narrow_sinks": True, "padding": 2}),
    ("vllm-fa2", theirs.vllm_flash_varlen, PACKED),
    ("vllm-fa4", theirs.vllm_flash_varlen, PAGED | {"memory": "paired"}),
    ("torch-varlen", theirs.varlen_attn, PACKED | {"window": (None, 0)}),
    ("flashmla", theirs.flash_mla_with_kvcache, MLA),
    ("vllm", theirs.unified_attention, PAGED | {**OPTIONS, "sinks": 2, "memory": "heads"}),
    ("vllm", theirs.unified_attention, PAGED | {"causal": False, "window": (9, 9)}),
    ("vllm", theirs.unified_attention, PAGED | {"fp8": "e4m3", "k_scale": "one", "v_scale": "one"}),
    ("sglang-decode", theirs.decode_attention_fwd, DECODE | {**OPTIONS, "sinks": 2}),
    ("sglang-decode", theirs.decode_attention_fwd, MLA),
    ("sglang-extend", theirs.extend_attention_fwd, PAGED | {**OPTIONS, "Lq": (9, 3), "lse": True}),
]


def test_every_dialect_has_a_reader(context):
    dialects = [each for spec in context.suite.specs.values() for each in spec.dialects]
    assert {each.name for each in dialects} == {name for name, *_ in IN_DIALECTS} == calls.DIALECTS.keys() - {"sdpa"}
    assert all(calls.FUNCTIONS[each.function][0] == calls.DIALECTS[each.name] for each in dialects)


@pytest.mark.parametrize(("name", "function", "params"), IN_DIALECTS, ids=[each[0] for each in IN_DIALECTS])
def test_a_call_in_a_dialect_is_read_back_as_what_it_computes(context, tmp_path, name, function, params):
    spec = context.suite.specs["paged_attention" if "stale" in params else "packed_attention"]
    args = spec.make_inputs(Draw(torch.bfloat16, "cpu", 0), **params)
    (dialect,) = (each for each in spec.dialects if each.name == name)
    with recording(tmp_path, values=True, functions={function: name}) as recorded:
        calling.call(spec, dialect.adapt(function), args)
    assert not recorded.gaps
    assert recorded.kernels == [spec.name]
    wanted = calling.call_reference(spec, spec.reference, calling.map_floats(args, torch.Tensor.float))["out"]
    for largest_pool in (2**24, 0):
        torch.testing.assert_close(reference_of_sample(context, recorded, largest_pool=largest_pool), wanted)


def test_a_table_is_kept_as_it_is_and_a_large_pool_costs_only_its_named_pages(context, tmp_path):
    pool = torch.empty(2**20, 16, 1, 16, dtype=torch.bfloat16)
    table = torch.tensor([[2**20 - 1, 7, -1], [7, 900, 900]], dtype=torch.int32)
    pool[table.clamp(min=0).long()] = normal(2, 3, 16, 1, 16, dtype=pool.dtype)
    q, lengths = normal(2, 1, 2, 16, dtype=pool.dtype), torch.tensor([20, 30], dtype=torch.int32)

    def flash_attn_with_kvcache(q, k_cache, v_cache, cache_seqlens=None, block_table=None, alibi_slopes=None):
        return q

    with recording(tmp_path, values=True, functions={flash_attn_with_kvcache: ""}) as recorded:
        flash_attn_with_kvcache(q, pool, pool, lengths, table)
        flash_attn_with_kvcache(q, pool, pool, lengths, table, alibi_slopes=normal(2))
    assert (tmp_path / "calls.safetensors").stat().st_size < 4096
    assert recorded.gaps == ["not recorded: 1 call of flash_attn_with_kvcache: no contract has `alibi_slopes`"]
    kind, spec = recorded.kinds[0], context.suite.specs["paged_attention"]
    small = arguments(context, recorded, kind)
    assert small["page_table"].tolist() == [[2, 0, -1], [0, 1, 1]]
    assert small["k_pages"].shape == (3, 16, 1, 16)
    whole = RecordedCall(kind, recorded.blobs, 2**31).make(Draw(torch.float32, "meta", 0), spec)
    assert torch.equal(whole["page_table"], table)
    assert whole["k_pages"].shape == pool.shape


def test_a_cache_without_a_table_counts_the_keys_that_the_call_appends(context, tmp_path):
    def flash_attn_with_kvcache(q, k_cache, v_cache, k=None, v=None, cache_seqlens=None, cache_batch_idx=None):
        return q

    q, cache = normal(2, 3, 1, 16), normal(4, 50, 1, 16)
    with recording(tmp_path, functions={flash_attn_with_kvcache: "fa2-kvcache"}) as recorded:
        flash_attn_with_kvcache(q, cache, cache, q, q, 10, torch.tensor([3, 1]))
    args = arguments(context, recorded, *recorded.kinds)
    assert [args[name].tolist() for name in ("cu_seqlens_q", "seqlens_k", "page_table")] == [
        [0, 3, 6],
        [13, 13],
        [[3], [1]],
    ]


LIBRARY = """
import functools, torch

def logged(function):
    @functools.wraps(function)
    def wrapper(*args, **kwargs):
        return function(*args, **kwargs)
    return wrapper

@logged
def flash_attn_varlen_func(q, k, v, cu_seqlens_q, cu_seqlens_k, max_seqlen_q, max_seqlen_k, causal=False, **more):
    return torch.nn.functional.scaled_dot_product_attention(q, k, v)

def unified_attention(query, key, value, layer_name):
    return flash_attn_varlen_func(query, key, value, *[torch.tensor([0, len(query)])] * 2, 9, 9, causal=True)
"""


def load(folder):
    (folder / "library.py").write_text(LIBRARY)
    found = importlib.util.spec_from_file_location("library", folder / "library.py")
    found.loader.exec_module(module := importlib.util.module_from_spec(found))
    return module


def test_a_dialect_is_seen_once_however_it_was_imported_and_is_left_as_it_was(tmp_path):
    q, sums = normal(5, 1, 16), torch.tensor([0, 5])
    function = load(tmp_path).flash_attn_varlen_func
    stored, before = functools.partial(function, q, q, q, sums, sums), (function.__code__, dict(vars(function)))
    signature = inspect.signature(function)
    with recording(tmp_path) as recorded:
        stored(torch.tensor(9), 9, True)
        # The namesake of vLLM's kernel is its layer, which calls a back end.
        load(tmp_path).unified_attention(q, q, q, "layer")
        stored(9, 9, rotate=True)
        assert inspect.signature(function) == signature
    assert (function.__code__, vars(function)) == before
    assert [(kind.kernel, kind.count) for kind in recorded.kinds] == [("packed_attention", 2)]
    assert recorded.gaps == ["not recorded: 1 call of flash_attn_varlen_func: no contract has `rotate`"]


def test_a_named_function_may_call_its_tensors_anything(context, tmp_path):
    def mine(query, key, value, causal=True, block=64, dropout=0.0):
        return sdpa(query, key, value)

    q = normal(1, 5, 2, 16)
    with recording(tmp_path, functions={mine: "attention"}) as recorded:
        mine(q, q, value=q)
        mine(q, q, q, dropout=0.1)
    assert arguments(context, recorded, *recorded.kinds).keys() == {"q", "k", "v", "causal"}
    assert recorded.gaps == ["not recorded: 1 call of mine: attention has no `dropout`"]


def test_what_cant_be_recorded_is_refused_before_the_block(tmp_path):
    path = tmp_path / "calls.safetensors"
    with pytest.raises(SetupError, match="the nearest is 'vllm'"), record(path, functions={attend: "vlm"}):
        pass
    with pytest.raises(SetupError, match="not a partial"), record(path, functions={functools.partial(attend): "sdpa"}):
        pass
    with record(path), pytest.raises(SetupError, match="being recorded already"), record(path):
        pass


def test_a_long_generation_is_counted_in_full_within_the_limits(tmp_path, monkeypatch):
    monkeypatch.setattr(limits, "EXACT_KINDS", 20)
    with recording(tmp_path, values=True) as recorded:
        for keys in range(1, 401):
            attend(1, keys, heads=1, dim=8)
    kinds = [kind for kind in recorded.kinds if not kind.has_values]
    assert sum(kind.calls for kind in kinds) == 400
    assert 20 < len(kinds) == sum(kind.count for kind in kinds) < 60
    assert sum(kind.calls * kind.length for kind in kinds) == pytest.approx(400 * 401 / 2, rel=0.05)

    monkeypatch.setattr(limits, "MOST_KINDS", 25)
    monkeypatch.setattr(limits, "MOST_SAMPLE_BYTES", 2000)
    with recording(tmp_path, values=True) as recorded:
        for keys in range(1, 401):
            attend(1, keys, heads=1, dim=8)
    (missed,) = recorded.missed.values()
    assert missed + sum(kind.calls for kind in recorded.kinds) == 400
    assert "the recording was full" in recorded.gaps[0]
    assert 0 < sum(map(len, recorded.blobs.values())) <= 2000


def test_a_full_disk_ends_the_recording_and_not_the_program(tmp_path, monkeypatch):
    def full(*_):
        raise OSError(errno.ENOSPC, "No space left on device")

    with recording(tmp_path) as recorded, monkeypatch.context() as patch:
        before = attend(1, 2)
        patch.setattr(os, "pwrite", full)
        assert torch.equal(attend(1, 2), before)
    assert counts(recorded) == [("B1-Sq1-Sk2-H2-Hk2-D16", 1, 0)]
    assert recorded.gaps == ["not counted: the calls of a process that could no longer be recorded"]
