"""Says where a result is wrong: the worst element, how the errors cluster, and a heat map."""

import itertools
import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

import torch
from torch import Tensor
from torch.nn import functional

from kernelgate.expected import Coordinates, Sample
from kernelgate.numerics.compare import Comparison
from kernelgate.records import HUGE, HeatMap, Measure

_MOST = 0.9
_TILES = (16, 32, 64, 128)
_PERIODS = (2, 4, 8, *_TILES, 256)
# A period is named only if scattered errors would show it less often than this, as a logarithm.
_BY_CHANCE = math.log(1e-4)
_CELLS = 72
_UNITS = {"max": "roundoffs", "rms": "roundoffs", "bias": "roundoffs", "loose": "× (atol + rtol·|reference|)"}


@dataclass(frozen=True)
class Axis:
    """One axis of a result, for messages and heat maps."""

    name: str
    size: int
    indices: Sequence[int]
    """The positions that were compared, out of `size`."""
    coordinates: Mapping[str, Sequence[int]] = field(default_factory=dict)
    """What each position stands for, such as a sequence and a place in it. A negative number means none."""

    def label(self, index: int) -> str:
        """Says what `index` stands for, as in "sequence 2, position 5"."""
        return ", ".join(f"{name} {values[index]}" for name, values in self.coordinates.items() if values[index] >= 0)


def axes_of(
    names: Sequence[str], shape: Sequence[int], sample: Sample | None = None, coordinates: Coordinates | None = None
) -> list[Axis]:
    """Returns the axes of a tensor of `shape`, or of a `sample` of it. They have the last of `names`, or numbers.

    `coordinates` are what the spec says of the indices along some of them.
    """
    names = names[len(names) - len(shape) :] if len(names) >= len(shape) else [f"axis {n}" for n in range(len(shape))]
    sampled = {dim % len(shape): index.tolist() for dim, index in sample.indices.items()} if sample else {}
    axes = []
    for dim, (name, size) in enumerate(zip(names, shape, strict=True)):
        known = {what: x.tolist() for what, x in (coordinates or {}).get(name, {}).items() if x.shape == (size,)}
        axes.append(Axis(name, size, sampled.get(dim, range(size)), known))
    return axes


def position(axes: Sequence[Axis], index: Sequence[int]) -> str:
    """Spells an `index` along `axes`, as in "[row=3, column=7]"."""
    places = [(axis.name, axis.indices[at], axis.label(axis.indices[at])) for axis, at in zip(axes, index, strict=True)]
    return "[" + ", ".join(f"{name}={at}" + (f" ({label})" if label else "") for name, at, label in places) + "]"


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
    worst = position(axes, _argmax(excess)) if any(axis.coordinates for axis in axes) else ""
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
        worst=worst,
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
        profile, indices = _profile(weights, dim), torch.tensor(axis.indices, dtype=torch.int64, device="cpu")
        members, everything = _heaviest(profile, indices)
        period = _period(axis, profile, indices)
        if members and not (period and len(members) > 4):
            found.append(f"{'all' if everything else 'most'} in {_describe(axis, members)}")
        elif period:
            found.append(period)
        for name, values in axis.coordinates.items():
            members, everything = _heaviest(profile, torch.tensor(values, device="cpu")[indices])
            if 0 < len(members) <= 4:
                places = ", ".join(str(each) if each >= 0 else "none" for each in members)
                found.append(f"{'all' if everything else 'most'} in {name} {places}")
    return found


def _heaviest(profile: Tensor, keys: Tensor, share: float = 0.5) -> tuple[list[int], bool]:
    """Returns the `keys` that hold all or most of the weight, if at most a `share` do, and whether it is all."""
    distinct, places = keys.unique(return_inverse=True)
    weights = profile.new_zeros(len(distinct)).index_add_(0, places, profile)
    heaviest = weights.argsort(descending=True, stable=True)
    needed = int((weights[heaviest].cumsum(0) < _MOST * weights.sum()).sum()) + 1
    touched, most = int(weights.count_nonzero()), share * len(distinct)
    count = touched if touched <= most else needed if needed <= most else 0
    return sorted(distinct[heaviest[:count]].tolist()), touched <= most


def _period(axis: Axis, profile: Tensor, indices: Tensor) -> str:
    """Says how the errors repeat along `axis` or along one of its coordinates, if they do so with a tile's period."""
    scales = {axis.name: indices} | {
        name: torch.tensor(x, device="cpu")[indices] for name, x in axis.coordinates.items()
    }
    heavy, found = profile > profile.mean(), [(_BY_CHANCE, "")]
    for period, (name, places) in itertools.product(_PERIODS, scales.items()):
        members, everything = _heaviest(profile, places % period, 0.75)
        run = len(members) > 2 and members[-1] - members[0] < len(members)
        tiles = places // period
        in_most_tiles = len(tiles[heavy].unique()) >= max(3, len(tiles.unique()) / 2)
        if members and in_most_tiles and (run or len(members) <= 4) and (everything or len(members) <= period / 2):
            count = int(heavy.sum())
            inside = int(torch.isin(places[heavy] % period, torch.tensor(members, device="cpu")).sum())
            ways = math.comb(period, len(members)) * math.comb(count, inside)
            where = f"{members[0]}–{members[-1]}" if run else ", ".join(map(str, members))
            text = f"{'all' if everything else 'most'} with a period of {period}, where {name} mod {period} is {where}"
            found.append((math.log(ways) + inside * math.log(len(members) / period), text))
    return min(found)[1]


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
