"""The Triton kernels of `gpu_glue`, and one that only reads. Widths come in blocks of 32, which proves them aligned."""

import triton
import triton.language as tl
from triton.language.extra.cuda import gdc_wait

from mxmoe.gpu.arithmetic import swiglu

FP8_MOST = tl.constexpr(448.0)


@triton.jit
def _convert_rows(
    program: tl.tensor,
    source: tl.tensor,
    values: tl.tensor,
    scales: tl.tensor,
    row_of_slot: tl.tensor,
    count: tl.tensor,
    blocks: tl.tensor,
    SWIGLU: tl.constexpr,
    FP8: tl.constexpr,
    COPIES: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    width = blocks * 32
    row, column = (program * ROWS + tl.arange(0, ROWS)).to(tl.int64)[:, None], tl.arange(0, COLUMNS)[None, :]
    inside = (row < count) & (column < width)
    source += row * width * (2 if SWIGLU else 1) + column
    value = tl.load(source, inside, 0.0).to(tl.float32)
    if SWIGLU:
        value = swiglu(value, tl.load(source + width, inside, 0.0).to(tl.float32), 1.0, 0.0, 0.0, True)
    if FP8:
        scale = tl.maximum(tl.max(tl.abs(value), 1, keep_dims=True), 1e-30) / FP8_MOST
        value = (value * (1 / scale)).to(tl.float8e4nv).to(tl.uint8, bitcast=True)
    for copy in tl.static_range(COPIES if COPIES else 1):
        if COPIES == 0:
            target = row
        elif ROWS == 1:  # a scalar load, where the other way repeats it for each value
            target = tl.load(row_of_slot + program * COPIES + copy) + tl.zeros_like(row)
        else:
            target = tl.load(row_of_slot + row * COPIES + copy, row < count, 0).to(tl.int64)
        tl.store(values + target * width + column, value, inside)
        if FP8:
            tl.store(scales + target, scale, row < count)


@triton.jit
def glue_rows(
    source: tl.tensor,
    values: tl.tensor,
    scales: tl.tensor,
    row_of_slot: tl.tensor,
    count: tl.tensor,
    blocks: tl.tensor,
    SWIGLU: tl.constexpr,
    FP8: tl.constexpr,
    COPIES: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    gdc_wait()
    _convert_rows(
        tl.program_id(0), source, values, scales, row_of_slot, count, blocks, SWIGLU, FP8, COPIES, ROWS, COLUMNS
    )


@triton.jit
def _place(
    slot: tl.tensor,
    expert: tl.tensor,
    rank: tl.tensor,
    totals: tl.tensor,
    outputs: tl.tuple,
    slots: tl.tensor,
    list_size: tl.tensor,
    block_rows: tl.tuple,
) -> None:
    """Store where each slot goes, from its rank among its expert's slots and every expert's total."""
    row_of_slot, offsets, lists, tile_experts, lengths = outputs
    real, first = slot < slots, tl.program_id(0) == 0
    starts = tl.cumsum(totals, 0) - totals
    tl.store(offsets + tl.arange(0, totals.shape[0]), starts, first)
    tl.store(row_of_slot + slot, tl.gather(starts, expert, 0) + rank, real)
    for which in tl.static_range(2):
        block = block_rows[which]
        if block > 0:
            tiles = tl.cdiv(totals, block)
            tile = tl.gather(tl.cumsum(tiles, 0) - tiles, expert, 0) + rank // block
            tl.store(lists + which * list_size + tile * block + rank % block, slot, real)
            tl.store(tile_experts + which * list_size + tile, expert, real & (rank % block == 0))
            tl.store(lengths + which, tl.sum(tiles) * block, first)


@triton.jit
def glue_count(
    ids: tl.tensor,
    row_of_slot: tl.tensor,
    counts: tl.tensor,
    offsets: tl.tensor,
    lists: tl.tensor,
    tile_experts: tl.tensor,
    lengths: tl.tensor,
    slots: tl.tensor,
    experts: tl.tensor,
    list_chunks: tl.tensor,
    first_block: tl.tensor,
    second_block: tl.tensor,
    x: tl.tensor,
    values: tl.tensor,
    scales: tl.tensor,
    tokens: tl.tensor,
    blocks: tl.tensor,
    CHUNK: tl.constexpr,
    BINS: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    """Each of the first programs counts a chunk's slots by expert, and leaves their ranks in `row_of_slot`."""
    program, chunks = tl.program_id(0), tl.cdiv(slots, CHUNK)
    if program >= chunks:
        _convert_rows(program - chunks, x, values, scales, row_of_slot, tokens, blocks, False, True, 0, ROWS, COLUMNS)
    else:
        slot, bins = program * CHUNK + tl.arange(0, CHUNK), counts + program * BINS + tl.arange(0, BINS)
        expert = tl.load(ids + slot, slot < slots, 0)
        tl.store(bins, 0)
        for piece in range(program, 2 * list_chunks, chunks):
            tl.store(lists + piece * CHUNK + tl.arange(0, CHUNK), slots)  # padding names a slot past the last
        tl.debug_barrier()
        rank = tl.atomic_add(counts + program * BINS + expert, 1, slot < slots, sem="relaxed")
        if chunks > 1:
            tl.store(row_of_slot + slot, rank, slot < slots)
        else:
            tl.debug_barrier()
            totals, outputs = tl.load(bins, volatile=True), (row_of_slot, offsets, lists, tile_experts, lengths)
            _place(slot, expert, rank, totals, outputs, slots, list_chunks * CHUNK, (first_block, second_block))


@triton.jit
def glue_place(
    ids: tl.tensor,
    row_of_slot: tl.tensor,
    counts: tl.tensor,
    offsets: tl.tensor,
    lists: tl.tensor,
    tile_experts: tl.tensor,
    lengths: tl.tensor,
    slots: tl.tensor,
    experts: tl.tensor,
    list_chunks: tl.tensor,
    first_block: tl.tensor,
    second_block: tl.tensor,
    CHUNK: tl.constexpr,
    BINS: tl.constexpr,
) -> None:
    gdc_wait()
    program, chunks, bins = tl.program_id(0), tl.cdiv(slots, CHUNK), tl.arange(0, BINS)[None, :]
    slot = program * CHUNK + tl.arange(0, CHUNK)
    expert, rank = tl.load(ids + slot, slot < slots, 0), tl.load(row_of_slot + slot, slot < slots, 0)
    totals, earlier = tl.zeros([16, BINS], tl.int32), tl.zeros([16, BINS], tl.int32)
    for first in range(0, chunks, 16):
        chunk = first + tl.arange(0, 16)[:, None]
        found = tl.load(counts + chunk * BINS + bins, (chunk < chunks) & (bins < tl.cdiv(experts, 4) * 4), 0)
        totals += found
        earlier += tl.where(chunk < program, found, 0)
    rank += tl.gather(tl.sum(earlier, 0), expert, 0)
    outputs = row_of_slot, offsets, lists, tile_experts, lengths
    _place(slot, expert, rank, tl.sum(totals, 0), outputs, slots, list_chunks * CHUNK, (first_block, second_block))


@triton.jit
def glue_combine(
    results: tl.tensor,
    weights: tl.tensor,
    row_of_slot: tl.tensor,
    out: tl.tensor,
    blocks: tl.tensor,
    TOP_K: tl.constexpr,
    SORTED: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    hidden = blocks * 32
    pieces = tl.cdiv(hidden, COLUMNS)
    token, column = (tl.program_id(0) // pieces).to(tl.int64), tl.program_id(0) % pieces * COLUMNS
    column += tl.arange(0, COLUMNS)
    total = tl.zeros([COLUMNS], tl.float32)
    gdc_wait()
    for choice in tl.static_range(TOP_K):
        slot = token * TOP_K + choice
        row = tl.load(row_of_slot + slot).to(tl.int64) if SORTED else slot
        total += tl.load(weights + slot) * tl.load(results + row * hidden + column, column < hidden, 0.0).to(tl.float32)
    tl.store(out + token * hidden + column, total, column < hidden)


@triton.jit
def read_words(words: tl.tensor, sums: tl.tensor, WORDS: tl.constexpr, POLICY: tl.constexpr) -> None:
    piece = tl.program_id(0).to(tl.int64)
    tl.store(sums + piece, tl.sum(tl.load(words + piece * WORDS + tl.arange(0, WORDS), eviction_policy=POLICY)))
