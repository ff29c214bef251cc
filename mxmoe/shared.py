"""Shared experts, which serve every token. Packed ones ride in extra slots; an unquantised one runs in torch."""

import torch
from torch import Tensor
from torch.nn.functional import linear, pad

from mxmoe.experts import Dense, Experts


def append_shared(x: Tensor, experts: Experts, weights: Tensor, ids: Tensor) -> tuple[Tensor, Tensor]:
    """`weights` and `ids` with a slot for each packed shared expert. The caller's own slots cannot name one."""
    top_k = ids.shape[-1]
    if ids.is_cuda and ids.numel() and not torch.compiler.is_compiling():
        from mxmoe.gpu.slots import with_shared_slots

        weights, ids = with_shared_slots(weights, ids, experts.routed, experts.shared)
    else:
        shared_ids = torch.arange(experts.routed, experts.count, dtype=ids.dtype, device=ids.device)
        ids = torch.cat([ids.masked_fill(ids >= experts.routed, -1), shared_ids.expand(*ids.shape[:-1], -1)], -1)
        weights = pad(weights.float(), (0, experts.shared), value=1.0)
    if experts.shared_gate is not None:
        weights[..., top_k:] = _gate(x, experts.shared_gate)
    return weights, ids


def dense_output(x: Tensor, experts: Experts, dense: Dense) -> Tensor:
    h = experts.swiglu.apply(*linear(x.to(dense.gate_up.dtype), dense.gate_up).float().chunk(2, -1))
    y = linear(h.to(dense.down.dtype), dense.down)
    return y if experts.shared_gate is None else y * _gate(x, experts.shared_gate)


def _gate(x: Tensor, gate: Tensor) -> Tensor:
    return linear(x.to(gate.dtype), gate).float().sigmoid()
