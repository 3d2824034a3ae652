"""What the tests of Attention Residuals' two phases share."""

from kernelgate.spec import Invalid

from . import _contracts

COARSE_EPS = 2**-7

INVALID_EPS = [
    Invalid("negative-eps", "eps", lambda args: {"eps": -1e-6}),
    Invalid("nan-eps", "eps", lambda args: {"eps": float("nan")}),
    Invalid("no-eps", "eps", lambda args: {"eps": None}),
]


def case(prefix="", suffix="", **settings):
    """A token's channels share its rounded weights, so errors are independent only over many tokens and channels."""
    independent = min(settings.get("B", 1) * settings["T"] * settings.get("S", 1), settings["D"]) >= 63
    return _contracts.case(prefix, suffix, **{"ordinary": independent} | settings)


def draw_queries(draw, *shape, gain=1, unit_queries=False):
    """Logits have the deviation `gain`, or √D with `unit_queries`, which makes the softmax nearly one-hot."""
    return draw.normal(*shape, std=1 if unit_queries else gain * shape[-1] ** -0.5)


def with_eps(args, eps):
    return args if eps is None else args | {"eps": eps}


def widen(tensor, dim):
    return tensor[..., :1].expand(*tensor.shape[:-1], dim)
