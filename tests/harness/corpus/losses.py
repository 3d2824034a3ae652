"""Kernels that fail because they really lose precision, each with what shows that."""

import re

PASSES_WIDENED = "It passes if it runs on float32 copies, and its results are rounded once."
"""The experiment for PyTorch's own operators. Their entries count only if the message says this."""

_IN_16_BITS = r"/b?float16"

# The ids, what the message must say, and the reason.
LOSSES = [
    (
        r"opinfo/(__rpow__|pow|(masked\.)?logaddexp|masked\.normalize|nn\.functional\.soft_margin_loss|matrix_exp)"
        + _IN_16_BITS,
        PASSES_WIDENED,
        "a 16-bit intermediate overflows, and the result is infinite, NaN or 0",
    ),
    (
        r"opinfo/(logit|(masked\.)?log_softmax|linspace|logspace|special\.i0e|grid_sampler_[23]d"
        r"|nn\.functional\.(grid_sample|cross_entropy))(-\w+)?" + _IN_16_BITS,
        PASSES_WIDENED,
        "the operator evaluates its formula or its coordinates in 16 bits",
    ),
    (
        r"opinfo/(addbmm|nn\.functional\.(bilinear|conv(_transpose)?[123]d))" + _IN_16_BITS,
        PASSES_WIDENED,
        "the operator rounds partial products to 16 bits before it adds them",
    ),
    (r"opinfo/fft\.\w+/float16", PASSES_WIDENED, "cuFFT rounds to 16 bits after each of its stages"),
    (
        r"opinfo/(_upsample_bilinear2d_aa|nn\.functional\.(interpolate-bicubic|batch_norm))" + _IN_16_BITS,
        PASSES_WIDENED,
        "on a GPU, the operator holds its weights or its partial sums in 16 bits",
    ),
    (
        r"models/(layer_norm|embedding|encoder_layer|bert|gpt2|phi)" + _IN_16_BITS,
        r"the gradient of \S*(Norm\.|norm\d?\.|ln_f\.|1\.)?(weight|bias):",
        "on a CPU, layer_norm adds up the gradients of its weight and bias row by row in 16 bits",
    ),
    (r"models/autocast" + _IN_16_BITS, r"^the gradient of module\.1\.bias:", "the same, in autocast's layer_norm"),
    (r"models/(transposed_conv|conv2d)/float16", "rounding to", "on a CPU, it rounds partial products, as in OpInfo"),
    (r"models/contrastive_loss" + _IN_16_BITS, "^out:", "on a CPU, nll_loss adds up its terms in 16 bits"),
    (
        r"fla/(rwkv6-)?chunk(_\w+)?/\w+",
        r"\Athe gradient of (g|gk|gv|w):(?![\s\S]*\n(the gradient of|out:))",
        "it takes a gate's gradient as a running sum of q·dq − k·dk, in which rounded products cancel: "
        "see test_corpus.py",
    ),
    (r"fla/parallel_wall_attn/bfloat16", "would pass in \\d+% of the gradient of g, and", "the same running sum"),
    (
        r"fla/chunk_(gsa|gated_oja_rule)/bfloat16",
        r"\Aout:",
        "one kernel stores its part of the logits or outputs in 16 bits, and the next adds to that",
    ),
    (
        r"fla/chunk_gka/\w+",
        r"\Aout:",
        "each of its solver's iterations rounds the solution, and the errors grow: see test_corpus.py",
    ),
    (
        r"liger/group_norm" + _IN_16_BITS,
        r"^the gradient of arg[12]:",
        "it adds up the bias's gradient in 16 bits, with `tl.sum` and with atomic additions",
    ),
]


def reason_for(case, message):
    """Why the failure of `case` with `message` is no false alarm, or None."""
    found = (why for ids, says, why in LOSSES if re.fullmatch(ids, case) and re.search(says, message))
    return None if message.startswith("Traceback") else next(found, None)
