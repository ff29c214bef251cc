"""`doctor`, with the wrong aiter and with a stand-in for the right one."""

from eval import ROOT


def doctor(harness, path):
    process = harness.spawn("doctor", env={"PYTHONPATH": str(path), "AITER_KSPLIT": "2"})
    text = process.communicate()[0]
    assert process.returncode == 0 and "backends: cpu" in text and "torch 2." in text, text
    return text


def test_the_unrelated_aiter_is_spotted_and_not_imported(harness):
    harness.write("site/aiter/__init__.py", "raise SystemExit(3)")
    assert "unrelated package" in doctor(harness, harness.folder / "site")


def test_it_says_which_rounding_aiter_follows_at_which_sizes(harness):
    found = [line for line in doctor(harness, ROOT / "tests/submission/standin").splitlines() if "follows" in line]
    assert len(found) == 5 and "M16 " in found[1] and found[1].endswith("follows --rounding contest")
