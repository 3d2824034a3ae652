"""Results that are read later are those of the moment when they were asked for."""

import pytest
import torch

from kernelgate.numerics import fetching


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_marked_keys_keep_their_order_whatever_their_devices(device):
    masks = {
        "some": torch.tensor([False, True], device=device),
        "none": torch.zeros(3, dtype=torch.bool),
        "on the host": torch.tensor(True),
        "empty": torch.ones(0, dtype=torch.bool, device=device),
        "all": torch.ones(2, 2, dtype=torch.bool, device=device),
    }
    assert fetching.marked(masks, masks.get)() == ["some", "on the host", "all"]
    assert fetching.marked([], masks.get)() == []


@pytest.mark.gpu
def test_values_wait_for_earlier_work_and_starting_does_not():
    values = torch.zeros(2, device="cuda")
    fetching.start(values.add_(1))()
    torch.cuda._sleep(10**9)
    fetched = fetching.start(values.add_(1))
    values.add_(1)
    assert not torch.cuda.current_stream().query()
    assert fetched() == [2, 2]
