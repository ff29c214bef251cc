"""Tiny transformers models whose experts already hold MXFP4 values, so that patching them loses nothing."""

import torch
import transformers

from mxmoe.formats import round_trip

COMMON = {"vocab_size": 64, "hidden_size": 64, "intermediate_size": 128, "num_hidden_layers": 2, "eos_token_id": None}
HEADS = {"num_attention_heads": 4, "num_key_value_heads": 4, "num_experts_per_tok": 2}
QWEN = {"num_experts": 8, "moe_intermediate_size": 64, "head_dim": 16}
FAMILIES = {
    "deepseek_v3": {
        "n_routed_experts": 8,
        "moe_intermediate_size": 32,
        "n_group": 2,
        "topk_group": 1,
        "first_k_dense_replace": 1,
        "q_lora_rank": 32,
        "kv_lora_rank": 32,
        "qk_rope_head_dim": 8,
        "qk_nope_head_dim": 8,
        "v_head_dim": 16,
    },
    "qwen3_moe": QWEN | {"norm_topk_prob": True, "tie_word_embeddings": True},
    "qwen3_5_moe_text": QWEN
    | {
        "shared_expert_intermediate_size": 32,
        "layer_types": ["linear_attention", "full_attention"],
        "linear_key_head_dim": 8,
        "linear_value_head_dim": 8,
        "linear_num_key_heads": 2,
        "linear_num_value_heads": 4,
    },
    "gpt_oss": {"num_local_experts": 8, "head_dim": 16},
    "granitemoe": {"num_local_experts": 8},
}
PROMPT = torch.arange(14).view(2, 7) * 3


def config(family, **changes):
    return transformers.AutoConfig.for_model(family, **COMMON | HEADS | FAMILIES.get(family, {}) | changes)


def meta_model(family, dtype=torch.float32, **changes):
    with torch.device("meta"):
        return transformers.AutoModelForCausalLM.from_config(config(family, **changes), dtype=dtype)


def experts_of(model):
    return {name: module for name, module in model.named_modules() if name.endswith(".experts")}


def as_rows(module, matrix):
    return matrix.mT if module.is_transposed else matrix


@torch.no_grad()
def tiny_model(family, **changes):
    """Its experts are strong enough to dominate the logits, and to reach gpt-oss's limit."""
    torch.manual_seed(0)
    model = transformers.AutoModelForCausalLM.from_config(config(family, **changes), dtype=torch.float32).eval()
    for name, tensor in model.state_dict().items():
        if name.endswith(("gate.weight", "router.weight", "_bias")):
            tensor.normal_(std=0.3)
    for module in experts_of(model).values():
        for matrix, std in ((module.gate_up_proj, 0.5), (module.down_proj, 0.02)):
            rows = as_rows(module, matrix)
            rows.copy_(round_trip(torch.randn(rows.shape) * std, "aiter"))
    return model


@torch.no_grad()
def logits(model):
    return model(PROMPT.to(model.device)).logits
