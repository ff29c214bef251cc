"""The inner loop: one strip of MXFP4 weights times the records of a group's rows.

The shuffled layout keeps one block of 16 rows in 256 consecutive bytes. A transpose gives each row its own int32 lane,
so a dot product needs no sum across lanes, and the shuffled scales already have one row to a lane. A block is decoded
into registers once, then meets every row of the group. Its integer products are exact; one multiply-add applies both
scales and adds them to the sums, which live in L1.
"""

from typing import Any

from mxmoe.cpu.isa import ISA
from mxmoe.cpu.job import CACHE_LINE, SUM_BYTES
from mxmoe.cpu.vector import F32, I8, I16, I32, Value, branch, emitted, loop
from mxmoe.formats import BLOCK

TILE_BYTES = 256  # 16 rows of one block's codes; also 32 rows of 8 blocks' scales
BLOCKS_AHEAD = 8  # how far the prefetch runs ahead

# The transpose stays within 128 bits, so lane i of a register gets this one of its rows.
_ROW_OF_LANE = [lane % 4 * (ISA.lanes // 4) + lane // 4 for lane in range(ISA.lanes)]


def load_sums(address: Value, bias: Value) -> Value:
    """The 32 results that `multiply_strip` left for one row, in the order of the outputs, plus those at `bias`."""
    order = [output - output % ISA.lanes + _ROW_OF_LANE.index(output % ISA.lanes) for output in range(BLOCK)]
    return address.load(F32, BLOCK).pick(order) + bias.load(F32, BLOCK)


@emitted
def multiply_strip(
    job: Any,
    matrix: list[Value],
    strip: Value,
    next_strip: Value,
    records: Value,
    rows: Value,
    sums: Value,
) -> None:
    """Fill `sums` [rows, 32] from `records` [blocks, rows], and start fetching `next_strip`.

    `matrix` is the address of the codes, that of the scales, and the number of blocks before padding.
    """
    all_codes, all_scales, blocks = matrix
    padded = (blocks + 7) & -8
    half_bytes = padded * TILE_BYTES
    codes, scales = all_codes + strip * half_bytes * 2, all_scales + strip * padded * BLOCK
    with loop(rows) as row:
        (sums + row * SUM_BYTES).store(sums.constant(F32, [0] * BLOCK))

    for fine in branch(job.planes > 1):
        planes = 2 if fine else 1
        record_bytes = planes * BLOCK + 8
        with loop(blocks) as block:
            ahead = block + BLOCKS_AHEAD
            ahead_strip, ahead = strip.where(ahead < blocks, next_strip), ahead.where(ahead < blocks, ahead - blocks)
            (all_scales + (ahead_strip * padded + ahead) * BLOCK).prefetch()
            for half in range(2):
                for line in range(0, TILE_BYTES, CACHE_LINE):
                    (all_codes + (ahead_strip * 2 + half) * half_bytes + ahead * TILE_BYTES + line).prefetch()

            at_once = ISA.lanes * ISA.registers_of_rows
            with loop(block.like(BLOCK // at_once)) as part:
                outputs = [part * at_once + first for first in range(0, at_once, ISA.lanes)]
                weights = [_decode(codes + (n >> 4) * half_bytes + block * TILE_BYTES + (n & 15) * 16) for n in outputs]
                weight_scales = [_load_scales(scales, block, n) for n in outputs]
                with loop(rows) as row:
                    record = records + (block * rows + row) * record_bytes
                    for n, weight, scale in zip(outputs, weights, weight_scales, strict=True):
                        _accumulate(sums + row * SUM_BYTES + n * 4, weight, scale, record, planes)


def _decode(address: Value) -> list[Value]:
    """One block of `ISA.lanes` rows as 8 vectors of bytes: four of the even elements, then four of the odd ones."""
    lanes = ISA.lanes
    words = [(address + 4 * lanes * index).load(I32, lanes) for index in range(4)]
    low = [base + lane for base in range(0, lanes, 4) for lane in (0, lanes, 1, lanes + 1)]
    high = [lane + 2 for lane in low]
    for _ in range(2):  # two rounds of interleaving transpose each 4 x 4
        words = [words[index].pick(half, words[index + 2]) for index in range(2) for half in (low, high)]
    return [ISA.decode((word.view(I16) >> shift).view(I8) & 15) for shift in (0, 4) for word in words]


def _load_scales(scales: Value, block: Value, output: Value) -> Value:
    """As fp32. Byte 0 becomes zero, in place of a subnormal that would slow the loop, and byte 255 becomes NaN."""
    words = (scales + (block >> 3) * TILE_BYTES + (block & 3) * 64 + (output & 15) * 4).load(I32, ISA.lanes)
    byte = ((block >> 1) & 2) + (output >> 4)
    powers = (((words.pick(_ROW_OF_LANE) >> (byte * 8).to(I32)) & 255) << 23).view(F32)
    return powers.multiply_add(0, powers)  # infinity times zero


def _accumulate(sums: Value, weights: list[Value], weight_scales: Value, record: Value, planes: int) -> None:
    def dot(total: Value, plane: int) -> Value:
        activations = [(record + plane * BLOCK + 4 * word).load(I32).repeat(ISA.lanes).view(I8) for word in range(8)]
        return ISA.dot(total, weights, activations, 8 if planes == 1 else 4)

    tail = record + planes * BLOCK
    total = dot(tail.load(I32).repeat(ISA.lanes), 0)
    if planes == 2:
        total += dot(total.like(0), 1) << 8
    sums.store(total.to(F32).multiply_add(weight_scales * (tail + 4).load(F32), sums.load(F32, ISA.lanes)))
