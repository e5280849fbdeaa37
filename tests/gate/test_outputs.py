"""What the Action hands to the steps after it."""

import json
from pathlib import Path

import pytest
import yaml

from picklegate.commands import action
from tests.gate.acting import act
from tests.support import BAD, GOOD, ROOT, commit, naming


def test_a_sarif_file_that_cannot_be_written_is_an_error_and_the_findings_are_still_shown(repo):
    base = commit()
    commit({"bad.pkl": BAD, "out": "a file, not a folder"})
    step = act(base, sarif_file="out/r.sarif", fail="false")
    assert (step.code, step.outputs["result"], step.outputs["sarif-file"]) == (2, "error", "")
    assert "::error title=picklegate%3A error::cannot write `sarif-file`" in step.log
    assert "os.system" in step.log and "cannot write `sarif-file`" in step.summary


@pytest.mark.parametrize("error", [KeyError("bug"), OSError(28, "full"), KeyboardInterrupt()])
def test_any_other_failure_sets_the_result_too(repo, monkeypatch, error):
    def fail(*arguments, **options):
        raise error

    monkeypatch.delenv("PICKLEGATE_DEBUG")
    monkeypatch.setattr(action.run, "check", fail)
    step = act(commit({"m.pkl": GOOD}))
    assert step.code in (2, 130) and step.outputs["result"] == "error"


def test_the_result_is_error_when_the_check_never_ran():
    outputs = yaml.safe_load((ROOT / "action.yml").read_text())["outputs"]
    assert outputs["result"]["value"] == "${{ steps.check.outputs.result || 'error' }}"


def test_sarif_leaves_githubs_fingerprint_to_the_uploader(repo):
    base = commit()
    commit({"m.pkl": naming("a.One", "a.Two")})
    act(base, sarif_file="r.sarif")
    results = json.loads(Path("r.sarif").read_text())["runs"][0]["results"]
    first, second = (result["partialFingerprints"] for result in results)
    assert "primaryLocationLineHash" not in first and first != second
