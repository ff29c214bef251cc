"""The Hopper backend's host side: two launches for each piece of a batch, or three with the fixed-order combine."""

from functools import cache, lru_cache, partial
from typing import NamedTuple

import torch
from torch import Tensor

from mxmoe.experts import Experts
from mxmoe.formats import Rounding
from mxmoe.gpu.combine import combine_launch
from mxmoe.gpu.features import Features, biases_of, features_of
from mxmoe.gpu.launch import Kernel, Launch
from mxmoe.gpu.pieces import MOST_ATOMIC_CHOICES, carve, run_in_pieces
from mxmoe.hopper.kernel import mxmoe_experts
from mxmoe.hopper.prepare import mxmoe_prepare
from mxmoe.hopper.tiling import Config, active_share, configure, likely_variants
from mxmoe.shuffle import round_up
from mxmoe.stages import CYCLES

OUT_BYTES_IN_L2 = 24 << 20  # a larger result is added to by columns, so that the part being added to stays in L2
EARLY_INPUTS = 1 << 21  # the sort of a larger batch asks L2 for no weights: its tokens keep the memory busy
SWEEP_WEIGHTS = 650_000_000  # a call that reads more gains by sweeping L2 first
LONG_INPUTS = 1024  # of all blocks of a down product together


class _Plan(NamedTuple):
    """All of a piece's launches but their tensors."""

    prepare: Kernel
    prepare_programs: int
    prepare_numbers: tuple[int, ...]
    main: Kernel
    main_programs: int
    main_numbers: tuple[int, ...]
    rows_at: int
    scratch_bytes: int


def multiprocessors(device: torch.device) -> int:
    return torch.cuda.get_device_properties(device).multi_processor_count


@cache
def _prepare_kernel(config: Config, piece: int, *variant: object) -> Kernel:
    constants = {"PIECE": piece, "QUANTISE": config.quantise, "CARRY": config.carry, "TIES_AWAY": config.ties_away}
    constants |= {"INT8": config.int8, "ZERO_OUT": config.atomic, "COUNTING": config.counting}
    return Kernel(mxmoe_prepare, constants, num_warps=8, maxnreg=64)


@cache
def _main_kernel(config: Config, *variant: object) -> Kernel:
    return Kernel(mxmoe_experts, {"C": config}, num_warps=8, maxnreg=168, launch_pdl=True)


@lru_cache(maxsize=4096)
def _plan(
    shape: tuple[int, int, int, int, int],
    features: Features,
    counting: bool,
    dtypes: tuple[torch.dtype, ...],
    device: torch.device,
) -> _Plan:
    tokens, top_k, experts, hidden, width = shape
    slots, hidden_pad, columns, programs = tokens * top_k, round_up(hidden), -(-width // 128), multiprocessors(device)
    config = configure(tokens, slots, experts, hidden, width, features, counting)

    # Column by column, a large result stays in L2, but h is read again for each run of blocks.
    long_blocks = -(-LONG_INPUTS // (columns * 128))
    column_blocks = max(min(long_blocks, OUT_BYTES_IN_L2 // 2 // (tokens * 512)), 1)
    by_columns = features.atomic and tokens * hidden * 2 > OUT_BYTES_IN_L2 and width < 512 * column_blocks
    most_down_parts = 1
    if features.atomic and not by_columns:
        split_choices = min(top_k, -(-programs * 256 // hidden_pad))  # of one token, among the last tiles
        most_down_parts = max(min(1 + (MOST_ATOMIC_CHOICES - top_k) // split_choices, width // 512), 1)

    tiles = experts + slots // (config.usual_tile - config.spare)  # at most
    bases_at = 1 + programs * config.subtiles + 2 * tiles + tokens * config.int8_down
    counters = bases_at + experts * max(2 * round_up(width), hidden_pad) // 64 * config.int8
    h_values = (slots + tiles * config.spare) * round_up(width)
    starts, scratch_bytes = carve(
        tokens * hidden_pad * 2,
        tokens * hidden_pad * config.int8,
        tokens * 4,
        slots * 4,
        (experts + 1) * 4,
        counters * 4,
        h_values * 2,
        h_values * config.int8_down,
        h_values // 16 * config.int8_down,
        tiles * most_down_parts * config.entry_bytes * config.int8_down,
        programs * config.partial_rows * 1024,
        512,
        0 if features.atomic else slots * hidden * 2,
    )
    # The int8 route needs a token's largest scale, and so the whole token in one program.
    piece = 1 << (hidden_pad - 1).bit_length() if config.int8 else 4096 if tokens > 64 else 2048
    first_early = experts
    if tokens * hidden <= EARLY_INPUTS and not config.int8:
        first_early -= int(programs / columns / active_share(slots, experts))

    scouts = likely_variants(config, slots, experts)
    rehearsals = sum(variant << 5 * i for i, variant in enumerate(scouts))
    sweep_from = SWEEP_WEIGHTS // (3 * hidden * width)
    blocks = column_blocks if by_columns else long_blocks
    schedule = int(by_columns), blocks, most_down_parts, sweep_from, len(scouts), rehearsals
    return _Plan(
        _prepare_kernel(config, piece, dtypes, device),
        experts + tokens * -(-hidden_pad // piece),
        (*starts[:6], counters, slots, experts, hidden // 32, columns, first_early),
        _main_kernel(config, dtypes[0], device),
        programs,
        (*starts, bases_at, experts, top_k, hidden, width, *schedule),
        starts[-1],
        scratch_bytes,
    )


def hopper_launches(
    x: Tensor, experts: Experts, weights: Tensor, ids: Tensor, out: Tensor, rounding: Rounding | None, atomic: bool
) -> list[Launch]:
    features, count, device = features_of(experts, rounding, atomic), experts.count, x.device
    cycles = CYCLES.get()
    counting = cycles is not None and cycles.device == device
    plan = _plan((*ids.shape, count, experts.hidden, experts.width), features, counting, (x.dtype, ids.dtype), device)
    scratch = torch.empty(plan.scratch_bytes, dtype=torch.uint8, device=device)
    shared = cycles if counting else scratch, scratch
    prepare_tensors = x, ids, out, experts.gate_up.codes, *shared
    tensors = weights, out, *experts.gate_up, *experts.down, *biases_of(experts, weights), *shared
    launches = [
        Launch(plan.prepare, plan.prepare_programs, (*prepare_tensors, *plan.prepare_numbers)),
        Launch(plan.main, plan.main_programs, (*tensors, *plan.main_numbers, *map(float, experts.swiglu))),
    ]
    if not atomic:
        launches.append(combine_launch(ids, out, scratch, plan.rows_at, count))
    return launches


hopper_forward = partial(run_in_pieces, hopper_launches)
