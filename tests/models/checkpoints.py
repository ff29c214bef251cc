"""Writers of small checkpoints in each format."""

import json

import torch
from safetensors.torch import save_file

PREFIX = "model.layers.1.mlp"


def linear(name, codes, scales, style):
    if style == "mx_dtypes":
        codes, scales = codes.view(torch.float4_e2m1fn_x2), scales.view(torch.float8_e8m0fnu)
    return {f"{name}.{'weight_packed' if style == 'compressed' else 'weight'}": codes, f"{name}.weight_scale": scales}


def separate_expert(name, gate_up, gate_up_scale, down, down_scale, style="quark"):
    parts = ("w1", "w3", "w2") if style == "mixtral" else ("gate_proj", "up_proj", "down_proj")
    matrices = *zip(gate_up.chunk(2), gate_up_scale.chunk(2), strict=True), (down, down_scale)
    tensors = {}
    for part, matrix in zip(parts, matrices, strict=True):
        tensors |= linear(f"{name}.{part}", *matrix, style)
    return tensors


def separate(raw, style="quark", prefix=PREFIX):
    tensors = {}
    for e, expert in enumerate(zip(*raw, strict=True)):
        tensors |= separate_expert(f"{prefix}.experts.{e}", *expert, style)
    return tensors


def gpt_oss(raw, biases, prefix=PREFIX, original=False):
    def alternate(tensor):
        return torch.stack(tensor.chunk(2, 1), 2).flatten(1, 2)

    names = [f"{prefix}.experts.{m}_proj_{part}" for m in ("gate_up", "down") for part in ("blocks", "scales", "bias")]
    if original:
        names = [f"block.1.mlp.mlp{m}_{part}" for m in (1, 2) for part in ("weight.blocks", "weight.scales", "bias")]
    gate_up, down = (codes.unflatten(2, (-1, 16)) for codes in raw[::2])
    return dict(zip(names, (*map(alternate, (gate_up, raw[1], biases[0])), down, raw[3], biases[1]), strict=True))


def write(folder, tensors, shards=3, index=True, config=None):
    """Runs of neighbouring tensors go to one shard. Returns the folder."""
    folder.mkdir(exist_ok=True)
    files = {
        name: f"model-{i * shards // len(tensors) + 1:05}-of-{shards:05}.safetensors" for i, name in enumerate(tensors)
    }
    for file in set(files.values()):
        save_file({name: tensors[name].contiguous().clone() for name in files if files[name] == file}, folder / file)
    if index:
        (folder / "model.safetensors.index.json").write_text(json.dumps({"metadata": {}, "weight_map": files}))
    if config:
        (folder / "config.json").write_text(json.dumps(config))
    return folder
