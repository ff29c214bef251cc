"""How the CPU backend scales with threads, on B3's layer with random codes. It needs no rival and takes seconds.

python -m benchmarks.cpu_scaling
"""

from functools import partial

import click
import torch
from tabulate import tabulate
from torch import Tensor

import mxmoe
from benchmarks.cpu_timing import Calls, best_times_s, describe_machine, disjoint_ids, plain_read

EXPERTS, HIDDEN, WIDTH, SLOTS, TOKENS = 257, 7168, 256, 9, 512


def random_experts(count: int, hidden: int, width: int) -> mxmoe.Experts:
    def matrices(outputs: int, inputs: int) -> tuple[Tensor, Tensor]:
        codes = torch.randint(256, (outputs, inputs // 2), dtype=torch.uint8)
        scales = torch.randint(118, 120, (outputs, inputs // 32), dtype=torch.uint8)
        return codes.repeat(count, 1, 1), scales.repeat(count, 1)

    return mxmoe.Experts.from_shuffled(*matrices(2 * width, hidden), *matrices(hidden, width))


def scaling_table(experts: mxmoe.Experts, seconds: float, most_threads: int) -> str:
    x = torch.randn(TOKENS, HIDDEN).bfloat16()
    weights, ids = torch.rand(TOKENS, EXPERTS).topk(SLOTS)
    ids[:, -1] = EXPERTS - 1  # the shared expert
    contenders: dict[str, Calls] = {"read": [plain_read(experts.gate_up.codes)]}
    for mode in ("mxfp4", "bf16"):
        layer = partial(mxmoe.fused_moe, activations=mode)
        series = disjoint_ids(EXPERTS, SLOTS)
        contenders[f"1 token, {mode} ms"] = [partial(layer, x[:1], experts, weights[:1], one) for one in series]
        contenders[f"{TOKENS} tokens, {mode} ms"] = [partial(layer, x, experts, weights, ids)]
    rows = []
    for threads in sorted({min(1 << power, most_threads) for power in range(most_threads.bit_length() + 1)}):
        torch.set_num_threads(threads)
        times = best_times_s(contenders, seconds, least_rounds=2)
        row = {"threads": threads, "read GB/s": experts.gate_up.codes.nbytes / times.pop("read") / 1e9}
        rows.append(row | {name: time_s * 1e3 for name, time_s in sorted(times.items())})
    return tabulate(rows, "keys", "github", floatfmt=".3g")


@click.command(help=__doc__)
@click.option("--threads", type=click.IntRange(1), default=torch.get_num_threads(), help="The most to try.")
@click.option("--seconds", default=1.0, show_default=True, help="For each number of threads.")
def main(threads: int, seconds: float) -> None:
    click.echo(describe_machine())
    click.echo(scaling_table(random_experts(EXPERTS, HIDDEN, WIDTH), seconds, threads))


if __name__ == "__main__":
    main()
