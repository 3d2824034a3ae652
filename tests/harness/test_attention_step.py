"""The short way that a decoding step takes in transformers gives what `attention` gives, or goes through it."""

import contextlib
import math
import re
from unittest import mock

import pytest
import torch
from torch.nn.functional import pad
from torch.utils.flop_counter import FlopCounterMode

from kernelgate.kernels import _attention_decode, _attention_step
from kernelgate.kernels._attention_step import attention_step
from kernelgate.kernels._helpers import Gpu, overrides
from kernelgate.kernels.attention import attention
from kernelgate.runtime import layouts
from kernelgate.suite import implementations
from kernelgate.trial import Trial

from ._models import batch, pair
from ._recorded import counts, recording

PADDING = {"bias": "B__K", "fill": "bool"}
CALLS = {
    "few keys": ({"B": 3, "Sk": 9, "H": 6, "Hk": 2, "D": 40}, 1, 0),
    "few keys, padded": ({"B": 3, "Sk": 9, "H": 2, "D": 64, **PADDING}, 1, 0),
    "split": ({"B": 2, "Sk": 601, "H": 6, "Hk": 2, "D": 72}, 1, 1),
    "split, padded": ({"B": 3, "Sk": 520, "H": 2, "Hk": 1, "D": 64, **PADDING}, 1, 1),
    "many parts": ({"B": 1, "Sk": 1200, "H": 2, "Hk": 1, "D": 16}, 1, 1),
    "a group of several tiles": ({"B": 1, "Sk": 500, "H": 140, "Hk": 2, "D": 8}, 1, 1),
    "too much for one program to join": ({"B": 1, "Sk": 700, "H": 16, "Hk": 1, "D": 256}, 2, 0),
}
"""The params of each, its launches, and the workspaces that it keeps."""


@pytest.fixture(autouse=True)
def _generating(monkeypatch):
    monkeypatch.setattr(overrides, "gpu", Gpu(90, 132))
    with torch.no_grad():
        yield


@pytest.fixture
def long_way():
    with mock.patch.object(_attention_step, "attention", wraps=attention) as spy:
        yield spy


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float32], ids=str)
@pytest.mark.parametrize("name", CALLS)
def test_layers_that_share_a_workspace_each_pass_the_strict_rule(context, long_way, name, dtype):
    (params, launches, kept), workspaces = CALLS[name], {}

    def step(q, k, v, bias=None, scale=None, **_):
        q, k, v = q.transpose(1, 2), k.transpose(1, 2).contiguous(), v.transpose(1, 2)
        return attention_step(q, k, v, bias, scale, workspaces)

    public = implementations.public(context.suite.specs["attention"])
    trial = Trial.of(context.suite, "attention", public, dtype, context.device, name).with_function(step)
    with mock.patch.object(_attention_decode, "join", wraps=_attention_decode.join) as join:
        for _ in range(2):
            args = trial.inputs(Sq=1, scale=0.2, lse=False, **params)
            trial.assess(trial.attempt(args, None), ordinary=False)
    assert (long_way.call_count, join.call_count, len(workspaces)) == (0, 2 * (launches - 1), kept)


def usual(device, keys=9, dim=16):
    generator = torch.Generator().manual_seed(0)
    q, k, v = (torch.randn(2, h, n, dim, generator=generator).to(device) for h, n in [(4, 1), (2, keys), (2, keys)])
    return {"q": q, "k": k, "v": v, "attn_mask": (k[:, :1, None, :, 0] > -1).contiguous(), "scale": 0.3}


class Subclass(torch.Tensor):
    pass


FOR_ANY_TENSOR = {
    "misaligned": layouts.odd_offset,
    "odd rows": lambda x: pad(x, (0, 1))[..., :-1],
    "channels apart": lambda x: layouts.with_gaps(x, 2, dense_rows=False),
    "negated lazily": torch._neg_view,
    "of a subclass": lambda x: x.as_subclass(Subclass),
    "in another dtype": torch.Tensor.half,
    "on another device": lambda x: x.to("meta"),
    "of another batch": lambda x: x[:1],
    "narrower": lambda x: x[..., :8],
    "of three heads": lambda x: x[:, [0, 1, 1]],
}
UNUSUAL = {
    **{f"{name} {how}": {name: change} for name in "qkv" for how, change in FOR_ANY_TENSOR.items()},
    **{f"scale {scale}": {"scale": lambda _, scale=scale: scale} for scale in (None, 1, 0.0, -0.3, math.inf, math.nan)},
    "two queries": {"q": lambda q: q.repeat(1, 1, 2, 1)},
    "fewer values": {"v": lambda v: v[:, :, :5]},
    "no keys": dict.fromkeys("kv", lambda x: x[:, :, :0]) | {"attn_mask": lambda _: None},
    "no key heads": dict.fromkeys("kv", lambda x: x[:, :0]),
    "no batch": dict.fromkeys([*"qkv", "attn_mask"], lambda x: x[:0]),
    "odd heads": dict.fromkeys("qkv", lambda x: x[..., :12]),
    "wide heads": dict.fromkeys("qkv", lambda x: x.repeat(1, 1, 1, 17)),
    "float64": dict.fromkeys("qkv", torch.Tensor.double),
    "a mask of numbers": {"attn_mask": torch.Tensor.float},
    "one mask for all rows": {"attn_mask": lambda mask: mask[:1]},
    "a mask with gaps": {"attn_mask": layouts.padded},
    "a mask on another device": {"attn_mask": lambda mask: mask.to("meta")},
}


@pytest.mark.parametrize("name", UNUSUAL)
def test_whatever_is_unusual_gets_the_result_or_the_error_of_attention(context, long_way, name):
    args = {key: UNUSUAL[name].get(key, lambda x: x)(value) for key, value in usual(context.device).items()}
    try:
        wanted = attention(*(args[x].transpose(1, 2) for x in "qkv"), bias=args["attn_mask"], scale=args["scale"])
    except (TypeError, ValueError) as error:
        with pytest.raises(type(error), match=re.escape(str(error))):
            attention_step(**args, workspaces={})
    else:
        assert torch.equal(attention_step(**args, workspaces={}), wanted)
    assert long_way.call_count == 1


def test_tensors_without_values_get_a_shape():
    assert attention_step(**usual("meta"), workspaces={}).shape == (2, 1, 4, 16)


@pytest.mark.parametrize(
    ("watcher", "calls"),
    [
        (contextlib.nullcontext, 0),
        (torch.inference_mode, 0),
        (torch.enable_grad, 1),
        (torch.autograd.forward_ad.dual_level, 1),
        (lambda: FlopCounterMode(display=False), 1),
        (lambda: torch.device("cpu"), 1),
    ],
    ids=["nothing", "inference", "autograd", "forward mode", "dispatch mode", "function mode"],
)
def test_what_watches_operators_sees_the_operator(context, long_way, watcher, calls):
    args = usual(context.device)
    with watcher():
        attention_step(**args, workspaces={})
    assert long_way.call_count == calls


@pytest.mark.parametrize("rows", [("###",), (".##", "###")], ids=["single", "padded"])
def test_a_models_steps_go_the_short_way_and_are_recorded(context, tmp_path, long_way, rows):
    _, model = pair("llama", context.device)
    with recording(tmp_path) as recorded:
        model.generate(**batch(context.device, *rows), max_new_tokens=3, do_sample=False)
    assert not recorded.gaps
    steps = [each for each in counts(recorded) if "-Sq1-" in each[0]]
    assert steps == [(f"B{len(rows)}-Sq1-Sk{keys}-H2-Hk1-D16", 2, 0) for keys in (4, 5)]
    assert not long_way.called


@pytest.mark.gpu
def test_streams_that_run_together_keep_their_own_counts():
    args, workspaces = usual("cuda", keys=4001, dim=64), {}
    queries = torch.randn(3, *args.pop("q").shape, device="cuda")
    wanted = torch.stack([attention_step(q, **args, workspaces={}) for q in queries])
    streams, found = [torch.cuda.Stream() for _ in range(2)], []
    for stream in streams:
        stream.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(stream):
            # The host gets ahead, so that the kernels of the two streams then overlap.
            torch.cuda._sleep(10**8)
    for number in range(600):
        with torch.cuda.stream(streams[number % 2]):
            found.append(attention_step(queries[number % 3], **args, workspaces=workspaces))
    torch.cuda.synchronize()
    assert len(workspaces) == 2
    assert torch.equal(torch.stack(found), wanted.repeat(200, 1, 1, 1, 1))


@pytest.mark.gpu
def test_a_captured_step_keeps_no_workspace_and_replays():
    args, workspaces = usual("cuda", keys=4001, dim=64), {}
    attention_step(**args, workspaces={})
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        out = attention_step(**args, workspaces=workspaces)
    assert not workspaces
    for _ in range(2):
        args["q"].normal_()
        graph.replay()
        assert torch.equal(out, attention_step(**args, workspaces={}))
