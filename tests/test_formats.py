import golden_data
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from mxmoe.formats import MAGNITUDES, ROUNDINGS, Rounding, dequantize, quantize, round_trip, scale_values
from mxmoe.shuffle import shuffle_codes, shuffle_scales, unshuffle_codes, unshuffle_scales


@pytest.mark.parametrize(("name", "suffix", "rule"), golden_data.QUANTISERS)
def test_quantize_matches_aiter(name, suffix, rule):
    x, codes, scales = golden_data.quantiser_blocks(name, suffix)
    got_codes, got_scales = quantize(x, rule)
    assert torch.equal(got_scales.flatten(), scales)
    assert torch.equal(got_codes, codes)


@settings(max_examples=60, derandomize=True, deadline=None)
@given(st.integers(0, 2**31), st.integers(-110, 110), st.sampled_from(list(ROUNDINGS)))
def test_each_value_goes_to_a_nearest_code(seed, exponent, rule):
    x = torch.randn(8, 32, generator=torch.Generator().manual_seed(seed)) * 2.0**exponent
    codes, scales = quantize(x, rule)
    choices = torch.tensor(MAGNITUDES).double() * scale_values(scales).double()[..., None]
    nearest = (x.abs().double()[..., None] - choices).abs().amin(-1)
    assert torch.equal((dequantize(codes, scales).double() - x).abs(), nearest)


def test_fp32_just_below_a_tie_rounds_down():
    ties = torch.tensor([0.25, 0.75, 1.25, 1.75, 2.5, 3.5, 5.0])
    x = torch.cat([torch.nextafter(ties, torch.zeros(7)), ties, torch.full((18,), 6.0)])
    assert round_trip(x, "contest")[:14].tolist() == [*MAGNITUDES[:7], *MAGNITUDES[1:]]


@pytest.mark.parametrize("bad", [float("nan"), float("inf"), -float("inf")])
def test_a_non_finite_value_makes_only_its_block_nan(bad):
    x = torch.ones(64)
    x[40] = bad
    assert round_trip(x, "contest").isnan().tolist() == [False] * 32 + [True] * 32


def test_bad_arguments_are_named():
    with pytest.raises(ValueError, match="multiple of 32"):
        quantize(torch.ones(33), "contest")
    with pytest.raises(ValueError, match="unknown rounding 'floor'"):
        quantize(torch.ones(32), "floor")
    with pytest.raises(ValueError, match="bump_from"):
        Rounding("floor", 1 << 23, ties_away=False)


def test_shuffles_match_aiter_and_invert():
    golden = golden_data.load("shuffle")
    assert torch.equal(shuffle_codes(golden["weight_in"]), golden["weight_out"])
    assert torch.equal(unshuffle_codes(golden["weight_out"]), golden["weight_in"])
    assert torch.equal(shuffle_scales(golden["scale_in"]), golden["scale_out"])
    assert torch.equal(unshuffle_scales(golden["scale_out"]), golden["scale_in"])
    assert torch.equal(shuffle_scales(golden["scale_pad_in"]), golden["scale_pad_out"])
    assert torch.equal(unshuffle_scales(golden["scale_pad_out"])[:70, :11], golden["scale_pad_in"])
