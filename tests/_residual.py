"""What the tests of Attention Residuals' two phases share."""

from kernelgate import Invalid, Maybe, OneOf, Size

from . import _contracts
from ._domains import LENGTH, now_and_then

COARSE_EPS = 2**-7

INVALID_EPS = [
    Invalid("negative-eps", "eps", lambda args: {"eps": -1e-6}),
    Invalid("nan-eps", "eps", lambda args: {"eps": float("nan")}),
    Invalid("no-eps", "eps", lambda args: {"eps": None}),
]


PARAMETERS = {
    "B": Size(0, 16),
    "T": LENGTH,
    "D": Size(1, 8192, usual=(64, 200, 512, 1536, 2048)),
    "eps": Maybe(OneOf(1e-6, COARSE_EPS), share=0.3),
    "gain": now_and_then(8),
    "std": now_and_then(2**-4, 30),
}


def ordinary(*, T, D, B=1, S=1, **_):
    """A token's channels share its rounded weights, so errors are independent only over many tokens and channels."""
    return min(B * T * S, D) >= 63


def ordinary_for_any_seed(*, T, D, B=1, S=1, **_):
    """With 63 tokens, one draw in a hundred would fail `bias` by chance."""
    return B * T * S >= 512 and D >= 63


def case(prefix="", suffix="", **settings):
    return _contracts.case(prefix, suffix, **{"ordinary": ordinary(**settings)} | settings)


def draw_queries(draw, *shape, gain=1, unit_queries=False):
    """Logits have the deviation `gain`, or √D with `unit_queries`, which makes the softmax nearly one-hot."""
    return draw.normal(*shape, std=1 if unit_queries else gain * shape[-1] ** -0.5)


def with_eps(args, eps):
    return args if eps is None else args | {"eps": eps}


def widen(tensor, dim):
    return tensor[..., :1].expand(*tensor.shape[:-1], dim)
