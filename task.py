"""The `amd-moe-mxfp4` problem's input: one MoE layer with MXFP4 weights, raw and shuffled, and its routed tokens."""

from typing import TypedDict

import torch
from torch import Tensor

from mxmoe.formats import BLOCK, CONTEST_WEIGHTS, quantize
from mxmoe.shuffle import round_up, shuffle_codes, shuffle_scales

# M tokens, E experts (shared ones last), k slots a token, H = d_hidden_pad, I = d_expert_pad.
input_t = tuple[
    Tensor,  # hidden_states                  bf16 [M, d_hidden]
    Tensor,  # gate_up_weight                 float4_e2m1fn_x2 [E, 2I, H/2], gate rows first
    Tensor,  # down_weight                    float4_e2m1fn_x2 [E, H, I/2]
    Tensor,  # gate_up_weight_scale           float8_e8m0fnu [E*2I, H/32]
    Tensor,  # down_weight_scale              float8_e8m0fnu [E*H, I/32]
    Tensor,  # gate_up_weight_shuffled        the same four, shuffled
    Tensor,  # down_weight_shuffled
    Tensor,  # gate_up_weight_scale_shuffled
    Tensor,  # down_weight_scale_shuffled
    Tensor,  # topk_weights                   fp32 [M, k]
    Tensor,  # topk_ids                       int32 [M, k]
    dict[str, int],  # config
]
output_t = Tensor  # bf16 [M, d_hidden]


class TestSpec(TypedDict):
    dhidden: int
    dexpert: int
    nroutedexperts: int
    nexpertspertoken: int
    nsharedexperts: int
    bs: int
    seed: int


def generate_input(
    dhidden: int,
    dexpert: int,
    nroutedexperts: int,
    nexpertspertoken: int,
    nsharedexperts: int,
    bs: int,
    seed: int,
    device: torch.device | str | None = None,
) -> input_t:
    """Random inputs on `device`: by default the GPU where there is one. A seed gives other values on another device."""
    if min(dhidden, dexpert) <= 0 or dhidden % BLOCK or dexpert % BLOCK:
        raise ValueError(f"dhidden and dexpert must be positive multiples of {BLOCK}, got {dhidden} and {dexpert}")
    if not 0 < nexpertspertoken <= nroutedexperts:
        raise ValueError(f"nexpertspertoken must be 1 to nroutedexperts ({nroutedexperts}), got {nexpertspertoken}")
    device = torch.device(device or ("cuda" if torch.cuda.is_available() else "cpu"))
    rng = torch.Generator(device).manual_seed(seed)
    experts = nroutedexperts + nsharedexperts

    hidden_states = torch.randn(bs, dhidden, generator=rng, device=device, dtype=torch.bfloat16)
    router = torch.randn(nroutedexperts, dhidden, generator=rng, device=device) / dhidden**0.5
    weights, ids = (hidden_states.float() @ router.T).softmax(-1).topk(nexpertspertoken)
    shared = torch.arange(nroutedexperts, experts, device=device).expand(bs, -1)
    weights = torch.cat([weights, torch.ones_like(shared, dtype=torch.float32)], 1)
    ids = torch.cat([ids, shared], 1).int()

    gate_up, gate_up_scale = _random_matrices(2 * experts, dexpert, dhidden, rng)
    down, down_scale = _random_matrices(experts, dhidden, dexpert, rng)
    config = {
        "d_hidden": dhidden,
        "d_expert": dexpert,
        "d_hidden_pad": round_up(dhidden),
        "d_expert_pad": round_up(dexpert),
        "n_routed_experts": nroutedexperts,
        "n_shared_experts": nsharedexperts,
        "n_experts_per_token": nexpertspertoken,
        "total_top_k": nexpertspertoken + nsharedexperts,
        "bs": bs,
    }
    gate_up = gate_up.view(experts, -1, gate_up.shape[-1])
    return assemble_input(hidden_states, gate_up, down, gate_up_scale, down_scale, weights, ids, config)


def assemble_input(
    hidden_states: Tensor,
    gate_up: Tensor,
    down: Tensor,
    gate_up_scale: Tensor,
    down_scale: Tensor,
    topk_weights: Tensor,
    topk_ids: Tensor,
    config: dict[str, int],
) -> input_t:
    """The 12-tuple, from its raw and padded parts as uint8 or MX dtypes."""
    gate_up, down = (codes.view(torch.float4_e2m1fn_x2) for codes in (gate_up, down))
    gate_up_scale, down_scale = (s.view(torch.float8_e8m0fnu).flatten(0, -2) for s in (gate_up_scale, down_scale))
    raw = gate_up, down, gate_up_scale, down_scale
    shuffled = shuffle_codes(gate_up), shuffle_codes(down), shuffle_scales(gate_up_scale), shuffle_scales(down_scale)
    for codes in shuffled[:2]:
        vars(codes)["is_shuffled"] = True  # aiter picks its kernel by this attribute
    return hidden_states, *raw, *shuffled, topk_weights, topk_ids, config


def _random_matrices(count: int, rows: int, columns: int, rng: torch.Generator) -> tuple[Tensor, Tensor]:
    """Codes and scales of `count` matrices, normal over the root of `columns`, padded with zeros."""
    shape = count, round_up(rows), round_up(columns) // BLOCK
    codes = torch.zeros(*shape[:2], shape[2] * 16, dtype=torch.uint8, device=rng.device)
    scales = torch.zeros(shape, dtype=torch.uint8, device=rng.device)
    # Pieces stay in a CPU's cache, and are large enough on a GPU to hide the launches.
    piece_rows = max(1, (1 << 18 if rng.device.type == "cpu" else 1 << 26) // columns)
    together = max(1, piece_rows // rows)
    for first in range(0, count, together):
        for top in range(0, rows, piece_rows):
            piece = slice(first, first + together), slice(top, min(top + piece_rows, rows))
            piece_codes, piece_scales = codes[piece][..., : columns // 2], scales[piece][..., : columns // BLOCK]
            values = torch.empty(*piece_codes.shape[:2], columns, dtype=torch.float32, device=rng.device)
            values = values.normal_(std=columns**-0.5, generator=rng).bfloat16()
            piece_codes[:], piece_scales[:] = quantize(values, CONTEST_WEIGHTS)
    return codes, scales
