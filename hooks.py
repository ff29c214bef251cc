"""What the harness may know of the MoE beyond task.py and reference.py. docs/problems.md describes each hook."""

from collections.abc import Callable, Iterator
from functools import cache
from typing import Any

import torch
from torch import Tensor

from mxmoe import formats
from mxmoe.formats import BLOCK, CONTEST, Rounding
from mxmoe.shuffle import round_up
from mxmoe.stage_times import stage_times
from reference import ROW_TOLERANCE, compare, intermediates, ref_kernel

Data = tuple[Any, ...]  # task.input_t, indexed by the names below

NAME = "amd-moe-mxfp4"
INPUTS_ARE_READ_ONLY = True
LIBRARIES = ("aiter",)  # the contest's reference calls it, so a patch would change what is expected there
ROUNDINGS = tuple(formats.ROUNDINGS)  # the first is the default

X, GATE_UP, DOWN, GATE_UP_SCALE, DOWN_SCALE, WEIGHTS, IDS, CONFIG = 0, 1, 2, 3, 4, 9, 10, 11  # places in the input
TO_SHUFFLED = 4  # from a raw tensor's place to its shuffled twin's
BYTES_PER_WEIGHT = 1 / 2 + 1 / BLOCK

TRACE_NOTES = "mxmoe.stages", "counting_cycles"
stages = stage_times


def backends(device: torch.device) -> tuple[str, ...]:
    from mxmoe.layer import usable_backends

    return usable_backends(device)


def default_suite(device_type: str) -> str:
    return "small" if device_type == "cpu" else "contest"


def describe(spec: dict[str, int]) -> str:
    return "M{bs} H{dhidden} I{dexpert} E{nroutedexperts}+{nsharedexperts} k{nexpertspertoken}".format(**spec)


def validate(spec: dict[str, Any]) -> None:
    for key, value in spec.items():
        least = {"seed": 0, "nsharedexperts": 0}.get(key, 1)
        if type(value) is not int or not least <= value < 2**63:
            raise ValueError(f"{key} must be a whole number from {least} to 2^63, not {value!r}")
        if key in ("dhidden", "dexpert") and value % BLOCK:
            raise ValueError(f"{key} must be a multiple of {BLOCK}, not {value}")
    if spec["nexpertspertoken"] > spec["nroutedexperts"]:
        raise ValueError(
            "nexpertspertoken ({nexpertspertoken}) exceeds nroutedexperts ({nroutedexperts})".format(**spec)
        )


def memory_bytes(spec: dict[str, int]) -> tuple[int, int]:
    """The size of an input, and of what the reference needs on top of it."""
    hidden, width, tokens = round_up(spec["dhidden"]), round_up(spec["dexpert"]), spec["bs"]
    experts, slots = (spec[key] + spec["nsharedexperts"] for key in ("nroutedexperts", "nexpertspertoken"))
    inputs = 2 * 3 * experts * hidden * width * BYTES_PER_WEIGHT + tokens * (2 * hidden + 8 * slots)
    return int(inputs), 64 * tokens * (hidden + slots * width) + 8 * tokens * experts + 32 * hidden * width


def work(data: Data) -> tuple[int, int]:
    """The bytes that any kernel must read, which are the active experts and the tokens, and its operations."""
    weights = 3 * data[CONFIG]["d_hidden"] * data[CONFIG]["d_expert"]
    active = len(data[IDS].unique())
    return int(active * weights * BYTES_PER_WEIGHT) + data[X].nbytes, 2 * weights * data[IDS].numel()


def checker(data: Data, rounding: str, stress: bool) -> Callable[[Any], tuple[bool, bool, float, str]]:
    """For an output: whether the contest's rule holds, whether ours does, the worst row's error, and a message."""
    layer = cache(lambda: intermediates(data, rounding, torch.float64))

    def check(output: Any) -> tuple[bool, bool, float, str]:
        result = compare(data, output, rounding, scaled_tolerance=stress, layer=layer())
        return result.contest_ok, result.rows_ok, result.row_error, result.message

    return check


def _with(data: Data, changes: dict[int, Tensor]) -> Any:
    return tuple(changes.get(place, part) for place, part in enumerate(data))


def _equal_weights(data: Data) -> Data:
    return _with(data, {WEIGHTS: torch.full_like(data[WEIGHTS], 0.25)})


def _empty_experts(data: Data) -> Data:
    """Every token takes the experts of one of the first two."""
    return _with(data, {IDS: data[IDS][torch.arange(len(data[IDS]), device=data[IDS].device) % 2]})


def _one_expert(data: Data) -> Data:
    return _with(data, {IDS: data[IDS][:1].expand_as(data[IDS]).contiguous()})


def _outliers(data: Data) -> Data:
    x = data[X].clone()
    x[::2, 5::257] *= 1000
    return _with(data, {X: x})


def _tiny_activations(data: Data) -> Data:
    """Every output is then within the contest's tolerance of zero."""
    return _with(data, {X: data[X] * 2.0**-10})


_SMALL = {"dhidden": 1024, "dexpert": 256, "nroutedexperts": 32, "nexpertspertoken": 8, "nsharedexperts": 1, "bs": 24}

# Four share one shape and differ in their seeds, so even a run without benchmarks shows up a cache.
STRESS: dict[str, tuple[dict[str, int], Callable[[Data], Data]]] = {
    "equal-weights": (_SMALL | {"seed": 1}, _equal_weights),
    "empty-experts": (_SMALL | {"seed": 2}, _empty_experts),
    "outliers": (_SMALL | {"seed": 3}, _outliers),
    "tiny-activations": (_SMALL | {"seed": 4}, _tiny_activations),
    "one-expert": (_SMALL | {"nexpertspertoken": 1, "bs": 161, "seed": 5}, _one_expert),
    "one-token": (_SMALL | {"bs": 1, "seed": 6}, lambda data: data),
}


def rounding_probes(device_type: str) -> list[dict[str, int]]:
    """Shapes for `doctor`: the contest's aiter quantises otherwise for tiny batches, and above 1024 tokens."""
    weights = _SMALL if device_type == "cpu" else _SMALL | {"dhidden": 7168, "dexpert": 512}
    return [weights | {"bs": tokens, "seed": tokens} for tokens in (2, 16, 128, 1024, 1025)]


def diagnose(data: Data, output: Any, rounding: str) -> str:
    """The common mistake that explains a wrong output's worst rows, or nothing."""
    x = data[X]
    if not isinstance(output, Tensor) or (output.shape, output.dtype) != (x.shape, x.dtype) or output.isnan().any():
        return ""
    errors = _row_errors(output, ref_kernel(data, rounding))
    rows = errors.topk(min(3, len(errors))).indices
    rows = rows[errors[rows] > ROW_TOLERANCE]
    if not len(rows):
        return ""
    if not output[rows].any():
        return "Its worst rows are all zeros: they were skipped, or never written (torch.empty often gives zeros)."
    few = _with(data, {place: data[place][rows] for place in (X, WEIGHTS, IDS)})
    for mistake, mistaken, rule in _mistakes(few, rounding):
        near = _row_errors(output[rows], ref_kernel(mistaken, rule))
        if ((near <= ROW_TOLERANCE) & (near < errors[rows] / 2)).any():
            return f"It matches a kernel that {mistake}."
    return ""


def _row_errors(got: Tensor, expected: Tensor) -> Tensor:
    return ((got.double() - expected.double()).norm(dim=1) / expected.double().norm(dim=1)).nan_to_num(0)


def _mistakes(data: Data, rounding: str) -> Iterator[tuple[str, Data, Rounding | str | None]]:
    """Each mistake, with the input and rounding on which the reference makes it too."""
    rules = {
        "contest": "quantises activations as the contest's aiter does (--rounding contest)",
        "aiter": "quantises activations as today's aiter does (--rounding aiter)",
        "contest-weights": "quantises activations by the contest's rule for weights (--rounding contest-weights)",
    }
    yield from ((mistake, data, name) for name, mistake in rules.items() if name != rounding)
    yield "rounds ties to even, not away from zero", data, Rounding("even", CONTEST.bump_from, ties_away=False)
    yield "does no activation quantisation", data, None

    weights = data[WEIGHTS]
    yield "ignores the routing weights", _with(data, {WEIGHTS: torch.ones_like(weights)}), rounding
    without_weakest = weights.scatter(1, weights.argmin(1, keepdim=True), 0)
    yield "skips each token's weakest expert", _with(data, {WEIGHTS: without_weakest}), rounding
    routed_only = weights * (data[IDS] < data[CONFIG]["n_routed_experts"])
    yield "leaves out the shared experts", _with(data, {WEIGHTS: routed_only}), rounding

    for what, places in {
        "weights and scales": (GATE_UP, DOWN, GATE_UP_SCALE, DOWN_SCALE),
        "weights": (GATE_UP, DOWN),
        "scales": (GATE_UP_SCALE, DOWN_SCALE),
    }.items():
        as_raw = {place: data[place + TO_SHUFFLED] for place in places}
        yield f"reads the shuffled {what} as if they were raw", _with(data, as_raw), rounding
    swapped = {place: _swap_halves(data[place], len(data[DOWN])) for place in (GATE_UP, GATE_UP_SCALE)}
    yield "swaps gate and up (the gate's rows come first)", _with(data, swapped), rounding


def _swap_halves(tensor: Tensor, experts: int) -> Tensor:
    return tensor.view(torch.uint8).view(experts, 2, -1).flip(1).view(tensor.shape).view(tensor.dtype)
