"""`mxmoe.route` and `mxmoe.sort_tokens` on a GPU, each in one launch.

One block routes one token, whose logits sit in registers as a [groups, group size] tile. Floats are compared as integer
keys of the same order. So each pick is two of the warp's one-instruction integer reductions, and NaN sorts first.
"""

from functools import cache

import torch
import triton
import triton.language as tl
from torch import Tensor

from mxmoe.gpu.launch import Kernel
from mxmoe.gpu.sort import sort_expert
from mxmoe.layer import aligned
from mxmoe.routing import Rule, SortedSlots, empty_slots

HIGHEST = tl.constexpr(0x7FFFFFFF)  # the key of NaN
TAKEN = tl.constexpr(-0x7FFFFFFF)  # below the key of -inf


@triton.jit
def _key(value: tl.tensor) -> tl.tensor:
    bits = value.to(tl.int32, bitcast=True)
    return tl.where(value != value, HIGHEST, tl.where(bits < 0, -(bits & HIGHEST), bits))


@triton.jit
def _places(keys: tl.tensor, index: tl.tensor, COUNT: tl.constexpr) -> tl.tensor:
    """The place of each of the COUNT highest keys, the lower index first among equals, and COUNT for the rest."""
    places = tl.full(keys.shape, COUNT, tl.int32)
    for place in range(COUNT):
        first = tl.min(tl.where(keys == tl.max(keys), index, HIGHEST))
        places = tl.where(index == first, place, places)
        keys = tl.where(index == first, TAKEN, keys)
    return places


@triton.jit
def _two_best(merit: tl.tensor, keys: tl.tensor, member: tl.tensor) -> tl.tensor:
    """The sum of each row's two highest."""
    first = tl.min(tl.where(keys == tl.max(keys, 1)[:, None], member, HIGHEST), 1)[:, None]
    keys = tl.where(member == first, TAKEN, keys)
    second = tl.min(tl.where(keys == tl.max(keys, 1)[:, None], member, HIGHEST), 1)[:, None]
    return tl.sum(tl.where((member == first) | (member == second), merit, 0.0), 1)


@triton.jit
def mxmoe_route(
    logits_ptr: tl.tensor,
    bias_ptr: tl.tensor,
    weights_ptr: tl.tensor,
    ids_ptr: tl.tensor,
    scale: tl.tensor,
    TOP_K: tl.constexpr,
    SIGMOID: tl.constexpr,
    RENORMALIZE: tl.constexpr,
    GROUPS: tl.constexpr,
    TOP_GROUPS: tl.constexpr,
    SHARED: tl.constexpr,
    BIAS: tl.constexpr,
    SIZE: tl.constexpr,
    TILE_GROUPS: tl.constexpr,
    TILE_SIZE: tl.constexpr,
) -> None:
    token = tl.program_id(0).to(tl.int64)
    group, member = tl.arange(0, TILE_GROUPS), tl.arange(0, TILE_SIZE)[None, :]
    real = (group < GROUPS)[:, None] & (member < SIZE)
    expert = tl.where(real, group[:, None] * SIZE + member, -1)
    logits = tl.load(logits_ptr + token * (GROUPS * SIZE) + expert, real, float("-inf")).to(tl.float32)
    if SIGMOID:
        scores = tl.sigmoid(logits)
    else:
        scores = tl.exp(logits - tl.max(logits))
        scores /= tl.sum(scores)

    merit = scores if GROUPS > 1 else logits
    if BIAS:
        merit = scores + tl.load(bias_ptr + expert, real, 0.0).to(tl.float32)
    keys = tl.where(real, _key(merit), TAKEN)
    if GROUPS > 1:
        group_keys = tl.where(group < GROUPS, _key(_two_best(merit, keys, member)), TAKEN)
        keys = tl.where((_places(group_keys, group, TOP_GROUPS) < TOP_GROUPS)[:, None], keys, TAKEN)
    places = _places(keys, expert, TOP_K)

    chosen = places < TOP_K
    if RENORMALIZE:
        scores /= tl.sum(tl.where(chosen, scores, 0.0)) + 1e-20
    row = token * (TOP_K + SHARED)
    tl.store(weights_ptr + row + places, scores * scale, chosen)
    tl.store(ids_ptr + row + places, expert, chosen)
    for extra in tl.static_range(SHARED):
        tl.store(weights_ptr + row + TOP_K + extra, 1.0)
        tl.store(ids_ptr + row + TOP_K + extra, GROUPS * SIZE + extra)


@triton.jit
def mxmoe_sort(
    ids: tl.tensor, count: tl.tensor, slot_of_row: tl.tensor, offsets: tl.tensor, LANES: tl.constexpr
) -> None:
    sort_expert(tl.program_id(0), ids, count, slot_of_row, offsets, LANES, True)


@cache
def route_kernel(experts: int, rule: Rule, bias: torch.dtype | None, *variant: object) -> Kernel:
    """One warp while a thread holds at most 16 logits. `variant` is whatever else needs a compilation of its own."""
    size = experts // rule.groups
    tile = triton.next_power_of_2(rule.groups), triton.next_power_of_2(size)
    constants = {name.upper(): value for name, value in rule._asdict().items()}
    constants |= {"BIAS": bias is not None, "SIZE": size, "TILE_GROUPS": tile[0], "TILE_SIZE": tile[1]}
    del constants["SCALE"]
    return Kernel(mxmoe_route, constants, num_warps=min(max(tile[0] * tile[1] // 512, 1), 16))


@cache
def sort_kernel(warps: int, *variant: object) -> Kernel:
    return Kernel(mxmoe_sort, {"LANES": 32 * warps}, num_warps=warps)


def choose_experts(logits: Tensor, bias: Tensor | None, rule: Rule) -> tuple[Tensor, Tensor]:
    weights, ids = empty_slots(logits, rule)
    experts = logits.shape[-1]
    if tokens := logits.numel() // experts:
        kernel = route_kernel(experts, rule, None if bias is None else bias.dtype, logits.dtype, logits.device)
        with torch.cuda.device_of(logits):
            kernel(tokens, (aligned(logits), weights if bias is None else aligned(bias), weights, ids, rule.scale))
    return weights, ids


def sort_slots(ids: Tensor, experts: int) -> SortedSlots:
    count = ids.numel()
    result = SortedSlots(*(ids.new_empty(size, dtype=torch.int32) for size in (count, experts + 1)))
    with torch.cuda.device_of(ids):
        sort_kernel(1 if count <= 512 else 16, ids.dtype, ids.device)(experts, (aligned(ids), count, *result))
    return result
