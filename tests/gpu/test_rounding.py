"""The Triton quantiser, under the golden vectors that torch's answers to."""

import golden_data
import pytest
import torch
import triton
import triton.language as tl
from gpu.layers import DEVICE, NEEDS_TRITON

from mxmoe.formats import NAN_SCALE, ROUNDINGS, dequantize, quantize
from mxmoe.gpu.arithmetic import magnitude_bits, nearest_fp4, scale_byte, scale_value
from mxmoe.gpu.weights import quantize_weights

pytestmark = NEEDS_TRITON
BF16 = pytest.param(torch.bfloat16, marks=pytest.mark.gpu)  # the interpreter misreads its subnormals


@triton.jit
def _round_trip(x, values, scales, blocks, CARRY: tl.constexpr, TIES_AWAY: tl.constexpr):
    block = tl.program_id(0) * 256 + tl.arange(0, 256)
    at, inside = block[:, None] * 32 + tl.arange(0, 32), (block < blocks)[:, None]
    inputs = tl.load(x + at, inside, 0.0)
    scale = scale_byte(tl.max(magnitude_bits(inputs), 1), CARRY)
    tl.store(values + at, nearest_fp4(inputs, scale[:, None], TIES_AWAY) * scale_value(scale)[:, None], inside)
    tl.store(scales + block, scale, block < blocks)


def assert_quantised_to(x, rounding, codes, scales):
    rule, x = ROUNDINGS[rounding], x.float().to(DEVICE)
    got, got_scales = torch.empty_like(x), x.new_empty(len(x), dtype=torch.int32)
    _round_trip[(triton.cdiv(len(x), 256),)](x, got, got_scales, len(x), rule.carry, rule.ties_away)
    assert torch.equal(got_scales.cpu(), scales.flatten().int())
    torch.testing.assert_close(got.cpu(), dequantize(codes, scales.view(-1, 1)), rtol=0, atol=0, equal_nan=True)
    assert_weights_quantised_to(x, rounding, codes, scales)


def assert_weights_quantised_to(x, rounding, codes, scales):
    got_codes, got_scales = (part.cpu() for part in quantize_weights(x.to(DEVICE), ROUNDINGS[rounding]))
    finite = scales.flatten() != NAN_SCALE
    assert torch.equal(got_scales.flatten(), scales.flatten()) and torch.equal(got_codes[finite], codes[finite])


@pytest.mark.parametrize(("name", "suffix", "rounding"), golden_data.QUANTISERS)
def test_quantiser_matches_aiter(name, suffix, rounding):
    x, codes, scales = golden_data.quantiser_blocks(name, suffix)
    assert_quantised_to(x, rounding, codes, scales)


@pytest.mark.parametrize("rounding", ROUNDINGS)
def test_quantiser_matches_torch_beside_ties_and_on_non_finite_blocks(rounding):
    x = golden_data.blocks_beside_ties(120)
    x[0], x[1:4, 7] = 0, torch.tensor([torch.nan, torch.inf, -torch.inf])
    assert_quantised_to(x, rounding, *quantize(x, rounding))


@pytest.mark.parametrize("dtype", [BF16, torch.float16, torch.float32, torch.float64])
def test_weights_match_torch_from_subnormals_to_infinity(dtype):
    x = golden_data.blocks_of_any_size().to(dtype)
    assert_weights_quantised_to(x, "aiter", *quantize(x, "aiter"))
