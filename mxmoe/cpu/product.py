"""The inner loop: one strip of MXFP4 weights times the records of a group's rows.

A block of weights is decoded into registers once, then meets every row of the group. Its integer products are exact;
one multiply-add applies both scales and adds them to the sums, which live in L1.
"""

from typing import Any

from mxmoe.cpu.amx import multiply_by_tiles
from mxmoe.cpu.isa import ISA
from mxmoe.cpu.job import SUM_BYTES, Record, each_record
from mxmoe.cpu.strips import OUTPUT_OF_LANE, Strip
from mxmoe.cpu.vector import F32, I8, I16, I32, Value, emitted, loop
from mxmoe.formats import BLOCK


@emitted
def multiply_strip(job: Any, walk: Any, step: Value, records: Value, rows: Value, sums: Value) -> None:
    """Fill `sums` [rows, 32] from the strip at `step` of a `Walk` and from `records` [blocks, rows]."""
    strip = Strip(job, walk, step)
    for kind in each_record(job):
        if kind is Record.BF16:
            multiply_by_tiles(strip, records, rows, sums)
        else:
            _multiply_integers(strip, kind, records, rows, sums)


def load_sums(address: Value) -> Value:
    """The 32 results that `multiply_strip` left for one row, in the order of the outputs."""
    order = [output - output % ISA.lanes + OUTPUT_OF_LANE.index(output % ISA.lanes) for output in range(BLOCK)]
    return address.load(F32, BLOCK).pick(order)


def _multiply_integers(strip: Strip, kind: Record, records: Value, rows: Value, sums: Value) -> None:
    with loop(rows) as row:
        (sums + row * SUM_BYTES).store(sums.constant(F32, [0] * BLOCK))
    at_once = ISA.lanes * ISA.registers_at_once
    with loop(strip.blocks) as block:
        with loop(block.like(BLOCK // at_once)) as part:
            outputs = [part * at_once + first for first in range(0, at_once, ISA.lanes)]
            weights = [_decode(strip.codes(block, output)) for output in outputs]
            scales = [_scale_values(strip.scales(block, output)) for output in outputs]
            with loop(rows) as row:
                record = records + (block * rows + row) * kind.value
                _accumulate(sums + row * SUM_BYTES + outputs[0] * 4, weights, scales, record, kind)
        strip.prefetch(block)


def _decode(words: list[Value]) -> list[Value]:
    """8 vectors of bytes: four of the even elements, then four of the odd ones."""
    return [ISA.decode((word.view(I16) >> shift).view(I8) & 15) for shift in (0, 4) for word in words]


def _scale_values(scales: Value) -> Value:
    """As fp32. Byte 0 becomes zero, in place of a subnormal that would slow the loop, and byte 255 becomes NaN."""
    powers = (scales << 23).view(F32)
    return powers.multiply_add(0, powers)  # infinity times zero


def _accumulate(sums: Value, weights: list[list[Value]], scales: list[Value], record: Value, kind: Record) -> None:
    """Add one record's products to `sums`. Loads come before stores, so that both registers of outputs share them."""
    *words, correction, record_scale = (record.load(I32, offset=at).repeat(ISA.lanes) for at in range(0, kind.value, 4))
    activations = [word.view(I8) for word in words]
    results = []
    for index, (weight, scale) in enumerate(zip(weights, scales, strict=True)):
        if kind is Record.INT8:
            total = ISA.dot(correction, weight, activations, 8)
        else:
            high = ISA.dot(correction.like(0), weight, activations[8:], 4)
            total = ISA.dot(correction, weight, activations[:8], 4) + (high << 8)
        before = sums.load(F32, ISA.lanes, 4 * ISA.lanes * index)
        results.append(total.to(F32).multiply_add(scale * record_scale.view(F32), before))
    for index, result in enumerate(results):
        sums.store(result, 4 * ISA.lanes * index)
