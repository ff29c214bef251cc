"""Time mxmoe beside Humming, torch._grouped_mm, an eager loop and a plain read, and check every output.

\b
    python -m benchmarks.gpu results.json
    python -m benchmarks.gpu_report results.json --plot times.png    # needs no GPU
"""

import json
import sys
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import asdict
from functools import cache
from importlib import metadata
from pathlib import Path
from typing import Any

import click
import torch

from benchmarks.gpu_cases import CONTEST, MODELS, ROUTINGS, TOKENS, Case, case_input, layers
from benchmarks.gpu_contestants import CONTESTANTS, Call, Checker, Layer
from benchmarks.gpu_report import FORMAT, tables
from benchmarks.gpu_timing import Stopwatch
from eval.device import choose_device, device_name, measure_roofline, versions
from hooks import work
from mxmoe.experts import Experts
from task import generate_input, input_t

# The most samples of a case, and the device time after which a contestant has had enough of them.
CONTEST_SAMPLES, SWEEP_SAMPLES = (31, 60e3), (9, 10e3)

Entry = dict[str, Any]


@contextmanager
def failing_alone(entry: Entry, watch: Stopwatch) -> Iterator[None]:
    """Note what goes wrong in `entry`. A fault that leaves the device unusable is raised as well."""
    try:
        yield
        watch.clock.wait()
    except Exception as error:
        entry["failure"] = f"{type(error).__name__}: {error}".strip()[:300]
        watch.clock.wait()


def measure(
    case: Case, data: input_t, prepared: Callable[[str], Layer], watch: Stopwatch, entries: dict[str, Entry]
) -> None:
    """Fill each contestant's entry with its time and error, or with why it has none."""
    checker, calls = Checker(data), dict[str, Call]()
    for name, entry in entries.items():
        with failing_alone(entry, watch):
            call = prepared(name)(data[0], data[9], data[10])
            if CONTESTANTS[name].computes:
                entry["row_error"] = round(checker.row_error(CONTESTANTS[name], call()), 5)
            calls[name] = call
    for name, time_us in watch.race(calls, *(CONTEST_SAMPLES if case.layer in CONTEST else SWEEP_SAMPLES)).items():
        entries[name]["us"] = round(time_us, 1)
        if case.layer in CONTEST and name.startswith("mxmoe"):
            entries[name]["host_us"] = round(watch.host_us(calls[name]), 1)


def preparer(data: input_t, watch: Stopwatch) -> Callable[[str], Layer]:
    sizes = {"hidden": data[11]["d_hidden"], "width": data[11]["d_expert"]}
    experts = Experts.from_shuffled(data[5], data[7], data[6], data[8], **sizes)
    return cache(lambda name: CONTESTANTS[name].prepare(experts, watch))


def new_results(device: torch.device) -> dict[str, Any]:
    found = versions()
    with suppress(metadata.PackageNotFoundError):
        found["humming"] = metadata.version("humming-kernels")
    roofline = asdict(measure_roofline(device))
    return {"format": FORMAT, "device": device_name(device), "versions": found, "roofline": roofline, "cases": []}


def save(results: dict[str, Any], path: Path) -> None:
    """One case a line, and never half a file."""
    draft = path.with_name(path.name + ".part")
    draft.write_text(json.dumps(results).replace('{"layer"', '\n{"layer"').replace(" \n", "\n") + "\n")
    draft.replace(path)


def some_of(flag: str, names: Sequence[str]) -> Any:
    return click.option(flag, multiple=True, type=click.Choice(names), default=names, help="Repeatable; else all.")


@click.command(help=__doc__)
@click.argument("path", type=click.Path(dir_okay=False, path_type=Path))
@some_of("--layer", [*CONTEST, *MODELS])
@some_of("--routing", ROUTINGS)
@some_of("--contestant", list(CONTESTANTS))
@click.option("--tokens", multiple=True, type=click.IntRange(1), default=TOKENS, show_default=True, help="Repeatable.")
@click.option("--resume", is_flag=True, help="Keep the cases that PATH already has, and add the rest.")
def main(
    path: Path,
    layer: Sequence[str],
    routing: Sequence[str],
    contestant: Sequence[str],
    tokens: Sequence[int],
    resume: bool,
) -> None:
    if not torch.cuda.is_available() or torch.version.hip:
        raise click.UsageError("this benchmark needs an NVIDIA GPU")
    if path.exists() and not resume:
        raise click.UsageError(f"{path} exists: name another file, or pass --resume")
    device, began = choose_device("cuda"), time.perf_counter()
    results, watch = json.loads(path.read_text()) if path.exists() else new_results(device), Stopwatch(device)
    done = {Case(*(record[field] for field in Case._fields)) for record in results["cases"]}
    for spec, cases in layers(layer, tokens, routing):
        if not (cases := [case for case in cases if case not in done]):
            continue
        weights = generate_input(**spec)
        prepared = preparer(weights, watch)
        for case in cases:
            data, entries = case_input(weights, case), {name: Entry() for name in contestant}
            results["cases"].append(case._asdict() | {"flops": work(data)[1], "results": entries})
            try:
                measure(case, data, prepared, watch, entries)
            finally:
                save(results, path)
                times = (f"{entry['us']:.0f}" if "us" in entry else "FAILED" for entry in entries.values())
                click.echo(f"{time.perf_counter() - began:.1f} s: {' '.join(map(str, (*case, *times)))}", err=True)
    click.echo(tables(results))
    sys.exit(any("us" not in entry for record in results["cases"] for entry in record["results"].values()))


if __name__ == "__main__":
    main()
