"""The token sort: a counting sort of slots by expert, one program an expert, with no atomics.

A slot is one (token, choice) pair, numbered token * k + choice. A row is a slot's place once sorted.
    slot_of_row [T*k]   the slots whose id is in [0, E), by expert; the rest of it is left unwritten
    offsets     [E+1]   expert e has rows offsets[e] to offsets[e+1]

Each lane goes twice through its share of the slots, to count and then to place. The lanes meet only in between.
"""

import triton
import triton.language as tl

AT_ONCE = tl.constexpr(10)  # loads that wait together


@triton.jit
def _load_ids(ids: tl.tensor, first: tl.tensor, stride: tl.tensor, end: tl.tensor) -> tl.tuple:
    chosen: tl.tuple = ()
    for i in tl.static_range(AT_ONCE):
        chosen += (tl.load(ids + first + i * stride, first + i * stride < end, -1),)
    return chosen


@triton.jit
def sort_expert(
    expert: tl.tensor,
    ids: tl.tensor,
    slots: tl.tensor,
    slot_of_row: tl.tensor,
    offsets: tl.tensor,
    LANES: tl.constexpr,
    STABLE: tl.constexpr = False,
) -> tl.tensor:
    """Place one expert's slots, and return how many it has. Their order is fixed; with STABLE, it is rising."""
    share = tl.cdiv(slots, LANES)
    first = tl.arange(0, LANES) * (share if STABLE else 1)
    stride: tl.constexpr = 1 if STABLE else LANES
    end = tl.minimum(first + share, slots) if STABLE else slots
    earlier, mine = tl.zeros([LANES], tl.int32), tl.zeros([LANES], tl.int32)
    for step in range(0, share, AT_ONCE):
        chosen = _load_ids(ids, first + step * stride, stride, end)
        for i in tl.static_range(AT_ONCE):
            earlier += ((chosen[i] >= 0) & (chosen[i] < expert)).to(tl.int32)
            mine += (chosen[i] == expert).to(tl.int32)
    both = tl.sum(earlier.to(tl.int64) << 32 | mine)
    start, count = (both >> 32).to(tl.int32), both.to(tl.int32)
    tl.store(offsets + expert + 1, start + count)
    tl.store(offsets, 0, expert == 0)
    if count > 0:
        row = start + tl.cumsum(mine, 0) - mine
        for step in range(0, share, AT_ONCE):
            again = _load_ids(ids, first + step * stride, stride, end)
            for i in tl.static_range(AT_ONCE):
                tl.store(slot_of_row + row, first + (step + i) * stride, again[i] == expert)
                row += (again[i] == expert).to(tl.int32)
    return count
