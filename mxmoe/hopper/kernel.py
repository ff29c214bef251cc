"""Both products of the layer, in one persistent kernel: a block on each SM, with one loader and two multipliers."""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from mxmoe.gpu.launch import region
from mxmoe.hopper.loader import run_loader
from mxmoe.hopper.multiplier import run_multipliers
from mxmoe.hopper.ptx import barrier_init, shared_base, thread_index
from mxmoe.hopper.ring import LOADERS, MULTIPLIERS, Layer

LOADER_REGISTERS = gl.constexpr(72)  # which leaves 216 to a multiplier


@gluon.jit
def mxmoe_experts(
    weights: gl.tensor,
    out: gl.tensor,
    gate_up: gl.tensor,
    gate_up_scales: gl.tensor,
    down: gl.tensor,
    down_scales: gl.tensor,
    gate_up_bias: gl.tensor,
    down_bias: gl.tensor,
    cycles: gl.tensor,
    scratch: gl.tensor,
    x_at: gl.tensor,
    x_int8_at: gl.tensor,
    x_scale_at: gl.tensor,
    slot_of_row_at: gl.tensor,
    offsets_at: gl.tensor,
    counters_at: gl.tensor,
    h_at: gl.tensor,
    h_int8_at: gl.tensor,
    h_scales_at: gl.tensor,
    h_entries_at: gl.tensor,
    partials_at: gl.tensor,
    nowhere_at: gl.tensor,
    rows_at: gl.tensor,
    int8_bases_at: gl.tensor,
    experts: gl.tensor,
    top_k: gl.tensor,
    hidden: gl.tensor,
    width: gl.tensor,
    by_columns: gl.tensor,
    long_blocks: gl.tensor,
    most_down_parts: gl.tensor,
    sweep_from: gl.tensor,
    scouts: gl.tensor,
    rehearsals: gl.tensor,
    alpha: gl.tensor,
    limit: gl.tensor,
    up_offset: gl.tensor,
    C: gl.constexpr,
) -> None:
    layer = Layer(
        region(scratch, x_at, gl.int8),
        region(scratch, x_int8_at, gl.int8),
        region(scratch, x_scale_at, gl.int32),
        region(scratch, counters_at, gl.int32) + int8_bases_at,
        region(scratch, counters_at, gl.int32) + int8_bases_at - 1,
        region(scratch, h_at, gl.int8),
        region(scratch, h_int8_at, gl.int8),
        region(scratch, h_scales_at, gl.int32),
        region(scratch, h_entries_at, gl.int8),
        region(scratch, partials_at, gl.float32),
        region(scratch, counters_at, gl.int32),
        region(scratch, slot_of_row_at, gl.int32),
        region(scratch, offsets_at, gl.int32),
        weights,
        out if C.atomic else region(scratch, rows_at, gl.bfloat16),
        region(scratch, nowhere_at, gl.bfloat16),
        gate_up, gate_up_scales, gate_up_bias, down, down_scales, down_bias,
        experts, top_k, hidden, width, by_columns, long_blocks, most_down_parts, sweep_from,
        scouts, rehearsals, alpha, limit, up_offset, cycles,
    )  # fmt: skip
    memory = gl.allocate_shared_memory(gl.int32, [C.shared_bytes // 256, 64], gl.SwizzledSharedLayout(1, 1, 1, [0]))
    base, thread = shared_base(), thread_index()
    arrivals = gl.where(thread & 1 == 0, LOADERS, MULTIPLIERS // 32)
    barrier_init(base + C.barriers_at + thread * 8, arrivals, thread < 16)
    gl.warp_specialize([(run_multipliers, (layer, base, C)), (run_loader, (layer, base, C))], [4], [LOADER_REGISTERS])
    memory._keep_alive()
