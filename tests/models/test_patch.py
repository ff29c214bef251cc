"""`mxmoe.patch`, against transformers itself on the same values."""

import gc
import sys
import weakref
from pathlib import Path

import pytest
import torch
import transformers
from models import checkpoints
from models.oracle import DEVICES, assert_rows_close, normal, random_slots
from models.tiny_models import FAMILIES, PROMPT, as_rows, experts_of, logits, meta_model, tiny_model
from transformers.integrations.mxfp4 import convert_moe_packed_tensors

import mxmoe
from mxmoe.formats import dequantize, quantize


@pytest.mark.parametrize("where", DEVICES)
@pytest.mark.parametrize("family", FAMILIES)
def test_a_patched_model_gives_the_same_logits_and_text(family, where):
    model = tiny_model(family).to(where)
    expected, text = logits(model), model.generate(PROMPT[:1].to(where), max_new_tokens=4, do_sample=False)
    assert mxmoe.patch(model) is model
    assert_rows_close(model(PROMPT.to(where)).logits, expected, 2e-2)  # with no torch.no_grad() around it
    assert torch.equal(model.generate(PROMPT[:1].to(where), max_new_tokens=4, do_sample=False), text)


def test_originals_are_freed_and_progress_is_shown(capsys):
    model = tiny_model("gpt_oss")
    originals = [weakref.ref(p) for module in experts_of(model).values() for p in module.parameters()]
    mxmoe.patch(model)
    gc.collect()
    assert len(originals) == 8 and not any(original() is not None for original in originals)
    assert "Quantising experts" in capsys.readouterr().err
    with pytest.raises(ValueError, match="already patched"):
        mxmoe.patch(model)


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
def test_the_float_checkpoint_is_unmapped(tmp_path):
    tiny_model("granitemoe").save_pretrained(tmp_path)
    model = transformers.AutoModelForCausalLM.from_pretrained(tmp_path)
    assert str(tmp_path) in Path("/proc/self/maps").read_text()
    mxmoe.patch(model)
    gc.collect()
    assert str(tmp_path) not in Path("/proc/self/maps").read_text()


def test_asking_for_gradients_is_an_error():
    loss = mxmoe.patch(tiny_model("qwen3_moe"))(PROMPT, labels=PROMPT).loss
    with pytest.raises(RuntimeError, match="inference only"):
        loss.backward()


def test_mxfp4_activations_are_used_when_asked_for():
    expected = logits(tiny_model("qwen3_moe"))
    got = logits(mxmoe.patch(tiny_model("qwen3_moe"), activations="mxfp4"))
    assert 0.02 < (got - expected).norm() / expected.norm() < 0.6


def test_remote_slots_are_skipped():
    model = tiny_model("gpt_oss")
    module, (weights, ids) = model.model.layers[0].mlp.experts, random_slots(5, 2, 8)
    weights[::2, 0] = 0
    expected = module(normal(5, 64), ids.long(), weights).detach()
    ids[::2, 0] = 8  # one past the local experts
    mxmoe.patch(model)
    assert_rows_close(module(normal(5, 64), ids.long(), weights), expected)


def test_a_patched_model_compiles_as_one_graph():
    model = mxmoe.patch(tiny_model("qwen3_moe"))
    assert_rows_close(logits(torch.compile(model, fullgraph=True, backend="eager")), logits(model), 1e-4)


def test_a_clamped_override_is_recognised_by_what_it_computes():
    model = tiny_model("qwen3_moe")
    for module in experts_of(model).values():
        module.swiglu_limit = 2.0
        module._apply_gate = lambda y: torch.nn.functional.silu(y[..., :64].clamp(max=2)) * y[..., 64:].clamp(-2, 2)
    expected = logits(model)
    assert_rows_close(logits(mxmoe.patch(model)), expected, 2e-2)

    model = tiny_model("qwen3_moe")
    last = model.model.layers[1].mlp.experts
    last._apply_gate = lambda y: torch.nn.functional.silu(y.chunk(2, -1)[0]).clamp(max=50) * y.chunk(2, -1)[1]
    expected = logits(model)
    with pytest.raises(ValueError, match="layers.1.mlp.experts.*activation that mxmoe does not know"):
        mxmoe.patch(model)
    assert torch.equal(logits(model), expected)


@pytest.mark.parametrize(
    "build, message",
    [
        (lambda: tiny_model("qwen3_moe", hidden_act="gelu"), "GELU.*does not know"),
        (lambda: meta_model("qwen3_moe", moe_intermediate_size=48), "multiples of 32, got 64 by 48"),
        (lambda: meta_model("qwen3_moe"), "meta device"),
        (lambda: meta_model("llama"), "not a transformers model with experts"),
    ],
    ids=["gelu", "ragged", "meta", "dense"],
)
def test_refusals(build, message):
    with pytest.raises(ValueError, match=message):
        mxmoe.patch(build())


def mxfp4_tensors(model, style):
    """The model as a quantiser would save it. Like AMD's recipe, this quantises its other MLPs too."""
    tensors = {name: t for name, t in model.state_dict().items() if ".experts." not in name}
    for name, weight in list(tensors.items()):
        if ".mlp." in name and name.endswith("_proj.weight"):
            weight.copy_(dequantize(*(matrix := quantize(tensors.pop(name), "contest"))))
            tensors |= checkpoints.linear(name.removesuffix(".weight"), *matrix, style)
    for name, module in experts_of(model).items():
        gate_up, down = (as_rows(module, matrix.detach()) for matrix in (module.gate_up_proj, module.down_proj))
        raw = *quantize(gate_up.contiguous(), "aiter"), *quantize(down.contiguous(), "aiter")
        if style == "gpt_oss":  # its rows alternate already
            parts = raw[0].unflatten(2, (-1, 16)), raw[1], raw[2].unflatten(2, (-1, 16)), raw[3]
            suffixes = [f"{m}_proj_{part}" for m in ("gate_up", "down") for part in ("blocks", "scales")]
            tensors |= {f"{name}.{suffix}": part for suffix, part in zip(suffixes, parts, strict=True)}
            tensors |= {f"{name}.{key}": t for key, t in module.state_dict().items() if key.endswith("bias")}
        else:
            tensors |= checkpoints.separate(raw, style, name.removesuffix(".experts"))
    if model.config.tie_word_embeddings:
        del tensors["lm_head.weight"]
    if model.config.model_type == "qwen3_5_moe_text":  # published with a vision tower beside the language model
        tensors = {name.replace("model.", "model.language_model.", 1): t for name, t in tensors.items()}
        tensors["model.visual.pos_embed.weight"] = torch.zeros(2)
    return tensors


STYLES = {"deepseek_v3": "quark", "qwen3_moe": "compressed", "qwen3_5_moe_text": "quark", "gpt_oss": "gpt_oss"}


@pytest.mark.parametrize("where", DEVICES)
@pytest.mark.parametrize("family", STYLES)
def test_a_meta_model_fills_from_a_checkpoint(tmp_path, family, where):
    original, model = tiny_model(family), meta_model(family)
    checkpoints.write(tmp_path, mxfp4_tensors(original, STYLES[family]))
    mxmoe.patch(model, checkpoint=tmp_path, device=where)
    assert {t.device.type for t in (*model.parameters(), *model.buffers())} == {where}
    assert_rows_close(logits(model), logits(original), 2e-2)


def test_the_gpt_oss_layout_means_what_transformers_reads_from_it():
    original = tiny_model("gpt_oss")
    tensors = mxfp4_tensors(original, "gpt_oss")
    for name, module in experts_of(original).items():
        for matrix in ("gate_up_proj", "down_proj"):
            theirs = convert_moe_packed_tensors(tensors[f"{name}.{matrix}_blocks"], tensors[f"{name}.{matrix}_scales"])
            assert torch.equal(theirs.float(), getattr(module, matrix))


def test_a_loaded_model_takes_only_its_experts_from_a_checkpoint(tmp_path):
    original, model = tiny_model("gpt_oss"), tiny_model("gpt_oss")
    checkpoints.write(tmp_path, mxfp4_tensors(original, "gpt_oss"))
    model.model.layers[0].mlp.experts.down_proj.data.zero_()
    model.lm_head.weight.data.mul_(2)
    assert_rows_close(logits(mxmoe.patch(model, checkpoint=tmp_path)), 2 * logits(original), 2e-2)


def test_a_checkpoint_keeps_deepseeks_correction_bias_in_fp32(tmp_path):
    original = tiny_model("deepseek_v3")
    checkpoints.write(tmp_path, mxfp4_tensors(original, "quark"))
    model = mxmoe.patch(meta_model("deepseek_v3", torch.bfloat16), checkpoint=tmp_path)
    ours, theirs = (m.model.layers[1].mlp.gate.e_score_correction_bias for m in (model, original))
    assert torch.equal(ours, theirs) and logits(model).dtype == torch.bfloat16


@pytest.mark.parametrize("family", FAMILIES)
def test_a_saved_patched_model_loads_again(tmp_path, family):
    model = mxmoe.patch(tiny_model(family))
    model.generation_config.max_new_tokens = 3
    model.save_pretrained(tmp_path)
    loaded = mxmoe.patch(meta_model(family), checkpoint=tmp_path)
    assert torch.equal(logits(loaded), logits(model)) and loaded.generation_config.max_new_tokens == 3


@pytest.mark.parametrize(
    "dropped, changes, message",
    [
        ("model.norm.weight", {}, "lacks 1 of the model's tensors: model.norm.weight"),
        ("", {"vocab_size": 96}, r"must be \(96, 64\)"),
        ("", {"num_experts": 4}, r"needs .* \(4, 64, 64, False\)"),
        ("", {"num_hidden_layers": 3}, "no experts in layer 2"),
    ],
)
def test_a_checkpoint_of_another_model_is_refused(tmp_path, dropped, changes, message):
    tensors = mxfp4_tensors(tiny_model("qwen3_moe"), "quark")
    checkpoints.write(tmp_path, {name: t for name, t in tensors.items() if name != dropped})
    model = meta_model("qwen3_moe", **changes)
    for _ in range(2):  # a second try must not take a half-filled model for a loaded one
        with pytest.raises(mxmoe.CheckpointError, match=message):
            mxmoe.patch(model, checkpoint=tmp_path)
