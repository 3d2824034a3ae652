import pytest
import torch

from kernelgate import implementations
from kernelgate.checks import Subject, Variant
from kernelgate.plugin import turns
from kernelgate.plugin.collection import Plan


def needs(context, case_id):
    spec = context.suite.specs["attention"]
    case = next(case for case in spec.cases if case.id.startswith(case_id))
    return turns.bytes_needed(Plan(Subject(spec, implementations.public(spec), torch.bfloat16, True), 0, Variant(case)))


def test_on_a_24_gb_card_a_large_case_takes_a_turn_or_is_skipped_with_its_size(context, monkeypatch):
    monkeypatch.setattr(torch.cuda, "mem_get_info", lambda device: (21 * 2**30, 24 * 2**30))
    assert needs(context, "Sq64-") == 0
    assert 2**31 < needs(context, "B4-Sq16384") < 21 * 2**30
    turns.require_memory(context.device, needs(context, "B4-Sq16384"))
    with pytest.raises(pytest.skip.Exception, match=r"needs about \d+\.\d GiB; 21\.0 of the GPU's 24\.0 are free"):
        turns.require_memory(context.device, needs(context, "B65-Sq8192"))
