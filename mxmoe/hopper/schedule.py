"""Which work a ticket stands for.

An expert's rows are cut into tiles of at most `C.tile` tokens. Tickets name every gate/up product first (a tile by 128
columns of h), then every down product (a tile by a few blocks of 256 columns). A down product waits only for earlier
tickets, which running blocks hold, so the kernel cannot hang however few of its blocks run at once.
"""

from typing import NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from mxmoe.hopper.ptx import load_shared, load_shared_4, reciprocal, store_shared, store_shared_4
from mxmoe.hopper.ring import LOADERS, Layer

SHORT_INPUTS = gl.constexpr(512)  # of all blocks of one of the last down products together


class Plan(NamedTuple):
    """The same in every block. It is kept in shared memory, since the loader has few registers."""

    tiles: gl.tensor
    whole: gl.tensor  # gate/up products with one ticket; the rest have `parts`
    parts: gl.tensor
    first_down: gl.tensor  # tickets
    first_short: gl.tensor
    long_tiles: gl.tensor  # whose down products have `layer.long_blocks` blocks; the rest have `short_blocks`
    short_blocks: gl.tensor
    down_parts: gl.tensor  # 1, unless all down products are short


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
def _plus(a: gl.tensor, b: gl.tensor) -> gl.tensor:
    return a + b


@gluon.jit
def make_plan(layer: Layer, base: gl.tensor, C: gl.constexpr) -> gl.tuple:
    """Write the plan. Returns the number of tickets, and of tiles up to and with each expert.

    Shared experts come last and have the most tokens, so the experts are taken from last to first.
    """
    places = gl.arange(0, C.expert_slots, gl.BlockedLayout([C.expert_slots // LOADERS], [32], [4], [0]))
    after = layer.experts - places
    ends = gl.load(layer.offsets + after, after > 0, 0)
    rows = ends - gl.load(layer.offsets + after - 1, after > 0, 0)
    store_shared(base + C.ends_at + places * 4, ends, after >= 0)
    tile_ends = gl.associative_scan((rows + C.tile - 1) // C.tile, 0, _plus)
    tiles, programs = gl.max(tile_ends), gl.num_programs(0) - layer.scouts

    # Products that would leave most of a last wave idle are split along their inputs.
    columns, blocks = (layer.width + 127) >> 7, (layer.hidden + 255) >> 8
    whole = divide(tiles * columns, programs) * programs
    rest = tiles * columns - whole
    parts = gl.minimum(divide(programs, gl.maximum(rest, 1)), gl.minimum((blocks + 1) >> 1, C.most_parts))
    # But no finer than it takes to end them while the other blocks still have the earlier tiles' down products to do.
    parts = gl.minimum(parts, divide_up(2 * (programs - rest), gl.maximum(whole, 1)))
    first_down = whole + rest * parts

    # Long down products cost fewer tickets, and short ones at the end let all blocks finish together.
    short_blocks = gl.maximum(gl.minimum(divide(SHORT_INPUTS, columns * 128), divide_up(tiles * blocks, programs)), 1)
    short_tiles = gl.where(layer.by_columns != 0, 0, gl.minimum(divide_up(programs * layer.long_blocks, blocks), tiles))
    long_tiles = tiles - short_tiles
    first_short = first_down + long_tiles * divide_up(blocks, layer.long_blocks)
    # If they are too few for the blocks, they are split along their inputs too. The parts meet in the result.
    down_parts = gl.maximum(gl.minimum(divide(programs, gl.maximum(tiles * blocks, 1)), layer.most_down_parts), 1)
    end = first_short + short_tiles * divide_up(blocks, short_blocks) * down_parts
    store_shared_4(base + C.plan_at, (tiles, whole, parts, first_down))
    store_shared_4(base + C.plan_at + 16, (first_short, long_tiles, short_blocks, down_parts))
    return end, tile_ends


@gluon.jit
def find_job(layer: Layer, base: gl.tensor, ticket: gl.tensor, C: gl.constexpr) -> Job:
    plan = Plan(*load_shared_4(base + C.plan_at), *load_shared_4(base + C.plan_at + 16))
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
    index = divide(beyond, plan.down_parts)
    blocks = gl.where(is_long, layer.long_blocks, plan.short_blocks)
    minor_size = gl.where(by_columns, plan.tiles, divide_up(all_blocks, blocks))
    major = divide(index, minor_size)
    minor = index - major * minor_size
    tile, block = gl.where(by_columns, minor, major), gl.where(by_columns, major, minor) * blocks
    tile += gl.where(is_long, 0, plan.long_tiles)
    down = tile, block, gl.minimum(blocks, all_blocks - block), 0, beyond - index * plan.down_parts, plan.down_parts

    is_down = ticket >= plan.first_down
    return Job(is_down, *[gl.where(is_down, down[i], gate_up[i]) for i in (0, 1, 2, 3, 4, 5)])


@gluon.jit
def find_tile(layer: Layer, tile_ends: gl.tensor, base: gl.tensor, tile: gl.tensor, C: gl.constexpr) -> gl.tuple:
    """A tile's expert, first row and tokens, and whether it is the expert's only tile."""
    places = gl.arange(1, C.expert_slots + 1, tile_ends.type.layout)
    before = gl.max(gl.where(tile_ends <= tile, tile_ends * C.expert_slots + places, 0))
    place = before & (C.expert_slots - 1)
    start = load_shared(base + C.ends_at + place * 4 + 4)
    rows = load_shared(base + C.ends_at + place * 4) - start
    size = (divide_up(rows, (rows + C.tile - 1) // C.tile) + 15) & -16
    skipped = (tile - before // C.expert_slots) * size
    return layer.experts - 1 - place, start + skipped, gl.minimum(size, rows - skipped), rows <= C.tile
