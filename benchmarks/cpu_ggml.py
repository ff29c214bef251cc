"""The rival on a CPU: ggml's `mul_mat_id` on repacked MXFP4 weights, from the libraries that llama-cpp-python builds.

Its time covers both products and the SwiGLU. The weighted sum over slots is left out, which favours it.
"""

import ctypes
import importlib.util
from collections.abc import Callable
from ctypes import c_bool, c_int, c_int64, c_size_t, c_void_p
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

F32, I32, MXFP4 = 0, 26, 39  # ggml_type
CONTEXT_BYTES = 1 << 20  # for tensor headers and one graph
INSTALL = "pip install --no-binary llama-cpp-python -e '.[ggml]'"


class _ContextParameters(ctypes.Structure):
    _fields_ = [("size", c_size_t), ("buffer", c_void_p), ("no_alloc", c_bool)]


class _Plan(ctypes.Structure):
    _fields_ = [("work_size", c_size_t), ("work_data", c_void_p), ("others", c_int64 * 5)]


def _load_library() -> ctypes.CDLL:
    package = importlib.util.find_spec("llama_cpp")
    if package is None or package.origin is None:
        raise ModuleNotFoundError(f"the ggml rival needs a native build: {INSTALL}")
    folder = Path(package.origin).parent / "lib"
    library = ctypes.CDLL(str(folder / "libggml-cpu.so"))
    library.ggml_cpu_init()
    if not library.ggml_cpu_has_avx2():
        raise RuntimeError(f"the ggml in {folder} was built without AVX2, so it is no fair rival; {INSTALL}")
    return library


_LIBRARY = _load_library()


def _call(name: str, *arguments: Any, returns: Any = c_void_p) -> Any:
    """Plain integers go as 64 bits, which is right for ggml's sizes, pointers and enums alike."""
    function = _LIBRARY[name]
    function.restype = returns
    return function(*(c_int64(argument) if isinstance(argument, int) else argument for argument in arguments))


def _to_gguf(codes: Tensor, scales: Tensor) -> Tensor:
    """17 bytes a block: the scale, then byte j with elements j and j + 16."""
    codes = codes.view(torch.uint8).view(len(codes), -1, 16)
    blocks = codes.new_empty(*codes.shape[:2], 17)
    blocks[..., 0] = scales.view(torch.uint8).view(codes.shape[:2])
    for source, target in zip(codes, blocks, strict=True):
        low, high = source[:, :8], source[:, 8:]
        target[:, 1::2], target[:, 2::2] = low & 15 | high << 4, low >> 4 | high & 0xF0
    return blocks


class GgmlLayer:
    """One layer's weights, from raw codes [E, N, K/2] and their scales. `close` frees them."""

    def __init__(self, gate_up: Tensor, gate_up_scale: Tensor, down: Tensor, down_scale: Tensor) -> None:
        self.contexts: list[int] = []
        self.buffers: list[int] = []
        context = self._new_context()
        self.gate_up, self.down = (
            _call("ggml_new_tensor_3d", context, MXFP4, 2 * codes.shape[2], codes.shape[1], codes.shape[0])
            for codes in (gate_up, down)
        )
        self._allocate(context, _call("_Z35ggml_backend_cpu_repack_buffer_typev"))
        _upload(self.gate_up, _to_gguf(gate_up, gate_up_scale))
        _upload(self.down, _to_gguf(down, down_scale))

    def prepare(self, x: Tensor, ids: Tensor, threads: int) -> tuple[Callable[[], object], Tensor]:
        """A call to time, and the tensor [T, k, H] where it leaves each slot's unweighted result."""
        (tokens, hidden), slots, context = x.shape, ids.shape[1], self._new_context()
        x_node = _call("ggml_new_tensor_3d", context, F32, hidden, 1, tokens)
        ids_node = _call("ggml_new_tensor_2d", context, I32, slots, tokens)
        h = _call("ggml_swiglu", context, _call("ggml_mul_mat_id", context, self.gate_up, x_node, ids_node))
        y = _call("ggml_mul_mat_id", context, self.down, h, ids_node)
        graph = _call("ggml_new_graph", context)
        _call("ggml_build_forward_expand", graph, y)
        self._allocate(context, _call("ggml_backend_cpu_buffer_type"))
        _upload(x_node, x.float())
        _upload(ids_node, ids.int())
        plan = _call("ggml_graph_plan", graph, threads, None, returns=_Plan)
        work = torch.zeros(plan.work_size, dtype=torch.uint8)

        def compute() -> None:
            plan.work_data = work.data_ptr()
            if status := _call("ggml_graph_compute", graph, ctypes.byref(plan), returns=c_int):
                raise RuntimeError(f"ggml failed with status {status}")

        result = (ctypes.c_float * (tokens * slots * hidden)).from_address(_call("ggml_get_data", y))
        return compute, torch.frombuffer(result, dtype=torch.float32).view(tokens, slots, hidden)

    def close(self) -> None:
        while self.buffers:
            _call("ggml_backend_buffer_free", self.buffers.pop())
        while self.contexts:
            _call("ggml_free", self.contexts.pop())

    def _new_context(self) -> int:
        self.contexts.append(_call("ggml_init", _ContextParameters(CONTEXT_BYTES, None, True)))
        return self.contexts[-1]

    def _allocate(self, context: int, buffer_type: int) -> None:
        self.buffers.append(_call("ggml_backend_alloc_ctx_tensors_from_buft", context, buffer_type))


def _upload(node: int, values: Tensor) -> None:
    _call("ggml_backend_tensor_set", node, values.data_ptr(), 0, values.nbytes)
