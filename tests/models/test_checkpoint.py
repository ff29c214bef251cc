import pytest
import torch
from models.checkpoints import PREFIX, gpt_oss, separate, separate_expert, write
from models.oracle import Layer, assert_rows_close, assert_same_experts, normal, one_expert, random_slots

import mxmoe
from mxmoe.experts import GPT_OSS_SWIGLU
from mxmoe.formats import dequantize

read = mxmoe.Experts.from_checkpoint
LAYER = Layer.random(width=160)
GPT_OSS = Layer.random(width=160, biases=True, swiglu=GPT_OSS_SWIGLU)
X, SLOTS = normal(5, 96), random_slots(5, 3, 6)
FIRST = f"{PREFIX}.experts.0.gate_proj"


def float_expert(name, width=48):
    gate_up, down = (normal(2 * width, 96, seed=5) / 10).bfloat16(), (normal(96, width, seed=6) / 7).bfloat16()
    parts = zip(("gate", "up", "down"), (*gate_up.chunk(2), down), strict=True)
    return {f"{name}.{part}_proj.weight": matrix for part, matrix in parts}, (gate_up, down)


@pytest.mark.parametrize("index", [True, False], ids=["index", "no_index"])
@pytest.mark.parametrize("style", ["quark", "compressed", "mx_dtypes", "mixtral"])
def test_separate_experts_keep_every_byte(tmp_path, style, index):
    layer = Layer.random(12)  # expert 10 sorts before expert 2
    others = separate(Layer.random(seed=9).raw, style, "model.layers.11.mlp")
    others |= separate(Layer.random(seed=9).raw, style, "mtp.layers.1.mlp")
    write(tmp_path, separate(layer.raw, style) | others, index=index)
    assert_same_experts(read(tmp_path, 1), layer.experts())
    assert_same_experts(read(str(tmp_path), "mtp.layers.1.mlp"), Layer.random(seed=9).experts())


@pytest.mark.parametrize("original", [False, True], ids=["transformers", "original"])
def test_gpt_oss_brings_its_biases_and_activation(tmp_path, original):
    write(tmp_path, gpt_oss(GPT_OSS.raw, GPT_OSS.biases, original=original), shards=1, index=False)
    assert_same_experts(read(next(tmp_path.iterdir()), 1), GPT_OSS.experts())
    (tmp_path / "config.json").write_text('\ufeff{\r\n"swiglu_limit": 5\r\n}\r\n', encoding="utf-8")
    assert read(tmp_path, 1).swiglu == (1.702, 5, 1)


@pytest.mark.parametrize("width", [160, 320, 192, 64], ids=["equal", "double", "ragged", "narrow"])
def test_a_quantised_shared_expert_is_packed_with_the_rest(tmp_path, width):
    shared = Layer.random(1, width=width, seed=9)
    write(tmp_path, separate(LAYER.raw) | separate_expert(f"{PREFIX}.shared_experts", *(t[0] for t in shared.raw)))
    experts = read(tmp_path, 1)
    assert (experts.routed, experts.shared, experts.dense) == (6, -(-width // 160), None)
    expected = LAYER(X, *SLOTS) + shared.expert(0, X)
    assert_rows_close(mxmoe.fused_moe(X, experts, *SLOTS), expected)
    slices = (read(tmp_path, 1, tensor_parallel=(rank, 3)) for rank in range(3))
    assert_rows_close(sum(mxmoe.fused_moe(X, part, *SLOTS) for part in slices), expected)
    assert_same_experts(read(tmp_path, 1, shared=False), LAYER.experts())


def test_an_unquantised_shared_expert_stays_so_and_keeps_its_gate(tmp_path):
    (tensors, matrices), gate = float_expert(f"{PREFIX}.shared_expert"), normal(1, 96, seed=7) / 10
    write(tmp_path, separate(LAYER.raw) | tensors | {f"{PREFIX}.shared_expert_gate.weight": gate})
    assert_same_experts(read(tmp_path, 1), LAYER.experts().with_shared(dense=matrices, gate=gate))
    slices = (read(tmp_path, 1, tensor_parallel=(rank, 5)) for rank in range(5))
    expected = LAYER(X, *SLOTS) + one_expert(X, *matrices) * (X @ gate.T).sigmoid()
    assert_rows_close(sum(mxmoe.fused_moe(X, part, *SLOTS) for part in slices), expected)


def test_a_partly_quantised_shared_expert_keeps_its_values(tmp_path):
    name, raw = f"{PREFIX}.shared_experts", [tensor[0] for tensor in LAYER.raw]
    tensors = separate_expert(name, *raw) | {f"{name}.down_proj.weight": normal(96, 160).bfloat16()}
    del tensors[f"{name}.down_proj.weight_scale"]
    dense = read(write(tmp_path, separate(LAYER.raw) | tensors), 1).dense
    assert torch.equal(dense.gate_up.float(), dequantize(*raw[:2]))
    assert torch.equal(dense.down, normal(96, 160).bfloat16())


@pytest.mark.parametrize("ranks", [2, 4, 5])
def test_tensor_parallel_slices_sum_to_the_whole_with_one_down_bias(tmp_path, ranks):
    write(tmp_path, gpt_oss(GPT_OSS.raw, GPT_OSS.biases))
    slices = [read(tmp_path, 1, tensor_parallel=(rank, ranks)) for rank in range(ranks)]
    assert sum(part.width for part in slices) == 160
    assert_rows_close(sum(mxmoe.fused_moe(X, part, *SLOTS) for part in slices), GPT_OSS(X, *SLOTS))


@pytest.mark.parametrize("counts", [(3, 3), (2, 2, 1, 1), (1, 1, 1, 1, 1, 1, 0)], ids=["even", "uneven", "empty"])
def test_expert_parallel_slices_follow_each_other(tmp_path, counts):
    write(tmp_path, separate(LAYER.raw))
    for rank, count in enumerate(counts):
        part = slice(sum(counts[:rank]), sum(counts[:rank]) + count)
        assert_same_experts(read(tmp_path, 1, expert_parallel=(rank, len(counts))), LAYER.experts(part=part))


def test_only_the_needed_shards_are_opened(tmp_path):
    write(tmp_path, separate(LAYER.raw))
    (tmp_path / "model-00003-of-00003.safetensors").unlink()
    assert_same_experts(read(tmp_path, 1, expert_parallel=(1, 3)), LAYER.experts(part=slice(2, 4)))


def test_the_result_does_not_depend_on_the_files_any_more(tmp_path):
    tensors, matrices = float_expert(f"{PREFIX}.shared_experts")
    experts = read(write(tmp_path, separate(LAYER.raw) | tensors), 1)
    for file in tmp_path.glob("*.safetensors"):
        file.write_bytes(bytes(file.stat().st_size))
    assert_same_experts(experts, LAYER.experts().with_shared(dense=matrices))


@pytest.mark.parametrize("index", [True, False], ids=["index", "no_index"])
@pytest.mark.parametrize("keep, message", [(None, "missing"), (-1, "truncated"), (20, "truncated"), (0, "truncated")])
def test_a_damaged_shard_is_named(tmp_path, keep, message, index):
    shard = write(tmp_path, separate(LAYER.raw), index=index) / "model-00003-of-00003.safetensors"
    if keep is None:
        shard.unlink()
    else:
        shard.write_bytes(shard.read_bytes()[:keep])
    with pytest.raises(mxmoe.CheckpointError, match=f"{shard.name} is {message}"):
        read(tmp_path, 1)


@pytest.mark.parametrize(
    "changes, message",
    [
        ({f"{FIRST}.weight_scale": torch.zeros(160, 6).to(torch.float8_e4m3fn)}, "gate_proj.weight is NVFP4"),
        ({f"{FIRST}.weight_scale": torch.zeros(160, 6).byte()}, "16 bytes for each scale"),
        ({f"{FIRST}.weight": torch.zeros(160, 96).to(torch.float8_e4m3fn)}, "not MXFP4.*float8_e4m3fn"),
        ({f"{FIRST}.weight_scale": None}, "no MX scales"),
        ({f"{FIRST}.weight": None}, "no tensor.*experts.0.gate_proj.weight"),
        ({f"{FIRST}.weight": torch.zeros(160, 96), f"{FIRST}.weight_scale": None}, "experts.0 is not quantised"),
        (separate_expert(f"{PREFIX}.experts.3", *(t[0] for t in Layer.random().raw)), "experts.3 must have"),
        (separate(LAYER.raw, prefix="vision.layers.1.mlp"), "ambiguous"),
    ],
    ids=["nvfp4", "blocks_of_16", "fp8", "no_scales", "no_values", "floats", "odd_expert", "two_towers"],
)
def test_other_formats_are_refused_by_name(tmp_path, changes, message):
    write(tmp_path, {name: t for name, t in (separate(LAYER.raw) | changes).items() if t is not None})
    with pytest.raises(mxmoe.CheckpointError, match=message):
        read(tmp_path, 1)


def test_bad_requests(tmp_path):
    with pytest.raises(mxmoe.CheckpointError, match="nowhere does not exist"):
        read(tmp_path / "nowhere", 1)
    with pytest.raises(mxmoe.CheckpointError, match="no .safetensors file"):
        read(tmp_path, 1)
    write(tmp_path, separate(LAYER.raw), config={"text_config": {"hidden_act": "gelu"}})
    with pytest.raises(mxmoe.CheckpointError, match="layer 0; layers with experts: 1"):
        read(tmp_path, 0)
    with pytest.raises(mxmoe.CheckpointError, match="gelu"):
        read(tmp_path, 1)
    with pytest.raises(ValueError, match=r"got \(2, 2\)"):
        read(tmp_path, 1, expert_parallel=(2, 2))
    with pytest.raises(ValueError, match="at most 5 ranks, got 6"):
        read(tmp_path, 1, tensor_parallel=(0, 6), swiglu=mxmoe.SwiGLU())
    (tmp_path / "model.safetensors.index.json").write_text('{"weight_map": ')
    with pytest.raises(mxmoe.CheckpointError, match="cannot read .*index.json"):
        read(tmp_path, 1)
