"""The inner loop on Intel's matrix unit, for experts with many rows.

MXFP4 values are exact in bf16 and the unit adds in fp32, so this serves both activation modes. While the vector units
decode one block of weights into a small ring in L1, the matrix unit multiplies an earlier one by 32 rows.

tmm0 to tmm3    the sums of 2 x 16 rows by 2 x 16 outputs
tmm4, tmm5      one block of 16 rows' records each
tmm6, tmm7      one block of 16 outputs' weights each: a tile's row holds two inputs of every output
"""

import struct
from typing import Any

from mxmoe.cpu.job import SUM_BYTES, Record, each_record
from mxmoe.cpu.strips import Strip
from mxmoe.cpu.vector import I8, I16, Value, emitted, loop, when
from mxmoe.formats import MAGNITUDES

TILE_ROWS, ROW_BYTES = 16, 64
TILE_BYTES = TILE_ROWS * ROW_BYTES
RING, LAG = 4, 2  # in blocks: a tile load cannot take its data from stores that are still in flight
LARGEST_SCALE = 252  # above it, 6 times the scale overflows bf16

# The order of a block's inputs in a tile: a shift by 4j bits brings codes j and j + 4 to the foot of a lane's halves.
INPUT_ORDER = [8 * word + shift + 4 * half for word in range(4) for shift in range(4) for half in range(2)]
_BF16_TABLE = [struct.unpack("<2h", struct.pack("<f", sign * size))[1] for sign in (1, -1) for size in MAGNITUDES]
_CONFIGURATION = struct.pack("<B15x8H16x8B8x", 1, *[ROW_BYTES] * 8, *[TILE_ROWS] * 8)


@emitted
def claim_tiles(job: Any) -> None:
    for kind in each_record(job):
        if kind is Record.BF16:
            address = job.scratch.allocate(len(_CONFIGURATION))
            address.store(address.constant(I8, _CONFIGURATION))
            address.assemble("ldtilecfg ($0)")


@emitted
def release_tiles(job: Any) -> None:
    for kind in each_record(job):
        if kind is Record.BF16:
            job.scratch.assemble("tilerelease")


def multiply_by_tiles(strip: Strip, records: Value, rows: Value, sums: Value) -> None:
    """Whole tiles are read and written: the rows past `rows` hold other records, and their sums are never used."""
    ring, passes = sums.allocate(RING * 2 * TILE_BYTES), (rows + 31) >> 5
    with loop(passes) as index:
        first = index * 32
        for tile in range(4):
            sums.assemble(f"tilezero %tmm{tile}")
        with loop(strip.blocks + LAG) as block:
            with when(block < strip.blocks):
                strip.prefetch((index * strip.blocks + block) >> (passes - 1))  # one or two passes share the fetch
                for half in range(2):
                    _decode_tile(strip, block, half, _slot(ring, block, half))
            with when(block > LAG - 1):
                for half in range(2):
                    _load_tile(6 + half, _slot(ring, block - LAG, half))
                for part in range(2):
                    row = first + part * TILE_ROWS
                    with when(row < rows):
                        _load_tile(4 + part, records + ((block - LAG) * rows + row) * ROW_BYTES)
                        for half in range(2):
                            sums.assemble(f"tdpbf16ps %tmm{6 + half}, %tmm{4 + part}, %tmm{2 * part + half}")
        for tile in range(4):
            row = first + tile // 2 * TILE_ROWS
            with when(row < rows):
                target = sums + row * SUM_BYTES + tile % 2 * ROW_BYTES
                target.assemble(f"tilestored %tmm{tile}, ($0,$1,1)", target.like(SUM_BYTES))


def _slot(ring: Value, block: Value, half: int) -> Value:
    return ring + ((block & (RING - 1)) * 2 + half) * TILE_BYTES


def _load_tile(tile: int, address: Value) -> None:
    address.assemble(f"tileloadd ($0,$1,1), %tmm{tile}", address.like(ROW_BYTES))


def _decode_tile(strip: Strip, block: Value, half: int, target: Value) -> None:
    """Scale byte 0 gives zeros, as in the integer loop, and a byte above `LARGEST_SCALE` gives NaN."""
    output = block.like(16 * half)
    scales = strip.scales(block, output)
    exponents = ((scales | scales << 16).view(I16) - 127) << 7
    size_bits = exponents.like(0x7FFF).where(exponents > -127 << 7, 0)
    nans = scales.like(0x7FC0).where(scales > LARGEST_SCALE, 0).view(I16)
    table = block.constant(I16, _BF16_TABLE * 2)  # twice, because the lookup reads 5 bits
    words = strip.codes(block, output)
    for row in range(TILE_ROWS):
        values = table.call("llvm.x86.avx512.permvar.hi.512", table.ir.type, (words[row // 4] >> row % 4 * 4).view(I16))
        values = values.like(0).where((values & size_bits).equals(0), values + exponents)
        target.store(values | nans if row == 0 else values, row * ROW_BYTES)  # one NaN spoils the whole sum
