"""From a router's logits to each token's experts, and from those to each expert's tokens."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from mxmoe.layer import FLOATS, INTEGERS, refuse_gradients

MAX_EXPERTS = 8192  # a GPU holds one token's logits in the registers of one block
COUNTING_SORT_WORK = 2**24  # slots times experts. Past it, an H100 is faster with torch's radix sort.


class Rule(NamedTuple):
    """The arguments of `route`, checked."""

    top_k: int
    sigmoid: bool
    renormalize: bool
    groups: int
    top_groups: int
    scale: float
    shared: int


def route(
    logits: Tensor,
    top_k: int,
    *,
    scoring: str = "softmax",
    renormalize: bool = False,
    correction_bias: Tensor | None = None,
    groups: int = 1,
    top_groups: int | None = None,
    scale: float = 1.0,
    shared: int = 0,
) -> tuple[Tensor, Tensor]:
    """Each token's best experts by `logits` [..., E], best first: fp32 weights and int32 ids, [..., top_k + shared].

    Scores are the softmax or the sigmoid of the logits. Experts rank by score plus `correction_bias` [E], within the
    `top_groups` of `groups` whose two best sum highest; a tie goes to the lower id. A weight is the bare score, over
    the sum of the chosen ones if `renormalize`, times `scale`. `shared` more slots name experts E, E+1... at weight 1.
    """
    if scoring not in ("softmax", "sigmoid"):
        raise ValueError(f"scoring must be 'softmax' or 'sigmoid', got {scoring!r}")
    if top_groups is None and groups != 1:
        raise ValueError(f"groups={groups} needs top_groups, the number of groups that a token may use")
    top_groups = 1 if top_groups is None else top_groups
    rule = Rule(top_k, scoring == "sigmoid", bool(renormalize), groups, top_groups, float(scale), shared)
    _check(logits, correction_bias, rule)
    if torch.compiler.is_compiling():
        return _operator(logits, correction_bias, *rule)
    return _choose(logits, correction_bias, rule)


def _check(logits: Tensor, bias: Tensor | None, rule: Rule) -> None:
    if logits.dtype not in FLOATS or (bias is not None and bias.dtype not in FLOATS):
        got = logits.dtype if bias is None else f"{logits.dtype} and {bias.dtype}"
        raise TypeError(f"logits and correction_bias must be bfloat16, float16 or float32, got {got}")
    count = logits.shape[-1] if logits.ndim else 0
    if not 0 < count <= MAX_EXPERTS:
        raise ValueError(f"logits must be [..., E] with E from 1 to {MAX_EXPERTS}, got {tuple(logits.shape)}")
    if bias is not None and (bias.shape != (count,) or bias.device != logits.device):
        raise ValueError(
            f"correction_bias must be ({count},) on {logits.device}, got {tuple(bias.shape)} on {bias.device}"
        )
    if rule.groups != 1 and (not 0 < rule.groups <= count // 2 or count % rule.groups):
        raise ValueError(f"groups must split {count} experts into equal groups of two or more, got {rule.groups}")
    if not 0 < rule.top_groups <= rule.groups:
        raise ValueError(f"top_groups must be 1 to {rule.groups}, got {rule.top_groups}")
    choices = count // rule.groups * rule.top_groups
    if not 0 < rule.top_k <= choices:
        raise ValueError(f"top_k must be 1 to {choices}, got {rule.top_k}")
    if rule.shared < 0:
        raise ValueError(f"shared must be 0 or more, got {rule.shared}")
    if logits.requires_grad:
        refuse_gradients("logits")


def _choose(logits: Tensor, bias: Tensor | None, rule: Rule) -> tuple[Tensor, Tensor]:
    if logits.is_cuda:
        from mxmoe.gpu.topk import choose_experts

        return choose_experts(logits, bias, rule)
    if logits.is_meta or not logits.numel():
        return empty_slots(logits, rule)
    if not logits.is_cpu:
        raise ValueError(f"mxmoe has no backend for device {logits.device}")
    from mxmoe.cpu.topk import choose_on_cpu

    return choose_on_cpu(logits, bias, rule)


@torch.library.custom_op("mxmoe::route", mutates_args=())
def _operator(
    logits: Tensor,
    bias: Tensor | None,
    top_k: int,
    sigmoid: bool,
    renormalize: bool,
    groups: int,
    top_groups: int,
    scale: float,
    shared: int,
) -> tuple[Tensor, Tensor]:
    return _choose(logits, bias, Rule(top_k, sigmoid, renormalize, groups, top_groups, scale, shared))


@_operator.register_fake
def _results_like(logits: Tensor, bias: Tensor | None, *arguments: Any) -> tuple[Tensor, Tensor]:
    return empty_slots(logits, Rule(*arguments))


def empty_slots(logits: Tensor, rule: Rule) -> tuple[Tensor, Tensor]:
    shape = (*logits.shape[:-1], rule.top_k + rule.shared)
    return logits.new_empty(shape, dtype=torch.float32), logits.new_empty(shape, dtype=torch.int32)


class SortedSlots(NamedTuple):
    """Expert e serves `slots[offsets[e]:offsets[e + 1]]`. Slot s is entry s of the flattened ids, of token s // k."""

    slots: Tensor  # int32 [T*k]; entries from offsets[E] on are unspecified
    offsets: Tensor  # int32 [E + 1]


def sort_tokens(ids: Tensor, num_experts: int) -> SortedSlots:
    """Sort the slots of `ids` [..., k] by expert, stably and with no host sync. Ids outside [0, E) are left out."""
    if ids.dtype not in INTEGERS:
        raise TypeError(f"ids must be int32 or int64, got {ids.dtype}")
    if num_experts < 1 or ids.numel() > 2**30:
        raise ValueError(f"expected 1 or more experts and at most 2^30 slots, got {num_experts} and {ids.numel()}")
    if ids.is_cuda and ids.numel() * num_experts <= COUNTING_SORT_WORK and not torch.compiler.is_compiling():
        from mxmoe.gpu.topk import sort_slots

        return sort_slots(ids, num_experts)
    flat = ids.flatten()
    keys, slots = flat.masked_fill(flat < 0, num_experts).sort(stable=True)
    experts = torch.arange(num_experts + 1, dtype=ids.dtype, device=ids.device)
    return SortedSlots(slots.int(), torch.searchsorted(keys, experts, out_int32=True))
