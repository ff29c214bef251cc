"""The layer as one operator, `mxmoe::sum_slots`, so that `torch.compile` need not look inside the backends."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from mxmoe.experts import Experts, SwiGLU
from mxmoe.formats import Rounding
from mxmoe.layer import sum_slots
from mxmoe.packing import Packed


@torch.library.custom_op("mxmoe::sum_slots", mutates_args=())
def _operator(
    x: Tensor,
    weights: Tensor,
    ids: Tensor,
    packed: Sequence[Tensor],
    gate_up_bias: Tensor | None,
    down_bias: Tensor | None,
    width: int,
    swiglu: Sequence[float],
    bump_from: int | None,
    ties_away: bool,
    backend: str | None,
    deterministic: bool,
) -> Tensor:
    matrices = Packed(*packed[:2]), Packed(*packed[2:])
    experts = Experts(*matrices, x.shape[-1], width, gate_up_bias, down_bias, SwiGLU(*swiglu))
    rounding = None if bump_from is None else Rounding("traced", bump_from, ties_away)
    return sum_slots(x, experts, weights, ids, None, rounding, backend, deterministic)


@_operator.register_fake
def _result_like(x: Tensor, *_: Any) -> Tensor:
    return x.new_empty(x.shape)


def traced_slots(
    x: Tensor,
    experts: Experts,
    weights: Tensor,
    ids: Tensor,
    rounding: Rounding | None,
    backend: str | None,
    deterministic: bool,
) -> Tensor:
    tensors = [*experts.gate_up, *experts.down], experts.gate_up_bias, experts.down_bias
    rule = (None, False) if rounding is None else (rounding.bump_from, rounding.ties_away)
    return _operator(x, weights, ids, *tensors, experts.width, list(experts.swiglu), *rule, backend, deterministic)
