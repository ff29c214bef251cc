"""The kernel for this process's instruction set. `test_instruction_sets.py` repeats these tests for the others."""

from dataclasses import replace

import golden_data
import pytest
import torch
from cpu.cases import DOWN_SCALE, FEW, GATE_UP_SCALE, HARD, IDS, MANY, MODES, WEIGHTS, X, edited, experts_of, layer, run

import mxmoe
from mxmoe.cpu.backend import PIECE_TOKENS
from mxmoe.experts import GPT_OSS_SWIGLU
from mxmoe.formats import dequantize
from reference import compare
from task import assemble_input

each_mode = pytest.mark.parametrize("mode", MODES)
each_batch = pytest.mark.parametrize("tokens", [FEW, MANY])


def assert_correct(data, mode):
    verdict = compare(data, run(data, mode), MODES[mode], scaled_tolerance=True)
    assert verdict.ok, verdict.message


def row_error(got, expected):
    return ((got.double() - expected).norm(dim=1) / expected.norm(dim=1)).max()


def in_float64(data, x, biases=(0, 0), swiglu=GPT_OSS_SWIGLU):
    """The layer with nothing rounded."""
    hidden, width = x.shape[1], data[-1]["d_expert"]
    gate_up, down = (dequantize(data[1 + n], data[3 + n]).double().view(*data[1 + n].shape[:2], -1) for n in range(2))
    gate_up = gate_up.unflatten(1, (2, -1))[:, :, :width, :hidden].flatten(1, 2)
    h = swiglu.apply(*(torch.einsum("th,enh->ten", x.double(), gate_up) + biases[0]).chunk(2, -1))
    y = torch.einsum("tei,ehi->teh", h, down[:, :hidden, :width]) + biases[1]
    return (y[torch.arange(len(x))[:, None], data[IDS]] * data[WEIGHTS][..., None]).sum(1)


@each_mode
@pytest.mark.parametrize("tokens", [*range(1, 10), 15, 16, 17, 32, 33, 48, 49, 64, 65, 129, PIECE_TOKENS + 1])
def test_token_counts_around_tiles_groups_and_pieces(tokens, mode):
    assert_correct(layer(tokens, hidden=96, width=64), mode)


@each_mode
@each_batch
@pytest.mark.parametrize(("hidden", "width"), [(32, 32), (256, 256), (544, 32), (64, 544)])
def test_sizes_with_and_without_padding(hidden, width, tokens, mode):
    assert_correct(layer(tokens, hidden, width), mode)


@each_mode
@each_batch
@pytest.mark.parametrize("name", HARD)
def test_hard_data(name, tokens, mode):
    assert_correct(edited(layer(tokens), HARD[name]), mode)


@each_batch
def test_bf16_activations_stay_near_float64_with_outliers(tokens):
    data = edited(layer(tokens), HARD["outliers"])
    assert row_error(run(data, "bf16"), in_float64(data, data[X], swiglu=mxmoe.SwiGLU())) < 1e-2


@each_batch
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float32])
def test_biases_and_clamped_swiglu_in_place(dtype, tokens):
    data, rng = layer(tokens), torch.Generator().manual_seed(0)
    biases = torch.randn(8, 2 * 96, generator=rng), torch.randn(8, 288, generator=rng)
    experts = replace(experts_of(data), gate_up_bias=biases[0], down_bias=biases[1], swiglu=GPT_OSS_SWIGLU)
    x = (data[X] * 4).to(dtype)
    expected = in_float64(data, x, biases)
    assert mxmoe.fused_moe(x, experts, data[WEIGHTS], data[IDS].long(), out=x) is x
    assert row_error(x, expected) < 5e-3


@each_mode
@each_batch
@pytest.mark.parametrize("stray", [-1, 8, 2**32 + 1])
def test_a_stray_id_adds_nothing_whatever_its_weight(stray, tokens, mode):
    def edit(parts):
        parts[IDS] = parts[IDS].long()
        for slots in ((0, slice(None)), (slice(None), 1)):
            parts[IDS][slots], parts[WEIGHTS][slots] = stray, float("nan")

    assert_correct(edited(layer(tokens), edit), mode)


def test_no_slot_names_an_expert():
    assert not run(edited(layer(MANY), lambda parts: parts[IDS].fill_(-1)), "bf16").any()


@each_mode
@each_batch
@pytest.mark.parametrize("bad", [float("nan"), float("inf")])
def test_a_non_finite_input_spoils_only_its_row(bad, tokens, mode):
    data = layer(tokens)
    got = run(edited(data, lambda parts: parts[X][1, 40].fill_(bad)), mode)
    others = torch.arange(tokens) != 1
    assert got[1].isnan().all() and torch.equal(got[others], run(data, mode)[others])


@each_mode
@each_batch
@pytest.mark.parametrize(("place", "row"), [(GATE_UP_SCALE, 21), (GATE_UP_SCALE, 256 + 5), (DOWN_SCALE, 21)])
def test_scale_255_spoils_only_the_rows_of_its_expert(place, row, tokens, mode):
    data = layer(tokens)
    expert = data[IDS][0, 0]
    got = run(edited(data, lambda parts: parts[place][expert, row, 1].fill_(255)), mode)
    touched = (data[IDS] == expert).any(1)
    assert torch.equal(got.isnan().any(1), touched) and torch.equal(got[~touched], run(data, mode)[~touched])


@each_mode
@each_batch
def test_dirty_scratch_changes_nothing(tokens, mode, monkeypatch):
    data = layer(tokens)
    expected = run(data, mode)
    monkeypatch.setattr(torch, "empty", lambda size, **options: torch.full((size,), 0xFF, **options))
    assert torch.equal(run(data, mode), expected)


@pytest.mark.parametrize(
    ("name", "rounding"), [("runtime", "contest"), ("optest", "contest-weights"), ("head", "aiter")]
)
def test_the_golden_layer(name, rounding):
    golden = golden_data.load("moe_tiny")
    names = "hidden_states gate_up_weight down_weight gate_up_weight_scale down_weight_scale topk_weights topk_ids"
    data = assemble_input(*(golden[name] for name in names.split()), {"d_hidden": 256, "d_expert": 256})
    torch.testing.assert_close(run(data, "mxfp4", rounding=rounding), golden[f"{name}_out"], rtol=2**-7, atol=1e-6)
