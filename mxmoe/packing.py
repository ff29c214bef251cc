"""Stacks of matrices between row order and the padded, shuffled layout that the kernels read."""

from collections.abc import Callable, Iterator
from itertools import product
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import pad

from mxmoe.formats import BLOCK, Rounding, quantize
from mxmoe.shuffle import round_up, shuffle_codes, shuffle_scales, unshuffle_codes, unshuffle_scales

# Weights that are packed at a time: their codes stay in a CPU's cache, and they hide a GPU's launches.
CPU_PIECE, GPU_PIECE = 1 << 23, 1 << 26

Piece = tuple[slice, slice, slice]  # of a stack's experts, parts and rows


class Packed(NamedTuple):
    """E matrices of N outputs by K inputs, in the shuffled layout on every device. Padding has zero codes."""

    codes: Tensor  # uint8 [E, N, K/2]
    scales: Tensor  # uint8 [E*N, K/32]


class Stack(NamedTuple):
    """For each expert, `parts` matrices one below the other, each of which is padded by itself."""

    experts: int
    parts: int
    rows: int
    columns: int


def pack_codes(codes: Tensor, scales: Tensor, stack: Stack) -> Packed:
    codes, scales = (part.reshape(*stack[:3], part.shape[-1]) for part in (codes, scales))
    return _pack(lambda piece: (codes[piece], scales[piece]), stack, codes.device)


def pack_floats(matrices: Tensor, rule: Rounding, stack: Stack) -> Packed:
    quantizer: Callable[[Tensor, Rounding], tuple[Tensor, Tensor]] = quantize
    if matrices.is_cpu:
        from mxmoe.cpu.weights import quantize_weights as quantizer
    elif matrices.is_cuda:
        from mxmoe.gpu.weights import quantize_weights as quantizer
    matrices = matrices.reshape(stack)
    return _pack(lambda piece: quantizer(matrices[piece].contiguous(), rule), stack, matrices.device)


def _pack(read: Callable[[Piece], tuple[Tensor, Tensor]], stack: Stack, device: torch.device) -> Packed:
    """`read` gives the codes and scales of a piece, in row order."""
    rows = stack.experts, stack.parts, round_up(stack.rows)
    codes, scales = (
        torch.empty(*rows, round_up(stack.columns) // per, dtype=torch.uint8, device=device) for per in (2, BLOCK)
    )
    for piece in _pieces(stack, CPU_PIECE if device.type == "cpu" else GPU_PIECE):
        targets = codes[piece], scales[piece]
        for target, source, shuffle in zip(targets, read(piece), (shuffle_codes, shuffle_scales), strict=True):
            if source.shape != target.shape:
                source = pad(source, (0, target.shape[3] - source.shape[3], 0, target.shape[2] - source.shape[2]))
            target.copy_(shuffle(source.flatten(0, 2)).view(target.shape))
    return Packed(codes.flatten(1, 2), scales.flatten(0, 2))


def _pieces(stack: Stack, weights: int) -> Iterator[Piece]:
    """Several small experts, or some rows of a large one. Both shuffles keep each run of 256 rows to itself."""
    rows = round_up(max(1, weights // (stack.parts * stack.columns)))
    experts = max(1, rows // round_up(stack.rows))
    for first, top in product(range(0, stack.experts, experts), range(0, stack.rows, rows)):
        yield slice(first, first + experts), slice(None), slice(top, top + rows)


def unpack(packed: Packed, stack: Stack) -> tuple[Tensor, Tensor]:
    def crop(padded: Tensor, per: int) -> Tensor:
        padded = padded.view(stack.experts, stack.parts, round_up(stack.rows), padded.shape[-1])
        return padded[:, :, : stack.rows, : stack.columns // per].flatten(1, 2).contiguous()

    return crop(unshuffle_codes(packed.codes), 2), crop(unshuffle_scales(packed.scales), BLOCK)
