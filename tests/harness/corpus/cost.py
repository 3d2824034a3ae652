"""Measures `assert_correct` against the usual test: the kernel, a float32 reference and `assert_close`, with gradients.

`python -m tests.harness.corpus.cost` prints CPU time and peak memory, each measured in a process of its own.
"""

import ctypes
import multiprocessing
import re
import sys
import time
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import torch
import torch.nn.functional as F

from kernelgate import assert_correct

from . import BF16, Random
from .authors import fused


def _rms_norm(x, w):
    return x * (x.square().mean(-1, keepdim=True) + 1e-6).rsqrt() * w


def _swiglu(a, b):
    return F.silu(a) * b


def _softmax(x):
    return x.softmax(-1)


def _attention(q, k, v):
    return (q @ k.mT / 8).softmax(-1) @ v


def _paged(q, keys, values, table):
    return _attention(q, *(pool[table].flatten(0, 1)[:100].transpose(0, 1) for pool in (keys, values)))


def _pages(random, times):
    pools = [random(205 * times, 16, 8, 64, grad=False) for _ in "kv"]
    return random(8, 4, 64, grad=False), *pools, torch.arange(7) * 29


# The kernel, the reference, and the arguments at so many times the usual size.
WORKLOADS = {
    "softmax": (fused(_softmax), _softmax, lambda random, times: [random(256 * times, 4096)]),
    "RMSNorm": (fused(_rms_norm), _rms_norm, lambda random, times: [random(256 * times, 4096), random(4096)]),
    "SwiGLU": (_swiglu, _swiglu, lambda random, times: [random(256 * times, 4096) for _ in "ab"]),
    "matmul": (fused(torch.mm), torch.mm, lambda random, times: [random(512 * times, 1024), random(1024, 1024)]),
    "attention": (
        F.scaled_dot_product_attention,
        _attention,
        lambda random, times: [random(times, 4, 512, 64) for _ in "qkv"],
    ),
    "paged": (_paged, _paged, _pages),
}


def _usual_test(kernel, reference, args):
    wide = [x.detach().float().requires_grad_(x.requires_grad) if x.is_floating_point() else x for x in args]
    got, want = [kernel(*args)], [reference(*wide)]
    if got[0].requires_grad:
        grad = torch.randn_like(got[0])
        got += torch.autograd.grad(got[0], args, grad)
        want += torch.autograd.grad(want[0], wide, grad.float())
    for ours, theirs in zip(got, want, strict=True):
        torch.testing.assert_close(ours.float(), theirs, atol=0.08, rtol=0.08)


def _bytes(field):
    return 1024 * int(re.search(rf"{field}:\s*(\d+)", Path("/proc/self/status").read_text())[1])


def measure(test, name, times):
    """Returns the CPU seconds of the faster of two tests, and the peak memory, inputs included."""
    torch.set_num_threads(1)
    torch.manual_seed(0)
    kernel, reference, make = WORKLOADS[name]
    test(fused(_softmax), _softmax, [Random(BF16, "cpu")(8, 8)])
    args, seconds, peaks = make(Random(BF16, "cpu"), times), [], []
    for _ in range(2):
        ctypes.CDLL(None).malloc_trim(0)
        Path("/proc/self/clear_refs").write_text("5")
        before, start = _bytes("VmRSS"), time.process_time()
        test(kernel, reference, args)
        seconds.append(time.process_time() - start)
        peaks.append(_bytes("VmHWM") - before + sum(x.nbytes for x in args))
    return min(seconds), min(peaks)


def main():
    print(f"{'':22}{'assert_close':>20}{'assert_correct':>20}{'time':>8}{'memory':>8}")
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn"), max_tasks_per_child=1) as pool:
        for times in map(int, sys.argv[1:] or (1, 10)):
            for name in WORKLOADS:
                usual, ours = (
                    pool.submit(measure, test, name, times).result() for test in (_usual_test, assert_correct)
                )
                cells = "".join(f"{seconds:9.3f} s{peak / 2**20:5.0f} MiB" for seconds, peak in (usual, ours))
                print(f"{name:18}×{times:<3}{cells}{ours[0] / usual[0]:8.1f}{ours[1] / usual[1]:8.1f}", flush=True)


if __name__ == "__main__":
    main()
