"""The portable backend's own launches, compiled for GPUs that are not there."""

import json
import re
from dataclasses import replace
from itertools import groupby

import pytest
import torch
from gpu.layers import INTERPRETED
from triton.backends.compiler import GPUTarget

from mxmoe.experts import GPT_OSS_SWIGLU, Experts
from mxmoe.formats import CONTEST
from mxmoe.packing import Packed
from mxmoe.portable import backend
from mxmoe.portable.tiling import choose_tiling

pytestmark = pytest.mark.skipif(INTERPRETED, reason="the interpreter compiles nothing")

# KB of shared memory for a block, then the matrix instruction with FP4 activations and with bf16 ones
TARGETS = {
    "gfx950": (160, "v_mfma_scale_f32_16x16x128_f8f6f4", "v_mfma_f32_16x16x32_bf16"),
    "sm_80": (99, r"mma\.sync.*bf16", r"mma\.sync.*bf16"),  # Ada and the smaller Amperes take its tiles, in 99 KB
    "sm_90": (227, r"wgmma\.mma_async.*bf16", r"wgmma\.mma_async.*bf16"),
    "sm_100": (227, r"tcgen05\.mma.*kind::mxf4.*block_scale", r"tcgen05\.mma.*kind::f16"),
    "sm_120": (99, r"mma\.sync.*kind::mxf4.*block_scale", r"mma\.sync.*bf16"),
}
EXPERTS, HIDDEN, WIDTH, TOP_K = 32, 2880, 2880, 4


def meta(*shape, dtype=torch.uint8):
    return torch.empty(shape, dtype=dtype, device="meta")


def compiled(monkeypatch, architecture, tokens, rounding, atomic, dtype=torch.bfloat16, **features):
    monkeypatch.setattr(backend, "architecture", lambda device: architecture)
    amd, packed = architecture.startswith("gfx"), Packed(meta(EXPERTS), meta(EXPERTS))
    target = GPUTarget("hip", architecture, 64) if amd else GPUTarget("cuda", int(architecture[3:]), 32)
    experts, x = replace(Experts(packed, packed, HIDDEN, WIDTH), **features), meta(tokens, HIDDEN, dtype=dtype)
    weights, ids = (meta(tokens, TOP_K, dtype=kind) for kind in (torch.float32, torch.int32))
    launches = backend.portable_launches(x, experts, weights, ids, x, rounding, atomic)
    return [launch.kernel.compile(launch.arguments, target) for launch in launches]


def assert_reductions_are_safe(text):
    """Triton 3.6 reduces wrongly if one axis has bits of a warp's or lane's number that are not neighbours."""
    for name in re.findall(r"\}\) : \(tensor<\w+, (#linear\d*)>\) ->", text):
        layout = re.search(rf"^{name} = .*lane = (.*), warp = (.*), block", text, re.MULTILINE)
        for bases in map(json.loads, layout.groups()):
            runs = [axis for axis, _ in groupby(basis.index(max(basis)) for basis in bases if any(basis))]
            assert len(runs) == len(set(runs)), layout[0]


def assert_sound(kernels, architecture, rounding):
    kilobytes, with_fp4, with_bf16 = TARGETS[architecture]
    assert [kernel.name for kernel in kernels[:3]] == ["mxmoe_prepare", "mxmoe_gate_up", "mxmoe_down"]
    for kernel in kernels:
        text = kernel.asm["amdgcn" if architecture.startswith("gfx") else "ptx"]
        assert kernel.metadata.shared <= kilobytes * 1024
        assert_reductions_are_safe(kernel.asm["ttgir"])
        if kernel in kernels[1:3]:
            assert re.search(with_fp4 if rounding else with_bf16, text)
        if architecture.startswith("gfx"):
            assert re.findall(r"(?:gpr_spill_count|\.private_segment_fixed_size): +(\d+)", text) == ["0"] * 3


def batches(architecture, rounding):
    """A token count for each tiling."""
    found = {choose_tiling(architecture, n * TOP_K, EXPERTS, bool(rounding)): n for n in range(1, 4096, 16)}
    return list(found.values())


def each_tiling():
    """But only the smallest and largest of NVIDIA's with bf16 activations."""
    for architecture in TARGETS:
        for mode, rounding in (("mxfp4", CONTEST), ("bf16", None)):
            counts = batches(architecture, rounding)
            for tokens in counts if rounding or architecture == "gfx950" else (counts[0], counts[-1]):
                yield pytest.param(architecture, tokens, rounding, id=f"{architecture}-{mode}-{tokens}")


@pytest.mark.parametrize(("architecture", "tokens", "rounding"), list(each_tiling()))
def test_kernels_use_matrix_units_and_fit(architecture, tokens, rounding, monkeypatch):
    kernels = compiled(monkeypatch, architecture, tokens, rounding, atomic=architecture != "sm_80")
    assert_sound(kernels, architecture, rounding)


@pytest.mark.parametrize("architecture", ["gfx950", "sm_100"])
def test_biases_clamps_fp32_and_the_fixed_order_compile(architecture, monkeypatch):
    bias = meta(EXPERTS, dtype=torch.float32)
    features = {"gate_up_bias": bias, "down_bias": bias, "swiglu": GPT_OSS_SWIGLU}
    kernels = compiled(monkeypatch, architecture, 4096, CONTEST, False, torch.float32, **features)
    assert kernels[3].name == "mxmoe_combine"
    assert_sound(kernels, architecture, CONTEST)
