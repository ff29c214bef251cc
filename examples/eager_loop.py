"""An eager loop over experts, shared by eager_indexed.py and eager_tolist.py, which differ only in what they loop over.

python eval/run.py --mode profile --submission examples/eager_tolist.py --vs examples/eager_indexed.py \\
    --suite qwen35 --case B8
"""

from collections.abc import Iterable
from typing import Any

import torch

from mxmoe.formats import CONTEST, dequantize, round_trip
from task import input_t, output_t


def loop_over(active: Iterable[Any], data: input_t) -> output_t:
    """The layer, for the experts in `active`: Python integers, or 0-d tensors that must each be read back."""
    x, gate_up, down, gate_up_scale, down_scale, *_, weights, ids, config = data
    hidden, width, count = config["d_hidden"], config["d_expert"], len(down)
    gate_up = dequantize(gate_up, gate_up_scale).view(count, 2, -1, config["d_hidden_pad"])[:, :, :width, :hidden]
    down = dequantize(down, down_scale).view(count, -1, config["d_expert_pad"])[:, :hidden, :width]
    chosen = ids == torch.arange(count, device=ids.device)[:, None, None]  # [expert, token, slot]

    x = round_trip(x, CONTEST)
    h = x.new_empty(*ids.shape, width)
    rows = []
    for expert in active:
        tokens, slots = torch.where(chosen[expert])
        gate, up = x[tokens] @ gate_up[expert].mT
        h[tokens, slots] = gate * torch.sigmoid(gate) * up
        rows.append((expert, tokens, slots))
    h = round_trip(h.bfloat16(), CONTEST)
    out = torch.zeros_like(x)
    for expert, tokens, slots in rows:
        out.index_add_(0, tokens, h[tokens, slots] @ down[expert].T * weights[tokens, slots, None])
    return out.bfloat16()
