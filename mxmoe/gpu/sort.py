"""The token sort: a stable counting sort of slots by expert, one program an expert, with no atomics.

A slot is one (token, choice) pair, numbered token * k + choice. A row is a slot's place once sorted.
    slot_of_row [T*k]   the slots whose id is in [0, E), by expert; the rest of it is left unwritten
    offsets     [E+1]   expert e has rows offsets[e] to offsets[e+1]
"""

import triton
import triton.language as tl


@triton.jit
def sort_expert(
    expert: tl.tensor,
    ids: tl.tensor,
    slots: tl.tensor,
    slot_of_row: tl.tensor,
    offsets: tl.tensor,
    CHUNK: tl.constexpr,
) -> tl.tensor:
    """Place one expert's slots, and return how many it has."""
    lanes = tl.arange(0, CHUNK)
    earlier = tl.zeros([CHUNK], tl.int32)
    for first in range(0, slots, CHUNK):
        chosen = tl.load(ids + first + lanes, first + lanes < slots, -1)
        earlier += ((chosen >= 0) & (chosen < expert)).to(tl.int32)
    start = tl.sum(earlier)
    row = start + 0
    for first in range(0, slots, CHUNK):
        # Each column is a run of consecutive slots within one thread, so that only the runs' totals are scanned.
        slot = first + tl.arange(0, 8)[:, None] + tl.arange(0, CHUNK // 8)[None, :] * 8
        mine = (tl.load(ids + slot, slot < slots, -1) == expert).to(tl.int32)
        totals = tl.sum(mine, 0)
        ranks = (tl.cumsum(totals, 0) - totals)[None, :] + tl.cumsum(mine, 0) - 1
        tl.store(slot_of_row + row + ranks, slot, mine != 0)
        row += tl.sum(totals)
    tl.store(offsets + expert + 1, row)
    tl.store(offsets, 0, expert == 0)
    return row - start
