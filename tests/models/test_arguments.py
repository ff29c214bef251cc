"""Packing keeps values, and bad arguments are refused with what was expected and what came."""

import subprocess
import sys

import pytest
import torch
from models.oracle import DEVICES, Layer, assert_same_experts, normal, random_slots
from torch._subclasses import FakeTensorMode

import mxmoe
from mxmoe import packing
from mxmoe.formats import quantize

LAYER = Layer.random()
X, (WEIGHTS, IDS) = normal(4, 96).bfloat16(), random_slots(4, 2, 6)


def call(**changes):
    return mxmoe.fused_moe(**{"x": X, "experts": LAYER.experts(), "weights": WEIGHTS, "ids": IDS} | changes)


@pytest.mark.parametrize(
    "changes, error, message",
    [
        ({"x": X[:, :64]}, ValueError, r"x \[\.\.\., 96\].*got \(4, 64\)"),
        ({"x": X[:3]}, ValueError, r"got \(3, 96\), \(4, 2\) and \(4, 2\)"),
        ({"x": X[0, 0]}, ValueError, r"got \(\)"),
        ({"weights": WEIGHTS[:, :1]}, ValueError, r"\(4, 1\) and \(4, 2\)"),
        ({"x": X.double()}, TypeError, "float32.*got torch.float64"),
        ({"weights": IDS, "ids": WEIGHTS}, TypeError, "got torch.bfloat16, torch.int32 and torch.float32"),
        ({"ids": IDS.to("meta")}, ValueError, "on cpu.*got cpu, cpu and meta"),
        ({"experts": LAYER.raw}, TypeError, "Experts, got tuple"),
        ({"out": X[:2]}, ValueError, r"\(4, 96\) on cpu, got \(2, 96\)"),
        ({"out": X.int()}, TypeError, "got torch.int32"),
        ({"activations": "fp8"}, ValueError, "'bf16' or 'mxfp4', got 'fp8'"),
        ({"backend": "hopper"}, ValueError, "cannot run on cpu"),
    ],
)
def test_bad_calls(changes, error, message):
    with pytest.raises(error, match=message):
        call(**changes)


@pytest.mark.parametrize("name, tensor", [("x", X), ("weights", WEIGHTS), ("out", X)])
def test_gradients_are_refused_unless_they_are_off(name, tensor):
    changes = {name: tensor.clone().requires_grad_()}
    with pytest.raises(RuntimeError, match=f"inference only, but {name} requires"):
        call(**changes)
    with torch.no_grad():
        assert torch.equal(call(**changes), call())


def test_autograd_notices_that_out_was_overwritten():
    out, factor = X.clone(), torch.ones((), requires_grad=True)
    loss = (out * factor).sum()
    call(out=out)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()
    with torch.inference_mode():
        assert torch.equal(call(out=X.clone()), call())


@pytest.mark.parametrize("where", DEVICES)
@pytest.mark.parametrize("piece", [1, 1 << 18, 1 << 26], ids=["256 rows at a time", "in uneven pieces", "at once"])
@pytest.mark.parametrize(
    "experts, hidden, width", [(5, 32, 32), (2, 288, 160), (1, 256, 256), (2, 800, 544), (0, 64, 32)]
)
def test_packing_round_trips(experts, hidden, width, piece, where, monkeypatch):
    monkeypatch.setattr(packing, "CPU_PIECE" if where == "cpu" else "GPU_PIECE", piece)
    floats = normal(experts, 2 * width, hidden, device=where), normal(experts, width, hidden, seed=1, device=where).mT
    raw = *quantize(floats[0], "aiter"), *quantize(floats[1].contiguous(), "aiter")
    for packed in (mxmoe.Experts.quantize(*floats), mxmoe.Experts.from_mxfp4(*raw)):
        assert all(torch.equal(ours, theirs) for ours, theirs in zip(packed.to_mxfp4(), raw, strict=True))
        assert packed.down.codes.count_nonzero() == raw[2].count_nonzero()  # the padding is zero


def test_mx_dtypes_and_the_contests_flat_scales():
    gate_up, down = (LAYER.raw[i].view(torch.float4_e2m1fn_x2) for i in (0, 2))
    gate_up_scale, down_scale = (LAYER.raw[i].view(torch.float8_e8m0fnu).flatten(0, 1) for i in (1, 3))
    assert_same_experts(mxmoe.Experts.from_mxfp4(gate_up, gate_up_scale, down, down_scale), LAYER.experts())


@pytest.mark.parametrize(
    "build, message",
    [
        (lambda: mxmoe.Experts.quantize(normal(2, 80, 64), normal(2, 64, 40)), r"multiples of 32, got \(2, 64, 40\)"),
        (lambda: mxmoe.Experts.quantize(normal(2, 64, 96), normal(2, 64, 32)), r"\(2, 64, 64\) on cpu, got"),
        (lambda: mxmoe.Experts.quantize(normal(2, 64, 64).int(), normal(2, 64, 32)), "floats.*got torch.int32"),
        (lambda: mxmoe.Experts.from_mxfp4(*LAYER.raw, down_bias=normal(96)), r"\(6, 96\) on cpu, got \(96,\)"),
        (lambda: mxmoe.Experts.from_mxfp4(*LAYER.raw, swiglu=mxmoe.SwiGLU(limit=0)), "positive, got 0"),
        (lambda: LAYER.experts().with_shared(7), "0 to 6, got 7"),
        (lambda: LAYER.experts().with_shared(dense=(normal(8, 96), normal(96, 5))), r"\(10, 96\) on cpu, got"),
    ],
)
def test_bad_weights(build, message):
    with pytest.raises((TypeError, ValueError), match=message):
        build()


@pytest.mark.filterwarnings("ignore:Accessing the data pointer")
def test_a_tensor_with_no_memory_is_refused():
    with FakeTensorMode():
        with pytest.raises(TypeError, match="memory of its own"):
            mxmoe.Experts.quantize(torch.empty(2, 64, 32), torch.empty(2, 32, 32))
        with pytest.raises(TypeError, match="memory of its own"):
            mxmoe.route(torch.empty(3, 8), 2)


def test_importing_the_package_needs_no_torch():
    code = "import sys, mxmoe; assert 'fused_moe' in dir(mxmoe) and 'torch' not in sys.modules"
    subprocess.run([sys.executable, "-c", code], check=True, cwd=f"{mxmoe.__path__[0]}/..")
