"""Times a kernel beside its rivals, with the stopwatches that users have. `targets.py` lists what is timed."""

import functools
import importlib
import statistics
import time
from collections.abc import Callable
from dataclasses import dataclass

import torch
import triton.testing
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils._pytree import tree_leaves

from kernelgate.draw import Draw
from kernelgate.numerics import calling
from kernelgate.suite import signatures


def do_bench(call):
    return triton.testing.do_bench(call, return_mode="median") / 1e3


def replayed(call):
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        call()
    return do_bench(graph.replay)


def by_the_clock(calls, wait):
    samples = []
    for call in calls:
        torch.cuda.synchronize()
        start = time.perf_counter()
        call()
        if wait:
            torch.cuda.synchronize()
        samples.append(time.perf_counter() - start)
    return statistics.median(samples)


TIMERS = {
    "do_bench": do_bench,
    "graph": replayed,
    "wall": lambda call: by_the_clock([call] * 300, wait=True),
    "host": lambda call: by_the_clock([call] * 300, wait=False),
}


def spec_of(kernel):
    return importlib.import_module(f"tests.test_{kernel}").SPEC


def fa2(q, k, v, window=-1, causal=False, **_):
    sizes, sides = (q.shape[1], k.shape[1]), {"window_size_left": window, "window_size_right": window}
    return torch.ops.aten._flash_attention_forward(q, k, v, None, None, *sizes, 0.0, causal, False, **sides)[0]


def sdpa(q, k, v, causal, bias=None, **_):
    by_head = (tensor.transpose(1, 2) for tensor in (q, k, v))
    return torch.nn.functional.scaled_dot_product_attention(*by_head, bias, is_causal=causal).transpose(1, 2)


def cudnn(q, k, v, causal, bias=None, **_):
    by_head = (tensor.transpose(1, 2) for tensor in (q, k, v))
    results = torch.ops.aten._scaled_dot_product_cudnn_attention(*by_head, bias, q.requires_grad, is_causal=causal)
    return results[0].transpose(1, 2)


def load_fa3():
    function = importlib.import_module("flash_attn_interface").flash_attn_func
    # 0 lets it split the keys, which costs it time where there are many queries.
    return lambda q, k, v, causal, **_: function(q, k, v, causal=causal, num_splits=int(q.shape[1] == k.shape[1]))


BARE = {"fa2": lambda: fa2, "sdpa": lambda: sdpa, "cudnn": lambda: cudnn, "fa3": load_fa3}
"""Dense rivals are called without their adapters, whose checks would count as their host time."""


@dataclass(frozen=True)
class Call:
    kernel: str
    params: dict
    passes: str = "forward"
    dtype: torch.dtype = torch.bfloat16

    def moved_bytes(self, spec, args):
        if spec.work:
            return spec.work(args, self.passes == "backward").bytes
        return sum(part.nbytes for part in tree_leaves([args, spec.kernel(**args)]) if torch.is_tensor(part))

    def made(self, name=None) -> Callable:
        """By the peer of that name, by ours, or as a copy of as many bytes."""
        spec = spec_of(self.kernel)
        args = spec.make_inputs(Draw(self.dtype, "cuda", 0), **self.params)
        if name == "copy":
            source = torch.randn(int(self.moved_bytes(spec, args)) // 8, device="cuda")
            return functools.partial(torch.empty_like(source).copy_, source)
        loaders = {peer.name: peer.load for peer in spec.peers} | ({} if spec.dialects else BARE)
        function = loaders[name]() if name else spec.kernel
        differentiated = [each.name for each in spec.inputs if each.grad and each.name in args]
        leaves = [] if self.passes == "forward" else [args[name].requires_grad_() for name in differentiated]
        # A dialect's translation isn't timed.
        positional, keywords = calling.split(spec, args)
        prepare = signatures.first_step(function) or functools.partial(functools.partial, function)
        forward = prepare(*positional, **keywords)
        if self.passes == "forward":
            return forward
        outputs = forward()
        grads = [torch.randn_like(output) for output in (outputs if isinstance(outputs, tuple) else [outputs])]
        if self.passes == "backward":
            return lambda: torch.autograd.grad(outputs, leaves, grads, retain_graph=True)
        return lambda: torch.autograd.grad(forward(), leaves, grads)


@dataclass(frozen=True)
class Target:
    """How fast a call should be, beside its rivals."""

    shape: str
    call: Call
    rivals: tuple[str, ...]
    """The fastest counts."""
    least: float
    """Its time over ours."""
    timer: str = "do_bench"
    other_call: Call | None = None
    """What the rivals do, if not the same. Our own kernel is a rival under its name."""

    @functools.cached_property
    def measured(self):
        """Our seconds, and the fastest rival with its seconds. None if no rival is installed."""
        timer, theirs, times = TIMERS[self.timer], self.other_call or self.call, []
        ours = self.call.made()
        for name in self.rivals:
            try:
                rival = theirs.made(None if name == theirs.kernel else name)
            except ImportError:
                continue
            rival(), ours()
            # In both orders, since whoever comes second finds the card warmer.
            first, second, third, fourth = map(timer, (ours, rival, rival, ours))
            times.append(((first + fourth) / 2, name, (second + third) / 2))
        return min(times, key=lambda each: each[2], default=None)

    def row(self):
        return [f"`{self.call.kernel}` {self.call.passes}", self.shape, self.timer, *figures(self.least, self.measured)]


@dataclass(frozen=True)
class GeometricMean:
    shape: str
    targets: list[Target]
    least: float

    def row(self):
        each, mean = [target.measured for target in self.targets], None
        if all(each):
            ours, names, theirs = zip(*each, strict=True)
            mean = statistics.geometric_mean(ours), names[0], statistics.geometric_mean(theirs)
        first = self.targets[0]
        return [f"`{first.call.kernel}` forward", self.shape, first.timer, *figures(self.least, mean)]


def figures(least, measured):
    if measured is None:
        return [f"{least:.2f}", "", "absent", "", "not measured"]
    seconds, rival, rival_seconds = measured
    ratio = rival_seconds / seconds
    times = [f"{seconds * 1e6:,.1f}", f"{rival} {rival_seconds * 1e6:,.1f}"]
    return [f"{least:.2f}", *times, f"{ratio:.2f}", "met" if ratio >= least else "**missed**"]


def generating(rival=None):
    """600 steps of decoding, each with one more key."""
    q, k, v = (torch.randn(1, n, h, 128, device="cuda", dtype=torch.bfloat16) for n, h in [(1, 32), *[(2700, 8)] * 2])
    attend = rival or spec_of("attention").kernel
    attend(q, k[:, :2099], v[:, :2099])
    torch.cuda.synchronize()
    start = time.perf_counter()
    for keys in range(2100, 2700):
        attend(q, k[:, :keys], v[:, :keys])
    torch.cuda.synchronize()
    return (time.perf_counter() - start) / 600


def sdpa_flash(*tensors):
    by_head = (tensor.transpose(1, 2) for tensor in tensors)
    return torch.nn.functional.scaled_dot_product_attention(*by_head, enable_gqa=True)


class Generation:
    def row(self):
        with sdpa_kernel(SDPBackend.FLASH_ATTENTION):
            theirs = generating(sdpa_flash)
        measured = generating(), "sdpa", theirs
        return ["`attention` forward", "1 query, 2100 to 2700 keys", "loop", *figures(1, measured)]


@dataclass(frozen=True)
class NewLengths:
    """Host time at lengths that the process has never seen, against that at the same lengths again."""

    call_at: Callable[[int], Call]

    def row(self):
        # The first few meet every specialisation, and so do all the compiling.
        calls = [self.call_at(length).made() for length in range(1000, 1100)]
        for call in calls[:40]:
            call()
        new, repeated = (by_the_clock(calls[40:], wait=False) for _ in range(2))
        kernel = self.call_at(1).kernel
        return [f"`{kernel}` forward", "a new length", "host", *figures(1 / 1.2, (new, "again", repeated))]
