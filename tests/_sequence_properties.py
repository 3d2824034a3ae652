"""What `packed_attention` and `paged_attention` both promise about a batch of sequences."""

import dataclasses
import itertools
import math

import pytest
import torch

from kernelgate import Call
from kernelgate.runtime.memory import watched

from ._banded import assert_same_pairs, one_hot
from ._sequences import INT32_MAX, prefix_sums

BAD_SUMS = {
    "beyond-the-end": [0, 30, 900],
    "start-beyond-the-end": [0, INT32_MAX, INT32_MAX],
    "negative": [-200, -7, 45],
    "decreasing": [45, 30, 0],
    "not-from-zero": [11, 30, 45],
    "extremes": [-INT32_MAX - 1, 30, INT32_MAX],
}
# Bits that may not depend on the batch rule out a choice by its size, so short sequences get the kernels for long ones.
PATHS = {"usual": {}, "invariant": {"batch_invariant": True}}
MASKS = [
    {},
    {"causal": True},
    {"window": (7, None)},
    {"window": (None, 7)},
    {"window": (0, 0)},
    {"window": (64, 63)},
    {"window": (63, 5), "causal": True},
    {"window": (2**40, INT32_MAX)},
]


def spans(sums):
    return [slice(*ends) for ends in itertools.pairwise(sums.tolist())]


def visible_pairs(queries, keys, causal=False, window=(None, None)):
    """[queries, keys] for packed sequences of these lengths, straight from the contract."""
    left, right = (math.inf if side is None else side for side in (window[0], 0 if causal else window[1]))
    ahead = [torch.arange(n).double() - torch.arange(n - m, n)[:, None] for m, n in zip(queries, keys, strict=True)]
    return torch.block_diag(*((-left <= each) & (each <= right) for each in ahead))


def _rows_of(name, tensor, rows):
    return tensor[:, rows] if name == "lse" else tensor[rows]


def judge_part(trial, results, expected, rows):
    """Holds `results` to a part of what is `expected`. `rows` says for each name which part."""

    def part(name):
        value, magnitude = (_rows_of(name, x, rows[name]) for x in (expected[name].value, expected[name].magnitude))
        return dataclasses.replace(expected[name], value=value, magnitude=magnitude)

    names = [name for name in results if name in rows]
    trial.judge({name: results[name] for name in names}, {name: part(name) for name in names})


class Sequences:
    """A test module inherits these, and says how to reach a sequence's keys and values in its kernel's arguments."""

    tensors: tuple[str, str]
    """The names of the keys and the values."""

    def places(self, args, sequence):
        """An index of the keys of `sequence` in those tensors."""
        raise NotImplementedError

    def with_key_lengths(self, trial, lengths):
        """The arguments that say how many keys each sequence has."""
        raise NotImplementedError

    @pytest.mark.parametrize("mask", MASKS, ids=str)
    @pytest.mark.dtypes(torch.bfloat16)
    def test_a_query_sees_exactly_the_keys_of_its_window(self, trial, mask):
        """With q = 0 every visible key has weight, which one-hot values show in out."""
        queries, keys = (40, 1, 9), (97, 25, 5)
        args = trial.inputs(Lq=queries, Lk=keys, H=2, D=64, gain=0, lse=False) | mask
        values = one_hot(args["q"].new_empty(sum(keys), 2, 64))
        for sequence, own in enumerate(values.split(keys)):
            args[self.tensors[1]][self.places(args, sequence)] = own
        seen = trial.run(args)["out"].flatten(1)[:, : sum(keys)] != 0
        assert_same_pairs(seen, visible_pairs(queries, keys, **mask))

    @pytest.mark.parametrize("queries", [(19, 5, 30), (1, 1, 1), (130, 97, 99)], ids=["short", "decoding", "long"])
    @pytest.mark.parametrize("path", PATHS.values(), ids=PATHS)
    @pytest.mark.dtypes(torch.bfloat16)
    def test_a_nan_stays_in_its_sequence(self, trial, queries, path):
        """A tile that runs into the next sequence must not multiply its values by 0."""
        args = trial.inputs(Lq=queries, Lk=(35, 21, 30), H=2, Hk=1, D=64, causal=True, **path)
        clean = trial.attempt(args, trial.gradients)
        expected = trial.expect(args, clean.results, clean.grads)
        rows, keys = spans(args["cu_seqlens_q"])[1], self.places(args, 1)
        for tensor in (args["q"], *clean.grads.values()):
            tensor[rows] = math.nan
        for name in self.tensors:
            args[name][keys] = math.nan
        results = trial.run(args, clean.grads)
        spoilt = {name: keys if name in ("dk", "dv") else rows for name in results}
        others = {name: torch.ones(results[name].shape[name == "lse"], dtype=torch.bool) for name in results}
        for name, kept in others.items():
            kept[spoilt[name]] = False
        judge_part(trial, {name: _rows_of(name, x, others[name]) for name, x in results.items()}, expected, others)

    @pytest.mark.parametrize("sinks", [None, 3])
    def test_padding_and_queries_without_keys_give_exactly_zero(self, trial, sinks):
        args = trial.inputs(Lq=(4, 4), Lk=(8, 0), H=2, Hk=1, D=64, causal=True, padding=3, sinks=sinks)
        results = trial.verify(args).results
        assert not any(results[name][4:].any() for name in ("out", "dq") if name in results)
        assert (results["lse"][:, 4 if sinks is None else 8 :] == -math.inf).all()

    @pytest.mark.own_code
    @pytest.mark.parametrize("sums", BAD_SUMS.values(), ids=BAD_SUMS)
    @pytest.mark.parametrize("path", PATHS.values(), ids=PATHS)
    @pytest.mark.dtypes(torch.bfloat16)
    def test_bad_sums_of_queries_never_lead_outside_the_tensors(self, trial, sums, path):
        args = trial.inputs(Lq=(30, 15), Lk=(35, 21), H=2, Hk=1, D=64, causal=True, stale=100, **path)
        with watched(trial):
            trial.attempt(args | {"cu_seqlens_q": trial.draw.int32(sums)}, trial.gradients)

    @pytest.mark.own_code
    @pytest.mark.parametrize("maximum", [0, 1, 17])
    @pytest.mark.dtypes(torch.bfloat16)
    def test_maxima_that_are_too_low_never_lead_outside_the_tensors(self, trial, maximum):
        args = trial.inputs(Lq=(1, 70), Lk=(600, 70), H=2, Hk=1, D=64, causal=True, stale=100)
        with watched(trial):
            trial.attempt(args | {"max_seqlen_q": maximum, "max_seqlen_k": maximum}, trial.gradients)

    @pytest.mark.own_code
    @pytest.mark.gpu
    @pytest.mark.parametrize("most_queries", [1, 300], ids=["decoding", "mixed"])
    @pytest.mark.dtypes(torch.bfloat16)
    def test_a_cuda_graph_replays_with_any_lengths_within_its_maxima(self, trial, most_queries):
        """It is captured on a batch that is almost empty, as a server's is."""
        args = trial.inputs(Lq=most_queries, Lk=(9000,) * 4, H=8, Hk=2, D=128, causal=True, sinks=8)

        def set_lengths(queries, keys):
            sums = prefix_sums(trial.draw, [min(length, most_queries) for length in queries])
            for name, values in ({"cu_seqlens_q": sums} | self.with_key_lengths(trial, keys)).items():
                args[name].copy_(values)

        set_lengths((1, 0, 0, 0), (1, 0, 0, 0))
        trial.forward(args)
        graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph):
            results = trial.forward(args)
        for lengths in [
            ((300,) * 4, (9000,) * 4),
            ((1, 77, 0, 1), (8191, 77, 5, 0)),
            ((0, 0, 0, 1), (0, 0, 0, 9000)),
            ((0,) * 4, (0,) * 4),
        ]:
            set_lengths(*lengths)
            graph.replay()
            trial.assess(Call(args, {}, results))
