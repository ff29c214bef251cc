"""Fill a transformers model from an MXFP4 checkpoint, all but its routed experts, with transformers' own loader."""

import re
from typing import Any

import torch
from torch import Tensor
from transformers import GenerationConfig
from transformers.conversion_mapping import get_model_conversion_mapping
from transformers.core_model_loading import convert_and_load_state_dict_in_model
from transformers.modeling_utils import LoadStateDictConfig

from mxmoe.layouts import read_linear
from mxmoe.shards import CheckpointError, Shards


class _Lazy:
    """A tensor that the loader reads with `[...]` if the model has a place for it. MXFP4 comes out as exact floats."""

    def __init__(self, shards: Shards, name: str) -> None:
        self.shards, self.name = shards, name

    def __getitem__(self, _: Any) -> Tensor:
        stem, _, last = self.name.rpartition(".")
        if last == "weight" and (self.name not in self.shards or self.shards[self.name].itemsize == 1):
            return read_linear(self.shards, stem).floats()
        return self.shards[self.name].clone()


def load_all_but_experts(model: Any, shards: Shards, expert_keys: set[str], device: torch.device) -> None:
    names = (name.removesuffix("_packed") for name in shards if not re.search(r"\.experts\.|\.weight_scale$", name))
    state = {name: _Lazy(shards, name) for name in names}
    _rebuild_computed_buffers(model, device)
    config = LoadStateDictConfig(
        device_map={"": device},
        dtype=model.dtype,
        dtype_plan=model._get_dtype_plan(model.dtype),
        weight_mapping=get_model_conversion_mapping(model),  # type: ignore[arg-type]
    )
    report, _ = convert_and_load_state_dict_in_model(model, state, config)  # type: ignore[arg-type]
    model.tie_weights(missing_keys=report.missing_keys, recompute_mapping=False)
    if report.mismatched_keys:
        name, got, expected = min(report.mismatched_keys)
        raise CheckpointError(f"{name} must be {tuple(expected)}, but {shards.path} has {tuple(got)}")
    if missing := sorted(report.missing_keys - expert_keys):
        raise CheckpointError(f"{shards.path} lacks {len(missing)} of the model's tensors: {', '.join(missing[:5])}")
    if model.can_generate() and (shards.folder / "generation_config.json").exists():
        model.generation_config = GenerationConfig.from_pretrained(shards.folder)
    # What `save_pretrained` writes from now on is no longer in that quantiser's format.
    vars(model.config).pop("quantization_config", None)


def _rebuild_computed_buffers(model: Any, device: torch.device) -> None:
    """Buffers that no checkpoint holds, such as rotary frequencies. Initialising a meta parameter costs nothing."""
    buffers = list(model.named_non_persistent_buffers())
    for name, buffer in buffers:
        owner, _, attribute = name.rpartition(".")
        moved = torch.empty_like(buffer, device=device) if buffer.is_meta else buffer.to(device)
        setattr(model.get_submodule(owner), attribute, moved)
    if any(buffer.is_meta for _, buffer in buffers):
        model.initialize_weights()
