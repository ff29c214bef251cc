"""The multipliers' inner loop: decode 256 rows of weights in registers, and multiply them with a tile of tokens.

A thread holds 4 rows. Of every 128 inputs it holds one block of each row: 16 bytes, and one scale.

The sums are two tuples, for the thread's rows 0, 1 and 2, 3. In each, element 4 * c + 2 * r + t belongs to row r of the
two and token 8 * c + 2 * (lane % 4) + t. For gate/up, rows 0, 1 are gate and 2, 3 are up, of columns
16 * warp + 2 * (lane // 4) + r. For down they are columns 32 * warp + 4 * (lane // 4) + row.
"""

from typing import NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from mxmoe.hopper.decode import SIGN_BITS, decode_bf16, decode_bf16_at_any_scale, decode_int8
from mxmoe.hopper.ptx import (
    any_lane,
    barrier_arrive,
    byte_permute,
    dont_unroll,
    load_shared,
    load_shared_4,
)
from mxmoe.hopper.ring import (
    BLOCK_COUNT,
    CODES_AT,
    HALF_BYTES,
    HALVES,
    INT8_BASE,
    PART,
    await_full,
    empty_barrier,
    own_int8_words,
    place,
    stage_bytes,
    swizzle,
)
from mxmoe.hopper.tensor_cores import load_matrices, mma, pin, wgmma, wgmma_begin, wgmma_commit, wgmma_finish


class Reader(NamedTuple):
    """How a thread reads a task's stages. Addresses are within a stage."""

    codes: gl.tuple  # of its four rows
    scales: gl.tuple  # of the scale words of rows 0, 1 and of rows 2, 3
    selector: gl.tensor  # takes the first half's byte from such a word
    all_scales: gl.tuple  # its share of the warpgroup's scales
    tokens: gl.tensor  # its row and 16 bytes among eight tokens, for `load_matrices`
    halves: gl.tensor  # of a block of outputs
    lowest: gl.tensor  # scale byte, for int8
    minus_one: gl.tensor


class Half(NamedTuple):
    """128 inputs of a stage."""

    codes: gl.tuple  # four words of each row
    words: gl.tuple  # each row's scale word
    selector: gl.tensor
    b: gl.tensor  # the activations' address, in wgmma's units of 16 bytes


@gluon.jit
def repeated(value: gl.tensor, TIMES: gl.constexpr) -> gl.tuple:
    values: gl.tuple = (value,)
    for _ in gl.static_range(TIMES - 1):
        values += (value,)
    return values


@gluon.jit
def added(a: gl.tuple, b: gl.tuple) -> gl.tuple:
    total: gl.tuple = ()
    for i in gl.static_range(len(a)):
        total += (a[i] + b[i],)
    return total


@gluon.jit
def _operand(a: gl.tuple, SIDE: gl.constexpr, AT: gl.constexpr) -> gl.tuple:
    """Of four decoded rows, two registers of each of the first or last two, as the tensor cores take them."""
    ROW: gl.constexpr = len(a) // 4
    FIRST: gl.constexpr = 2 * SIDE * ROW + AT
    return a[FIRST], a[FIRST + ROW], a[FIRST + 1], a[FIRST + ROW + 1]


@gluon.jit
def _multiply_32(sums: gl.tuple, a: gl.tuple, b: gl.tensor, keep: gl.tensor) -> gl.tuple:
    """Start the products of one decoded word of each row. Unless `keep`, they replace the sums."""
    first, second = sums
    a = pin(a)
    wgmma_begin()
    for i in gl.static_range(0, len(a) // 4, 2):
        first = wgmma(first, _operand(a, 0, i), b + i, keep | (i > 0))
        second = wgmma(second, _operand(a, 1, i), b + i, keep | (i > 0))
    wgmma_commit()
    return first, second


@gluon.jit
def _multiply_32_by_warps(sums: gl.tuple, a: gl.tuple, b: gl.tensor, KEEP: gl.constexpr) -> gl.tuple:
    """The same in bf16, with no waiting for other warps. `b` is this lane's address among the first 8 tokens."""
    tokens: gl.tuple = ()
    for c in gl.static_range(len(sums[0]) // 4):
        tokens += (load_matrices(b + c * 1024),)
    for i in gl.static_range(0, 4, 2):
        both: gl.tuple = ()
        for side in gl.static_range(2):
            rows, new = _operand(a, side, i), ()
            for c in gl.static_range(len(tokens)):
                old = sums[side][4 * c : 4 * c + 4] if KEEP or i > 0 else repeated(gl.to_tensor(0.0), 4)
                new += mma(old, rows, tokens[c][i : i + 2])
            both += (new,)
        sums = both
    return sums


@gluon.jit
def _finished(sums: gl.tuple) -> gl.tuple:
    wgmma_finish()
    return pin(sums[0]), pin(sums[1])


@gluon.jit
def _multiply_128(sums: gl.tuple, half: Half, read: Reader, KEEP: gl.constexpr, V: gl.constexpr) -> gl.tuple:
    scales = [byte_permute(word, 0, half.selector) - read.lowest for word in half.words]
    for i in gl.static_range(4):
        a = ()
        for row in gl.static_range(4):
            word = half.codes[row][i]
            a += decode_int8(word, scales[row], read.minus_one) if V.int8 else decode_bf16(word, scales[row])
        if V.by_warps:
            b = (half.b * 16 + (read.tokens ^ i % 2 * 64)) + i // 2 * V.tokens * 128
            sums = _multiply_32_by_warps(sums, a, b, KEEP or i > 0)
        else:
            b = half.b + (i * 2 if V.int8 else i // 2 * V.tokens * 8 + i % 2 * 4)
            sums = _multiply_32(sums, a, b, KEEP or i > 0)
    return sums


@gluon.jit
def _multiply_stage(
    sums: gl.tuple,
    stage: gl.tensor,
    first: Half,
    halves: gl.tensor,
    read: Reader,
    KEEP: gl.constexpr,
    V: gl.constexpr,
    C: gl.constexpr,
) -> gl.tuple:
    # Each arm ends its own products: with some running across a branch, ptxas gives up and runs all one by one.
    if V.halves == 1 or (C.odd and halves == 1):
        sums = _finished(_multiply_128(sums, first, read, KEEP, V))
    else:
        sums = _multiply_128(sums, first, read, KEEP, V)
        codes = [load_shared_4(stage + HALF_BYTES + at) for at in read.codes]
        second = Half(codes, first.words, first.selector + 2, first.b + V.tokens * (8 if V.int8 else 16))
        sums = _finished(_multiply_128(sums, second, read, True, V))
    return sums


@gluon.jit
def _multiply_stage_slowly(
    sums: gl.tuple, stage: gl.tensor, first: Half, halves: gl.tensor, read: Reader, KEEP: gl.constexpr
) -> gl.tuple:
    """For a stage with huge scales."""
    TOKENS: gl.constexpr = 2 * len(sums[0])
    i, more = 0, True
    while more:
        dont_unroll()
        a = ()
        for row in gl.static_range(4):
            word = load_shared(stage + read.codes[row] + (i >> 2) * HALF_BYTES + (i & 3) * 4)
            a += decode_bf16_at_any_scale(word, byte_permute(first.words[row], 0, first.selector + (i >> 2) * 2))
        sums = _finished(_multiply_32(sums, a, first.b + (i >> 1) * TOKENS * 8 + (i & 1) * 4, (i > 0) | KEEP))
        i += 1
        more = i < 4 * halves
    return sums


@gluon.jit
def reader(task: gl.tensor, thread: gl.tensor, is_down: gl.tensor, V: gl.constexpr) -> Reader:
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
        (thread & 7) * 128 + ((thread >> 3 & 3) ^ (thread & 7)) * 16,
        load_shared(task + HALVES),
        load_shared(task + INT8_BASE) if V.int8 else gl.to_tensor(0),
        -gl.minimum(load_shared(task + BLOCK_COUNT), 1) if V.int8 else gl.to_tensor(0),
    )


@gluon.jit
def _has_huge_scales(stage: gl.tensor, read: Reader) -> gl.tensor:
    """Whether any of the warpgroup's scales is 128 or more. Each of its warps reads them all, and so they agree."""
    a, b = load_shared_4(stage + read.all_scales[0]), load_shared_4(stage + read.all_scales[1])
    return any_lane((a[0] | a[1] | a[2] | a[3] | b[0] | b[1] | b[2] | b[3]) & SIGN_BITS != 0)


@gluon.jit
def _int8_corrections(
    task: gl.tensor, thread: gl.tensor, is_down: gl.tensor, V: gl.constexpr, C: gl.constexpr
) -> gl.tuple:
    """Sums to start from, which cancel the 128 that the decoder adds to each weight."""
    TOKENS: gl.constexpr = V.tokens
    factor = gl.where(is_down | (load_shared(task + PART) == 0), -128, 0)  # the parts of gate/up share one sum
    sums: gl.tuple = ()
    for token in gl.static_range(0, TOKENS, 8):
        pair = [(word >> 9) * factor for word in own_int8_words(task, token, thread, C)]
        sums += pair + pair
    return sums


@gluon.jit
def release(base: gl.tensor, stage: gl.tensor, thread: gl.tensor, when: gl.tensor, C: gl.constexpr) -> None:
    barrier_arrive(empty_barrier(base, stage, C), when & (thread & 31 == 0))


@gluon.jit
def multiply_block(
    ring: gl.tuple,
    task: gl.tensor,
    read: Reader,
    thread: gl.tensor,
    is_down: gl.tensor,
    V: gl.constexpr,
    C: gl.constexpr,
) -> gl.tuple:
    """One block of outputs: its sums, and the ring after it. Gate/up keeps its last stage.

    `ring` is shared memory's base, the next stage's number, and the offset at which the last one ends.
    """
    base, number, offset = ring
    # Tensor cores truncate their sums. Over thousands of inputs that would flip codes of the requantised h.
    PROMOTE: gl.constexpr = C.quantise and V.gate_up and not V.int8
    size = stage_bytes(V.halves, V.tokens, V.int8)
    zeros = repeated(gl.to_tensor(0.0), V.tokens // 2)
    start = _int8_corrections(task, thread, is_down, V, C) if V.int8 else zeros
    sums, totals = (pin(start), pin(start)), (zeros, zeros)
    half, more = 0, True
    while more:
        dont_unroll()
        offset = place(offset, size, C)
        stage = base + offset
        await_full(base, number, C)
        words = [load_shared(stage + read.scales[row // 2] + row % 2 * 4) for row in (0, 1, 2, 3)]
        first = Half(
            [load_shared_4(stage + at) for at in read.codes],
            words,
            read.selector + (half & 1) * 2,
            (stage + CODES_AT + V.halves * HALF_BYTES) >> 4 & 0x3FFF,
        )
        halves = gl.minimum(read.halves - half, V.halves) if C.odd else gl.to_tensor(V.halves)
        if PROMOTE:  # The sums start anew, so a stage can be done again, and need not wait to hear whether to.
            is_huge = _has_huge_scales(stage, read)
            sums = _multiply_stage(sums, stage, first, halves, read, False, V, C)
            if is_huge:
                sums = _multiply_stage_slowly(sums, stage, first, halves, read, False)
        elif not V.int8 and _has_huge_scales(stage, read):
            sums = _multiply_stage_slowly(sums, stage, first, halves, read, True)
        else:
            sums = _multiply_stage(sums, stage, first, halves, read, True, V, C)
        half += V.halves
        more = half < read.halves
        release(base, number, thread, more | is_down, C)
        if PROMOTE:
            totals = added(totals[0], sums[0]), added(totals[1], sums[1])
        number, offset = number + 1, offset + size
    return totals if PROMOTE else sums, (base, number, offset)
