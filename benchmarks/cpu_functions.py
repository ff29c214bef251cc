"""The other public functions on a CPU, small and large, each beside a yardstick: python -m benchmarks.cpu_functions"""

import timeit
from collections.abc import Callable, Iterator
from functools import partial
from itertools import chain
from statistics import median
from typing import Any

import torch
from tabulate import tabulate
from torch import Tensor

import mxmoe
from benchmarks.cpu_timing import describe_machine
from mxmoe.formats import quantize

Call = Callable[[], object]
Race = tuple[str, Call, str, Call]  # ours, and its yardstick
Timer = Callable[[Call, int], float]  # the seconds for each of so many calls

DEEPSEEK: dict[str, Any] = {"scoring": "sigmoid", "groups": 8, "top_groups": 4, "renormalize": True, "scale": 2.5}
LAYERS = {"small": (32, 1024, 512), "large": (16, 7168, 2048)}  # experts, hidden size, width
TURNS, TURN_S = 7, 0.05


def torch_route(logits: Tensor) -> tuple[Tensor, Tensor]:
    weights, ids = logits.float().softmax(-1).topk(8)
    return weights / weights.sum(-1, keepdim=True), ids


def routing(tokens: int) -> Iterator[Race]:
    logits, bias = torch.randn(tokens, 256).bfloat16(), torch.randn(256) / 10
    plain, ids = ("softmax, `topk`, division", partial(torch_route, logits)), mxmoe.route(logits, 8)[1]
    yield f"`route`, softmax, T = {tokens:,}", partial(mxmoe.route, logits, 8, renormalize=True), *plain
    yield (
        f"`route`, DeepSeek's, T = {tokens:,}",
        partial(mxmoe.route, logits, 8, correction_bias=bias, **DEEPSEEK),
        *plain,
    )
    yield f"`sort_tokens`, T = {tokens:,}", partial(mxmoe.sort_tokens, ids, 256), "`sort` alone", ids.flatten().sort


def layer(name: str, count: int, hidden: int, width: int) -> Iterator[Race]:
    gate_up = torch.randn(count, 2 * width, hidden, dtype=torch.bfloat16)
    down = torch.randn(count, hidden, width, dtype=torch.bfloat16)
    experts = mxmoe.Experts.quantize(gate_up, down)
    raw = experts.to_mxfp4()
    in_torch = "the same rule in torch", lambda: [quantize(matrix, "aiter") for matrix in (*gate_up, *down)]
    copy = "a copy", lambda: [part.clone() for part in raw]
    yield f"`Experts.quantize`, {name}", partial(mxmoe.Experts.quantize, gate_up, down), *in_torch
    yield f"`Experts.from_mxfp4`, {name}", partial(mxmoe.Experts.from_mxfp4, *raw), *copy
    yield f"`to_mxfp4`, {name}", experts.to_mxfp4, *copy
    moe, x = mxmoe.MoE(torch.randn(count, hidden).bfloat16(), experts, 8), torch.randn(1, hidden).bfloat16()
    bare = partial(mxmoe.fused_moe, x, experts, *mxmoe.route(moe.router(x), 8))
    yield f"`MoE`, T = 1, {name}", partial(moe, x), "`fused_moe` alone", bare


def each_s(call: Call, number: int) -> float:
    return timeit.timeit(call, number=number) / number


def times_us(timer: Timer, *calls: Call) -> list[float]:
    """The median of the turns, for each call."""
    numbers = [max(1, int(TURN_S / min(timer(call, 1), timer(call, 1)))) for call in calls]
    turns = [list(map(timer, calls, numbers)) for _ in range(TURNS)]
    return [median(times_s) * 1e6 for times_s in zip(*turns, strict=True)]


def table(races: Iterator[Race], timer: Timer) -> str:
    rows = []
    for name, ours, yardstick, theirs in races:
        ours_us, theirs_us = times_us(timer, ours, theirs)
        rows.append([name, ours_us, yardstick, theirs_us])
    return tabulate(rows, ["Function", "µs", "Yardstick", "µs"], "pipe", floatfmt=",.0f")


def main() -> None:
    torch.manual_seed(0)
    races = chain(routing(1), routing(16384), *(layer(name, *sizes) for name, sizes in LAYERS.items()))
    print(f"{describe_machine()}, {torch.get_num_threads()} threads\n\n{table(races, each_s)}")


if __name__ == "__main__":
    main()
