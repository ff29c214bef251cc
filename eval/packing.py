"""Tensors in plain containers, as a JSON layout plus bytes in one buffer.

Pickle cannot do this: it fails on FP4 tensors, drops attributes such as `is_shuffled`, and would let a worker run code
in the judge.
"""

from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

ALIGNMENT = 512  # as torch's CUDA allocator gives
SCALARS = (bool, int, float, str, type(None))
WORDS = {1: torch.uint8, 2: torch.int16, 4: torch.int32, 8: torch.int64}

Layout = Any


class NotPlain(TypeError):
    """A value is something other than dense tensors and scalars in tuples, lists and dicts."""


@dataclass
class Packed:
    """A value's layout, and for each of its tensors the place in a buffer and the tensor itself."""

    layout: Layout = None
    tensors: list[tuple[int, Tensor]] = field(default_factory=list)
    size: int = 0

    def write(self, buffer: Tensor) -> None:
        for offset, tensor in self.tensors:
            source = span(tensor)
            buffer[offset : offset + len(source)].copy_(source)

    def first_difference(self, buffer: Tensor) -> int | None:
        """The index of the first tensor whose bytes in `buffer` are not its own."""
        for index, (offset, tensor) in enumerate(self.tensors):
            source = span(tensor).to(buffer.device)
            if not same_bytes(source, buffer[offset : offset + len(source)]):
                return index
        return None


def span(tensor: Tensor) -> Tensor:
    """The bytes from a tensor's first element to its last, without a copy."""
    elements = 1 + sum((n - 1) * step for n, step in zip(tensor.shape, tensor.stride(), strict=True))
    size = elements * tensor.element_size() if tensor.numel() else 0
    raw = torch.empty(0, dtype=torch.uint8, device=tensor.device)
    start = tensor.storage_offset() * tensor.element_size()
    return raw.set_(tensor.untyped_storage(), start, (size,), (1,)) if size else raw


def same_bytes(a: Tensor, b: Tensor) -> bool:
    wide = all(len(t) and t.is_contiguous() and len(t) % 8 == t.storage_offset() % 8 == 0 for t in (a, b))
    return torch.equal(a.view(torch.int64), b.view(torch.int64)) if wide else torch.equal(a, b)


def pack(value: Any) -> Packed:
    packed = Packed()
    packed.layout = _describe(value, packed)
    return packed


def _describe(item: Any, packed: Packed) -> Layout:
    """The layout of `item`, whose tensors are given places in `packed`."""
    if type(item) in SCALARS:
        return item
    if isinstance(item, torch.dtype):
        return {"dtype": str(item)}
    # The base classes' own methods read a container, or a subclass could put off its work until now.
    if isinstance(item, tuple):
        return {"tuple": [_describe(part, packed) for part in tuple.__iter__(item)]}
    if isinstance(item, list):
        return {"list": [_describe(part, packed) for part in list.__iter__(item)]}
    if isinstance(item, dict):
        return {"dict": [[_describe(key, packed), _describe(part, packed)] for key, part in dict.items(item)]}
    _require_dense(item)
    offset, length = packed.size, len(span(item))
    packed.tensors.append((offset, item))
    packed.size += -(-length // ALIGNMENT) * ALIGNMENT
    attributes = {name: part for name, part in vars(item).items() if type(part) in SCALARS}
    form = str(item.dtype), list(item.shape), list(item.stride()), item.device.type, item.requires_grad
    return {"tensor": [offset, length, *form, attributes]}


def _require_dense(item: Any) -> None:
    if not isinstance(item, Tensor):
        raise NotPlain(f"an object of type {type(item).__name__}")
    if type(item) not in (Tensor, torch.nn.Parameter):
        raise NotPlain(f"the tensor subclass {type(item).__name__}, which could put off its work until it is read")
    if item.layout != torch.strided or item.is_nested or item.is_quantized or item.is_conj() or item.is_neg():
        raise NotPlain("a tensor that is sparse, nested, quantised, or a lazy conjugate or negation")
    if shadowed := [name for name in vars(item) if hasattr(Tensor, name)]:
        raise NotPlain(f"a tensor with its own `{shadowed[0]}`, which could put off its work until it is read")
    if item.device.type not in ("cpu", "cuda"):
        raise NotPlain(f"a tensor on the wrong device, {item.device}")


def unpack(layout: Layout, buffer: Tensor, host_copy: Tensor | None = None) -> Any:
    """The value, its tensors being views of `buffer`. Host tensors beside a GPU's are copied from `host_copy`."""
    if not isinstance(layout, dict):
        return layout
    ((kind, parts),) = layout.items()
    if kind == "dtype":
        return _dtype(parts)
    if kind == "dict":
        return {unpack(key, buffer): unpack(part, buffer, host_copy) for key, part in parts}
    if kind != "tensor":
        items = [unpack(part, buffer, host_copy) for part in parts]
        return tuple(items) if kind == "tuple" else items
    offset, length, dtype, shape, stride, device, requires_grad, attributes = parts
    if device == buffer.device.type:
        storage = buffer.untyped_storage()[offset : offset + length]  # a storage of its own, as a fresh tensor has
    else:
        storage = (buffer if host_copy is None else host_copy)[offset : offset + length].cpu().untyped_storage()
    tensor = torch.empty(0, dtype=_dtype(dtype), device=storage.device).set_(storage, 0, shape, stride)
    vars(tensor).update(attributes)
    return tensor.requires_grad_(requires_grad)


def _dtype(name: str) -> torch.dtype:
    return getattr(torch, name.removeprefix("torch."))


def duplicate(packed: Packed, device: torch.device) -> Any:
    """A copy that keeps strides and attributes, which `clone` does not."""
    buffer = torch.empty(packed.size, dtype=torch.uint8, device=device)
    packed.write(buffer)
    return unpack(packed.layout, buffer)


def poison(tensor: Tensor) -> None:
    """Set every byte of every element to 0xFF, which in the usual float types is a NaN."""
    if word := WORDS.get(tensor.element_size()):
        tensor.detach().view(word).fill_(255 if word == torch.uint8 else -1)
