"""Expert parallelism: each rank holds a slice of the experts and its own tokens.

A token travels once to each rank that holds any of its experts, with its ids and weights in the same row of bytes.
That rank returns the weighted sum of those experts, and the sender adds up what comes back.
"""

from dataclasses import replace
from datetime import timedelta
from itertools import accumulate
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from mxmoe.experts import Experts
from mxmoe.layer import check_tensors, fused_moe

DTYPES = (torch.bfloat16, torch.float16, torch.float32)


class ExpertParallel:
    """`experts` is this rank's slice; slices follow each other in rank order, and may be uneven or empty.

    All ranks of `group` must build it together, and then call it together, even those with no tokens. A rank that has
    not answered in `timeout_s` seconds is an error on the others. Shared experts run where their tokens are.
    """

    def __init__(self, experts: Experts, group: dist.ProcessGroup | None = None, timeout_s: float = 300.0) -> None:
        self.experts, self.group, self.timeout = experts, group, timedelta(seconds=timeout_s)
        self.rank, self.ranks = dist.get_rank(group), dist.get_world_size(group)
        self._routed = replace(experts, shared=0, dense=None, shared_gate=None)
        counts, sizes = self._tell_all([experts.routed] * self.ranks, experts.hidden)
        if len(set(sizes)) > 1:
            raise ValueError(f"every rank's experts must have one hidden size, got {list(sizes)}")
        self.bounds = [0, *accumulate(counts)]  # rank r holds experts bounds[r] to bounds[r + 1]
        self._bounds = torch.tensor(self.bounds, device=experts.device)

    def __call__(self, x: Tensor, weights: Tensor, ids: Tensor, **options: Any) -> Tensor:
        """`fused_moe` of this rank's tokens, whose `ids` count over all ranks' experts. It syncs with the host."""
        out = options.pop("out", None)
        check_tensors(x, self.experts, weights, ids, out)
        tokens, slots = x.shape[:-1].numel(), ids.shape[-1]
        rows, weights, ids = x.reshape(tokens, x.shape[-1]), weights.reshape(tokens, slots), ids.reshape(tokens, slots)
        ids = ids.clamp(-1, self.bounds[-1]).int()

        # Columns 0 and ranks + 1 collect the ids that name no expert.
        wanted = rows.new_zeros(tokens, self.ranks + 2, dtype=torch.bool)
        wanted = wanted.scatter_(1, torch.bucketize(ids.contiguous(), self._bounds, right=True), True)[:, 1:-1].T
        token_of_row, sent = wanted.nonzero()[:, 1], wanted.sum(1).tolist()
        received, *forms = self._tell_all(sent, slots, DTYPES.index(x.dtype))
        if any(len(set(form)) > 1 for form in forms):
            got = [(k, DTYPES[dtype]) for k, dtype in zip(*forms, strict=True)]
            raise ValueError(f"every rank must pass one k and one dtype of x, got {got}")

        fields = rows, weights.float(), ids
        message = torch.cat([field.index_select(0, token_of_row).view(torch.uint8) for field in fields], 1)
        pieces = self._exchange(message, sent, list(received)).split([f.shape[1] * f.itemsize for f in fields], 1)
        theirs, their_weights, their_ids = (piece.view(f.dtype) for piece, f in zip(pieces, fields, strict=True))
        their_ids = their_ids - self.bounds[self.rank]
        their_ids.masked_fill_(their_ids >= self.experts.routed, -1)
        answers = fused_moe(theirs, self._routed, their_weights, their_ids, **options)
        answers = self._exchange(answers, list(received), sent)

        total = fused_moe(rows, self.experts, weights[:, :0], ids[:, :0], **options).float()  # the shared experts
        for index, answer in zip(token_of_row.split(sent), answers.split(sent), strict=True):
            total.index_add_(0, index, answer.float())  # no token twice in one call, so the order is fixed
        return total.view(x.shape).to(x.dtype) if out is None else out.copy_(total.view(x.shape))

    def _tell_all(self, each: list[int], *common: int) -> list[tuple[int, ...]]:
        """Send `each[r]` and `common` to rank r. Returns, for each of those numbers, what every rank sent here."""
        message = torch.tensor([[number, *common] for number in each], device=self.experts.device)
        return list(zip(*self._exchange(message, [1] * self.ranks, [1] * self.ranks).tolist(), strict=True))

    def _exchange(self, rows: Tensor, sent: list[int], received: list[int]) -> Tensor:
        result = rows.new_empty(sum(received), rows.shape[1])
        options = dist.AllToAllOptions()
        options.timeout = self.timeout
        try:
            group = self.group or dist.group.WORLD
            assert group is not None
            group.alltoall_base(result, rows, received, sent, options).wait(self.timeout)
        except RuntimeError as error:
            raise RuntimeError(f"rank {self.rank} lost another rank of the expert-parallel group: {error}") from error
        return result
