"""Counting the cycles of each stage, for profiles. See `mxmoe.stages`."""

import triton
import triton.language as tl

from mxmoe.stages import COUNTED

SORT_STAGE = tl.constexpr(COUNTED.index("sort"))
QUANTISE_STAGE = tl.constexpr(COUNTED.index("quantise"))
GATE_UP_STAGE = tl.constexpr(COUNTED.index("gate_up"))
DOWN_STAGE = tl.constexpr(COUNTED.index("down"))
COMBINE_STAGE = tl.constexpr(COUNTED.index("combine"))


@triton.jit
def clock() -> tl.tensor:
    return tl.inline_asm_elementwise("mov.u32 $0, %clock;", "=r", [], tl.int32, False, 1)


@triton.jit
def add_cycles(cycles: tl.tensor, stage: tl.tensor, count: tl.tensor) -> None:
    """The block's first thread adds its count."""
    text: tl.constexpr = """{ .reg .pred first; mov.u32 $0, %tid.x; setp.eq.u32 first, $0, 0;
        @first red.global.add.u64 [$1], $2; }"""
    operands = [cycles.to(tl.int64) + 8 * stage, tl.maximum(count, 0).to(tl.int64)]
    tl.inline_asm_elementwise(text, "=&r,l,l", operands, tl.int32, False, 1)
