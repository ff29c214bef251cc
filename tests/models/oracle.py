"""Random layers, and what they should give, in float64 and in the fewest steps."""

from dataclasses import dataclass

import pytest
import torch

import mxmoe
from mxmoe.experts import PLAIN_SWIGLU
from mxmoe.formats import dequantize, quantize, round_trip

DEVICES = ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)]
BACKENDS = ["cpu", *(pytest.param(name, marks=pytest.mark.gpu) for name in ("hopper", "portable"))]


def normal(*shape, seed=0, device="cpu"):
    return torch.randn(*shape, generator=torch.Generator().manual_seed(seed)).to(device)


def random_mxfp4(*shape, seed=0):
    return quantize(normal(*shape, seed=seed) / shape[-1] ** 0.5, "aiter")


def random_slots(tokens, k, experts, seed=0, device="cpu"):
    weights, ids = normal(tokens, experts, seed=seed + 100).softmax(-1).topk(k)
    return weights.to(device), ids.int().to(device)


def one_expert(x, gate_up, down, gate_up_bias=0, down_bias=0, swiglu=PLAIN_SWIGLU, rounding=None):
    x = round_trip(x, rounding) if rounding else x
    gate, up = (x.double() @ gate_up.double().T + gate_up_bias).chunk(2, -1)
    gate, up = gate.clamp(max=swiglu.limit), up.clamp(-swiglu.limit, swiglu.limit)
    h = (gate / (1 + torch.exp(-swiglu.alpha * gate)) * (up + swiglu.up_offset)).bfloat16()
    h = round_trip(h, rounding) if rounding else h
    return h.double() @ down.double().T + down_bias


@dataclass
class Layer:
    raw: tuple  # the arguments of Experts.from_mxfp4, on the CPU
    biases: tuple = (None, None)
    swiglu: tuple = PLAIN_SWIGLU

    @classmethod
    def random(cls, experts=6, hidden=96, width=64, biases=False, swiglu=PLAIN_SWIGLU, seed=0):
        raw = *random_mxfp4(experts, 2 * width, hidden, seed=seed), *random_mxfp4(experts, hidden, width, seed=seed + 1)
        both = normal(experts, 2 * width, seed=seed + 2), normal(experts, hidden, seed=seed + 3)
        return cls(raw, both if biases else (None, None), swiglu)

    def experts(self, device="cpu", part=slice(None)):
        gate_up_bias, down_bias = (None if bias is None else bias[part].to(device) for bias in self.biases)
        raw = (tensor[part].to(device) for tensor in self.raw)
        return mxmoe.Experts.from_mxfp4(*raw, gate_up_bias=gate_up_bias, down_bias=down_bias, swiglu=self.swiglu)

    def expert(self, e, x, rounding=None):
        matrices = dequantize(self.raw[0][e], self.raw[1][e]), dequantize(self.raw[2][e], self.raw[3][e])
        biases = (0 if bias is None else bias[e] for bias in self.biases)
        return one_expert(x.cpu(), *matrices, *biases, self.swiglu, rounding)

    def __call__(self, x, weights, ids, rounding=None):
        x, weights, ids = x.cpu(), weights.cpu(), ids.cpu()
        out = torch.zeros(x.shape, dtype=torch.float64)
        for e in set(ids.flatten().tolist()) & set(range(len(self.raw[0]))):
            out += self.expert(e, x, rounding) * torch.where(ids == e, weights, 0).double().sum(-1, keepdim=True)
        return out


def assert_rows_close(got, expected, tolerance=1e-2):
    """Each row's relative L2 error is within `tolerance`; so a zero row must be zero."""
    assert got.shape == expected.shape
    got, expected = got.double().cpu(), expected.double().cpu()
    error, size = (got - expected).norm(dim=-1), expected.norm(dim=-1)
    assert (error <= tolerance * size).all(), f"the worst row is off by {(error / size).max():.3g}"


def assert_same_experts(got, expected):
    for ours, theirs in zip(got.to_mxfp4(), expected.to_mxfp4(), strict=True):
        assert torch.equal(ours.cpu(), theirs.cpu())
    assert (got.swiglu, got.shared) == (expected.swiglu, expected.shared)
    for name in ("gate_up_bias", "down_bias", "dense", "shared_gate"):
        torch.testing.assert_close(getattr(got, name), getattr(expected, name), rtol=0, atol=0, check_device=False)
