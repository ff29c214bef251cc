"""`formats.quantize` in one pass, for the weights that `Experts.quantize` packs on a CPU."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from mxmoe.cpu.arithmetic import largest_bits, load_block, nearest_fp4
from mxmoe.cpu.callbacks import callback, passing
from mxmoe.cpu.threads import BLOCKS_PER_THREAD, parallel_for
from mxmoe.cpu.vector import I8, I16, I32, Value, emitted
from mxmoe.formats import BLOCK, INFINITY_BITS, NAN_SCALE, Rounding
from mxmoe.layer import address_of


class Blocks(NamedTuple):
    """Tensors are given by address."""

    values: int
    codes: int
    scales: int
    value_bytes: int  # 2 for bf16, 4 for fp32
    carry: int
    ties_away: int


_pack_blocks, _load_blocks = passing(Blocks)


@emitted
def _quantize_block(blocks: Any, block: Value) -> None:
    values = load_block(blocks.values, blocks.value_bytes, block)
    largest = largest_bits(values)
    doubled, scale = nearest_fp4(values, largest, blocks.carry, blocks.ties_away)
    codes = doubled.at_most((doubled >> 1) + 2).at_most(7) | (values.view(I32) >> 28) & 8  # 6, 8 and 12 are 5, 6 and 7
    pairs = codes.to(I8).view(I16)
    (blocks.codes + block * (BLOCK // 2)).store((pairs | pairs >> 4).to(I8))
    (blocks.scales + block).store(scale.where(largest < INFINITY_BITS, NAN_SCALE).to(I8))


@callback
def _quantize_blocks(first: int, end: int, address: int) -> None:
    blocks = _load_blocks(address)
    for block in range(first, end):
        _quantize_block(blocks, block)


def quantize_weights(x: Tensor, rule: Rounding) -> tuple[Tensor, Tensor]:
    x = (x if x.dtype is torch.bfloat16 else x.float()).contiguous()
    codes, scales = (x.new_empty(*x.shape[:-1], x.shape[-1] // per, dtype=torch.uint8) for per in (2, BLOCK))
    arguments = *map(address_of, (x, codes, scales)), x.element_size(), rule.carry, rule.ties_away
    parallel_for(scales.numel(), BLOCKS_PER_THREAD, _quantize_blocks.address, _pack_blocks(*arguments))
    return codes, scales
