"""`fused_moe`: checks its arguments and hands them to a backend."""

import os
from functools import cache
from typing import Protocol

import torch
from torch import Tensor

from mxmoe.experts import Experts
from mxmoe.formats import CONTEST, Rounding, find_rounding


class Backend(Protocol):
    """Fills `out` [T, H] from `x` [T, H], fp32 `weights` [T, k] and int32 or int64 `ids` [T, k], for T, k >= 1.

    All four are contiguous and start on a 16-byte boundary. `x` and `out` are bf16, fp16 or fp32, of one dtype, and may
    be the same memory. The SwiGLU's result is rounded to bf16. With a `rounding`, it and `x` are then quantised to
    MXFP4; with None, `x` keeps at least bf16's precision. A slot whose id is outside [0, E) adds nothing, whatever its
    weight, and ids may repeat within a token. Scale byte 255 and NaN inputs give NaN in the rows that they touch.
    """

    def __call__(
        self,
        x: Tensor,
        experts: Experts,
        weights: Tensor,
        ids: Tensor,
        out: Tensor,
        rounding: Rounding | None,
        deterministic: bool,
    ) -> None: ...


def usable_backends(device: torch.device) -> tuple[str, ...]:
    """The backends that can run on `device`, fastest first."""
    if device.type != "cuda":
        return ("cpu",) if device.type == "cpu" else ()
    if torch.version.hip:
        return ("portable",)
    major = torch.cuda.get_device_capability(device)[0]
    return ("hopper", "portable") if major == 9 else ("portable",) if major >= 8 else ()


@cache
def _load_backend(name: str | None, device: torch.device) -> Backend:
    usable = usable_backends(device)
    if not usable:
        raise ValueError(f"mxmoe has no backend for device {device}")
    name = name or usable[0]
    if name not in usable:
        raise ValueError(f"backend {name!r} cannot run on {device}; choose from {', '.join(usable)}")
    if name == "hopper":
        from mxmoe.hopper.backend import hopper_forward

        return hopper_forward
    if name == "portable":
        from mxmoe.portable.backend import portable_forward

        return portable_forward
    from mxmoe.cpu.backend import forward

    return forward


def fused_moe(
    x: Tensor,
    experts: Experts,
    weights: Tensor,
    ids: Tensor,
    *,
    activations: str = "bf16",
    rounding: Rounding | str = CONTEST,
    backend: str | None = None,
    deterministic: bool = False,
) -> Tensor:
    """For each token of `x` [T, H], the sum of its experts `ids` [T, k], times `weights` [T, k].

    `activations="mxfp4"` quantises the input of both products by `rounding`, as the contest does.
    """
    if activations not in ("bf16", "mxfp4"):
        raise ValueError(f"activations must be 'bf16' or 'mxfp4', got {activations!r}")
    if x.ndim != 2 or x.shape[1] != experts.hidden or ids.shape != weights.shape or ids.shape[:-1] != x.shape[:-1]:
        raise ValueError(
            f"expected x [T, {experts.hidden}], weights [T, k] and ids [T, k], "
            f"got {tuple(x.shape)}, {tuple(weights.shape)} and {tuple(ids.shape)}"
        )
    forward = _load_backend(backend or os.environ.get("MXMOE_BACKEND"), x.device)
    if not ids.numel():
        return torch.zeros_like(x)
    x = x.contiguous()
    out = torch.empty_like(x)
    rule = find_rounding(rounding) if activations == "mxfp4" else None
    deterministic = deterministic or torch.are_deterministic_algorithms_enabled()
    forward(x, experts, weights.float().contiguous(), ids.contiguous(), out, rule, deterministic)
    return out
