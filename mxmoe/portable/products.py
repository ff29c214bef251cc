"""The two products. A program multiplies OUTPUTS rows of one expert's weights by one tile of its tokens.

Weights are the matrix unit's wide side, so that a tile of few tokens wastes little of it. A step takes 256
inputs, which is one tile of the shuffled scales.
"""

import triton
import triton.language as tl

from mxmoe.gpu.arithmetic import swiglu
from mxmoe.gpu.launch import region
from mxmoe.portable.activations import store_blocks


@triton.jit
def _tile(scratch: tl.tensor, tiles_at: tl.tensor, parts: tl.tensor) -> tl.tuple:
    """This program's expert, first row, number of rows, and which of `parts` of the outputs it takes."""
    entry = region(scratch, tiles_at, tl.int32) + tl.program_id(0) // parts * 4
    return tl.load(entry), tl.load(entry + 1), tl.load(entry + 2), tl.program_id(0) % parts


@triton.jit
def _load_weights(
    codes: tl.tensor,
    scales: tl.tensor,
    gap: tl.tensor,
    steps: tl.tensor,
    OUTPUTS: tl.constexpr,
    AS_STORED: tl.constexpr,
) -> tl.tuple:
    """One step's codes [OUTPUTS, 128] and scales [OUTPUTS, 8], out of the layouts of `mxmoe.shuffle`."""
    if AS_STORED:
        row = tl.arange(0, OUTPUTS // 16)[:, None] * 16
        w = tl.load(codes + (row + row // (OUTPUTS // 2) * gap) * steps * 128 + tl.arange(0, 2048))
        w = w.reshape(OUTPUTS // 16, 8, 16, 16).permute(0, 2, 1, 3).reshape(OUTPUTS, 128)
    else:
        row, byte = tl.arange(0, OUTPUTS)[:, None], tl.arange(0, 128)
        row += row // (OUTPUTS // 2) * gap
        w = tl.load(codes + (row // 16 * steps * 2048 + row % 16 * 16) + (byte // 16 * 256 + byte % 16))
    group = tl.arange(0, OUTPUTS // 32)[:, None] * 32
    w_scales = tl.load(scales + (group + group // (OUTPUTS // 2) * gap) * steps * 8 + tl.arange(0, 256))
    return w, w_scales.reshape(OUTPUTS // 32, 4, 16, 2, 2).permute(0, 4, 2, 3, 1).reshape(OUTPUTS, 8)


@triton.jit
def _product(
    codes: tl.tensor,
    scales: tl.tensor,
    first: tl.tensor,
    gap: tl.tensor,
    steps: tl.tensor,
    scratch: tl.tensor,
    values_at: tl.tensor,
    scales_at: tl.tensor,
    rows: tl.tensor,
    real: tl.tensor,
    wanted: tl.tensor,
    OUTPUTS: tl.constexpr,
    PACKED: tl.constexpr,
    AS_STORED: tl.constexpr,
    INTERLEAVED: tl.constexpr,
    PROMOTE: tl.constexpr,
) -> tl.tensor:
    """fp32 [len(rows), OUTPUTS], for the weights' rows from `first` on, with `gap` rows skipped after half of them.

    Matrix units truncate their sums. PROMOTE adds each step's in fp32, which the requantisation of h needs.
    """
    codes += first * steps * 128
    scales += first * steps * 8
    rows, real = rows[:, None] * steps, real[:, None]
    total = tl.zeros([OUTPUTS, rows.shape[0]], tl.float32)
    for step in range(tl.where(wanted, steps, 0)):
        w, w_scales = _load_weights(codes + step * 2048, scales + step * 256, gap, steps, OUTPUTS, AS_STORED)
        if INTERLEAVED:
            w = w.reshape(OUTPUTS, 8, 4, 4).permute(0, 1, 3, 2).reshape(OUTPUTS, 128)
        start = total * 0.0 if PROMOTE else total  # Triton 3.6 cannot start from a constant on sm_100
        if PACKED:
            x = tl.load(region(scratch, values_at, tl.uint8) + step * 128 + (rows * 128 + tl.arange(0, 128)), real, 0)
            x_scales = tl.load(region(scratch, scales_at, tl.uint8) + step * 8 + (rows * 8 + tl.arange(0, 8)), real, 0)
            sums = tl.dot_scaled(w, w_scales, "e2m1", x.T, x_scales, "e2m1", start, fast_math=True)
        else:  # Triton swaps the sides itself, and pipelines x only if it does
            x = tl.load(
                region(scratch, values_at, tl.bfloat16) + step * 256 + (rows * 256 + tl.arange(0, 256)), real, 0
            )
            sums = tl.dot_scaled(x, None, "bf16", w.T, w_scales, "e2m1", start.T, fast_math=True).T
        total = total + sums if PROMOTE else sums
    # `fast_math` spares a test of each weight, and may take scale byte 255 for infinity. This makes that NaN.
    return (total + total * 0.0).T


@triton.jit
def mxmoe_gate_up(
    codes: tl.tensor,
    scales: tl.tensor,
    bias: tl.tensor,
    scratch: tl.tensor,
    x_at: tl.tensor,
    x_scales_at: tl.tensor,
    slot_of_row_at: tl.tensor,
    tiles_at: tl.tensor,
    h_at: tl.tensor,
    h_scales_at: tl.tensor,
    top_k: tl.tensor,
    hidden_blocks: tl.tensor,
    width_blocks: tl.tensor,
    alpha: tl.tensor,
    limit: tl.tensor,
    up_offset: tl.tensor,
    TOKENS: tl.constexpr,
    OUTPUTS: tl.constexpr,
    CARRY: tl.constexpr,
    TIES_AWAY: tl.constexpr,
    PACKED: tl.constexpr,
    GATE_UP_BIAS: tl.constexpr,
    PLAIN_SWIGLU: tl.constexpr,
    AS_STORED: tl.constexpr,
    INTERLEAVED: tl.constexpr,
) -> None:
    COLUMNS: tl.constexpr = OUTPUTS // 2
    width, width_pad = width_blocks * 32, tl.cdiv(width_blocks, 8) * 256
    expert, first_row, count, part = _tile(scratch, tiles_at, width_pad // COLUMNS)
    if count <= 0:
        return
    rows, real = first_row + tl.arange(0, TOKENS), tl.arange(0, TOKENS) < count
    tokens = tl.load(region(scratch, slot_of_row_at, tl.int32) + rows, real, 0) // top_k
    first, steps = expert.to(tl.int64) * 2 * width_pad + part * COLUMNS, tl.cdiv(hidden_blocks, 8)
    both = _product(
        codes, scales, first, width_pad - COLUMNS, steps, scratch, x_at, x_scales_at, tokens, real,
        part * COLUMNS < width, OUTPUTS, PACKED, AS_STORED, INTERLEAVED, CARRY != 0
    )  # fmt: skip
    gate, up = both.reshape(TOKENS, 2, COLUMNS).permute(0, 2, 1).split()
    if GATE_UP_BIAS:
        columns = part * COLUMNS + tl.arange(0, COLUMNS)[None, :]
        gate += tl.load(bias + expert * 2 * width + columns, columns < width, 0.0)
        up += tl.load(bias + expert * 2 * width + width + columns, columns < width, 0.0)
    h = swiglu(gate, up, alpha, limit, up_offset, PLAIN_SWIGLU).to(tl.bfloat16).to(tl.float32)

    BLOCKS: tl.constexpr = COLUMNS // 32
    h = h.reshape(TOKENS, BLOCKS, 32)
    blocks = (rows * (width_pad // 32) + part * BLOCKS)[:, None] + tl.arange(0, BLOCKS)
    store_blocks(h, blocks, real[:, None], scratch, h_at, h_scales_at, CARRY, TIES_AWAY, PACKED, INTERLEAVED)


@triton.jit
def mxmoe_down(
    codes: tl.tensor,
    scales: tl.tensor,
    bias: tl.tensor,
    weights: tl.tensor,
    out: tl.tensor,
    scratch: tl.tensor,
    rows_at: tl.tensor,
    slot_of_row_at: tl.tensor,
    tiles_at: tl.tensor,
    h_at: tl.tensor,
    h_scales_at: tl.tensor,
    top_k: tl.tensor,
    hidden_blocks: tl.tensor,
    width_blocks: tl.tensor,
    TOKENS: tl.constexpr,
    OUTPUTS: tl.constexpr,
    PACKED: tl.constexpr,
    DOWN_BIAS: tl.constexpr,
    ATOMIC: tl.constexpr,
    AS_STORED: tl.constexpr,
    INTERLEAVED: tl.constexpr,
) -> None:
    hidden, hidden_pad = hidden_blocks * 32, tl.cdiv(hidden_blocks, 8) * 256
    expert, first_row, count, part = _tile(scratch, tiles_at, tl.cdiv(hidden, OUTPUTS))
    if count <= 0:
        return
    rows, real = first_row + tl.arange(0, TOKENS), tl.arange(0, TOKENS) < count
    slots = tl.load(region(scratch, slot_of_row_at, tl.int32) + rows, real, 0)
    weight = tl.load(weights + slots)
    first, steps = expert.to(tl.int64) * hidden_pad + part * OUTPUTS, tl.cdiv(width_blocks, 8)
    y = _product(
        codes, scales, first, 0, steps, scratch, h_at, h_scales_at, rows, real,
        True, OUTPUTS, PACKED, AS_STORED, INTERLEAVED, False
    )  # fmt: skip
    columns = part * OUTPUTS + tl.arange(0, OUTPUTS)[None, :]
    if DOWN_BIAS:
        y += tl.load(bias + expert * hidden + columns, columns < hidden, 0.0)
    y, wanted = (y * weight[:, None]).to(tl.bfloat16), real[:, None] & (columns < hidden)
    if ATOMIC:
        tl.atomic_add(out + (slots // top_k * hidden)[:, None] + columns, y, wanted, sem="relaxed")
    else:
        tl.store(region(scratch, rows_at, tl.bfloat16) + (slots * hidden)[:, None] + columns, y, wanted)
