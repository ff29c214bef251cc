"""Humming's MXFP4 grouped products as a whole layer, tuned for each case.

Humming proposes a kernel for a number of rows. We time its proposals for several such numbers, in both of its layouts,
then time whole layers with the best kernel of each layout. So the choice is made with the case's routing in hand.
"""

import json
import math
from collections.abc import Callable, Iterable
from concurrent.futures import ThreadPoolExecutor
from functools import cache, partial
from typing import Any, NamedTuple

import torch
from humming import dtypes
from humming.forward import humming_forward
from humming.kernel.humming import HummingKernel
from humming.ops import get_stream_k_locks_numel
from humming.schema import HummingInputSchema, HummingWeightSchema
from humming.transform import prepare_and_transform_humming_tensors
from humming.tune import get_heuristics_config
from torch import Tensor

from benchmarks.gpu_glue import Index, Product, Rows, activate, gate_up_input, glued_layer, sort_slots
from benchmarks.gpu_timing import Stopwatch
from mxmoe.experts import Experts
from mxmoe.formats import BLOCK

# Whether the gate/up and the down product are indexed. If not, they take their rows sorted by expert.
LAYOUTS = (True, True), (True, False), (False, False)
FACTORS = 0.5, 0.75, 1, 1.25, 1.5, 2


class Choice(NamedTuple):
    """One of Humming's kernels."""

    compute: str
    tuning: str
    block_rows: int  # to which an indexed product wants each expert's rows padded; 0 for sorted rows


def schemas(fp8: bool) -> dict[str, Any]:
    """MXFP4 weights, and activations in bf16 or in fp8 with a scale for each row."""
    weights = HummingWeightSchema(b_dtype=dtypes.float4e2m1, bs_dtype=dtypes.float8e8m0, weight_scale_group_size=BLOCK)
    inputs = HummingInputSchema(a_dtype=dtypes.float8e4m3 if fp8 else dtypes.bfloat16)
    return {"weight_schema": weights, "input_schema": inputs, "pad_n_to_multiple": 256, "pad_k_to_multiple": 128}


def row_counts(ids: Tensor, experts: int) -> list[int]:
    """Half to twice the slots; and the powers of two times them that, if spread evenly, would give each expert the
    load of the average active one, or of the average slot's."""
    slots, loads = ids.numel(), ids.flatten().bincount().double()
    crowding = (float(load) * experts / slots for load in (loads[loads > 0].mean(), loads.square().sum() / slots))
    factors = {*FACTORS, *(2 ** round(math.log2(factor)) for factor in crowding)}
    return [math.ceil(slots * factor) for factor in sorted(factors)]


@cache
def proposal(config: Any, indexed: bool, rows: int) -> Choice:
    gemm_type = "indexed" if indexed else "grouped_contiguous"
    tuning = get_heuristics_config(config, shape_m=rows, gemm_type=gemm_type) | {"use_pdl": True}
    compute = json.dumps({"gemm_type": gemm_type})
    return Choice(compute, json.dumps(tuning, sort_keys=True), tuning["block_shape"][0] if indexed else 0)


class Matrices:
    """One product's weights, repacked for Humming."""

    def __init__(self, codes: Tensor, scales: Tensor, fp8: bool) -> None:
        count, outputs, blocks = scales.shape
        tensors = {"weight": codes.view(torch.int32), "weight_scale": scales.view(torch.float8_e8m0fnu)}
        self.config, self.tensors = prepare_and_transform_humming_tensors(
            tensors, outputs, blocks * BLOCK, num_experts=count, torch_dtype=torch.bfloat16, **schemas(fp8)
        )
        self.locks = torch.zeros(get_stream_k_locks_numel(), dtype=torch.int32, device=codes.device)

    def choices(self, indexed: bool, counts: Iterable[int]) -> list[Choice]:
        return list(dict.fromkeys(proposal(self.config, indexed, rows) for rows in counts))

    def compile(self, choice: Choice) -> None:
        HummingKernel.prepare_kernels(self.config.to_str(), choice.compute, choice.tuning)

    def product(self, choice: Choice) -> Product:
        return Product(partial(self._multiply, choice), choice.block_rows)

    def _multiply(self, choice: Choice, rows: Rows, index: Index) -> Tensor:
        return humming_forward(
            self.config,
            rows.values,
            input_scale=rows.scales,
            locks=self.locks,
            compute_config=choice.compute,
            tuning_config=choice.tuning,
            **self.tensors,
            **index._asdict(),
        )


class Humming:
    def __init__(self, experts: Experts, watch: Stopwatch, fp8: bool) -> None:
        gate_up, gate_up_scale, down, down_scale = experts.to_mxfp4()
        self.gate_up, self.down = Matrices(gate_up, gate_up_scale, fp8), Matrices(down, down_scale, fp8)
        self.count, self.watch, self.fp8 = experts.count, watch, fp8

    def __call__(self, x: Tensor, weights: Tensor, ids: Tensor) -> Callable[[], Tensor]:
        counts = row_counts(ids, self.count)
        choices = {
            (matrices, indexed): matrices.choices(indexed, counts)
            for matrices in (self.gate_up, self.down)
            for indexed in (True, False)
        }
        with ThreadPoolExecutor() as pool:
            for job in [pool.submit(key[0].compile, choice) for key, found in choices.items() for choice in found]:
                job.result()
        best = {key: key[0].product(self._fastest(key[0], found, x, ids)) for key, found in choices.items()}
        layer = partial(glued_layer, x, weights, ids, self.count, self.fp8)
        calls = {pair: partial(layer, best[self.gate_up, pair[0]], best[self.down, pair[1]]) for pair in LAYOUTS}
        return calls[self.watch.fastest(calls)]

    def _fastest(self, matrices: Matrices, choices: list[Choice], x: Tensor, ids: Tensor) -> Choice:
        if len(choices) == 1:
            return choices[0]
        if matrices is self.gate_up:
            rows, _ = gate_up_input(x, ids, self.count, self.fp8, (choices[0].block_rows, 0))
        else:
            width = self.down.config.shape_k - self.down.config.pad_shape_k
            rows = activate(x.new_empty(ids.numel(), 2 * width).normal_(), self.fp8)
        calls = {}
        for choice in choices:
            order = sort_slots(ids, self.count, (choice.block_rows,) * 2)
            calls[choice] = partial(matrices.product(choice).multiply, rows, order.indices[matrices is self.down])
        return self.watch.fastest(calls)
