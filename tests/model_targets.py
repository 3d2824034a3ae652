"""Times whole models of transformers with our attention and with its own, and prints the table of docs/transformers.md.

    python -m tests.model_targets --write docs/transformers.md

It needs an idle Hopper GPU, but no network: the weights are random.
"""

import argparse
import gc
import statistics
import sys
import time
import traceback
from dataclasses import dataclass, field
from pathlib import Path

import torch

from kernelgate.report import benchmarks
from kernelgate.runtime import devices

OURS, RIVALS = "kernelgate", ("sdpa", "eager")
MODELS = {
    "Llama 3.2 1B": {
        **{"model_type": "llama", "hidden_size": 2048, "intermediate_size": 8192, "num_hidden_layers": 16},
        **{"num_attention_heads": 32, "num_key_value_heads": 8, "vocab_size": 128256, "tie_word_embeddings": True},
        "max_position_embeddings": 8192,
    },
    # A token takes four experts, as in the real model. With more to choose from, rounding would tip the router's
    # choices, and the implementations' results couldn't be compared.
    "small gpt-oss": {
        **{"model_type": "gpt_oss", "num_hidden_layers": 6, "num_local_experts": 4, "num_experts_per_tok": 4},
        "vocab_size": 32000,
    },
}
# Two layers, because those of gpt-oss alternate between a window and all keys.
SHALLOW = {"num_hidden_layers": 2, "vocab_size": 64, "intermediate_size": 64}
TINY = SHALLOW | {"hidden_size": 32, "num_attention_heads": 2, "num_key_value_heads": 1, "head_dim": 16}
NEW_LENGTHS = "generation, new lengths"
TASKS = [
    ("training", (4096,)),
    ("training", (2048, 2560, 3584)),
    ("generation", (2048,)),
    ("generation", (1024, 2048, 3072, 4096)),
    (NEW_LENGTHS, (4000,)),
]
NEW_TOKENS = 32
LEAST_ROUNDS, MOST_ROUNDS = 3, 120
"""With more, new lengths would run out."""


def build(settings, device):
    # transformers imports Triton, which has to wait for the choice of a device.
    import transformers

    from kernelgate.integrations.transformers import register

    register()
    config = transformers.AutoConfig.for_model(**settings, pad_token_id=0, bos_token_id=None, eos_token_id=None)
    torch.manual_seed(0)
    with device:
        return transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16, attn_implementation=OURS)


def workload(model, task, lengths, new_tokens):
    """Returns a function that does the task in a given round, and returns a tensor by which to compare results."""
    device, vocabulary = model.device, model.config.vocab_size
    mask = torch.arange(max(lengths), device=device) < torch.tensor(lengths, device=device)[:, None]
    tokens = torch.randint(1, vocabulary, mask.shape, device=device)
    labels, left_padded = tokens.masked_fill(~mask, -100), mask.flip(1).long()
    # All implementations go on with the same tokens, so that their last logits can be compared.
    scores = torch.rand(len(lengths), vocabulary, device=device)

    def train(_round):
        model(tokens, mask, labels=labels, use_cache=False).loss.backward()
        return model.model.layers[0].self_attn.q_proj.weight.grad

    def generate(round_):
        cut = slice(round_ * new_tokens % max(lengths) if task == NEW_LENGTHS else 0, None)
        options = {"max_new_tokens": new_tokens, "do_sample": False, "logits_processor": [lambda *_: scores]}
        options |= {"attention_mask": left_padded[:, cut], "output_logits": True, "return_dict_in_generate": True}
        return model.generate(tokens[:, cut], **options).logits[-1]

    model.train(task == "training")
    return train if task == "training" else generate


@dataclass
class Measurement:
    seconds: list[float] = field(default_factory=list)
    """Of each run. The first one compiles and plans."""
    peak_bytes: int = 0
    result: torch.Tensor | None = None
    """Of the first run."""
    failure: str | None = None

    def add_run(self, model, name, work):
        on_gpu = model.device.type == "cuda"
        model.set_attn_implementation(name)
        assert model.config._attn_implementation == name
        model.zero_grad()
        gc.collect(1)
        if on_gpu:
            torch.cuda.synchronize()
            torch.cuda.reset_peak_memory_stats()
        start = time.perf_counter()
        try:
            result = work(len(self.seconds))
            if on_gpu:
                torch.cuda.synchronize()
                # Only the second run has the same inputs for all, and is free of compiling.
                self.peak_bytes = torch.cuda.max_memory_allocated() if len(self.seconds) == 1 else self.peak_bytes
            self.seconds.append(time.perf_counter() - start)
            self.result = result.cpu().float() if self.result is None else self.result
        except torch.OutOfMemoryError:
            self.failure = "out of memory"
        except Exception:
            traceback.print_exc()
            self.failure = "failed"

    @property
    def median(self):
        return statistics.median(self.seconds[1:])

    def lead_over(self, other):
        """The median ratio of their times within a round. A host's speed changes by more between rounds."""
        return statistics.median(b / a for a, b in zip(self.seconds[1:], other.seconds[1:], strict=False))

    def __str__(self):
        memory = f", {self.peak_bytes / 2**30:.1f} GiB" if self.peak_bytes else ""
        return self.failure or f"{1e3 * self.median:,.1f} ms{memory}"


def measure(model, work, seconds):
    """Runs the implementations in rounds, so that a change in the machine's speed falls on all of them."""
    allowed = [name for name in (OURS, *RIVALS) if name != "sdpa" or model._supports_sdpa]
    measurements = {name: Measurement() for name in allowed}
    for rounds in range(MOST_ROUNDS + 1):
        if rounds > LEAST_ROUNDS and sum(sum(m.seconds[1:]) for m in measurements.values()) > seconds:
            break
        if rounds == LEAST_ROUNDS + 1:
            allowed = [name for name in allowed if name in (OURS, fastest_rival(measurements))]
        for name in allowed[:: -1 if rounds % 2 else 1]:
            if not measurements[name].failure:
                measurements[name].add_run(model, name, work)
    return measurements


def fastest_rival(measurements):
    ours, rivals = measurements[OURS], [name for name, m in measurements.items() if name != OURS and not m.failure]
    return None if ours.failure else min(rivals, key=lambda name: ours.lead_over(measurements[name]), default=None)


def cells(measurements):
    shown = [str(measurements.get(name, "not allowed")) for name in (OURS, *RIVALS)]
    ours, rival = measurements[OURS], measurements.get(fastest_rival(measurements))
    if rival is None:
        return [*shown, "", ""]
    difference = (ours.result - rival.result).norm() / rival.result.norm()
    return [*shown, f"{ours.lead_over(rival):.2f}×", f"{difference:.1%}"]


def main(arguments=None):
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--write", type=Path, metavar="PAGE.md", help="also put the table between this page's markers")
    parser.add_argument("--compile-only", action="store_true", help="only fill Triton's cache, with two-layer models")
    parser.add_argument("--seconds", type=float, default=15, help="for each row (default: 15); a busy host needs more")
    parser.add_argument("--tiny", action="store_true", help="try the script with toy sizes, which a CPU can run too")
    options = parser.parse_args(arguments)
    device = devices.activate(devices.choose(None if options.tiny else "cuda"))
    changes = TINY if options.tiny else SHALLOW if options.compile_only else {}

    lines = [", ".join(f"{name} {value}" for name, value in devices.environment(device).items()) + ".", ""]
    lines += [f"| Model | Task | Lengths | `{OURS}` | `sdpa` | `eager` | Speed-up | Difference |"]
    lines += ["|---|---|---|--:|--:|--:|--:|--:|"]
    if not options.compile_only:
        print(*lines, sep="\n")
    for title, settings in MODELS.items():
        model = build(settings | changes, device)
        for task, lengths in TASKS:
            lengths = [length // 512 for length in lengths] if options.tiny else lengths
            work = workload(model, task, lengths, 2 if options.tiny else NEW_TOKENS)
            if options.compile_only:
                work(0)
                continue
            row = [title, task, ", ".join(map(str, lengths)), *cells(measure(model, work, options.seconds))]
            lines.append(f"| {' | '.join(row)} |")
            print(lines[-1], flush=True)
        del model, work
        gc.collect()
    if options.write and not options.compile_only:
        options.write.write_text(benchmarks.spliced(options.write.read_text("utf-8"), "\n".join(lines)), "utf-8")
    return int(any("| failed |" in line for line in lines))


if __name__ == "__main__":
    sys.exit(main())
