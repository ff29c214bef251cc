"""Fast MXFP4 Mixture-of-Experts kernels. Names load on first use, so that importing the package needs no torch."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from mxmoe.adapter import patch as patch
    from mxmoe.experts import Dense as Dense
    from mxmoe.experts import Experts as Experts
    from mxmoe.experts import SwiGLU as SwiGLU
    from mxmoe.layer import fused_moe as fused_moe
    from mxmoe.modules import MoE as MoE
    from mxmoe.parallel import ExpertParallel as ExpertParallel
    from mxmoe.routing import route as route
    from mxmoe.routing import sort_tokens as sort_tokens
    from mxmoe.shards import CheckpointError as CheckpointError
    from mxmoe.stage_times import profile_stages as profile_stages

_HOME = {
    "CheckpointError": "shards",
    "Dense": "experts",
    "ExpertParallel": "parallel",
    "Experts": "experts",
    "MoE": "modules",
    "SwiGLU": "experts",
    "fused_moe": "layer",
    "patch": "adapter",
    "profile_stages": "stage_times",
    "route": "routing",
    "sort_tokens": "routing",
}
__all__ = list(_HOME)


def __getattr__(name: str) -> Any:
    if name not in _HOME:
        raise AttributeError(f"module 'mxmoe' has no attribute {name!r}")
    value = globals()[name] = getattr(import_module(f"mxmoe.{_HOME[name]}"), name)
    return value


def __dir__() -> list[str]:
    return sorted({*globals(), *_HOME})
