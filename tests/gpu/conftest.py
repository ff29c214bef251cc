"""Run with `-n 8` for speed, or with `-k ragged` under compute-sanitizer. TRITON_INTERPRET=1 needs no GPU."""

import os
from importlib.util import find_spec

import pytest
import torch
from gpu.biases import case
from gpu.layers import BIASED, DETERMINISTIC, DEVICE, INTERPRETED, NEEDS_TRITON, PLAIN, run

import mxmoe.layer

collect_ignore_glob = [] if find_spec("triton") else ["*"]

# The portable backend also runs with the tiles and activation format of a GPU that is not there, and Hopper's with
# the int8 down products that only large layers take.
BACKENDS = ["hopper", "hopper-as-large", "portable", "portable-as-gfx950", "portable-as-sm_80"]
if INTERPRETED:
    BACKENDS = [f"portable-as-{architecture}" for architecture in ("gfx950", "sm_80", "sm_90")]


@pytest.fixture(scope="module", params=[pytest.param(name, marks=NEEDS_TRITON) for name in BACKENDS])
def backend(request):
    """Makes this backend the default."""
    name, _, architecture = request.param.partition("-as-")
    with pytest.MonkeyPatch.context() as patch:
        if INTERPRETED:
            from gpu.interpreter import add_bf16

            add_bf16(patch)
            patch.setattr(mxmoe.layer, "usable_backends", lambda device: (name,))
        elif name not in mxmoe.layer.usable_backends(torch.device(DEVICE)):
            pytest.skip(f"{name} does not serve this GPU")
        elif architecture and torch.cuda.get_device_capability() != (9, 0):
            pytest.skip("another GPU's tiles need Hopper's shared memory")
        if architecture == "large":
            from gpu.int8_down import always_try

            always_try(patch)
        elif architecture:
            patch.setattr("mxmoe.portable.backend.architecture", lambda device: architecture)
        if architecture == "sm_80":
            patch.setenv("TRITON_OVERRIDE_ARCH", "sm80")  # Ampere's own instructions, which Hopper also runs
        patch.setenv("MXMOE_BACKEND", name)
        _compile_a_share()
        yield


def _compile_a_share():
    """Each of xdist's workers starts on another kernel, and then finds the others' in Triton's cache."""
    if worker := os.environ.get("PYTEST_XDIST_WORKER"):
        torch.set_num_threads(1)
        kinds = PLAIN + DETERMINISTIC + BIASED
        kind = kinds[int(worker.removeprefix("gw")) % len(kinds)]
        data, experts, _ = case(kind)
        run(data, kind.mode, experts, deterministic=kind.deterministic)
