"""Vector arithmetic that the layer, the router and the weight quantiser share."""

from math import factorial, log

from mxmoe.cpu.vector import F32, I16, I32, Value, branch
from mxmoe.formats import BLOCK, INFINITY_BITS, MAGNITUDES

LEAST_EXPONENT = -87  # `exp` takes no less
_SIZE_BITS = 0x7FFFFFFF
_ROUNDER = 1.5 * 2**23  # adding this leaves the nearest integer in an fp32's low bits


def load_block(start: Value, value_bytes: Value, block: Value) -> Value:
    """One block of an array of bf16 or fp32, as fp32."""
    source = start + block * BLOCK * value_bytes
    values = source.allocate(4 * BLOCK)
    for wide in branch(value_bytes > 2):
        values.store(source.load(F32, BLOCK) if wide else (source.load(I16, BLOCK).to(I32) << 16).view(F32))
    return values.load(F32, BLOCK)


def largest_bits(values: Value) -> Value:
    """The bits of the largest magnitude. From `INFINITY_BITS` up, a value is not finite."""
    return (values.view(I32) & _SIZE_BITS).reduce("smax")


def nearest_fp4(values: Value, largest: Value, carry: Value, ties_away: Value) -> tuple[Value, Value]:
    """Twice each E2M1 magnitude, and the scale byte. The rule is that of `formats.quantize`."""
    exponent = scale_byte(largest, carry.to(I32), 2)
    size = (values.view(I32) & _SIZE_BITS).view(F32) * inverse_scale(exponent)
    size = (size.view(I32) | ties_away.to(I32)).view(F32)  # lifts a tie off its midpoint
    # Adding 2^22 times the leading power of two rounds to one fraction bit, and ties to the even code.
    rounder = (size.view(I32) & INFINITY_BITS).view(F32).at_least(1) * 2**22
    return nearest_integer((size + rounder - rounder).at_most(MAGNITUDES[-1]) * 2), exponent


def scale_byte(largest: Value, carry: Value | int, integer_bits: int) -> Value:
    return (((largest + carry) >> 23) - integer_bits).at_least(0)


def inverse_scale(exponent: Value) -> Value:
    return ((exponent.like(254) - exponent) << 23).view(F32)


def nearest_integer(values: Value) -> Value:
    return (values + _ROUNDER).view(I32) - values.like(_ROUNDER).view(I32)


def bf16_bits(values: Value) -> Value:
    bits = values.view(I32)
    nearest = (bits + 0x7FFF + ((bits >> 16) & 1)) >> 16
    return bits.like(0x7FC0).where((bits & _SIZE_BITS) > INFINITY_BITS, nearest)


def exp(x: Value) -> Value:
    """Within a relative 2^-22, from exp(LEAST_EXPONENT) up to infinity."""
    x = x.at_least(LEAST_EXPONENT).at_most(89)
    power = nearest_integer(x * (1 / log(2)))
    leading = 355 / 512  # of log 2: its product with `power` is exact
    rest = power.to(F32).multiply_add(leading - log(2), power.to(F32).multiply_add(-leading, x))
    series = x.like(1 / factorial(7))
    for degree in reversed(range(7)):
        series = series.multiply_add(rest, 1 / factorial(degree))
    return series * ((power + 127) << 23).view(F32)
