"""h in int8, so that a down product runs at twice bf16's rate and is still exact.

`h_rows` leaves each value as a byte, in steps of its block's scale. Whoever ends a tile's last columns then gives each
row one unit. Blocks that are too small for it go to a second row, a spare one, which adds to the same token. A tile
that has too few spare rows, or needs a third, stays in bf16.
"""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from mxmoe.hopper.decode import SIGN_BITS
from mxmoe.hopper.ptx import (
    add_bytes,
    advance,
    byte_permute,
    dont_unroll,
    exchange,
    fetch_add,
    from_lane,
    load_global_4,
    load_shared,
    load_shared_4,
    max_u16x2,
    poll,
    publish,
    shift_left,
    store_global_4,
    store_shared,
    sync_threads,
    thread_index,
)
from mxmoe.hopper.ring import (
    COUNT,
    ENTRIES,
    FIRST_ROW,
    INT8_ROWS,
    MULTIPLIER_BARRIER,
    MULTIPLIERS,
    TILE,
    Layer,
    h_pitch,
    h_row,
    int8_entries,
    int8_word,
    swizzled_place,
)
from mxmoe.hopper.schedule import divide, inputs_of_part, read_plan
from mxmoe.hopper.window import depth_of, fits_int8, lower_scales

MOST_ADDITIONS = gl.constexpr(6)  # to a token's result by second rows, since each rounds it once more


@gluon.jit
def _plan_rows(layer: Layer, task: gl.tensor, where: gl.tuple, parts: gl.tensor, C: gl.constexpr) -> gl.tensor:
    """A thread for each token writes its rows' entries, with the row to read for a sum. Returns the rows, or 0."""
    thread, count, last = thread_index(), load_shared(task + COUNT), (layer.width - 1) >> 7
    start, pitch = where
    own, is_own = gl.minimum(thread, count - 1), thread < count
    slot = gl.load(layer.slot_of_row + load_shared(task + FIRST_ROW) + own)
    extremes, least = gl.to_tensor(0), gl.to_tensor(-1)
    for first in range(0, last + 1, 16):
        dont_unroll()
        for i in gl.static_range(16):
            at = layer.h_scales + (gl.minimum(first + i, last) * (pitch >> 6) + (start + own) * 2)
            least, extremes = lower_scales(least, poll(at)), max_u16x2(extremes, poll(at + 1))
    token, weight = divide(slot, layer.top_k), gl.load(layer.weights + slot).to(gl.int32, bitcast=True)
    # int8 has -128 but not 128, so the row is negated if its largest value is positive.
    positive, negative = extremes & 0x7FFF, extremes >> 16 & 0x7FFF
    largest, bottom = gl.maximum(positive, negative), 256 - depth_of(least)
    top = gl.where(largest == 0, 127, ((largest - (positive != negative)) >> 7) - 2)
    has_second = is_own & (bottom < top - 3)
    additions = fetch_add(layer.additions - token, parts, has_second, "global") + parts
    fits = fits_int8(top, bottom + 4) & (~has_second | (additions <= MOST_ADDITIONS))
    second = fetch_add(task + INT8_ROWS, gl.where(fits, 1, C.tile), has_second | ~fits, "shared")
    for i in gl.static_range(2):
        row, exists = (second, has_second & (second < C.tile)) if i else (thread, thread < C.tile)
        store_shared(task + ENTRIES + row * 8, gl.where(is_own, token * layer.hidden, -1), exists)
        store_shared(task + ENTRIES + row * 8 + 4, weight, exists)
        store_shared(int8_word(task, row, C), own * 512 + (positive > negative) * 256 + top - 4 * i, exists)
        sync_threads(MULTIPLIER_BARRIER, MULTIPLIERS)
    rows = load_shared(task + INT8_ROWS)
    return gl.where(rows <= gl.minimum(count + C.spare, C.tile), rows, 0)


@gluon.jit
def _make_row(
    layer: Layer, word: gl.tensor, where: gl.tuple, columns: gl.tuple, place: gl.tensor, powers: gl.tensor
) -> gl.tensor:
    """Eight lanes make these columns of a row, and return their sum. `place` counts 16 bytes from the tile's start.

    A block is multiplied by a power of two, or left out if that is no bit of `powers`. With none, there is no row.
    """
    start, pitch = where
    lane, total = place & 7, gl.to_tensor(0)
    source = layer.h_int8 + (start * 128 + swizzled_place((word >> 9) * 8 + lane))
    to, scales_at = layer.h_int8 + (start * 128 + swizzled_place(place)), layer.h_scales + (start + (word >> 9)) * 2
    for first in range(columns[0], columns[1], 8):
        dont_unroll()
        left = gl.where(powers > 0, columns[1] - first, 0)
        scales = gl.load(scales_at + (first + lane) * (pitch >> 6), lane < left, 0, cache_modifier=".cg")
        loaded = [load_global_4(advance(source, first + i, pitch), i < left) for i in (0, 1, 2, 3, 4, 5, 6, 7)]
        factors = gl.to_tensor(0)  # of this lane's column, a byte each
        for block in gl.static_range(4):
            factor = shift_left(1, (scales >> 8 * block & 255) - (word & 255) + 3) & powers
            factors = byte_permute(factors, gl.where(word & 256 == 0, factor, -factor), 0x4321)
        for i in gl.static_range(8):
            four = from_lane(factors, i, 8)
            words: gl.tuple = ()
            for block in gl.static_range(4):
                # With 128 added to each product, no byte borrows from the next.
                words += ((loaded[i][block] * byte_permute(four, 0, 0x8880 + block * 0x1111) + SIGN_BITS) ^ SIGN_BITS,)
                total = add_bytes(words[block], total)
            store_global_4(advance(to, first + i, pitch), words, i < left)
    for i in gl.static_range(3):
        total += exchange(total, 1 << i)
    return total


@gluon.jit
def convert_tile(layer: Layer, base: gl.tensor, task: gl.tensor, C: gl.constexpr) -> gl.tensor:
    """Returns the tile's rows in int8, or 0. Their entries are left at `int8_entries`."""
    thread, count, tile, plan = thread_index(), load_shared(task + COUNT), load_shared(task + TILE), read_plan(base, C)
    where = h_row(base, load_shared(task + FIRST_ROW), tile, C), h_pitch(base, C)
    parts = gl.where(tile < plan.long_tiles, 1, plan.down_parts)
    rows = _plan_rows(layer, task, where, parts, C)
    for part in range(gl.where(rows > 0, parts, 0)):
        dont_unroll()
        entries, span = int8_entries(layer, tile, part, C), inputs_of_part(layer.width, part, parts)
        at = gl.minimum(thread * 16, C.tile * 8 - 16)
        store_global_4(entries + at, load_shared_4(task + ENTRIES + at))
        # The second rows come first, since the others are made in place.
        for first in range(gl.where(rows > count, -32, 0), count, 32):
            dont_unroll()
            place = gl.where(first < 0, count, first) * 8 + thread
            exists = place >> 3 < gl.where(first < 0, rows, count)
            word = load_shared(int8_word(task, gl.where(exists, place >> 3, 0), C))
            powers = gl.where(exists, gl.where(first < 0, 15, 127), 0)
            total = _make_row(layer, word, where, (span[0] >> 7, (span[1] + 127) >> 7), place, powers)
            publish(entries + (C.tile * 8 + (place >> 3) * 4), total * 512 + (word & 511), exists)
            if first < 0:
                sync_threads(MULTIPLIER_BARRIER, MULTIPLIERS)
    sync_threads(MULTIPLIER_BARRIER, MULTIPLIERS)
    return rows
