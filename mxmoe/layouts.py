"""Where each checkpoint format keeps a layer's experts. Every reader gives views of the files, in one form."""

import re
from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

from mxmoe.experts import GPT_OSS_SWIGLU, PLAIN_SWIGLU, SwiGLU
from mxmoe.formats import BLOCK, dequantize
from mxmoe.shards import CheckpointError, Shards
from mxmoe.state import SETTINGS, read_settings

SAVED = "mxfp4"  # the child of a patched model's experts module, and so the name under which it is saved


class Matrix(NamedTuple):
    """N outputs by K inputs, or a stack of such."""

    values: Tensor  # uint8 codes [..., N, K/2], or floats [..., N, K]
    scales: Tensor | None  # uint8 [..., N, K/32]; None for floats
    bias: Tensor | None = None  # [..., N]

    @property
    def shape(self) -> tuple[int, int]:
        return self.values.shape[-2], self.values.shape[-1] * (1 if self.scales is None else 2)

    def select(self, index: int | slice) -> "Matrix":
        """One matrix of a stack, or some rows of one matrix."""
        scales, bias = (None if part is None else part[index] for part in (self.scales, self.bias))
        return Matrix(self.values[index], scales, bias)

    def columns(self, start: int, stop: int) -> "Matrix":
        if self.scales is None:
            return self._replace(values=self.values[:, start:stop])
        return Matrix(self.values[:, start // 2 : stop // 2], self.scales[:, start // BLOCK : stop // BLOCK], self.bias)

    def floats(self) -> Tensor:
        """The same values: bf16 holds every MXFP4 value."""
        return self.values if self.scales is None else dequantize(self.values, self.scales).bfloat16()


class Expert(NamedTuple):
    name: str
    gate: Matrix
    up: Matrix
    down: Matrix


class Layer(NamedTuple):
    count: int  # type: ignore[assignment]
    routed: Callable[[int], Expert]  # opens only that expert's files
    shared: Callable[[], list[Expert]]
    shared_gate: str  # the tensor's name, if there is one
    swiglu: Callable[[], SwiGLU]


def _checked(name: str, values: Tensor, scales: Tensor | None, bias: Tensor | None) -> Matrix:
    if scales is None and values.is_floating_point() and values.itemsize > 1:
        return Matrix(values, None, bias)
    is_fp4 = values.dtype in (torch.uint8, torch.float4_e2m1fn_x2)
    if is_fp4 and scales is not None and scales.dtype == torch.float8_e4m3fn:
        raise CheckpointError(f"{name} is NVFP4 (FP8 scales for blocks of 16), and mxmoe reads only MXFP4")
    if not is_fp4 or scales is None or scales.dtype not in (torch.uint8, torch.float8_e8m0fnu):
        found = "no MX scales" if scales is None else f"{scales.dtype} scales"
        raise CheckpointError(f"{name} is not MXFP4: it has {values.dtype} values and {found}")
    if values.ndim < 2 or values.shape != (*scales.shape[:-1], scales.shape[-1] * BLOCK // 2):
        raise CheckpointError(
            f"{name} is not MXFP4: expected 16 bytes for each scale, "
            f"got values {tuple(values.shape)} and scales {tuple(scales.shape)}"
        )
    if bias is not None and bias.shape != values.shape[:-1]:
        raise CheckpointError(f"the bias of {name} must be {tuple(values.shape[:-1])}, got {tuple(bias.shape)}")
    return Matrix(values.view(torch.uint8), scales.view(torch.uint8), bias)


def read_linear(shards: Shards, name: str) -> Matrix:
    """A linear layer as Quark or compressed-tensors writes it, quantised or not."""
    values = f"{name}.weight_packed" if f"{name}.weight_packed" in shards else f"{name}.weight"
    return _checked(values, shards[values], shards.optional(f"{name}.weight_scale"), shards.optional(f"{name}.bias"))


def _halves(name: str, gate_up: Matrix, down: Matrix) -> Expert:
    width = gate_up.shape[0] // 2
    return Expert(name, gate_up.select(slice(width)), gate_up.select(slice(width, None)), down)


def _separate(shards: Shards, prefix: str, count: int) -> Layer:
    """Quark and compressed-tensors: three linear layers for each expert."""

    def read(name: str) -> Expert:
        mixtral = f"{name}.w1.weight" in shards or f"{name}.w1.weight_packed" in shards
        parts = ("w1", "w3", "w2") if mixtral else ("gate_proj", "up_proj", "down_proj")
        return Expert(name, *(read_linear(shards, f"{name}.{part}") for part in parts))

    def shared() -> list[Expert]:
        names = f"{prefix}.shared_experts", f"{prefix}.shared_expert"
        return [read(name) for name in names if any(key.startswith(f"{name}.") for key in shards)]

    def swiglu() -> SwiGLU:
        config = shards.config()
        unusual = {key: value for key, value in config.items() if key.startswith("swiglu") and value}
        if config.get("hidden_act", "silu") not in ("silu", "swish"):
            unusual["hidden_act"] = config["hidden_act"]
        if unusual:
            raise CheckpointError(f"{shards.folder / 'config.json'} sets {unusual}: pass swiglu= if one matches it")
        return PLAIN_SWIGLU

    return Layer(count, lambda e: read(f"{prefix}.experts.{e}"), shared, f"{prefix}.shared_expert_gate.weight", swiglu)


def _gpt_oss(shards: Shards, prefix: str, names: tuple[str, str], suffixes: tuple[str, str, str]) -> Layer:
    """All experts in one tensor, as [E, N, K/32, 16]. Gate and up rows alternate."""

    def read(name: str) -> Matrix:
        blocks, scales, bias = (f"{prefix}.{name}{suffix}" for suffix in suffixes)
        if shards[blocks].ndim != 4:
            raise CheckpointError(f"{blocks} must be [E, N, K/32, 16], got {tuple(shards[blocks].shape)}")
        return _checked(blocks, shards[blocks].flatten(2), shards[scales], shards[bias])

    def routed(e: int) -> Expert:
        both = gate_up.select(e)
        return Expert(prefix, both.select(slice(0, None, 2)), both.select(slice(1, None, 2)), down.select(e))

    def swiglu() -> SwiGLU:
        return GPT_OSS_SWIGLU._replace(limit=shards.config().get("swiglu_limit", GPT_OSS_SWIGLU.limit))

    gate_up, down = map(read, names)
    if len(gate_up.values) != len(down.values):
        raise CheckpointError(f"{prefix} has {len(gate_up.values)} gate/up matrices and {len(down.values)} down")
    return Layer(len(down.values), routed, list, "", swiglu)


def _saved(shards: Shards, prefix: str) -> Layer:
    """What `save_pretrained` writes for a patched model: `mxmoe.state`, with no shared experts."""
    _, swiglu = read_settings({name: shards[f"{prefix}.{name}"] for name in SETTINGS})
    gate_up, down = (
        _checked(name, shards[name], shards[f"{name}_scale"], shards.optional(f"{name}_bias"))
        for name in (f"{prefix}.gate_up", f"{prefix}.down")
    )
    beside = _separate(shards, prefix.removesuffix(f".experts.{SAVED}"), len(down.values))
    return beside._replace(routed=lambda e: _halves(prefix, gate_up.select(e), down.select(e)), swiglu=lambda: swiglu)


def find_prefix(shards: Shards, layer: int | str) -> str:
    """The name of the MoE block of a layer, such as `model.layers.3.mlp`."""
    pattern = re.compile(r"((?:.*\.)?(?:layers|block)\.(\d+)\.[^.]+)\.(?:experts\.|mlp1_)")
    blocks = {match[1]: int(match[2]) for match in map(pattern.match, shards) if match}
    # A multi-token-prediction head numbers its layers from 0 again.
    found = [name for name, number in blocks.items() if layer == name or (layer == number and "mtp" not in name)]
    if len(found) > 1:
        raise CheckpointError(f"layer {layer} is ambiguous in {shards.path}: pass one of {', '.join(found)}")
    if not found:
        known = ", ".join(map(str, sorted(set(blocks.values())))) or "none"
        raise CheckpointError(f"{shards.path} has no experts in layer {layer!r}; layers with experts: {known}")
    return found[0]


def open_layer(shards: Shards, layer: int | str) -> Layer:
    prefix = find_prefix(shards, layer)
    if f"{prefix}.experts.gate_up_proj_blocks" in shards:
        return _gpt_oss(shards, f"{prefix}.experts", ("gate_up_proj", "down_proj"), ("_blocks", "_scales", "_bias"))
    if f"{prefix}.mlp1_weight.blocks" in shards:
        return _gpt_oss(shards, prefix, ("mlp1", "mlp2"), ("_weight.blocks", "_weight.scales", "_bias"))
    if f"{prefix}.experts.{SAVED}.format" in shards:
        return _saved(shards, f"{prefix}.experts.{SAVED}")
    pattern = re.compile(re.escape(prefix) + r"\.experts\.(\d+)\.")
    if numbers := [int(match[1]) for match in map(pattern.match, shards) if match]:
        return _separate(shards, prefix, max(numbers) + 1)
    raise CheckpointError(
        f"{prefix} in {shards.path} is in no MXFP4 layout that mxmoe reads (Quark, compressed-tensors, gpt-oss). "
        "For float experts, use Experts.quantize, or patch the loaded model"
    )
