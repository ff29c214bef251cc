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
    for first in range(0, slots, 3 * CHUNK):
        for more in tl.static_range(0, 3 * CHUNK, CHUNK):  # loads that wait together
            chosen = tl.load(ids + first + more + lanes, first + more + lanes < slots, -1)
            earlier += ((chosen >= 0) & (chosen < expert)).to(tl.int32)
    start = tl.sum(earlier)
    row = start + 0
    # Each column is a run of consecutive slots within one thread, so that only the runs' totals are scanned.
    runs = tl.arange(0, 8)[:, None] + tl.arange(0, CHUNK // 8)[None, :] * 8
    coming = tl.load(ids + runs, runs < slots, -1)
    for first in range(0, slots, CHUNK):
        slot, mine = first + runs, (coming == expert).to(tl.int32)
        coming = tl.load(ids + slot + CHUNK, slot + CHUNK < slots, -1)
        totals = tl.sum(mine, 0)
        ranks = (tl.cumsum(totals, 0) - totals)[None, :] + tl.cumsum(mine, 0) - 1
        tl.store(slot_of_row + row + ranks, slot, mine != 0)
        row += tl.sum(totals)
    tl.store(offsets + expert + 1, row)
    tl.store(offsets, 0, expert == 0)
    return row - start
