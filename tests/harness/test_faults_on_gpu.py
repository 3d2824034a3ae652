"""Faults that show on a GPU alone, or in another way there. They run in a pytest of their own, which must survive."""

import re

import pytest

from . import faults
from .running import plant, saved_run

pytestmark = pytest.mark.gpu

ON_ANOTHER_STREAM = f"with torch.cuda.stream(torch.cuda.default_stream()):\n            {faults.LAUNCH}"

KINDS = {fault.kind: fault.edits for fault in faults.ALL} | {
    "wrong-stream": {faults.LAUNCH: ON_ANOTHER_STREAM},
    "illegal-address": {"out_ptr += (": "out_ptr += (1 << 44) * (queries == 63).to(tl.int64) + ("},
}


@pytest.mark.parametrize(
    ("kind", "test", "message"),
    [
        ("wrong-stream", "cuda_graph and scale0.11", "launched on the current stream"),
        ("illegal-address", "strict and Sq63-Sk65", "illegal memory access"),
        ("reads-past-the-keys", "guarded_memory and scale0.11", "with NaN around every input"),
        ("writes-past-lse", "guarded_memory and Sq65-Sk63", "wrote outside a buffer"),
        ("blind-rows-not-written", "guarded_memory and Sq257-Sk67", "out was never written"),
    ],
    ids=lambda value: value if value in KINDS else "",
)
def test_one_test_fails_for_the_right_reason_and_the_next_still_passes(tmp_path, kind, test, message):
    selection = f"bfloat16 and ({test} or strict and Sq64-H1)"
    _, run = saved_run(tmp_path, "--kernel=attention", f"--impl={plant(tmp_path, KINDS[kind])}", "-k", selection)
    (failed,) = (record for record in run.records if record.outcome == "failed")
    assert re.search(message, failed.message), failed.message
    assert [record.outcome for record in run.records if record is not failed] == ["passed"]
