"""From a word of eight FP4 codes to wgmma's operands, in registers.

The order of inputs within a product is free, so the activations come in the order in which these emit weights. Of 128
inputs, with input 32 * block + 8 * word + 4 * a + b, it is (word, b, block, a) in bf16, (word, a, block, b) in int8.
"""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from mxmoe.hopper.ptx import byte_permute, high_half, multiply_add, multiply_bf16x2, select_bits, shift_left

SIGN_BITS = gl.constexpr(0x80808080 - 2**32)


@gluon.jit
def decode_bf16(word: gl.tensor, scale: gl.tensor) -> gl.tuple:
    """For scale bytes to 128. With its sign at bit 15 and the rest at 8 to 6, a code is a bf16 worth 2^-126 of it."""
    low = select_bits(word << 8, word << 2, 0x88008800 - 2**32)
    high = select_bits(word, word >> 6, 0x88008800 - 2**32)
    factor = (scale + 126) * 0x800080
    return [multiply_bf16x2(pair & (0x81C081C0 - 2**32), factor) for pair in (low << 4, low, high << 4, high)]


@gluon.jit
def decode_bf16_at_any_scale(word: gl.tensor, scale: gl.tensor) -> gl.tuple:
    """No bf16 holds 2^126 times a large scale, so this takes a second multiplication."""
    factor = gl.where((scale + 1) & 254 == 0, scale * 0x800080 | 0x400040, scale * 0x800080)  # 2^-127 and NaN
    return [multiply_bf16x2(pair, factor) for pair in decode_bf16(word, 127)]


@gluon.jit
def _offset_bytes(codes: gl.tensor, flipped: gl.tensor, table: gl.tuple, minus_one: gl.tensor) -> gl.tensor:
    """A lookup gives zero for a code whose top bit is set: so one finds the positive codes, and one the negative."""
    negative = multiply_add(minus_one, byte_permute(table[0], table[1], flipped), SIGN_BITS)
    return multiply_add(-minus_one, byte_permute(table[0], table[1], codes), negative)


@gluon.jit
def decode_int8(word: gl.tensor, shift: gl.tensor, minus_one: gl.tensor) -> gl.tuple:
    """128 plus twice the codes' values times 2^shift, for a shift of 0 to 3; 128 alone for a negative shift.

    The lookups fill the integer unit, so all else goes to the multipliers. For that, `minus_one` must be no constant.
    """
    table, flipped = (shift_left(0x03020100, shift), shift_left(0x0C080604, shift)), word ^ (0x88888888 - 2**32)
    low = _offset_bytes(word, flipped, table, minus_one)
    return low, _offset_bytes(high_half(word), high_half(flipped), table, minus_one)
