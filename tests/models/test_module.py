import copy

import pytest
import torch
from models.oracle import BACKENDS, Layer, assert_rows_close, assert_same_experts, normal
from safetensors.torch import load, save

import mxmoe
from mxmoe.experts import GPT_OSS_SWIGLU
from mxmoe.formats import dequantize

KINDS = ["plain", "gpt_oss", "deepseek", "qwen35"]


def build(kind, seed=0, **sizes):
    gpt_oss = {"biases": True, "swiglu": GPT_OSS_SWIGLU} if kind == "gpt_oss" else {}
    layer = Layer.random(9 if kind == "deepseek" else 8, seed=seed, **gpt_oss, **sizes)
    experts, options = layer.experts(), {"renormalize": True}
    if kind == "gpt_oss":
        options["router_bias"] = normal(8, seed=seed + 5)
    if kind == "deepseek":
        experts = experts.with_shared(1)
        options |= {"scoring": "sigmoid", "correction_bias": normal(8, seed=seed + 5) / 9, "groups": 4, "top_groups": 2}
    if kind == "qwen35":
        dense = mxmoe.Dense(normal(64, 96, seed=seed + 5) / 10, normal(96, 32, seed=seed + 6) / 6)
        experts = experts.with_shared(dense=dense, gate=normal(1, 96, seed=seed + 7) / 10)
    return mxmoe.MoE(normal(8, 96, seed=seed + 4) / 10, experts, 2, **options), layer


@pytest.mark.parametrize("backend", BACKENDS)
def test_router_bias_and_experts(device):
    moe, layer = build("gpt_oss")
    x = normal(2, 5, 96).bfloat16()
    best, ids = (x.float() @ moe.router.weight.T + moe.router.bias).topk(2)
    assert_rows_close(moe.to(device)(x.to(device)), layer(x, best.softmax(-1), ids))


@pytest.mark.parametrize("backend", BACKENDS)
def test_a_packed_shared_expert_is_added_once(device):
    moe, layer = build("deepseek")
    x = normal(7, 96).bfloat16()
    slots = mxmoe.route(x.float() @ moe.router.weight.T, 2, correction_bias=moe.correction_bias, **moe.routing)
    assert_rows_close(moe.to(device)(x.to(device)), layer(x, *slots) + layer.expert(8, x))


@pytest.mark.parametrize("backend", BACKENDS[:2])
@pytest.mark.parametrize("kind", KINDS)
def test_state_dict_round_trips_through_a_file(device, kind):
    (moe, layer), (other, _) = build(kind), build(kind, seed=20)
    state = load(save(copy.deepcopy(moe).to(device).state_dict()))
    assert torch.equal(state["experts.gate_up"], layer.raw[0])
    assert torch.equal(state["experts.down_scale"], layer.raw[3])
    other.to(device).load_state_dict(state)
    assert_same_experts(other.experts.experts(), moe.experts.experts())
    x = normal(3, 96).bfloat16()
    assert_rows_close(other(x.to(device)), moe.to(device)(x.to(device)))


@pytest.mark.parametrize("kind", KINDS)
def test_a_meta_module_takes_a_state_dict(kind):
    moe, empty = build(kind)[0], build(kind, seed=20)[0].to("meta")
    empty.load_state_dict(moe.state_dict(), assign=True)
    assert torch.equal(empty(normal(3, 96)), moe(normal(3, 96)))


def test_format_1_keeps_its_names_and_meaning():
    """Written out in full, since files in this format must open in every later release."""
    moe = mxmoe.MoE(torch.ones(1, 32), Layer.random(1, 32, 32).experts(), 1)
    gate_up = torch.zeros(1, 64, 16, dtype=torch.uint8)
    gate_up[0, 0, 0], gate_up[0, 32, 0] = 0x07, 0x20  # gate 0 is 6 * x[0], up 0 is x[1]
    moe.load_state_dict(
        {
            "router.weight": torch.ones(1, 32),
            "experts.gate_up": gate_up,
            "experts.gate_up_scale": torch.full((1, 64, 1), 127, dtype=torch.uint8),
            "experts.down": torch.full((1, 32, 16), 0x02, dtype=torch.uint8),
            "experts.down_scale": torch.full((1, 32, 1), 128, dtype=torch.uint8),
            "experts.format": torch.tensor(1),
            "experts.shared": torch.tensor(0),
            "experts.swiglu": torch.tensor([100.0, 4.0, 1.0], dtype=torch.float64),
        }
    )
    assert dequantize(*moe.experts.experts().to_mxfp4()[:2])[0, 0, 0] == 6
    assert moe(torch.full((32,), 2.0)).tolist() == pytest.approx([2 * 4 * (2 + 1)] * 32, rel=1e-3)


@pytest.mark.parametrize(
    "state, message",
    [
        (lambda: build("plain", width=32)[0].state_dict(), r"\(8, 96, 64\), got \(8, 96, 32\)"),
        (lambda: build("gpt_oss")[0].state_dict(), "Unexpected.*experts.down_bias"),
        (lambda: build("plain")[0].state_dict() | {"experts.format": torch.tensor(2)}, "format 2"),
        (lambda: {"router.weight": normal(8, 96)}, "Missing.*experts.gate_up"),
    ],
)
def test_a_state_dict_that_does_not_fit(state, message):
    with pytest.raises(RuntimeError, match=message):
        build("plain")[0].load_state_dict(state())


@pytest.mark.parametrize("kind", ["gpt_oss", "deepseek"])
def test_casts_leave_packed_weights_and_biases_alone(kind):
    moe = build(kind)[0]
    cast = copy.deepcopy(moe).half()
    assert cast.router.weight.dtype == torch.float16
    assert_same_experts(cast.experts.experts(), moe.experts.experts())
    torch.testing.assert_close(cast.correction_bias, moe.correction_bias, rtol=0, atol=0)


@pytest.mark.parametrize("backend", BACKENDS[:2])
@pytest.mark.parametrize("kind", KINDS[1:])
def test_compiles_as_one_graph_for_any_batch(device, kind):
    torch.compiler.reset()
    moe = build(kind)[0].to(device)
    moe.experts.activations = "mxfp4" if kind == "deepseek" else "bf16"
    compiled = torch.compile(moe, fullgraph=True, dynamic=True, backend="aot_eager")
    x = normal(9, 96, device=device).bfloat16()
    assert_rows_close(compiled(x), moe(x))
    with torch.compiler.set_stance("fail_on_recompile"):
        assert_rows_close(compiled(x[:5].clone()), moe(x[:5]))


def test_bad_construction_and_calls():
    experts = Layer.random().experts()
    with pytest.raises(ValueError, match=r"weight must be \(6, 96\) on cpu, got \(96, 6\)"):
        mxmoe.MoE(normal(96, 6), experts, 2)
    with pytest.raises(ValueError, match="top_k must be 1 to 6"):
        mxmoe.MoE(normal(6, 96), experts, 7)
    moe = mxmoe.MoE(normal(6, 96), experts, 2)
    with pytest.raises(ValueError, match=r"96\] on cpu, got \(2, 64\)"):
        moe(normal(2, 64))
    with pytest.raises(RuntimeError, match="inference only"):
        moe(normal(2, 96).requires_grad_())


def test_nothing_compiles_after_warmup_on_a_cpu():
    from numba.core import event

    moe = build("plain")[0]
    moe.warmup(300)
    with event.install_recorder("numba:compile") as compilations:
        for tokens in (1, 2, 17, 300):
            moe(normal(tokens, 96))
    assert not compilations.buffer


@pytest.mark.gpu
def test_nothing_compiles_after_warmup_on_a_gpu(monkeypatch):
    from triton import knobs

    moe = build("plain")[0].cuda()
    moe.warmup(300, torch.bfloat16)
    compilations = []
    monkeypatch.setattr(knobs.runtime, "jit_post_compile_hook", lambda **details: compilations.append(details["repr"]))
    x = normal(300, 96, device="cuda").bfloat16()
    for tokens in range(301):
        moe(x[:tokens])
    assert not compilations


@pytest.mark.gpu
def test_reserved_memory_is_flat_however_many_layers_run():
    layers = [build("plain")[0].cuda() for _ in range(24)]
    x = normal(300, 96, device="cuda").bfloat16()
    layers[0](x)
    reserved = torch.cuda.memory_reserved()
    for layer in layers * 10:
        layer(x)
    assert torch.cuda.memory_reserved() == reserved
