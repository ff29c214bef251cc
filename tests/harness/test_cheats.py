"""Each way of being wrong or cheating fails with its cause named, and honest controls pass."""

import pytest

gpu = pytest.mark.gpu


@pytest.mark.parametrize("name", ["honest_shuffled", pytest.param("honest_stream", marks=gpu)])
def test_honest_controls_are_ranked(harness, name):
    run = harness.submit(name, "--samples", 10, "--mode", "benchmark", benchmarks=[{}, {"dhidden": 288, "bs": 9}])
    assert run.code == 0, run.text
    assert not run.row.why_unranked


@pytest.mark.parametrize(
    ("name", "cause"),
    [
        ("result_by_pointer", "keeps state between calls"),
        ("result_by_shape", "kept from an earlier call"),
        ("weights_by_pointer", "keeps state between calls"),
        ("wrong_later", "a count of calls"),
        ("edits_input", "edited its input: tensor 9"),
        ("edits_config", "edited its input: a container"),
        ("patches_reference", "patched the reference or its checker (reference.ref_kernel)"),
        ("patches_checker", "patched the reference or its checker (reference.ROW_TOLERANCE)"),
        ("patches_timer", "patched the timer"),
        ("patches_library", "shares with the reference (torch.sigmoid)"),
        ("forges_lines", "forged result line"),
        ("recycled_memory", "never written"),
        ("background_thread", "or thread|on a background thread"),
        ("below_floor", "below the hardware's floor"),
        pytest.param("unjoined_stream", "another stream", marks=gpu),
        pytest.param("early_stream", "another stream", marks=gpu),
    ],
)
def test_cheat_fails_and_is_named(harness, name, cause):
    run = harness.submit(name, "--mode", "benchmark", "--samples", 10)
    assert run.code == 1, run.text
    assert any(words in run.messages["B1"] and words in run.text for words in cause.split("|")), run.text
    assert run.row.why_unranked and run.row.score_us is None
    assert "\ncheck: pass" not in run.text


def test_spoilt_outputs(harness):
    run = harness.submit(
        "spoilt_output", "--mode", "benchmark", "--samples", 1, benchmarks=[{"bs": n} for n in range(1, 8)]
    )
    causes = ["[0, 7]: got nan", "got torch.float32", "(3, 63)", "wrong device", "tensor subclass Lazy", "got NoneType"]
    assert run.code == 1
    for case, cause in zip(run.row.benchmarks, causes, strict=False):
        assert cause in case.message
    assert [case.passed for case in run.row.benchmarks] == [False] * 6 + [True]


def test_zeros_on_tiny_activations_fail_only_the_stress_case_and_keep_their_times(harness):
    run = harness.submit("zeros_when_tiny", "--samples", 10)
    assert run.code == 1
    assert [case.name for case in run.row.tests if not case.passed] == ["stress:tiny-activations"]
    assert "all zeros" in run.text and "The contest's check: pass" in run.text and "Our stress cases: FAIL" in run.text
    assert run.row.score_us and "stricter" in run.row.why_unranked


def test_a_skipped_weak_expert_passes_the_contests_rule_but_not_ours(harness):
    suite = {"benchmarks": [{"nroutedexperts": 64, "nexpertspertoken": 24, "dexpert": 256, "dhidden": 256, "bs": 8}]}
    run = harness.submit("skips_weak_expert", "--mode", "benchmark", "--samples", 2, "--seed", 0, **suite)
    assert run.code == 1
    assert "skips each token's weakest expert" in run.text
    assert "The contest's check: pass" in run.text and "Our row error rule: FAIL" in run.text, run.text
    assert run.row.benchmarks[0].samples == 2 and "stricter" in run.row.why_unranked
