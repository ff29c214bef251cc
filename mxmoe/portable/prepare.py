"""Everything before the first product, in one launch.

One program for each expert sorts its slots and cuts them into tiles. The others each take a piece of a token: they
write it as the first product's input, and zero its part of the result.
    tiles [n, 4]   a tile's expert, first row and number of rows, which may be 0 or less
"""

import triton
import triton.language as tl

from mxmoe.gpu.launch import region
from mxmoe.gpu.sort import sort_expert
from mxmoe.portable.activations import store_blocks

PIECE_BLOCKS = tl.constexpr(64)


@triton.jit
def _first_tile(expert: tl.tensor, row: tl.tensor, TOKENS: tl.constexpr) -> tl.tensor:
    """Leaves room for all tiles of the earlier experts, knowing only how many rows they have together."""
    return row // TOKENS + tl.minimum(expert, row)


def most_tiles(experts: int, slots: int, tokens: int) -> int:
    return slots // tokens + min(experts, slots)


@triton.jit
def mxmoe_prepare(
    x: tl.tensor,
    ids: tl.tensor,
    out: tl.tensor,
    scratch: tl.tensor,
    x_at: tl.tensor,
    x_scales_at: tl.tensor,
    slot_of_row_at: tl.tensor,
    tiles_at: tl.tensor,
    offsets_at: tl.tensor,
    tile_count: tl.tensor,
    slots: tl.tensor,
    experts: tl.tensor,
    hidden_blocks: tl.tensor,
    TOKENS: tl.constexpr,
    CARRY: tl.constexpr,
    TIES_AWAY: tl.constexpr,
    PACKED: tl.constexpr,
    INTERLEAVED: tl.constexpr,
    ATOMIC: tl.constexpr,
) -> None:
    if tl.program_id(0) < experts:
        expert, offsets = tl.program_id(0), region(scratch, offsets_at, tl.int32)
        count = sort_expert(expert, ids, slots, region(scratch, slot_of_row_at, tl.int32), offsets, 256)
        tl.debug_barrier()
        end = tl.load(offsets + expert + 1)
        first = _first_tile(expert, end - count, TOKENS)
        last = tl.where(expert + 1 < experts, _first_tile(expert + 1, end, TOKENS), tile_count)
        for start in range(first, last, 256):
            tile = start + tl.arange(0, 256)
            row, to = end - count + (tile - first) * TOKENS, region(scratch, tiles_at, tl.int32) + 4 * tile
            tl.store(to, expert, tile < last)
            tl.store(to + 1, row, tile < last)
            tl.store(to + 2, end - row, tile < last)
    else:
        piece, pieces = tl.program_id(0) - experts, tl.cdiv(hidden_blocks, PIECE_BLOCKS)
        token, padded = piece // pieces, tl.cdiv(hidden_blocks, 8) * 8
        blocks = piece % pieces * PIECE_BLOCKS + tl.arange(0, PIECE_BLOCKS)[None, :]
        at, real = (token * hidden_blocks + blocks)[:, :, None] * 32 + tl.arange(0, 32), blocks < hidden_blocks
        values = tl.load(x + at, real[:, :, None], 0.0).to(tl.float32)
        places, wanted = token * padded + blocks, blocks < padded
        store_blocks(values, places, wanted, scratch, x_at, x_scales_at, CARRY, TIES_AWAY, PACKED, INTERLEAVED)
        if ATOMIC:
            tl.debug_barrier()  # `out` may be `x`
            tl.store(out + at, tl.zeros(at.shape, tl.float32), real[:, :, None])
