"""Which work a ticket stands for.

An expert's rows are cut into tiles of at most `C.tile` tokens. Tickets name every gate/up product first (a tile by 128
columns of h), then every down product (a tile by a few blocks of 256 columns). A down product waits only for earlier
tickets, which running blocks hold, so the kernel cannot hang however few of its blocks run at once.
"""

from typing import NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from mxmoe.hopper.ptx import (
    any_thread,
    cache_policy,
    from_earlier_lane,
    load_shared,
    load_shared_4,
    reciprocal,
    store_shared,
    store_shared_4,
    warp_max,
)
from mxmoe.hopper.ring import LOADER_BARRIER, LOADERS, SPARE, TILE_TOKENS, Layer, of_each_warp, spare_of, tile_count

SHORT_INPUTS = gl.constexpr(512)  # of all blocks of one of the last down products together
SWEEP_STAGES = gl.constexpr(16)  # of every block, which together are more than L2 holds


class Plan(NamedTuple):
    """The same in every block. It is kept in shared memory, since the loader has few registers."""

    tiles: gl.tensor
    whole: gl.tensor  # gate/up products with one ticket; the rest have `parts`
    parts: gl.tensor
    first_down: gl.tensor  # tickets
    first_short: gl.tensor
    long_tiles: gl.tensor  # whose down products have `layer.long_blocks` blocks; the rest have `short_blocks`
    short_blocks: gl.tensor
    down_parts: gl.tensor  # of a short one


class Job(NamedTuple):
    is_down: gl.tensor
    tile: gl.tensor
    block: gl.tensor
    blocks: gl.tensor
    split: gl.tensor  # the product's number among those that are split
    part: gl.tensor
    parts: gl.tensor


@gluon.jit
def divide(a: gl.tensor, b: gl.tensor) -> gl.tensor:
    """a // b for a below 2^21, in a fraction of the time of an integer division."""
    return ((gl.cast(a, gl.float32) + 0.5) * reciprocal(gl.cast(b, gl.float32))).to(gl.int32)


@gluon.jit
def divide_up(a: gl.tensor, b: gl.tensor) -> gl.tensor:
    return divide(a + b - 1, b)


@gluon.jit
def _tiles_for(rows: gl.tensor, most: gl.tensor, spare: gl.tensor) -> gl.tensor:
    """All but one of an expert's tiles keep their spare rows free."""
    return divide_up(gl.maximum(rows - spare, gl.minimum(rows, 1)), most - spare)


@gluon.jit
def _count_tiles(layer: Layer, base: gl.tensor, thread: gl.tensor, C: gl.constexpr) -> gl.tuple:
    """The number of tiles; and for each of this thread's experts the tiles and the experts so far, in one word.

    Shared experts come last and have the most tokens, so the experts are taken from last to first.
    """
    EACH: gl.constexpr = C.expert_slots // LOADERS
    ends: gl.tuple = ()
    for i in gl.static_range(EACH + 1):
        after = layer.experts - (thread * EACH + i)
        ends += (gl.load(layer.offsets + after, after > 0, 0),)
    spare = gl.to_tensor(0)
    if C.int8_down:  # If some of the first tokens do not fit int8, few tiles will.
        unfit = gl.load(layer.x_scale + thread) == 0
        spare = gl.where(any_thread(unfit, LOADER_BARRIER, LOADERS), 0, C.spare)
        store_shared(base + C.plan_at + SPARE, spare, True)
    counts: gl.tuple = ()
    total = gl.to_tensor(0)
    for i in gl.static_range(EACH):
        store_shared(base + C.ends_at + (thread * EACH + i) * 4, ends[i], thread * EACH + i <= layer.experts)
        rows = ends[i] - ends[i + 1]
        total += _tiles_for(rows, C.usual_tile, spare)
        if C.usual_tile < C.tile:  # both sizes are counted at once
            total += _tiles_for(rows, C.tile, spare) << 16
        counts += (total,)
    for step in gl.static_range(5):
        total += gl.where(thread & 31 >= 1 << step, from_earlier_lane(total, 1 << step), 0)
    warps = of_each_warp(total, base, thread, C)
    for i in gl.static_range(3):
        total += gl.where(thread >> 5 > i, warps[i], 0)
    tiles, counts = warps[0] + warps[1] + warps[2] + warps[3], [count + total - counts[EACH - 1] for count in counts]
    if C.usual_tile < C.tile:
        # The larger size must save a fifth of the tiles, and is no help while there are blocks to spare.
        usual = tiles & 0xFFFF
        crowded = (5 * (tiles >> 16) <= 4 * usual) & (usual * ((layer.width + 127) >> 7) > gl.num_programs(0))
        store_shared(base + C.plan_at + TILE_TOKENS, gl.where(crowded, C.tile, C.usual_tile), True)
        shift = gl.where(crowded, 16, 0)
        tiles, counts = tiles >> shift & 0xFFFF, [count >> shift & 0xFFFF for count in counts]
    words: gl.tuple = ()
    for i in gl.static_range(EACH):
        words += (counts[i] * C.expert_slots + thread * EACH + i + 1,)
    return tiles, words


@gluon.jit
def make_plan(layer: Layer, base: gl.tensor, thread: gl.tensor, C: gl.constexpr) -> gl.tuple:
    """Write the plan. Returns the number of tickets, and what `find_tile` needs."""
    tiles, tile_ends = _count_tiles(layer, base, thread, C)
    programs = gl.num_programs(0) - layer.scouts

    # Products that would leave most of a last wave idle are split along their inputs.
    columns, blocks = (layer.width + 127) >> 7, (layer.hidden + 255) >> 8
    whole = divide(tiles * columns, programs) * programs
    rest = tiles * columns - whole
    # The more tokens a part leaves in memory, the more stages it takes to be worth that.
    stages = gl.minimum(gl.maximum(divide(load_shared(base + C.ends_at), 12 * gl.maximum(tiles, 1)), 2), 6)
    most_parts = gl.maximum(gl.minimum(divide(blocks + 1, stages), C.most_parts), 1)
    parts = gl.minimum(divide(programs, gl.maximum(rest, 1)), most_parts)
    # But no finer than it takes to end them while the other blocks still have the earlier tiles' down products to do.
    parts = gl.minimum(parts, divide_up((1 if C.int8 else 2) * (programs - rest), gl.maximum(whole, 1)))
    first_down = whole + rest * parts

    # Long down products cost fewer tickets, and short ones at the end let all blocks finish together.
    short_blocks = gl.maximum(gl.minimum(divide(SHORT_INPUTS, columns * 128), divide_up(tiles * blocks, programs)), 1)
    short_tiles = gl.where(layer.by_columns != 0, 0, gl.minimum(divide_up(programs * layer.long_blocks, blocks), tiles))
    long_tiles = tiles - short_tiles
    first_short = first_down + long_tiles * divide_up(blocks, layer.long_blocks)
    # Those of wide experts are split along their inputs too, the more if they are few. The parts meet in the result.
    down_parts = gl.minimum(gl.maximum(divide(programs, gl.maximum(tiles * blocks, 1)), 2), layer.most_down_parts)
    end = first_short + short_tiles * divide_up(blocks, short_blocks) * down_parts
    store_shared_4(base + C.plan_at, (tiles, whole, parts, first_down))
    store_shared_4(base + C.plan_at + 16, (first_short, long_tiles, short_blocks, down_parts))
    return end, tile_ends


@gluon.jit
def read_plan(base: gl.tensor, C: gl.constexpr) -> Plan:
    return Plan(*load_shared_4(base + C.plan_at), *load_shared_4(base + C.plan_at + 16))


@gluon.jit
def inputs_of_part(inputs: gl.tensor, part: gl.tensor, parts: gl.tensor) -> gl.tuple:
    """Its first input, and the one after its last."""
    stages = (inputs + 255) >> 8
    return divide(stages * part, parts) * 256, gl.minimum(divide(stages * (part + 1), parts) * 256, inputs)


@gluon.jit
def find_job(layer: Layer, base: gl.tensor, ticket: gl.tensor, C: gl.constexpr) -> Job:
    plan = read_plan(base, C)
    columns, all_blocks = (layer.width + 127) >> 7, (layer.hidden + 255) >> 8
    # Both readings are worked out, so that the first down ticket meets no code that is not yet cached.
    beyond = gl.maximum(ticket - plan.whole, 0)
    split = divide(beyond, plan.parts)
    product = gl.minimum(ticket, plan.whole) + split
    tile = divide(product, columns)
    parts = gl.where(ticket < plan.whole, 1, plan.parts)
    gate_up = tile, product - tile * columns, 1, split, beyond - split * plan.parts, parts

    is_long, by_columns = ticket < plan.first_short, layer.by_columns != 0
    beyond = ticket - gl.where(is_long, plan.first_down, plan.first_short)
    parts = gl.where(is_long, 1, plan.down_parts)
    index = divide(beyond, parts)
    blocks = gl.where(is_long, layer.long_blocks, plan.short_blocks)
    minor_size = gl.where(by_columns, plan.tiles, divide_up(all_blocks, blocks))
    major = divide(index, minor_size)
    minor = index - major * minor_size
    tile, block = gl.where(by_columns, minor, major), gl.where(by_columns, major, minor) * blocks
    tile += gl.where(is_long, 0, plan.long_tiles)
    down = tile, block, gl.minimum(blocks, all_blocks - block), 0, beyond - index * parts, parts

    is_down = ticket >= plan.first_down
    return Job(is_down, *[gl.where(is_down, down[i], gate_up[i]) for i in (0, 1, 2, 3, 4, 5)])


@gluon.jit
def weights_policy(layer: Layer, base: gl.tensor, stage: gl.tensor, tiles: gl.tensor, C: gl.constexpr) -> gl.tensor:
    """L2's policy for a task that starts at this stage, of an expert with so many tiles.

    Weights that nobody reads later leave L2 first. But such reads are 6% slower while L2 holds dirty lines of earlier
    kernels, which seem to trickle out. A long run of reads does better to sweep those out at its start.
    """
    leave_first = tiles <= C.tiles_in_step
    if C.may_sweep:
        leave_first &= (stage >= SWEEP_STAGES) | (tile_count(base, C) < layer.sweep_from)
    return cache_policy(leave_first)


@gluon.jit
def find_tile(
    layer: Layer, tile_ends: gl.tuple, base: gl.tensor, tile: gl.tensor, thread: gl.tensor, C: gl.constexpr
) -> gl.tuple:
    """A tile's expert, first row and tokens, and the number of that expert's tiles."""
    before = gl.to_tensor(0)
    for i in gl.static_range(len(tile_ends)):
        before = gl.where(tile_ends[i] <= (tile + 1) * C.expert_slots, tile_ends[i], before)
    warps = of_each_warp(warp_max(before), base, thread, C)
    before = gl.maximum(gl.maximum(warps[0], warps[1]), gl.maximum(warps[2], warps[3]))
    place = before & (C.expert_slots - 1)
    end = load_shared(base + C.ends_at + place * 4)
    rows = end - load_shared(base + C.ends_at + place * 4 + 4)
    # Its tiles share out its rows evenly, in sixteens.
    most = load_shared(base + C.plan_at + TILE_TOKENS) if C.usual_tile < C.tile else C.tile
    tiles = _tiles_for(rows, most, spare_of(base, C))
    index, sixteens = tile - before // C.expert_slots, (rows + 15) >> 4
    each = divide(sixteens, tiles)
    larger = sixteens - each * tiles
    skipped, size = 16 * (index * each + gl.minimum(index, larger)), 16 * (each + (index < larger).to(gl.int32))
    size = gl.minimum(size, rows - skipped)
    return layer.experts - 1 - place, end - skipped - size, size, tiles
