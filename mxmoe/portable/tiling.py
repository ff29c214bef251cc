"""Tiles and compiler options, as a pure function of the GPU's architecture and the layer's shape."""

from typing import NamedTuple

NATIVE_FP4 = ("gfx950", "sm_100", "sm_103", "sm_120")
TENSOR_MEMORY = ("sm_100", "sm_103")
MOST_SLOTS = {16: 12, 32: 40, 64: 72}  # for each tile of tokens but the largest: an expert's mean number of slots


class Tiling(NamedTuple):
    tokens: int
    outputs: int  # rows of weights
    warps: int
    stages: int
    registers: int | None = None  # the most of a thread, on NVIDIA
    packed: bool = False  # activations stay FP4, in place of bf16
    as_stored: bool = True  # weights are read in runs of memory, not row by row
    # A Hopper thread takes every fourth byte of a block. Reordered, with the activations, its four are one word.
    interleaved: bool = False


def choose_tiling(architecture: str, slots: int, experts: int, quantise: bool) -> Tiling:
    tokens = next((size for size, most in MOST_SLOTS.items() if slots <= most * experts), 128)
    packed, small = quantise and architecture in NATIVE_FP4, tokens <= 32
    warps = 4 if small else 8
    if architecture.startswith("gfx"):
        # As stored, FP4 weights suit the matrix instruction and skip shared memory, unless two warps share rows.
        return Tiling(tokens if packed else min(tokens, 64), 128, warps, 2, packed=packed, as_stored=packed and small)
    if packed or architecture in TENSOR_MEMORY:
        return Tiling(tokens, 128, warps, 3 if packed else 2, packed=packed)
    # Decoding the weights bounds the rest, and many small programs hide its latency best.
    if architecture != "sm_90":
        return Tiling(min(tokens, 32), 128, 4, 2)
    if small:
        return Tiling(tokens, 64, warps, 2, registers=128, interleaved=True)
    return Tiling(tokens, 128, warps, 3, interleaved=True)
