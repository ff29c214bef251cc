"""The `amd-moe-mxfp4` entry: aiter's kernels on ROCm, mxmoe's elsewhere.

Flags are read once, at import. For each shape, a flag set in the environment comes first, then the table that
`ab --save` writes, then the default. docs/submission.md describes them. aiter itself also reads
AITER_USE_OPUS_MOE_SORTING, AITER_CONFIG_FMOE and AITER_BYPASS_TUNE_CONFIG.

The aiter path is written against aiter's source at the contest's commit, f3be04a, and has never run on an AMD GPU.
"""

import json
import math
import os
import sys
from collections.abc import Callable, Mapping
from functools import cache, partial
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor

from mxmoe.experts import Experts
from mxmoe.formats import CONTEST, quantize
from mxmoe.layer import fused_moe
from mxmoe.shuffle import shuffle_codes, shuffle_scales
from task import input_t, output_t

BLOCKS = (32, 64, 128)  # the rows of aiter's two-stage MXFP4 tiles
ONE_STAGE_BLOCK = 32  # the rows of its 1-stage tiles
ONE_STAGE_EXPERTS = 33
TILE_COLUMNS = 128

SWITCH = {"0": False, "1": True, "false": False, "true": True, "off": False, "on": True, "no": False, "yes": True}
FLAGS: dict[str, tuple[str, Mapping[str, Any]]] = {  # the field of Settings that a flag sets, and its values
    "SUBMISSION_MOE_BACKEND": ("backend", {"aiter": "aiter", "mxmoe": "mxmoe"}),
    "SUBMISSION_MOE_BLOCK_M": ("block_m", {str(value): value for value in ("tokens", "occupancy", "aiter", *BLOCKS)}),
    "SUBMISSION_MOE_ENABLE_1STAGE_OVERRIDE": ("one_stage", SWITCH),
    "SUBMISSION_MOE_1STAGE_BLOCK_M": ("one_stage_block", {str(ONE_STAGE_BLOCK): ONE_STAGE_BLOCK}),
    "SUBMISSION_MOE_1STAGE_DISPATCH_POLICY": ("dispatch_policy", {"0": 0, "1": 1, "2": 2}),
    "SUBMISSION_MOE_1STAGE_USE_RAW_WEIGHTS": ("raw_weights", SWITCH),
    "SUBMISSION_MOE_1STAGE_USE_RAW_SCALES": ("raw_scales", SWITCH),
    "SUBMISSION_MOE_1STAGE_DEBUG": ("debug", SWITCH),
}
WHY_NO_OTHER = {
    "block_m": "aiter's MXFP4 kernels have no other tile",
    "one_stage_block": "the 1-stage kernels have 32-row tiles, and would misread any other sort",
}
TABLE_FLAG = "SUBMISSION_MOE_TABLE"
TABLE_FORMAT = 1


class Settings(NamedTuple):
    backend: str = "aiter" if torch.version.hip else "mxmoe"
    block_m: str | int = "occupancy"
    one_stage: bool = False
    one_stage_block: int = ONE_STAGE_BLOCK
    dispatch_policy: int = 0
    raw_weights: bool = False
    raw_scales: bool = False
    debug: bool = False


class Shape(NamedTuple):
    """A case of a suite, under the suite's keys."""

    bs: int
    dhidden: int
    dexpert: int
    nroutedexperts: int
    nexpertspertoken: int
    nsharedexperts: int


def parse_flags(flags: Mapping[str, str]) -> dict[str, Any]:
    """The fields of Settings that `flags` sets. An empty value sets nothing."""
    fields = {}
    for flag, (field, values) in FLAGS.items():
        if text := flags.get(flag, "").strip().lower():
            if text not in values:
                why = f" ({WHY_NO_OTHER[field]})" if field in WHY_NO_OTHER else ""
                raise ValueError(f"{flag} cannot be {flags[flag]!r}{why}; choose from {', '.join(values)}")
            fields[field] = values[text]
    return fields


def load_table(where: str) -> dict[Shape, dict[str, Any]]:
    """The fields of Settings for each shape. `where` is a file, the table's own text, `off`, or empty."""
    default = Path(__file__).with_suffix(".table.json")
    if where.lower() == "off" or not (where or default.exists()):
        return {}
    is_text = where.startswith("{")
    try:
        table = json.loads(where if is_text else Path(where or default).read_bytes())
        if table["format"] != TABLE_FORMAT:
            raise ValueError(f"its format is {table['format']!r}, and this file reads {TABLE_FORMAT}")
        return dict(map(_table_entry, table["shapes"]))
    except (OSError, ValueError, KeyError, TypeError, AttributeError) as error:
        cause = f"it lacks {error}" if isinstance(error, KeyError) else error
        raise ValueError(f"{TABLE_FLAG}: cannot use {'the table' if is_text else where or default}: {cause}") from None


def _table_entry(entry: Mapping[str, Any]) -> tuple[Shape, dict[str, Any]]:
    flags = {flag: str(value) for flag, value in entry["flags"].items()}
    for flag, value in flags.items():
        if flag not in FLAGS and os.environ.get(flag) != value:
            raise ValueError(f"{flag} cannot be set for one shape; set {flag}={value} for the whole run, or remove it")
    return Shape(*(int(entry["spec"][key]) for key in Shape._fields)), parse_flags(flags)


def block_by_tokens(tokens: int) -> int:
    return 32 if tokens <= 128 else 64 if tokens <= 512 else 128


def block_by_occupancy(shape: Shape, compute_units: int) -> int:
    """The block whose waves of workgroups load the least, by a model that no measurement has confirmed.

    A workgroup loads its block of tokens and TILE_COLUMNS rows of weights. So a taller block reads each expert fewer
    times, but pads more and leaves fewer workgroups to fill the last wave.
    """
    pairs = shape.bs * shape.nexpertspertoken
    active = max(1, min(shape.nroutedexperts, pairs))

    def cost(block: int) -> int:
        routed = active * max(1.0, pairs / active / block + 0.5)  # an expert's last block is half full on average
        blocks = routed + shape.nsharedexperts * math.ceil(shape.bs / block)
        waves = math.ceil(blocks * math.ceil(shape.dexpert / TILE_COLUMNS) / compute_units)
        return waves * (block + TILE_COLUMNS)

    return min(BLOCKS, key=cost)


def choose_block(choice: str | int, shape: Shape, compute_units: int, fixed_tile: int | None) -> int | None:
    """The sort block, or None for aiter's own. `fixed_tile` is that of a kernel which aiter has picked by name."""
    if isinstance(choice, int):
        if fixed_tile not in (None, choice):
            raise ValueError(
                f"SUBMISSION_MOE_BLOCK_M={choice} cannot run {shape}: aiter picks a kernel with {fixed_tile}-row tiles "
                "there, which would misread the sort. If it comes from a tuned row, AITER_BYPASS_TUNE_CONFIG=1 drops it"
            )
        return choice
    if choice == "aiter" or fixed_tile is not None:
        return None
    return block_by_tokens(shape.bs) if choice == "tokens" else block_by_occupancy(shape, compute_units)


class Aiter:
    """The calls into aiter. They pass optional arguments by keyword, since its later commits insert new ones."""

    def __init__(self) -> None:
        if os.environ.get("AITER_KSPLIT", "0").strip() not in ("0", "1"):
            raise ValueError("AITER_KSPLIT above 1 makes aiter skip activation quantisation, which is a wrong result")
        try:
            from aiter import ActivationType, QuantType
            from aiter.fused_moe import fused_moe, fused_moe_1stage, get_2stage_cfgs, get_padded_M, moe_sorting
            from aiter.jit.utils.chip_info import get_cu_num
            from aiter.utility.fp4_utils import dynamic_mxfp4_quant
        except ImportError as error:
            raise ImportError(
                f"the aiter path needs AMD's aiter, built from github.com/ROCm/aiter ({error}). The package of that "
                "name on PyPI is another project. SUBMISSION_MOE_BACKEND=mxmoe runs without it"
            ) from error
        self.kind = {"activation": ActivationType.Silu, "quant_type": QuantType.per_1x32}
        self.fused_moe, self.fused_moe_1stage, self.moe_sorting = fused_moe, fused_moe_1stage, moe_sorting
        self.get_2stage_cfgs, self.get_padded_M = get_2stage_cfgs, get_padded_M
        self.dynamic_mxfp4_quant = dynamic_mxfp4_quant
        self.compute_units: int = get_cu_num()

    def fixed_tile(self, shape: Shape, hidden_pad: int, expert_pad: int) -> int | None:
        """The tile of aiter's kernels for this shape, or None if they follow the sort block that they are given."""
        fp4 = torch.float4_e2m1fn_x2
        plan = self.get_2stage_cfgs(
            token=self.get_padded_M(shape.bs),
            model_dim=shape.dhidden + hidden_pad,
            inter_dim=shape.dexpert + expert_pad,
            expert=shape.nroutedexperts + shape.nsharedexperts,
            topk=shape.nexpertspertoken + shape.nsharedexperts,
            dtype=torch.bfloat16,
            q_dtype_a=fp4,
            q_dtype_w=fp4,
            q_type=self.kind["quant_type"],
            use_g1u1=True,
            activation=self.kind["activation"],
            doweight_stage1=False,
            hidden_pad=hidden_pad,
            intermediate_pad=expert_pad,
        )
        # Only Composable Kernel's two stages, given an empty kernel name, dispatch on the block.
        names = [getattr(stage, "keywords", {}).get("kernelName") for stage in (plan.stage1, plan.stage2)]
        return None if names == ["", ""] else int(plan.block_m)

    def quantizes_as_contest(self, device: torch.device) -> bool:
        """Its one-launch quantiser does at the contest's commit, and no longer in later ones."""
        ties = torch.arange(256, device=device) % 32 / 4
        x = torch.stack([ties.clamp(max=6.5), ties.clamp(max=7)]).bfloat16()  # either side of the scale's step
        pairs = zip(self.dynamic_mxfp4_quant(x), quantize(x, CONTEST), strict=True)
        return all(torch.equal(theirs.view(torch.uint8)[: len(x)], ours) for theirs, ours in pairs)

    def two_stage(self, block_m: int | None, hidden_pad: int, expert_pad: int, data: input_t) -> output_t:
        x, _, _, _, _, gate_up, down, gate_up_scale, down_scale, weights, ids, _ = data
        out = self.fused_moe(
            torch.nn.functional.pad(x, (0, hidden_pad)) if hidden_pad else x,  # aiter takes the weights' width for x's
            _tagged(gate_up),
            _tagged(down),
            weights,
            ids,
            w1_scale=gate_up_scale,
            w2_scale=down_scale,
            block_size_M=block_m,
            hidden_pad=hidden_pad,
            intermediate_pad=expert_pad,
            **self.kind,
        )
        return out[:, :-hidden_pad].contiguous() if hidden_pad else out

    def one_stage(self, settings: Settings, quantizer: Callable[[Tensor], Any], data: input_t) -> output_t:
        """One fused assembly kernel. How it rounds between its two products is unverified."""
        x, weights, ids = data[0], data[9], data[10]
        gate_up, down = map(shuffle_codes, data[1:3]) if settings.raw_weights else data[5:7]
        gate_up_scale, down_scale = map(shuffle_scales, data[3:5]) if settings.raw_scales else data[7:9]
        block = settings.one_stage_block
        sorted_slots = self.moe_sorting(
            ids, weights, len(down), x.shape[1], x.dtype, block_size=block, dispatch_policy=settings.dispatch_policy
        )
        codes, scales = quantizer(x)  # given bf16, this path would round by another rule than the reference's
        return self.fused_moe_1stage(
            codes.view(gate_up.dtype),
            gate_up,
            down,
            ids.shape[1],
            *sorted_slots,
            isG1U1=True,
            block_size_M=block,
            q_dtype_a=gate_up.dtype,
            q_dtype_w=gate_up.dtype,
            w1_scale=gate_up_scale,
            w2_scale=down_scale,
            a1_scale=scales.view(torch.float8_e8m0fnu),
            M=len(x),
            device=x.device,
            doweight_stage1=False,
            **self.kind,
        )


def _tagged(codes: Tensor) -> Tensor:
    """aiter reads shuffled bytes as raw unless they carry this attribute, which `clone` and `to` drop."""
    if not getattr(codes, "is_shuffled", False):
        codes = codes.detach()
        vars(codes)["is_shuffled"] = True
    return codes


def run_mxmoe(data: input_t) -> output_t:
    x, _, _, _, _, gate_up, down, gate_up_scale, down_scale, weights, ids, config = data
    hidden, width = config["d_hidden"], config["d_expert"]
    experts = Experts.from_shuffled(gate_up, gate_up_scale, down, down_scale, hidden=hidden, width=width)
    return fused_moe(x, experts, weights, ids, activations="mxfp4")


@cache
def plan_call(
    sizes: tuple[int, ...], padded_hidden: int, padded_expert: int, device: torch.device
) -> Callable[[input_t], output_t]:
    """What to run for a shape. It depends on sizes and settings alone, never on a tensor."""
    shape = Shape(*sizes)
    settings = Settings(**(TABLE.get(shape, {}) | ASKED))
    hidden_pad, expert_pad = padded_hidden - shape.dhidden, padded_expert - shape.dexpert
    fits_one_stage = shape.nroutedexperts + shape.nsharedexperts == ONE_STAGE_EXPERTS and not hidden_pad + expert_pad
    run: Callable[[input_t], output_t]
    if settings.backend == "mxmoe":
        path, run = "mxmoe", run_mxmoe
    elif settings.one_stage and fits_one_stage:
        aiter = Aiter()
        is_same = aiter.quantizes_as_contest(device)
        path = f"aiter, 1 stage, input quantised by {'aiter' if is_same else 'torch'}"
        quantizer = aiter.dynamic_mxfp4_quant if is_same else partial(quantize, rounding=CONTEST)
        run = partial(aiter.one_stage, settings, quantizer)
    else:
        aiter = Aiter()
        tile = aiter.fixed_tile(shape, hidden_pad, expert_pad)
        block_m = choose_block(settings.block_m, shape, aiter.compute_units, tile)
        path = f"aiter, 2 stages, block {block_m or tile or 'chosen by aiter'}"
        run = partial(aiter.two_stage, block_m, hidden_pad, expert_pad)
    if settings.debug:
        print(f"{shape}: {path}", file=sys.stderr)
    return run


def custom_kernel(data: input_t) -> output_t:
    config = data[11]
    sizes = (
        data[0].shape[0],
        config["d_hidden"],
        config["d_expert"],
        config["n_routed_experts"],
        config["n_experts_per_token"],
        config["n_shared_experts"],
    )
    return plan_call(sizes, config["d_hidden_pad"], config["d_expert_pad"], data[0].device)(data)


ASKED = parse_flags(os.environ)
TABLE = load_table(os.environ.get(TABLE_FLAG, "").strip())

if Settings(**ASKED).backend == "mxmoe" and ASKED.keys() - {"backend", "debug"}:
    print("block_M and 1-stage flags act on the aiter path only (SUBMISSION_MOE_BACKEND=aiter)", file=sys.stderr)
