"""What the GPU benchmark runs: the contest's shapes, and a sweep over models, token counts and routings."""

from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

import torch
import yaml
from torch import Tensor

from task import TestSpec, input_t


class Model(NamedTuple):
    hidden: int
    width: int
    routed: int
    top_k: int
    shared: int


MODELS = {
    "deepseek-r1-256": Model(7168, 256, 256, 8, 1),  # each expert split over 8 GPUs
    "deepseek-r1-2048": Model(7168, 2048, 32, 8, 1),  # whole experts, an eighth of them
    "qwen3.5-128": Model(2048, 128, 256, 8, 0),
    "qwen3.5-512": Model(2048, 512, 256, 8, 0),
    "qwen3-30b": Model(2048, 768, 128, 8, 0),
    "gpt-oss": Model(2880, 2880, 32, 4, 0),
}
TOKENS = (1, 4, 16, 64, 256, 1024, 4096, 16384)
ROUTINGS = ("even", "zipf", "all-to-one")
CONTEST = {
    f"B{number}": TestSpec(**spec)  # type: ignore[typeddict-item]
    for number, spec in enumerate(
        yaml.safe_load((Path(__file__).parents[1] / "configs/contest.yaml").read_text())["benchmarks"], 1
    )
}
SEED = 1


class Case(NamedTuple):
    layer: str  # a key of CONTEST or MODELS
    tokens: int
    routing: str


def layers(
    names: Sequence[str], tokens: Sequence[int], routings: Sequence[str]
) -> Iterator[tuple[TestSpec, list[Case]]]:
    """For each name, the arguments of `generate_input` and the cases that share its weights."""
    for name in names:
        if name in CONTEST:
            yield CONTEST[name], [Case(name, CONTEST[name]["bs"], "even")]
            continue
        model = MODELS[name]
        spec = TestSpec(
            dhidden=model.hidden,
            dexpert=model.width,
            nroutedexperts=model.routed,
            nexpertspertoken=model.top_k,
            nsharedexperts=model.shared,
            bs=max(tokens),
            seed=SEED,
        )
        yield spec, [Case(name, count, routing) for routing in routings for count in tokens]


def with_tokens(data: input_t, rows: slice | Tensor) -> input_t:
    """The same layer for some of its tokens."""
    return data[0][rows], *data[1:9], data[9][rows], data[10][rows], data[11]


def case_input(data: input_t, case: Case) -> input_t:
    """`even` keeps the contest's random router. Under `zipf` the n-th most popular expert has 1/n of the first one's
    chance. Under `all-to-one` every token chooses the same k experts."""
    data = with_tokens(data, slice(case.tokens))
    if case.routing == "even":
        return data
    ids, routed, top_k = data[10].clone(), data[11]["n_routed_experts"], data[11]["n_experts_per_token"]
    rng = torch.Generator(ids.device).manual_seed(SEED)
    ranks = torch.randperm(routed, generator=rng, device=ids.device) + 1
    chances = 1 / ranks if case.routing == "zipf" else (ranks <= top_k).float()
    ids[:, :top_k] = torch.multinomial(chances.expand(case.tokens, -1), top_k, generator=rng)
    return *data[:10], ids, data[11]
