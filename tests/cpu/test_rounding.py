"""The Numba quantiser under the golden vectors that torch's answers to, and the SwiGLU's exponential."""

import golden_data
import numba
import pytest
import torch

from mxmoe.cpu import blocks
from mxmoe.cpu.arithmetic import exp
from mxmoe.cpu.job import Job, Record, load_job, pack_job
from mxmoe.cpu.vector import F32, emitted
from mxmoe.cpu.weights import quantize_weights
from mxmoe.formats import NAN_SCALE, ROUNDINGS, dequantize, quantize, scale_values


@numba.njit
def _quantize_blocks(address, count, records):
    job = load_job(address)
    for block in range(count):
        blocks.quantize_input(job, block, records + block * job.record_bytes)


def numba_quantize(x, rounding):
    """Blocks [n, 32] to their values before scaling, and their scales."""
    rule, records = ROUNDINGS[rounding], torch.empty(len(x), Record.INT8.value, dtype=torch.int8)
    fields = {"x": x.data_ptr(), "value_bytes": x.element_size(), "carry": rule.carry, "ties_away": rule.ties_away}
    job = dict.fromkeys(Job._fields, 0) | fields | {"record_bytes": Record.INT8.value}
    job_bytes = torch.frombuffer(bytearray(pack_job(*job.values())), dtype=torch.uint8)
    _quantize_blocks(job_bytes.data_ptr(), len(x), records.data_ptr())
    return records[:, :32].unflatten(1, (2, 16)).mT.flatten(1) / 2, records.view(torch.float32)[:, -1] * 4


def assert_quantised_to(x, rounding, codes, scales):
    values, got_scales = numba_quantize(x, rounding)
    scales = scales.flatten()
    assert torch.equal(values, dequantize(codes, torch.full_like(scales, 127)[:, None]))
    assert torch.equal(got_scales, scale_values(scales) * (scales > 0))  # byte 0 stands for zero


@pytest.mark.parametrize(("name", "suffix", "rounding"), golden_data.QUANTISERS)
def test_quantiser_matches_aiter(name, suffix, rounding):
    x, codes, scales = golden_data.quantiser_blocks(name, suffix)
    assert_quantised_to(x, rounding, codes, scales)


@pytest.mark.parametrize("rounding", ROUNDINGS)
def test_quantiser_matches_torch_on_fp32_beside_ties(rounding):
    x = golden_data.blocks_beside_ties(100)
    assert_quantised_to(x, rounding, *quantize(x, rounding))


@pytest.mark.parametrize(("name", "suffix", "rounding"), golden_data.QUANTISERS)
def test_weights_match_aiter(name, suffix, rounding):
    x, codes, scales = golden_data.quantiser_blocks(name, suffix)
    got_codes, got_scales = quantize_weights(x, ROUNDINGS[rounding])
    assert torch.equal(got_codes, codes) and torch.equal(got_scales.flatten(), scales)


@pytest.mark.parametrize("rounding", ROUNDINGS)
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float32, torch.float64])
def test_weights_match_torch_from_subnormals_to_infinity(dtype, rounding):
    x = golden_data.blocks_of_any_size()
    (codes, scales), (got_codes, got_scales) = (
        f(x.to(dtype), ROUNDINGS[rounding]) for f in (quantize, quantize_weights)
    )
    finite = scales.flatten() != NAN_SCALE
    assert torch.equal(got_scales, scales) and torch.equal(got_codes[finite], codes[finite])


def test_exp_is_far_within_the_near_tie_allowance():
    @emitted
    def exp_block(address) -> None:
        address.store(exp(address.load(F32, 32)))

    @numba.njit
    def exp_in_place(address, size):
        for offset in range(0, size, 128):
            exp_block(address + offset)

    x = torch.linspace(-87, 88, 1 << 16)
    got = torch.cat([x, torch.tensor([89, 1e30, torch.inf, torch.nan]).repeat(8)])
    exp_in_place(got.data_ptr(), got.nbytes)
    torch.testing.assert_close(got[: len(x)].double(), x.double().exp(), rtol=2**-22, atol=0)
    assert got[-4:-1].isposinf().all() and got[-1].isnan()
