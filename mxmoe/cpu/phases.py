"""The phases of a call. A thread that has finished its share of one steals from the others, and all meet at its end.

1. `prepare` sorts the rows by expert, cuts them into groups, and turns `x` into records. Nothing reads `x` afterwards,
   so `out` may be the same memory.
2. `gate_up`: a strip of gate and one of up give a block of `h` for each row of a group, which is quantised at once.
3. `down`: a thread owns some strips of the output and adds up every group's share of them. No sum depends on which
   thread computes it, so results repeat bit for bit with any number of threads.

Importing this module compiles it, or loads it from Numba's cache.
"""

from numba import float32, int32, int64

from mxmoe.cpu.amx import claim_tiles, release_tiles
from mxmoe.cpu.blocks import activate, add_weighted, quantize_input, store_output
from mxmoe.cpu.callbacks import callback, helper
from mxmoe.cpu.job import CACHE_LINE, DOWN_SHARE, GATE_UP_SHARE, GROUP_ROWS, SUM_BYTES, Job, load_job
from mxmoe.cpu.memory import array_at, clear, copy_record, fetch_add
from mxmoe.cpu.product import multiply_strip
from mxmoe.cpu.strips import Walk

READ_COST = 3  # reading a strip from memory takes about as long as multiplying it by this many rows


@helper
def _claim(job: Job, share: int, thread: int, most: int) -> tuple[int, int]:
    """The next range of tasks, which is empty at the end: from the thread's own share, and then from the others'."""
    for other in range(thread, thread + job.threads):
        address = job.scratch + job.shares + other % job.threads * CACHE_LINE + share
        end = array_at(address, int64)[1]
        left = end - fetch_add(address, 0)
        if left > 0:
            size = min(most, left if left <= 4 else left - left // 4)  # each range starts with a cold cache
            first = fetch_add(address, size)
            if first < end:
                return first, min(first + size, end)
    return 0, 0


@helper
def _deal_shares(job: Job) -> None:
    """Give each thread a run of tasks of about the same cost, so that it can prefetch the next and seldom steals."""
    groups, count = array_at(job.scratch + job.groups, int64), array_at(job.scratch, int64)[0]
    total = (count * READ_COST + groups[3 * count - 2] + groups[3 * count - 1]) * job.width_blocks if count else 0
    task = cost = 0
    for thread in range(job.threads):
        share = array_at(job.scratch + job.shares + thread * CACHE_LINE, int64)
        share[0] = task  # gate_up's pair, then down's
        while cost * job.threads < total * (thread + 1):
            task, cost = task + 1, cost + READ_COST + groups[3 * (task // job.width_blocks) + 2]
        share[1] = task
        share[2], share[3] = job.hidden_blocks * thread // job.threads, job.hidden_blocks * (thread + 1) // job.threads


@helper
def _sort_rows(job: Job) -> None:
    clear(job.scratch, job.token_of_row)
    narrow_ids, wide_ids, weights = array_at(job.ids, int32), array_at(job.ids, int64), array_at(job.weights, float32)
    next_row, groups = array_at(job.scratch + job.next_row, int64), array_at(job.scratch + job.groups, int64)
    token_of_row = array_at(job.scratch + job.token_of_row, int64)
    weight_of_row = array_at(job.scratch + job.weight_of_row, float32)

    for slot in range(job.tokens * job.slots):
        expert = narrow_ids[slot] if job.id_bytes == 4 else wide_ids[slot]
        if 0 <= expert < job.experts:
            next_row[expert] += 1
    first = count = 0
    for expert in range(job.experts):
        left, next_row[expert] = next_row[expert], first
        while left:
            rows = left // -(-left // GROUP_ROWS)  # an expert's groups are of one size
            groups[3 * count], groups[3 * count + 1], groups[3 * count + 2] = expert, first, rows
            first, left, count = first + rows, left - rows, count + 1
    array_at(job.scratch, int64)[0] = count
    for slot in range(job.tokens * job.slots):
        expert = narrow_ids[slot] if job.id_bytes == 4 else wide_ids[slot]
        if 0 <= expert < job.experts:
            row = next_row[expert]
            token_of_row[row], weight_of_row[row], next_row[expert] = slot // job.slots, weights[slot], row + 1


@callback
def prepare(first: int, end: int, address: int) -> None:
    job = load_job(address)
    if first == 0:
        _sort_rows(job)
        _deal_shares(job)
    for block in range(first, end):
        quantize_input(job, block, job.scratch + job.x_records + block * job.record_bytes)


@callback
def gate_up(thread: int, _end: int, address: int) -> None:
    job = load_job(address)
    groups, token_of_row = array_at(job.scratch + job.groups, int64), array_at(job.scratch + job.token_of_row, int64)
    sums = job.scratch + job.private + thread * job.private_bytes
    gathered, gathered_group = sums + 2 * GROUP_ROWS * SUM_BYTES, -1
    walk = Walk(job.gate_up_codes, job.gate_up_scales, job.width_blocks, job.hidden_blocks, 1, 0, job.width_blocks)
    claim_tiles(job)
    while True:
        task, end = _claim(job, GATE_UP_SHARE, thread, 1)
        if task == end:
            release_tiles(job)
            return
        group, block = task // job.width_blocks, task % job.width_blocks
        expert, first, rows = groups[3 * group], groups[3 * group + 1], groups[3 * group + 2]
        if group != gathered_group:
            gathered_group = group
            for row in range(rows):
                source = job.x_records + token_of_row[first + row] * job.hidden_blocks * job.record_bytes
                for index in range(job.hidden_blocks):
                    target = gathered + (index * rows + row) * job.record_bytes
                    copy_record(job, job.scratch + source + index * job.record_bytes, target)

        for half in range(2):
            multiply_strip(job, walk, 2 * task + half, gathered, rows, sums + half * GROUP_ROWS * SUM_BYTES)
        records = job.scratch + job.h_records + (first * job.width_blocks + block * rows) * job.record_bytes
        bias_block = expert * 2 * job.width_blocks + block
        for row in range(rows):
            activate(job, sums + row * SUM_BYTES, bias_block, records + row * job.record_bytes)


@callback
def down(thread: int, _end: int, address: int) -> None:
    job = load_job(address)
    groups, token_of_row = array_at(job.scratch + job.groups, int64), array_at(job.scratch + job.token_of_row, int64)
    weight_of_row = array_at(job.scratch + job.weight_of_row, float32)
    sums = job.scratch + job.private + thread * job.private_bytes
    totals = sums + 2 * GROUP_ROWS * SUM_BYTES  # [strips, tokens, 32]
    claim_tiles(job)
    while True:
        begin, end = _claim(job, DOWN_SHARE, thread, job.strips_at_once)
        if begin == end:
            release_tiles(job)
            return
        clear(totals, (end - begin) * job.tokens * SUM_BYTES)
        walk = Walk(job.down_codes, job.down_scales, job.hidden_blocks, job.width_blocks, 0, begin, end - begin)
        for group in range(array_at(job.scratch, int64)[0]):
            expert, first, rows = groups[3 * group], groups[3 * group + 1], groups[3 * group + 2]
            records = job.scratch + job.h_records + first * job.width_blocks * job.record_bytes
            for block in range(begin, end):
                multiply_strip(job, walk, group * walk.span + block - begin, records, rows, sums)
                bias_block = expert * job.hidden_blocks + block
                for row in range(rows):
                    target = totals + ((block - begin) * job.tokens + token_of_row[first + row]) * SUM_BYTES
                    add_weighted(job, sums + row * SUM_BYTES, bias_block, weight_of_row[first + row], target)
        for token in range(job.tokens):
            for block in range(begin, end):
                source = totals + ((block - begin) * job.tokens + token) * SUM_BYTES
                store_output(job, token * job.hidden_blocks + block, source)
