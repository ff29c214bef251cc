"""The portable backend's host side: three launches for each piece of a batch, or four with the fixed-order combine."""

from functools import cache, lru_cache, partial
from typing import Any

import torch
from torch import Tensor

from mxmoe.experts import Experts
from mxmoe.formats import BLOCK, Rounding
from mxmoe.gpu.combine import combine_launch
from mxmoe.gpu.features import Features, biases_of, features_of
from mxmoe.gpu.launch import Kernel, Launch
from mxmoe.gpu.pieces import carve, run_in_pieces
from mxmoe.portable.prepare import PIECE_BLOCKS, most_tiles, mxmoe_prepare
from mxmoe.portable.products import mxmoe_down, mxmoe_gate_up
from mxmoe.portable.tiling import Tiling, choose_tiling
from mxmoe.shuffle import round_up


@cache
def architecture(device: torch.device) -> str:
    properties = torch.cuda.get_device_properties(device)
    return properties.gcnArchName.split(":")[0] if torch.version.hip else f"sm_{properties.major}{properties.minor}"


@cache
def _kernels(tiling: Tiling, features: Features, *variant: object) -> tuple[Kernel, Kernel, Kernel]:
    """The kernels name their constants as the fields of `tiling` and `features`, in capitals."""
    known = {name.upper(): value for name, value in (tiling._asdict() | features._asdict()).items()}

    def kernel(function: Any, **options: Any) -> Kernel:
        return Kernel(function, {name: known[name] for name in function.arg_names if name.isupper()}, **options)

    # Each vendor's compiler ignores the other's option. The shuffled layout was made for AMD's instruction of 16 rows.
    product = partial(
        kernel, num_warps=tiling.warps, num_stages=tiling.stages, maxnreg=tiling.registers, matrix_instr_nonkdim=16
    )
    return kernel(mxmoe_prepare, num_warps=4), product(mxmoe_gate_up), product(mxmoe_down)


@lru_cache(maxsize=4096)
def _plan(
    shape: tuple[int, int, int, int, int], features: Features, name: str, *variant: object
) -> tuple[list[Launch], int, int]:
    """The launches without their tensors, the place of the slots' rows, and the bytes of scratch."""
    tokens, top_k, experts, hidden, width = shape
    slots = tokens * top_k
    tiling = choose_tiling(name, slots, experts, features.carry != 0)
    tiles = most_tiles(experts, slots, tiling.tokens)
    x_blocks, h_blocks = tokens * round_up(hidden) // BLOCK, slots * round_up(width) // BLOCK
    block_bytes = (BLOCK // 2, 1) if tiling.packed else (BLOCK * 2, 0)
    (x_at, x_scales_at, h_at, h_scales_at, slot_of_row_at, tiles_at, offsets_at, rows_at), scratch_bytes = carve(
        *(blocks * size for blocks in (x_blocks, h_blocks) for size in block_bytes),
        slots * 4,
        tiles * 16,
        (experts + 1) * 4,
        0 if features.atomic else slots * hidden * 2,
    )
    prepare, gate_up, down = _kernels(tiling, features, name, *variant)
    first = x_at, x_scales_at, slot_of_row_at, tiles_at, offsets_at, tiles, slots, experts, hidden // BLOCK
    common = slot_of_row_at, tiles_at, h_at, h_scales_at, top_k, hidden // BLOCK, width // BLOCK
    launches = [
        Launch(prepare, experts + tokens * -(-hidden // (BLOCK * PIECE_BLOCKS.value)), first),
        Launch(gate_up, tiles * 2 * round_up(width) // tiling.outputs, (x_at, x_scales_at, *common)),
        Launch(down, tiles * -(-hidden // tiling.outputs), (rows_at, *common)),
    ]
    return launches, rows_at, scratch_bytes


def portable_launches(
    x: Tensor, experts: Experts, weights: Tensor, ids: Tensor, out: Tensor, rounding: Rounding | None, atomic: bool
) -> list[Launch]:
    features = features_of(experts, rounding, atomic)
    shape = *ids.shape, experts.count, experts.hidden, experts.width
    plan = _plan(shape, features, architecture(x.device), x.dtype, ids.dtype, x.device)
    (prepare, gate_up, down), rows_at, scratch_bytes = plan
    scratch = torch.empty(scratch_bytes, dtype=torch.uint8, device=x.device)
    first_bias, second_bias = biases_of(experts, weights)
    first, second = (*experts.gate_up, first_bias, scratch), (*experts.down, second_bias, weights, out, scratch)
    launches = [
        Launch(prepare.kernel, prepare.programs, (x, ids, out, scratch, *prepare.arguments)),
        Launch(gate_up.kernel, gate_up.programs, (*first, *gate_up.arguments, *map(float, experts.swiglu))),
        Launch(down.kernel, down.programs, (*second, *down.arguments)),
    ]
    if not atomic:
        launches.append(combine_launch(ids, out, scratch, rows_at, experts.count))
    return launches


def portable_forward(
    x: Tensor,
    experts: Experts,
    weights: Tensor,
    ids: Tensor,
    out: Tensor,
    rounding: Rounding | None,
    deterministic: bool,
) -> None:
    slow_atomics = architecture(x.device).startswith("sm_8")  # in bf16, each is a compare-and-swap loop
    run_in_pieces(portable_launches, x, experts, weights, ids, out, rounding, deterministic or slow_atomics)
