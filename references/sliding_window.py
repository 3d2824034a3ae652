"""References for `sliding_window`: query i sees keys i − left … i + right."""

import functools

from torch import Tensor

from kernelgate.expected import Expected
from kernelgate.references.attention_band import Band, attend
from kernelgate.references.attention_eager import Core, compiled_core, eager_core, masked_attention
from kernelgate.references.attention_expected import expect
from kernelgate.spec import Query

Window = int | tuple[int, int]

_DEFAULT_WINDOW = 17


def _band(q: Tensor, window: Window) -> Band:
    return Band.of(q.shape[1], q.shape[1], window=(window, window) if isinstance(window, int) else window)


def sliding_window(
    q: Tensor, k: Tensor, v: Tensor, window: Window = _DEFAULT_WINDOW, *, scale: float | None = None
) -> Tensor:
    return attend(q, k, v, _band(q, window), scale=scale)[0]


def expected(query: Query) -> dict[str, Expected]:
    results = expect(query, _band(query.args["q"], query.args.get("window", _DEFAULT_WINDOW)))
    del results["lse"]
    return results


def low_precision(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    window: Window = _DEFAULT_WINDOW,
    *,
    scale: float | None = None,
    core: Core = eager_core,
) -> Tensor:
    sides = (window, window) if isinstance(window, int) else window
    return masked_attention(q, k, v, core, window=sides, scale=scale)[0]


compiled = functools.partial(low_precision, core=compiled_core)
