"""`patch`: run a transformers model's routed experts on mxmoe, through transformers' experts interface."""

import re
from collections.abc import Iterable
from os import PathLike
from typing import Any, TypeVar

import torch
from rich.console import Console
from rich.progress import track
from torch import Tensor, nn

from mxmoe.checkpoint import read_experts
from mxmoe.experts import Experts, SwiGLU, local_shard
from mxmoe.formats import BLOCK
from mxmoe.layer import activation_rounding
from mxmoe.layouts import SAVED
from mxmoe.modules import PackedExperts
from mxmoe.shards import CheckpointError, Shards

IMPLEMENTATION = "mxmoe"
ORIGINALS = ("gate_up_proj", "down_proj", "gate_up_proj_bias", "down_proj_bias")

Model = TypeVar("Model", bound=nn.Module)


def patch(
    model: Model,
    *,
    checkpoint: str | PathLike[str] | None = None,
    activations: str = "bf16",
    device: torch.device | str | None = None,
    progress: bool = True,
) -> Model:
    """Replace `model`'s routed experts with MXFP4 ones, in place, for inference. Returns `model`.

    Without `checkpoint`, its float experts are quantised and freed, one layer at a time. With one, they are read
    from those MXFP4 files, and so is all the rest of a meta-device model, onto `device` (by default the CPU).
    A model that cannot be patched is refused before anything changes.
    """
    try:
        from transformers.integrations.moe import ALL_EXPERTS_FUNCTIONS
    except ImportError as error:
        raise ImportError("mxmoe.patch needs transformers 5.17 or later: install mxmoe[transformers]") from error

    activation_rounding(activations)
    modules = _find_experts(model)
    is_empty = all(module.down_proj.is_meta for module in modules.values()) and not hasattr(model, "hf_device_map")
    if device is not None and not is_empty:
        raise ValueError("device= says where to fill a meta-device model; move a loaded one with model.to(device)")
    swiglus = {name: _recognise_activation(name, module) for name, module in modules.items()}
    for name, module in modules.items():
        _check_weights(name, module, checkpoint is not None, is_empty)

    def each(description: str) -> Iterable[tuple[str, Any]]:
        return track(modules.items(), description, console=Console(stderr=True), disable=not progress)

    if checkpoint is None:
        for name, module in each("Quantising experts"):
            _install(module, _quantize(module, swiglus[name]), activations)
        _release_files(model)
    else:
        from mxmoe.loading import load_all_but_experts

        shards, target = Shards(checkpoint), torch.device("cpu" if device is None else device)
        read = {name: _read(shards, name, module, swiglus[name], target) for name, module in each("Reading experts")}
        if is_empty:
            load_all_but_experts(model, shards, {f"{name}.{part}" for name in modules for part in ORIGINALS}, target)
        for name, module in modules.items():
            _install(module, read[name], activations)

    ALL_EXPERTS_FUNCTIONS.register(IMPLEMENTATION, _forward)
    model.set_experts_implementation(IMPLEMENTATION)  # type: ignore[operator]
    # Its parameters are not frozen: with a frozen head, torch's CPU matmul copies the head in every prefill.
    return model.eval()


def _forward(module: nn.Module, hidden_states: Tensor, top_k_index: Tensor, top_k_weights: Tensor) -> Tensor:
    if (packed := module._modules.get(SAVED)) is None:
        raise RuntimeError(
            "these experts are set to run on mxmoe but were not packed: call mxmoe.patch(model). "
            "If this model shares its config object with a patched one, give it a copy"
        )
    if torch.is_grad_enabled():
        return _NoBackward.apply(packed, hidden_states, top_k_weights, top_k_index)
    return packed(hidden_states, top_k_weights, top_k_index)


class _NoBackward(torch.autograd.Function):
    """A model is often called without `torch.no_grad()` though no gradient is wanted. Only asking for one fails."""

    @staticmethod
    def forward(ctx: Any, packed: nn.Module, *inputs: Tensor) -> Tensor:
        return packed(*inputs)

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> None:
        raise RuntimeError("mxmoe is for inference only: a patched model has no gradients through its experts")


def _find_experts(model: nn.Module) -> dict[str, Any]:
    modules = {name: module for name, module in model.named_modules() if hasattr(module, "is_concatenated")}
    if not modules or not hasattr(model, "set_experts_implementation"):
        raise ValueError(
            f"{type(model).__name__} is not a transformers model with experts behind the experts interface. If a "
            "quantiser has replaced them, build the model from its config on the meta device and pass checkpoint="
        )
    if any(hasattr(module, SAVED) for module in modules.values()):
        raise ValueError("this model is already patched")
    return modules


def _recognise_activation(name: str, module: Any) -> SwiGLU:
    """The SwiGLU that the module computes. Its attributes only suggest one; its own results must confirm it."""

    def setting(key: str, default: float) -> float:
        values = (getattr(module, prefix + key, None) for prefix in ("", "swiglu_"))
        return next((float(value) for value in values if isinstance(value, int | float)), default)

    if module.has_gate:
        sizes = torch.logspace(-2, 4, 31, dtype=torch.float64, device="cpu")
        pairs, width = torch.cartesian_prod(*[torch.cat([sizes, -sizes])] * 2), _sizes(module)[2]
        gate, up = torch.nn.functional.pad(pairs.T, (0, -len(pairs) % width)).reshape(2, -1, width)
        got = module._apply_gate(torch.stack([gate, up], 1 if module.is_concatenated else 2).flatten(1))
        for offset in (0.0, 1.0):
            guess = SwiGLU(setting("alpha", 1.0), setting("limit", float("inf")), offset)
            if torch.allclose(got.double(), guess.apply(gate, up), rtol=1e-6, atol=1e-9):
                return guess
    what = type(getattr(module, "act_fn", module)).__name__ if module.has_gate else "no gate"
    raise ValueError(
        f"{name} ({type(module).__name__}, {what}) has an activation that mxmoe does not know: "
        "it runs SwiGLU, plain or clamped"
    )


def _sizes(module: Any) -> tuple[int, int, int]:
    count, rows, columns = local_shard(module.down_proj).shape
    return (count, columns, rows) if module.is_transposed else (count, rows, columns)


def _is_sharded(module: Any) -> bool:
    return any(not placement.is_replicate() for placement in getattr(module.down_proj, "placements", ()))


def _check_weights(name: str, module: Any, from_files: bool, is_empty: bool) -> None:
    count, hidden, width = _sizes(module)
    weights = module.down_proj
    if hidden % BLOCK or width % BLOCK:
        raise ValueError(f"{name} must have sizes that are multiples of {BLOCK}, got {hidden} by {width}")
    if _is_sharded(module) and from_files:
        raise ValueError(f"{name} is sharded, and checkpoint= fills whole models: Experts.from_checkpoint reads slices")
    if count != module.num_experts:
        raise ValueError(f"{name} routes to {module.num_experts} experts, but this rank holds {count}, as under FSDP")
    if weights.is_meta and not (from_files and is_empty):
        raise ValueError(f"{name} is on the meta device: load the whole model, or none of it and pass checkpoint=")
    if not weights.is_floating_point() or weights.itemsize < 2:
        raise ValueError(f"{name} is already quantised, to {weights.dtype}: load it in bfloat16, or pass checkpoint=")


def _quantize(module: Any, swiglu: SwiGLU) -> Experts:
    gate_up, down = local_shard(module.gate_up_proj), local_shard(module.down_proj)
    if module.is_transposed:
        gate_up, down = gate_up.mT, down.mT
    gate_up_bias, down_bias = (
        local_shard(getattr(module, name)) if module.has_bias else None for name in ORIGINALS[2:]
    )
    if not module.is_concatenated:
        gate_up = torch.cat([gate_up[:, 0::2], gate_up[:, 1::2]], 1)
        if gate_up_bias is not None:
            gate_up_bias = torch.cat([gate_up_bias[:, 0::2], gate_up_bias[:, 1::2]], 1)
    return Experts.quantize(gate_up, down, gate_up_bias=gate_up_bias, down_bias=down_bias, swiglu=swiglu)


def _release_files(model: nn.Module) -> None:
    """On a CPU, transformers leaves weights as views of its files, and one view keeps the float experts mapped."""
    for tensor in (*model.parameters(), *model.buffers()):
        if type(tensor.data) is Tensor and tensor.is_cpu and not tensor.untyped_storage().resizable():
            tensor.data = tensor.data.clone()


def _read(shards: Shards, name: str, module: Any, swiglu: SwiGLU, device: torch.device) -> Experts:
    if not (match := re.search(r"layers\.(\d+)\.", name)):
        raise ValueError(f"cannot tell which layer of a checkpoint {name} is")
    device = device if module.down_proj.is_meta else module.down_proj.device
    experts = read_experts(shards, int(match[1]), shared=False, swiglu=swiglu, device=device)
    expected = (*_sizes(module), module.has_bias)
    if (got := (experts.count, experts.hidden, experts.width, experts.down_bias is not None)) != expected:
        raise CheckpointError(f"{name} needs (experts, hidden, width, biases) = {expected}; {shards.path} has {got}")
    return experts


def _install(module: Any, experts: Experts, activations: str) -> None:
    if _is_sharded(module):
        # transformers sums the ranks' results only while the module has a sharded parameter, so leave a tiny one.
        from torch.distributed.tensor import DTensor, Shard

        mesh = module.down_proj.device_mesh
        module.sharded = nn.Parameter(DTensor.from_local(torch.zeros(1), mesh, [Shard(0)] * mesh.ndim), False)
    for name in ORIGINALS:
        if hasattr(module, name):
            delattr(module, name)
    module.add_module(SAVED, PackedExperts(experts, activations))
