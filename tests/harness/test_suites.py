"""Suite files: the shipped ones, files as people save them, and those that are refused before any work."""

import pytest
import torch

from eval import ROOT
from eval.errors import ConfigError
from eval.oracle import Oracle
from eval.problem import locate
from eval.suite import load_suite, parse_inline, select


@pytest.fixture(scope="module")
def oracle():
    return Oracle(locate(None), torch.device("cpu"), None)


@pytest.mark.parametrize(("name", "tests", "benchmarks"), [("contest", 3, 7), ("small", 3, 4), ("qwen35", 3, 8)])
def test_shipped_suites(oracle, name, tests, benchmarks):
    suite = load_suite(oracle.find_suite(name))
    assert (len(suite.tests), len(suite.benchmarks), suite.ranking_by) == (tests, benchmarks, "geom")
    assert all(oracle.admit(case, fit=False) == case for case in suite.tests + suite.benchmarks)


def test_modes_choose_their_cases(oracle):
    suite, stress = load_suite(oracle.find_suite(None)), oracle.stress_cases

    def roles(mode, *asked):
        return "".join(case.role[0] for case in select(suite, stress, mode, asked))

    assert roles("test") == "ttt" + "s" * 6 and roles("benchmark") == "bbbb"
    assert roles("leaderboard") == roles("test") + "bbbb"
    assert roles("test", "B2", "stress:Outliers") == "ts" and roles("leaderboard", "t1", "B2", "B2") == "tb"


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_file_as_windows_saves_it_in_any_letter_case(oracle, tmp_path, encoding):
    path = ROOT / "configs/small.yaml"
    (tmp_path / "small.yaml").write_bytes(path.read_text().upper().replace("\n", "\r\n\r\n").encode(encoding))
    clean, saved = load_suite(path), load_suite(tmp_path / "small.yaml")
    assert list(map(oracle.admit, saved.benchmarks)) == clean.benchmarks
    assert (saved.ranking_by, saved.timeouts_s) == (clean.ranking_by, clean.timeouts_s)


@pytest.mark.parametrize("text", ["bs: 8; seed: 1", "bs=8,seed=1", '{"bs":8, "seed":1}', "bs:8;seed:1;"])
def test_inline_specs(text):
    assert parse_inline(text) == {"bs": 8, "seed": 1}


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("tests: [{bs: 1}", "line 1 is not valid YAML"),
        ("", "must hold a YAML mapping"),
        ("benchmark: [{bs: 1}]", "neither `tests` nor `benchmarks`"),
        ("tests: {bs: 1}", "must be a list"),
        ("tests: [{bs: 1}, 7]", "case T2 must be a mapping"),
        ("tests: [{bs: 2020-01-01}]", "case T1: bs must be a number"),
        ("tests: [{bs: 1, bs: 2}]", "'bs' twice"),
        ("tests: [{bs: 1}]\nranking_by: median", "ranking_by must be"),
        ("tests: [{bs: 1}]\ntest_timeout: -1", "test_timeout must be"),
    ],
)
def test_malformed_files(tmp_path, text, cause):
    (tmp_path / "suite.yaml").write_text(text)
    with pytest.raises(ConfigError, match=cause):
        load_suite(tmp_path / "suite.yaml")


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        ({"tokens": 4}, "case B2: the key 'tokens' is unknown"),
        ({"dhidden": 100}, "case B2: dhidden must be a multiple of 32"),
        ({"bs": 0}, "case B2: bs must be a whole number from 1"),
        ({"bs": 1.5}, "case B2: bs must be a whole number"),
        ({"nexpertspertoken": 5}, "case B2: nexpertspertoken (5) exceeds nroutedexperts (4)"),
        ({"nroutedexperts": 10**8}, "GB free"),
        ({"bs": 10**12}, "case B2 needs about"),
    ],
)
def test_impossible_cases_are_refused_before_any_work(harness, change, cause):
    run = harness.submit("honest", benchmarks=[{}, change])
    assert (run.code, run.rows) == (2, [])
    assert cause in run.text and len(run.text.splitlines()) == 1


def test_a_missing_key_is_named(harness):
    run = harness("--suite", harness.write("suite.yaml", "benchmarks: [{bs: 4}]"))
    assert run.code == 2 and "case B1: the key 'dhidden' is missing" in run.text
