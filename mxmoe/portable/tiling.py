"""Tiles and compiler options, as a pure function of the GPU's architecture and the layer's shape."""

from typing import NamedTuple

NATIVE_FP4 = ("gfx950", "sm_100", "sm_103", "sm_120")
LARGE_SHARED_MEMORY = ("sm_90", "sm_100", "sm_103")  # 227 KB a block. Others have 64 KB or more.


class Tile(NamedTuple):
    outputs: int  # rows of weights
    warps: int
    stages: int
    registers: int | None = None  # the most of a thread, on NVIDIA


class Tiling(NamedTuple):
    """`form` is how a step's weights are read.

    "rows" gathers them row by row. "as stored" reads runs of memory, which suit AMD's matrix instruction as they are,
    and so skip shared memory while no two warps need the same rows. "interleaved" also reorders each block's bytes, and
    the activations to match: a Hopper thread takes every fourth byte, and then finds its four in one word.
    """

    tokens: int
    packed: bool  # activations stay FP4, in place of bf16
    form: str
    gate_up: Tile
    down: Tile


def choose_tiling(architecture: str, slots: int, experts: int, quantise: bool) -> Tiling:
    packed, amd = quantise and architecture in NATIVE_FP4, architecture.startswith("gfx")
    most = 128 if packed or architecture in LARGE_SHARED_MEMORY else 64
    tokens = next((size for size in (16, 32, 64) if 5 * slots <= 4 * size * experts), most)
    form = "interleaved" if architecture == "sm_90" else "as stored" if packed and tokens <= 32 else "rows"
    stages = 2 if amd or (tokens > 16 and not packed) else 3
    tile = Tile(128, 8 if tokens > 32 or architecture == "sm_90" else 4, stages)
    return Tiling(tokens, packed, form, tile, tile._replace(stages=2))
