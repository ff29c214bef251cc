"""aiter's MoE functions, with its signatures and its pitfalls.

Calls are bound to the recorded signatures of the commit that STANDIN_COMMIT names. Results are computed from the
tensors given, read as aiter's kernels read them, so a wrong layout, block or quantiser gives wrong numbers.
"""

import inspect
import json
import os
from functools import partial
from pathlib import Path
from types import SimpleNamespace

import torch

from aiter import ActivationType, QuantType
from mxmoe.formats import dequantize, quantize, round_trip
from mxmoe.shuffle import unshuffle_codes, unshuffle_scales

SIGNATURES = json.loads((Path(__file__).parents[3] / "golden" / "aiter_signatures.json").read_text())
FP4 = torch.float4_e2m1fn_x2
TUNED = {(2**n, 7168, 256, 257, 9): 32 for n in range(11)}  # tokens, hidden, width, experts, top-k: the tile
calls = []


def recorded(function):
    """The function gets its bound arguments as one namespace."""

    def call(*args, **kwargs):
        parameters = [
            inspect.Parameter(
                p["name"],
                getattr(inspect.Parameter, p["kind"]),
                default=inspect.Parameter.empty if p["required"] else eval(p["default"]),
            )
            for p in SIGNATURES[os.environ.get("STANDIN_COMMIT", "pinned")]["functions"][function.__name__]
        ]
        bound = inspect.Signature(parameters).bind(*args, **kwargs)
        bound.apply_defaults()
        calls.append((function.__name__, SimpleNamespace(**bound.arguments)))
        return function(calls[-1][1])

    return call


def get_padded_M(M):
    return 1 << (M - 1).bit_length() if M < 1024 else 1024


def get_2stage_cfgs(
    token,
    model_dim,
    inter_dim,
    expert,
    topk,
    dtype,
    q_dtype_a,
    q_dtype_w,
    q_type,
    use_g1u1,
    activation,
    doweight_stage1,
    hidden_pad,
    intermediate_pad,
    is_shuffled=True,
):
    kind = (dtype, q_dtype_a, q_dtype_w, q_type, use_g1u1, activation, doweight_stage1)
    is_ours = kind == (torch.bfloat16, FP4, FP4, QuantType.per_1x32, True, ActivationType.Silu, False)
    is_bypassed = int(os.environ.get("AITER_BYPASS_TUNE_CONFIG", "0"))
    tile = TUNED.get((token, model_dim, inter_dim, expert, topk)) if is_ours and not is_bypassed else None
    stage = partial(_experts, kernelName=f"moe_ck2stages_{tile}" if tile else "")
    return SimpleNamespace(stage1=stage, stage2=stage, block_m=tile or 64, ksplit=0, run_1stage=False)


@recorded
def moe_sorting(a):
    assert a.dispatch_policy in (0, 1, 2)
    return _sort(a.topk_ids, a.topk_weights, a.num_experts, a.model_dim, a.moebuf_dtype, a.block_size)


@recorded
def fused_moe(a):
    (tokens, topk), (count, hidden, half_width) = a.topk_ids.shape, a.w2.shape
    sizes = get_padded_M(tokens), hidden, 2 * half_width, count, topk
    kind = a.hidden_states.dtype, FP4, a.w1.dtype, a.quant_type, True, a.activation, a.doweight_stage1
    plan = get_2stage_cfgs(*sizes, *kind, a.hidden_pad, a.intermediate_pad)
    block = a.block_size_M or plan.block_m
    assert block in (32, 64, 128)
    slots = _sort(a.topk_ids, a.topk_weight, count, hidden, a.hidden_states.dtype, block)
    tile = plan.block_m if plan.stage1.keywords["kernelName"] else block
    return _experts(a, round_trip(a.hidden_states, "contest"), slots, tile, getattr(a.w1, "is_shuffled", False))


@recorded
def fused_moe_1stage(a):
    assert a.isG1U1 is True and a.kernelName == "" and not getattr(a, "xbf16", False)
    if a.hidden_states.dtype == a.q_dtype_a:
        assert a.q_dtype_a == FP4 and a.a1_scale.dtype == torch.float8_e8m0fnu and a.a1_scale.ndim == 2
        x = dequantize(a.hidden_states, a.a1_scale[: len(a.hidden_states)])
    else:
        x = dequantize(*quantize(a.hidden_states, "contest-weights"))  # the rule of aiter's HIP quantiser
    slots = a.sorted_ids, a.sorted_weights, a.sorted_expert_ids, a.num_valid_ids, a.moe_buf
    assert int(a.sorted_ids.max()) >> 24 == a.topk
    return _experts(a, x, slots, tile=32, is_shuffled=True)


def _sort(ids, weights, count, hidden, dtype, block):
    tokens, topk = ids.shape
    sorted_ids, sorted_weights, expert_of_block = [], [], []
    for expert in range(count):
        token, slot = (ids == expert).nonzero().T
        filler = -len(token) % block
        sorted_ids += (token | slot << 24).tolist() + [tokens | topk << 24] * filler
        sorted_weights += weights[token, slot].tolist() + [0.0] * filler
        expert_of_block += [expert] * ((len(token) + filler) // block)
    ints = partial(torch.tensor, dtype=torch.int32, device=ids.device)
    out = torch.zeros(tokens, hidden, dtype=dtype, device=ids.device)
    valid = ints([len(sorted_ids), tokens])
    sorted_weights = torch.tensor(sorted_weights, device=ids.device)
    return ints([*sorted_ids, tokens | topk << 24]), sorted_weights, ints(expert_of_block), valid, out


def _matrix(codes, scales, expert, is_shuffled):
    rows = codes.shape[1]
    codes, scales = codes.view(torch.uint8)[expert], scales.view(torch.uint8)[expert * rows : (expert + 1) * rows]
    return dequantize(unshuffle_codes(codes) if is_shuffled else codes, unshuffle_scales(scales))


def _experts(a, x, slots, tile, is_shuffled):
    """Like a kernel, it takes `tile` rows at a time, whichever block they were sorted with."""
    assert a.quant_type is QuantType.per_1x32 and a.w1.dtype == a.w2.dtype == FP4
    sorted_ids, sorted_weights, expert_of_block, valid, out = slots
    activation = torch.nn.functional.silu if a.activation is ActivationType.Silu else torch.nn.functional.gelu
    total = torch.zeros_like(out, dtype=torch.float32)
    for top, expert in zip(range(0, int(valid[0]), tile), expert_of_block.tolist(), strict=False):
        rows = slice(top, min(top + tile, int(valid[0])))
        token = sorted_ids[rows].long() & 0xFFFFFF
        token, weight = token[token < len(x)], sorted_weights[rows][token < len(x)]
        gate, up = (x[token].double() @ _matrix(a.w1, a.w1_scale, expert, is_shuffled).double().T).float().chunk(2, 1)
        if len(token):
            h = round_trip((activation(gate) * up).bfloat16(), "contest")
            total.index_add_(0, token, h @ _matrix(a.w2, a.w2_scale, expert, is_shuffled).T * weight[:, None])
    return out.copy_(total)
