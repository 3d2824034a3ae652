"""The kernels before and after Hopper's backward pass. It is in Gluon, so a CPU reaches them only on their own."""

import math

import pytest
import torch

from kernelgate.kernels._attention_ws_backward_ends import finish, prepare
from kernelgate.kernels._helpers import LOG2_E
from kernelgate.runtime.memory import GuardedAllocations

from ._far_end import at_far_end

pytestmark = [pytest.mark.own_code, pytest.mark.dtypes(torch.bfloat16)]
tile_shapes = pytest.mark.parametrize(("rows", "dim"), [(64, 128), (128, 64)])


def as_threads_hold(tiles):
    """Thread t of a warpgroup holds, of each 8 columns of a 64 × 64 product, two neighbours in two rows."""
    squares = torch.cat(tiles.split(64, dim=1 if tiles.shape[1] > 64 else 2), dim=1).unflatten(1, (2, 64))
    octet, thread, lower, odd = torch.cartesian_prod(*map(torch.arange, (8, 128, 2, 2))).unbind(1)
    return squares[
        :, :, thread // 32 * 16 + thread % 32 // 4 + 8 * lower, 8 * octet + thread % 4 * 2 + odd
    ].contiguous()


@tile_shapes
def test_each_tile_gets_its_lse_its_delta_and_a_counter_at_zero(trial, rows, dim):
    g, out = (trial.draw.normal(2, 2 * rows + 5, 3, dim - 8) for _ in range(2))
    lse = trial.draw.normal(2, 3, 2 * rows + 5).float()
    with GuardedAllocations() as mode:
        statistics, turns = prepare(g, out, lse, 0.25, rows)
    for allocation in mode.allocations:
        allocation.check()
    delta = 0.25 * (g.float() * out.float()).sum(3).transpose(1, 2)
    filled = (torch.nn.functional.pad(x, (0, rows - 5), value=v) for x, v in [(lse * LOG2_E, math.inf), (delta, 0.0)])
    torch.testing.assert_close(statistics, torch.stack([x.reshape(18, rows) for x in filled], dim=1).flatten(0, 1))
    assert turns.tolist() == [0] * 19


@tile_shapes
@pytest.mark.parametrize("blind_tiles", [0, 1])
def test_dq_is_put_in_order_and_is_zero_in_tiles_that_see_nothing(trial, rows, dim, blind_tiles):
    padded = trial.draw.normal(2, 3, 3 * rows, dim).float()
    padded[:, :, : blind_tiles * rows] = math.nan
    dq = trial.draw.normal(2, 2 * rows + 5, 3, dim - 8)
    # The last query of the first tile sees one key, or none.
    finish(as_threads_hold(padded.reshape(18, rows, dim)), dq, 9, 1 - rows - blind_tiles, rows)
    assert torch.equal(dq, padded.nan_to_num(0).transpose(1, 2)[:, : 2 * rows + 5, :, : dim - 8].to(dq.dtype))


def test_tiles_beyond_int32_are_reached(trial):
    copies, g = 2**26, trial.draw.normal(1, 64, 1, 8)
    with at_far_end(trial):
        lse, sums = torch.empty(copies, 1, 64), torch.empty(copies // 128, 8192)
        lse[-1].fill_(1), sums[-1].fill_(2)
        statistics, _ = prepare(*[g.expand(copies, -1, -1, -1)] * 2, lse, 1.0, 64)
        dq = g.new_empty(len(sums), 64, 1, 8)
        finish(sums, dq, 64, 64, 64)
    assert (statistics[-2] == LOG2_E).all()
    assert (dq[-1] == 2).all()
