import math

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from kernelgate.expected import Expected, Rounding, Sample
from kernelgate.numerics import compare, locate

LIMITS = {"rms": 0.6, "max": 4.0, "bias": 0.1, "atol": 0.01, "rtol": 0.02}
dtypes = st.sampled_from([torch.bfloat16, torch.float16, torch.float32])


def normal(seed, *shape):
    return torch.randn(shape, generator=torch.Generator().manual_seed(seed), dtype=torch.float64)


def judged(actual, reference, ordinary=True):
    return compare.strict("out", actual, Expected(reference, reference.abs()), LIMITS, ordinary)


@given(dtypes, st.integers(0, 2**31), st.integers(0, 3000), st.integers(-30, 18))
def test_rounding_once_always_passes_at_any_scale(dtype, seed, count, exponent):
    reference = normal(seed, count) * 2.0**exponent
    assert judged(reference.to(dtype), reference).passed


@given(dtypes, st.integers(0, 2**31), st.integers(1, 16), st.floats(-100, 100), st.integers(-16, -4))
def test_rounding_once_passes_where_the_rows_are_alike(dtype, seed, columns, centre, exponent):
    """As those of attention with nearly equal weights are. They round alike, so their number averages nothing."""
    reference = centre * (1 + normal(seed, columns) / 50 + normal(seed + 1, 2000, columns) * 2.0**exponent)
    assert judged(reference.to(dtype), reference).passed


@pytest.mark.parametrize(
    ("centre", "got", "failed"),
    [
        pytest.param(2.007, [2.0], set(), id="rounded-down"),
        pytest.param(2.009, [2.015625], set(), id="rounded-up"),
        pytest.param(2.012, [2.0], {"rms", "bias"}, id="truncated"),
        pytest.param(2.0075, [2.0, 2.015625, 2.015625], {"bias"}, id="leaning-the-other-way"),
        pytest.param(2.007, [1.9921875, 2.015625], {"rms"}, id="noisy"),
    ],
)
def test_values_that_are_alike_may_err_only_as_rounding_them_does(centre, got, failed):
    reference = centre + normal(0, 6000) * 1e-4
    actual = torch.tensor(got, dtype=torch.bfloat16).repeat(6000 // len(got))
    assert {measure.metric for measure in judged(actual, reference).measures if measure.share > 1} == failed


@given(dtypes, st.integers(0, 2**31), st.integers(0, 499), st.floats(6, 1000))
def test_one_element_over_the_limit_fails_and_is_found(dtype, seed, index, roundoffs):
    reference = normal(seed, 500).abs() + 1
    actual = reference.clone()
    actual[index] *= 1 + roundoffs * Rounding(dtype).unit
    comparison = judged(actual.to(dtype), reference)
    assert not comparison.passed
    assert f"worst at [row={index}]" in locate.explain("out", locate.axes_of(["row"], [500]), comparison)


@given(st.integers(0, 2**31), st.floats(0, 0.03))
def test_the_loose_check_is_allclose(seed, noise):
    reference = normal(seed, 20)
    actual = reference + noise * normal(seed + 1, 20)
    verdict = torch.allclose(actual, reference, atol=LIMITS["atol"], rtol=LIMITS["rtol"])
    assert compare.loose("out", actual, reference, LIMITS).passed == verdict


SPECIAL = [math.nan, math.inf, -math.inf, 1.0]


@pytest.mark.parametrize("got", SPECIAL)
@pytest.mark.parametrize("want", SPECIAL)
def test_nan_and_infinities_must_stand_where_the_reference_has_them(got, want):
    actual, reference = torch.tensor([got, 2.0]), torch.tensor([want, 2.0])
    assert judged(actual, reference).passed == (repr(got) == repr(want))
    assert compare.loose("out", actual, reference, LIMITS).passed == (repr(got) == repr(want))


@pytest.mark.parametrize(("want", "passes"), [(1e6, True), (65_500, True), (60_000, False), (-1e6, False)])
def test_float16_may_overflow_only_at_the_edge_of_its_range(want, passes):
    assert judged(torch.tensor([math.inf]).half(), torch.tensor([float(want)]), ordinary=False).passed == passes


def test_a_magnitude_that_would_pass_anything_is_an_error():
    with pytest.raises(ValueError, match="magnitude"):
        compare.strict("out", torch.ones(2), Expected(torch.zeros(2), torch.full((2,), math.inf)), LIMITS, True)


def test_masked_entries_do_not_dilute_the_rms():
    reference = torch.cat([normal(0, 1000), torch.zeros(99_000)])
    noisy = reference * (1 + 2.0**-19 * normal(1, 100_000).sign())
    assert [m.metric for m in judged(noisy.float(), reference).measures if m.share > 1] == ["rms"]


def test_a_heat_map_takes_the_axes_along_which_the_error_is_uneven():
    excess = torch.zeros(3, 200, 6, 64)
    excess[:, 192:, 4] = 5
    heat = locate.heat_map("out", locate.axes_of(["batch", "query", "head", "dim"], excess.shape), excess)
    assert heat.axes == ["query", "head"]
    hot = [(heat.starts[0][i], j) for i, row in enumerate(heat.cells) for j, cell in enumerate(row) if cell]
    assert hot == [(192, 4), (196, 4)]


def test_positions_in_a_sample_are_those_of_the_whole_tensor():
    axes = locate.axes_of(["query", "dim"], (4096, 2), Sample((4096, 2), {0: torch.tensor([0, 63, 4095])}))
    wrong = torch.tensor([[False, False], [False, False], [True, True]])
    assert locate.whereabouts(axes, wrong).endswith(
        "[query=4095, dim=0]; all in query 4095 of 4096 (the last tile of 16)"
    )


@pytest.mark.parametrize(("drift", "passes"), [(0.0, False), (2**-11, True), (2**-13, False)])
def test_a_long_sum_may_drift_as_far_as_its_reference_says(drift, passes):
    value = 2 + torch.rand(100_000, generator=torch.Generator().manual_seed(0), dtype=torch.float64)
    low = (value * (1 - 2**-11)).half()
    limits = {"rms": 0.58, "max": 4.0, "bias": 0.1}
    assert compare.strict("out", low, Expected(value, value, drift=drift), limits, ordinary=True).passed == passes


@pytest.mark.parametrize("magnitude", [-1.0, math.nan, math.inf])
def test_a_bad_magnitude_is_refused(magnitude):
    ones = torch.ones(3)
    with pytest.raises(ValueError, match="magnitude"):
        compare.strict("out", ones, Expected(ones, torch.tensor([1, magnitude, 1])), LIMITS, False)


@pytest.mark.parametrize(
    ("rows", "said"),
    [
        (torch.arange(200) % 16 == 15, "all with a period of 16, where row mod 16 is 15"),
        (torch.arange(200) % 16 >= 4, "all with a period of 16, where row mod 16 is 4–15"),
        (torch.arange(200) % 64 < 2, "all with a period of 64, where row mod 64 is 0, 1"),
        (torch.arange(200) >= 192, "all in row 192–199 of 200 (the last tile of 16)"),
    ],
)
def test_errors_that_repeat_with_a_tile_say_so(rows, said):
    assert locate.whereabouts(locate.axes_of(["row", "column"], (200, 7)), rows[:, None].expand(200, 7)).endswith(said)


@given(st.integers(0, 2**31), st.floats(0.02, 0.9))
def test_scattered_errors_have_no_period(seed, share):
    wrong = torch.rand(300, generator=torch.Generator().manual_seed(seed)) < share
    assert "period" not in locate.whereabouts(locate.axes_of(["row"], [300]), wrong)
