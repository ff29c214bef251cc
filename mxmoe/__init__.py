"""Fast MXFP4 Mixture-of-Experts kernels. Names load on first use, so that importing the package needs no torch."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from mxmoe.experts import Experts, SwiGLU
    from mxmoe.layer import fused_moe

__all__ = ["Experts", "SwiGLU", "fused_moe"]

_HOME = {"Experts": "experts", "SwiGLU": "experts", "fused_moe": "layer"}


def __getattr__(name: str) -> Any:
    if name not in _HOME:
        raise AttributeError(f"module 'mxmoe' has no attribute {name!r}")
    value = globals()[name] = getattr(import_module(f"mxmoe.{_HOME[name]}"), name)
    return value
