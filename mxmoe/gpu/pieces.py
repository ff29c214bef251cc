"""What both GPU backends do on the host: cut a batch into pieces of bounded scratch memory, and launch each piece."""

from collections.abc import Callable, Sequence
from functools import cache
from itertools import accumulate

import torch
from torch import Tensor

from mxmoe.experts import Experts
from mxmoe.formats import Rounding
from mxmoe.gpu.launch import Launch
from mxmoe.shuffle import round_up

PIECE_BYTES = 512 << 20  # of the scratch memory that grows with the batch
PIECE_TOKENS = 8192
MOST_EXPERTS = 4096
MOST_CHOICES = 256
MOST_SIZE = 32768  # hidden size or expert width. With these limits, offsets within a piece or an expert fit int32.
MOST_ATOMIC_CHOICES = 16  # each addition in bf16 rounds once more

# The launches for one piece, from (x, experts, weights, ids, out, rounding, atomic). With `atomic`, the down product
# adds to `out`. Without it, each slot's row is stored, and `mxmoe_combine` adds them up in a fixed order.
PieceLaunches = Callable[[Tensor, Experts, Tensor, Tensor, Tensor, Rounding | None, bool], Sequence[Launch]]


@cache
def piece_tokens(experts: int, hidden: int, width: int, top_k: int, atomic: bool, quantise: bool) -> int:
    """The most tokens of a piece: a multiple of 16, which keeps every piece's tensors aligned."""
    limits = ("experts", experts, MOST_EXPERTS), ("choices a token", top_k, MOST_CHOICES)
    for name, value, most in (*limits, ("as hidden size", hidden, MOST_SIZE), ("as expert width", width, MOST_SIZE)):
        if value > most:
            raise ValueError(f"the GPU backends take at most {most} {name}, got {value}")
    h_bytes = round_up(width) * (7 if atomic and quantise else 4) // 2  # it may be kept in int8 too
    token_bytes = 3 * round_up(hidden) + 8 + top_k * (4 + h_bytes + (0 if atomic else 2 * hidden))
    return max(16, min(PIECE_BYTES // token_bytes, PIECE_TOKENS, 2**20 // top_k) // 16 * 16)


def carve(*region_bytes: int) -> tuple[tuple[int, ...], int]:
    """Lay regions out in one scratch tensor: their starts, in the units that `region` takes, and the bytes of all."""
    starts = tuple(accumulate((-(-size // 256) for size in region_bytes), initial=0))
    return starts[:-1], starts[-1] * 256


def run_in_pieces(
    piece_launches: PieceLaunches,
    x: Tensor,
    experts: Experts,
    weights: Tensor,
    ids: Tensor,
    out: Tensor,
    rounding: Rounding | None,
    deterministic: bool,
) -> None:
    tokens, top_k = ids.shape
    atomic = not deterministic and out.dtype is torch.bfloat16 and top_k <= MOST_ATOMIC_CHOICES
    most = piece_tokens(experts.count, experts.hidden, experts.width, top_k, atomic, rounding is not None)
    pieces = [(x, weights, ids, out)]
    if tokens > most:
        size = round_up(-(-tokens // -(-tokens // most)), 16)
        pieces = list(zip(x.split(size), weights.split(size), ids.split(size), out.split(size), strict=True))
    with torch.cuda.device(x.get_device()):
        for x, weights, ids, out in pieces:
            _run(piece_launches(x, experts, weights, ids, out, rounding, atomic))


def _run(launches: Sequence[Launch]) -> None:
    """A function of its own, so that a piece's scratch is freed before the next one's is taken."""
    for kernel, programs, arguments in launches:
        kernel(programs, arguments)
