"""The inputs of both products, x and h, as they lie in scratch memory: rows padded with zeros to a multiple of 256.

With PACKED they are FP4 codes and scale bytes, for matrix units that multiply those. Otherwise they are bf16, which
holds a quantised value exactly, and spares every program decoding them again.
"""

import triton
import triton.language as tl

from mxmoe.gpu.arithmetic import magnitude_bits, nearest_fp4, scale_byte, scale_value
from mxmoe.gpu.launch import region


@triton.jit
def _fp4_pairs(steps: tl.tensor) -> tl.tensor:
    """FP4 values [m, n, 32] to bytes [m, n, 16]."""
    size = tl.abs(steps)
    codes = tl.minimum(tl.minimum(2 * size, size + 2), 0.5 * size + 4).to(tl.int32) | tl.where(steps < 0, 8, 0)
    even, odd = codes.reshape(steps.shape[0], steps.shape[1], 16, 2).split()
    return (even | odd << 4).to(tl.uint8)


@triton.jit
def store_blocks(
    values: tl.tensor,
    blocks: tl.tensor,
    wanted: tl.tensor,
    scratch: tl.tensor,
    values_at: tl.tensor,
    scales_at: tl.tensor,
    CARRY: tl.constexpr,
    TIES_AWAY: tl.constexpr,
    PACKED: tl.constexpr,
    INTERLEAVED: tl.constexpr,
) -> None:
    """Write fp32 `values` [m, n, 32] as the blocks numbered `blocks` [m, n], quantised unless CARRY is 0.

    m and n must stay two axes. Merged, they can leave a product's warps in an order that Triton 3.6 reduces wrongly.
    """
    if CARRY:
        scales = scale_byte(tl.max(magnitude_bits(values), 2), CARRY)
        steps = nearest_fp4(values, scales[:, :, None], TIES_AWAY)
        values = steps * scale_value(scales)[:, :, None]
    if PACKED:
        to = region(scratch, values_at, tl.uint8) + blocks[:, :, None] * 16 + tl.arange(0, 16)
        tl.store(to, _fp4_pairs(steps), wanted[:, :, None])
        tl.store(region(scratch, scales_at, tl.uint8) + blocks, scales.to(tl.uint8), wanted)
    else:
        if INTERLEAVED:
            pairs = values.reshape(values.shape[0], values.shape[1], 4, 4, 2)
            values = pairs.permute(0, 1, 3, 2, 4).reshape(values.shape)
        to = region(scratch, values_at, tl.bfloat16) + blocks[:, :, None] * 32 + tl.arange(0, 32)
        tl.store(to, values.to(tl.bfloat16), wanted[:, :, None])
