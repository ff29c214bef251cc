"""The fixed-order combine: a token's result is the fp32 sum of its slots' weighted rows."""

from functools import cache

import triton
import triton.language as tl
from torch import Tensor

from mxmoe.gpu.launch import Kernel, Launch, region

COMBINE_COLUMNS = 1024


@triton.jit
def mxmoe_combine(
    ids: tl.tensor,
    out: tl.tensor,
    scratch: tl.tensor,
    rows_at: tl.tensor,
    experts: tl.tensor,
    top_k: tl.tensor,
    hidden_blocks: tl.tensor,
    COLUMNS: tl.constexpr,
) -> None:
    hidden, rows = hidden_blocks * 32, region(scratch, rows_at, tl.bfloat16)
    pieces = tl.cdiv(hidden, COLUMNS)
    token = tl.program_id(0) // pieces
    columns = tl.program_id(0) % pieces * COLUMNS + tl.arange(0, COLUMNS)
    total = tl.zeros([COLUMNS], tl.float32)
    for first in range(0, top_k, 4):
        for choice in tl.static_range(4):
            slot = token * top_k + first + choice
            expert = tl.load(ids + slot, first + choice < top_k, -1)
            written = tl.where((expert >= 0) & (expert < experts), hidden, 0)
            total += tl.load(rows + slot * hidden + columns, columns < written, 0.0).to(tl.float32)
    tl.store(out + token * hidden + columns, total, columns < hidden)


@cache
def _combine_kernel(*variant: object) -> Kernel:
    return Kernel(mxmoe_combine, {"COLUMNS": COMBINE_COLUMNS}, num_warps=4)


def combine_launch(ids: Tensor, out: Tensor, scratch: Tensor, rows_at: int, experts: int) -> Launch:
    """The region at `rows_at` holds bf16 [T*k, H], by slot."""
    (tokens, top_k), hidden = ids.shape, out.shape[1]
    kernel = _combine_kernel(ids.dtype, out.dtype, out.device)
    arguments = ids, out, scratch, rows_at, experts, top_k, hidden // 32
    return Launch(kernel, tokens * -(-hidden // COMBINE_COLUMNS), arguments)
