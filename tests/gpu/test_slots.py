"""The shared experts' slots, from Triton and from torch."""

import pytest
import torch
from gpu.layers import DEVICE, NEEDS_TRITON

import mxmoe
from mxmoe.gpu.slots import with_shared_slots
from mxmoe.shared import append_shared

pytestmark = NEEDS_TRITON


@pytest.mark.parametrize("shape", [(3,), (1, 1), (5, 41, 3)])
@pytest.mark.parametrize(("floats", "integers"), [(torch.float32, torch.int32), (torch.float16, torch.int64)])
def test_shared_slots_match_torch(shape, floats, integers):
    rng = torch.Generator().manual_seed(0)
    weights, ids = torch.rand(shape, generator=rng).to(floats), torch.randint(-2, 8, shape, generator=rng).to(integers)
    experts = mxmoe.Experts.from_mxfp4(
        *(torch.zeros(6, *size).byte() for size in ((64, 16), (64, 1), (32, 16), (32, 1)))
    )
    got = with_shared_slots(weights.to(DEVICE), ids.to(DEVICE), 4, 2)
    expected = append_shared(torch.empty(0), experts.with_shared(2), weights, ids)
    assert all(torch.equal(ours.cpu(), theirs) for ours, theirs in zip(got, expected, strict=True))
