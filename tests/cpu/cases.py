"""Small layers in the contest's form, ordinary and hard."""

import torch

import mxmoe
from task import assemble_input, generate_input

MODES = {"mxfp4": "contest", "bf16": None}
X, GATE_UP_SCALE, DOWN_SCALE, WEIGHTS, IDS, CONFIG = 0, 3, 4, 9, 10, 11


def layer(tokens, hidden=288, width=96, experts=8, top_k=2, seed=0):
    return generate_input(hidden, width, experts - 1, top_k, 1, tokens, seed, device="cpu")


def edited(data, edit):
    """`edit` changes a list of copies in place, in which the raw scales are uint8 [E, N, K/32]."""
    parts = [part.clone() for part in data[:CONFIG]]
    for place in (GATE_UP_SCALE, DOWN_SCALE):
        parts[place] = parts[place].view(torch.uint8).unflatten(0, (len(data[1]), -1))
    edit(parts)
    return assemble_input(*parts[:5], parts[WEIGHTS], parts[IDS], data[CONFIG])


def experts_of(data):
    sizes = {"hidden": data[CONFIG]["d_hidden"], "width": data[CONFIG]["d_expert"]}
    return mxmoe.Experts.from_shuffled(data[5], data[7], data[6], data[8], **sizes)


def run(data, mode, **options):
    return mxmoe.fused_moe(data[X], experts_of(data), data[WEIGHTS], data[IDS], activations=mode, **options)


def _spread_scales(parts):
    rng = torch.Generator().manual_seed(1)
    for place in (GATE_UP_SCALE, DOWN_SCALE):
        parts[place][:] = torch.randint(90, 131, parts[place].shape, generator=rng)


def _zeros(parts):
    parts[X][0] = 0
    parts[X][:, 32:64] = 0
    parts[GATE_UP_SCALE][:, :, 2] = 0


def _largest_products(parts):
    """Every code is -6 or 6, and every activation fills its record: no 16-bit sum may overflow."""
    parts[1].view(torch.uint8)[:] = 0x77
    parts[2].view(torch.uint8)[:] = 0xFF
    parts[X][:] = torch.tensor([1.5, -1.5, 1.96875, 1.9921875]).repeat(len(parts[X]))[: len(parts[X]), None]


HARD = {
    "ordinary": lambda parts: None,
    "scales-over-40-binades": _spread_scales,
    "outliers": lambda parts: parts[X][:, 5::61].mul_(1000),
    "zero-blocks-and-tokens": _zeros,
    "times-2^20": lambda parts: parts[X].mul_(2.0**20),
    "times-2^-20": lambda parts: parts[X].mul_(2.0**-20),
    "largest-products": _largest_products,
    "one-expert": lambda parts: parts[IDS].fill_(3),
}
FEW, MANY = 4, 150  # tokens: on both sides of the switch to AMX, and enough for several groups of one expert
