"""Several ranks on one machine, with gloo over loopback."""

import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch.distributed

pytestmark = pytest.mark.skipif(not torch.distributed.is_available(), reason="needs torch.distributed")


def torchrun(ranks, *arguments):
    command = [sys.executable, "-m", "torch.distributed.run", f"--nproc-per-node={ranks}", "--rdzv-backend=c10d"]
    command += ["--rdzv-endpoint=127.0.0.1:0", "--local-addr=127.0.0.1", Path(__file__).with_name("ranks.py")]
    loopback = "lo0" if sys.platform == "darwin" else "lo"
    env = {"PYTHONPATH": os.pathsep.join(sys.path), "GLOO_SOCKET_IFNAME": loopback, "CUDA_VISIBLE_DEVICES": ""}
    return subprocess.run([*command, *arguments], env=os.environ | env, capture_output=True, text=True, timeout=400)


@pytest.mark.parametrize("ranks", [2, 4])
def test_ranks_match_one_process(ranks):
    result = torchrun(ranks, "matches_one_process")
    assert result.returncode == 0, result.stderr


def test_patch_takes_the_shards_of_transformers_own_parallelism(tmp_path):
    pytest.importorskip("transformers")
    result = torchrun(2, "sharded_by_transformers", tmp_path)
    assert result.returncode == 0, result.stderr


@pytest.mark.parametrize("how", ["dies", "stalls"])
def test_a_lost_rank_is_an_error_on_the_other(how):
    result = torchrun(2, "lose_a_rank", how)
    assert result.returncode != 0 and "rank 0 lost another rank" in result.stderr
