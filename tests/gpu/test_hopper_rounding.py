"""The Hopper kernel's quantiser of bf16 pairs, under the same golden vectors as the others."""

import golden_data
import pytest
import torch
from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from mxmoe.formats import BLOCK, ROUNDINGS, round_trip
from mxmoe.hopper.h_rows import quantised
from mxmoe.hopper.ptx import load_global_4, store_global_4, thread_index

pytestmark = pytest.mark.gpu


@gluon.jit
def _round_trip(words, CARRY: gl.constexpr, TIES_AWAY: gl.constexpr):
    at = words + (gl.program_id(0) * 32 + thread_index()) * 8
    pairs = quantised(load_global_4(at, True) + load_global_4(at + 4, True), CARRY, TIES_AWAY)[0]
    store_global_4(at, pairs[:4])
    store_global_4(at + 4, pairs[4:])


def _every_bf16_beside_some_largest():
    """Blocks of 31 neighbouring values, whose largest lies up to four binades above them."""
    values = torch.arange(-(2**15), 2**15 - 2).short().view(torch.bfloat16).view(-1, BLOCK - 1)
    largest = [values[:, :1] * factor for factor in (1, 1.5, 2, 3.5, 4, 8, 16)]
    return torch.cat([torch.cat([values, first], 1) for first in largest])


@pytest.mark.parametrize("rounding", ROUNDINGS)
def test_pairs_match_torch(rounding):
    if torch.cuda.get_device_capability()[0] != 9:
        pytest.skip("this is Hopper's code")
    golden = [golden_data.quantiser_blocks(name, suffix)[0] for name, suffix, _ in golden_data.QUANTISERS]
    parts = *golden, golden_data.blocks_of_any_size(), _every_bf16_beside_some_largest()
    x = torch.cat([part.bfloat16() for part in parts])
    x, rule = torch.cat([x, x[: -len(x) % 16]]), ROUNDINGS[rounding]
    got = x.cuda()
    _round_trip[(len(x) // 16,)](got.view(torch.int32), rule.carry, rule.ties_away, num_warps=1)
    torch.testing.assert_close(got.cpu(), round_trip(x, rule).bfloat16(), rtol=0, atol=0, equal_nan=True)
