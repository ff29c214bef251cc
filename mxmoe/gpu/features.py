"""What a call asks of a GPU backend beyond its shape. Each combination has compiled kernels of its own."""

from typing import NamedTuple

from torch import Tensor

from mxmoe.experts import PLAIN_SWIGLU, Experts
from mxmoe.formats import Rounding


class Features(NamedTuple):
    carry: int  # of the rounding rule; 0 leaves the activations in bf16
    ties_away: bool
    atomic: bool
    gate_up_bias: bool
    down_bias: bool
    plain_swiglu: bool


def features_of(experts: Experts, rounding: Rounding | None, atomic: bool) -> Features:
    carry, ties_away = (rounding.carry, rounding.ties_away) if rounding else (0, False)
    biased = experts.gate_up_bias is not None, experts.down_bias is not None
    return Features(carry, ties_away, atomic, *biased, experts.swiglu == PLAIN_SWIGLU)


def biases_of(experts: Experts, stand_in: Tensor) -> tuple[Tensor, Tensor]:
    """Any fp32 tensor stands in for a bias that is not read."""
    first, second = experts.gate_up_bias, experts.down_bias
    return stand_in if first is None else first, stand_in if second is None else second
