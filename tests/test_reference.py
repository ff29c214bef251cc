import golden_data
import pytest
import torch

import reference
from mxmoe.formats import dequantize, round_trip
from mxmoe.shuffle import unshuffle_codes, unshuffle_scales
from reference import check_implementation, compare, ref_kernel
from task import assemble_input, generate_input

GOLDEN = golden_data.load("moe_tiny")


def golden_input():
    names = "hidden_states gate_up_weight down_weight gate_up_weight_scale down_weight_scale topk_weights topk_ids"
    config = dict.fromkeys(["d_hidden", "d_expert", "d_hidden_pad", "d_expert_pad"], 256)
    return assemble_input(*(GOLDEN[name] for name in names.split()), config)


@pytest.fixture(scope="module")
def data():
    return generate_input(288, 96, 16, 4, 1, bs=24, seed=5, device="cpu")


@pytest.mark.parametrize(
    ("name", "rounding"), [("runtime", "contest"), ("optest", "contest-weights"), ("head", "aiter"), ("noquant", None)]
)
def test_reference_reproduces_the_golden_layer(name, rounding):
    assert torch.equal(ref_kernel(golden_input(), rounding), GOLDEN[f"{name}_out"])


@pytest.mark.parametrize("name", ["optest", "head", "noquant"])
def test_other_roundings_fail_the_check(name):
    ok, message = check_implementation(golden_input(), GOLDEN[f"{name}_out"])
    assert not ok
    assert "the worst is [" in message and "the worst is row" in message


def test_input_has_the_contests_shapes_and_zero_padding(data):
    x, gate_up, down, gate_up_scale, down_scale, *shuffled, weights, ids, config = data
    assert (x.shape, x.dtype) == ((24, 288), torch.bfloat16)
    assert (gate_up.shape, down.shape, down.dtype) == ((17, 512, 256), (17, 512, 128), torch.float4_e2m1fn_x2)
    assert (gate_up_scale.shape, down_scale.shape) == ((17 * 512, 16), (17 * 512, 8))
    assert (config["d_hidden_pad"], config["d_expert_pad"], config["total_top_k"]) == (512, 256, 5)
    assert (weights.dtype, ids.dtype) == (torch.float32, torch.int32)
    assert (ids[:, -1] == 16).all() and (weights[:, -1] == 1).all() and (weights[:, :-1].sum(1) < 1).all()
    assert shuffled[0].is_shuffled and shuffled[1].is_shuffled
    for raw, mixed, undo in zip(data[1:5], shuffled, [unshuffle_codes] * 2 + [unshuffle_scales] * 2, strict=True):
        assert torch.equal(undo(mixed).view(torch.uint8), raw.view(torch.uint8))
    values = dequantize(gate_up, gate_up_scale).view(17, 2, 256, 512)
    assert values[:, :, :96, :288].std() == pytest.approx(288**-0.5, rel=0.05)
    assert not values[:, :, 96:].any() and not values[..., 288:].any()


def test_the_row_rule_catches_what_the_contests_rule_misses(data):
    result = compare(data, (ref_kernel(data).float() * 1.02).bfloat16())
    assert (result.contest_ok, result.rows_ok) == (True, False)
    assert result.row_error == pytest.approx(0.02, rel=0.1)


def test_zero_rows_must_be_zero_and_nan_rows_must_coincide(data):
    x = data[0].clone()
    x[3], x[5, 7] = 0, float("nan")
    data = (x, *data[1:])
    out = ref_kernel(data)
    assert out.isnan().any(1).nonzero().flatten().tolist() == [5]
    assert compare(data, out).ok
    for row, value in [(3, 1e-20), (5, 0.0), (6, float("nan")), (7, float("inf"))]:
        wrong = out.clone()
        wrong[row] = value
        assert f"the worst is row {row}" in compare(data, wrong).message


@pytest.mark.parametrize("spoil", [lambda out: out.float(), lambda out: out[:-1], lambda out: None])
def test_a_wrong_kind_of_output_is_named(data, spoil):
    assert "must be torch.bfloat16 (24, 288) on cpu" in compare(data, spoil(ref_kernel(data))).message


def test_near_ties_may_fall_either_way_and_nothing_else_may(data, monkeypatch):
    layer = reference.intermediates(data, "contest", torch.float64)
    down = dequantize(data[2], data[4]).view(17, 512, 256)[layer.experts, :288, :96]

    def with_h_times(factor):
        y = torch.einsum("ni,nhi->nh", round_trip((layer.h * factor).bfloat16(), "contest"), down)
        return torch.zeros(24, 288).index_add_(0, layer.tokens, y * layer.weights).bfloat16()

    assert not compare(data, with_h_times(1 + 2**-9)).ok
    monkeypatch.setattr(reference, "NEAR_TIE", 2**-9)  # wide enough that this small input has some
    assert compare(data, with_h_times(1 + 2**-9)).ok and compare(data, with_h_times(1 - 2**-9)).ok
    assert not compare(data, with_h_times(1 + 2**-5)).ok
