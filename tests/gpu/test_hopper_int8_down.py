"""Which rows of h take one row in int8, which take two, and which leave their tile in bf16."""

import pytest
import torch
from cpu.cases import DOWN_SCALE, X, edited
from gpu.int8_down import always_try, run_and_count
from gpu.layers import arguments, assert_correct, layer
from models.oracle import Layer, assert_rows_close, normal

from mxmoe.formats import CONTEST
from mxmoe.layer import usable_backends

pytestmark = pytest.mark.gpu

HIDDEN, WIDTH, TOKENS = 288, 1120, 256
FP4 = torch.tensor([0.5, -1, 1.5, -2, 3, -0.5, 1, -1.5, 2, -3, 0, 0.5, 1.5, -1.5, -0.5, 6]).repeat(2)


@pytest.fixture(autouse=True)
def hopper():
    if "hopper" not in usable_backends(torch.device("cuda")):
        pytest.skip("this is Hopper's code")


@pytest.fixture
def any_size(monkeypatch):
    always_try(monkeypatch)


def h_with(largest, binades, size=1.0):
    """One block with these largest values, and the last so many binades below it. The others lie in between."""
    h = FP4.repeat(WIDTH // 32, 1) / 4
    h[9], h[-1] = FP4.clamp(max=3), FP4 * 0.5**binades
    h[9, : len(largest)] = torch.tensor(largest)
    return h.flatten() * size


def run_with_h(h, ids, experts=2, only_last_block=False):
    """Biases give every token this h. Checks the result, and returns the tiles."""
    model = Layer.random(experts, HIDDEN, WIDTH, biases=True)
    model.raw[0].zero_()
    gate_up_bias, down_bias = model.biases
    gate_up_bias[:] = torch.cat([torch.full_like(h, 32), h / 32])
    down_bias *= h[-32:].nan_to_num().abs().max() / 8
    if only_last_block:
        model.raw[2][..., :-16] = 0
    x, weights = normal(len(ids), HIDDEN).sign().bfloat16(), normal(*ids.shape).abs() + 0.5
    got, tiles = run_and_count(x.cuda(), model.experts("cuda"), weights.cuda(), ids.int().cuda())
    assert_rows_close(got, model(x, weights, ids, CONTEST))
    return tiles


def first_tokens(count):
    return torch.where(torch.arange(TOKENS) < count, 1, -1)[:, None]


@pytest.mark.parametrize("only_last_block", [False, True])
@pytest.mark.parametrize(
    ("largest", "binades", "size", "rows"),
    [
        ([6, -6], 3, 1, 1),
        ([6], 4, 1, 2),
        ([-6, 4], 4, 1, 2),
        ([4], 4, 1, 1),
        ([-4], 4, 1, 1),
        ([4, -4], 4, 1, 2),
        ([4], 5, 1, 2),
        ([6], 7, 1, 2),
        ([6], 8, 1, 0),
        ([4], 8, 1, 2),
        ([4], 9, 1, 0),
        ([6], 7, 2.0**-47, 2),
        ([6], 3, 2.0**-48, 0),
        ([6], 7, 2.0**43, 2),
        ([6], 3, 2.0**44, 0),
        ([6], 3, 0, 1),
    ],
)
def test_rows_for_a_range_of_scales(largest, binades, size, rows, only_last_block, any_size):
    assert run_with_h(h_with(largest, binades, size), first_tokens(5), 2, only_last_block) == [(5, 5 * rows)]


@pytest.mark.parametrize(
    ("binades", "count", "tiles"),
    [
        (5, 16, [(16, 32)]),
        (5, 17, [(17, 0)]),
        (3, 144, [(144, 144)]),
        (3, 145, [(80, 80), (65, 65)]),
        (5, 144, [(144, 0)]),
    ],
)
def test_a_tile_has_16_spare_rows(binades, count, tiles, any_size):
    assert run_with_h(h_with([6], binades), first_tokens(count), 2, True) == tiles


@pytest.mark.parametrize("top_k", [9, 16])
def test_second_rows_round_a_result_only_six_times_more(top_k, any_size):
    ids = torch.where(torch.arange(TOKENS)[:, None] < 1, torch.arange(top_k), -1)
    tiles = run_with_h(h_with([6], 4), ids, top_k)
    assert len(tiles) == top_k and 3 <= tiles.count((1, 2)) <= 6 and set(tiles) == {(1, 2), (1, 0)}


def large_layer():
    return layer(1300, 2048, 2080, experts=16, top_k=4, device="cuda")


def test_a_large_layer_takes_int8_unasked():
    got, tiles = run_and_count(*arguments(data := large_layer()))
    assert_correct(data, "mxfp4", got)
    assert sum(rows > count for count, rows in tiles) > len(tiles) / 2


def test_one_block_of_weights_can_do_without():
    data = edited(large_layer(), lambda parts: parts[DOWN_SCALE][:, 256:512, 64].add_(4))
    got, tiles = run_and_count(*arguments(data))
    assert_correct(data, "mxfp4", got)
    assert any(rows for _, rows in tiles)


def test_an_outlier_among_the_first_tokens_spares_the_attempt():
    data = edited(large_layer(), lambda parts: parts[X][127, 5].fill_(1000))
    got, tiles = run_and_count(*arguments(data))
    assert_correct(data, "mxfp4", got)
    assert tiles and not any(rows for _, rows in tiles)
