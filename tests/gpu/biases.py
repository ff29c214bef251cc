"""Layers with biases and the clamped SwiGLU, which the contest's reference lacks."""

from dataclasses import replace

import torch
from cpu.cases import DOWN_SCALE, MODES, X, experts_of
from gpu.layers import layer

from mxmoe.experts import GPT_OSS_SWIGLU
from mxmoe.formats import dequantize, round_trip
from reference import intermediates


def case(kind):
    """The input, its experts, and the stages for `compare` to judge by."""
    data, rng, rounding = layer(kind.tokens), torch.Generator().manual_seed(0), MODES[kind.mode]
    data = (4 * torch.randn(data[X].shape, generator=rng)).to(kind.dtype), *data[1:]  # large enough to be clamped
    experts, plain = experts_of(data), intermediates(data, rounding, torch.float64)
    if not kind.biases:
        return data, experts, plain
    first, second = (torch.randn(experts.count, size, generator=rng) for size in (2 * experts.width, experts.hidden))
    gate, up = (torch.cat([plain.gate, plain.up], 1) + first[plain.experts]).chunk(2, 1)
    h = GPT_OSS_SWIGLU.apply(gate, up)
    rounded = round_trip(h.bfloat16(), rounding) if rounding else h.bfloat16().float()
    down = dequantize(data[2], data[DOWN_SCALE]).view(*data[2].shape[:2], -1)[:, : experts.hidden, : experts.width]
    rows = (down[plain.experts] @ rounded[..., None]).squeeze(2) + second[plain.experts]
    out = torch.zeros_like(plain.out).index_add_(0, plain.tokens, rows * plain.weights)
    stages = replace(plain, gate=gate, up=up, h=h, h_rounded=rounded, out=out)
    return data, replace(experts, gate_up_bias=first, down_bias=second, swiglu=GPT_OSS_SWIGLU), stages
