import importlib.util
import os
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]


@pytest.fixture
def load(monkeypatch):
    """Imports a submission afresh. Keywords are flags, without their SUBMISSION_MOE_ prefix."""
    for name in [name for name in os.environ if name.startswith(("SUBMISSION_", "AITER_", "MXMOE_"))]:
        monkeypatch.delenv(name)

    def load(path=ROOT / "submission.py", **flags):
        defaults = {"TABLE": "off"} if path.parent == ROOT else {}  # the user's own table may lie there
        for name, value in (defaults | flags).items():
            monkeypatch.setenv(f"SUBMISSION_MOE_{name.removeprefix('_')}", str(value))
        spec = importlib.util.spec_from_file_location("submission_under_test", path)
        module = importlib.util.module_from_spec(spec)
        monkeypatch.setitem(sys.modules, spec.name, module)
        spec.loader.exec_module(module)
        return module

    return load


@pytest.fixture
def aiter(monkeypatch):
    """The stand-in's `aiter.fused_moe`, in place of any real one."""

    def take_out():
        return {name: sys.modules.pop(name) for name in list(sys.modules) if name.partition(".")[0] == "aiter"}

    before = take_out()
    monkeypatch.syspath_prepend(Path(__file__).with_name("standin"))
    yield importlib.import_module("aiter.fused_moe")
    take_out()
    sys.modules.update(before)
