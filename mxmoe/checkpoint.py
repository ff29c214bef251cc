"""One layer's experts from an MXFP4 checkpoint, whole or as one rank's slice, with every value kept."""

from collections.abc import Sequence
from os import PathLike

import torch
from torch import Tensor

from mxmoe.experts import Dense, Experts, SwiGLU
from mxmoe.formats import BLOCK
from mxmoe.layouts import Expert, Matrix, open_layer
from mxmoe.shards import CheckpointError, Shards


def share(total: int, rank: int, ranks: int) -> range:
    """A rank's part of `total` items: contiguous, in rank order, and as even as can be."""
    if not 0 <= rank < ranks:
        raise ValueError(f"a slice is (rank, ranks) with 0 <= rank < ranks, got ({rank}, {ranks})")
    size, extra = divmod(total, ranks)
    return range(rank * size + min(rank, extra), (rank + 1) * size + min(rank + 1, extra))


def read_experts(
    path: str | PathLike[str] | Shards,
    layer: int | str,
    *,
    tensor_parallel: tuple[int, int] = (0, 1),
    expert_parallel: tuple[int, int] = (0, 1),
    shared: bool = True,
    swiglu: SwiGLU | None = None,
    device: torch.device | str = "cpu",
) -> Experts:
    """`layer` is a number, or a block's name such as "model.layers.3.mlp". A slice is (rank, ranks).

    Tensor-parallel slices split each expert's width, and their outputs sum to the whole. Expert-parallel slices split
    the routed experts, and each holds the shared ones too, unless `shared` is False.
    """
    shards = path if isinstance(path, Shards) else Shards(path)
    found = open_layer(shards, layer)
    routed = [found.routed(e) for e in share(found.count, *expert_parallel)]
    model = routed[0] if routed else found.routed(0)  # gives the sizes, also to a rank with no experts
    hidden, width = model.down.shape
    for expert in (model, *routed):
        _check_shapes(expert, hidden, width)
        if not _is_quantized(expert):
            raise CheckpointError(f"{expert.name} is not quantised; Experts.quantize takes float experts")

    packed_shared, dense = [], []
    for expert in found.shared() if shared else ():
        _check_shapes(expert, hidden, shared_width := expert.down.shape[1])
        if _is_quantized(expert):  # a wider expert is the sum of several of the common width
            packed_shared += [_narrow(expert, start, start + width) for start in range(0, shared_width, width)]
        else:
            part = share(shared_width, *tensor_parallel)
            dense.append(_narrow(expert, part.start, part.stop))

    blocks = share(width // BLOCK, *tensor_parallel)
    if tensor_parallel[1] > width // BLOCK:
        raise ValueError(f"a width of {width} splits among at most {width // BLOCK} ranks, got {tensor_parallel[1]}")
    parts = [_narrow(expert, blocks.start * BLOCK, blocks.stop * BLOCK) for expert in routed + packed_shared]
    experts = _pack(parts, hidden, len(blocks) * BLOCK, swiglu or found.swiglu(), torch.device(device))
    gate = shards.optional(found.shared_gate) if packed_shared or dense else None
    return experts.with_shared(
        len(packed_shared),
        dense=_join_dense(dense, device) if dense else None,
        gate=None if gate is None else gate.to(device, copy=True),
    )


def _is_quantized(expert: Expert) -> bool:
    return all(matrix.scales is not None for matrix in (expert.gate, expert.up, expert.down))


def _check_shapes(expert: Expert, hidden: int, width: int) -> None:
    expected = (width, hidden), (width, hidden), (hidden, width)
    if (got := (expert.gate.shape, expert.up.shape, expert.down.shape)) != expected:
        raise CheckpointError(f"gate, up and down of {expert.name} must have {expected} values, got {got}")


def _narrow(expert: Expert, start: int, stop: int) -> Expert:
    """Part of an expert's width. Only the first part keeps the down bias, so that the parts sum to the whole."""
    down = expert.down.columns(start, stop)
    gate, up = (matrix.select(slice(start, stop)) for matrix in (expert.gate, expert.up))
    return Expert(expert.name, gate, up, down._replace(bias=None) if start else down)


def _pack(parts: Sequence[Expert], hidden: int, width: int, swiglu: SwiGLU, device: torch.device) -> Experts:
    gate_up = _stack([matrix for part in parts for matrix in (part.gate, part.up)], width, hidden, device)
    codes, scales, bias = (None if part is None else part.unflatten(0, (-1, 2)).flatten(1, 2) for part in gate_up)
    assert codes is not None and scales is not None
    down, down_scales, down_bias = _stack([part.down for part in parts], hidden, width, device)
    return Experts.from_mxfp4(codes, scales, down, down_scales, gate_up_bias=bias, down_bias=down_bias, swiglu=swiglu)


def _stack(
    matrices: Sequence[Matrix], rows: int, columns: int, device: torch.device
) -> tuple[Tensor, Tensor, Tensor | None]:
    """Codes, scales and biases in new tensors. The end of a shared expert may be short, and is filled with zeros."""
    codes, scales = (
        torch.zeros(len(matrices), rows, columns // per, dtype=torch.uint8, device=device) for per in (2, BLOCK)
    )
    has_bias = any(matrix.bias is not None for matrix in matrices)
    biases = torch.zeros(len(matrices), rows, dtype=torch.float32, device=device) if has_bias else None
    for index, matrix in enumerate(matrices):
        for target, source in zip((codes, scales, biases), matrix, strict=True):
            if target is not None and source is not None:
                target[index][tuple(slice(size) for size in source.shape)] = source
    return codes, scales, biases


def _join_dense(experts: Sequence[Expert], device: torch.device | str) -> Dense:
    for name, *matrices in experts:
        if any(matrix.bias is not None for matrix in matrices):
            raise CheckpointError(f"{name} is unquantised and has biases, which mxmoe cannot add: pass shared=False")
    gate_up = [expert.gate.floats() for expert in experts] + [expert.up.floats() for expert in experts]
    return Dense(torch.cat(gate_up).to(device), torch.cat([expert.down.floats() for expert in experts], 1).to(device))
