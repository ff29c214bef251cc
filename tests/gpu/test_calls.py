"""The ways in which the layer is called: dtypes, biases, repeats, streams and graphs."""

import pytest
import torch
from cpu.cases import IDS, WEIGHTS, X, edited
from gpu.biases import case
from gpu.layers import (
    BIASED,
    DETERMINISTIC,
    DEVICE,
    arguments,
    assert_correct,
    each_batch,
    each_mode,
    layer,
    routed,
    run,
    some_tokens,
)

import mxmoe
from mxmoe.gpu.launch import Kernel

pytestmark = pytest.mark.usefixtures("backend")


@pytest.fixture
def dirty_scratch(monkeypatch):
    empty = torch.empty

    def dirty(*size, **options):
        tensor = empty(*size, **options)
        return tensor.fill_(0xFF) if tensor.dtype is torch.uint8 else tensor

    monkeypatch.setattr(torch, "empty", dirty)


@pytest.mark.parametrize("kind", BIASED, ids=str)
def test_biases_and_clamped_swiglu(kind):
    data, experts, stages = case(kind)
    assert_correct(data, kind.mode, run(data, kind.mode, experts), stages)


@each_mode
@each_batch
def test_the_result_may_overwrite_the_input(tokens, mode):
    x, *rest = arguments(data := layer(tokens))
    assert mxmoe.fused_moe(x, *rest, activations=mode, out=x) is x
    assert_correct(data, mode, x)


@each_mode
@each_batch
@pytest.mark.parametrize("hidden", [288, 2304])
def test_scratch_full_of_0xff(hidden, tokens, mode, dirty_scratch):
    assert_correct(layer(tokens, hidden, experts=4), mode)


@pytest.mark.parametrize("kind", DETERMINISTIC, ids=str)
def test_ragged_sizes_in_fixed_order(kind, dirty_scratch):
    data = edited(layer(kind.tokens, experts=4), lambda parts: parts[IDS][::4, 1].fill_(-1))
    assert_correct(data, kind.mode, run(data, kind.mode, deterministic=True))


@pytest.mark.parametrize("kind", DETERMINISTIC, ids=str)
def test_deterministic_repeats_are_identical(kind):
    inputs = arguments(data := layer(kind.tokens, 2304, 288, experts=16, top_k=9, device=DEVICE))
    results = [mxmoe.fused_moe(*inputs, activations=kind.mode, deterministic=True) for _ in range(10)]
    torch.use_deterministic_algorithms(True)
    try:
        results += [mxmoe.fused_moe(*inputs, activations=kind.mode) for _ in range(10)]
    finally:
        torch.use_deterministic_algorithms(False)
    assert all(torch.equal(result, results[0]) for result in results)
    assert_correct(data, kind.mode, results[0])


@each_mode
@each_batch
def test_two_streams_at_once_beside_other_work(tokens, mode):
    """A third stream holds multiprocessors, so a kernel's blocks do not all start together."""
    first = layer(tokens, 2304, 288, experts=16, top_k=9, device=DEVICE)
    cases = first, routed(first, first[IDS].flip(0))
    inputs, streams = [arguments(data) for data in cases], [torch.cuda.Stream() for _ in range(3)]
    run(first, mode)
    square = torch.zeros(1024, 16384, device=DEVICE)
    torch.cuda.synchronize()
    for stream in streams:
        with torch.cuda.stream(stream):
            torch.cuda._sleep(10_000_000)  # until all the calls are queued
    results = []
    for turn in range(12):
        with torch.cuda.stream(streams[turn % 2]):
            results.append(mxmoe.fused_moe(*inputs[turn % 2], activations=mode))
        with torch.cuda.stream(streams[2]):
            square[: 8 << turn % 8].cumsum_(1)
    torch.cuda.synchronize()
    for turn, result in enumerate(results):
        assert_correct(cases[turn % 2], mode, result)


@each_mode
@each_batch
def test_graph_replay_with_changed_routing(tokens, mode):
    data = layer(tokens)
    x, experts, weights, ids = arguments(data)
    run(data, mode)
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        out = mxmoe.fused_moe(x, experts, weights, ids, activations=mode)
    for seed, new_ids in enumerate([data[IDS], torch.full_like(data[IDS], 2), data[IDS] * 3 % 10 - 1, data[IDS]]):
        new = routed(data, new_ids, seed)
        for tensor, values in zip((x, weights, ids), (new[X], new[WEIGHTS], new[IDS]), strict=True):
            tensor.copy_(values)
        graph.replay()
        assert_correct(new, mode, out)


@each_mode
def test_a_new_token_count_does_not_compile(mode, monkeypatch):
    data = layer(400)
    run(some_tokens(data, slice(390)), mode)
    monkeypatch.setattr(Kernel, "compile", lambda *_: pytest.fail("a kernel was compiled"))
    for tokens in (391, 397, 400):
        assert_correct(some_tokens(data, slice(tokens)), mode)
