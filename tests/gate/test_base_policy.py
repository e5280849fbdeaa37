"""`git config picklegate.basePolicy`, in every command that judges."""

import hashlib
import os
import shutil
from pathlib import Path

import pytest

from tests.gate.acting import act
from tests.support import BAD, GOOD, check, commit, git, naming, picklegate, policy, stage, write

NET = naming("pkg.Net")


@pytest.fixture
def configure(tmp_path, monkeypatch):
    """Set the base policy globally, in a home of this test's own."""
    home = tmp_path / "home"
    home.mkdir()
    shutil.copy(os.environ["GIT_CONFIG_GLOBAL"], home / "gitconfig")
    monkeypatch.setenv("GIT_CONFIG_GLOBAL", str(home / "gitconfig"))
    monkeypatch.setenv("HOME", str(home))

    def configure(content):
        write(home / "our policies/org.yaml", content)
        git("config", "--global", "picklegate.basePolicy", "~/our policies/org.yaml")

    return configure


@pytest.mark.parametrize(
    "command", ["check --staged", "check --all", "check .", "hook m.pkl", "inspect m.pkl", "fix"]
)
def test_it_forbids_what_the_repository_allows(repo, configure, command):
    stage({"m.pkl": NET, ".picklegate.yaml": "allow: [pkg.Net]"})
    assert picklegate(*command.split()).code == 0
    configure("deny: [pkg.Net]")
    outcome = picklegate(*command.split())
    assert outcome.code == 1 and "org.yaml" in outcome.out


@pytest.mark.parametrize(
    "command", ["check --staged", "hook m.pkl", "inspect m.pkl", "fix", "init"]
)
def test_what_it_allows_needs_no_entry(repo, configure, command):
    stage({"m.pkl": NET})
    configure("allow: [pkg.Net]")
    assert picklegate(*command.split()).code == 0
    own = Path(".picklegate.yaml")
    assert not own.exists() or "pkg.Net" not in own.read_text()


def test_prune_passes_over_a_damaged_file_that_it_excludes(repo, configure):
    stage({"cut.pkl": NET[:-3], ".picklegate.yaml": "allow: [pkg.Gone]"})
    assert picklegate("prune").code == 1
    configure("exclude: [cut.pkl]")
    assert picklegate("prune").code == 0


def test_it_applies_outside_a_repository(configure):
    write("m.pkl", GOOD)
    configure("no-pickle: ['*']")
    assert check("m.pkl").verdicts == {("pickle-forbidden", None)}


def test_the_option_and_a_repositorys_setting_come_first(repo, configure):
    stage({"m.pkl": GOOD})
    write("../other.yaml", "version: 1")
    configure("no-pickle: ['*']")
    assert check("--staged").code == 1
    assert check("--staged", "--base-policy", "../other.yaml").code == 0
    git("config", "picklegate.basePolicy", "")
    assert check("--staged").code == 0


def test_a_relative_path_counts_from_the_root(repo, monkeypatch):
    stage({"runs/m.pkl": GOOD})
    write("../org.yaml", "no-pickle: [runs/]")
    git("config", "picklegate.basePolicy", "../org.yaml")
    monkeypatch.chdir("runs")
    assert check("m.pkl").failed == ["runs/m.pkl"]


def test_a_file_that_is_gone_is_an_error_that_names_the_setting(repo):
    git("config", "picklegate.basePolicy", "../gone.yaml")
    outcome = check("--staged")
    assert outcome.code == 2
    assert "gone.yaml" in outcome.err and "picklegate.basePolicy" in outcome.err


def test_under_no_policy_it_only_restricts(repo):
    # An archive of someone's repository can bring this setting along.
    stage({"bad.pkl": BAD, "net.pkl": NET, "release/m.pkl": GOOD, "m.pkl": GOOD})
    write("theirs.yaml", "exclude: [bad.pkl]\nallow: [pkg.Net]\nno-pickle: [release/]")
    git("config", "picklegate.basePolicy", "theirs.yaml")
    assert check("--staged").failed == ["release/m.pkl"]
    assert check("--staged", "--no-policy").failed == ["bad.pkl", "net.pkl", "release/m.pkl"]
    assert picklegate("inspect", "--no-policy", "bad.pkl").code == 1


def test_the_action_ignores_it(repo, configure):
    base = commit()
    commit({"m.pkl": NET})
    configure("allow: [pkg.Net]")
    assert check("--from-ref", base).code == 0
    assert act(base).outputs["result"] == "fail"


def test_the_report_says_when_strict_overrides_a_trust(repo, configure):
    write("m.pkl", BAD)
    policy(f"trust: [{{path: m.pkl, sha256: '{hashlib.sha256(BAD).hexdigest()}'}}]")
    configure("strict: true")
    outcome = picklegate("check", "m.pkl")
    said = " ".join(outcome.out.split())
    assert outcome.code == 1
    assert "trust entry at .picklegate.yaml:1 does not count" in said and "`strict`" in said


def test_the_first_refusal_by_the_base_branchs_policy_says_to_merge_the_policy_alone(repo):
    base = commit()
    commit({"m.pkl": NET})
    step = act(base, policy_from="base")
    for text in (step.log, step.summary):
        assert "Merge the policy change first, on its own" in " ".join(text.split())
    assert "on its own" not in act(base).summary


@pytest.mark.parametrize(
    ("base", "arguments"),
    [
        ("deny: [pkg.Net]", "pkg.Net"),
        ("strict: true", "os.system --dangerous --path m.pkl --reason mine"),
    ],
)
def test_allow_writes_no_entry_that_it_would_override(repo, configure, base, arguments):
    configure(base)
    outcome = picklegate("allow", *arguments.split())
    assert outcome.code == 2 and "org.yaml" in outcome.err
    assert not Path(".picklegate.yaml").exists()
