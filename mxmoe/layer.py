"""`fused_moe`: checks its arguments and hands them to a backend."""

import os
from functools import cache, partial
from typing import Protocol

import torch
from torch import Tensor

from mxmoe.experts import Experts
from mxmoe.formats import CONTEST, Rounding, find_rounding
from mxmoe.shared import append_shared, dense_output
from mxmoe.stages import WATCHERS

FLOATS = frozenset({torch.bfloat16, torch.float16, torch.float32})
INTEGERS = frozenset({torch.int32, torch.int64})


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
    out: Tensor | None = None,
    backend: str | None = None,
    deterministic: bool = False,
) -> Tensor:
    """For each token of `x` [..., H], the sum of its experts `ids` [..., k] times `weights`, and of the shared experts.

    `activations="mxfp4"` quantises the input of both products by `rounding`, as the contest does. An id that names no
    routed expert adds nothing. `out` may be `x`, and may have another float dtype. There is no backward pass.
    """
    check_tensors(x, experts, weights, ids, out)
    rule = activation_rounding(activations, rounding)
    if experts.shared:
        weights, ids = append_shared(x, experts, weights, ids)
    if out is not None and out.dtype != x.dtype:
        x = x.float()
    dense = None if experts.dense is None else dense_output(x, experts, experts.dense)  # before `out` overwrites `x`
    if torch.compiler.is_compiling():
        from mxmoe.custom_op import traced_slots

        result = traced_slots(x, experts, weights, ids, rule, backend, deterministic)
    else:
        result = sum_slots(x, experts, weights, ids, out, rule, backend, deterministic)
    if dense is not None:
        result += dense
    return result if out is None or result is out else out.copy_(result)


def activation_rounding(activations: str, rounding: Rounding | str = CONTEST) -> Rounding | None:
    if activations not in ("bf16", "mxfp4"):
        raise ValueError(f"activations must be 'bf16' or 'mxfp4', got {activations!r}")
    return find_rounding(rounding) if activations == "mxfp4" else None


def refuse_gradients(name: str) -> None:
    if torch.is_grad_enabled():
        raise RuntimeError(
            f"mxmoe is for inference only, but {name} requires gradients: call it under torch.no_grad(), or detach"
        )


def check_tensors(x: Tensor, experts: Experts, weights: Tensor, ids: Tensor, out: Tensor | None = None) -> None:
    if not isinstance(experts, Experts):
        raise TypeError(f"experts must be an mxmoe.Experts, got {type(experts).__name__}")
    if x.dtype not in FLOATS or weights.dtype not in FLOATS or ids.dtype not in INTEGERS:
        raise TypeError(
            "expected x and weights in bfloat16, float16 or float32 and ids in int32 or int64, "
            f"got {x.dtype}, {weights.dtype} and {ids.dtype}"
        )
    shape, slots = x.shape, ids.shape
    if not (shape and slots) or shape != (*slots[:-1], experts.hidden) or weights.shape != slots:
        raise ValueError(
            f"expected x [..., {experts.hidden}], weights [..., k] and ids [..., k], "
            f"got {tuple(shape)}, {tuple(weights.shape)} and {tuple(slots)}"
        )
    device = experts.device
    if not device == x.device == weights.device == ids.device:
        raise ValueError(
            f"expected x, weights and ids on {device} with the experts, "
            f"got {x.device}, {weights.device} and {ids.device}"
        )
    if x.requires_grad or weights.requires_grad:
        refuse_gradients("x" if x.requires_grad else "weights")
    if out is not None:
        if out.dtype not in FLOATS:
            raise TypeError(f"out must be bfloat16, float16 or float32, got {out.dtype}")
        if out.shape != shape or out.device != device:
            raise ValueError(f"out must be {tuple(shape)} on {device}, got {tuple(out.shape)} on {out.device}")
        if out.requires_grad:
            refuse_gradients("out")


def sum_slots(
    x: Tensor,
    experts: Experts,
    weights: Tensor,
    ids: Tensor,
    out: Tensor | None,
    rounding: Rounding | None,
    backend: str | None,
    deterministic: bool,
) -> Tensor:
    """Bring checked tensors to the form of `Backend` and run it: into `out` if that fits, else into a new tensor."""
    forward = _load_backend(backend or os.environ.get("MXMOE_BACKEND"), x.device)
    if WATCHERS:
        forward = partial(WATCHERS[-1], forward)
    if not (ids.numel() and experts.count):
        return x.new_zeros(x.shape)
    x, ids = aligned(x), aligned(ids)
    weights = aligned(weights if weights.dtype is torch.float32 else weights.float())
    if out is not None and _can_fill(out, x, weights):
        torch.autograd.graph.increment_version(out)
    else:
        out = torch.empty_like(x)
    rows = out
    if x.ndim != 2:
        x, weights, ids, rows = (tensor.view(-1, tensor.shape[-1]) for tensor in (x, weights, ids, out))
    forward(x, experts, weights, ids, rows, rounding, deterministic or torch.are_deterministic_algorithms_enabled())
    return out


def address_of(tensor: Tensor) -> int:
    if not (address := tensor.data_ptr()) and tensor.numel():
        raise TypeError(f"expected a tensor with memory of its own, got a {type(tensor).__name__}: pass its local part")
    return address


def _is_aligned(tensor: Tensor) -> bool:
    return not address_of(tensor) % 16 and tensor.is_contiguous()


def aligned(tensor: Tensor) -> Tensor:
    return tensor if _is_aligned(tensor) else tensor.clone(memory_format=torch.contiguous_format)


def _can_fill(out: Tensor, x: Tensor, weights: Tensor) -> bool:
    """A backend may write over `x` row for row, but over no other input."""
    start = out.data_ptr()
    inputs = (weights,) if start == x.data_ptr() else (weights, x)
    apart = all(not -tensor.nbytes < tensor.data_ptr() - start < out.nbytes for tensor in inputs)
    return apart and out.dtype is x.dtype and _is_aligned(out)
