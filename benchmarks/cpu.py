"""The CPU backend beside ggml, the eager reference and a plain memory read, with equal threads.

    pip install --no-binary llama-cpp-python -e '.[ggml]'
    python -m benchmarks.cpu

Every output is checked before it is timed. The exit status is 1 if a target is missed.
"""

import sys
from collections.abc import Callable
from contextlib import closing
from functools import partial
from pathlib import Path
from statistics import geometric_mean

import click
import torch
from tabulate import tabulate

import mxmoe
from benchmarks.cpu_ggml import GgmlLayer
from benchmarks.cpu_timing import Calls, best_times_s, describe_machine, disjoint_ids, expert_bytes, plain_read
from eval.suite import read_yaml
from reference import compare, ref_kernel
from task import generate_input, input_t

MODES = {"mxfp4": "contest", "bf16": None}  # activations, and their rounding
GGML_ROW_ERROR = 3e-2  # its int8 activations miss our 1e-2
CONTEST = read_yaml(Path(__file__).parents[1] / "configs" / "contest.yaml")["benchmarks"]
# Granite 3.1 1B's layer, with the experts of 8 layers, so that its weights do not fit in a cache.
GRANITE = {"dhidden": 1024, "dexpert": 512, "nroutedexperts": 256, "nexpertspertoken": 8, "nsharedexperts": 0}
CASES = {f"B{number}": spec for number, spec in enumerate(CONTEST, 1)} | {"granite": GRANITE | {"bs": 1, "seed": 0}}
ONE_TOKEN = ("B1", "B4", "B7", "granite")  # whose weights also serve single tokens

Times = dict[str, float]  # seconds a call, by contender


def time_batch(data: input_t, experts: mxmoe.Experts, ggml: GgmlLayer, seconds: float) -> Times:
    x, weights, ids = data[0], data[9], data[10]
    contenders: dict[str, Calls] = {}
    for mode, rounding in MODES.items():
        call = partial(mxmoe.fused_moe, x, experts, weights, ids, activations=mode)
        if not (verdict := compare(data, call(), rounding)).ok:
            raise click.ClickException(f"mxmoe with {mode} activations is wrong: {verdict.message}")
        contenders[mode] = [call]
    compute, slots = ggml.prepare(x, ids, torch.get_num_threads())
    compute()
    if (error := compare(data, (weights[:, None] @ slots)[:, 0].bfloat16(), None).row_error) > GGML_ROW_ERROR:
        raise click.ClickException(f"ggml is wrong: a row is off by {error:.3g}")
    times = best_times_s(contenders | {"ggml": [compute]}, seconds)
    return times | best_times_s({"eager": [partial(ref_kernel, data)]}, 0, least_rounds=2)


def time_one_token(data: input_t, experts: mxmoe.Experts, ggml: GgmlLayer, seconds: float) -> Times:
    """With "read": how long a plain read of as many bytes takes."""
    x, weights, codes = data[0][:1], data[9][:1], experts.gate_up.codes
    series = disjoint_ids(experts.count, weights.shape[1])
    contenders: dict[str, Calls] = {
        mode: [partial(mxmoe.fused_moe, x, experts, weights, ids, activations=mode) for ids in series] for mode in MODES
    }
    contenders["ggml"] = [ggml.prepare(x, ids, torch.get_num_threads())[0] for ids in series]
    times = best_times_s(contenders | {"read": [plain_read(codes)]}, seconds)
    size = weights.shape[1] * expert_bytes(experts.hidden, experts.width)
    return times | {"read": times["read"] * size / codes.nbytes, "bytes": size}


def allocated_bytes(call: Callable[[], object]) -> int:
    with torch.profiler.profile(profile_memory=True) as profile:
        call()
    return sum(max(0, event.self_cpu_memory_usage) for event in profile.events())


def print_tables(batches: dict[str, Times], singles: dict[str, Times]) -> None:
    if batches:
        batches = batches | {"geomean": geomean_times(batches)}
    for title, cases, last in (("batch", batches, "eager"), ("one token", singles, "read")):
        rows = []
        for name, times in cases.items():
            row = {title: name} | {f"{who} ms": times[who] * 1e3 for who in (*MODES, "ggml", last)}
            row |= {f"{rival}/{mode}": times[rival] / times[mode] for rival in ("ggml", last) for mode in MODES}
            rows.append(row | ({"read GB/s": times["bytes"] / times["read"] / 1e9} if last == "read" else {}))
        click.echo(tabulate(rows, "keys", "github", floatfmt=".3f") + "\n")


def geomean_times(cases: dict[str, Times]) -> Times:
    return {who: geometric_mean(times[who] for times in cases.values()) for who in (*MODES, "ggml", "eager")}


def targets(batches: dict[str, Times], singles: dict[str, Times], memory: float) -> list[tuple[str, float, float]]:
    """What, the figure, and the least that it may be, on the contest's layers."""
    singles = {name: times for name, times in singles.items() if name in batches}

    def worst(cases: dict[str, Times], rival: str, mode: str = "mxfp4") -> float:
        return min(times[rival] / times[mode] for times in cases.values())

    mean = geomean_times(batches)
    return [
        ("speed-up over ggml, geomean", mean["ggml"] / mean["mxfp4"], 2),
        ("speed-up over ggml, worst batch", worst(batches, "ggml"), 1),
        ("speed-up over ggml, worst single token", worst(singles, "ggml"), 1.2),
        ("share of read bandwidth, worst single token", worst(singles, "read"), 0.7),
        ("the same with bf16 activations", worst(singles, "read", "bf16"), 0.5),
        ("speed-up over the eager reference, worst batch", worst(batches, "eager"), 5),
        ("packed weights over extra memory, B3", 1 / memory, 10),
    ]


@click.command(help=__doc__)
@click.option("--case", "names", type=click.Choice(list(CASES)), multiple=True, help="Time these only; no targets.")
@click.option("--threads", type=click.IntRange(1), default=torch.get_num_threads(), show_default=True)
@click.option("--seconds", default=5.0, show_default=True, help="How long the contenders take turns on a case.")
def main(names: tuple[str, ...], threads: int, seconds: float) -> None:
    torch.set_num_threads(threads)
    click.echo(f"{describe_machine()}, {threads} threads\n")
    batches, singles, memory = {}, {}, 0.0
    for name in names or CASES:
        click.echo(f"timing {name}", err=True)
        data = generate_input(**CASES[name], device="cpu")
        experts = mxmoe.Experts.from_shuffled(data[5], data[7], data[6], data[8])
        with closing(GgmlLayer(data[1], data[3], data[2], data[4])) as ggml:
            if name != "granite":
                batches[name] = time_batch(data, experts, ggml, seconds)
            if name in ONE_TOKEN:
                singles[name] = time_one_token(data, experts, ggml, seconds)
        for mode in MODES if name == "B3" else ():
            extra = allocated_bytes(partial(mxmoe.fused_moe, data[0], experts, data[9], data[10], activations=mode))
            share = extra / (experts.count * expert_bytes(experts.hidden, experts.width))
            click.echo(f"B3 with {mode} activations allocates {extra / 1e6:.1f} MB, {share:.1%} of its weights\n")
            memory = max(memory, share)
    print_tables(batches, singles)
    if not names:
        rows = [
            (*target, "met" if target[1] >= target[2] else "MISSED") for target in targets(batches, singles, memory)
        ]
        click.echo(tabulate(rows, ("target", "measured", "at least", ""), "github", floatfmt=".3g"))
        sys.exit(any(row[-1] == "MISSED" for row in rows))


if __name__ == "__main__":
    main()
