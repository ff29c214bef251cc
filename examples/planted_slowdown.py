"""mxmoe, made slower by a known time, to see how small a difference `ab` finds on your machine.

python eval/run.py ab --submission examples/planted_slowdown.py --env SUBMISSION_EXTRA_US=0,8 --case B2
"""

import os
import time

import torch

from mxmoe import Experts, fused_moe
from task import input_t, output_t

EXTRA_US = float(os.environ.get("SUBMISSION_EXTRA_US", "0"))
CYCLES_PER_US = 1980  # an H100's clock


def custom_kernel(data: input_t) -> output_t:
    x, _, _, _, _, gate_up, down, gate_up_scale, down_scale, weights, ids, config = data
    if x.is_cuda:
        torch.cuda._sleep(int(EXTRA_US * CYCLES_PER_US))  # launched for 0 too, so that only the time differs
    else:
        until = time.perf_counter() + EXTRA_US / 1e6
        while time.perf_counter() < until:
            pass
    sizes = {"hidden": config["d_hidden"], "width": config["d_expert"]}
    experts = Experts.from_shuffled(gate_up, gate_up_scale, down, down_scale, **sizes)
    return fused_moe(x, experts, weights, ids, activations="mxfp4")
