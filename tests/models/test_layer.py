"""`fused_moe` as a model calls it, on every backend."""

import pytest
import torch
from models.oracle import BACKENDS, Layer, assert_rows_close, normal, one_expert, random_slots

import mxmoe
from mxmoe.experts import GPT_OSS_SWIGLU

pytestmark = pytest.mark.parametrize("backend", BACKENDS)
LAYER = Layer.random()
DTYPES = [torch.bfloat16, torch.float16, torch.float32]


def inputs(device, tokens=6, k=3, dtype=torch.bfloat16, experts=6):
    return normal(tokens, 96, device=device).to(dtype), *random_slots(tokens, k, experts, device=device)


def run(x, weights, ids, layer=LAYER, **options):
    return mxmoe.fused_moe(x, layer.experts(x.device), weights, ids, **options)


@pytest.mark.parametrize("rounding", [None, "contest"])
@pytest.mark.parametrize("dtype", DTYPES)
def test_each_dtype_comes_back(device, dtype, rounding):
    x, weights, ids = inputs(device, dtype=dtype)
    out = run(x, weights, ids, activations="mxfp4" if rounding else "bf16")
    assert out.dtype == dtype
    assert_rows_close(out, LAYER(x, weights, ids, rounding))


@pytest.mark.parametrize("rounding", [None, "contest"])
def test_biases_and_clamped_swiglu(device, rounding):
    layer = Layer.random(biases=True, swiglu=GPT_OSS_SWIGLU)
    x, weights, ids = inputs(device)
    x *= 6  # so that about a quarter of the values reach the limit
    out = run(x, weights, ids, layer, activations="mxfp4" if rounding else "bf16")
    assert_rows_close(out, layer(x, weights, ids, rounding))


@pytest.mark.parametrize("kept", [0, 1], ids=["gate_up", "down"])
def test_one_bias_alone(device, kept):
    layer = Layer.random(biases=True)
    layer.biases = tuple(bias if index == kept else None for index, bias in enumerate(layer.biases))
    x, weights, ids = inputs(device)
    assert_rows_close(run(x, weights, ids, layer), layer(x, weights, ids))


@pytest.mark.parametrize("leading", [(), (1,), (2, 3), (3, 1, 2), (0,), (2, 0)], ids=str)
def test_leading_dimensions(device, leading):
    x, weights, ids = (t[: torch.Size(leading).numel()].view(*leading, t.shape[-1]) for t in inputs(device))
    assert_rows_close(run(x, weights, ids), LAYER(x, weights, ids))


def test_a_flat_batch_of_prefill_and_decode_equals_its_sequences(device):
    batch = inputs(device, tokens=45)
    apart = [run(*part) for part in zip(*(t.split([1, 37, 1, 6]) for t in batch), strict=True)]
    assert_rows_close(run(*batch), torch.cat(apart))


def test_strided_and_misaligned_inputs(device):
    x, weights, ids = inputs(device)
    expected = LAYER(x, weights, ids)
    assert_rows_close(run(*(t.T.contiguous().T for t in (x, weights, ids))), expected)
    shifted = (torch.cat([t.flatten()[:1], t.flatten()])[1:].view(t.shape) for t in (x, weights, ids))
    assert_rows_close(run(*shifted), expected)
    assert_rows_close(run(x[:1].expand(6, -1), weights, ids), LAYER(x[:1].expand(6, -1), weights, ids))


def test_bf16_weights(device):
    x, weights, ids = inputs(device)
    assert_rows_close(run(x, weights.bfloat16(), ids), LAYER(x, weights.bfloat16(), ids))


@pytest.mark.parametrize("dtype", [torch.int32, torch.int64])
def test_repeated_ids_add_up_and_foreign_ids_add_nothing(device, dtype):
    x, weights, _ = inputs(device, tokens=4)
    far = 2**32 + 1 if dtype == torch.int64 else 2**31 - 1
    ids = torch.tensor([[2, 2, 2], [1, 6, -1], [6, -1, far], [far, 0, 0]], dtype=dtype, device=device)
    weights[(ids < 0) | (ids > 5)] = float("nan")
    assert_rows_close(run(x, weights, ids), LAYER(x, weights, ids))


def test_no_slots_and_no_experts_give_zeros(device):
    x, weights, ids = inputs(device)
    assert not run(x, weights[:, :0], ids[:, :0], out=x.clone()).any()
    assert not mxmoe.fused_moe(x, LAYER.experts(device, slice(0)), weights, ids).any()


@pytest.mark.parametrize("kind", ["fresh", "input", "strided", "overlapping", "float32", "float16"])
def test_out(device, kind):
    x, weights, ids = inputs(device)
    expected = LAYER(x, weights, ids)
    longer = torch.cat([x, x])
    x = longer[:6]
    out = {
        "fresh": torch.full_like(x, float("nan")),
        "input": x,
        "strided": x.new_empty(96, 6).T,
        "overlapping": longer[1:7],
        "float32": x.float(),
        "float16": x.half(),
    }[kind]
    assert run(x, weights, ids, out=out) is out
    assert_rows_close(out, expected)


@pytest.mark.parametrize("gated", [False, True], ids=["plain", "gated"])
@pytest.mark.parametrize("packed, dense", [(2, False), (0, True), (1, True)])
def test_shared_experts_serve_every_token(device, packed, dense, gated):
    routed = 6 - packed
    x, weights, ids = inputs(device, experts=routed)
    ids[0, 0] = routed  # transformers' mark for a remote slot must not reach a shared expert
    matrices = mxmoe.Dense(normal(80, 96, seed=7) / 10, normal(96, 40, seed=8) / 6)
    gate = normal(1, 96, seed=9) / 10
    shared = sum(LAYER.expert(e, x) for e in range(routed, 6)) + (one_expert(x.cpu(), *matrices) if dense else 0)
    shared = shared * (x.cpu().float() @ gate.T).sigmoid() if gated else shared
    expected = LAYER(x, weights, ids.masked_fill(ids >= routed, -1)) + shared

    experts = LAYER.experts().with_shared(packed, dense=matrices if dense else None, gate=gate if gated else None)
    assert_rows_close(mxmoe.fused_moe(x, experts.to(device), weights, ids, out=x), expected)


@pytest.fixture(scope="module")
def qwen35_shard():
    """Qwen3.5's experts on one of four ranks. Random bytes are much quicker to make than quantised floats."""
    rng = torch.Generator().manual_seed(0)
    raw = []
    for rows, columns in ((256, 2048), (2048, 128)):
        codes = torch.randint(-(2**62), 2**62, (256, rows, columns // 16), generator=rng).view(torch.uint8)
        raw += [codes, torch.randint(118, 122, (256, rows, columns // 32), generator=rng, dtype=torch.uint8)]
    layer = Layer(tuple(raw))
    return layer, layer.experts()


@pytest.mark.parametrize("tokens", [1, 32])
def test_the_chain_stage_by_stage(device, qwen35_shard, tokens):
    layer, experts = qwen35_shard[0], qwen35_shard[1].to(device)
    x = normal(tokens, 2048, device=device).half()
    logits = normal(tokens, 256, seed=1, device=device).half()

    weights, ids = mxmoe.route(logits, 8, renormalize=True)
    best = logits.float().softmax(-1).topk(8).values
    torch.testing.assert_close(weights, best / best.sum(-1, keepdim=True))
    assert torch.equal(logits.gather(1, ids.long()), logits.topk(8).values)

    slots, offsets = mxmoe.sort_tokens(ids, 256)
    assert torch.equal(offsets.diff().long(), ids.flatten().bincount(minlength=256))
    assert torch.equal(ids.flatten()[slots], ids.flatten().sort().values)
    assert sorted(slots.tolist()) == list(range(tokens * 8))

    rows, row_experts = x[slots // 8], ids.flatten()[slots, None]
    products = mxmoe.fused_moe(rows, experts, torch.ones(len(rows), 1, device=device), row_experts)
    groups = rows.split(offsets.diff().tolist())
    expected = torch.cat([layer.expert(e, group) for e, group in enumerate(groups) if len(group)])
    assert_rows_close(products, expected)

    combined = torch.zeros(tokens, 2048, dtype=torch.float64)
    combined.index_add_(0, (slots // 8).cpu(), expected * weights.flatten()[slots, None].cpu())
    assert_rows_close(mxmoe.fused_moe(x, experts, weights, ids), combined)
