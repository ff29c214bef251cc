"""Who is timed, and how each one's output is checked.

A contestant takes a layer's weights and prepares them as it likes. What it returns takes a case's tokens and routing,
may tune for them, and gives the call to time.
"""

from collections.abc import Callable
from functools import cache, partial
from typing import NamedTuple

import torch
from torch import Tensor

import mxmoe
from benchmarks.gpu_cases import with_tokens
from benchmarks.gpu_glue import Index, Product, Rows, glued_layer
from benchmarks.gpu_kernels import read_words
from benchmarks.gpu_timing import Stopwatch
from mxmoe.experts import Experts
from mxmoe.formats import CONTEST, Rounding, dequantize
from mxmoe.gpu.launch import Kernel
from reference import compare, intermediates
from task import input_t

Call = Callable[[], Tensor]
Layer = Callable[[Tensor, Tensor, Tensor], Call]  # from x, weights and ids

CHECKED_TOKENS = 16
READ_WORDS = 8192  # for each program
READERS = [Kernel(read_words, {"WORDS": READ_WORDS, "POLICY": policy}, num_warps=8) for policy in ("", "evict_first")]


class WrongOutput(Exception):
    pass


def ours(experts: Experts, watch: Stopwatch, activations: str, deterministic: bool = False) -> Layer:
    options = {"activations": activations, "deterministic": deterministic}
    return lambda x, weights, ids: partial(mxmoe.fused_moe, x, experts, weights, ids, **options)  # type: ignore[arg-type]


def humming(experts: Experts, watch: Stopwatch, fp8: bool) -> Layer:
    from benchmarks.gpu_humming import Humming

    return Humming(experts, watch, fp8)


def _bf16_weights(experts: Experts) -> tuple[Tensor, Tensor]:
    """[E, H, 2I] and [E, I, H], as views of the usual [E, outputs, inputs]."""
    parts = experts.to_mxfp4()
    gate_up, down = (
        torch.cat([dequantize(*some).bfloat16() for some in zip(codes.split(8), scales.split(8), strict=True)]).mT
        for codes, scales in (parts[:2], parts[2:])
    )
    return gate_up, down


def grouped_mm(experts: Experts, watch: Stopwatch) -> Layer:
    def multiply(matrices: Tensor, rows: Rows, index: Index) -> Tensor:
        assert index.expert_layout is not None
        return torch._grouped_mm(rows.values, matrices, index.expert_layout[1:])

    gate_up, down = (Product(partial(multiply, matrices)) for matrices in _bf16_weights(experts))
    return lambda x, weights, ids: partial(glued_layer, x, weights, ids, experts.count, False, gate_up, down)


def eager_loop(experts: Experts, watch: Stopwatch) -> Layer:
    gate_up, down = _bf16_weights(experts)

    def loop(x: Tensor, weights: Tensor, ids: Tensor) -> Tensor:
        out = torch.zeros_like(x)
        for expert in ids.unique().tolist():
            tokens, choices = torch.where(ids == expert)
            gate, up = (x[tokens] @ gate_up[expert]).chunk(2, 1)
            rows = (torch.nn.functional.silu(gate) * up) @ down[expert]
            out.index_add_(0, tokens, rows * weights[tokens, choices, None].to(x.dtype))
        return out

    return lambda x, weights, ids: partial(loop, x, weights, ids)


def read_only(experts: Experts, watch: Stopwatch) -> Layer:
    """Reads, in one run of memory, as many bytes as the active experts have without padding. It checks itself."""
    expert_words = 3 * experts.hidden * experts.width * 17 // 32 // 4
    words = torch.ones(experts.count * expert_words + READ_WORDS, dtype=torch.int32, device=experts.device)

    def read(kernel: Kernel, programs: int) -> Tensor:
        kernel(programs, (words, sums := words.new_empty(programs)))
        return sums

    def layer(x: Tensor, weights: Tensor, ids: Tensor) -> Call:
        programs = -(-len(ids.unique()) * expert_words // READ_WORDS)
        calls = {kernel: partial(read, kernel, programs) for kernel in READERS}
        call = calls[watch.fastest(calls)]
        if not (call() == READ_WORDS).all():
            raise WrongOutput("it did not read every word")
        return call

    return layer


class Contestant(NamedTuple):
    prepare: Callable[[Experts, Stopwatch], Layer]
    rounding: Rounding | None = None  # of the reference's activations
    tolerance: float | None = None  # of a row's relative error. Without one, both of the harness's rules must hold.
    computes: bool = True


CONTESTANTS = {
    "mxmoe-mxfp4": Contestant(partial(ours, activations="mxfp4"), CONTEST),
    "mxmoe-mxfp4-deterministic": Contestant(partial(ours, activations="mxfp4", deterministic=True), CONTEST),
    "humming-fp8": Contestant(partial(humming, fp8=True), tolerance=0.08),  # three fraction bits, twice over
    "mxmoe-bf16": Contestant(partial(ours, activations="bf16")),
    "mxmoe-bf16-deterministic": Contestant(partial(ours, activations="bf16", deterministic=True)),
    "humming-bf16": Contestant(partial(humming, fp8=False), tolerance=0.02),  # rivals round gate and up to bf16 too
    "grouped-mm": Contestant(grouped_mm, tolerance=0.02),
    "eager-loop": Contestant(eager_loop, tolerance=0.02),
    "read-only": Contestant(read_only, computes=False),
}


class Checker:
    """Compares up to CHECKED_TOKENS rows, evenly spread from first to last, with the float64 reference."""

    def __init__(self, data: input_t) -> None:
        tokens = len(data[0])
        self.rows = torch.linspace(0, tokens - 1, min(tokens, CHECKED_TOKENS), device=data[0].device).long()
        self.data = with_tokens(data, self.rows)
        self.layer = cache(partial(intermediates, self.data, dtype=torch.float64))

    def row_error(self, contestant: Contestant, output: Tensor) -> float:
        if not output.isfinite().all():
            raise WrongOutput("some values are not finite")
        result = compare(self.data, output[self.rows], contestant.rounding, layer=self.layer(contestant.rounding))
        output.fill_(torch.nan)  # the next contestant may be handed this memory
        if not (result.ok if contestant.tolerance is None else result.row_error <= contestant.tolerance):
            raise WrongOutput(result.message)
        return result.row_error
