import codecs
import shutil
from pathlib import Path

import pytest
import yaml

from leaderboard.bundling.bundle import make_bundle
from leaderboard.table import Table, default_table, write_table
from reference import check_implementation
from task import generate_input

ROOT = Path(__file__).parents[2]
SPEC = dict(dhidden=256, dexpert=256, nroutedexperts=8, nexpertspertoken=2, nsharedexperts=1, bs=8, seed=1)
BLOCK_128 = {"SUBMISSION_MOE_BACKEND": "aiter", "SUBMISSION_MOE_BLOCK_M": "128"}


@pytest.fixture
def entry(tmp_path):
    """A copy of the submission, with a table beside it."""
    path = Path(shutil.copy(ROOT / "submission.py", tmp_path))
    write_table(default_table(path), Table("AMD Instinct MI355X", []).with_shape("B1", SPEC, BLOCK_128))
    return path


def blocks_used(submission, aiter, **changes):
    aiter.calls.clear()
    data = generate_input(**SPEC | changes, device="cpu")
    assert check_implementation(data, submission.custom_kernel(data))[0]
    return [call.block_size_M for _, call in aiter.calls]


@pytest.mark.parametrize(
    ("flag", "value"),
    [
        ("BACKEND", "cuda"),
        ("BLOCK_M", "48"),
        ("BLOCK_M", "fast"),
        ("ENABLE_1STAGE_OVERRIDE", "2"),
        ("1STAGE_BLOCK_M", "64"),
        ("1STAGE_DISPATCH_POLICY", "3"),
        ("TABLE", "missing.json"),
        ("TABLE", "{]"),
        ("TABLE", '{"format": 2}'),
        ("TABLE", '{"format": 1, "shapes": [{"spec": {}, "flags": {}}]}'),
    ],
)
def test_a_bad_value_names_its_flag(load, flag, value):
    with pytest.raises(ValueError, match=f"SUBMISSION_MOE_{flag}"):
        load(**{flag: value})


def test_flags_are_read_once(load, aiter, monkeypatch):
    submission = load(BACKEND="aiter", BLOCK_M=64)
    monkeypatch.setenv("SUBMISSION_MOE_BLOCK_M", "128")
    assert blocks_used(submission, aiter) == [64]


def test_aiter_flags_on_the_mxmoe_path_are_pointed_out(load, capsys):
    load(BACKEND="mxmoe", BLOCK_M=64)
    assert "aiter path only" in capsys.readouterr().err


def test_blocks_by_tokens(load):
    assert list(map(load().block_by_tokens, (1, 128, 129, 512, 513))) == [32, 32, 64, 64, 128]


def test_occupancy_follows_tokens_per_expert_and_compute_units(load):
    submission = load()

    def block(tokens, routed, compute_units=256):
        return submission.block_by_occupancy(submission.Shape(tokens, 7168, 512, routed, 8, 1), compute_units)

    assert [block(16, 32), block(4096, 32), block(512, 256)] == [32, 128, 32]
    assert block(512, 32, compute_units=4096) == 32  # with units to spare, small blocks finish first


def test_a_table_beside_the_file_sets_its_own_shapes_only(load, aiter, entry):
    submission = load(entry)
    assert blocks_used(submission, aiter) == [128]
    assert blocks_used(submission, aiter, bs=9) == []


def test_a_flag_beats_the_table_and_off_ignores_it(load, aiter, entry):
    assert blocks_used(load(entry, BLOCK_M=64), aiter) == [64]
    assert blocks_used(load(entry, TABLE="off"), aiter) == []


def test_a_table_saved_on_windows(load, aiter, entry):
    table = default_table(entry)
    table.write_bytes(codecs.BOM_UTF8 + table.read_bytes().replace(b"\n", b"\r\n"))
    assert blocks_used(load(TABLE=table), aiter) == [128]


def test_a_table_cannot_set_a_variable_of_the_whole_process(load, entry, monkeypatch):
    write_table(default_table(entry), Table("", []).with_shape("B1", SPEC, {"AITER_BYPASS_TUNE_CONFIG": "1"}))
    with pytest.raises(ValueError, match="AITER_BYPASS_TUNE_CONFIG cannot be set for one shape"):
        load(entry)
    monkeypatch.setenv("AITER_BYPASS_TUNE_CONFIG", "1")
    assert len(load(entry).TABLE) == 1


def test_the_table_goes_into_the_bundle(load, aiter, entry, tmp_path, monkeypatch):
    bundled = tmp_path / "elsewhere.py"
    bundled.write_text(make_bundle(entry, {}, None, None).text, encoding="utf-8")
    monkeypatch.setenv("SUBMISSION_MOE_TABLE", "")  # so that what the bundle sets is undone afterwards
    assert blocks_used(load(bundled), aiter) == [128]


@pytest.mark.parametrize("path", sorted((ROOT / "configs" / "experiments").glob("*.yaml")), ids=lambda path: path.stem)
def test_shipped_experiments_use_real_flags_and_values(load, path):
    submission, experiment = load(), yaml.safe_load(path.read_text())
    assert len(experiment["arms"]) > 1
    for flags in (experiment["env"], *experiment["arms"].values()):
        ours = {name: str(value) for name, value in flags.items() if name.startswith("SUBMISSION_")}
        assert len(submission.parse_flags(ours)) == len(ours.keys() - {submission.TABLE_FLAG})
