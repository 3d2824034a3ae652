"""What `compressed_scores` and `compressed_probs` both promise about packed sequences."""

import dataclasses
import itertools
import math

import pytest
import torch

from kernelgate.runtime.memory import watched

from ._compressed import packed
from ._far_end import assert_last_copy_is_right, at_far_end

INT32_MAX = 2**31 - 1
TWO_SEQUENCES = packed([30, 45], 4, 2, keys=[14, 21])
BAD_PREFIX_SUMS = {
    "queries-beyond-the-end": ([0, 30, 900], [0, 14, 35]),
    "keys-beyond-the-end": ([0, 30, 75], [0, 30, 900]),
    "keys-start-beyond-the-end": ([0, 30, 75], [0, INT32_MAX, INT32_MAX]),
    "negative": ([-200, -7, 75], [-90, -3, 35]),
    "decreasing": ([75, 30, 0], [35, 14, 0]),
    "not-from-zero": ([11, 30, 75], [5, 14, 35]),
    "extremes": ([-INT32_MAX - 1, 30, INT32_MAX], [INT32_MAX, -INT32_MAX - 1, INT32_MAX]),
}


def spans(prefix_sums):
    return [slice(*ends) for ends in itertools.pairwise(prefix_sums.tolist())]


def assert_equal(actual, expected):
    torch.testing.assert_close(actual, expected, rtol=0, atol=0)


class PackedSequences:
    """A test module inherits these, and says what its `output` is called and what it holds where a key is `hidden`."""

    output: str
    hidden: float

    @pytest.mark.parametrize(("size", "stride"), [(32, 16), (32, 32), (5, 3), (2, 7), (1, 1)])
    def test_a_query_sees_a_key_from_its_last_token_on(self, trial, size, stride):
        args = trial.inputs(**packed([47, 81], size, stride, heads=(1, 1), q_std=0.0, spare=1))
        visible = torch.zeros(128, args["max_seqlen_k"], dtype=torch.bool)
        for rows, keys in zip(spans(args["cu_seqlens_q"]), spans(args["cu_seqlens_k"]), strict=True):
            for j in range(keys.stop - keys.start):
                visible[rows][j * stride + size - 1 :, j] = True
        assert_equal(trial.run(args)[self.output][0].cpu() != self.hidden, visible)

    @pytest.mark.parametrize(
        "lengths", [(37, 70), (0, 37, 70), (37, 0, 0, 70), (37, 70, 0)], ids=["none", "first", "middle", "last"]
    )
    def test_packed_equals_one_by_one_wherever_empty_sequences_stand(self, trial, lengths):
        args = trial.inputs(**packed(lengths, 4, 2))
        alone = []
        for rows, keys in zip(spans(args["cu_seqlens_q"]), spans(args["cu_seqlens_k"]), strict=True):
            q, k = args["q"][rows], args["k"][keys]
            sums = {"cu_seqlens_q": trial.draw.int32([0, len(q)]), "cu_seqlens_k": trial.draw.int32([0, len(k)])}
            if len(q):
                alone.append(trial.run(args | sums | {"q": q, "k": k})[self.output])
        results = trial.run(args)
        expected = trial.expect(args, results)[self.output]
        trial.judge(results, {self.output: dataclasses.replace(expected, value=torch.cat(alone, dim=1).float())})

    def test_nan_in_one_sequence_stays_there(self, trial):
        args = trial.inputs(**packed([21, 30, 25], 2, 1))
        rows, keys = spans(args["cu_seqlens_q"]), spans(args["cu_seqlens_k"])
        clean = trial.run(args)[self.output]
        args["q"][rows[1]] = args["k"][keys[1]] = math.nan
        spoilt = trial.run(args)[self.output]
        for others in (rows[0], rows[2]):
            assert_equal(spoilt[:, others], clean[:, others])

    @pytest.mark.own_code
    @pytest.mark.dtypes(torch.bfloat16)
    @pytest.mark.parametrize("fault", BAD_PREFIX_SUMS)
    def test_bad_prefix_sums_never_lead_outside_the_tensors(self, trial, fault):
        cu_q, cu_k = map(trial.draw.int32, BAD_PREFIX_SUMS[fault])
        args = trial.inputs(**TWO_SEQUENCES, cu_seqlens_q=cu_q, cu_seqlens_k=cu_k)
        with watched(trial):
            out = trial.run(args)[self.output]
        assert not out.isnan().any(), "part of the output was never written, or came from outside the inputs"

    @pytest.mark.own_code
    @pytest.mark.dtypes(torch.bfloat16)
    def test_prefix_sums_that_overshoot_are_cut_to_the_tensors(self, trial):
        args = trial.inputs(**packed([30, 45], 4, 2, keys=[14, 9]))
        beyond = {"cu_seqlens_q": trial.draw.int32([0, 30, 900]), "cu_seqlens_k": trial.draw.int32([-5, 14, 900])}
        assert_equal(trial.run(args | beyond), trial.run(args))

    @pytest.mark.own_code
    @pytest.mark.dtypes(torch.bfloat16)
    def test_queries_outside_every_sequence_see_nothing(self, trial):
        args = trial.inputs(**TWO_SEQUENCES, cu_seqlens_q=trial.draw.int32([6, 30, 60]))
        out = trial.run(args)[self.output]
        seeing = (out != self.hidden).any(dim=2)[0].nonzero().flatten().tolist()
        assert seeing == [*range(6 + 3, 30), *range(30 + 3, 60)], f"the queries that see a key are {seeing}"

    @pytest.mark.own_code
    @pytest.mark.dtypes(torch.bfloat16)
    def test_maximum_lengths_that_are_too_small_only_leave_out_keys(self, trial):
        trial.verify(trial.inputs(**TWO_SEQUENCES, max_seqlen_q=8, max_seqlen_k=17))

    @pytest.mark.dtypes(torch.bfloat16)
    def test_prefix_sums_may_be_strided(self, trial):
        args = trial.inputs(**TWO_SEQUENCES)
        cu_q, cu_k = torch.stack([args["cu_seqlens_q"], args["cu_seqlens_k"]], dim=1).unbind(dim=1)
        assert_equal(trial.run(args | {"cu_seqlens_q": cu_q, "cu_seqlens_k": cu_k}), trial.run(args))

    @pytest.mark.own_code
    @pytest.mark.dtypes(torch.bfloat16)
    def test_keys_that_end_before_they_start_are_never_seen(self, trial):
        # In 32 bits, end − start would wrap around to a large count.
        args = trial.inputs(**TWO_SEQUENCES, cu_seqlens_k=trial.draw.int32([0, 14, -INT32_MAX - 1]))
        assert (trial.run(args)[self.output][:, 30:] == self.hidden).all()

    @pytest.mark.own_code
    @pytest.mark.dtypes(torch.bfloat16)
    def test_rows_beyond_int32_are_reached(self, trial):
        args = trial.inputs(**packed([33], 8, 8, heads=(1, 1), dim=8))
        assert_last_copy_is_right(trial, args, copies=2**26, axes=["head", "key_head"])

    @pytest.mark.own_code
    @pytest.mark.dtypes(torch.bfloat16)
    def test_the_ranges_of_over_a_billion_queries_are_reached(self, trial):
        args, before = trial.inputs(**packed([33], 8, 8, heads=(1, 1), dim=8)), 2**30
        sums = {"cu_seqlens_q": trial.draw.int32([0, before, before + 33]), "cu_seqlens_k": trial.draw.int32([0, 0, 4])}
        with at_far_end(trial):
            q = args["q"].new_empty((before + 33, 1, 8))
            q[before:].copy_(args["q"])
            found = trial.impl.function(**args | sums | {"q": q, "max_seqlen_q": before})
        assert_equal(found[:, before:], trial.verify(args).results[self.output])
