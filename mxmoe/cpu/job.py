"""What the threads of one call share: its arguments, its scratch memory and how its work is cut up.

row     one (token, slot) pair; rows are sorted by expert
group   up to GROUP_ROWS consecutive rows of one expert, for which each weight is decoded once
strip   32 outputs of a matrix, by all its inputs
record  one block of 32 activations, in the form that the inner loop reads
"""

from collections.abc import Iterator
from enum import Enum
from functools import lru_cache
from itertools import accumulate
from typing import Any, NamedTuple

from mxmoe.cpu.callbacks import passing
from mxmoe.cpu.isa import ISA
from mxmoe.cpu.vector import when
from mxmoe.formats import BLOCK
from mxmoe.shuffle import round_up

CACHE_LINE = 64
GROUP_ROWS = 64  # a group's records (560 KB at H = 7168) stay in L2, and its sums in L1
SUM_BYTES = 4 * BLOCK  # one row's fp32 results for one strip
TOTALS_BYTES = 1 << 18  # a thread's running totals of the output stay in L2
# The mean rows an expert from which AMX beats VNNI on Sapphire Rapids, by whether activations are MXFP4.
AMX_FROM_ROWS = {True: 6, False: 2}
GROUP_BYTES = 24  # three int64: expert, first row, rows
GATE_UP_SHARE, DOWN_SHARE = 0, 16  # where a thread's cache line of `shares` holds its next task and its end


class Record(Enum):
    """Each kind's value is its size in bytes. Integers are followed by an int32 correction and an fp32 scale."""

    INT8 = BLOCK + 8  # MXFP4 activations
    INT16 = 2 * BLOCK + 8  # bf16 activations: 32 low bytes, then 32 high ones
    BF16 = 2 * BLOCK  # either, for the matrix unit


def each_record(job: Any) -> Iterator[Record]:
    """A `for` body emits one side of a run-time branch for each kind of record that this CPU can use."""
    for kind in Record:
        if kind is not Record.BF16 or ISA.name == "amx":
            with when(job.record_bytes.equals(kind.value)):
                yield kind


class Job(NamedTuple):
    """Tensors are given by address, with 0 for None."""

    x: int
    out: int
    weights: int
    ids: int
    gate_up_codes: int
    gate_up_scales: int
    gate_up_bias: int
    down_codes: int
    down_scales: int
    down_bias: int
    value_bytes: int  # of x and out: 2 for bf16, 4 for fp32
    id_bytes: int
    carry: int  # of the rounding rule
    ties_away: int
    alpha: float
    limit: float
    up_offset: float
    scratch: int
    # The rest is `plan`'s result.
    tokens: int
    slots: int
    experts: int
    hidden_blocks: int
    width_blocks: int
    mxfp4: int  # whether activations are quantised
    record_bytes: int
    threads: int
    strips_at_once: int  # of the output, for one thread
    # Offsets into scratch, which starts with the number of groups.
    zeros: int  # fp32 [32]: the bias of a layer that has none
    shares: int  # for each thread, the tasks that it has left
    next_row: int  # int64 [E]: where the sort puts an expert's next row
    token_of_row: int  # int64 [T*k]
    weight_of_row: int  # fp32 [T*k]
    groups: int
    x_records: int  # [T, H/32]
    h_records: int  # for each group, [I/32, its rows]
    private: int  # for each thread: gate's and up's sums, then a group's x records or the output's totals
    private_bytes: int
    scratch_bytes: int


pack_job, load_job = passing(Job)


@lru_cache(maxsize=1024)
def plan(tokens: int, slots: int, experts: int, hidden: int, width: int, mxfp4: bool, threads: int) -> tuple[int, ...]:
    """The fields of `Job` from `tokens` on."""
    rows, hidden_blocks, width_blocks = tokens * slots, hidden // BLOCK, width // BLOCK
    tiles = ISA.name == "amx" and rows >= AMX_FROM_ROWS[mxfp4] * experts
    record = (Record.BF16 if tiles else Record.INT8 if mxfp4 else Record.INT16).value
    strips_at_once = max(1, min(hidden_blocks, TOTALS_BYTES // (tokens * SUM_BYTES)))
    gathered_bytes = min(rows, GROUP_ROWS) * hidden_blocks * record
    totals_bytes = strips_at_once * tokens * SUM_BYTES
    private_bytes = 2 * GROUP_ROWS * SUM_BYTES + round_up(max(gathered_bytes, totals_bytes), CACHE_LINE)
    sizes = (
        8,
        SUM_BYTES,
        threads * CACHE_LINE,
        8 * experts,
        8 * rows,
        4 * rows,
        GROUP_BYTES * (min(rows, experts) + rows // GROUP_ROWS),
        tokens * hidden_blocks * record,
        rows * width_blocks * record,
        threads * private_bytes + 16 * record,  # a tile reads past the last row
    )
    *offsets, scratch_bytes = accumulate(round_up(size, CACHE_LINE) for size in sizes)
    shape = tokens, slots, experts, hidden_blocks, width_blocks, mxfp4, record, threads, strips_at_once
    return *shape, *offsets, private_bytes, scratch_bytes
