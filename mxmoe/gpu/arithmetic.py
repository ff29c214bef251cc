"""Elementwise arithmetic, for Triton and Gluon kernels alike. `mxmoe.formats` defines the rounding rules."""

import triton
import triton.language as tl


@triton.jit
def magnitude_bits(x: tl.tensor) -> tl.tensor:
    """Integers that order fp32 values by magnitude, with NaN above all."""
    return x.to(tl.int32, bitcast=True) & 0x7FFFFFFF


@triton.jit
def power_of_two(biased: tl.tensor) -> tl.tensor:
    """2^(biased - 127), for 1 to 254."""
    return (biased << 23).to(tl.float32, bitcast=True)


@triton.jit
def scale_byte(largest: tl.tensor, CARRY: tl.constexpr) -> tl.tensor:
    """A block's scale, from its largest `magnitude_bits`."""
    return tl.where(largest < 0x7F800000, tl.maximum(((largest + CARRY) >> 23) - 2, 0), 255)


@triton.jit
def scale_value(scale: tl.tensor) -> tl.tensor:
    return tl.where(scale % 255 == 0, (scale << 23) | 0x400000, scale << 23).to(tl.float32, bitcast=True)


@triton.jit
def nearest_fp4(x: tl.tensor, scale: tl.tensor, TIES_AWAY: tl.constexpr) -> tl.tensor:
    """The FP4 value, -6 to 6, that stands for `x` in a block of this scale byte."""
    bits = (x * power_of_two(254 - scale)).to(tl.int32, bitcast=True)
    if TIES_AWAY:
        bits |= 1  # lifts a tie off its midpoint, and moves no other value across one
    # The last bit of `magic` is worth one FP4 step at this magnitude, so that adding it rounds.
    magic = tl.maximum((bits & 0x7F800000).to(tl.float32, bitcast=True), 1.0) * 6291456.0
    return tl.clamp(bits.to(tl.float32, bitcast=True) + magic - magic, -6.0, 6.0)


@triton.jit
def swiglu(
    gate: tl.tensor, up: tl.tensor, alpha: tl.tensor, limit: tl.tensor, up_offset: tl.tensor, PLAIN: tl.constexpr
) -> tl.tensor:
    """See `mxmoe.SwiGLU`. PLAIN says that the three settings have their defaults."""
    if PLAIN:
        exponent = gate * -1.4426950408889634
    else:
        gate = tl.where(gate > limit, limit, gate)
        up = tl.where(up > limit, limit, tl.where(up < -limit, -limit, up)) + up_offset
        exponent = gate * (alpha * -1.4426950408889634)
    root = tl.math.rsqrt(1.0 + tl.exp2(exponent))  # half the instructions of a division
    return gate * root * root * up
