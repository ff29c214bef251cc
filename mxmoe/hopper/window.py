"""Whether int8 is exact for a product's weights. The loader finds out when it meets the product.

Doubled, FP4 values are integers up to 12, so int8 holds them exactly under four neighbouring scales. Bounds on those
scales keep the product of a token's and a row's, and the sums times that, well inside fp32's normal range.
"""

import triton
import triton.language as tl
from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from mxmoe.hopper.ptx import (
    add_u16x2,
    any_thread,
    dont_unroll,
    load_global_4,
    max_u16x2,
    min_u16x2,
    poll,
    prefetch_to_l2,
    publish,
    store_shared,
    thread_index,
    warp_max,
)
from mxmoe.hopper.ring import LOADER_BARRIER, LOADERS, Layer, int8_word, of_each_warp, padded
from mxmoe.hopper.schedule import Job, divide, read_plan

AT_ONCE = gl.constexpr(5)  # loads that wait together, of each run of scales


@triton.jit
def fits_int8(top: tl.tensor, bottom: tl.tensor) -> tl.tensor:
    """For the largest and smallest scale bytes of a token, or of a product's weights."""
    return (bottom >= top - 3) & (top >= 80) & (top <= 170)


@gluon.jit
def lower_scales(least: gl.tensor, word: gl.tensor) -> gl.tensor:
    """The least so far, less one, in the high bytes of two 16-bit lanes. It starts from -1.

    Scale byte 0, which padding and zero blocks have, does not count: such values are below 2^-124, and become zero.
    """
    for i in gl.static_range(2):
        least = min_u16x2(least, add_u16x2(word << 8 * i, 0xFF00FF00 - 2**32))
    return least


@gluon.jit
def depth_of(least: gl.tensor) -> gl.tensor:
    """256 less the lowest scale."""
    return gl.maximum(~least >> 8 & 255, ~least >> 24 & 255)


@gluon.jit
def _lowest_scale(
    scales: gl.tensor, size: gl.tensor, to_second: gl.tensor, base: gl.tensor, thread: gl.tensor, C: gl.constexpr
) -> gl.tensor:
    """The lowest of four scales that cover two runs of this size, or -1."""
    most, least = gl.to_tensor(0), gl.to_tensor(-1)
    for first in range(0, size, AT_ONCE * 2048):
        dont_unroll()
        words: gl.tuple = ()
        for i in gl.static_range(2 * AT_ONCE):
            at = first + i // 2 * 2048 + thread * 16
            words += load_global_4(scales + (at + i % 2 * to_second), at < size)
        for i in gl.static_range(len(words)):
            most, least = max_u16x2(max_u16x2(most, words[i]), words[i] << 8), lower_scales(least, words[i])
    top = warp_max(gl.maximum(most >> 8 & 255, most >> 24 & 255))
    warps = of_each_warp(top << 16 | warp_max(depth_of(least)), base, thread, C)
    both = max_u16x2(max_u16x2(warps[0], warps[1]), max_u16x2(warps[2], warps[3]))
    top, bottom = both >> 16, 256 - (both & 255)
    return gl.where(fits_int8(top, bottom), top - 3, -1)


@gluon.jit
def try_int8(
    layer: Layer,
    base: gl.tensor,
    task: gl.tensor,
    job: Job,
    weights: gl.tuple,
    slots: gl.tuple,
    unfit: gl.tensor,
    C: gl.constexpr,
) -> gl.tensor:
    """The weights' lowest scale, or -1 if int8 is not exact for them or for a token. Writes gate/up's `int8_word`s.

    `weights` is their first row, its inputs, its scales, and L2's policy.
    """
    row, inputs, scales, policy = weights
    thread, size = thread_index() & (LOADERS - 1), inputs * 4 * job.blocks
    # The scales lie in two runs: gate's and up's, or the halves of a down product's.
    to_second = gl.where(job.is_down, size, padded(layer.width) * (inputs >> 5))
    prefetch_to_l2(scales + (thread >> 6) * to_second, size, policy, thread & 63 == 0)
    # Long and short down products cover different rows, so each kind has a place of its own.
    known = layer.int8_bases + (row >> 6) + gl.where(job.is_down, 1 + 2 * (job.tile < read_plan(base, C).long_tiles), 0)
    lowest = poll(known)
    if not job.is_down:
        for i in gl.static_range(len(slots)):
            word = gl.load(layer.x_scale + divide(slots[i], layer.top_k), slots[i] >= 0, 1)
            store_shared(int8_word(task, thread + i * LOADERS, C), word, slots[i] >= 0)
            unfit |= word == 0
    if any_thread(unfit | (lowest < 0), LOADER_BARRIER, LOADERS):
        lowest = -1
    elif any_thread(lowest == 0, LOADER_BARRIER, LOADERS):
        lowest = _lowest_scale(scales, size, to_second, base, thread, C)
        publish(known, lowest, thread == 0)  # for the expert's other tiles
    return lowest
