"""`formats.quantize` for weights on a GPU, in one pass."""

from functools import cache

import torch
import triton
import triton.language as tl
from torch import Tensor

from mxmoe.formats import BLOCK, Rounding
from mxmoe.gpu.arithmetic import magnitude_bits, nearest_fp4, scale_byte
from mxmoe.gpu.launch import Kernel
from mxmoe.layer import FLOATS, aligned

PROGRAM_BLOCKS = 128


@triton.jit
def quantize_blocks(
    x: tl.tensor,
    codes: tl.tensor,
    scales: tl.tensor,
    count: tl.tensor,
    BLOCKS: tl.constexpr,
    CARRY: tl.constexpr,
    TIES_AWAY: tl.constexpr,
) -> None:
    block = tl.program_id(0).to(tl.int64) * BLOCKS + tl.arange(0, BLOCKS)[:, None]
    values = tl.load(x + block * 32 + tl.arange(0, 32), block < count, 0.0).to(tl.float32)
    scale = scale_byte(tl.max(magnitude_bits(values), 1, keep_dims=True), CARRY)
    size = tl.abs(nearest_fp4(values, scale, TIES_AWAY))
    code = tl.minimum(tl.minimum(2 * size, size + 2), 7).to(tl.int32) | values.to(tl.int32, bitcast=True) >> 28 & 8
    even, odd = code.reshape(BLOCKS, 16, 2).split()
    tl.store(codes + block * 16 + tl.arange(0, 16), even | odd << 4, block < count)
    tl.store(scales + block, scale, block < count)


@cache
def weights_kernel(rule: Rounding, *variant: object) -> Kernel:
    return Kernel(quantize_blocks, {"BLOCKS": PROGRAM_BLOCKS, "CARRY": rule.carry, "TIES_AWAY": rule.ties_away})


def quantize_weights(x: Tensor, rule: Rounding) -> tuple[Tensor, Tensor]:
    x, count = aligned(x if x.dtype in FLOATS else x.float()), x.numel() // BLOCK
    codes, scales = (x.new_empty(*x.shape[:-1], x.shape[-1] // per, dtype=torch.uint8) for per in (2, BLOCK))
    with torch.cuda.device_of(x):
        weights_kernel(rule, x.dtype, x.device)(-(-count // PROGRAM_BLOCKS), (x, codes, scales, count))
    return codes, scales
