import os
import sys
from functools import cache

import pytest
import torch

from reference import check_implementation
from task import generate_input

TUNED_KEY = (64, 256, 256, 33, 4)


@cache
def layer(hidden=256, width=256, routed=32, tokens=40):
    return generate_input(hidden, width, routed, 3, 1, tokens, seed=5, device="cpu")


def assert_right(submission, data):
    ok, message = check_implementation(data, submission.custom_kernel(data))
    assert ok, message


def called(aiter):
    return [name for name, _ in aiter.calls]


@pytest.fixture(params=["pinned", "head"])
def commit(request, monkeypatch):
    monkeypatch.setenv("STANDIN_COMMIT", request.param)
    return request.param


@pytest.mark.parametrize(
    ("choice", "block"), [("", 32), ("tokens", 32), ("occupancy", 32), ("aiter", None), (64, 64), (128, 128)]
)
def test_every_block_choice_is_right(load, aiter, commit, choice, block):
    assert_right(load(BACKEND="aiter", BLOCK_M=choice), layer())
    assert called(aiter) == ["fused_moe"]
    assert aiter.calls[0][1].block_size_M == block


def test_rocm_takes_aiter_by_default(load, aiter, monkeypatch):
    data = layer()
    monkeypatch.setattr(torch.version, "hip", "7.1")
    load().custom_kernel(data)
    assert called(aiter) == ["fused_moe"]


@pytest.mark.parametrize("backend", ["aiter", "mxmoe"])
def test_padded_sizes(load, aiter, backend):
    assert_right(load(BACKEND=backend, ENABLE_1STAGE_OVERRIDE=1), layer(hidden=288, width=96))
    pads = [(call.hidden_pad, call.intermediate_pad) for _, call in aiter.calls]
    assert pads == ([(224, 160)] if backend == "aiter" else [])


def test_weights_that_lost_their_tag_are_still_read_as_shuffled(load, aiter):
    data = tuple(item.clone() if torch.is_tensor(item) else item for item in layer())
    assert_right(load(BACKEND="aiter"), data)
    assert not hasattr(data[5], "is_shuffled")


@pytest.mark.parametrize("choice", ["", "tokens", "occupancy", "aiter", 64])
def test_a_tuned_row_keeps_its_tile(load, aiter, choice):
    aiter.TUNED[TUNED_KEY] = 64
    assert_right(load(BACKEND="aiter", BLOCK_M=choice), layer())
    assert aiter.calls[0][1].block_size_M in (None, 64)


def test_a_number_that_fights_a_tuned_row_is_refused_unless_rows_are_bypassed(load, aiter, monkeypatch):
    aiter.TUNED[TUNED_KEY] = 32
    with pytest.raises(ValueError, match="SUBMISSION_MOE_BLOCK_M=64.*32-row"):
        load(BACKEND="aiter", BLOCK_M=64).custom_kernel(layer())
    assert not aiter.calls
    monkeypatch.setenv("AITER_BYPASS_TUNE_CONFIG", "1")
    assert_right(load(BACKEND="aiter", BLOCK_M=64), layer())


@pytest.mark.parametrize("flags", [{}, {"_1STAGE_DISPATCH_POLICY": 2, "_1STAGE_BLOCK_M": 32}])
def test_one_stage_runs_and_is_right(load, aiter, commit, flags):
    assert_right(load(BACKEND="aiter", ENABLE_1STAGE_OVERRIDE=1, **flags), layer())
    assert called(aiter) == ["moe_sorting", "fused_moe_1stage"]
    assert aiter.calls[0][1].dispatch_policy == flags.get("_1STAGE_DISPATCH_POLICY", 0)


@pytest.mark.parametrize(("flag", "unused"), [("_1STAGE_USE_RAW_WEIGHTS", (5, 6)), ("_1STAGE_USE_RAW_SCALES", (7, 8))])
def test_raw_flags_start_from_the_raw_tensors(load, aiter, flag, unused):
    submission = load(BACKEND="aiter", ENABLE_1STAGE_OVERRIDE="True", **{flag: 1})
    output = submission.custom_kernel(tuple(None if n in unused else item for n, item in enumerate(layer())))
    assert check_implementation(layer(), output)[0]


def test_one_stage_is_for_33_experts_and_debug_says_what_ran(load, aiter, commit, capsys):
    submission = load(BACKEND="aiter", ENABLE_1STAGE_OVERRIDE=1, _1STAGE_DEBUG=1)
    for data in (layer(routed=8), layer(), layer()):
        submission.custom_kernel(data)
    paths = [line.rpartition("): ")[2] for line in capsys.readouterr().err.splitlines()]
    quantiser = {"pinned": "aiter", "head": "torch"}[commit]
    assert paths == ["aiter, 2 stages, block 32", f"aiter, 1 stage, input quantised by {quantiser}"]


def test_a_one_stage_failure_is_not_hidden(load, aiter, monkeypatch):
    monkeypatch.setattr(aiter, "fused_moe_1stage", lambda *args, **kwargs: 1 / 0)
    with pytest.raises(ZeroDivisionError):
        load(BACKEND="aiter", ENABLE_1STAGE_OVERRIDE=1).custom_kernel(layer())


def test_it_changes_neither_the_environment_nor_aiter(load, aiter):
    submission = load(BACKEND="aiter", ENABLE_1STAGE_OVERRIDE=1)
    before = dict(os.environ), dict(vars(aiter))
    submission.custom_kernel(layer())
    submission.custom_kernel(layer(routed=8))
    assert (dict(os.environ), dict(vars(aiter))) == before


def test_split_k_is_refused(load, aiter, monkeypatch):
    monkeypatch.setenv("AITER_KSPLIT", "2")
    with pytest.raises(ValueError, match="AITER_KSPLIT.*quantisation"):
        load(BACKEND="aiter").custom_kernel(layer())


def test_a_missing_aiter_is_explained(load, monkeypatch):
    monkeypatch.setitem(sys.modules, "aiter", None)
    with pytest.raises(ImportError, match="ROCm/aiter"):
        load(BACKEND="aiter").custom_kernel(layer())


@pytest.mark.parametrize(
    "mistake",
    [
        lambda data: {"w1": data[1], "w2": data[2], "w1_scale": data[3], "w2_scale": data[4]},
        lambda data: {"w1": data[5].clone()},
        lambda data: {"block_size_M": 64},
    ],
    ids=["raw tensors", "no tag", "block against the tuned tile"],
)
def test_the_stand_in_punishes_wrong_arguments(aiter, mistake):
    data = layer()
    aiter.TUNED[TUNED_KEY] = 32
    names = "hidden_states", "w1", "w2", "w1_scale", "w2_scale", "topk_weight", "topk_ids"
    right = dict(zip(names, (data[0], *data[5:11]), strict=True), quant_type=aiter.QuantType.per_1x32)
    assert check_implementation(data, aiter.fused_moe(**right))[0]
    assert not check_implementation(data, aiter.fused_moe(**right | mistake(data)))[0]
