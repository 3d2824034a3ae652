import re

import pytest
from hypothesis import given
from hypothesis import strategies as st

from kernelgate.errors import SetupError
from kernelgate.suite import tolerances

CLEAN = """\
[attention.bfloat16]
strict = { rms = 0.6, max = 4, bias = 0.1 }
loose = { atol = 0.08, rtol = 0.05 }

[attention.bfloat16.lse]
strict = { max = 8.0 }
"""


def test_an_override_changes_only_what_it_names():
    row = tolerances.parse(CLEAN)["attention"]["bfloat16"]
    assert row.for_output("out") == {"rms": 0.6, "max": 4.0, "bias": 0.1, "atol": 0.08, "rtol": 0.05}
    assert row.for_output("lse") == row.for_output("out") | {"max": 8.0}


@pytest.mark.parametrize(
    "data",
    [
        CLEAN.encode("utf-8-sig"),
        CLEAN.encode("utf-16"),
        CLEAN.replace("\n", "\r\n").encode(),
        CLEAN.upper().encode(),
        CLEAN.replace("bfloat16", "bf16").encode(),
        CLEAN.replace("bfloat16", "BF16", 1).encode(),
        CLEAN.replace("bfloat16", "torch.bfloat16").encode(),
        CLEAN.replace("bfloat16", '"torch.bfloat16"').encode(),
        b"version = 1\n" + CLEAN.encode(),
    ],
    ids=["bom", "utf-16", "crlf", "upper", "bf16", "two-spellings", "torch", "quoted", "version"],
)
def test_other_spellings_read_like_the_clean_file(tmp_path, data):
    (tmp_path / "table.toml").write_bytes(data)
    assert tolerances.load(tmp_path / "table.toml") == tolerances.parse(CLEAN)


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("rms = 0.6", "rsm = 0.6", "[attention.bfloat16]: unknown key 'strict.rsm'; the nearest is 'rms'"),
        ("loose =", "lose =", "[attention.bfloat16]: unknown key 'lose'; the nearest is 'loose'"),
        ("bfloat16]", "bfloat61]", "[attention.bfloat61]: unknown dtype 'bfloat61'; the nearest is 'bfloat16'"),
        ("attention.", "atention.", "[atention.bfloat16]: there is no kernel 'atention'; the nearest is 'attention'"),
        (".lse]", ".lsee]", "[attention.bfloat16.lsee]: unknown key or output 'lsee'; the nearest is 'lse'"),
        ("max = 8.0", "max = -8.0", "[attention.bfloat16.lse]: strict.max must be a finite number of 0 or more"),
        ("0.6", "nan", "strict.rms must be a finite number"),
        ("0.6", "inf", "strict.rms must be a finite number"),
        ("0.6", '"0.6"', "strict.rms must be a finite number"),
        ("0.6", "true", "strict.rms must be a finite number"),
        ("0.08", "0.081", "loose.atol = 0.081 is looser than 0.08"),
        (", bias = 0.1", "", "[attention.bfloat16] lacks strict.bias"),
        ("[attention.bfloat16.lse]", "[attention.bf16]", "[attention.bfloat16] is given twice"),
        ("[attention.bfloat16]", "version = 2\n[attention.bfloat16]", "this release of kernelgate reads version 1"),
        ("strict = { max", "strict = { max max", "not valid TOML"),
        (CLEAN, "", "the kernel 'attention' has no row"),
    ],
)
def test_a_bad_table_is_refused_with_its_row_and_the_nearest_spelling(old, new, message):
    with pytest.raises(SetupError, match=re.escape(message)):
        tolerances.check_names(tolerances.parse(CLEAN.replace(old, new)), {"attention": ["out", "lse"]})


@given(st.floats(0, 1e9), st.floats(0, tolerances.LOOSEST))
def test_any_allowed_value_is_read_exactly(rms, atol):
    limits = tolerances.parse(CLEAN.replace("0.6", "RMS").replace("0.08", repr(atol)).replace("RMS", repr(rms)))
    assert (limits["attention"]["bfloat16"].limits["rms"], limits["attention"]["bfloat16"].limits["atol"]) == (
        rms,
        atol,
    )


@given(st.integers(0, len(CLEAN)), st.integers(0, 12), st.text('[]{}=.,"\n0a-', max_size=4))
def test_a_damaged_table_is_refused_cleanly_or_is_whole(start, length, text):
    try:
        rows = [
            row
            for rows in tolerances.parse(CLEAN[:start] + text + CLEAN[start + length :]).values()
            for row in rows.values()
        ]
    except SetupError:
        return
    assert all(set(row.limits) == {"rms", "max", "bias", "atol", "rtol"} for row in rows)
