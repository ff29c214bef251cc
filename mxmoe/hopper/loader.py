"""The loading warpgroup: draws tickets, and turns each into a task for the multipliers and copies for itself."""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from mxmoe.hopper.cycles import clock
from mxmoe.hopper.filling import Copies, Filling, claim, fill_stages, signal_full
from mxmoe.hopper.product import repeated
from mxmoe.hopper.ptx import (
    advance,
    await_copies,
    await_previous_kernel,
    copy_4,
    copy_16,
    dont_unroll,
    draw_ticket,
    fence_for_runs,
    load_shared,
    poll,
    prefetch_to_l2,
    shared_base,
    store_shared,
    store_shared_4,
    sync_threads,
    thread_index,
    uniform,
)
from mxmoe.hopper.ring import (
    BARE_BYTES,
    DOWN,
    ENTRIES,
    GATE_UP,
    GATE_UP_INT8,
    LAP_START,
    LOADER_BARRIER,
    LOADERS,
    TICKET,
    Layer,
    await_count,
    await_empty,
    finished_counter,
    h_pitch,
    h_row,
    int8_entries,
    padded,
    spare_of,
    stage_bytes,
    task_address,
)
from mxmoe.hopper.schedule import Job, divide, find_job, find_tile, inputs_of_part, make_plan, weights_policy
from mxmoe.hopper.window import try_int8

PREFETCH_BYTES = gl.constexpr(1 << 15)  # of a down product's weights, while it waits for h. More only crowds L2.


@gluon.jit
def _describe(task: gl.tensor, fields: gl.tuple, thread: gl.tensor) -> None:
    """Write a task's fields, in the order of their offsets, and wait until all of its description is written."""
    for i in gl.static_range(0, len(fields), 4):
        store_shared_4(task + 4 * i, fields[i : i + 4], thread == 0)
    sync_threads(LOADER_BARRIER, LOADERS)


@gluon.jit
def _choose_variant(is_down: gl.tensor, is_int8: gl.tensor, count: gl.tensor, C: gl.constexpr) -> gl.tuple:
    """The smallest variant for this kind of task that holds `count` tokens: its index, tokens and halves."""
    for_int8, for_gate_up, for_down = 0, 0, 0
    for i in gl.static_range(len(C.variants) - 1, -1, -1):
        fits, packed = count <= C.variants[i].tokens, i << 16 | C.variants[i].tokens << 8 | C.variants[i].halves
        if C.variants[i].int8:
            for_int8 = gl.where(fits, packed, for_int8)
        elif C.variants[i].gate_up:
            for_gate_up = gl.where(fits, packed, for_gate_up)
        if C.variants[i].down and not C.variants[i].int8:
            for_down = gl.where(fits, packed, for_down)
    chosen = gl.where(is_int8 != 0, for_int8, gl.where(is_down, for_down, for_gate_up))
    return chosen >> 16, chosen >> 8 & 255, chosen & 255


@gluon.jit
def _rehearse(layer: Layer, ring: Filling, thread: gl.tensor, C: gl.constexpr) -> Filling:
    """Run the multipliers through one variant's code with no tokens, so that it is in L2 when other blocks reach it.

    An instruction that is not in L2 waits behind megabytes of weights, and every block would wait for it. One
    more block than there are scouts runs only the end of a split product, which all variants share.
    """
    variant, size, first_kind, last_kind = layer.rehearsals >> 5 * gl.program_id(0) & 31, BARE_BYTES, 0, 0
    is_bare = gl.program_id(0) == layer.scouts
    variant = gl.where(is_bare, len(C.variants), variant)
    for i in gl.static_range(len(C.variants)):
        is_it = variant == i
        size = gl.where(is_it, stage_bytes(C.variants[i].halves, C.variants[i].tokens, C.variants[i].int8), size)
        its_kind = GATE_UP_INT8 if C.variants[i].int8 else GATE_UP if C.variants[i].gate_up else DOWN
        first_kind = gl.where(is_it, its_kind, first_kind)
        last_kind = gl.where(is_it, DOWN if C.variants[i].down else first_kind, last_kind)
    zero, one = gl.to_tensor(0), gl.to_tensor(1)
    for number in range(gl.where(first_kind == last_kind, 1, 2)):
        dont_unroll()
        task, ring = task_address(ring.base, number, C), claim(ring, size, C)
        store_shared_4(ring.base + ring.end - size + thread * 16, repeated(zero, 4))  # scales that take the fast way
        store_shared_4(task + ENTRIES + thread * 16, repeated(zero, 4), thread < C.tile // 2)
        kind = gl.where(number == 0, first_kind, last_kind)
        fields = variant, zero, one, zero, zero, one, zero, -one  # no tokens, one half, one block, no tile
        _describe(task, fields + (zero, zero, one + is_bare, zero, zero, kind, zero, zero), thread)
        signal_full(ring, C)
    await_empty(ring.base, ring.number - 1, C)
    return ring


@gluon.jit
def _share(ticket: gl.tensor, base: gl.tensor, thread: gl.tensor, C: gl.constexpr) -> gl.tensor:
    store_shared(base + C.plan_at + TICKET, ticket, thread == 0)
    sync_threads(LOADER_BARRIER, LOADERS)
    return load_shared(base + C.plan_at + TICKET)


@gluon.jit
def _write_entries(
    layer: Layer,
    base: gl.tensor,
    task: gl.tensor,
    slots: gl.tuple,
    count: gl.tensor,
    token_bytes: gl.tensor,
    is_down: gl.tensor,
    thread: gl.tensor,
    C: gl.constexpr,
) -> None:
    """Where each token lies in x and in the result, and its routing weight."""
    for i in gl.static_range(len(slots)):
        row, token = thread + i * LOADERS, divide(gl.maximum(slots[i], 0), layer.top_k)
        entry, target = task + ENTRIES + row * 8, (token if C.atomic else slots[i]) * layer.hidden
        store_shared(base + C.sources_at + row * 4, token * token_bytes, row < C.tile)
        store_shared(entry, gl.where(row < count, target, -1), row < C.tile)
        copy_4(entry + 4, layer.weights + slots[i], (row < count) & is_down)


@gluon.jit
def _issue_task(
    layer: Layer,
    ring: Filling,
    task: gl.tensor,
    job: Job,
    tile: gl.tuple,
    done: gl.tensor,
    thread: gl.tensor,
    C: gl.constexpr,
) -> Copies:
    """Describe a job as a task, for the tile's tokens from `done` on, and wait until all that it reads is there."""
    base = ring.base
    expert, first_row, count, tiles = tile
    is_down, mine = job.is_down, (thread,) if C.tile <= LOADERS else (thread, thread + LOADERS)
    slots = [gl.load(layer.slot_of_row + first_row + done + token, done + token < count, -1) for token in mine]
    hidden, width, columns = padded(layer.hidden), padded(layer.width), (layer.width + 127) >> 7
    counter = finished_counter(layer, job.tile, C)
    finished, needed = poll(counter), gl.where(is_down, count * columns, 0)

    inputs = gl.where(is_down, width, hidden)
    start, stop = inputs_of_part(gl.where(is_down, layer.width, layer.hidden), job.part, job.parts)
    row = expert * gl.where(is_down, hidden, 2 * width) + job.block * gl.where(is_down, 256, 128)
    codes = advance(gl.where(is_down, layer.down, layer.gate_up), row, inputs >> 1) + start * 8
    scales = advance(gl.where(is_down, layer.down_scales, layer.gate_up_scales), row, inputs >> 5)
    policy = weights_policy(layer, base, ring.number, tiles, C)

    is_int8, lowest = 0, 0
    if C.int8 and (~is_down | (spare_of(base, C) > 0)) & (done == 0):
        unfit = is_down & (finished == needed)  # h is there, and not in int8
        lowest = try_int8(layer, base, task, job, (row, inputs, scales, policy), slots, unfit, C)
    if finished < needed:
        share = gl.minimum(job.blocks * inputs * 32, PREFETCH_BYTES // 4)
        prefetch_to_l2(codes + (thread >> 5) * share, share, policy, (thread & 31 == 0) & (job.part == 0))
    if C.int8_down:
        finished = uniform(await_count(counter, finished, needed))
    if C.int8:
        is_int8 = uniform(((lowest > 0) & (~is_down | (finished > needed))).to(gl.int32))

    kind = gl.where(is_down, DOWN, GATE_UP - is_int8)
    count = gl.minimum(count - done, gl.where(kind == GATE_UP, C.bf16_tile, C.tile))
    int8_h = gl.where(is_down, is_int8, 0) if C.int8_down else 0
    size = gl.where(int8_h > 0, finished >> 16, count)
    variant, capacity, stage_halves = _choose_variant(is_down, is_int8, size, C)
    if int8_h > 0:
        entries = int8_entries(layer, job.tile, job.part, C) + thread * 16
        copy_16(task + ENTRIES + thread * 16, entries, thread * 16 < C.entry_bytes)
    else:
        _write_entries(layer, base, task, slots, size, inputs << (1 - is_int8), is_down, thread, C)
    halves = (stop - start + 127) >> 7
    meeting, partial = job.split * C.subtiles + done // C.bf16_tile, job.split * job.parts * C.partial_rows + done
    fields = variant, count, halves, expert, job.block, job.blocks, first_row + done, job.tile
    _describe(task, fields + (lowest, job.part, job.parts, meeting, partial, kind, count, count), thread)

    if not C.int8_down:
        await_count(counter, finished, needed)
    if is_down:
        fence_for_runs()
    pitch = gl.where(is_down, h_pitch(base, C), 0)
    h = gl.where(int8_h > 0, layer.h_int8, layer.h)
    h += (start >> 6 + int8_h) * pitch + h_row(base, first_row, job.tile, C) * 128
    activations = gl.where(is_down, h, gl.where(is_int8 != 0, layer.x_int8, layer.x) + (start << (1 - is_int8)))
    rows = gl.where(is_down, layer.hidden - job.block * 256, layer.width - job.block * 128)
    weights = (
        codes,
        scales + start,
        inputs,
        gl.where(is_down, 128, width),
        (rows, gl.where(is_down, rows - 128, rows)),
        policy,
    )
    return Copies(*weights, activations, pitch, size, capacity, is_int8, stage_halves, halves, job.blocks)


@gluon.jit
def run_loader(layer: Layer, base: gl.tensor, C: gl.constexpr) -> None:
    thread = thread_index() & (LOADERS - 1)
    number, done = 0, 0
    ring = Filling(base, number, number, number, number, gl.cast(number, gl.int64))
    if gl.program_id(0) <= layer.scouts:
        ring = _rehearse(layer, ring, thread, C)
        number = ring.number
    await_previous_kernel()
    ticket = draw_ticket(layer.counters + thread, 0, thread == 0)
    if C.counting:
        store_shared(base + C.plan_at + LAP_START, clock(), thread == 0)
    end, tile_ends = make_plan(layer, base, thread, C)
    ticket = _share(ticket, base, thread, C)
    while ticket < end:
        # Read anew, so that nothing derived from them waits in registers.
        thread, base = thread_index() & (LOADERS - 1), shared_base()
        ring = Filling(base, ring.number, ring.end, ring.in_flight, ring.used, ring.sizes)
        job = find_job(layer, base, ticket, C)
        tile = find_tile(layer, tile_ends, base, job.tile, thread, C)
        copies = _issue_task(layer, ring, task_address(base, number, C), job, tile, done, thread, C)
        # A tile that is too large for bf16, and has to do without int8, takes several turns with the same ticket.
        number, done = number + 1, gl.where(done + copies.count >= tile[2], 0, done + copies.count)
        thread = thread_index() & (LOADERS - 1)
        ring, ticket = fill_stages(ring, copies, (layer.counters + thread, ticket, (thread | done) == 0), thread, C)
        ticket = _share(ticket, base, thread, C)
    _describe(task_address(base, number, C), repeated(gl.to_tensor(-1), 4), thread)
    signal_full(claim(ring, 1024, C), C)
    await_copies()
