"""Making the Hopper backend try int8 for down products, and seeing which tiles took it."""

from functools import cache

import torch

from mxmoe.formats import CONTEST
from mxmoe.hopper import backend, tiling


def always_try(patch):
    for name in ("HIDDEN", "WIDTH", "OUTPUTS"):
        patch.setattr(tiling, f"INT8_DOWN_{name}", 0)
    patch.setattr(backend, "_plan", cache(backend._plan.__wrapped__))


def run_and_count(x, experts, weights, ids):
    """The result, and each tile's tokens and rows in int8 (0 if it stayed in bf16). Scratch starts full of 0xFF."""
    out = torch.full_like(x, torch.nan)
    launches = backend.hopper_launches(x, experts, weights, ids, out, CONTEST, True)
    main, programs, arguments = launches[1]
    given = dict(zip(main.function.arg_names, arguments, strict=False))
    given["scratch"].fill_(0xFF)
    for kernel, *launch in launches:
        kernel(*launch)
    counters = given["scratch"][given["counters_at"] * 256 :].view(torch.int32)
    finished = counters[1 + programs * main.constants["C"].subtiles : given["int8_bases_at"] - len(x) : 2]
    return out, [((word & 0xFFFF) // -(-experts.width // 128), word >> 16) for word in finished.tolist() if word]
