"""A layer's expert weights, packed for the kernels.

E experts, H hidden size, I expert width. Hp and Ip are H and I padded to multiples of 256.
"""

from dataclasses import dataclass, replace
from os import PathLike
from typing import Any, NamedTuple

import torch
from torch import Tensor

from mxmoe.formats import AITER, BLOCK, Rounding, find_rounding
from mxmoe.packing import Packed, Stack, pack_codes, pack_floats, unpack
from mxmoe.shuffle import PAD, round_up


class SwiGLU(NamedTuple):
    """h = (clamp(up, -limit, limit) + up_offset) * g * sigmoid(alpha * g), with g = min(gate, limit)."""

    alpha: float = 1.0
    limit: float = float("inf")
    up_offset: float = 0.0

    def apply(self, gate: Tensor, up: Tensor) -> Tensor:
        gate = gate.clamp(max=self.limit)
        return (up.clamp(-self.limit, self.limit) + self.up_offset) * gate * torch.sigmoid(self.alpha * gate)


PLAIN_SWIGLU = SwiGLU()
GPT_OSS_SWIGLU = SwiGLU(alpha=1.702, limit=7.0, up_offset=1.0)


class Dense(NamedTuple):
    """An unquantised shared expert, of any width J."""

    gate_up: Tensor  # floats [2*J, H], gate rows first
    down: Tensor  # floats [H, J]


@dataclass(frozen=True, eq=False)
class Experts:
    """Build with `from_mxfp4`, `from_shuffled`, `quantize` or `from_checkpoint`."""

    gate_up: Packed  # N = 2*Ip, K = Hp; gate rows start at 0, up rows at Ip
    down: Packed  # N = Hp, K = Ip
    hidden: int
    width: int
    gate_up_bias: Tensor | None = None  # contiguous fp32 [E, 2*I], gate first
    down_bias: Tensor | None = None  # contiguous fp32 [E, H], added before the routing weight
    swiglu: SwiGLU = PLAIN_SWIGLU
    # Shared experts serve every token. `fused_moe` adds them, so backends see none of these three.
    shared: int = 0  # how many of the E, counted from the end
    dense: Dense | None = None
    shared_gate: Tensor | None = None  # floats [1, H]: shared experts weigh sigmoid(x @ shared_gate.T) in place of 1

    @property
    def count(self) -> int:
        return self.down.codes.shape[0]

    @property
    def routed(self) -> int:
        return self.count - self.shared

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
        if type(down) is not Tensor:
            gate_up, gate_up_scale, down, down_scale = map(local_shard, (gate_up, gate_up_scale, down, down_scale))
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
    def from_mxfp4(
        cls,
        gate_up: Tensor,
        gate_up_scale: Tensor,
        down: Tensor,
        down_scale: Tensor,
        *,
        gate_up_bias: Tensor | None = None,
        down_bias: Tensor | None = None,
        swiglu: SwiGLU = PLAIN_SWIGLU,
    ) -> "Experts":
        """Pack codes and scales in row order: [E, 2I, H/2], [E, 2I, H/32], [E, H, I/2], [E, H, I/32].

        Scales may have their first two axes merged, as the contest's do. Biases are [E, 2I] and [E, H].
        """
        gate_up, gate_up_scale, down, down_scale = map(local_shard, (gate_up, gate_up_scale, down, down_scale))
        (count, hidden, width), device = _sizes(down, BLOCK), down.device
        rest = _biases_and_swiglu((count, hidden, width), device, gate_up_bias, down_bias, swiglu)
        first, second = _stacks(count, hidden, width)
        return cls(
            pack_codes(*_row_order("gate_up", gate_up, gate_up_scale, first, device), first),
            pack_codes(*_row_order("down", down, down_scale, second, device), second),
            hidden,
            width,
            *rest,
        )

    @classmethod
    def quantize(
        cls,
        gate_up: Tensor,
        down: Tensor,
        rounding: Rounding | str = AITER,
        *,
        gate_up_bias: Tensor | None = None,
        down_bias: Tensor | None = None,
        swiglu: SwiGLU = PLAIN_SWIGLU,
    ) -> "Experts":
        """Quantise and pack floats: [E, 2I, H] and [E, H, I]. Biases are [E, 2I] and [E, H]."""
        gate_up, down, rule = local_shard(gate_up), local_shard(down), find_rounding(rounding)
        if down.ndim != 3 or any(not size or size % BLOCK for size in down.shape[1:]):
            raise ValueError(f"down must be [E, H, I] with H and I multiples of {BLOCK}, got {tuple(down.shape)}")
        count, hidden, width = down.shape
        _check_floats("gate_up", gate_up, (count, 2 * width, hidden), down.device)
        _check_floats("down", down, down.shape, down.device)
        rest = _biases_and_swiglu((count, hidden, width), down.device, gate_up_bias, down_bias, swiglu)
        first, second = _stacks(count, hidden, width)
        return cls(pack_floats(gate_up, rule, first), pack_floats(down, rule, second), hidden, width, *rest)

    @staticmethod
    def from_checkpoint(path: str | PathLike[str], layer: int | str, **options: Any) -> "Experts":
        """Read one layer from MXFP4 safetensors. `options` are those of `mxmoe.checkpoint.read_experts`."""
        from mxmoe.checkpoint import read_experts

        return read_experts(path, layer, **options)

    def with_shared(self, count: int = 0, *, dense: Dense | None = None, gate: Tensor | None = None) -> "Experts":
        """The same weights, with the last `count` experts and `dense` serving every token, times `gate`'s sigmoid."""
        if not 0 <= count <= self.count:
            raise ValueError(f"the count of shared experts must be 0 to {self.count}, got {count}")
        if dense is not None:
            dense = Dense(*(matrix.detach() for matrix in dense))
            width = dense.down.shape[-1]
            _check_floats("dense.gate_up", dense.gate_up, (2 * width, self.hidden), self.device)
            _check_floats("dense.down", dense.down, (self.hidden, width), self.device)
        if gate is not None:
            _check_floats("gate", gate := gate.detach(), (1, self.hidden), self.device)
        return replace(self, shared=count, dense=dense, shared_gate=gate)

    def to(self, device: torch.device | str) -> "Experts":
        def move(value: Any) -> Any:
            if isinstance(value, Packed | Dense):
                return type(value)(*map(move, value))
            return value.to(device) if isinstance(value, Tensor) else value

        return Experts(**{name: move(value) for name, value in vars(self).items()})

    def to_mxfp4(self) -> tuple[Tensor, Tensor, Tensor, Tensor]:
        """The four uint8 tensors that `from_mxfp4` takes."""
        first, second = _stacks(self.count, self.hidden, self.width)
        return *unpack(self.gate_up, first), *unpack(self.down, second)


def local_shard(tensor: Tensor) -> Tensor:
    """This rank's part of a DTensor, or a plain tensor itself, without its gradient history."""
    tensor = tensor.detach()
    return tensor.to_local() if hasattr(tensor, "to_local") else tensor


def _sizes(down: Tensor, multiple: int) -> tuple[int, int, int]:
    if down.ndim == 3:
        count, hidden, half_width = down.shape
        if hidden and half_width and not (hidden % multiple or 2 * half_width % multiple):
            return count, hidden, 2 * half_width
    raise ValueError(f"down must be [E, H, I/2] with H and I multiples of {multiple}, got {tuple(down.shape)}")


def _stacks(count: int, hidden: int, width: int) -> tuple[Stack, Stack]:
    return Stack(count, 2, width, hidden), Stack(count, 1, hidden, width)


def _check_place(name: str, tensor: Tensor, shape: tuple[int, ...], device: torch.device) -> None:
    if tensor.shape != shape or tensor.device != device:
        raise ValueError(f"{name} must be {tuple(shape)} on {device}, got {tuple(tensor.shape)} on {tensor.device}")


def _check_floats(name: str, tensor: Tensor, shape: tuple[int, ...], device: torch.device) -> None:
    if not tensor.is_floating_point() or tensor.itemsize < 2:
        raise TypeError(f"{name} must hold floats of 16 bits or more, got {tensor.dtype}")
    _check_place(name, tensor, shape, device)


def _biases_and_swiglu(
    sizes: tuple[int, int, int], device: torch.device, first: Tensor | None, second: Tensor | None, swiglu: SwiGLU
) -> tuple[Tensor | None, Tensor | None, SwiGLU]:
    count, hidden, width = sizes
    if not swiglu.limit > 0:
        raise ValueError(f"the SwiGLU's limit must be positive, got {swiglu.limit}")
    return (
        _bias("gate_up_bias", first, (count, 2 * width), device),
        _bias("down_bias", second, (count, hidden), device),
        SwiGLU(*map(float, swiglu)),
    )


def _bias(name: str, bias: Tensor | None, shape: tuple[int, int], device: torch.device) -> Tensor | None:
    if bias is None:
        return None
    _check_floats(name, bias := local_shard(bias), shape, device)
    return bias.to(torch.float32, memory_format=torch.contiguous_format, copy=True)


def _bytes(name: str, tensor: Tensor, shape: tuple[int, ...], device: torch.device) -> Tensor:
    mx_dtype = torch.float8_e8m0fnu if name.endswith("scale") else torch.float4_e2m1fn_x2
    if tensor.dtype not in (torch.uint8, mx_dtype):
        raise TypeError(f"{name} must be torch.uint8 or {mx_dtype}, got {tensor.dtype}")
    _check_place(name, tensor, shape, device)
    return tensor.view(torch.uint8)


def _row_order(name: str, codes: Tensor, scales: Tensor, stack: Stack, device: torch.device) -> tuple[Tensor, Tensor]:
    count, rows = stack.experts, stack.parts * stack.rows
    scale_rows = (count * rows,) if scales.ndim == 2 else (count, rows)
    return (
        _bytes(name, codes, (count, rows, stack.columns // 2), device),
        _bytes(f"{name}_scale", scales, (*scale_rows, stack.columns // BLOCK), device),
    )
