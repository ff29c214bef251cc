import pytest
import torch

from mxmoe.layer import usable_backends


@pytest.fixture
def device(backend, monkeypatch):
    """The device for a test that is parametrised by `backend`, with that backend forced."""
    where = torch.device("cpu" if backend == "cpu" else "cuda")
    if backend not in usable_backends(where):
        pytest.skip(f"this GPU cannot run {backend}")
    monkeypatch.setenv("MXMOE_BACKEND", backend)
    return where
