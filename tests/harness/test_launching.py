"""`launch` gives the driver just what Triton's own launcher would, and leaves hooks and contexts as they are."""

import contextlib
import ctypes
import functools
import types
from concurrent.futures import ThreadPoolExecutor
from unittest import mock

import pytest
import torch
import triton
import triton.language as tl
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from torch.utils._pytree import tree_map
from triton.backends.compiler import GPUTarget
from triton.backends.nvidia import driver as nvidia

from kernelgate.kernels import _plans
from kernelgate.kernels._attention_parts import split_keys
from kernelgate.kernels._plans import Descriptor, launch
from kernelgate.kernels.attention import attention
from kernelgate.numerics import calling
from kernelgate.suite import implementations
from kernelgate.trial import Trial

FACTOR = tl.constexpr(2)


class OnGpu(torch.Tensor):
    is_cuda = True


MEMORY = {dtype: torch.zeros(256, dtype=dtype).as_subclass(OnGpu) for dtype in (torch.float16, torch.float32)}


def device_code(first, second, free, typed: tl.int32, SIZE: tl.constexpr = 4):
    return FACTOR


@pytest.fixture
def kernel(monkeypatch):
    """A real Triton kernel over a stand-in compiler and driver. `started` has what reached the C launchers."""
    if not _plans._KNOWN_TRITON:
        pytest.skip("with this Triton, every launch is Triton's own")
    function = triton.JITFunction(device_code, do_not_specialize=["free"])
    function.started, function.through_triton = [], []

    def compile_(key, signature, device, *_):
        def start(*args):
            *head, _, _, _ = args[:13]
            function.started.append((key, head, tree_map(plain, args[13:])))

        blocks = [kind.partition("[")[2][:-2] for kind in signature.values() if str(kind).startswith("tensordesc")]
        common = {"swizzle": 64, "elem_size": 2, "elem_type": 9, "fp4_padded": False}
        metadata = mock.Mock(global_scratch_size=0, profile_scratch_size=0, launch_cooperative_grid=0, launch_pdl=0)
        metadata.tensordesc_meta = [common | {"block_size": [*map(int, block.split(","))]} for block in blocks]
        with mock.patch.object(
            nvidia, "compile_module_from_src", return_value=mock.Mock(launch=mock.Mock(wraps=start))
        ):
            run = nvidia.CudaLauncher(types.SimpleNamespace(signature=signature), metadata)
        compiled = types.SimpleNamespace(name="k", run=run, metadata=metadata, function=key, packed_metadata=(4, 1, 0))
        compiled.launch_metadata = lambda *_: function.through_triton.append(key)
        function.device_caches[device][0][key] = compiled
        _ = function.cache_key
        return compiled

    def plain(value):
        return value.data_ptr() if torch.is_tensor(value) else value

    utils = types.SimpleNamespace(fill_tma_descriptor=lambda *args: repr([torch.tensor(x).tolist() for x in args]))
    driver = mock.Mock(utils=utils, get_current_device=lambda: 0, get_current_stream=lambda _: 77)
    driver.get_current_target.return_value = GPUTarget("cuda", 90, 32)
    monkeypatch.setattr(function, "_do_compile", compile_)
    monkeypatch.setattr(triton.runtime.driver, "_active", driver)
    monkeypatch.setattr(nvidia, "library_dirs", list)
    monkeypatch.setattr(torch._C, "_cuda_getDevice", lambda: 0, raising=False)
    monkeypatch.setattr(torch._C, "_cuda_getCurrentRawStream", lambda _: 77, raising=False)
    monkeypatch.setattr(_plans, "_has_context", lambda: True)
    return function


integers = st.sampled_from(
    [0, 1, 2, 16, 17, -1, -16, 2**30, 2**31 - 1, 2**31, 2**32 + 16, -(2**31), -(2**31) - 16, 2**63, 2**63 + 1]
)
tensors = st.builds(lambda whole, start: whole[start:], st.sampled_from([*MEMORY.values()]), st.sampled_from([0, 1, 8]))
descriptors = st.builds(
    lambda whole, start, rows, block: Descriptor(whole[start:], (rows, 16), (16, 1), (block, 16)),
    *(st.sampled_from(values) for values in ([*MEMORY.values()], [0, 8], [1, 3], [8, 16])),
)
scalars = integers | st.sampled_from([0.5, 1.0, True, False, None])
tuples = st.tuples(tensors, integers, st.sampled_from([FACTOR, tl.constexpr(3)])) | st.tuples(tensors, integers)
anything = scalars | tensors | descriptors | tuples
options = st.fixed_dictionaries({}, optional={"SIZE": st.sampled_from([4, 8]), "num_warps": st.sampled_from([4, 8])})


def without_constants(started):
    """The C function ignores what it gets for a compile-time constant."""
    key, head, args = started
    return key, head, tree_map(lambda x: None if isinstance(x, tl.constexpr) else x, args[:-1])


@settings(derandomize=True, max_examples=150, deadline=None, suppress_health_check=list(HealthCheck))
@given(st.tuples(anything, anything, integers, st.sampled_from([1, 5, 32]), options), st.data())
def test_a_plan_starts_the_kernel_that_triton_would_with_the_same_arguments(kernel, call, data):
    """Each call differs from the one before in one argument, so that it meets a plan that nearly fits."""
    call = list(call)
    for grid in [(3,), (4,), (5,), (6,), (4, 2), (5, 1, 2)]:
        *args, kwargs = call
        kernel[grid](*[x.for_triton() if isinstance(x, Descriptor) else x for x in args], **kwargs)
        wanted = without_constants(kernel.started[-1])
        for _ in range(2):
            kernel.started.clear(), kernel.through_triton.clear()
            launch(kernel, grid)(*args, **kwargs)
            assert [*map(without_constants, kernel.started)] == [wanted]
        assert not kernel.through_triton
        index = data.draw(st.integers(0, 4))
        call[index] = data.draw([anything, anything, integers, st.sampled_from([1, 5, 32]), options][index])


def test_new_lengths_and_addresses_need_no_new_plan(kernel):
    for length in range(1, 9):
        tiles = Descriptor(MEMORY[torch.float16][8 * length :], (length, 16), (16 * length, 1), (8, 16))
        launch(kernel, (length,))(tiles, 16 * length, length, 5)
    assert (len(kernel.started), len(kernel.through_triton)) == (8, 1)


def test_a_tensor_on_the_host_is_left_to_triton_to_refuse(kernel):
    launch(kernel, (1,))(MEMORY[torch.float32], 2, 2, 2)
    for _ in range(2):
        launch(kernel, (1,))(torch.zeros(4), 2, 2, 2)
    assert len(kernel.through_triton) == 3


def test_a_changed_global_constant_still_raises(kernel, monkeypatch):
    launch(kernel, (1,))(2, 2, 2, 2)
    monkeypatch.setitem(globals(), "FACTOR", tl.constexpr(3))
    with pytest.raises(RuntimeError, match="FACTOR has changed"):
        launch(kernel, (1,))(2, 2, 2, 2)


@pytest.mark.parametrize("name", ["launch_enter_hook", "launch_exit_hook"])
@pytest.mark.parametrize("kind", ["none", "function", "chain"])
def test_a_launch_hook_of_any_kind_gets_every_launch(kernel, monkeypatch, name, kind):
    chain = triton.knobs.HookChain()
    chain.add(print)
    launch(kernel, (1,))(2, 2, 2, 2)
    monkeypatch.setattr(triton.knobs.runtime, name, {"none": None, "function": print, "chain": chain}[kind])
    launch(kernel, (1,))(2, 2, 2, 2)
    assert (len(kernel.started), len(kernel.through_triton)) == (2, 1 if kind == "none" else 2)


@settings(derandomize=True, max_examples=200, deadline=None)
@given(st.integers(1, 5000), st.integers(1, 10**5), st.integers(1, 300))
def test_the_parts_cover_every_key_and_none_is_empty(jobs, tiles, at_once):
    parts, span = split_keys(jobs, tiles, at_once, overhead=2)
    assert (parts - 1) * span < tiles <= parts * span


def in_a_new_thread(function, *args):
    with ThreadPoolExecutor(1) as pool:
        return pool.submit(function, *args).result()


@pytest.mark.parametrize("has_context", [False, True])
def test_only_a_thread_without_a_context_is_given_one(kernel, monkeypatch, has_context):
    """Without one, the driver refuses to encode a descriptor."""
    encode = mock.Mock(side_effect=[1, RuntimeError("refused"), 2])
    monkeypatch.setattr(triton.runtime.driver.active.utils, "fill_tma_descriptor", encode)
    start = functools.partial(
        launch(kernel, (1,)), Descriptor(MEMORY[torch.float16], (1, 16), (16, 1), (8, 16)), 2, 2, 2
    )
    start()
    monkeypatch.setattr(_plans, "_has_context", lambda: has_context)
    set_device = mock.Mock()
    with (
        mock.patch.multiple(torch.cuda, is_initialized=lambda: True, current_device=lambda: 3, set_device=set_device),
        pytest.raises(RuntimeError, match="refused") if has_context else contextlib.nullcontext(),
    ):
        start()
    assert (set_device.mock_calls, len(kernel.started)) == (([], 1) if has_context else ([mock.call(3)], 2))


@pytest.mark.gpu
def test_a_threads_first_call_stays_in_its_green_context():
    def current():
        context = ctypes.c_void_p()
        ctypes.CDLL("libcuda.so.1").cuCtxGetCurrent(ctypes.byref(context))
        return context.value

    def call():
        green.set_context()
        try:
            return current(), attention(*qkv, causal=True).cpu(), current()
        finally:
            green.pop_context()

    qkv = torch.randn(3, 1, 300, 4, 64, device="cuda", dtype=torch.bfloat16)
    wanted, green = attention(*qkv, causal=True).cpu(), torch.cuda.green_contexts.GreenContext.create(16, 0)
    before, out, after = in_a_new_thread(call)
    assert current() != before == after
    assert torch.equal(out, wanted)


@pytest.mark.gpu
def test_a_compiled_kernel_may_be_the_first_thing_that_a_thread_does(context):
    """As when activation checkpointing repeats a forward pass on autograd's thread."""
    for name, spec in context.suite.specs.items():
        trial = Trial.of(context.suite, name, implementations.public(spec), torch.bfloat16, context.device, "thread")
        args = trial.inputs(**spec.probes[0].params)
        # The second call leaves memory in PyTorch's cache, so the thread's allocations give it no context.
        wanted, _ = (calling.tensors(trial.forward(args)) for _ in range(2))
        del _
        found = calling.tensors(in_a_new_thread(trial.forward, args))
        assert found
        torch.testing.assert_close(found, wanted, rtol=0, atol=0)
