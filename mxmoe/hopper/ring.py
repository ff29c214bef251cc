"""What the loader and the multipliers share: the kernel's arguments and the layout of shared memory.

The loader fills a ring of stages and the multipliers empty it. A stage holds one or two halves of 128 inputs, and is
as large as its task needs:
    scales       8 tiles of 32 rows by 8 blocks, as in global memory but for `swizzle`
    codes        [halves][16 groups][4 blocks][16 rows][16 bytes], likewise
    activations  for each 128 bytes of inputs, the task's tokens in wgmma's 128-byte swizzle
Tasks' descriptions go through a second ring, which needs no barriers: it is two longer than the stages in flight.
"""

from typing import NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from mxmoe.gpu.arithmetic import power_of_two
from mxmoe.hopper.ptx import barrier_wait, load_shared, load_shared_2, load_shared_4, poll, store_shared, sync_threads
from mxmoe.hopper.tiling import FIELD_BYTES, MOST_STAGES

LOADERS = gl.constexpr(128)
MULTIPLIERS = gl.constexpr(256)
LOADER_BARRIER = gl.constexpr(8)  # hardware barriers that Triton leaves free
MULTIPLIER_BARRIER = gl.constexpr(9)
TURN_BARRIERS = gl.constexpr(10)  # and the next
STAGES = gl.constexpr(MOST_STAGES)  # in flight, at most
CODES_AT = gl.constexpr(2048)
HALF_BYTES = gl.constexpr(16384)
BARE_BYTES = gl.constexpr(16384)  # the stage of a rehearsal with no variant

# Kinds of task.
GATE_UP_INT8 = gl.constexpr(0)
GATE_UP = gl.constexpr(1)
DOWN = gl.constexpr(2)

# Byte offsets in a task's description.
VARIANT = gl.constexpr(0)  # an index into `C.variants`, their number to rehearse what they share, or -1 to stop
COUNT = gl.constexpr(4)  # tokens
HALVES = gl.constexpr(8)  # of each block of outputs
EXPERT = gl.constexpr(12)
BLOCK_INDEX = gl.constexpr(16)  # of the first block of outputs: 128 columns of h, or 256 of the result
BLOCK_COUNT = gl.constexpr(20)
FIRST_ROW = gl.constexpr(24)
TILE = gl.constexpr(28)  # -1 in a rehearsal
INT8_BASE = gl.constexpr(32)  # the lowest of the weights' four scale bytes
PART = gl.constexpr(36)  # of a product that is split along its inputs
PARTS = gl.constexpr(40)
MEETING = gl.constexpr(44)  # the counter at which the parts meet
PARTIAL = gl.constexpr(48)  # where part 0 leaves its sums, in rows of 256
KIND = gl.constexpr(52)
INT8_ROWS = gl.constexpr(56)  # `COUNT`, to which `h_int8` adds its second rows
# For down, two words a row: where it starts in the result (-1 for none), and its routing weight. Then `int8_word`s.
ENTRIES = gl.constexpr(FIELD_BYTES)

# Byte offsets from `C.plan_at`, after the plan itself.
TICKET = gl.constexpr(32)
LAP_START = gl.constexpr(36)  # the clock when the multipliers began their present stage
TILE_TOKENS = gl.constexpr(40)  # `C.tile` or `C.usual_tile`
SPARE = gl.constexpr(44)  # rows after each tile of h, or 0 if down products do not try int8
WARPS = gl.constexpr(48)  # a word for each of the loader's warps


class Layer(NamedTuple):
    """The kernel's arguments. T tokens, k choices, E experts; Hp and Ip are padded to 256s."""

    x: gl.tensor  # the bytes of bf16 [T, Hp], each 128 in the order in which the decoder emits weights
    x_int8: gl.tensor  # int8 [T, Hp], likewise
    x_scale: gl.tensor  # [T] see `int8_word`; 0 if int8 is not exact
    int8_bases: gl.tensor  # for each product's weights: `INT8_BASE`, -1 for none, or 0 until it is known
    additions: gl.tensor  # from here downwards, for each token: how often second rows add to its result
    h: gl.tensor  # the bytes of bf16 [Ip / 64, rows, 64], ordered as x, and with each tile swizzled as in a stage
    h_int8: gl.tensor  # int8 [Ip / 128, rows, 128], likewise
    h_scales: gl.tensor  # [Ip / 128, rows, 2]: four scale bytes, then the largest and the most negative value in bf16
    h_entries: gl.tensor  # for each tile and part, the entries of its rows in int8
    partials: gl.tensor
    counters: gl.tensor  # the next ticket, the meetings of split products, and two for each tile
    slot_of_row: gl.tensor
    offsets: gl.tensor
    weights: gl.tensor
    out: gl.tensor  # bf16 [T, H] to add to, or [T*k, H] to store to
    nowhere: gl.tensor  # bf16 [256], for a rehearsal's results
    gate_up: gl.tensor
    gate_up_scales: gl.tensor
    gate_up_bias: gl.tensor
    down: gl.tensor
    down_scales: gl.tensor
    down_bias: gl.tensor
    experts: gl.tensor
    top_k: gl.tensor
    hidden: gl.tensor
    width: gl.tensor
    by_columns: gl.tensor  # whether down products go column by column, not tile by tile
    long_blocks: gl.tensor  # of a down product, but for the last few
    most_down_parts: gl.tensor
    sweep_from: gl.tensor  # tiles; see `weights_policy`
    scouts: gl.tensor  # blocks that rehearse before they work
    rehearsals: gl.tensor  # their variants, in five bits each
    alpha: gl.tensor
    limit: gl.tensor
    up_offset: gl.tensor
    cycles: gl.tensor


@gluon.jit
def padded(size: gl.tensor) -> gl.tensor:
    return (size + 255) & -256


@gluon.jit
def swizzle(block: gl.tensor) -> gl.tensor:
    """What to XOR into the address of a block's codes, so that no 8 lanes of either product meet in a bank."""
    return (block & 1) * 16 + (block & 2) * 48


@gluon.jit
def swizzled_place(thread: gl.tensor) -> gl.tensor:
    """Where a thread's 16 bytes lie in wgmma's swizzle, when 8 threads take each token's 128."""
    return thread * 16 ^ (thread & 56) * 2


@gluon.jit
def of_each_warp(value: gl.tensor, base: gl.tensor, thread: gl.tensor, C: gl.constexpr) -> gl.tuple:
    """What the last lanes of the loader's four warps hold. Gluon's own reductions leave spills in the loader."""
    store_shared(base + C.plan_at + WARPS + (thread >> 5) * 4, value, thread & 31 == 31)
    sync_threads(LOADER_BARRIER, LOADERS)
    return load_shared_4(base + C.plan_at + WARPS)


@gluon.jit
def tile_count(base: gl.tensor, C: gl.constexpr) -> gl.tensor:
    """The plan's first word."""
    return load_shared(base + C.plan_at)


@gluon.jit
def spare_of(base: gl.tensor, C: gl.constexpr) -> gl.tensor:
    return load_shared(base + C.plan_at + SPARE) if C.int8_down else gl.to_tensor(0)


@gluon.jit
def h_pitch(base: gl.tensor, C: gl.constexpr) -> gl.tensor:
    """The bytes from one run of 64 columns of h to the next: 128 for each row, spare ones included."""
    return (load_shared(base + C.ends_at) + tile_count(base, C) * spare_of(base, C)) * 128


@gluon.jit
def h_row(base: gl.tensor, row: gl.tensor, tile: gl.tensor, C: gl.constexpr) -> gl.tensor:
    """Where a sorted row of this tile lies in h. Tiles are numbered from the last row to the first."""
    return row + (tile_count(base, C) - 1 - tile) * spare_of(base, C)


@gluon.jit
def finished_counter(layer: Layer, tile: gl.tensor, C: gl.constexpr) -> gl.tensor:
    """A tile's finished part of h. The next word counts its int8 products that have reached their end."""
    return layer.counters + 1 + gl.num_programs(0) * C.subtiles + tile * 2


@gluon.jit
def await_count(counter: gl.tensor, seen: gl.tensor, needed: gl.tensor) -> gl.tensor:
    while seen < needed:
        seen = poll(counter)
    return seen


@gluon.jit
def task_address(base: gl.tensor, number: gl.tensor, C: gl.constexpr) -> gl.tensor:
    return base + C.ring_bytes + number % (STAGES + 2) * C.task_bytes


@gluon.jit
def own_entries(task: gl.tensor, first: gl.tensor, thread: gl.tensor) -> gl.tensor:
    """Where the entries lie of a multiplier's two tokens, among the eight from `first` on."""
    return task + ENTRIES + (thread & 3) * 16 + first * 8


@gluon.jit
def int8_word(task: gl.tensor, row: gl.tensor, C: gl.constexpr) -> gl.tensor:
    """The address of 512 times the row's sum, plus 256 if it is negated, plus the scale byte under which 6 is 96."""
    return task + ENTRIES + C.tile * 8 + row * 4


@gluon.jit
def int8_entries(layer: Layer, tile: gl.tensor, part: gl.tensor, C: gl.constexpr) -> gl.tensor:
    return layer.h_entries + (tile * layer.most_down_parts + part) * C.entry_bytes


@gluon.jit
def own_int8_words(task: gl.tensor, first: gl.tensor, thread: gl.tensor, C: gl.constexpr) -> gl.tuple:
    return load_shared_2(int8_word(task, (thread & 3) * 2, C) + first * 4)


@gluon.jit
def int8_factors(task: gl.tensor, first: gl.tensor, thread: gl.tensor, lowest: gl.tensor, C: gl.constexpr) -> gl.tuple:
    """What turns the sums of those two tokens into the product's values."""
    return [power_of_two(word + (lowest - 132)) for word in own_int8_words(task, first, thread, C)]


@gluon.jit
def stage_bytes(halves: gl.tensor, tokens: gl.tensor, is_int8: gl.tensor) -> gl.tensor:
    return CODES_AT + halves * (HALF_BYTES + tokens * (256 - 128 * is_int8))


@gluon.jit
def place(offset: gl.tensor, size: gl.tensor, C: gl.constexpr) -> gl.tensor:
    """Where a stage starts, given where the one before it ends."""
    return gl.where(offset + size > C.ring_bytes, 0, offset)


@gluon.jit
def full_barrier(base: gl.tensor, stage: gl.tensor, C: gl.constexpr) -> gl.tensor:
    """Stages are numbered from the kernel's start, and take turns at eight pairs of barriers."""
    return base + C.barriers_at + (stage & 7) * 16


@gluon.jit
def empty_barrier(base: gl.tensor, stage: gl.tensor, C: gl.constexpr) -> gl.tensor:
    return full_barrier(base, stage, C) + 8


@gluon.jit
def await_full(base: gl.tensor, stage: gl.tensor, C: gl.constexpr) -> None:
    barrier_wait(full_barrier(base, stage, C), stage >> 3 & 1)


@gluon.jit
def await_empty(base: gl.tensor, stage: gl.tensor, C: gl.constexpr) -> None:
    barrier_wait(empty_barrier(base, stage, C), stage >> 3 & 1)
