import json
from pathlib import Path

from benchmarks.gpu_report import tables

ROOT = Path(__file__).parents[1]


def recorded():
    return json.loads((ROOT / "benchmarks/results/h100.json").read_bytes())


def test_the_page_shows_the_recorded_run():
    page = (ROOT / "docs/benchmarks.md").read_text(encoding="utf-8")
    _, *found = tables(recorded()).split("\n\n")
    assert len(found) == 5
    for table in found:
        assert table in page


def test_a_failure_is_named_and_leaves_no_geomean():
    results = recorded()
    results["cases"][0]["results"]["humming-fp8"] = {"failure": "RuntimeError: no kernel"}
    text = tables(results)
    assert "FAILED humming-fp8 on B1, 16 tokens, even: RuntimeError: no kernel" in text
    assert next(line for line in text.splitlines() if line.startswith("| Humming, fp8")).count("failed") == 2
