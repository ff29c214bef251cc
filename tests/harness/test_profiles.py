"""`--mode profile`, the reading of traces, and time by stage inside a model."""

import json

import pytest
import torch

import mxmoe
from eval import ROOT
from eval.trace import read_trace
from mxmoe.stage_times import stage_times
from mxmoe.stages import CYCLES, WATCHERS

STAGES = ["sort", "quantise", "gate_up", "down", "combine"]


def test_the_example_pair_differs_in_host_syncs(harness):
    pair = "--submission", ROOT / "examples/eager_tolist.py", "--vs", ROOT / "examples/eager_indexed.py"
    run = harness("--mode", "profile", *pair, "--suite", harness.suite(benchmarks=[{"bs": 64}]), "--json", "out.json")
    assert (run.code, run.rows) == (0, []), run.text
    listed, indexed = harness.json("out.json")["profiles"]
    assert indexed["host_syncs"]["aten::item"] - listed["host_syncs"]["aten::item"] == 3 * 5
    assert ["aten::item", "0", "15", "-15"] in [line.split() for line in run.text.splitlines()]
    assert listed["peak_bytes"] > 5 * 3 * 256 * 256 * 4 and listed["kernels"] and not listed["stages"]
    assert harness.json(listed["trace"])["traceEvents"]


def test_mxmoe_is_profiled_by_stage(harness):
    run = harness("--mode", "profile", "--suite", harness.suite(), "--json", "out.json")
    assert run.code == 0, run.text
    stages = harness.json("out.json")["profiles"][0]["stages"]
    assert "+".join(stage["stage"] for stage in stages) == "+".join(STAGES)
    assert all(stage["time_us"] > 0 for stage in stages)


def test_a_gpu_trace_holds_only_the_calls_own_work(tmp_path):
    def event(cat, name, ts, dur, launch=None):
        return {"cat": cat, "name": name, "ts": ts, "dur": dur, "tid": 1, "args": {"correlation": launch}}

    events = [
        event("cuda_runtime", "cudaLaunchKernel", 0, 1, 1),
        event("user_annotation", "custom_kernel", 10, 20),
        *(event("cuda_driver", "cuLaunchKernelEx", 10 + n, 1, n) for n in (2, 3, 4)),
        event("cuda_runtime", "cudaStreamSynchronize", 20, 1, 5),
        event("cuda_runtime", "cudaDeviceSynchronize", 40, 1, 6),
        event("kernel", "flush", 15, 100, 1),
        event("kernel", "a", 200, 10, 2),
        event("kernel", "b", 205, 20, 3),
        event("gpu_memcpy", "Memcpy DtoH", 228, 1, 4),
    ]
    (tmp_path / "trace.json").write_text(json.dumps({"traceEvents": events}))
    trace = read_trace(tmp_path / "trace.json", on_gpu=True)
    assert [kernel.name for kernel in trace.kernels] == ["b", "a", "Memcpy DtoH"] and trace.gaps_us == [3]
    assert trace.host_syncs == {"aten::item": 0, "device-to-host copies": 1, "waits": 1}


def test_overlapping_stages_add_up():
    events = stage_times([("mxmoe_down", 2, 30), ("other", 0, 99), ("mxmoe_prepare", 0, 10)])
    assert events == [
        {"stage": "sort+quantise", "time_us": 10, "busy_us": 10},
        {"stage": "down", "time_us": 20, "busy_us": 28},
    ]


def test_a_fused_kernels_time_is_divided_by_its_cycles():
    spans = [("mxmoe_prepare", 0, 8), ("mxmoe_experts", 4, 108), ("mxmoe_combine", 108, 110)]
    events = stage_times(spans, sort=1, quantise=3, gate_up=50, down=25, combine=25)
    assert [(event["stage"], event["time_us"]) for event in events] == list(
        zip(STAGES, [2, 6, 50, 25, 27], strict=True)
    )


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_every_nth_call_of_a_model(tmp_path, device):
    with torch.device(device):
        experts = mxmoe.Experts.quantize(torch.randn(4, 64, 64), torch.randn(4, 64, 32))
        x, (weights, ids) = torch.randn(3, 64).bfloat16(), torch.rand(3, 4).topk(2)
    plain = mxmoe.fused_moe(x, experts, weights, ids, deterministic=True)
    with mxmoe.profile_stages(tmp_path / "stages.jsonl", every=3):
        assert all(torch.equal(mxmoe.fused_moe(x, experts, weights, ids, deterministic=True), plain) for _ in range(7))
    events = list(map(json.loads, (tmp_path / "stages.jsonl").read_text().splitlines()))
    assert {event["call"] for event in events} == {3, 6} and not WATCHERS and CYCLES.get() is None
    assert "+".join(event["stage"] for event in events) == "+".join(STAGES * 2)
    assert all(event["time_us"] > 0 and event["tokens"] == 3 for event in events)
    if "hopper" in mxmoe.layer.usable_backends(x.device):
        assert len(events) == 10
