"""Run with `-n 8` for speed, or with `-k ragged` under compute-sanitizer. TRITON_INTERPRET=1 needs no GPU."""

import os
from importlib.util import find_spec

import pytest
import torch
from gpu.biases import case
from gpu.layers import BIASED, DETERMINISTIC, DEVICE, INTERPRETED, NEEDS_TRITON, PLAIN, run

import mxmoe.layer

collect_ignore_glob = [] if find_spec("triton") else ["*"]
BACKENDS = ["portable"] if INTERPRETED else ["hopper", "portable"]


@pytest.fixture(scope="module", params=[pytest.param(name, marks=NEEDS_TRITON) for name in BACKENDS])
def backend(request):
    """Makes this backend the default."""
    with pytest.MonkeyPatch.context() as patch:
        if INTERPRETED:
            patch.setattr(mxmoe.layer, "usable_backends", lambda device: BACKENDS)
        elif request.param not in mxmoe.layer.usable_backends(torch.device(DEVICE)):
            pytest.skip(f"{request.param} does not serve this GPU")
        patch.setenv("MXMOE_BACKEND", request.param)
        _compile_a_share()
        yield request.param


def _compile_a_share():
    """Each of xdist's workers starts on another kernel, and then finds the others' in Triton's cache."""
    if worker := os.environ.get("PYTEST_XDIST_WORKER"):
        torch.set_num_threads(1)
        kinds = PLAIN + DETERMINISTIC + BIASED
        kind = kinds[int(worker.removeprefix("gw")) % len(kinds)]
        data, experts, _ = case(kind)
        run(data, kind.mode, experts, deterministic=kind.deterministic)
