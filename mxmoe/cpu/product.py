"""The inner loop: one strip of MXFP4 weights times the records of a group's rows.

The shuffled layout keeps one block of 16 rows in 256 consecutive bytes. A transpose gives each row its own int32 lane,
so a dot product needs no sum across lanes, and the shuffled scales already have one row to a lane. A block is decoded
into registers once, then meets every row of the group. Its integer products are exact; one multiply-add applies both
scales and adds them to the sums, which live in L1.
"""

from typing import Any, NamedTuple

from mxmoe.cpu.isa import ISA
from mxmoe.cpu.job import CACHE_LINE, GROUP_BYTES, SUM_BYTES, record_bytes
from mxmoe.cpu.vector import F32, I8, I16, I32, I64, Value, branch, emitted, loop
from mxmoe.formats import BLOCK
from mxmoe.shuffle import PAD

TILE_BYTES = 256  # 16 rows of one block's codes; also 32 rows of 8 blocks' scales
BLOCKS_AHEAD = 16  # the prefetch leads by at least 8 KB; half of that costs 15% at one token

# The transpose stays within 128 bits, so lane i of a register gets this one of its rows.
_ROW_OF_LANE = [lane % 4 * (ISA.lanes // 4) + lane // 4 for lane in range(ISA.lanes)]


class Walk(NamedTuple):
    """The order in which a thread reads strips: for one group after another, the same range of its expert's."""

    codes: int
    scales: int
    strips: int  # of one matrix, before padding
    blocks: int  # of one strip, before padding
    paired: int  # 1 if each strip of gate is followed by that of up, else 0
    first: int
    span: int


def load_sums(address: Value, bias: Value) -> Value:
    """The 32 results that `multiply_strip` left for one row, in the order of the outputs, plus those at `bias`."""
    order = [output - output % ISA.lanes + _ROW_OF_LANE.index(output % ISA.lanes) for output in range(BLOCK)]
    return address.load(F32, BLOCK).pick(order) + bias.load(F32, BLOCK)


@emitted
def multiply_strip(job: Any, walk: Any, step: Value, records: Value, rows: Value, sums: Value) -> None:
    """Fill `sums` [rows, 32] from the strip at `step` of a `Walk` and from `records` [blocks, rows]."""
    codes, scales = _strip_addresses(job, walk, step)
    half_bytes = _padded(walk.blocks) * TILE_BYTES  # between the strip's two sets of 16 rows
    lead, _ = divmod(walk.blocks + (BLOCKS_AHEAD - 1), walk.blocks)
    near, far = (_strip_addresses(job, walk, step + lead + further) for further in (0, 1))
    with loop(rows) as row:
        (sums + row * SUM_BYTES).store(sums.constant(F32, [0] * BLOCK))

    at_once = ISA.lanes * ISA.registers_of_rows
    for fine in branch(job.planes > 1):
        planes = 2 if fine else 1
        with loop(walk.blocks) as block:
            _prefetch(near, far, block)
            with loop(block.like(BLOCK // at_once)) as part:
                outputs = [part * at_once + first for first in range(0, at_once, ISA.lanes)]
                weights = [_decode(codes + (n >> 4) * half_bytes + block * TILE_BYTES + (n & 15) * 16) for n in outputs]
                weight_scales = [_load_scales(scales, block, n) for n in outputs]
                with loop(rows) as row:
                    record = records + (block * rows + row) * record_bytes(planes)
                    _accumulate(sums + row * SUM_BYTES + outputs[0] * 4, weights, weight_scales, record, planes)


def _padded(blocks: Value) -> Value:
    return (blocks + (PAD // BLOCK - 1)) & -(PAD // BLOCK)


def _strip_addresses(job: Any, walk: Any, step: Value) -> tuple[Value, Value]:
    """Where a strip's codes and scales start. Steps past the end of the walk stay in the last group."""
    group, index = divmod(step, walk.span << walk.paired)
    group = group.at_most(job.scratch.load(I64) - 1)
    expert = (job.scratch + job.groups + group * GROUP_BYTES).load(I64)
    matrix = (expert << walk.paired) + (index & walk.paired)
    strip = matrix * _padded(walk.strips) + walk.first + (index >> walk.paired)
    first_block = strip * _padded(walk.blocks)
    return walk.codes + first_block * 2 * TILE_BYTES, walk.scales + first_block * BLOCK


def _prefetch(near: tuple[Value, Value], far: tuple[Value, Value], block: Value) -> None:
    """Fetch one block's share of the `near` strip, in the order of memory. Touch the `far` one's pages to fill the TLB.

    Strips are too short and too scattered for the hardware's prefetcher: left to it, one token takes twice as long.
    """
    for line in range(0, 2 * TILE_BYTES, CACHE_LINE):
        (near[0] + block * 2 * TILE_BYTES + line).prefetch()
    (near[1] + block * BLOCK).prefetch()
    with block.builder.if_then(((block & 7) < 1).ir):  # 8 blocks of codes fill a page
        (far[0] + block * 2 * TILE_BYTES).prefetch()
        (far[1] + block * BLOCK).prefetch()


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


def _accumulate(sums: Value, weights: list[list[Value]], scales: list[Value], record: Value, planes: int) -> None:
    """Add one record's products to `sums`. Loads come before stores, so that both registers of rows share them."""
    words = [(record + 4 * word).load(I32).repeat(ISA.lanes) for word in range(8 * planes + 2)]
    *_, correction, record_scale = words
    activations = [word.view(I8) for word in words]
    results = []
    for index, (weight, scale) in enumerate(zip(weights, scales, strict=True)):
        total = ISA.dot(correction, weight, activations[:8], 8 // planes)
        if planes == 2:
            total += ISA.dot(total.like(0), weight, activations[8:16], 8 // planes) << 8
        before = (sums + 4 * ISA.lanes * index).load(F32, ISA.lanes)
        results.append(total.to(F32).multiply_add(scale * record_scale.view(F32), before))
    for index, result in enumerate(results):
        (sums + 4 * ISA.lanes * index).store(result)
