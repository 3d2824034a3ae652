"""Refuses times that can't be those of the work, though every result was right."""

import statistics

from kernelgate.bench import InvalidTiming, timing
from kernelgate.bench.checked import CheckedCall
from kernelgate.bench.workload import Values
from kernelgate.numerics import calling
from kernelgate.spec import Work

# A good kernel may pass PyTorch's copy or matmul, but not by this factor.
_HEADROOM = 2
# What a copy takes however small it is.
_LAUNCH_SECONDS = 5e-6
_UNSEEN_FACTOR, _UNSEEN_SECONDS = 1.15, 3e-6
_LEAST_PAIRS, _MOST_PAIRS = 3, 12
_LONG_SECONDS = 0.01


def work_of(call: CheckedCall) -> Work:
    spec, args = call.trial.spec, call.workload.known[0].args
    if spec.work:
        return spec.work(args, call.backward)
    return Work(0, call.result_bytes + sum(tensor.nbytes for tensor in calling.tensors(args).values()))


def check_reachable(call: CheckedCall, seconds: float, copy_seconds: float) -> None:
    """Raises InvalidTiming if `seconds` is far less than a matmul needs, or than `copy_seconds` to move the bytes."""
    work = work_of(call)
    # Without `Spec.work` only the results are sure to be moved: a gather reads little of its input.
    moved = work.bytes if call.trial.spec.work else call.new_bytes
    copy = copy_seconds * moved / work.bytes if work.bytes else 0.0
    if seconds < (copy - _LAUNCH_SECONDS) / _HEADROOM:
        raise _unreachable(seconds, f"{moved / 2**20:,.1f} MiB, which a copy moves in {copy * 1e6:,.1f} µs")
    if not work.flops:
        return
    matmul = work.flops / timing.matmul_rate()
    # Tensor cores are twice as fast on 8 bits, to which an approximate peer may round too.
    eight_bits = any(tensor.element_size() == 1 for tensor in call.workload.inputs.tensors.values())
    if seconds < matmul / _HEADROOM / (2 if eight_bits or call.trial.impl.declared.approximate else 1):
        raise _unreachable(seconds, f"{work.flops:.3g} operations, which a matmul does in {matmul * 1e6:,.1f} µs")


def _unreachable(seconds: float, work: str) -> InvalidTiming:
    return InvalidTiming(
        f"the hardware can't reach this time: {seconds * 1e6:,.1f} µs for {work}. "
        "Work is cached, skipped or on another stream, or the spec's `work` counts too much"
    )


def check_unseen_values(call: CheckedCall, watch: timing.Stopwatch) -> float:
    """Returns the seconds of `call` by `watch`. Raises InvalidTiming if it is slower on new values, as a cache is."""

    def sample(values: Values) -> float:
        call.judge()
        call.prepare(values)
        seconds = watch.sample()
        call.judge()
        return seconds

    # Unseen values have the first draw's integers, and so as much work.
    first, second = call.workload.known
    known: list[float] = []
    unseen: list[float] = []
    for pairs in range(1, _MOST_PAIRS + 1):
        values = call.workload.unseen(call.backward)
        if known:
            # Drawing leaves the host's caches cold.
            sample(second)
        known.append(sample(first))
        unseen.append(sample(values))
        del values
        seconds = statistics.median(known)
        enough = pairs >= _LEAST_PAIRS or seconds > _LONG_SECONDS
        if enough and min(unseen) <= seconds * _UNSEEN_FACTOR + _UNSEEN_SECONDS:
            return seconds
    raise InvalidTiming(
        f"work is cached by value: a call takes {seconds * 1e6:,.1f} µs on values that it has seen, "
        f"and at least {min(unseen) * 1e6:,.1f} µs on new ones"
    )
