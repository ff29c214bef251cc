from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from cpu.cases import MANY, MODES, layer, run

from mxmoe.cpu.job import plan


@pytest.fixture(autouse=True)
def restore_threads():
    threads = torch.get_num_threads()
    yield
    torch.set_num_threads(threads)


@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize("tokens", [1, MANY])
def test_any_number_of_threads_gives_the_same_bits(tokens, mode):
    data, results = layer(tokens), []
    for threads in (1, 2, 3, 13):  # the last has more threads than tasks
        torch.set_num_threads(threads)
        results.append(run(data, mode))
    assert all(torch.equal(result, results[0]) for result in results)


def test_calls_from_several_python_threads():
    torch.set_num_threads(2)
    calls = [(layer(tokens, seed=tokens), mode) for tokens in (1, 20, MANY) for mode in MODES]
    expected = [run(*call) for call in calls]
    with ThreadPoolExecutor(4) as pool:
        results = list(pool.map(lambda call: run(*call), calls * 10))
    assert all(torch.equal(*pair) for pair in zip(results, expected * 10, strict=True))


@pytest.mark.parametrize("mxfp4", [True, False])
def test_scratch_is_a_small_share_of_deepseeks_weights(mxfp4):
    scratch_bytes = plan(512, 9, 257, 7168, 256, mxfp4, 32)[-1]
    assert scratch_bytes < 0.1 * 257 * 3 * 7168 * 256 * 17 / 32
