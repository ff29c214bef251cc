"""The CPU backend's launcher."""

import torch
from torch import Tensor

from mxmoe.cpu import phases
from mxmoe.cpu.job import pack_job, plan
from mxmoe.cpu.threads import BLOCKS_PER_THREAD, parallel_for
from mxmoe.experts import Experts
from mxmoe.formats import BLOCK, Rounding
from mxmoe.stages import stage

PIECE_TOKENS = 1024  # a larger batch runs in pieces, which bounds the scratch memory


def forward(
    x: Tensor,
    experts: Experts,
    weights: Tensor,
    ids: Tensor,
    out: Tensor,
    rounding: Rounding | None,
    deterministic: bool,
) -> None:
    """See `layer.Backend`. Results always repeat bit for bit, so `deterministic` costs nothing."""
    tokens, slots = ids.shape
    if tokens > PIECE_TOKENS:
        for first in range(0, tokens, PIECE_TOKENS):
            piece = slice(first, first + PIECE_TOKENS)
            forward(x[piece], experts, weights[piece], ids[piece], out[piece], rounding, deterministic)
        return
    if x.dtype == torch.float16:  # not every CPU can convert it
        wide = x.float()
        forward(wide, experts, weights, ids, wide, rounding, deterministic)
        out.copy_(wide)
        return

    threads = torch.get_num_threads()
    planned = plan(tokens, slots, experts.count, experts.hidden, experts.width, rounding is not None, threads)
    scratch = torch.empty(planned[-1], dtype=torch.uint8, device=x.device)
    tensors = x, out, weights, ids, *experts.gate_up, experts.gate_up_bias, *experts.down, experts.down_bias
    job = pack_job(
        *[0 if tensor is None else tensor.data_ptr() for tensor in tensors],
        x.element_size(),
        ids.element_size(),
        *((rounding.carry, rounding.ties_away) if rounding else (0, 0)),
        *experts.swiglu,
        scratch.data_ptr(),
        *planned,
    )
    with stage("sort+quantise"):
        parallel_for(tokens * experts.hidden // BLOCK, BLOCKS_PER_THREAD, phases.prepare.address, job)
    with stage("gate_up"):
        parallel_for(threads, 1, phases.gate_up.address, job)
    with stage("down+combine"):
        parallel_for(threads, 1, phases.down.address, job)
