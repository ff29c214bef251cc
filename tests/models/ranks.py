"""What each rank runs in test_parallel.py: `ranks.py SCENARIO [FOLDER]`. A failed check fails the process."""

import os
import sys
import time

import pytest
import torch
import torch.distributed as dist
from models.oracle import Layer, assert_rows_close, assert_same_experts, normal, random_slots
from torch.distributed.tensor import Shard, distribute_tensor

import mxmoe
from mxmoe.experts import GPT_OSS_SWIGLU

LAYER = Layer.random(7, biases=True, swiglu=GPT_OSS_SWIGLU)


def batch(tokens, seed):
    weights, ids = random_slots(tokens, 3, 6, seed)
    return normal(tokens, 96, seed=seed).bfloat16(), weights, ids


def matches_one_process(rank, ranks):
    splits = {2: [(0, 3, 6), (0, 1, 6), (0, 0, 6)], 4: [(0, 2, 4, 5, 6), (0, 4, 4, 6, 6)]}[ranks]
    for bounds in splits:
        for shared in ([], [6]):
            part = LAYER.experts(part=[*range(*bounds[rank : rank + 2]), *shared]).with_shared(len(shared))
            whole = LAYER.experts(part=[*range(6), *shared]).with_shared(len(shared))
            layer = mxmoe.ExpertParallel(part)
            for tokens in ((5, 0, 33, 1), (1, 9, 0, 2), (0, 0, 0, 0)):
                x, weights, ids = batch(tokens[rank], rank)
                ids[:1] = torch.tensor([5, 5, 6])  # a repeat, and an id past the last expert
                ids[1:2] = -1
                for mode in ("bf16", "mxfp4"):
                    expected = mxmoe.fused_moe(x, whole, weights, ids, activations=mode)
                    assert_rows_close(layer(x, weights, ids, activations=mode), expected)

    x, weights, ids = (tensor.view(2, 3, -1) for tensor in batch(6, rank))
    strided = (tensor.permute(2, 0, 1).contiguous().permute(1, 2, 0) for tensor in (x, weights, ids))
    assert_rows_close(layer(*strided), mxmoe.fused_moe(x, whole, weights, ids))
    x, expected = x.float(), mxmoe.fused_moe(x.float(), whole, weights, ids)
    assert layer(x, weights.bfloat16(), ids.long(), out=x) is x
    assert_rows_close(x, expected)
    with pytest.raises(ValueError, match="one k and one dtype"):
        layer(x.half() if rank else x.bfloat16(), weights, ids)

    floats = normal(3, 64, 96), normal(3, 96, 32, seed=1)  # with 4 ranks, the last holds none
    mesh = dist.init_device_mesh("cpu", (ranks,))
    sharded = mxmoe.Experts.quantize(*(distribute_tensor(matrices, mesh, [Shard(0)]) for matrices in floats))
    size = -(-3 // ranks)
    assert_same_experts(sharded, mxmoe.Experts.quantize(*(m[rank * size : (rank + 1) * size] for m in floats)))
    x, (weights, ids) = normal(4, 96, seed=rank), random_slots(4, 2, 3, rank)
    expected = mxmoe.fused_moe(x, mxmoe.Experts.quantize(*floats), weights, ids)
    assert_rows_close(mxmoe.ExpertParallel(sharded)(x, weights, ids), expected)
    with pytest.raises(TypeError, match="got a DTensor"):
        mxmoe.fused_moe(distribute_tensor(x, mesh), whole, weights, ids)


def sharded_by_transformers(rank, ranks, folder):
    from models.tiny_models import logits, tiny_model
    from transformers import AutoModelForCausalLM
    from transformers.distributed import DistributedConfig

    original = tiny_model("qwen3_moe", tie_word_embeddings=False)
    original.save_pretrained(folder)
    dist.barrier()
    for expert_parallel in (True, False):
        plan = DistributedConfig(tp_size=ranks, enable_expert_parallel=expert_parallel)
        model = AutoModelForCausalLM.from_pretrained(folder, distributed_config=plan)
        module = model.model.layers[0].mlp.experts
        is_sharded = hasattr(module.down_proj, "placements")  # newer tensor-parallel plans leave the experts whole
        mxmoe.patch(model, progress=False)
        held = module.mxfp4.experts()
        assert (held.count, held.width) == ((4, 64) if expert_parallel else (8, 32) if is_sharded else (8, 64))
        assert_rows_close(logits(model), logits(original), 2e-2)


def lose_a_rank(rank, ranks, how):
    layer = mxmoe.ExpertParallel(LAYER.experts(part=slice(3 * rank, 3 * rank + 3)))
    layer(*batch(4, rank))
    if rank and how == "dies":
        os._exit(0)
    if rank:
        time.sleep(600)
    layer.timeout /= 150
    layer(*batch(4, rank))


if __name__ == "__main__":
    dist.init_process_group("gloo")
    globals()[sys.argv[1]](dist.get_rank(), dist.get_world_size(), *sys.argv[2:])
    dist.barrier()
    dist.destroy_process_group()
