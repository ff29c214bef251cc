"""Routing problems. As a script, this solves them all in Triton's interpreter, which only a new process can use."""

import sys

import torch

import mxmoe
from mxmoe import routing


def _logits(tokens, experts, seed=0):
    return torch.randn(tokens, experts, generator=torch.Generator().manual_seed(seed)) * 2


def _deepseek(experts, groups, top_groups):
    bias = _logits(1, experts, seed=1)[0] / 10 - 1  # below zero, where masking groups with 0 would go wrong
    return {"scoring": "sigmoid", "correction_bias": bias, "groups": groups, "top_groups": top_groups, "scale": 2.5}


def _masked():
    logits = _logits(4, 12)
    logits[:, 2:] = float("-inf")
    return logits


CASES = {
    "softmax": (_logits(5, 256), 8, {}),
    "renormalised_fp16": (_logits(5, 128).half(), 8, {"renormalize": True}),
    "ragged_with_shared": (_logits(3, 60).bfloat16(), 4, {"shared": 2}),
    "every_expert": (_logits(2, 5), 5, {}),
    "one_expert": (_logits(2, 1), 1, {}),
    "ties_and_signed_zeros": (_logits(6, 32).div(4).round(), 9, {}),
    "masked_logits": (_masked(), 4, {"renormalize": True}),
    "saturated": (_logits(3, 16) * 200, 4, {}),
    "strided_batch": (_logits(16, 6).T.reshape(2, 3, 16), 2, {"scoring": "sigmoid"}),
    "deepseek": (_logits(6, 256), 8, _deepseek(256, 8, 4) | {"renormalize": True, "shared": 1}),
    "ragged_groups": (_logits(6, 30), 6, _deepseek(30, 6, 2)),
    "tied_groups": (torch.zeros(2, 16), 3, {"scoring": "sigmoid", "groups": 4, "top_groups": 2}),
    "bias_without_groups": (_logits(4, 384), 8, _deepseek(384, 1, 1)),
    "many_warps": (_logits(2, 2000), 3, {}),
    "no_tokens": (_logits(0, 8), 2, {"shared": 1}),
    "nan": (_logits(3, 12).index_fill(0, torch.tensor(1), float("nan")), 4, _deepseek(12, 3, 2)),
}


def sort_problem(tokens, dtype=torch.int32):
    """For 11 experts, with an empty one and ids outside the range."""
    ids = torch.randint(-2, 13, (tokens, 3), generator=torch.Generator().manual_seed(0), dtype=dtype)
    return ids.masked_fill(ids == 4, 5)


SORT_TOKENS = [0, 1, 70, 900]  # the last spans several chunks

if __name__ == "__main__":
    import triton.language as tl

    from mxmoe.gpu.topk import choose_experts, mxmoe_sort

    routing._choose = choose_experts
    results = {name: mxmoe.route(logits, k, **options) for name, (logits, k, options) in CASES.items()}
    for tokens in SORT_TOKENS:
        results[tokens] = torch.empty(3 * tokens, dtype=torch.int32), torch.empty(12, dtype=torch.int32)
        # With NumPy 2.4, Triton 3.6's interpreter can loop only up to a constant.
        mxmoe_sort[(11,)](sort_problem(tokens), tl.constexpr(3 * tokens), *results[tokens], LANES=32)
    torch.save(results, sys.argv[1])
