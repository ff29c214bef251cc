"""MXFP4 in plain torch.

A block is 32 consecutive elements of the last axis: 32 four-bit codes, the even element in a byte's low nibble, and one
scale byte `s` that means 2^(s-127). Byte 255 means NaN. Codes and scales are held as uint8, since torch's own MX dtypes
lack most operations.
"""

from dataclasses import dataclass
from functools import cache

import torch
from torch import Tensor

BLOCK = 32
NAN_SCALE = 255
INFINITY_BITS = 0x7F800000  # of an fp32: its exponent field
MAGNITUDES = (0.0, 0.5, 1.0, 1.5, 2.0, 3.0, 4.0, 6.0)


@dataclass(frozen=True)
class Rounding:
    """How a block is quantised.

    With its largest magnitude written as m * 2^e, 1 <= m < 2, the scale is 2^(e-2), or twice that once the 23 fraction
    bits of m reach `bump_from`. Ties between two codes go away from zero, or else to the even code.
    """

    name: str
    bump_from: int
    ties_away: bool

    def __post_init__(self) -> None:
        if not 0 < self.bump_from < 1 << 23:  # the GPU kernels take a carry of 0 to mean no quantisation
            raise ValueError(f"bump_from must lie between 0 and 2^23, got {self.bump_from}")

    @property
    def carry(self) -> int:
        """Added to the largest magnitude's fp32 bits, this carries into the exponent just when the scale doubles."""
        return (1 << 23) - self.bump_from


CONTEST = Rounding("contest", 0x600000, ties_away=True)  # m >= 1.75: both activation steps of the contest's aiter
CONTEST_WEIGHTS = Rounding("contest-weights", 0x400000, ties_away=False)  # m >= 1.5
AITER = Rounding("aiter", 0x400001, ties_away=False)  # m > 1.5: aiter since June 2026, which never clips
ROUNDINGS = {rule.name: rule for rule in (CONTEST, CONTEST_WEIGHTS, AITER)}


def find_rounding(rounding: Rounding | str) -> Rounding:
    if isinstance(rounding, Rounding):
        return rounding
    if rounding not in ROUNDINGS:
        raise ValueError(f"unknown rounding {rounding!r}; choose from {', '.join(ROUNDINGS)}")
    return ROUNDINGS[rounding]


def scale_values(scales: Tensor) -> Tensor:
    """Scale bytes as fp32."""
    return scales.view(torch.float8_e8m0fnu).float()


def quantize(x: Tensor, rounding: Rounding | str) -> tuple[Tensor, Tensor]:
    """Floats [..., K] to codes [..., K/2] and scales [..., K/32]. A block with a NaN or an infinity becomes NaN."""
    rule = find_rounding(rounding)
    if x.shape[-1] % BLOCK:
        raise ValueError(f"the last axis must be a multiple of {BLOCK}, got shape {tuple(x.shape)}")
    # On fp32 bits and in place where it can be: torch's CPU kernels for signs, float maxima and strides are far slower.
    bits = x.float().contiguous().view(torch.int32).unflatten(-1, (-1, BLOCK))
    size = bits & 0x7FFFFFFF
    largest = size.amax(-1)
    scales = (((largest + rule.carry) >> 23) - 2).clamp_(0, 253)
    size.view(torch.float32).mul_(((254 - scales) << 23).view(torch.float32).unsqueeze(-1))
    if rule.ties_away:
        size |= 1  # lifts a tie off its midpoint, and moves no other value across one
    # From 2^e on, codes are 2^(e-1) apart, and 1/2 below 1. Adding 2^(e+22) rounds to that step, with ties to even, and
    # leaves the number of steps in the lowest bits. The code is that number plus 2e.
    power = (size & INFINITY_BITS).clamp_(min=127 << 23)
    size.view(torch.float32).add_(power.view(torch.float32), alpha=2**22)
    codes = size.add_(power.bitwise_right_shift_(22)).to(torch.uint8).sub_(2 * 127).clamp_(max=7)
    codes |= torch.bitwise_right_shift(bits, 28, out=power).to(torch.uint8) & 8
    pairs = codes.flatten(-2).view(torch.int16)
    return (pairs | pairs >> 4).to(torch.uint8), torch.where(largest < INFINITY_BITS, scales, NAN_SCALE).to(torch.uint8)


@cache
def _pair_table(device: torch.device) -> Tensor:
    """For each byte, its two values as fp32, in one int64."""
    values = torch.tensor([sign * size for sign in (1, -1) for size in MAGNITUDES], dtype=torch.float32, device=device)
    return torch.stack([values.repeat(16), values.repeat_interleave(16)], 1).view(torch.int64).flatten()


def dequantize(codes: Tensor, scales: Tensor) -> Tensor:
    """Codes [..., K/2] and scales [..., K/32], as uint8 or MX dtypes, to fp32 [..., K]."""
    pairs = _pair_table(codes.device).index_select(0, codes.view(torch.uint8).flatten().int())
    blocks = pairs.view(torch.float32).view(*scales.shape, BLOCK)
    return blocks.mul_(scale_values(scales).unsqueeze(-1)).flatten(-2)


def round_trip(x: Tensor, rounding: Rounding | str) -> Tensor:
    """The fp32 values that `x` has after quantisation."""
    return dequantize(*quantize(x, rounding))
