"""The multipliers' inner loop: decode 256 rows of weights in registers, and multiply them with a tile of tokens.

A thread holds 4 rows. Of every 128 inputs it holds one block of each row: 16 bytes, and one scale. The order of inputs
within a product is free, so the activations come in the order in which the decoders emit weights. With input
32 * block + 8 * word + 4 * a + b, that is (word, b, block, a) for bf16 and (word, a, block, b) for int8.

The sums are two tuples, for the thread's rows 0, 1 and 2, 3. In each, element 4 * c + 2 * r + t belongs to row r of the
two and token 8 * c + 2 * (lane % 4) + t. For gate/up, rows 0, 1 are gate and 2, 3 are up, of columns
16 * warp + 2 * (lane // 4) + r. For down they are columns 32 * warp + 4 * (lane // 4) + row.
"""

from typing import NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from mxmoe.hopper.ptx import (
    any_lane,
    barrier_arrive,
    byte_permute,
    dont_unroll,
    load_shared,
    load_shared_4,
    multiply_add,
    multiply_bf16x2,
    pin,
    select_bits,
    shift_left,
    show_shared_to_tensor_cores,
    wgmma,
    wgmma_begin,
    wgmma_commit,
    wgmma_finish,
)
from mxmoe.hopper.ring import (
    BLOCK_COUNT,
    CODES_AT,
    HALVES,
    HALF_BYTES,
    INT8_BASE,
    STEPS,
    await_full,
    empty_barrier,
    place,
    stage_bytes,
    swizzle,
)

SIGN_BITS = gl.constexpr(0x80808080 - 2**32)


class Reader(NamedTuple):
    """How a thread reads a task's stages. Addresses are within a stage."""

    codes: gl.tuple  # of its four rows
    scales: gl.tuple  # of the scale words of rows 0, 1 and of rows 2, 3
    selector: gl.tensor  # takes the first half's byte from such a word
    all_scales: gl.tuple  # its share of the warpgroup's scales
    steps: gl.tensor
    halves: gl.tensor
    lowest: gl.tensor
    minus_one: gl.tensor


@gluon.jit
def repeated(value: gl.tensor, TIMES: gl.constexpr) -> gl.tuple:
    values = (value,)
    for _ in gl.static_range(TIMES - 1):
        values += (value,)
    return values


@gluon.jit
def added(a: gl.tuple, b: gl.tuple) -> gl.tuple:
    total = ()
    for i in gl.static_range(len(a)):
        total += (a[i] + b[i],)
    return total


@gluon.jit
def _decode_bf16(word: gl.tensor, factor: gl.tensor) -> gl.tuple:
    """Eight weights. With its sign at bit 15 and its other bits at 8 to 6, a code is a bf16 worth 2^-126 of it."""
    low = select_bits(word << 8, word << 2, 0x88008800 - 2**32)
    high = select_bits(word, word >> 6, 0x88008800 - 2**32)
    return [multiply_bf16x2(pair & (0x81C081C0 - 2**32), factor) for pair in (low << 4, low, high << 4, high)]


@gluon.jit
def _signed_bytes(codes: gl.tensor, flipped: gl.tensor, table: gl.tuple) -> gl.tensor:
    negated = multiply_add(table[2], byte_permute(table[0], table[1], flipped), SIGN_BITS) ^ SIGN_BITS  # they take the borrows
    return negated | byte_permute(table[0], table[1], codes)


@gluon.jit
def _decode_int8(word: gl.tensor, table: gl.tuple) -> gl.tuple:
    """Eight weights. A lookup gives zero for a code whose top bit is set, so one finds the positive ones."""
    flipped = word ^ (0x88888888 - 2**32)
    return _signed_bytes(word, flipped, table), _signed_bytes(word >> 16, flipped >> 16, table)


@gluon.jit
def _multiply_32(sums: gl.tuple, a: gl.tuple, b: gl.tensor, keep: gl.tensor) -> gl.tuple:
    """Start the products of one decoded word of each row. Unless `keep`, they replace the sums."""
    first, second = sums
    ROW: gl.constexpr = len(a) // 4
    a = pin(a)
    wgmma_begin()
    for i in gl.static_range(0, ROW, 2):
        first = wgmma(first, (a[i], a[i + ROW], a[i + 1], a[i + ROW + 1]), b + i, True if i else keep)
        second = wgmma(second, (a[i + 2 * ROW], a[i + 3 * ROW], a[i + 2 * ROW + 1], a[i + 3 * ROW + 1]), b + i, True if i else keep)
    wgmma_commit()
    return first, second


@gluon.jit
def _finished(sums: gl.tuple) -> gl.tuple:
    wgmma_finish()
    return pin(sums[0]), pin(sums[1])


@gluon.jit
def _multiply_128(
    sums: gl.tuple, half: gl.tensor, words: gl.tuple, selector: gl.tensor, b: gl.tensor, keep: gl.tensor, read: Reader, V: gl.constexpr, C: gl.constexpr
) -> gl.tuple:
    codes = [load_shared_4(half + at) for at in read.codes]
    scales = [byte_permute(word, 0, selector) - read.lowest for word in words]
    for i in gl.static_range(4):
        a = ()
        for row in gl.static_range(4):
            if V.int8:
                table = shift_left(0x03020100, scales[row]), shift_left(0x0C080604, scales[row]), read.minus_one if C.offload else -1
                a += _decode_int8(codes[row][i], table)
            else:
                a += _decode_bf16(codes[row][i], (scales[row] + 126) * 0x800080)
        sums = _multiply_32(sums, a, b + (i * 2 if V.int8 else i // 2 * V.tokens * 8 + i % 2 * 4), True if i else keep)
    return sums


@gluon.jit
def _multiply_with_huge_scales(
    sums: gl.tuple, codes_at: gl.tuple, words: gl.tuple, selector: gl.tensor, b: gl.tensor, halves: gl.tensor, keep: gl.tensor
) -> gl.tuple:
    """The slow way through a stage: no bf16 holds 2^126 times such a scale, so it takes two multiplications."""
    TOKENS: gl.constexpr = 2 * len(sums[0])
    i, more = halves * 0, True
    while more:
        dont_unroll()
        a = ()
        for row in gl.static_range(4):
            scale = byte_permute(words[row], 0, selector + (i >> 2) * 2)
            factor = gl.where((scale + 1) & 254 == 0, scale * 0x800080 | 0x400040, scale * 0x800080)
            values = _decode_bf16(load_shared(codes_at[row] + (i >> 2) * HALF_BYTES + (i & 3) * 4), 253 * 0x800080)
            a += [multiply_bf16x2(value, factor) for value in values]
        sums = _finished(_multiply_32(sums, a, b + (i >> 1) * TOKENS * 8 + (i & 1) * 4, (i > 0) | keep))
        i += 1
        more = i < 4 * halves
    return sums


@gluon.jit
def reader(task: gl.tensor, thread: gl.tensor, is_down: gl.tensor, V: gl.constexpr, C: gl.constexpr) -> Reader:
    INT8: gl.constexpr = V.int8
    HALVES_VARY: gl.constexpr = C.odd_width and not INT8 and V.tokens <= C.long_to
    warp, lane_row, block = thread >> 5, thread >> 2 & 7, thread & 3
    first = (warp * 16 + lane_row * 2) << is_down.to(gl.int32)
    codes = CODES_AT + (first >> 4) * 1024 + block * 256 + ((first & 15) * 16 ^ swizzle(block))
    scales = (first >> 5) * 256 + (block * 64 + (first & 15) * 4 ^ swizzle(first >> 5))
    last_codes = gl.where(is_down, codes ^ 32, codes + 8192)
    all_scales = (thread & 31) * 16 + (thread >> 7) * gl.where(is_down, 1024, 512)
    return Reader(
        (codes, codes ^ 16, last_codes, last_codes ^ 16),
        (scales, scales + gl.where(is_down, 8, 1024)),
        0x4440 + (first >> 4 & 1),
        (all_scales, all_scales + gl.where(is_down, 512, 1024)),
        load_shared(task + STEPS),
        load_shared(task + HALVES) if HALVES_VARY else gl.to_tensor(2 if INT8 or V.tokens <= C.long_to else 1),
        load_shared(task + INT8_BASE) if INT8 else gl.to_tensor(0),
        # Known to be -1, but not to the compiler, which would subtract in the integer unit that the lookups fill.
        -load_shared(task + BLOCK_COUNT) if INT8 else gl.to_tensor(0),
    )


@gluon.jit
def _has_huge_scales(stage: gl.tensor, read: Reader) -> gl.tensor:
    """Whether any of the warpgroup's scales is 128 or more. Each of its warps reads them all, and so they agree."""
    a, b = load_shared_4(stage + read.all_scales[0]), load_shared_4(stage + read.all_scales[1])
    return any_lane((a[0] | a[1] | a[2] | a[3] | b[0] | b[1] | b[2] | b[3]) & SIGN_BITS != 0)


@gluon.jit
def release(base: gl.tensor, stage: gl.tensor, thread: gl.tensor, when: gl.tensor, C: gl.constexpr) -> None:
    barrier_arrive(empty_barrier(base, stage, C), when & (thread & 31 == 0))


@gluon.jit
def multiply_block(
    ring: gl.tuple, read: Reader, thread: gl.tensor, is_down: gl.tensor, V: gl.constexpr, C: gl.constexpr
) -> gl.tuple:
    """One block of outputs: its sums, and the ring after it. Gate/up keeps its last stage.

    `ring` is shared memory's base, the next stage's number, and the offset at which the last one ends.
    """
    base, number, offset = ring
    INT8: gl.constexpr = V.int8
    # Tensor cores truncate their sums. Over thousands of inputs that would flip codes of the requantised h.
    PROMOTE: gl.constexpr = C.quantise and not INT8 and V.tokens <= C.bf16_tile
    LONG: gl.constexpr = INT8 or V.tokens <= C.long_to
    size = stage_bytes(read.halves, V.tokens, INT8)
    zeros = repeated(gl.to_tensor(0 if INT8 else 0.0), V.tokens // 2)
    sums, totals = (pin(zeros), pin(zeros)), (zeros, zeros)
    step, more = read.steps * 0, True
    while more:
        dont_unroll()
        offset = place(offset, size, C)
        stage = base + offset
        await_full(base, number, C)
        if C.fence:
            show_shared_to_tensor_cores()
        words = [load_shared(stage + at) for at in (read.scales[0], read.scales[0] + 4, read.scales[1], read.scales[1] + 4)]
        selector = read.selector + (step * read.halves & 1) * 2
        b = (stage + CODES_AT + read.halves * HALF_BYTES) >> 4 & 0x3FFF
        if not INT8 and _has_huge_scales(stage, read):
            sums = _multiply_with_huge_scales(sums, [stage + at for at in read.codes], words, selector, b, read.halves, not PROMOTE)
        elif not LONG or (C.odd_width and not INT8 and read.halves == 1):
            sums = _finished(_multiply_128(sums, stage, words, selector, b, not PROMOTE, read, V, C))
        else:
            sums = _multiply_128(sums, stage, words, selector, b, not PROMOTE, read, V, C)
            b += V.tokens * (8 if INT8 else 16)
            sums = _finished(_multiply_128(sums, stage + HALF_BYTES, words, selector + 2, b, True, read, V, C))
        step += 1
        more = step < read.steps
        release(base, number, thread, more | is_down, C)
        if PROMOTE:
            totals = added(totals[0], sums[0]), added(totals[1], sums[1])
        number, offset = number + 1, offset + size
    return totals if PROMOTE else sums, (base, number, offset)
