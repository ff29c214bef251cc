"""The Hopper backend's host side: two launches for each piece of a batch, or three with the fixed-order combine."""

from functools import cache, lru_cache, partial
from typing import NamedTuple

import torch
from torch import Tensor

from mxmoe.experts import PLAIN_SWIGLU, Experts
from mxmoe.formats import Rounding
from mxmoe.gpu.combine import combine_launch
from mxmoe.gpu.launch import Kernel, Launch
from mxmoe.gpu.pieces import carve, run_in_pieces
from mxmoe.hopper.kernel import mxmoe_experts
from mxmoe.hopper.prepare import mxmoe_prepare
from mxmoe.hopper.tiling import Config, Features, configure
from mxmoe.shuffle import round_up

OUT_BYTES_IN_L2 = 24 << 20  # a larger result is added to by columns, so that the part being added to stays in L2
DEV = dict(early=0, piece=4096)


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
    return Kernel(mxmoe_prepare, constants | {"INT8": config.int8, "ZERO_OUT": config.atomic}, num_warps=8)


@cache
def _main_kernel(config: Config, *variant: object) -> Kernel:
    return Kernel(mxmoe_experts, {"C": config}, num_warps=8, maxnreg=168, launch_pdl=True)


@lru_cache(maxsize=4096)
def _plan(
    shape: tuple[int, int, int, int, int], features: Features, dtypes: tuple[torch.dtype, ...], device: torch.device
) -> _Plan:
    tokens, top_k, experts, hidden, width = shape
    slots, hidden_pad, columns, programs = tokens * top_k, round_up(hidden), -(-width // 128), multiprocessors(device)
    config = configure(slots, experts, width, features)
    counters = 1 + programs * config.subtiles + experts + slots // config.tile
    (*shared_starts, h_at, partials_at, rows_at), scratch_bytes = carve(
        tokens * hidden_pad * 2,
        tokens * hidden_pad * config.int8,
        tokens * 4,
        experts * columns * 4,
        slots * 4,
        (experts + 1) * 4,
        counters * 4,
        slots * round_up(width) * 2,
        programs * config.partial_rows * 1024,
        0 if features.atomic else slots * hidden * 2,
    )
    # The int8 route needs a token's largest scale, and so the whole token in one program.
    piece = 1 << (hidden_pad - 1).bit_length() if config.int8 else DEV["piece"] if tokens > 64 else 2048
    first_early = max(0, experts - int(programs / columns / (1 - (1 - 1 / experts) ** slots))) if DEV["early"] else experts
    by_columns = features.atomic and tokens * hidden * 2 > OUT_BYTES_IN_L2
    return _Plan(
        _prepare_kernel(config, piece, dtypes, device),
        experts + experts * columns * config.int8 + tokens * -(-hidden_pad // piece),
        (*shared_starts, counters, slots, experts, hidden // 32, columns, first_early, min(DEV["early"], hidden_pad // 256) * 2048),
        _main_kernel(config, dtypes[0], device),
        programs,
        (*shared_starts, h_at, partials_at, rows_at, experts, top_k, hidden, width, int(by_columns)),
        rows_at,
        scratch_bytes,
    )


def hopper_launches(
    x: Tensor, experts: Experts, weights: Tensor, ids: Tensor, out: Tensor, rounding: Rounding | None, atomic: bool
) -> list[Launch]:
    first_bias, second_bias, swiglu = experts.gate_up_bias, experts.down_bias, experts.swiglu
    features = Features(rounding, atomic, first_bias is not None, second_bias is not None, swiglu == PLAIN_SWIGLU)
    count, device = experts.count, x.device
    plan = _plan((*ids.shape, count, experts.hidden, experts.width), features, (x.dtype, ids.dtype), device)
    scratch = torch.empty(plan.scratch_bytes, dtype=torch.uint8, device=device)
    # Any fp32 tensor stands in for a bias that is not read.
    biases = weights if first_bias is None else first_bias, weights if second_bias is None else second_bias
    tensors = weights, out, *experts.gate_up, *experts.down, *biases, scratch
    launches = [
        Launch(plan.prepare, plan.prepare_programs, (x, ids, out, *experts.gate_up, scratch, *plan.prepare_numbers)),
        Launch(plan.main, plan.main_programs, (*tensors, *plan.main_numbers, *map(float, swiglu))),
    ]
    if not atomic:
        launches.append(combine_launch(ids, out, scratch, plan.rows_at, count))
    return launches


hopper_forward = partial(run_in_pieces, hopper_launches)
