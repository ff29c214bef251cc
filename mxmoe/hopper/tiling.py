"""The kernel's compile-time settings, as a pure function of the layer's shape and features."""

import os
from dataclasses import dataclass
from itertools import pairwise
from typing import NamedTuple

from mxmoe.formats import Rounding
from mxmoe.shuffle import round_up

SHARED_BYTES = 227 * 1024 - 256  # less what Triton takes for itself
PROMOTED_TILE = 48  # the most tokens for which registers hold two sets of sums
SMALL_SIZES = (8, 16, 24, 32, 48)
LARGE_SIZES = (16, 32, 48, 64, 96, 128, 144)
LARGE_FROM = 24  # slots for each expert
EXTRA: dict = {}


class Features(NamedTuple):
    rounding: Rounding | None
    atomic: bool
    gate_up_bias: bool
    down_bias: bool
    plain_swiglu: bool


@dataclass(frozen=True)
class Variant:
    """One copy of the inner loop. A task takes the smallest that holds its tokens."""

    int8: bool
    tokens: int
    surely: int  # tokens that any task of this variant has


@dataclass(frozen=True)
class Config:
    variants: tuple[Variant, ...]
    tile: int  # the most tokens of a task
    bf16_tile: int  # the same for a gate/up product in bf16
    subtiles: int  # such products to a tile
    partial_rows: int
    most_parts: int
    expert_slots: int
    loader_registers: int
    # Shared memory, in this order
    ring_bytes: int
    task_bytes: int
    ends_at: int
    sources_at: int
    plan_at: int
    barriers_at: int
    shared_bytes: int
    # Features
    odd_width: bool  # the expert width is an odd number of 128s
    int8: bool
    quantise: bool
    carry: int
    ties_away: bool
    atomic: bool
    gate_up_bias: bool
    down_bias: bool
    plain_swiglu: bool
    long_inputs: int = 1024
    short_inputs: int = 512
    prefetch_down: int = 131072
    turns_from: int = 64
    long_to: int = 48
    most_stages: int = 5
    split_first: bool = False
    offload: int = 1
    fence: bool = False
    trace: bool = False


def _chosen(slots: int, experts: int, quantise: bool) -> tuple[tuple[int, ...], bool]:
    """Token counts to compile for, and whether to try int8. MXMOE_TILES and MXMOE_ROUTE override them."""
    large = slots >= LARGE_FROM * experts
    sizes, route = LARGE_SIZES if large else SMALL_SIZES, os.environ.get("MXMOE_ROUTE", "").lower()
    if route not in ("", "int8", "bf16"):
        raise ValueError(f"MXMOE_ROUTE must be int8 or bf16, got {route!r}")
    if tiles := os.environ.get("MXMOE_TILES"):
        allowed = [str(size) for size in (8, 24, *range(16, 145, 16))]
        if not set(tiles.split("+")) <= set(allowed) or max(map(int, tiles.split("+"))) % 16:
            raise ValueError(f"MXMOE_TILES must be sizes of 8, 24 or 16s to 144, like 8+16+64, ending in a 16; got {tiles!r}")
        sizes = tuple(sorted({int(size) for size in tiles.split("+")}))
    return sizes, quantise and (route == "int8" or (large and not route))


def configure(slots: int, experts: int, width: int, features: Features) -> Config:
    rounding = features.rounding
    sizes, int8 = _chosen(slots, experts, rounding is not None)
    if rounding and sizes[0] > PROMOTED_TILE:
        sizes = (PROMOTED_TILE, *sizes)
    tile = sizes[-1]
    bf16_tile = max(size for size in sizes if not rounding or size <= PROMOTED_TILE)
    subtiles = -(-tile // bf16_tile)
    expert_slots, task_bytes = max(512, 1 << experts.bit_length()), 64 + tile * 8
    tables = 7 * task_bytes, 4 * round_up(experts + 1, 320), 4 * round_up(tile, 32), 64, 128
    ring_bytes = (SHARED_BYTES - round_up(sum(tables))) // 1024 * 1024
    return Config(**dict(
        variants=tuple(Variant(route, size, less) for route in (False, True)[: 1 + int8] for less, size in pairwise((0, *sizes))),
        tile=tile,
        bf16_tile=bf16_tile,
        subtiles=subtiles,
        partial_rows=subtiles * bf16_tile,
        most_parts=8 if tile <= PROMOTED_TILE else 4,
        expert_slots=expert_slots,
        loader_registers=88 if tile <= PROMOTED_TILE else 56,
        ring_bytes=ring_bytes,
        task_bytes=task_bytes,
        ends_at=ring_bytes + sum(tables[:1]),
        sources_at=ring_bytes + sum(tables[:2]),
        plan_at=ring_bytes + sum(tables[:3]),
        barriers_at=ring_bytes + sum(tables[:4]),
        shared_bytes=ring_bytes + round_up(sum(tables)),
        odd_width=round_up(width, 128) % 256 != 0,
        int8=int8,
        quantise=rounding is not None,
        carry=rounding.carry if rounding else 0,
        ties_away=bool(rounding and rounding.ties_away),
        atomic=features.atomic,
        gate_up_bias=features.gate_up_bias,
        down_bias=features.down_bias,
        plain_swiglu=features.plain_swiglu,
    ) | EXTRA)
