"""Arithmetic on one block of 32 values: quantisation to a record, the SwiGLU, and the weighted sum."""

from math import nan
from typing import Any

from mxmoe.cpu.amx import INPUT_ORDER
from mxmoe.cpu.arithmetic import (
    bf16_bits,
    exp,
    inverse_scale,
    largest_bits,
    load_block,
    nearest_fp4,
    nearest_integer,
    scale_byte,
)
from mxmoe.cpu.isa import WEIGHT_BIAS
from mxmoe.cpu.job import GROUP_ROWS, SUM_BYTES, Record, each_record
from mxmoe.cpu.product import load_sums
from mxmoe.cpu.vector import F32, I8, I16, I32, Value, branch, emitted
from mxmoe.formats import BLOCK, INFINITY_BITS

_EVEN_THEN_ODD = [*range(0, BLOCK, 2), *range(1, BLOCK, 2)]  # the order in which weights are decoded


@emitted
def quantize_input(job: Any, block: Value, record: Value) -> None:
    """Write the record for a block of `x`, counted across tokens."""
    _store_record(job, load_block(job.x, job.value_bytes, block), record)


@emitted
def activate(job: Any, sums: Value, bias_block: Value, record: Value) -> None:
    """Write the record for the SwiGLU of one row. `sums` and `bias_block` are gate's; up's follow."""
    gate = load_sums(sums) + _bias(job, job.gate_up_bias, bias_block)
    up = load_sums(sums + GROUP_ROWS * SUM_BYTES) + _bias(job, job.gate_up_bias, bias_block + job.width_blocks)
    gate, up = gate.at_most(job.limit), up.at_most(job.limit).at_least(job.limit * -1)
    h = gate / (exp(gate * (job.alpha * -1)) + 1) * (up + job.up_offset)
    _store_record(job, (bf16_bits(h) << 16).view(F32), record)


@emitted
def add_weighted(job: Any, sums: Value, bias_block: Value, weight: Value, totals: Value) -> None:
    y = load_sums(sums) + _bias(job, job.down_bias, bias_block)
    totals.store(y.multiply_add(weight, totals.load(F32, BLOCK)))


@emitted
def store_output(job: Any, block: Value, totals: Value) -> None:
    """Write a block of `out`, counted across tokens."""
    values, target = totals.load(F32, BLOCK), job.out + block * BLOCK * job.value_bytes
    for wide in branch(job.value_bytes > 2):
        target.store(values if wide else bf16_bits(values).to(I16))


def _bias(job: Any, biases: Value, block: Value) -> Value:
    return (biases + block * SUM_BYTES).where(biases > 0, job.scratch + job.zeros).load(F32, BLOCK)


def _store_record(job: Any, values: Value, record: Value) -> None:
    """A block with a NaN or an infinity becomes NaN."""
    largest = largest_bits(values)
    finite = largest < INFINITY_BITS
    for kind in each_record(job):
        if kind is Record.BF16:
            for mxfp4 in branch(job.mxfp4 > 0):
                rounded = values
                if mxfp4:
                    integers, unit = _to_mxfp4(job, values, largest)
                    rounded = integers.to(F32) * unit
                record.store(bf16_bits(rounded.where(finite, nan)).to(I16).pick(INPUT_ORDER))
            continue
        integers, unit = _to_mxfp4(job, values, largest) if kind is Record.INT8 else _to_16_bits(values, largest)
        record.store(integers.to(I8).pick(_EVEN_THEN_ODD))
        if kind is Record.INT16:
            (record + BLOCK).store(((integers + 128) >> 8).to(I8).pick(_EVEN_THEN_ODD))  # the low byte is signed
        (record + (kind.value - 8)).store(integers.reduce("add") * -WEIGHT_BIAS)
        (record + (kind.value - 4)).store((unit * 0.5).where(finite, nan))  # halved, since weights are doubled


def _to_mxfp4(job: Any, values: Value, largest: Value) -> tuple[Value, Value]:
    """Twice each E2M1 value, and half the scale."""
    doubled, exponent = nearest_fp4(values, largest, job.carry, job.ties_away)
    return (doubled * -1).where(values.view(I32) < 0, doubled), (exponent << 23).view(F32) * 0.5


def _to_16_bits(values: Value, largest: Value) -> tuple[Value, Value]:
    """Integers up to 127 * 256 in size, and their unit, which is a power of two."""
    exponent = scale_byte(largest, 1 << 17, 14).at_least(1)
    unit = (exponent << 23).view(F32).where(largest > 0, 0)  # a zero block's would be subnormal, which is slow on Intel
    return nearest_integer(values * inverse_scale(exponent)), unit
