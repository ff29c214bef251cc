"""A layer's expert weights, packed for the kernels.

E experts, H hidden size, I expert width. Hp and Ip are H and I padded to multiples of 256.
"""

from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from mxmoe.formats import AITER, BLOCK, Rounding, quantize
from mxmoe.shuffle import PAD, round_up, shuffle_codes, shuffle_scales


class Packed(NamedTuple):
    """E matrices of N outputs by K inputs, in the shuffled layout on every device. Padding has zero codes."""

    codes: Tensor  # uint8 [E, N, K/2]
    scales: Tensor  # uint8 [E*N, K/32]


class SwiGLU(NamedTuple):
    """h = (clamp(up, -limit, limit) + up_offset) * g * sigmoid(alpha * g), with g = min(gate, limit)."""

    alpha: float = 1.0
    limit: float = float("inf")
    up_offset: float = 0.0


PLAIN_SWIGLU = SwiGLU()


@dataclass(frozen=True, eq=False)
class Experts:
    gate_up: Packed  # N = 2*Ip, K = Hp; gate rows start at 0, up rows at Ip
    down: Packed  # N = Hp, K = Ip
    hidden: int
    width: int
    gate_up_bias: Tensor | None = None  # contiguous fp32 [E, 2*I], gate first
    down_bias: Tensor | None = None  # contiguous fp32 [E, H], added before the routing weight
    swiglu: SwiGLU = PLAIN_SWIGLU

    @property
    def count(self) -> int:
        return self.down.codes.shape[0]

    @property
    def device(self) -> torch.device:
        return self.down.codes.device

    @classmethod
    def from_shuffled(
        cls,
        gate_up: Tensor,
        gate_up_scale: Tensor,
        down: Tensor,
        down_scale: Tensor,
        *,
        hidden: int | None = None,
        width: int | None = None,
    ) -> "Experts":
        """Wrap the contest's shuffled tensors, with no copy. `hidden` and `width` are the sizes before padding."""
        count, hidden_pad, width_pad = _sizes(down, PAD)
        hidden, width = hidden or hidden_pad, width or width_pad
        if hidden % BLOCK or width % BLOCK or (round_up(hidden), round_up(width)) != (hidden_pad, width_pad):
            raise ValueError(
                f"hidden and width must be multiples of {BLOCK} that pad to {hidden_pad} and {width_pad}, "
                f"got {hidden} and {width}"
            )
        device = down.device
        first = Packed(
            _bytes("gate_up", gate_up, (count, 2 * width_pad, hidden_pad // 2), device),
            _bytes("gate_up_scale", gate_up_scale, (count * 2 * width_pad, hidden_pad // BLOCK), device),
        )
        second = Packed(
            _bytes("down", down, (count, hidden_pad, width_pad // 2), device),
            _bytes("down_scale", down_scale, (count * hidden_pad, width_pad // BLOCK), device),
        )
        if not all(part.is_contiguous() and part.storage_offset() % 16 == 0 for part in (*first, *second)):
            raise ValueError("shuffled tensors must be contiguous and start on a 16-byte boundary")
        return cls(first, second, hidden, width)

    @classmethod
    def from_mxfp4(cls, gate_up: Tensor, gate_up_scale: Tensor, down: Tensor, down_scale: Tensor) -> "Experts":
        """Pack codes and scales in row order: [E, 2I, H/2], [E, 2I, H/32], [E, H, I/2], [E, H, I/32]."""
        count, hidden, width = _sizes(down, BLOCK)
        device = down.device
        first = _pack(
            _bytes("gate_up", gate_up, (count, 2 * width, hidden // 2), device).unflatten(1, (2, width)),
            _bytes("gate_up_scale", gate_up_scale, (count, 2 * width, hidden // BLOCK), device).unflatten(
                1, (2, width)
            ),
        )
        second = _pack(
            _bytes("down", down, (count, hidden, width // 2), device).unsqueeze(1),
            _bytes("down_scale", down_scale, (count, hidden, width // BLOCK), device).unsqueeze(1),
        )
        return cls(first, second, hidden, width)

    @classmethod
    def quantize(cls, gate_up: Tensor, down: Tensor, rounding: Rounding | str = AITER) -> "Experts":
        """Quantise and pack floats: [E, 2I, H] and [E, H, I]."""
        parts = []
        for matrices in (gate_up, down):
            codes, scales = zip(*(quantize(matrix.detach(), rounding) for matrix in matrices), strict=True)
            parts += [torch.stack(codes), torch.stack(scales)]
        return cls.from_mxfp4(*parts)


def _sizes(down: Tensor, multiple: int) -> tuple[int, int, int]:
    if down.ndim != 3 or not down.numel() or down.shape[1] % multiple or down.shape[2] * 2 % multiple:
        raise ValueError(f"down must be [E, H, I/2] with H and I multiples of {multiple}, got {tuple(down.shape)}")
    return down.shape[0], down.shape[1], down.shape[2] * 2


def _bytes(name: str, tensor: Tensor, shape: tuple[int, ...], device: torch.device) -> Tensor:
    mx_dtype = torch.float8_e8m0fnu if name.endswith("scale") else torch.float4_e2m1fn_x2
    if tensor.dtype not in (torch.uint8, mx_dtype):
        raise TypeError(f"{name} must be torch.uint8 or {mx_dtype}, got {tensor.dtype}")
    if tensor.shape != shape or tensor.device != device:
        raise ValueError(f"{name} must be {shape} on {device}, got {tuple(tensor.shape)} on {tensor.device}")
    return tensor.view(torch.uint8)


def _pack(codes: Tensor, scales: Tensor) -> Packed:
    """Pad and shuffle [E, parts, N, K/2] and [E, parts, N, K/32], one expert at a time to bound memory."""
    count, parts, rows, blocks = scales.shape
    extra_rows, extra_blocks = -rows % PAD, -blocks % (PAD // BLOCK)
    shape = (count, parts * (rows + extra_rows), blocks + extra_blocks)
    all_codes, all_scales = codes.new_empty(*shape[:2], shape[2] * 16), scales.new_empty(shape)
    pad = torch.nn.functional.pad
    for expert in range(count):
        all_codes[expert] = shuffle_codes(pad(codes[expert], (0, extra_blocks * 16, 0, extra_rows)).flatten(0, 1))
        all_scales[expert] = shuffle_scales(pad(scales[expert], (0, extra_blocks, 0, extra_rows)).flatten(0, 1))
    return Packed(all_codes, all_scales.flatten(0, 1))
