"""A recording opens whole or is refused with one line, and never takes the place of another file."""

import dataclasses
import json
import zlib
from pathlib import Path

import numpy as np
import pytest
import safetensors.numpy
import torch
from hypothesis import given
from hypothesis import strategies as st

from kernelgate import Draw, SetupError, record
from kernelgate.recording import file, limits, selection
from kernelgate.recording.file import Kind, Recording
from kernelgate.recording.joining import within_limits
from kernelgate.recording.replay import Replay

from ._recorded import attend, counts, normal, recording

STORED = Path(__file__).with_name("stored") / "calls-1.safetensors"


def stored_calls():
    """The program of which `STORED` is the recording, with its values."""
    for _ in range(2):
        attend(3, 5, attn_mask=normal(3, 5) > 0)
    attend(3, 3, dropout_p=0.5)


def refusal(path):
    with pytest.raises(SetupError) as error:
        Recording.load(path)
    assert "\n" not in str(error.value)
    return str(error.value)


def rewritten(path, edit=lambda index: None, version="1"):
    """Writes `STORED` to `path` as a sound container, after an `edit` of its index."""
    tensors = safetensors.numpy.load_file(STORED)
    edit(index := json.loads(zlib.decompress(tensors["index"])))
    tensors["index"] = np.frombuffer(zlib.compress(json.dumps(index).encode()), np.uint8)
    safetensors.numpy.save_file(tensors, path, {file.FORMAT: version})
    return path


def test_version_1_opens_whole(context, tmp_path):
    with recording(tmp_path, values=True) as today:
        stored_calls()
    stored = Recording.load(STORED)
    assert counts(stored) == counts(today) == [("B1-Sq3-Sk5-H2-Hk2-D16", 2, 0)]
    assert stored.gaps == today.gaps
    (sample,) = (case for case in replay(context, stored).cases if "values" in case.id)
    args = sample.params["recorded"].make(Draw(torch.float32, "cpu", 0), context.suite.specs["attention"])
    torch.testing.assert_close(args["q"], normal(1, 2, 3, 16).transpose(1, 2))
    assert torch.equal(args["bias"], normal(3, 5) > 0)


def test_without_values_the_file_doesnt_depend_on_them(tmp_path):
    for seed in (0, 1):
        q = normal(1, 2, 3, 16, seed=seed)
        with record(tmp_path / f"{seed}"):
            torch.nn.functional.scaled_dot_product_attention(q, q, q, normal(3, 3, seed=seed))
    assert (tmp_path / "0").read_bytes() == (tmp_path / "1").read_bytes()


@pytest.mark.parametrize("kind", ["weights", "pickle", "text"])
def test_another_file_is_neither_read_nor_replaced(tmp_path, kind):
    path = tmp_path / "model.safetensors"
    if kind == "weights":
        safetensors.numpy.save_file({"index": np.zeros(3)}, path, {"format": "pt"})
    elif kind == "pickle":
        torch.save({"q": normal(3)}, path)
    else:
        path.write_text("version https://git-lfs.github.com/spec/v1\n")
    before = path.read_bytes()
    assert "is not a recording" in refusal(path)
    with pytest.raises(SetupError, match="exists, and is not a recording"), record(path):
        pytest.fail("the block ran")
    assert path.read_bytes() == before


def test_a_file_that_appears_meanwhile_isnt_replaced_either(tmp_path):
    def program():
        attend(1, 2)
        (tmp_path / "out").write_text("results")

    with pytest.raises(SetupError, match="is not a recording"), record(tmp_path / "out"):
        program()
    assert (tmp_path / "out").read_text() == "results"


def test_each_refusal_names_its_cause(tmp_path):
    path = tmp_path / "calls"
    assert "No such file" in refusal(path)
    assert "is not a recording" in refusal(tmp_path)
    assert "has format version 2, but this release reads up to 1" in refusal(rewritten(path, version="2"))
    assert "damaged" in refusal(rewritten(path, lambda index: index.update(padding=" " * limits.LARGEST_INDEX)))
    with rewritten(path).open("r+b") as stream:
        stream.truncate(limits.LARGEST_FILE + 1)
    assert "is larger than 128 MiB" in refusal(path)


@given(st.data())
def test_damage_is_refused_or_changes_nothing(tmp_path_factory, data):
    whole, path = STORED.read_bytes(), tmp_path_factory.getbasetemp() / "damaged"
    at = data.draw(st.integers(0, len(whole) - 1))
    rest = data.draw(st.sampled_from([b"", whole[at:], whole[at + 1 :]]))
    path.write_bytes(whole[:at] + data.draw(st.binary(max_size=1)) + rest)
    try:
        assert Recording.load(path) == Recording.load(STORED)
    except SetupError:
        refusal(path)


def replay(context, recorded):
    return Replay.of(recorded, context.suite.specs["attention"], ["float32"], on_gpu=False, timing=False, most=None)


def places(node):
    for key in node if isinstance(node, dict) else range(len(node)) if isinstance(node, list) else ():
        yield node, key
        yield from places(node[key])


ODD = st.sampled_from([None, -1, 0, 1, 7, 2**40, 2**62, 2**70, 1e308, "", "q", "int32", "load", "a=f()", [], {}, True])


def test_any_index_is_refused_named_or_replayed_within_the_limits(context, tmp_path):
    @given(st.data())
    def test(data):
        def edit(index):
            node, key = data.draw(st.sampled_from(list(places(index["kinds"]))))
            node[key] = data.draw(ODD)

        for _ in range(5):
            try:
                found = replay(context, Recording.load(rewritten(tmp_path / "calls", edit)))
            except SetupError:
                refusal(tmp_path / "calls")
                continue
            for case in found.cases:
                assert case.params["recorded"].nbytes() <= limits.LARGEST_CALL
                if not case.gpu_only:
                    found.specs[0].make_inputs(Draw(torch.float32, "cpu", 0), **case.params)

    test()


def test_a_call_beyond_the_limit_is_named_and_allocates_nothing(context, tmp_path):
    def edit(index):
        for kind in index["kinds"]:
            kind["tensors"]["q"]["shape"][0] = 2**40

    found = replay(context, Recording.load(rewritten(tmp_path / "calls", edit)))
    assert not found.cases
    assert "can't be replayed, since its tensors take more than 8 GiB" in found.gaps[0]


def kinds_of(calls):
    kind = Kind("attention", "f", {}, "", "", "", 0, 0)
    return [
        dataclasses.replace(kind, options=f"n={at}", family=family, length=size, size=size, count=count)
        for at, (family, size, count) in enumerate(calls)
    ]


CALLS = st.lists(st.tuples(st.sampled_from("ab"), st.integers(1, 3000), st.integers(1, 50)), min_size=1, max_size=60)


@given(CALLS, st.integers(4, 30))
def test_the_timed_kinds_stand_for_all_calls_and_all_work(calls, most):
    kinds = kinds_of(calls)
    ordered = list(selection.by_priority(kinds, edges=True))
    assert sorted(map(id, ordered)) == sorted(map(id, kinds))
    weights = selection.weights(kinds, picked := ordered[:most], lambda kind: kind.calls)
    assert sum(weights) == pytest.approx(sum(kind.calls for kind in kinds))
    work = sum(weight * kind.size for weight, kind in zip(weights, picked, strict=True))
    assert work == pytest.approx(sum(kind.calls * kind.size for kind in kinds))


@given(CALLS, st.integers(1, 20))
def test_joined_processes_that_pass_the_limit_lose_no_count(calls, most):
    part = Recording(kinds_of(calls))
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(limits, "MOST_KINDS", most)
        whole = within_limits(Recording.joined([part, part]))
    assert len(whole.kinds) == min(most, len(calls))
    assert sum(kind.calls for kind in whole.kinds) + whole.missed.total() == 2 * sum(call[2] for call in calls)
