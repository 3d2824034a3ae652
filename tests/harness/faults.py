"""Faults that have shipped in public kernels, as edits to `small_attention`, each with what must catch it."""

from dataclasses import dataclass

LOAD_Q = "q = tl.load(q_ptr + rows[:, None] * q_strides[1], rows_inside, 0.0)"
RESULT = "result = acc / tl.where(total == 0, 1.0, total)[:, None]"
STORE = "tl.store(out_ptr, result, rows_inside)"
LAUNCH = "out, lse = _launch(q, k, v, reach, scale)"
DOT = 'tl.dot(q, k.T, input_precision="ieee") * scale'
BACKWARD = "leaves = [tensor.detach()"


@dataclass(frozen=True)
class Planted:
    kind: str
    edits: dict
    test: str
    """A pattern for the `check[variant]` that must fail."""
    message: str
    dtype: str = "bfloat16"


def after(line, addition, indent=4):
    return {line: f"{line}\n{' ' * indent}{addition}"}


def in_backward(statement):
    return {BACKWARD: f"{statement}\n        {BACKWARD}"}


STRIDES = [
    Planted("dense-channels-assumed", {"dims * k_strides[3]": "dims"}, "layout.*-k-transposed", "with k at strides"),
    Planted("v-takes-the-strides-of-k", {"v.stride()": "k.stride()"}, "layout.*-v-fused", "with v at strides"),
    Planted(
        "batch-stride-worked-out",
        {"batch * k_strides[0]": "batch * keys * k_strides[1]"},
        "layout.*-k-broadcast",
        r"with k at strides \(0, .*all in batch 1, 2|with k at strides \(0, .*NaN",
    ),
    Planted(
        "alignment-assumed",
        {LAUNCH: f"q = q.as_strided(q.shape, q.stride(), q.storage_offset() // 8 * 8)\n        {LAUNCH}"},
        "layout.*-q-odd_offset",
        "2 bytes off alignment",
    ),
    Planted(
        "gradient-assumed-contiguous",
        in_backward("grad = grad.as_strided(grad.shape, torch.empty(grad.shape).stride())"),
        "layout.*-grad_out-permuted",
        "with grad_out at strides",
    ),
    Planted(
        "gradient-rows-assumed-dense",
        in_backward("grad = grad.as_strided(grad.shape, (*grad.stride()[:3], 1))"),
        "layout.*-grad_out-constant",
        r"with grad_out at strides \(0, 0, 0, 0\)",
    ),
    Planted(
        "32-bit-rows",
        {"tl.program_id(1).to(tl.int64)": "tl.program_id(1)"},
        "huge_offsets.*-q-query",
        r"out of bounds: load.*q = tl\.load.*overflowed 32 bits",
    ),
    Planted(
        "32-bit-loop-variable",
        {"v_ptr + columns[:, None] * v_strides[1]": "v_ptr + columns.to(tl.int32)[:, None] * v_strides[1]"},
        "huge_offsets.*-v-key",
        r"out of bounds: load.*v = tl\.load.*overflowed 32 bits",
    ),
    Planted(
        "grid-limit",
        {
            "pair = tl.program_id(0)": "pair = tl.program_id(2)",
            '(batch * heads, triton.cdiv(queries, meta["BLOCK"]))': '(1, -(-queries // meta["BLOCK"]), batch * heads)',
        },
        "huge_grid",
        "CUDA allows 65,535 on axis 2",
    ),
]

MASKS = [
    Planted("padding-keys-counted", {"(columns[None, :] < keys) & (": "("}, "strict.*Sq63-Sk65", "out: .*lse: "),
    Planted(
        "last-tile-of-queries-dropped",
        {RESULT: f"{RESULT} * (rows[:, None] < queries // BLOCK * BLOCK)"},
        "strict.*Sq65-Sk63",
        r"all in query 64 of 65 \(the last tile",
    ),
    Planted("causal-edge", {"<= rows[:, None] + reach": "< rows[:, None] + reach"}, "strict.*Sq64-.*causal", "query=0"),
    Planted("causal-top-left", {"k.shape[1] - q.shape[1] if": "0 if"}, "strict.*Sq127-Sk129", "out: max error"),
    Planted(
        "masked-first-tile",
        {"tl.full([BLOCK], -1e30,": 'tl.full([BLOCK], float("-inf"),'},
        "strict.*Sq257-Sk67",
        "out: [0-9,]+ NaN where the reference is not",
    ),
    Planted("blind-row", {"tl.where(total == 0, 1.0, total)": "total"}, "strict.*Sq257-Sk67", "NaN .*query=0"),
    Planted(
        "heads-interleaved",
        {"head // (heads // key_heads)": "head % key_heads"},
        "strict.*H6-Hk2",
        "all in head 1, 4 of 6",
    ),
    Planted(
        "heads-that-do-not-divide",
        {"if q.shape[2] % k.shape[2]:": "if False:", "head // (heads // key_heads)": "head * key_heads // heads"},
        "refusal.*Hq3-Hk2",
        "must be refused",
    ),
]

MEMORY = [
    Planted(
        "reads-past-the-keys",
        {"v_strides[1], inside, 0.0)": "v_strides[1], dims < dim, 0.0)"},
        "guarded_memory",
        r"out of bounds: load .* from v_ptr.*planted\.py:\d+: v = tl\.load",
    ),
    Planted(
        "reads-past-the-keys-in-other-code",
        after(LAUNCH, "out += 0 * v.as_strided([1], [1], v.storage_offset() + v.numel())", 8),
        "guarded_memory",
        "with NaN around every input",
    ),
    Planted(
        "writes-past-lse",
        {"peak + tl.log(total), rows < queries)": "peak + tl.log(total))"},
        "guarded_memory.*Sq65-Sk63",
        r"out of bounds: store at offset 65 from lse_ptr.*planted\.py:\d+: tl\.store",
    ),
    Planted(
        "writes-past-out-in-other-code",
        after(LAUNCH, "__import__('ctypes').memset(out.data_ptr() + out.nbytes, 0, 4)", 8),
        "guarded_memory",
        "wrote outside a buffer of shape",
    ),
    Planted(
        "blind-rows-not-written",
        {STORE: "tl.store(out_ptr, result, rows_inside & (total[:, None] > 0))"},
        "guarded_memory.*Sq257-Sk67",
        "out was never written.*query=0",
    ),
    Planted(
        "reads-fresh-memory",
        {STORE: "tl.store(out_ptr, result + 0 * tl.load(out_ptr, rows_inside, 0.0), rows_inside)"},
        "guarded_memory",
        r"never written: load .* from out_ptr.*planted\.py:\d+",
    ),
    Planted(
        "race",
        after(STORE, "tl.store(lse_ptr + (pair + 1) * queries, 0.0, pair == 0)"),
        "guarded_memory",
        r"race with a write by program \(0, \d, 0\): store .* from lse_ptr",
    ),
    Planted(
        "input-changed-forward",
        after(LOAD_Q, "tl.store(q_ptr + rows[:, None] * q_strides[1], q * 2, rows_inside)"),
        "strict",
        "the call changed q",
    ),
    Planted(
        "gradient-changed-backward",
        in_backward("grad = grad.mul_(2) / 2"),
        "strict",
        "the call changed the gradient of out",
    ),
]

STATE = [
    Planted(
        "autotuning-repeats-a-side-effect",
        {"q.new_empty(q.shape)": "q.new_zeros(q.shape)", STORE: "tl.atomic_add(out_ptr, result, rows_inside)"},
        "first_call",
        "in the first call, during which any autotuning happens",
        "float32",
    ),
    Planted(
        "one-configuration-is-wrong",
        {"range(0, keys, BLOCK)": "range(0, keys, 64)"},
        "configurations",
        "with the configuration BLOCK: 32",
    ),
    Planted(
        "not-repeatable",
        after(LAUNCH, "lse.view(torch.int32)[0, 0, -1] += _launch.__dict__.setdefault('n', [0, 1]).pop()", 8),
        "first_call",
        "lse differs between two calls",
    ),
    Planted(
        "stale-cache",
        {LAUNCH: f"k = _launch.__dict__.setdefault(str(k.data_ptr()), k.clone())\n        {LAUNCH}"},
        "new_values",
        "in a second call, with new values in the same buffers",
    ),
    Planted(
        "output-buffer-reused",
        {"q.new_empty(q.shape)": "_launch.__dict__.setdefault('out', q.new_empty(q.shape)).detach()"},
        "new_values",
        "out of an earlier call was overwritten",
    ),
]

NUMBERS = [
    Planted("no-running-maximum", {"tl.maximum(peak, tl.max(logits, 1))": "peak * 0"}, "value_range.*high", "NaN"),
    Planted("maximum-starts-at-5e4", {"tl.full([BLOCK], -1e30,": "tl.full([BLOCK], -5e4,"}, "value_range.*low", "out:"),
    Planted(
        "bfloat16-accumulator",
        {"        peak = new_peak": "        peak, acc = new_peak, acc.to(tl.bfloat16).to(tl.float32)"},
        "strict.*Sk4001",
        "out: .*rms error",
    ),
    Planted("bfloat16-logits", {DOT: f"({DOT}).to(tl.bfloat16).to(tl.float32)"}, "strict.*gain8", "out: .*rms error"),
    Planted("scale-off-by-1-percent", {DOT: f"{DOT} * 1.01"}, "strict.*Sk4001", "out: .*rms error"),
    Planted(
        "float16-through-bfloat16",
        after(RESULT, "result = result.to(tl.bfloat16).to(tl.float32)"),
        "strict.*Sq63-Sk65",
        "out: .*rms error",
        "float16",
    ),
    Planted("tf32", {'k.T, input_precision="ieee"': "k.T"}, "strict.*Sq63-Sk65", "out: max error", "float32"),
    Planted(
        "truncating-cast",
        after(RESULT, 'result = result.to(tl.bfloat16, fp_downcast_rounding="rtz")'),
        "strict.*Sq128",
        "out: .*bias error",
    ),
    Planted("lse-in-base-2", {"peak + tl.log(total)": "(peak + tl.log(total)) * 1.442695"}, "strict.*Sq128", "^lse: "),
    Planted("lse-left-out", {"(out, lse) if return_lse else out": "out"}, "strict", r"asks for .*\(out, lse\)"),
    Planted("scale-ignored", {" if scale is None else scale": ""}, "strict.*scale0.3", "out: max error"),
    Planted(
        "scale-ignored-backward",
        {"ctx.options = reach, scale": "ctx.options = reach, q.shape[3] ** -0.5"},
        "strict.*scale0.3",
        "^dq: max error",
    ),
    Planted("zeros", after(RESULT, "result *= 0"), "strict.*Sk4001", "out: .*got 0, expected"),
    Planted("a-constant", after(RESULT, "result = result * 0 + 0.01"), "strict.*Sk4001", "out: .*got 0.01"),
    Planted("times-1.09", after(RESULT, "result *= 1.09"), "strict.*Sk4001", "out: .*bias error"),
    Planted(
        "key-tile-skipped-in-late-rows",
        {"visible = (": "visible = ((start != 64) | (rows[:, None] < 192)) & ("},
        "strict.*Sq257-H1-D128",
        "out: .*all in query 192–256 of 257",
    ),
]

ALL = [*STRIDES, *MASKS, *MEMORY, *STATE, *NUMBERS]
