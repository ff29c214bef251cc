"""Fast glue that makes a whole layer of a rival's two grouped products: a sort, the activation step and a combine.

A slot is one (token, choice) pair, and a row is a slot's place once sorted by expert. A product takes sorted rows, or
is indexed: it gathers its own inputs by a list of slots, padded to its tile for each expert, and stores by slot.
"""

from collections.abc import Callable
from functools import cache
from typing import Any, NamedTuple

import torch
import triton
from torch import Tensor

from benchmarks.gpu_kernels import glue_combine, glue_count, glue_place, glue_rows
from mxmoe.formats import BLOCK
from mxmoe.gpu.launch import Kernel

CHUNK = 1024  # slots that one program sorts; twice as many, if that saves the second launch
BINS = 512  # the most experts
TILE = 2048  # values that one program activates, quantises or copies, unless a row is longer
COMBINE_COLUMNS = 1024


class Rows(NamedTuple):
    values: Tensor  # bf16 or fp8 [n, K]
    scales: Tensor | None  # fp32 [n, 1], with fp8


class Index(NamedTuple):
    """Where a product finds each expert's inputs, under Humming's names."""

    expert_layout: Tensor | None = None  # [E+1] first rows
    sorted_ids: Tensor | None = None  # the padded list of slots
    expert_ids: Tensor | None = None  # of its tiles
    num_tokens_padded: Tensor | None = None  # its length
    top_k: int = 1  # slots that share an input


class Product(NamedTuple):
    multiply: Callable[[Rows, Index], Tensor]
    block_rows: int = 0  # the tile, if it is indexed


class Order(NamedTuple):
    row_of_slot: Tensor
    indices: tuple[Index, Index]  # of the gate/up and the down product
    quantised: Rows | None


@cache
def _kernel(function: Any, warps: int, **constants: Any) -> Kernel:
    """All but a layer's first kernel may launch while the one before still runs, and wait for it on the device."""
    return Kernel(function, constants, num_warps=warps, launch_pdl=function is not glue_count)


def _tile(width: int) -> dict[str, int]:
    columns = triton.next_power_of_2(width)
    return {"ROWS": max(1, TILE // columns), "COLUMNS": columns}


def _empty_rows(like: Tensor, count: int, width: int, fp8: bool) -> tuple[Rows, tuple[Tensor, Tensor]]:
    """Rows, and their memory as the kernels take it. Humming may read scales in fours."""
    values = like.new_empty(count, width, dtype=torch.uint8 if fp8 else like.dtype)
    scales = like.new_empty(count + 4, 1, dtype=torch.float32)
    return Rows(values.view(torch.float8_e4m3fn), scales[:count]) if fp8 else Rows(values, None), (values, scales)


def sort_slots(ids: Tensor, experts: int, block_rows: tuple[int, int], x: Tensor | None = None) -> Order:
    """One launch for a single chunk, and else two. The first also quantises `x` to fp8, if it is given."""
    assert experts < BINS
    slots = ids.numel()
    chunk = 2 * CHUNK if CHUNK < slots <= 2 * CHUNK else CHUNK
    chunks = triton.cdiv(slots, chunk)
    most = triton.cdiv(slots + min(experts, slots) * max(block_rows), chunk) * chunk
    row_of_slot, counts, offsets, lengths = (ids.new_empty(size) for size in (slots, chunks * BINS, BINS, 2))
    lists, tile_experts = ids.new_empty(2, most), ids.new_empty(2, most)
    arguments = ids, row_of_slot, counts, offsets, lists, tile_experts, lengths, slots, experts, most // chunk
    arguments += block_rows  # type: ignore[assignment]

    source = ids.new_empty(1, BLOCK, dtype=torch.bfloat16) if x is None else x
    (tokens, hidden), tile = source.shape, _tile(source.shape[1])
    quantised, memory = _empty_rows(source, tokens, hidden, fp8=True)
    programs = chunks + (0 if x is None else triton.cdiv(tokens, tile["ROWS"]))
    count = _kernel(glue_count, 8, CHUNK=chunk, BINS=BINS, **tile)
    count(programs, (*arguments, source, *memory, tokens, hidden // BLOCK))
    if chunks > 1:
        _kernel(glue_place, 8, CHUNK=chunk, BINS=BINS)(chunks, arguments)

    first, second = (
        Index(None, lists[which], tile_experts[which], lengths[which], top_k)
        if block_rows[which]
        else Index(offsets[: experts + 1])
        for which, top_k in enumerate((ids.shape[1], 1))
    )
    return Order(row_of_slot, (first, second), None if x is None else quantised)


def _convert(source: Tensor, swiglu: bool, fp8: bool, row_of_slot: Tensor | None) -> Rows:
    """With `row_of_slot`, each result goes to the rows of the slots that it serves."""
    count, width = len(source), source.shape[1] // (1 + swiglu)
    copies = 0 if row_of_slot is None else len(row_of_slot) // count
    rows, memory = _empty_rows(source, count * max(copies, 1), width, fp8)
    tile, places = _tile(width), source.new_empty(1, dtype=torch.int32) if row_of_slot is None else row_of_slot
    kernel = _kernel(glue_rows, 4 if tile["COLUMNS"] <= TILE else 8, SWIGLU=swiglu, FP8=fp8, COPIES=copies, **tile)
    kernel(triton.cdiv(count, tile["ROWS"]), (source, *memory, places, count, width // BLOCK))
    return rows


def gate_up_input(x: Tensor, ids: Tensor, experts: int, fp8: bool, block_rows: tuple[int, int]) -> tuple[Rows, Order]:
    indexed = block_rows[0] > 0
    order = sort_slots(ids, experts, block_rows, x if indexed and fp8 else None)
    return (order.quantised or Rows(x, None)) if indexed else _convert(x, False, fp8, order.row_of_slot), order


def activate(gate_up: Tensor, fp8: bool, row_of_slot: Tensor | None = None) -> Rows:
    return _convert(gate_up, True, fp8, row_of_slot)


def glued_layer(
    x: Tensor, weights: Tensor, ids: Tensor, experts: int, fp8: bool, gate_up: Product, down: Product
) -> Tensor:
    """The layer, for ids that all name an expert. If `down` is indexed, `gate_up` must be too."""
    rows, order = gate_up_input(x, ids, experts, fp8, (gate_up.block_rows, down.block_rows))
    sort_now = gate_up.block_rows and not down.block_rows
    rows = activate(gate_up.multiply(rows, order.indices[0]), fp8, order.row_of_slot if sort_now else None)
    results, out = down.multiply(rows, order.indices[1]), torch.empty_like(x)
    tokens, hidden = x.shape
    combine = _kernel(glue_combine, 4, TOP_K=ids.shape[1], SORTED=not down.block_rows, COLUMNS=COMBINE_COLUMNS)
    combine(tokens * triton.cdiv(hidden, COMBINE_COLUMNS), (results, weights, order.row_of_slot, out, hidden // BLOCK))
    return out
