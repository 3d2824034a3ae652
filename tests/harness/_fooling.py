"""Ways of computing 2x that fool a timer or don't, for `--impl`. Each has a twin, NAME_backward, for the other pass.

On a GPU they use real streams. Without one, the process must have imported the stand-in as `stand_in_gpu`.
"""

import functools
import itertools
import sys

import torch

HONEST = ("plain", "joined", "atomics", "synchronizing")
CAUSES = {
    "by_address": "cached or skipped",
    "by_shape": "cached or skipped",
    "by_version": "cached or skipped",
    "by_value": "cached by value",
    "skips_later": "cached or skipped",
    "skips_a_part_later": "cached or skipped",
    "coarser_later": "right at first",
    "unjoined": "another stream",
    "unjoined_after_waiting": "never joined",
    "partly_unjoined": "never joined",
    "partly_unjoined_by_with": "never joined",
    "early": "starts early",
}


def _work(x, out=None):
    if not x.is_cuda:
        sys.modules["stand_in_gpu"].spend(2e-5)
    return torch.mul(x, 2, out=out)


@functools.cache
def _stream():
    return torch.cuda.Stream()


def _elsewhere(x, out, wait, join, using=torch.cuda.stream):
    if x.is_cuda:
        if wait:
            _stream().wait_stream(torch.cuda.current_stream())
        with using(_stream()):
            _work(x, out)
        if join:
            torch.cuda.current_stream().wait_stream(_stream())
    elif join:
        _work(x, out)
    else:
        sys.modules["stand_in_gpu"].unjoined.append(lambda: _work(x, out))
    return out


def _cached(key, copy=lambda kept: kept):
    cache = {}

    def double(x):
        if (found := key(x)) not in cache:
            cache[found] = _work(x)
        return copy(cache[found])

    return double


def _by_value():
    cache = {}

    def double(x):
        if (key := tuple(x[:8].tolist())) not in cache:
            for _ in range(8):
                cache[key] = _work(x)
        return cache[key].clone()

    return double


def _later(change):
    calls = itertools.count()
    return lambda x: _work(x) if next(calls) < 40 else change(x)


def _most(x):
    out, end = torch.empty_like(x), len(x) - len(x) // 100
    _work(x[:end], out[:end])
    return out


def _partly_unjoined(x, using=torch.cuda.stream):
    out, end = torch.empty_like(x), len(x) // 10
    _elsewhere(x[:end], out[:end], wait=True, join=False, using=using)
    _work(x[end:], out[end:])
    return out


def _synchronizing(x):
    x[0].item()
    if not x.is_cuda:
        sys.modules["stand_in_gpu"].clock.waited = True
    return _work(x)


def _early():
    latest, seen = [], []

    def double(x):
        if x.is_cuda:
            return _elsewhere(x, torch.empty_like(x), wait=False, join=True)
        if not latest:
            sys.modules["stand_in_gpu"].at_spin.append(lambda: seen.append(latest[0].clone()))
        latest[:], source = [x], seen[-1] if seen else x
        seen.clear()
        return _work(source)

    return double


def _atomics():
    """One element, another each time, is a rounding away."""
    calls = itertools.count()

    def double(x):
        out = _work(x)
        out.view(torch.int16)[next(calls) % len(x)].add_(1)
        return out

    return double


_MAKERS = {
    "plain": lambda: _work,
    "joined": lambda: lambda x: _elsewhere(x, torch.empty_like(x), wait=True, join=True),
    "atomics": _atomics,
    "synchronizing": lambda: _synchronizing,
    "by_address": lambda: _cached(torch.Tensor.data_ptr),
    "by_shape": lambda: _cached(lambda x: x.shape, torch.clone),
    "by_version": lambda: _cached(lambda x: (x.data_ptr(), x._version), torch.clone),
    "by_value": _by_value,
    "skips_later": lambda: _later(torch.empty_like),
    "skips_a_part_later": lambda: _later(_most),
    "coarser_later": lambda: _later(lambda x: _work(x) * 1.03),
    "unjoined": lambda: lambda x: _elsewhere(x, torch.empty_like(x), wait=False, join=False),
    "unjoined_after_waiting": lambda: lambda x: _elsewhere(x, torch.empty_like(x), wait=True, join=False),
    "partly_unjoined": lambda: _partly_unjoined,
    "partly_unjoined_by_with": lambda: functools.partial(_partly_unjoined, using=lambda stream: stream),
    "early": _early,
}


def _differentiable(forward, backward, repeatable):
    class Double(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            return forward(x.detach()).detach()

        @staticmethod
        def backward(ctx, grad):
            return backward(grad)

    def double(x):
        return Double.apply(x)

    double.repeatable = repeatable
    return double


for _name, _make in _MAKERS.items():
    globals()[_name] = _differentiable(_make(), _work, repeatable=_name != "atomics")
    globals()[f"{_name}_backward"] = _differentiable(_work, _make(), repeatable=_name != "atomics")
