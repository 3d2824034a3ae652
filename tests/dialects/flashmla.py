"""FlashMLA's `flash_mla_with_kvcache`, in the releases that make their plan during the first call.

It decodes over DeepSeek's cache in pages of 64. q is [B,S,H,576] and lse [B,H,S], with +∞ for a row that sees nothing.
"""

import functools
import math

from kernelgate.spec import Dialect

from ..peers._common import require
from . import flash, vllm
from ._calls import Call, Callee, Outputs, Ready, adapt


def translate(callee: Callee, call: Call) -> Ready:
    """Translates `call` for `flash_mla_with_kvcache`, whose module must have `get_mla_metadata` too."""
    flash.require_loadable(call)
    require(call.is_mla and call.k.shape[1:3] == (64, 1), "takes only MLA's cache, with one head and pages of 64")
    require(call.sides in ((None, None), (None, 0)), "has no windows")
    require(call.softcap is None and call.sinks is None, "has no soft cap and no sinks")
    plan, _ = callee.module["get_mla_metadata"]()
    needed = {"cache_seqlens": call.seqlens_k, "head_dim_v": 512, "tile_scheduler_metadata": plan}
    needed |= {"softmax_scale": call.softmax_scale, "causal": call.sides[1] == 0}
    q = call.q.unflatten(0, (call.batch, call.queries_of_each()))
    function = callee.bind((q, call.k, call.page_table), needed, {"num_splits": None})
    # A server makes the plan in its first layer. The next call may get this memory, which must not hold its result.
    with flash.declining_refusals():
        function()[0].fill_(math.nan)

    def ready() -> Outputs:
        out, lse = function()
        if not call.return_lse:
            return flash.from_batch(out)
        return flash.from_batch((out, lse.masked_fill(lse == math.inf, -math.inf)))

    return ready


DIALECT = Dialect(
    "flashmla",
    "flash_mla_with_kvcache",
    functools.partial(adapt, Call.paged, translate),
    import_file=vllm.PACKAGE.import_file,
)
