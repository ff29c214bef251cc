"""`mxmoe.route` on a CPU, in one pass over each token's logits.

A key is an int64 that ranks as a float does, with the lower index first among equals and NaN before all. Keys are
distinct, so each pick is the highest key below the one before: a loop that LLVM turns into vector maxima.
"""

from typing import Any, NamedTuple

import torch
from numba import float32, int16, int32, int64
from numba.extending import register_jitable
from torch import Tensor

from mxmoe.cpu.arithmetic import LEAST_EXPONENT, exp
from mxmoe.cpu.callbacks import callback, helper, passing
from mxmoe.cpu.memory import array_at, clear
from mxmoe.cpu.threads import parallel_for
from mxmoe.cpu.vector import F32, Value, branch, emitted, loop
from mxmoe.formats import BLOCK, INFINITY_BITS
from mxmoe.layer import address_of
from mxmoe.routing import MAX_EXPERTS, Rule, empty_slots

LOGITS_PER_THREAD = 4096  # routing fewer takes less time than waking a thread
HIGHEST, LOWEST = 1 << 62, -(1 << 62)  # beyond every key
# A thread's scratch, by byte offset
LOGITS, SCORES, MERITS, KEYS, GROUP_KEYS, SCRATCH_BYTES = (size * MAX_EXPERTS for size in (0, 4, 8, 12, 20, 24))


class Batch(NamedTuple):
    """Tensors are given by address, with 0 for None."""

    logits: int
    bias: int  # fp32
    weights: int
    ids: int
    logit_bytes: int  # 2 for bf16, 4 for fp32
    experts: int
    # The rest is a `Rule`.
    top_k: int
    sigmoid: int
    renormalize: int
    groups: int
    top_groups: int
    scale: float
    shared: int


_pack_batch, _load_batch = passing(Batch)


@emitted
def _stack_scratch(anything: Value) -> Value:
    return anything.allocate(SCRATCH_BYTES)


@emitted
def _score(batch: Any, scratch: Value, top: Value) -> None:
    """The sigmoid of the logits, or exp(logit - top). Whole blocks are read and written."""
    for sigmoid in branch(batch.sigmoid > 0):
        with loop((batch.experts + (BLOCK - 1)) >> 5) as block:
            logits = (scratch + block * (4 * BLOCK)).load(F32, BLOCK, LOGITS)
            if sigmoid:
                scores = logits.like(1) / (exp(logits * -1) + 1)
            else:
                scores = logits.like(0).where(logits - top < LEAST_EXPONENT, exp(logits - top))
            (scratch + block * (4 * BLOCK)).store(scores, SCORES)


@register_jitable(_nrt=False, fastmath={"reassoc"})
def _sum(values: Any, count: int) -> Any:
    total = float32(0)
    for index in range(count):
        total += values[index]
    return total


@helper
def _make_keys(floats: int, count: int, keys: Any) -> None:
    bits = array_at(floats, int32)
    for index in range(count):
        size = min(bits[index] & 0x7FFFFFFF, INFINITY_BITS + 1)
        keys[index] = (-size if bits[index] < 0 and size <= INFINITY_BITS else size) * MAX_EXPERTS - index


@helper
def _index_of(key: int) -> int:
    return -key & (MAX_EXPERTS - 1)


@helper
def _best_below(bound: int, keys: Any, first: int, end: int) -> int:
    best = LOWEST
    for index in range(first, end):
        best = max(best, keys[index] if keys[index] < bound else LOWEST)
    return best


@helper
def _drop_weak_groups(batch: Batch, scratch: int, merits: Any, keys: Any) -> None:
    size, group_keys = batch.experts // batch.groups, array_at(scratch + GROUP_KEYS, int64)
    sums = array_at(scratch + LOGITS, float32)  # the logits have served
    for group in range(batch.groups):
        best = _best_below(HIGHEST, keys, group * size, (group + 1) * size)
        second = _best_below(best, keys, group * size, (group + 1) * size)
        sums[group] = merits[_index_of(best)] + merits[_index_of(second)]
    _make_keys(scratch + LOGITS, batch.groups, group_keys)
    weakest = HIGHEST
    for _ in range(batch.top_groups):
        weakest = _best_below(weakest, group_keys, 0, batch.groups)
    for group in range(batch.groups):
        if group_keys[group] < weakest:
            for index in range(group * size, (group + 1) * size):
                keys[index] = LOWEST


@helper
def _rank(batch: Batch, token: int, scratch: int) -> None:
    """Fill `scratch` with a token's scores, and with the keys by which its experts are picked."""
    count, keys = batch.experts, array_at(scratch + KEYS, int64)
    logits, scores = array_at(scratch + LOGITS, float32), array_at(scratch + SCORES, float32)
    row, bits = batch.logits + token * count * batch.logit_bytes, array_at(scratch + LOGITS, int32)
    for index in range(count):
        bits[index] = array_at(row, int32)[index] if batch.logit_bytes == 4 else array_at(row, int16)[index] << 16
    _make_keys(scratch + LOGITS, count, keys)  # logits rank as their scores do, and differ where those have saturated
    _score(batch, scratch, logits[_index_of(_best_below(HIGHEST, keys, 0, count))])
    if not batch.sigmoid:
        total = _sum(scores, count)
        for index in range(count):
            scores[index] /= total
    if batch.bias or batch.groups > 1:
        merits, bias = array_at(scratch + MERITS, float32), array_at(batch.bias, float32)
        for index in range(count):
            merits[index] = scores[index] + bias[index] if batch.bias else scores[index]
        _make_keys(scratch + MERITS, count, keys)
        if batch.groups > 1:
            _drop_weak_groups(batch, scratch, merits, keys)


@callback
def _route_tokens(first: int, end: int, address: int) -> None:
    batch, scratch = _load_batch(address), _stack_scratch(first)
    clear(scratch + LOGITS, (batch.experts + BLOCK - 1) // BLOCK * BLOCK * 4)
    scores, keys = array_at(scratch + SCORES, float32), array_at(scratch + KEYS, int64)
    for token in range(first, end):
        row = token * (batch.top_k + batch.shared) * 4
        weights, ids = array_at(batch.weights + row, float32), array_at(batch.ids + row, int32)
        _rank(batch, token, scratch)
        key = HIGHEST
        for place in range(batch.top_k):
            key = _best_below(key, keys, 0, batch.experts)
            weights[place], ids[place] = scores[_index_of(key)], _index_of(key)
        total = _sum(weights, batch.top_k) + float32(1e-20) if batch.renormalize else float32(1)
        for place in range(batch.top_k):
            weights[place] = weights[place] / total * batch.scale
        for extra in range(batch.shared):
            weights[batch.top_k + extra], ids[batch.top_k + extra] = 1, batch.experts + extra


def choose_on_cpu(logits: Tensor, bias: Tensor | None, rule: Rule) -> tuple[Tensor, Tensor]:
    weights, ids = empty_slots(logits, rule)
    logits = (logits.float() if logits.dtype is torch.float16 else logits).contiguous()
    bias = None if bias is None else bias.float().contiguous()
    addresses = [0 if tensor is None else address_of(tensor) for tensor in (logits, bias, weights, ids)]
    experts = logits.shape[-1]
    batch = _pack_batch(*addresses, logits.element_size(), experts, *rule)
    parallel_for(logits.numel() // experts, -(-LOGITS_PER_THREAD // experts), _route_tokens.address, batch)
    return weights, ids
