"""Layers for the GPU backends, and their check. Small ones are made and judged on the CPU, to spare the GPU."""

import os
from functools import lru_cache
from typing import NamedTuple

import pytest
import torch
from cpu.cases import CONFIG, IDS, MODES, WEIGHTS, X, experts_of

import mxmoe
from reference import compare
from task import generate_input

INTERPRETED = os.environ.get("TRITON_INTERPRET") == "1"
DEVICE = "cpu" if INTERPRETED else "cuda"
NEEDS_TRITON = [] if INTERPRETED else [pytest.mark.gpu]

FEW, MANY = 9, 150  # tokens: with `layer`'s defaults, on both sides of the switch to large tiles
each_mode = pytest.mark.parametrize("mode", MODES)
each_batch = pytest.mark.parametrize("tokens", [FEW, MANY])


class Kind(NamedTuple):
    """What takes a Hopper kernel of its own. Each compiles for seconds, so the tests keep to the few below."""

    mode: str
    tokens: int
    dtype: torch.dtype = torch.bfloat16
    biases: bool = False
    deterministic: bool = False

    def __str__(self):
        return f"{self.mode}-{self.tokens}-{str(self.dtype).removeprefix('torch.')}"


PLAIN = [Kind(mode, tokens) for mode in MODES for tokens in (FEW, MANY)]
DETERMINISTIC = [Kind("mxfp4", MANY, deterministic=True), Kind("bf16", FEW, deterministic=True)]
BIASED = [
    Kind("mxfp4", MANY, biases=True),
    Kind("bf16", FEW, biases=True),
    Kind("mxfp4", FEW, torch.float32, biases=True),
    Kind("bf16", MANY, torch.float16, biases=True),
]


@lru_cache(maxsize=4)
def layer(tokens, hidden=288, width=96, experts=8, top_k=3, device="cpu"):
    """Callers share the result, and must not change it. Of several choices, the last is a shared expert."""
    shared = int(top_k > 1)
    return generate_input(hidden, width, experts - shared, top_k - shared, shared, tokens, tokens, device)


def routed(data, ids, seed=0):
    """The same experts, with new tokens for `ids` [T, k]."""
    rng, device = torch.Generator().manual_seed(seed), data[X].device
    x = torch.randn(len(ids), data[X].shape[1], generator=rng).to(device, torch.bfloat16)
    return x, *data[1:WEIGHTS], torch.rand(ids.shape, generator=rng).to(device) + 0.25, ids.to(device), data[CONFIG]


def some_tokens(data, rows):
    return data[X][rows], *data[1:WEIGHTS], data[WEIGHTS][rows], data[IDS][rows], data[CONFIG]


def arguments(data, experts=None):
    """`fused_moe`'s first four, on the device."""
    x, weights, ids = (data[place].to(DEVICE, copy=True) for place in (X, WEIGHTS, IDS))
    return x, (experts or experts_of(data)).to(DEVICE), weights, ids


def run(data, mode, experts=None, **options):
    """The result, which starts as NaN and lies between two rows that must stay so."""
    fenced = torch.full((len(data[X]) + 2, data[X].shape[1]), torch.nan, dtype=data[X].dtype, device=DEVICE)
    mxmoe.fused_moe(*arguments(data, experts), activations=mode, out=fenced[1:-1], **options)
    fenced = fenced.to(data[X].device)
    assert fenced[[0, -1]].isnan().all(), "a row outside the result was written"
    return fenced[1:-1]


def assert_correct(data, mode, got=None, stages=None):
    got = run(data, mode) if got is None else got.to(data[X].device)
    verdict = compare(data, got, MODES[mode], scaled_tolerance=True, layer=stages)
    assert verdict.ok, verdict.message
