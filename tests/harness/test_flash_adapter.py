"""The FlashAttention adapters, against stand-ins with the published signatures: no package runs without CUDA."""

import importlib.machinery
import math
import sys
import types

import pytest
import torch

from ..peers import _flash, attention, sliding_window


def attend(q, k, v, scale, causal, window, blind_lse):
    """What both packages document: a mask aligned bottom right, in which a side of −1 has no limit."""
    queries, keys = q.shape[1], k.shape[1]
    distance = torch.arange(keys) - torch.arange(queries)[:, None] - (keys - queries)
    left, right = (math.inf if side < 0 else side for side in window)
    visible = (distance >= -left) & (distance <= (0 if causal else right))
    logits = torch.einsum("bihd,bjhd->bhij", q.float(), k.float()) * (scale or q.shape[3] ** -0.5)
    logits = logits.masked_fill(~visible, -math.inf)
    out = torch.einsum("bhij,bjhd->bihd", logits.softmax(-1).nan_to_num(0), v.float()).to(q.dtype)
    return out, logits.logsumexp(-1).masked_fill(~visible.any(1), blind_lse)


def flash_attn_2(
    q,
    k,
    v,
    dropout_p=0.0,
    softmax_scale=None,
    causal=False,
    window_size=(-1, -1),
    softcap=0.0,
    alibi_slopes=None,
    deterministic=False,
    return_attn_probs=False,
):
    """`flash_attn.flash_attn_func` as of 2.7."""
    assert not any((dropout_p, softcap, alibi_slopes))
    out, lse = attend(q, k, v, softmax_scale, causal, window_size, blind_lse=math.inf)
    return (out, lse, None) if return_attn_probs else out


def flash_attn_3(
    q,
    k,
    v,
    softmax_scale=None,
    causal=False,
    qv=None,
    q_descale=None,
    k_descale=None,
    v_descale=None,
    window_size=(-1, -1),
    attention_chunk=0,
    softcap=0.0,
    num_splits=1,
    pack_gqa=None,
    deterministic=False,
    sm_margin=0,
    return_attn_probs=False,
):
    """`flash_attn_interface.flash_attn_func`."""
    assert not any((qv, q_descale, k_descale, v_descale, attention_chunk, softcap))
    out, lse = attend(q, k, v, softmax_scale, causal, window_size, blind_lse=-math.inf)
    return (out, lse) if return_attn_probs else out


def flash_attn_3_with_lse(q, k, v, softmax_scale=None, causal=False, window_size=(-1, -1)):
    """Before `return_attn_probs`."""
    return attend(q, k, v, softmax_scale, causal, window_size, blind_lse=-math.inf)


def flash_attn_4(
    q, k, v, qv=None, softmax_scale=None, causal=False, window_size=(None, None), deterministic=False, return_lse=False
):
    """`flash_attn.cute.flash_attn_func` as of 4.0.0b43."""
    assert qv is None
    assert all(side is None or side >= 0 for side in window_size)
    flash_attn_4.deterministic = deterministic
    sides = [-1 if side is None else side for side in window_size]
    out, lse = attend(q, k, v, softmax_scale, causal, sides, blind_lse=-math.inf)
    return out, lse if return_lse else None


@pytest.fixture
def install(monkeypatch):
    def install(name, origin="stand-in", **members):
        module = types.ModuleType(name)
        vars(module).update(members, __spec__=importlib.machinery.ModuleSpec(name, None, origin=origin))
        monkeypatch.setitem(sys.modules, name, module)

    return install


@pytest.fixture(params=["fa2", "fa3", "fa3-with-lse", "fa4"])
def adapter(request, install):
    install("flash_attn", flash_attn_func=flash_attn_2)
    install("flash_attn_interface", flash_attn_func=flash_attn_3 if request.param == "fa3" else flash_attn_3_with_lse)
    install("flash_attn.cute", flash_attn_func=flash_attn_4)
    return getattr(_flash, f"load_{request.param[:3]}")()


def draw(queries=5, keys=7, device="cpu"):
    generator = torch.Generator().manual_seed(0)
    shapes = [(2, length, 3, 8) for length in (queries, keys, keys)]
    return [torch.randn(shape, generator=generator).to(device, torch.bfloat16) for shape in shapes]


@pytest.mark.parametrize("causal", [False, True])
@pytest.mark.parametrize("scale", [None, 0.9])
def test_the_mask_and_the_scale_reach_the_package(adapter, causal, scale):
    q, k, v = draw()
    out, lse = attend(q, k, v, scale, causal, (-1, -1), -math.inf)
    assert torch.equal(adapter(q, k, v, causal=causal, scale=scale), out)
    torch.testing.assert_close(
        adapter(q, k, v, causal=causal, scale=scale, return_lse=True), (out, lse), rtol=0, atol=0
    )


def test_a_query_that_sees_nothing_has_an_lse_of_minus_infinity(adapter):
    _, lse = adapter(*draw(queries=7, keys=4), causal=True, return_lse=True)
    assert (lse[..., :3] == -math.inf).all()
    assert lse[..., 3:].isfinite().all()


def test_only_out_carries_a_gradient_and_the_package_gets_it_aligned(install):
    received = []

    def watched(q, k, v, **keywords):
        out, lse, _ = flash_attn_2(q, k, v, **keywords)
        out.grad_fn.register_prehook(lambda grads: received.extend(grads))
        return out, lse, None

    install("flash_attn", flash_attn_func=watched)
    out, lse = _flash.load_fa2()(*(tensor.requires_grad_() for tensor in draw()), return_lse=True)
    out.sum().backward()
    assert not lse.requires_grad
    assert [grad.is_contiguous() for grad in received] == [True]


@pytest.mark.parametrize(
    ("edit", "scale", "reason"),
    [
        (lambda tensor: tensor.float(), None, "bfloat16 and float16"),
        (lambda tensor: tensor[:, :0], None, "empty"),
        (lambda tensor: tensor.repeat(1, 1, 1, 2)[..., 1:9], None, "16-byte"),
        (lambda tensor: tensor[:1].expand(65_536, -1, -1, -1), None, "65,535"),
        (lambda tensor: tensor, -1.0, "positive"),
    ],
    ids=["float32", "empty", "misaligned", "huge-batch", "negative-scale"],
)
def test_a_call_beyond_the_package_is_declined_with_its_reason(adapter, edit, scale, reason):
    with pytest.raises(NotImplementedError, match=reason):
        adapter(*map(edit, draw()), scale=scale)


@pytest.mark.parametrize(("window", "sides"), [(2, (2, 2)), ((3, 0), (3, 0)), ((0, 2**40), (0, -1))])
def test_a_sliding_window_reaches_the_package_as_left_and_right(install, window, sides):
    install("flash_attn", flash_attn_func=flash_attn_2)
    q, k, v = draw(queries=7)
    assert torch.equal(sliding_window.load_fa2()(q, k, v, window), attend(q, k, v, None, False, sides, 0)[0])


def test_the_package_is_named_with_its_version(install):
    install("flash_attn", __version__="2.8.3")
    assert _flash.fa2_source() == "flash-attn 2.8.3"


def test_a_namespace_package_leaves_pytorchs_copy_in_use(install):
    install("flash_attn", origin=None)
    assert "PyTorch" in _flash.fa2_source()
    # On the meta device PyTorch checks the call against the operator's schema.
    out, lse = _flash.load_fa2()(*draw(device="meta"), causal=True, return_lse=True)
    assert (out.shape, lse.shape) == ((2, 5, 3, 8), (2, 3, 5))


def test_an_absent_flash_attention_3_does_not_load(monkeypatch):
    monkeypatch.setitem(sys.modules, "flash_attn_interface", None)
    with pytest.raises(ImportError, match="flash_attn_interface"):
        _flash.load_fa3()


def test_a_flash_attention_3_without_lse_declines_only_that(install):
    install("flash_attn_interface", flash_attn_func=lambda *args, **options: flash_attn_3_with_lse(*args, **options)[0])
    install("flash_attn_3", __version__="3.0.0.b1")
    q, k, v = draw()
    assert torch.equal(_flash.load_fa3()(q, k, v, causal=True), attend(q, k, v, None, True, (-1, -1), 0)[0])
    with pytest.raises(NotImplementedError, match="no lse"):
        _flash.load_fa3()(q, k, v, return_lse=True)
    assert _flash.fa3_source() == "flash_attn_interface 3.0.0.b1"


@pytest.mark.parametrize("name", ["fa4", "fa4-repeatable"])
def test_flash_attention_4_is_asked_to_repeat_its_bits_where_it_is_held_to_that(install, name):
    install("flash_attn.cute", flash_attn_func=flash_attn_4)
    (peer,) = (peer for peer in attention.PEERS if peer.name == name)
    peer.load()(*draw())
    assert flash_attn_4.deterministic == peer.repeatable == (name == "fa4-repeatable")
