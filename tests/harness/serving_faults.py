"""Faults of real serving and training kernels, each as an edit to `small_serving.py`."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Planted:
    kind: str
    edits: dict[str, str]
    """Each text occurs once in the source. New lines get its indentation."""
    wrong: str = "out"
    """What the failure's message names."""
    check: str = "strict"


def after(line, *lines):
    return {line: "\n".join([line, *lines])}


def before(line, *lines):
    return {line: "\n".join([*lines, line])}


VISIBLE = "visible = (ahead >= -left) & (ahead <= (0 if causal else right))"
BIAS = "x = x + bias * LOG2_E"
WEIGHTS = "weights = lses.softmax(0)"
WEIGHTED_PARTS = "out = (weights[..., None] * outs.where(counts[..., None], 0)).sum(0)"
SINK = "sinks.float()[:, None].expand(q.shape[:2])"
WEIGHTED_VALUES = "outs.append(p.to(dtype).float() @ values / total)"
JOIN = "return _join(torch.stack(outs), torch.stack(lses))"
DELTA = "delta = (g * o).sum(-1)"
GRADIENTS = "return dq, dk, dv, dsinks, dbias, None, None, None"
PACK = "out, lse = _Packed.apply(q, k, v, sinks,"
GATHER = "tokens = pool[pages, slots].float()"
SCALED = "tokens * factor.reshape(-1, 1)"
SUMS = "(out, lse), sums, lengths = _blank(q, v_pages), cu_seqlens_q.tolist(), seqlens_k.tolist()"
LOOKUP = "slots = positions % size"
READ = "k, v = _read(k_pages, k_scale, pages, slots), _read(v_pages, v_scale, pages, slots)"
ATTEND = "result, lse[:, rows] = _forward(qs, ks, vs, None, sinks, q.dtype, options)"


def times_zero(pages):
    """The values of these pages reach the sum with a weight of 0."""
    return after(READ, f"v = v + 0 * v_pages[{pages}].float().sum((0, 1))")


SCORING = [
    Planted("window-one-too-wide", before(VISIBLE, "left += 1")),
    Planted("window-one-too-narrow", before(VISIBLE, "left = max(left - 1, 0)")),
    Planted("right-side-one-too-narrow", before(VISIBLE, "right = max(right - 1, 0)")),
    Planted("window-of-0-is-off", before(VISIBLE, "left = left or 2**62")),
    Planted("right-side-alone-is-ignored", before(VISIBLE, "right = 2**62 if window[0] is None else right")),
    Planted("window-overrides-causal", before(VISIBLE, "causal = causal and window[1] is None")),
    Planted("left-side-implies-causal", before(VISIBLE, "causal |= window[0] is not None and window[1] is None")),
    Planted("aligned-top-left", {"torch.arange(keys - queries, keys,": "torch.arange(queries,"}),
    Planted("speculation-is-not-causal", before(VISIBLE, "causal = causal and queries > 4")),
    Planted("cap-after-the-mask", {"x.where(visible, -math.inf)": "x.where(visible, -(softcap or math.inf) * LOG2_E)"}),
    Planted("cap-before-the-scale", {"softcap * tanh,": "scale * softcap * (q @ k.mT / softcap).tanh(),"}),
    Planted("cap-in-base-2", {"(x / softcap).tanh()": "(x * LOG2_E / softcap).tanh() / LOG2_E"}),
    Planted(
        "tanh-overflows",
        {"(x / softcap).tanh()": "(2 * x / softcap).expm1() / ((2 * x / softcap).exp() + 1)"},
        check="value_range",
    ),
    Planted("scale-from-the-values", before("x, _ = _logits(", "options = {'scale': v.shape[2] ** -0.5} | options")),
    Planted("no-keys-is-0-by-0", before(JOIN, "if not k.shape[1]: return outs[0] / 0, first")),
    Planted("sink-in-each-split", before(WEIGHTED_VALUES, "if start: outs, lses = [*outs, outs[0]], [*lses, first]")),
    Planted(
        "sink-missing-from-lse", {JOIN: f"{JOIN}[0], torch.stack([first - math.inf, *lses[1:]]).logsumexp(0)"}, "lse"
    ),
    Planted("sink-missing-from-an-empty-row", before(JOIN, "lses[0] = first + x.isfinite().any(-1).log()"), "lse"),
    Planted("sink-in-base-2", {SINK: f"{SINK} / LOG2_E"}),
    Planted("sink-of-the-first-head", {SINK: "sinks.float()[:1, None].expand(q.shape[:2])"}),
    Planted("sink-rounded", {SINK: f"{SINK}.to(dtype).float()"}, "(out|lse)"),
    Planted("sink-outside-the-maximum", {SINK: f"{SINK}.exp().log()"}, "(out|lse)"),
]

PAGED = [
    *SCORING,
    Planted("unused-slots-times-0", times_zero("pages[-1:]")),
    Planted("masked-entries-read-page-0", times_zero(": min(keys, 1)")),
    Planted("freed-pages-times-0", times_zero("page_table[b, : first // size].clamp(0, len(v_pages) - 1)")),
    Planted(
        "unused-slots-raise-the-maximum",
        after(
            ATTEND,
            "page = _by_head(k_pages[pages[-1:]].flatten(0, 1), len(qs))",
            "result *= ~(qs @ page.mT * qs.shape[2] ** -0.5 > 110).any(-1, keepdim=True)",
        ),
    ),
    Planted("prefill-ignores-the-table", after(LOOKUP, "pages = pages if queries == 1 else positions // size")),
    Planted("a-tile-takes-one-page", after(LOOKUP, "pages = pages[(positions // 16 * 16 - first).clamp(min=0)]")),
    Planted("page-size-a-power-of-2", {LOOKUP: "slots = positions & (size - 1)"}),
    Planted("page-0-is-no-page", after(READ, "v = v * (pages > 0)[:, None, None]")),
    Planted(
        "table-width-from-the-maximum",
        after(SUMS, "page_table = page_table.as_strided(page_table.shape, (-(-max_seqlen_k // size), 1))"),
    ),
    Planted(
        "table-taken-for-dense",
        after(SUMS, "page_table = page_table.as_strided(page_table.shape, (page_table.shape[1], 1))"),
        check="layout",
    ),
    Planted(
        "a-page-has-one-owner",
        after(READ, "v[torch.isin(pages, vars(out).setdefault('taken', pages[:0]))] = 0", "out.taken = pages"),
    ),
    Planted(
        "page-offsets-in-32-bits",
        before(GATHER, "pages = pages * pool.stride(0) % 2**31 // max(pool.stride(0), 1)"),
        check="huge_offsets",
    ),
    Planted(
        "heads-taken-to-lie-inside-slots",
        before(GATHER, "pool = pool.as_strided(pool.shape, (pool.stride(0), pool[0, 0].numel(), pool.shape[3], 1))"),
    ),
    Planted("lengths-from-before-the-append", after(SUMS, "lengths = [max(n - 1, 0) for n in lengths]")),
    Planted("maximum-taken-as-exact", after(SUMS, "lengths = [n + max_seqlen_k - max(lengths) for n in lengths]")),
    Planted("a-row-for-each-sequence-is-decoding", after(SUMS, "if len(q) == len(lengths): sums = range(len(sums))")),
    Planted(
        "lengths-remembered-by-address",
        after(SUMS, "lengths = vars(_read).setdefault(id(seqlens_k), (seqlens_k, lengths))[1]"),
        check="new_values",
    ),
    Planted(
        "padding-never-written",
        {"q.new_zeros(*q.shape[:2], v.shape[-1])": "q.new_empty(*q.shape[:2], v.shape[-1])"},
        check="guarded_memory",
    ),
    Planted("unused-slots-cleared", after(READ, "v_pages[pages[-1:], (keys - 1) % size + 1 :] = 0"), "changed v_pages"),
    Planted("scale-of-the-first-head", {SCALED: "tokens * factor.flatten()[0]"}),
    Planted("scaled-pages-rounded", {SCALED: f"({SCALED}).to(pool.dtype).float()"}),
    Planted("scales-swapped", after(SUMS, "k_scale, v_scale = v_scale, k_scale")),
    Planted("scale-only-in-decoding", after(SUMS, "k_scale = k_scale if max_seqlen_q <= 4 else None")),
    Planted("one-scale-alone-is-ignored", after(SUMS, "v_scale = None if k_scale is None else v_scale")),
    Planted("e5m2-read-as-e4m3", before(GATHER, "if pool.itemsize == 1: pool = pool.view(torch.float8_e4m3fn)")),
    Planted("q-rounded-to-fp8", after(SUMS, "q = q.to(k_pages.dtype).to(q.dtype)")),
    Planted("the-last-64-channels-of-mla-are-lost", after(READ, "k[..., 512:] = 0")),
    Planted("join-built-for-the-key-heads", after(ATTEND, "result[k.shape[1] :] *= keys <= SPLIT")),
    Planted(
        "truncating-store",
        after(ATTEND, "if queries == 1: result = (result.view(torch.int32) & -65536).view(torch.float32)"),
    ),
    # As in vLLM.
    Planted(
        "values-masked-by-a-tiles-first-query",
        before(
            WEIGHTED_VALUES,
            "if options.get('window', [None])[0] and not options.get('causal'):",
            "    p = p * part[:, torch.arange(q.shape[1]) // 16 * 16].isfinite()",
        ),
    ),
    # As in SGLang.
    Planted(
        "ungrouped-decoding-rounds-its-products",
        before(
            ATTEND,
            "if max_seqlen_q == 1 and len(qs) == k.shape[1]:",
            "    qs, ks = torch.ones_like(qs), (qs * ks).to(q.dtype).float()",
        ),
    ),
]

PACKED = [
    *SCORING,
    Planted("window-ignored-in-decoding", before(VISIBLE, "left = 2**62 if queries == 1 else left")),
    Planted("equal-totals-mean-self-attention", before(PACK, "if len(q) == len(k): cu_seqlens_k = cu_seqlens_q")),
    Planted(
        "equal-lengths-inferred-from-the-total",
        before(
            PACK,
            "even = torch.arange(len(cu_seqlens_q)) * max_seqlen_q",
            "if len(q) == even[-1]: cu_seqlens_q = even",
        ),
    ),
    Planted(
        "a-tile-reads-past-its-sequence",
        after("out[rows] = found.transpose(0, 1)", "out[rows] += 0 * v[keys.stop :][:16].sum()"),
    ),
    Planted(
        "backward-takes-the-width-of-k-for-v", before(DELTA, "g = g * (torch.arange(g.shape[2]) < k.shape[2])"), "dv"
    ),
    Planted("backward-forgets-the-cap", {"scale * (1 - tanh * tanh)": "scale"}, "dq"),
    Planted("backward-forgets-the-window", {"**ctx.options)": "**ctx.options | {'window': (None, None)})"}, "dq"),
    Planted("dsinks-of-the-last-sequence", {"dsinks -= (": "dsinks = -("}, "dsinks"),
    Planted("dsinks-in-base-2", {"lse[:, rows]).exp() * delta": "lse[:, rows]).exp2() * delta"}, "dsinks"),
    Planted(
        "dsinks-from-padding",
        before(
            GRADIENTS, "if sinks is not None: dsinks = -((sinks - lse.T).exp() * (grad * out.float()).sum(2)).sum(0)"
        ),
        "dsinks",
    ),
    Planted("unused-rows-never-written", {"zeros_like(x, memory": "empty_like(x, memory"}, "dq", "guarded_memory"),
]

MERGE = [
    Planted("built-for-the-key-heads", after(WEIGHTS, "weights = weights[:, torch.arange(lses.shape[1]) // 4 * 4]")),
    Planted(
        "sum-kept-between-rows",
        after(WEIGHTED_PARTS, "out = torch.cat([out[:, :2048], out[:, 2048:] + out[:, :-2048]], 1)"),
    ),
    Planted("empty-part-times-0", {"outs.where(counts[..., None], 0)": "outs"}),
    Planted("all-empty-is-nan", {"lses = lses.where(some, 0)": "pass"}),
    Planted("no-maximum", {WEIGHTS: "weights = lses.exp() / lses.exp().sum(0)"}),
    Planted(
        "maximum-starts-at-0", {WEIGHTS: "weights = torch.cat([lses, lses[:1] * 0 - 1e4]).softmax(0)[: len(lses)]"}
    ),
    Planted("base-2", {WEIGHTS: "weights = (lses / LOG2_E).softmax(0)"}),
    Planted("lse-gradient-lost", after(WEIGHTS, "lses = lses.detach() + 0 * weights"), "dlses"),
    Planted("weights-are-constants", {WEIGHTS: "weights = lses.detach().softmax(0)"}, "dlses"),
    Planted("at-most-64-parts", {WEIGHTS: f"{WEIGHTS} * (torch.arange(len(lses)) < 64)[:, None, None]"}),
    Planted(
        "narrow-accumulator",
        after(WEIGHTED_PARTS, "if len(outs): out = sum((weights[..., None] * outs.nan_to_num()).bfloat16())"),
    ),
]

BIASED = [
    Planted("bias-without-log2e", {BIAS: "x = x + bias"}),
    Planted("bias-before-the-scale", {BIAS: "x = x + (bias * scale * LOG2_E).where(bias > -math.inf, bias)"}),
    Planted("bias-replaces-causal", after(BIAS, "visible = visible | True")),
    Planted("bias-ignored-in-decoding", {BIAS: f"{BIAS} if queries > 1 else x"}),
    Planted("bias-of-the-first-head", before(BIAS, "bias = bias[:1]")),
    Planted("boolean-bias-added", {"bias.float().log()": "bias.float()"}),
    Planted("hidden-is-merely-low", before(BIAS, "bias = bias.clamp(min=-1e4)")),
    Planted("hidden-row-is-nan", {".clamp(min=-1e30)": ".clamp(min=-1e30 if bias is None else -math.inf)"}),
    Planted("float32-bias-rounded", {"bias.float() if bias.is": "bias.to(q.dtype).float() if bias.is"}, "(out|lse)"),
    Planted(
        "backward-forgets-the-bias",
        {"_logits(qs, ks, None if bias is None else bias[b],": "_logits(qs, ks, None,"},
        "dq",
    ),
    Planted("dbias-times-the-scale", {"dbias[b] = ds": "dbias[b] = ds * slope"}, "dbias"),
    Planted("dbias-of-one-batch-item", {"dbias[b] = ds": "dbias[b] = ds * (b == 0 or bias.stride(0) > 0)"}, "dbias"),
]

BY_KERNEL = {"paged_attention": PAGED, "packed_attention": PACKED, "merge_attention": MERGE, "attention": BIASED}
