"""Says where a result is wrong: the worst element, how the errors cluster, and a heat map."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn import functional

from kernelgate.expected import Sample
from kernelgate.numerics.compare import Comparison
from kernelgate.records import HUGE, HeatMap, Measure

_MOST = 0.9
_TILES = (16, 32, 64, 128)
_CELLS = 72
_UNITS = {"max": "roundoffs", "rms": "roundoffs", "bias": "roundoffs", "loose": "× (atol + rtol·|reference|)"}


@dataclass(frozen=True)
class Axis:
    """One axis of a result, for messages and heat maps."""

    name: str
    size: int
    indices: Sequence[int]
    """The positions that were compared, out of `size`."""


def axes_of(names: Sequence[str], shape: Sequence[int], sample: Sample | None = None) -> list[Axis]:
    """Returns the axes of a tensor of `shape`, or of a `sample` of it. They have the last of `names`, or numbers."""
    names = names[len(names) - len(shape) :] if len(names) >= len(shape) else [f"axis {n}" for n in range(len(shape))]
    sampled = {dim % len(shape): index.tolist() for dim, index in sample.indices.items()} if sample else {}
    return [Axis(names[dim], size, sampled.get(dim, range(size))) for dim, size in enumerate(shape)]


def position(axes: Sequence[Axis], index: Sequence[int]) -> str:
    """Spells an `index` along `axes`, as in "[row=3, column=7]"."""
    return "[" + ", ".join(f"{axis.name}={axis.indices[at]}" for axis, at in zip(axes, index, strict=True)) + "]"


def whereabouts(axes: Sequence[Axis], wrong: Tensor) -> str:
    """Says how many elements of the mask `wrong` are set, which is the first, and where along `axes` they cluster."""
    first = position(axes, _argmax(wrong.byte()))
    return "; ".join([f"{int(wrong.sum()):,} of {wrong.numel():,} elements, first at {first}", *_clusters(axes, wrong)])


def explain(name: str, axes: Sequence[Axis], comparison: Comparison) -> str:
    """Returns the message of a failed `comparison` of the result `name`: its errors, and where along `axes`."""
    problems = [comparison.misplaced] if comparison.misplaced else []
    if comparison.actual.is_floating_point():
        problems += [_over_limit(measure) for measure in comparison.measures if measure.share > 1]
    worst = _argmax(comparison.excess)
    got, want = _number(comparison.actual[worst]), _number(comparison.reference[worst])
    over = int((comparison.excess > 1).sum())
    spread = _clusters(axes, _weights(comparison.excess)) or ["no cluster along any axis"]
    return (
        f"{name}: {'; '.join(problems)}\n"
        f"  worst at {position(axes, worst)}: got {got}, expected {want}\n"
        f"  {over:,} of {comparison.excess.numel():,} elements are over the limit on their own; {'; '.join(spread)}"
    )


def heat_map(name: str, axes: Sequence[Axis], excess: Tensor) -> HeatMap:
    """Returns the heat map of the errors `excess` of `name`, over the two `axes` where they are least even."""
    axes = [*axes, *[Axis("", 1, [0])] * (2 - len(axes))]
    excess = excess.reshape([len(axis.indices) for axis in axes]).clamp(max=HUGE)
    weights = _weights(excess)
    ranked = sorted(range(len(axes)), key=lambda dim: _unevenness(_profile(weights, dim)), reverse=True)
    kept = sorted(ranked[:2])
    plane = excess.amax(ranked[2:]) if ranked[2:] else excess
    # Blocks are powers of two, so that their edges fall on those of tiles.
    blocks = [2 ** max(0, math.ceil(math.log2(size / _CELLS))) for size in plane.shape]
    cells = functional.max_pool2d(plane[None], blocks, ceil_mode=True)[0]
    return HeatMap(
        output=name,
        axes=[axes[dim].name for dim in kept],
        starts=[list(axes[dim].indices[::block]) for dim, block in zip(kept, blocks, strict=True)],
        sizes=[axes[dim].size for dim in kept],
        cells=[[float(f"{cell:.3g}") for cell in row] for row in cells.tolist()],
    )


def _number(element: Tensor) -> str:
    return f"{float(element.double()):.7g}" if element.is_floating_point() else str(int(element))


def _over_limit(measure: Measure) -> str:
    limit = f"{measure.limit:g}" + (f" + {measure.slack:.2g} for its size" if measure.slack >= 0.005 else "")
    return f"{measure.metric} error {measure.value:.3g} {_UNITS[measure.metric]}, limit {limit}"


def _argmax(values: Tensor) -> tuple[int, ...]:
    return tuple(int(at) for at in torch.unravel_index(values.argmax().cpu(), values.shape))


def _weights(excess: Tensor) -> Tensor:
    """Returns a mask of the elements that fail on their own if there are any, else the squared errors."""
    failing = excess > 1
    return failing if bool(failing.any()) else excess.square()


def _profile(weights: Tensor, dim: int) -> Tensor:
    return weights.movedim(dim, 0).reshape(weights.shape[dim], -1).sum(1, dtype=torch.float64).cpu()


def _unevenness(profile: Tensor) -> float:
    """How far the profile is from flat, in nats. Length breaks ties, since a long axis shows more."""
    flat = math.log(len(profile))
    return flat - float(torch.special.entr(profile / profile.sum().clamp(min=1e-300)).sum()) + 0.02 * flat


def _clusters(axes: Sequence[Axis], weights: Tensor) -> list[str]:
    found = []
    for dim, axis in enumerate(axes):
        profile = _profile(weights, dim)
        heaviest = profile.argsort(descending=True, stable=True)
        needed = int((profile[heaviest].cumsum(0) < _MOST * profile.sum()).sum()) + 1
        touched = int(profile.count_nonzero())
        everything = touched <= len(profile) / 2
        if touched and (everything or needed <= len(profile) / 2):
            members = sorted(axis.indices[at] for at in heaviest[: touched if everything else needed].tolist())
            found.append(f"{'all' if everything else 'most'} in {_describe(axis, members)}")
    return found


def _describe(axis: Axis, members: list[int]) -> str:
    first, last = members[0], members[-1]
    if len(members) <= 4:
        text = f"{axis.name} {', '.join(map(str, members))} of {axis.size}"
    elif last - first < 2 * len(members):
        text = f"{axis.name} {first}–{last} of {axis.size}"
    else:
        text = f"{len(members)} places along {axis.name}, from {first} to {last} of {axis.size}"
    tile = next((tile for tile in _TILES if tile < axis.size and first >= (axis.size - 1) // tile * tile), None)
    return f"{text} (the last tile of {tile})" if tile else text
