"""Values survive the trip through a layout and a buffer."""

import json
import weakref

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from eval.packing import NotPlain, pack, poison, span, unpack

DTYPES = [torch.float4_e2m1fn_x2, torch.float8_e8m0fnu, torch.bfloat16, torch.int32, torch.float64, torch.complex128]
VIEWS = [
    lambda t: t,
    lambda t: t.T,
    lambda t: t[1:, ::2],
    lambda t: t[:1].expand(3, -1),
    lambda t: t[-1, -1],
    lambda t: t[:0],
]


@st.composite
def tensors(draw):
    dtype, rows, columns = draw(st.sampled_from(DTYPES)), draw(st.integers(1, 5)), draw(st.integers(1, 5))
    raw = torch.arange(rows * columns * dtype.itemsize).to(torch.uint8)
    tensor = draw(st.sampled_from(VIEWS))(raw.view(dtype).view(rows, columns))
    tensor.is_shuffled = draw(st.booleans())
    return tensor


def containers(items):
    keys = st.text(max_size=2) | st.integers(0, 3) | st.just("tensor")
    return st.lists(items, max_size=3) | st.tuples(items, items) | st.dictionaries(keys, items, max_size=3)


def plain(value):
    if isinstance(value, torch.Tensor):
        return value.dtype, value.shape, value.stride(), span(value).tolist(), vars(value)
    if isinstance(value, dict):
        return {key: plain(item) for key, item in value.items()}
    return type(value)(map(plain, value)) if isinstance(value, list | tuple) else value


@settings(derandomize=True, deadline=None, max_examples=150, database=None)
@given(st.recursive(tensors() | st.integers() | st.none() | st.text(max_size=2) | st.just(torch.half), containers))
def test_round_trip(value):
    packed = pack(value)
    buffer = torch.zeros(packed.size, dtype=torch.uint8)
    packed.write(buffer)
    assert plain(unpack(json.loads(json.dumps(packed.layout)), buffer)) == plain(value)
    assert packed.first_difference(buffer) is None


def test_one_changed_bit_is_found():
    packed = pack((torch.zeros(1000), torch.zeros(7, dtype=torch.uint8)))
    for place, index in ((3999, 0), (packed.tensors[1][0] + 6, 1)):
        buffer = torch.zeros(packed.size, dtype=torch.uint8)
        buffer[place] = 1
        assert packed.first_difference(buffer) == index


@pytest.mark.parametrize("value", [{1}, torch.nn.ReLU(), torch.eye(2).to_sparse(), torch.tensor([1j]).conj()])
def test_anything_else_is_refused(value):
    with pytest.raises(NotPlain):
        pack([value])


def test_poison_spoils_a_view_and_nothing_around_it():
    whole = torch.zeros(2, 4, dtype=torch.bfloat16)
    poison(whole[:, :3])
    assert whole[:, :3].isnan().all() and not whole[:, 3].any()


def test_packing_keeps_no_input_alive_until_a_collection():
    tensor = torch.zeros(1)
    watcher = weakref.ref(tensor)
    pack(([tensor], {"key": tensor}))
    del tensor
    assert watcher() is None
