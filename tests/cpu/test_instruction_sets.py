"""Each instruction set that this machine can run, in a process that compiles for a CPU with nothing better."""

import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from cpu.cases import FEW, HARD, MANY, MODES, edited, layer, run

from mxmoe.cpu.isa import ISA, ISAS, best_isa

FOLDER = Path(__file__).parent
TARGETS = {
    "avx512_vnni": ("cascadelake", "+avx2,+avx512bw,+avx512vnni"),
    "avx2": ("haswell", "+avx2"),
    "portable": ("generic", ""),
}
LESSER = [isa.name for isa in ISAS if isa.features < ISA.features]


def results():
    return {
        (name, tokens, mode): run(edited(layer(tokens), edit), mode)
        for name, edit in HARD.items()
        for tokens in (FEW, MANY)
        for mode in MODES
    }


def python_for(isa, *arguments, **variables):
    cpu, features = TARGETS[isa]
    path = os.pathsep.join(map(str, FOLDER.parents[:2]))
    variables |= {"NUMBA_CPU_NAME": cpu, "NUMBA_CPU_FEATURES": features, "PYTHONPATH": path}
    done = subprocess.run([sys.executable, *arguments], env=os.environ | variables, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout + done.stderr


@pytest.mark.parametrize("isa", LESSER)
def test_it_passes_the_kernels_tests(isa):
    files = FOLDER / "test_kernel.py", FOLDER / "test_rounding.py", FOLDER.parent / "models/test_routing.py::test_route"
    assert " passed" in python_for(isa, "-m", "pytest", "-q", "-p", "no:cacheprovider", *files)


@pytest.mark.parametrize("isa", LESSER)
def test_it_agrees_with_this_machines_best(isa, tmp_path):
    python_for(isa, __file__, tmp_path / "results.pt")
    name, theirs = torch.load(tmp_path / "results.pt")
    assert name == isa
    for case, ours in results().items():
        difference = (ours.double() - theirs[case].double()).norm(dim=1)
        assert (difference <= 4e-3 * ours.double().norm(dim=1)).all(), case


def test_a_second_process_loads_the_kernel_from_disk(tmp_path):
    script = "from mxmoe.cpu.phases import *; print(prepare.cache_hits, gate_up.cache_hits, down.cache_hits)"
    hits = [python_for("portable", "-c", script, NUMBA_CACHE_DIR=str(tmp_path)).split()[:3] for _ in range(2)]
    assert hits == [["0"] * 3, ["1"] * 3]


def test_it_compiles_with_a_warning_where_nothing_is_writable():
    script = "from numba.core.caching import CacheImpl; CacheImpl._locator_classes = []; import mxmoe.cpu.backend"
    assert "set NUMBA_CACHE_DIR" in python_for("portable", "-c", script)


@pytest.mark.parametrize(
    ("features", "granted", "name"),
    [
        ("+avx2,+avx512bw,+avx512vnni,+amx-tile,+amx-bf16", True, "amx"),
        ("+avx2,+avx512bw,+avx512vnni,+amx-tile,+amx-bf16", False, "avx512_vnni"),
        ("+avx2,+avx512bw,-avx512vnni", True, "avx2"),
        ("+avx,-avx2", True, "portable"),
        ("+neon,+dotprod", True, "neon"),
        ("+neon", True, "portable"),
    ],
)
def test_feature_detection(features, granted, name, monkeypatch):
    monkeypatch.setattr(torch.cpu, "_init_amx", lambda: granted)
    assert best_isa(features).name == name


if __name__ == "__main__":
    torch.save((ISA.name, results()), sys.argv[1])
