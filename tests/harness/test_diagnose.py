"""The MoE's hooks: naming the mistake behind a wrong result, the stress inputs, and the work of a call."""

import pytest
import torch

import hooks
from mxmoe.formats import CONTEST, Rounding, dequantize
from reference import compare, intermediates, ref_kernel
from task import generate_input

SPEC = {
    "dhidden": 512,
    "dexpert": 256,
    "nroutedexperts": 8,
    "nexpertspertoken": 3,
    "nsharedexperts": 1,
    "bs": 6,
    "seed": 3,
}


@pytest.fixture(scope="module")
def data():
    return generate_input(**SPEC, device="cpu")


def swapped(data):
    layer = intermediates(data)
    h = hooks.formats.round_trip((torch.nn.functional.silu(layer.up) * layer.gate).bfloat16(), CONTEST)
    down = dequantize(data[2], data[4]).view(9, 512, 256)
    slots = torch.einsum("si,shi->sh", h, down[layer.experts]) * layer.weights
    return torch.zeros(6, 512).index_add_(0, layer.tokens, slots).bfloat16()


MISTAKES = {
    "ties to even": lambda data: ref_kernel(data, Rounding("", CONTEST.bump_from, ties_away=False)),
    "--rounding aiter": lambda data: ref_kernel(data, "aiter"),
    "no activation quantisation": lambda data: ref_kernel(data, None),
    "ignores the routing weights": lambda data: ref_kernel((*data[:9], torch.ones_like(data[9]), *data[10:])),
    "leaves out the shared": lambda data: ref_kernel((*data[:9], data[9][:, :3], data[10][:, :3], data[11])),
    "swaps gate and up": swapped,
    "shuffled weights and scales as if": lambda data: ref_kernel((data[0], *data[5:9], *data[5:])),
    "shuffled weights as if": lambda data: ref_kernel((data[0], *data[5:7], *data[3:])),
    "shuffled scales as if": lambda data: ref_kernel((*data[:3], *data[7:9], *data[5:])),
    "all zeros": lambda data: torch.zeros_like(data[0]),
}


@pytest.mark.parametrize("mistake", MISTAKES)
def test_each_mistake_is_named(data, mistake):
    output = MISTAKES[mistake](data)
    assert not compare(data, output).ok
    assert mistake in hooks.diagnose(data, output, "contest")


def test_an_unknown_mistake_gets_no_guess(data):
    assert hooks.diagnose(data, ref_kernel(data) * 1.2, "contest") == ""


def test_stress_inputs_have_the_property_in_their_name():
    made = {name: change(generate_input(**spec, device="cpu")) for name, (spec, change) in hooks.STRESS.items()}
    assert len(made["equal-weights"][9].unique()) == 1
    assert len(made["empty-experts"][10].unique()) <= 17
    assert len(made["one-expert"][10][:, 0].unique()) == 1 and len(made["one-token"][0]) == 1
    assert made["outliers"][0].abs().max() > 1000
    assert 0 < ref_kernel(made["tiny-activations"]).abs().max() < 0.05
    assert all(data[5].is_shuffled for data in made.values())


def test_work_counts_only_the_active_experts(data):
    ids = torch.tensor([[0, 1, 2, 8]] * 6, dtype=torch.int32)
    moved_bytes, flops = hooks.work((*data[:10], ids, data[11]))
    assert moved_bytes == 4 * (data[1][0].nbytes + data[2][0].nbytes) * 17 // 16 + 6 * 512 * 2
    assert flops == 2 * 24 * 3 * 512 * 256
    assert hooks.memory_bytes(SPEC)[0] == sum(tensor.nbytes for tensor in data[:11])
