"""Tiles and compiler options, as a pure function of the GPU's architecture and the layer's shape."""

from typing import NamedTuple

NATIVE_FP4 = ("gfx950", "sm_100", "sm_103", "sm_120", "sm_121")
LARGE_SHARED_MEMORY = ("sm_90", "sm_100", "sm_103")  # 227 KB a block. Others have 64 KB or more.


class Tile(NamedTuple):
    outputs: int  # rows of weights
    num_warps: int
    num_stages: int
    form: int = 0


class Tiling(NamedTuple):
    tokens: int
    packed: bool  # activations stay FP4, in place of bf16
    gate_up: Tile
    down: Tile


def choose_tiling(architecture: str, slots: int, experts: int, quantise: bool) -> Tiling:
    packed, amd = quantise and architecture in NATIVE_FP4, architecture.startswith("gfx")
    most = 128 if packed or architecture in LARGE_SHARED_MEMORY else 64
    tokens = next((size for size in (16, 32, 64) if 5 * slots <= 4 * size * experts), most)
    stages = 2 if amd or (tokens > 32 and not packed) else 3
    tile = Tile(128, 8 if tokens > 32 else 4, stages, int(packed and tokens <= 32))
    return Tiling(tokens, packed, tile, tile._replace(num_stages=2))
