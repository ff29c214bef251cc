"""The shared experts' slots on a GPU, in one launch where torch takes seven."""

from functools import cache

import torch
import triton
import triton.language as tl
from torch import Tensor

from mxmoe.gpu.launch import Kernel
from mxmoe.layer import aligned

PROGRAM_SLOTS = 256


@triton.jit
def append_slots(
    weights: tl.tensor,
    ids: tl.tensor,
    all_weights: tl.tensor,
    all_ids: tl.tensor,
    tokens: tl.tensor,
    top_k: tl.tensor,
    routed: tl.tensor,
    shared: tl.tensor,
    SLOTS: tl.constexpr,
) -> None:
    slot = tl.program_id(0).to(tl.int64) * SLOTS + tl.arange(0, SLOTS)
    token, choice = slot // (top_k + shared), slot % (top_k + shared)
    at, given = token * top_k + choice, (token < tokens) & (choice < top_k)
    chosen = tl.load(ids + at, given)
    tl.store(
        all_ids + slot, tl.where(given, tl.where(chosen < routed, chosen, -1), routed + choice - top_k), token < tokens
    )
    tl.store(all_weights + slot, tl.load(weights + at, given, 1.0).to(tl.float32), token < tokens)


@cache
def slots_kernel(*variant: object) -> Kernel:
    return Kernel(append_slots, {"SLOTS": PROGRAM_SLOTS})


def with_shared_slots(weights: Tensor, ids: Tensor, routed: int, shared: int) -> tuple[Tensor, Tensor]:
    weights, ids = aligned(weights), aligned(ids)
    *leading, top_k = ids.shape
    all_ids = ids.new_empty(*leading, top_k + shared)
    all_weights = torch.empty_like(all_ids, dtype=torch.float32)
    arguments = weights, ids, all_weights, all_ids, ids.numel() // top_k, top_k, routed, shared
    with torch.cuda.device_of(ids):
        slots_kernel(weights.dtype, ids.dtype, ids.device)(-(-all_ids.numel() // PROGRAM_SLOTS), arguments)
    return all_weights, all_ids
