"""Arithmetic on one block of 32 values: quantisation to a record, the SwiGLU, and the weighted sum."""

from math import factorial, log, nan
from typing import Any

from mxmoe.cpu.amx import INPUT_ORDER
from mxmoe.cpu.isa import WEIGHT_BIAS
from mxmoe.cpu.job import GROUP_ROWS, SUM_BYTES, Record, each_record
from mxmoe.cpu.product import load_sums
from mxmoe.cpu.vector import F32, I8, I16, I32, Value, branch, emitted
from mxmoe.formats import BLOCK, INFINITY_BITS, MAGNITUDES

_SIZE_BITS = 0x7FFFFFFF
_ROUNDER = 1.5 * 2**23  # adding this leaves the nearest integer in an fp32's low bits
_EVEN_THEN_ODD = [*range(0, BLOCK, 2), *range(1, BLOCK, 2)]  # the order in which weights are decoded


@emitted
def quantize_input(job: Any, block: Value, record: Value) -> None:
    """Write the record for a block of `x`, counted across tokens."""
    source = job.x + block * BLOCK * job.value_bytes
    values = source.allocate(4 * BLOCK)
    for wide in branch(job.value_bytes > 2):
        values.store(source.load(F32, BLOCK) if wide else (source.load(I16, BLOCK).to(I32) << 16).view(F32))
    _store_record(job, values.load(F32, BLOCK), record)


@emitted
def activate(job: Any, sums: Value, bias_block: Value, record: Value) -> None:
    """Write the record for the SwiGLU of one row. `sums` and `bias_block` are gate's; up's follow."""
    gate = load_sums(sums) + _bias(job, job.gate_up_bias, bias_block)
    up = load_sums(sums + GROUP_ROWS * SUM_BYTES) + _bias(job, job.gate_up_bias, bias_block + job.width_blocks)
    gate, up = gate.at_most(job.limit), up.at_most(job.limit).at_least(job.limit * -1)
    h = gate / (_exp(gate * (job.alpha * -1)) + 1) * (up + job.up_offset)
    _store_record(job, (_bf16_bits(h) << 16).view(F32), record)


@emitted
def add_weighted(job: Any, sums: Value, bias_block: Value, weight: Value, totals: Value) -> None:
    y = load_sums(sums) + _bias(job, job.down_bias, bias_block)
    totals.store(y.multiply_add(weight, totals.load(F32, BLOCK)))


@emitted
def store_output(job: Any, block: Value, totals: Value) -> None:
    """Write a block of `out`, counted across tokens."""
    values, target = totals.load(F32, BLOCK), job.out + block * BLOCK * job.value_bytes
    for wide in branch(job.value_bytes > 2):
        target.store(values if wide else _bf16_bits(values).to(I16))


def _bias(job: Any, biases: Value, block: Value) -> Value:
    return (biases + block * SUM_BYTES).where(biases > 0, job.scratch + job.zeros).load(F32, BLOCK)


def _store_record(job: Any, values: Value, record: Value) -> None:
    """A block with a NaN or an infinity becomes NaN."""
    largest = (values.view(I32) & _SIZE_BITS).reduce("smax")
    finite = largest < INFINITY_BITS
    for kind in each_record(job):
        if kind is Record.BF16:
            for mxfp4 in branch(job.mxfp4 > 0):
                rounded = values
                if mxfp4:
                    integers, unit = _to_mxfp4(job, values, largest)
                    rounded = integers.to(F32) * unit
                record.store(_bf16_bits(rounded.where(finite, nan)).to(I16).pick(INPUT_ORDER))
            continue
        integers, unit = _to_mxfp4(job, values, largest) if kind is Record.INT8 else _to_16_bits(values, largest)
        record.store(integers.to(I8).pick(_EVEN_THEN_ODD))
        if kind is Record.INT16:
            (record + BLOCK).store(((integers + 128) >> 8).to(I8).pick(_EVEN_THEN_ODD))  # the low byte is signed
        (record + (kind.value - 8)).store(integers.reduce("add") * -WEIGHT_BIAS)
        (record + (kind.value - 4)).store((unit * 0.5).where(finite, nan))  # halved, since weights are doubled


def _to_mxfp4(job: Any, values: Value, largest: Value) -> tuple[Value, Value]:
    """Twice each E2M1 value, and half the scale. The rule is that of `formats.quantize`."""
    exponent = _scale_byte(largest, job.carry.to(I32), 2)
    size = (values.view(I32) & _SIZE_BITS).view(F32) * _inverse_scale(exponent)
    size = (size.view(I32) | job.ties_away.to(I32)).view(F32)  # lifts a tie off its midpoint
    # Adding 2^22 times the leading power of two rounds to one fraction bit, and ties to the even code.
    rounder = (size.view(I32) & INFINITY_BITS).view(F32).at_least(1) * 2**22
    doubled = _nearest_integer((size + rounder - rounder).at_most(MAGNITUDES[-1]) * 2)
    return (doubled * -1).where(values.view(I32) < 0, doubled), (exponent << 23).view(F32) * 0.5


def _to_16_bits(values: Value, largest: Value) -> tuple[Value, Value]:
    """Integers up to 127 * 256 in size, and their unit, which is a power of two."""
    exponent = _scale_byte(largest, 1 << 17, 14).at_least(1)
    unit = (exponent << 23).view(F32).where(largest > 0, 0)  # a zero block's would be subnormal, which is slow on Intel
    return _nearest_integer(values * _inverse_scale(exponent)), unit


def _scale_byte(largest: Value, carry: Value | int, integer_bits: int) -> Value:
    return (((largest + carry) >> 23) - integer_bits).at_least(0)


def _inverse_scale(exponent: Value) -> Value:
    return ((exponent.like(254) - exponent) << 23).view(F32)


def _nearest_integer(values: Value) -> Value:
    return (values + _ROUNDER).view(I32) - values.like(_ROUNDER).view(I32)


def _bf16_bits(values: Value) -> Value:
    bits = values.view(I32)
    nearest = (bits + 0x7FFF + ((bits >> 16) & 1)) >> 16
    return bits.like(0x7FC0).where((bits & _SIZE_BITS) > INFINITY_BITS, nearest)


def _exp(x: Value) -> Value:
    """Within a relative 2^-22, from exp(-87) up to infinity."""
    x = x.at_least(-87).at_most(89)
    power = _nearest_integer(x * (1 / log(2)))
    leading = 355 / 512  # of log 2: its product with `power` is exact
    rest = power.to(F32).multiply_add(leading - log(2), power.to(F32).multiply_add(-leading, x))
    series = x.like(1 / factorial(7))
    for degree in reversed(range(7)):
        series = series.multiply_add(rest, 1 / factorial(degree))
    return series * ((power + 127) << 23).view(F32)
