"""The kernel's compile-time settings, as a pure function of the layer's shape and features."""

import os
from dataclasses import dataclass
from itertools import accumulate, pairwise

from mxmoe.gpu.features import Features
from mxmoe.shuffle import round_up

SMALL_SIZES = (8, 16, 24, 32, 40, 48, 64)  # tokens of a task; the last only if the routing is crowded
LARGE_SIZES = (16, 32, 48, 64, 80, 96, 112, 128, 136, 144)
LARGE_FROM = 44  # slots for each expert
LARGE_BATCH = 256  # tokens, enough to crowd an expert
LARGE_BATCH_FROM = 32  # slots for each expert, in such a batch
PROMOTED_TILE = 64  # the most tokens for which registers hold two sets of sums
PROMOTED_SUBTILE = 48  # the same beside larger tiles, whose code needs registers too
LONG_STAGES_TO = 64  # the most tokens for which a bf16 stage holds two halves
BY_WARPS_TO = 16  # the most tokens for which mma beats wgmma
MOST_STAGES = 5
FIELD_BYTES = 64  # of a task's description, before its entries
SPARE_ROWS = 16
INT8_DOWN_HIDDEN = 2048  # the least sizes for which down products gain by int8
INT8_DOWN_WIDTH = 1024
INT8_DOWN_OUTPUTS = 10_000_000  # of all slots; with fewer, blocks would stand idle while h is converted
SHARED_BYTES = 227 * 1024 - 256  # less what Triton takes for itself


@dataclass(frozen=True)
class Variant:
    """One copy of the inner loop. A task takes the smallest that serves its product and holds its tokens."""

    int8: bool
    gate_up: bool
    down: bool
    tokens: int
    surely: int  # tokens that any down task of this variant has
    halves: int  # of a stage
    by_warps: bool = False  # with mma, not wgmma


@dataclass(frozen=True)
class Config:
    variants: tuple[Variant, ...]
    tile: int  # the most tokens of a task
    usual_tile: int  # the same unless the routing crowds into few experts
    bf16_tile: int  # the same for a gate/up product in bf16
    subtiles: int  # such products to a tile
    partial_rows: int  # tokens for which a part of a split product has room
    most_parts: int
    tiles_in_step: int  # of one expert, that read its weights at about the same time
    may_sweep: bool  # L2, which pays only where memory is the limit
    slow_start: int  # stages that are copied only two at a time
    expert_slots: int
    odd: bool  # a product has an odd number of halves, so that its last stage may be half empty
    # Shared memory, in this order
    ring_bytes: int
    task_bytes: int
    ends_at: int
    sources_at: int
    plan_at: int
    barriers_at: int
    shared_bytes: int
    # Features
    counting: bool  # cycles, for a profile
    int8: bool
    int8_down: bool
    quantise: bool
    carry: int
    ties_away: bool
    atomic: bool
    gate_up_bias: bool
    down_bias: bool
    plain_swiglu: bool

    @property
    def spare(self) -> int:
        """Rows that a tile keeps free for `h_int8`."""
        return SPARE_ROWS * self.int8_down

    @property
    def entry_bytes(self) -> int:
        """Of all entries of a task."""
        return self.task_bytes - FIELD_BYTES


def _sizes(large: bool) -> tuple[int, ...]:
    if not (text := os.environ.get("MXMOE_TILES")):
        return LARGE_SIZES if large else SMALL_SIZES
    sizes = sorted({int(size) if size.strip().isdecimal() else 0 for size in text.split("+")})
    if not set(sizes) <= set(range(8, 145, 8)) or sizes[-1] % 16 or sizes[0] > PROMOTED_SUBTILE or len(sizes) > 10:
        raise ValueError(
            f"MXMOE_TILES must be up to ten multiples of 8, like 16+48+128: the smallest at most {PROMOTED_SUBTILE}, "
            f"and the largest a multiple of 16 up to 144; got {text!r}"
        )
    return tuple(sizes)


def _route() -> str:
    route = os.environ.get("MXMOE_ROUTE", "").lower()
    if route not in ("", "int8", "bf16"):
        raise ValueError(f"MXMOE_ROUTE must be int8 or bf16, got {route!r}")
    return route


def _variants(sizes: tuple[int, ...], bf16_tile: int, int8: bool, int8_down: bool) -> tuple[Variant, ...]:
    def bf16(gate_up: bool, down: bool, size: int, surely: int) -> Variant:
        return Variant(False, gate_up, down, size, surely, 2 if size <= LONG_STAGES_TO else 1, size <= BY_WARPS_TO)

    spans = list(pairwise((0, *sizes)))
    if not int8:
        return tuple(bf16(size <= bf16_tile, True, size, less) for less, size in spans)
    int8_sizes = [size for size in sizes if size < 32 or size % 16 == 0]  # as wgmma allows
    return (
        *(Variant(True, True, int8_down, size, less, 2) for less, size in pairwise((0, *int8_sizes))),
        bf16(True, False, bf16_tile, 0),
        *(bf16(False, True, size, less) for less, size in spans),
    )


def configure(
    tokens: int, slots: int, experts: int, hidden: int, width: int, features: Features, counting: bool = False
) -> Config:
    quantise, large = features.carry != 0, slots >= (LARGE_FROM if tokens < LARGE_BATCH else LARGE_BATCH_FROM) * experts
    sizes, route = _sizes(large), _route()
    int8 = quantise and (route == "int8" if route else large)
    tile = bf16_tile = sizes[-1]
    if quantise and tile > PROMOTED_TILE:
        bf16_tile = max(size for size in sizes if size <= PROMOTED_SUBTILE)
    subtiles, task_bytes = -(-tile // bf16_tile), FIELD_BYTES + tile * (12 if int8 else 8)
    pays = hidden >= INT8_DOWN_HIDDEN and width >= INT8_DOWN_WIDTH and slots * hidden >= INT8_DOWN_OUTPUTS
    # The kernel judges the batch by its first 128 tokens, and only atomics can add a second row to a token.
    int8_down = int8 and large and min(tile, tokens) >= 128 and features.atomic and (pays or route == "int8")
    tables = (MOST_STAGES + 2) * task_bytes, 4 * round_up(experts + 1, 320), 4 * tile, 64, 128
    ring_bytes = (SHARED_BYTES - round_up(sum(tables))) // 1024 * 1024
    _, ends_at, sources_at, plan_at, barriers_at, end = accumulate(tables, initial=ring_bytes)
    return Config(
        variants=_variants(sizes, bf16_tile, int8, int8_down),
        tile=tile,
        usual_tile=sizes[-2] if sizes is SMALL_SIZES else tile,
        bf16_tile=bf16_tile,
        subtiles=subtiles,
        partial_rows=subtiles * bf16_tile,
        most_parts=8 if tile <= PROMOTED_TILE else 4,
        tiles_in_step=4 if large else 1,
        may_sweep=not large,
        slow_start=8 if large else 28,
        expert_slots=max(512, 1 << experts.bit_length()),
        odd=any(round_up(inputs, 128) % 256 for inputs in (hidden, width)),
        ring_bytes=ring_bytes,
        task_bytes=task_bytes,
        ends_at=ends_at,
        sources_at=sources_at,
        plan_at=plan_at,
        barriers_at=barriers_at,
        shared_bytes=round_up(end),
        counting=counting,
        int8=int8,
        int8_down=int8_down,
        quantise=quantise,
        **features._asdict(),
    )


def active_share(slots: int, experts: int) -> float:
    """The share of experts that have a token, if tokens choose at random. Only speed depends on this guess."""
    return 1 - (1 - 1 / experts) ** slots


def likely_variants(config: Config, slots: int, experts: int) -> list[int]:
    """The indices of up to six variants that most tasks take."""
    mean = slots / (experts * active_share(slots, experts))
    tile, likely = config.usual_tile, set()
    for rows in (mean - mean**0.5, mean, mean + mean**0.5):
        tokens = min(rows, tile) if rows < 1.25 * tile else rows / -(-rows // tile)
        fitting = [(index, variant) for index, variant in enumerate(config.variants) if variant.tokens >= tokens]
        likely.update([index for index, variant in fitting if variant.gate_up][:1])
        likely.update([index for index, variant in fitting if variant.down][:1])
    return sorted(likely)
