"""On a project that real DVC wrote; see tests/data/dvc/make.sh."""

import hashlib
import os
import shutil
from pathlib import Path

import pytest

from tests.support import BAD, GOOD, ROOT, check, git, picklegate, posix_only, stage, write

OUTPUTS = ["model.pkl", "models/nested/é.pkl", "pipeline/work/out.pkl"]


@pytest.fixture
def project(repo):
    shutil.unpack_archive(ROOT / "tests/data/dvc/project.tar.gz")
    git("add", "-A")
    assert "model.pkl" not in git("ls-files").split()


def without_workspace():
    os.unlink("model.pkl")
    shutil.rmtree("models")
    shutil.rmtree("pipeline/work")


@pytest.mark.parametrize(
    "remove", [lambda: shutil.rmtree(".dvc/cache"), without_workspace], ids=["cache", "workspace"]
)
@pytest.mark.parametrize("scope", ["--staged", "--all", "."])
def test_outputs_are_judged_under_their_own_paths(project, remove, scope):
    assert set(OUTPUTS) <= set(check(scope).failed)
    remove()
    outcome = check(scope)
    assert [path for path in outcome.failed if not path.startswith(".dvc/")] == OUTPUTS
    assert ("dangerous", "posix.system") in outcome.verdicts


def test_fix_admits_an_output_and_prune_keeps_the_entry(project):
    assert picklegate("fix").code == 1
    assert check("--staged").failed == ["model.pkl"]
    written = Path(".picklegate.yaml").read_bytes()
    assert picklegate("prune").code == 0
    without_workspace()
    shutil.rmtree(".dvc/cache")
    assert picklegate("prune").code == 1
    assert Path(".picklegate.yaml").read_bytes() == written


def test_without_dvcs_version_an_output_is_not_read(project):
    without_workspace()
    shutil.rmtree(".dvc/cache")
    write("model.pkl", GOOD)  # not what the pointer stands for
    outcome = check("--staged")
    assert (outcome.code, outcome.json["summary"]["not_read"]) == (0, 3)
    assert all("dvc pull" in each["message"] for each in outcome.json["warnings"])
    assert len(outcome.json["warnings"]) == 3
    write("../org.yaml", "strict: true\nno-pickle: [model.pkl]")
    assert check("--staged", "--base-policy", "../org.yaml").failed == ["model.pkl"]


@posix_only
@pytest.mark.parametrize("path", ["../outside.pkl", "link.pkl", "{}/outside.pkl"])
def test_no_path_is_followed_out_of_the_repository(repo, path):
    write("../outside.pkl", BAD)
    os.symlink("../outside.pkl", "link.pkl")
    md5 = hashlib.md5(BAD).hexdigest()
    stage({"m.dvc": f"outs:\n- md5: {md5}\n  path: {path.format(repo.parent)}\n"})
    outcome = check("--staged")
    assert outcome.code == 0 and "not read" in outcome.json["warnings"][0]["message"]


@pytest.mark.parametrize("content", ["outs: 3", "outs: [{md5: a}]", "[", "- a"])
def test_a_malformed_pointer_is_a_warning(repo, content):
    stage({"m.dvc": content})
    assert "not as DVC writes it" in check("--staged").json["warnings"][0]["message"]


def test_aliases_cannot_multiply_outputs(repo):
    rows = ", ".join(["*file"] * 200)
    outs = ", ".join(["*out"] * 200)
    stages = ", ".join(f"s{number}: *stage" for number in range(200))
    lock = f"""
        schema: '2.0'
        a: &file {{relpath: a, md5: b}}
        b: &out {{path: p, files: [{rows}]}}
        c: &stage {{outs: [{outs}]}}
        stages: {{{stages}}}
    """
    stage({"dvc.lock": lock})
    (warning,) = check("--staged").json["warnings"]
    assert "not as DVC writes it" in warning["message"]
