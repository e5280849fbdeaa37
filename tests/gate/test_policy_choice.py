"""Which policy a run uses, what it says about that, and which other paths it follows."""

import hashlib
import json
import os
from datetime import date, timedelta

import pytest

from tests.support import (
    BAD,
    GOOD,
    check,
    commit,
    git,
    naming,
    picklegate,
    policy,
    posix_only,
    sample,
    stage,
    write,
)

POLICY = ".picklegate.yaml"
NET = naming("a.Net")
ALLOW = "allow: [a.Net]"


def messages(outcome):
    return [warning["message"] for warning in outcome.json["warnings"]]


def test_no_policy_ignores_the_repositorys():
    write("m.pkl", NET)
    policy(f"{ALLOW}\nstrict: true")
    assert messages(check("m.pkl")) == ["`strict` has an effect only in a base policy"]
    assert check("m.pkl", "--no-policy").failed == ["m.pkl"]


def test_a_named_policy_comes_from_the_index_or_else_from_the_disk(repo):
    stage({"m.pkl": NET})
    write("ci.yaml", ALLOW)
    assert check("--staged", "--policy", "ci.yaml").code == 0
    stage({"ci.yaml": "version: 1"})
    write("ci.yaml", ALLOW)
    assert check("--staged", "--policy", "ci.yaml").code == 1


def test_edits_that_are_not_staged_draw_a_warning_but_not_on_a_commit(repo):
    base = commit({POLICY: "version: 1"})
    commit({"m.pkl": GOOD})
    policy(ALLOW)
    assert "edits are not staged" in messages(check("--staged"))[0]
    assert messages(check("--from-ref", base)) == []


def test_a_policy_from_another_commit(repo):
    empty = commit({"old.pkl": BAD})
    strict = commit({POLICY: "no-pickle: [release/]"})
    commit({"m.pkl": NET, POLICY: f"{ALLOW}\nno-pickle: ['*']"})
    outcome = check("--from-ref", strict, "--policy-ref", strict)
    assert (outcome.failed, outcome.verdicts) == (["m.pkl"], {("not-allowed", "a.Net")})
    assert not any("has no policy" in message for message in messages(outcome))
    assert "has no policy" in messages(check("--all", "--policy-ref", empty))[0]
    assert check("--all", "--policy-ref", empty, "--policy", "absent.yaml").code == 2


@pytest.mark.parametrize(("days", "warnings"), [(14, 1), (15, 0)])
def test_an_entry_draws_a_warning_for_its_last_two_weeks(days, warnings):
    policy(f"allow: [{{global: a.Net, expires: {date.today() + timedelta(days)}}}]")
    assert len(messages(check("."))) == warnings


def test_rewording_a_policy_neither_widens_it_nor_rechecks(repo):
    def worded(reason, *excluded):
        settings = {
            "allow": [{"global": "a.Net", "paths": ["a/"], "reason": reason}],
            "trust": [{"path": "m.pkl", "sha256": "1" * 64, "reason": reason}],
            "exclude": excluded,
            "no-pickle": ["b/", "!b/x"],
        }
        return {POLICY: json.dumps(settings)}

    commit(worded("ours", "c/", "d/"))
    stage(worded("our own", "d/", "c/"))
    assert messages(check("--staged")) == []


@posix_only
@pytest.mark.parametrize(
    ("base", "content"),
    [
        ("weights-only: [release]", sample("torch/checkpoint_namespace.pth.tar")),
        ("deny: [{global: a.Net, paths: [release]}]", NET),
        ("strict: true\nexclude: [m.pt]", BAD),
    ],
    ids=["weights-only", "deny", "strict"],
)
def test_each_restriction_of_a_base_policy_holds_through_a_link(repo, base, content):
    os.symlink("m.pt", "release")
    git("add", "release")
    stage({"m.pt": content, POLICY: "exclude: [m.pt]"})
    write("../org.yaml", base)
    assert check("--staged", "--base-policy", "../org.yaml").failed == ["release"]


@pytest.mark.parametrize("autocrlf", ["false", "true"])
def test_right_after_fix_the_policy_counts_as_staged(repo, autocrlf):
    git("config", "core.autocrlf", autocrlf)
    commit({POLICY: "version: 1\r\n"})
    stage({"m.pkl": NET})
    assert picklegate("fix").code == 0
    outcome = check("--staged")
    assert outcome.code == 0 and not any("staged" in each for each in messages(outcome))


@pytest.mark.parametrize("key", ["no-pickle", "weights-only"])
def test_a_new_guarded_path_rechecks_only_the_files_that_it_matches(repo, key):
    others = {"theirs.bin": sample("nopickle/lfs_pointer.bin"), "release/old.pt": BAD}
    commit({**others, "Release/m.pt": GOOD, "vendor/m.pt": BAD, POLICY: f"{key}: [vendor/]"})
    stage({POLICY: f"{key}: [vendor/, release/, '!/release/old.pt']\n{ALLOW}"})
    outcome = check("--staged")
    assert sorted(outcome.files) == [POLICY, "Release/m.pt"]
    assert outcome.failed == ["Release/m.pt"]
    stage({POLICY: f"{key}: [vendor/, release/]\ndeny: [a.Net]"})
    assert "theirs.bin" in check("--staged").failed


@posix_only
def test_a_new_guarded_path_rechecks_what_links_and_dvc_put_there(repo):
    for name in ("release", "elsewhere"):
        os.symlink("runs", name)
        write(f"data/{name}/m.pkl", BAD)
        output = f"md5: {hashlib.md5(BAD).hexdigest()}, hash: md5, path: data/{name}/m.pkl"
        stage({f"{name}.dvc": f"outs: [{{{output}}}]"})
        git("add", name)
    commit({"runs/m.pkl": GOOD, POLICY: "no-pickle: [/elsewhere/]"})
    stage({POLICY: "no-pickle: [/elsewhere/, release/]"})
    assert check("--staged").failed == ["data/release/m.pkl", "release/m.pkl"]


@posix_only
@pytest.mark.parametrize(
    "links", [{"release": "release"}, {"release": "a", "a": "release"}, {"release": "."}]
)
def test_a_link_that_goes_in_a_circle_fails_where_paths_are_guarded(repo, links):
    for link, target in links.items():
        os.symlink(target, link)
    git("add", *links)
    assert check("--staged").code == 0
    stage({POLICY: "no-pickle: [/release/**/*.pt]"})
    (finding,) = check("--staged").findings
    assert finding["rule"] == "unreadable" and "circle" in finding["message"]
