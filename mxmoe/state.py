"""`Experts` as named tensors, for state dicts and files: in row order and unpadded, whatever the kernels prefer."""

from collections.abc import Mapping

import torch
from torch import Tensor

from mxmoe.experts import Dense, Experts, SwiGLU

FORMAT = 1
MATRICES = ("gate_up", "gate_up_scale", "down", "down_scale")
EXTRAS = ("gate_up_bias", "down_bias", "dense_gate_up", "dense_down", "shared_gate")  # each only where there is one
SETTINGS = ("format", "shared", "swiglu")


def extras(experts: Experts) -> dict[str, Tensor | None]:
    values = experts.gate_up_bias, experts.down_bias, *(experts.dense or (None, None)), experts.shared_gate
    return dict(zip(EXTRAS, values, strict=True))


def to_state(experts: Experts) -> dict[str, Tensor]:
    state = dict(zip(MATRICES, experts.to_mxfp4(), strict=True))
    state |= {name: tensor for name, tensor in extras(experts).items() if tensor is not None}
    return state | {
        "format": torch.tensor(FORMAT, device="cpu"),
        "shared": torch.tensor(experts.shared, device="cpu"),
        "swiglu": torch.tensor(experts.swiglu, dtype=torch.float64, device="cpu"),
    }


def read_settings(state: Mapping[str, Tensor]) -> tuple[int, SwiGLU]:
    """The count of packed shared experts, and the activation."""
    if (version := int(state["format"])) != FORMAT:
        raise ValueError(f"these experts were saved in format {version}, and this release reads {FORMAT}")
    return int(state["shared"]), SwiGLU(*state["swiglu"].tolist())


def from_state(state: Mapping[str, Tensor]) -> Experts:
    shared, swiglu = read_settings(state)
    gate_up_bias, down_bias, _, _, gate = map(state.get, EXTRAS)
    matrices = (state[name] for name in MATRICES)
    experts = Experts.from_mxfp4(*matrices, gate_up_bias=gate_up_bias, down_bias=down_bias, swiglu=swiglu)
    dense = Dense(state["dense_gate_up"], state["dense_down"]) if "dense_down" in state else None
    return experts.with_shared(shared, dense=dense, gate=gate)
