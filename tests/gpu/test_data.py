"""Data that is not Gaussian: it must leave a fast route for an exact one, for a whole layer or for one tile of it."""

import pytest
import torch
from cpu.cases import DOWN_SCALE, GATE_UP_SCALE, HARD, IDS, WEIGHTS, X, edited
from gpu.layers import assert_correct, each_batch, each_mode, layer, run

pytestmark = pytest.mark.usefixtures("backend")


def _scales_from(low, high, where=...):
    def edit(parts):
        for place in (GATE_UP_SCALE, DOWN_SCALE):
            scales = parts[place][where]
            scales[:] = torch.randint(low, high + 1, scales.shape, generator=torch.Generator().manual_seed(place))

    return edit


def _scales_moved(binades):
    """Activations move the other way, so that h stays as it was."""

    def edit(parts):
        parts[X].mul_(2.0**-binades)
        for place in (GATE_UP_SCALE, DOWN_SCALE):
            parts[place][:] = torch.where(parts[place] > 0, parts[place].int() + binades, 0)

    return edit


def _tokens_over(binades):
    """The blocks of every third token have exactly this many scales."""

    def edit(parts):
        blocks = parts[X].unflatten(1, (-1, 32))[::3].clamp_(-2, 2)
        blocks[..., 0] = 3
        blocks.mul_(0.5 ** (torch.arange(blocks.shape[1]) % binades)[:, None])

    return edit


def _one_large_scale(parts):
    parts[GATE_UP_SCALE][-1, 37, -1] = 129
    parts[DOWN_SCALE][-1, 200, 1] = 128


DATA = HARD | {
    "scales-over-4-binades": _scales_from(118, 121),
    "scales-over-5-binades": _scales_from(118, 122),
    "scales-around-128": _scales_from(126, 129),
    "wide-scales-in-one-tile": _scales_from(110, 124, (-1, slice(128, 160))),
    "one-large-scale": _one_large_scale,
    "scales-near-220": _scales_moved(100),
    "scales-near-20": _scales_moved(-100),
    "some-tokens-over-4-binades": _tokens_over(4),
    "some-tokens-over-5-binades": _tokens_over(5),
    "some-tokens-over-30-binades": _tokens_over(30),
    "zero-routing-weights": lambda parts: parts[WEIGHTS][::2].zero_(),
}


@each_mode
@pytest.mark.parametrize("name", DATA)
@each_batch
def test_hard_data(name, tokens, mode):
    assert_correct(edited(layer(tokens, 2048, 160, experts=4), DATA[name]), mode)


@each_mode
def test_ragged_sizes_with_wide_scales(mode):
    assert_correct(edited(layer(75, experts=4), DATA["scales-over-40-binades"]), mode)


@each_mode
@each_batch
@pytest.mark.parametrize("bad", [torch.nan, torch.inf])
def test_a_non_finite_input_spoils_only_its_row(bad, tokens, mode):
    data = edited(layer(tokens), lambda parts: parts[X][1, 40].fill_(bad))
    got = run(data, mode)
    assert torch.equal(got.isnan().any(1), torch.arange(tokens) == 1)
    assert_correct(data, mode, got)


@each_mode
@each_batch
@pytest.mark.parametrize(("place", "row"), [(GATE_UP_SCALE, 21), (GATE_UP_SCALE, 256 + 5), (DOWN_SCALE, 21)])
def test_scale_255_spoils_only_the_rows_of_its_expert(place, row, tokens, mode):
    expert = layer(tokens)[IDS][0, 0]
    data = edited(layer(tokens), lambda parts: parts[place][expert, row, 1].fill_(255))
    got = run(data, mode)
    assert torch.equal(got.isnan().any(1), (data[IDS] == expert).any(1))
    assert_correct(data, mode, got)


@each_mode
@each_batch
@pytest.mark.parametrize(("dtype", "stray"), [(torch.int32, -1), (torch.int32, 8), (torch.int64, 2**32 + 1)])
def test_a_stray_id_adds_nothing_whatever_its_weight(dtype, stray, tokens, mode):
    def edit(parts):
        parts[IDS] = parts[IDS].to(dtype)
        for slots in ((0, slice(None)), (slice(None, None, 2), 1)):
            parts[IDS][slots], parts[WEIGHTS][slots] = stray, torch.nan

    assert_correct(edited(layer(tokens), edit), mode)


@each_mode
@each_batch
def test_no_slot_names_an_expert(tokens, mode):
    assert not run(edited(layer(tokens), lambda parts: parts[IDS].fill_(-1)), mode).any()
