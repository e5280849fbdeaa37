"""Which files a run judges, by its arguments, the hook's environment or the Action's event.

tests/end_to_end has the usual cases with the real pre-commit and action.yml. These are the edges.
"""

import json
import os

import pytest

from picklegate.core.errors import UserError
from picklegate.gate import scope
from picklegate.gate.github_event import Event
from picklegate.gate.pre_commit import once_per_run
from picklegate.gate.project import Project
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
    stage,
    write,
)

POLICY = ".picklegate.yaml"
ABSENT_COMMIT = "1" * 40


def hook(*names):
    return picklegate("hook", "--format", "json", *names)


@pytest.mark.parametrize("is_in_a_commit", [True, False])
@pytest.mark.parametrize("names", [[], ["notes.txt"], ["notes.txt", "deleted.txt"]])
def test_outside_pre_commit_the_hook_judges_all_that_is_staged(
    repo, monkeypatch, names, is_in_a_commit
):
    commit({"deleted.txt": ""})
    git("rm", "-q", "deleted.txt")
    stage({"m.pkl": BAD, "notes.txt": ""})
    write("m.pkl", GOOD)
    if is_in_a_commit:
        monkeypatch.setenv("GIT_INDEX_FILE", ".git/index")
    assert hook(*names).failed == ["m.pkl"]


def test_with_no_repository_and_no_names_the_hook_does_not_pass():
    write("m.pkl", BAD)
    assert hook().code == 2 and hook("m.pkl").code == 1


def test_by_hand_an_untracked_name_does_not_displace_what_is_staged(repo):
    stage({"m.pkl": BAD})
    write("untracked.pkl", BAD)
    write("m.pkl", GOOD)
    assert hook("untracked.pkl").failed == ["m.pkl", "untracked.pkl"]


def test_under_pre_commit_the_hook_counts_the_files_that_were_set_aside(repo, monkeypatch):
    stage({"a.pkl": BAD, "b.pkl": BAD, "notes.txt": ""})
    monkeypatch.setenv("PRE_COMMIT", "1")
    monkeypatch.setenv("GIT_INDEX_FILE", ".git/index")
    outcome = picklegate("hook", "notes.txt")
    assert outcome.code == 0 and "2 other files set aside" in outcome.out
    assert "set aside" not in picklegate("hook", "notes.txt", "a.pkl", "b.pkl").out


@posix_only
def test_a_name_is_matched_as_git_spells_it(repo, monkeypatch):
    stage({"Models/m.pkl": BAD})
    os.symlink("Models", "models")  # as on a file system that ignores case
    os.symlink(repo, "../same")
    git("config", "core.ignorecase", "true")
    assert check("models/m.pkl").failed == ["Models/m.pkl"]
    monkeypatch.setenv("PRE_COMMIT", "1")
    monkeypatch.setenv("GIT_INDEX_FILE", ".git/index")
    for name in ("models/m.pkl", "Models\\m.pkl", "./Models/m.pkl", "../same/Models/m.pkl"):
        assert hook(name).failed == ["Models/m.pkl"], name


def test_a_pattern_that_the_shell_did_not_expand():
    for path in ("a.pt", "b.pt", "c.pkl", "runs/7/d.pt", "[ab].pt"):
        write(path, GOOD)
    assert list(check("*.pt").files) == ["[ab].pt", "a.pt", "b.pt"]
    assert list(check("runs\\*").files) == list(check("r*/**/*.pt").files) == ["runs/7/d.pt"]
    assert list(check("[ab].pt").files) == ["[ab].pt"]
    assert "*.ckpt: no such file" in check("*.ckpt").err


@posix_only
def test_a_link_that_git_wrote_as_a_file_is_still_a_link(repo):
    os.symlink("runs/model.pt", "latest.pt")
    git("add", "latest.pt")
    commit({"runs/model.pt": GOOD})
    git("clone", "-q", "-c", "core.symlinks=false", ".", "../clone")
    os.chdir("../clone")
    for arguments in (["--all"], ["."]):
        outcome = check(*arguments)
        assert (outcome.code, outcome.json["warnings"]) == (0, [])
    assert check("--all").files["latest.pt"]["reason"] == "a symbolic link"


def test_the_hook_judges_the_index_in_a_commit_and_the_disk_otherwise(repo, monkeypatch):
    monkeypatch.setenv("PRE_COMMIT", "1")
    stage({"m.pkl": BAD})
    write("m.pkl", GOOD)
    write("untracked.pkl", BAD)
    assert hook("m.pkl", "untracked.pkl").failed == ["untracked.pkl"]
    monkeypatch.setenv("GIT_INDEX_FILE", ".git/index")
    assert hook("m.pkl").failed == ["m.pkl"]


def test_a_commit_is_judged_by_the_names_passed_and_by_what_is_not_on_disk(repo, monkeypatch):
    commit({"unchanged.pkl": BAD})
    stage({"filtered.pkl": BAD, "gone.pkl": BAD})
    os.remove("gone.pkl")
    monkeypatch.setenv("PRE_COMMIT", "1")
    monkeypatch.setenv("GIT_INDEX_FILE", ".git/index")
    assert hook("unchanged.pkl").failed == ["gone.pkl", "unchanged.pkl"]
    write(".git/MERGE_HEAD", git("rev-parse", "HEAD"))
    assert hook().failed == ["filtered.pkl", "gone.pkl"]


@pytest.mark.parametrize("has_range", [True, False])
def test_a_push_is_judged_by_its_commits(repo, monkeypatch, has_range):
    base = commit()
    head = commit({"m.pkl": BAD})
    stage({"m.pkl": GOOD})
    monkeypatch.setenv("PRE_COMMIT_LOCAL_BRANCH", "main")
    if has_range:
        monkeypatch.setenv("PRE_COMMIT_LOCAL_BRANCH", base)
        monkeypatch.setenv("PRE_COMMIT_FROM_REF", base)
        monkeypatch.setenv("PRE_COMMIT_TO_REF", head)
    assert hook("m.pkl").failed == ["m.pkl"]


def test_outside_a_commit_only_a_staged_policy_rechecks_other_files(repo):
    commit({"m.pkl": naming("pkg.Net"), "a.txt": "", POLICY: "allow: [pkg.Net]"})
    policy("")
    assert hook("a.txt").code == 0
    git("add", POLICY)
    assert hook("a.txt").failed == ["m.pkl"]


def test_only_another_part_of_the_same_run_leaves_out_the_recheck(repo, monkeypatch):
    stage({POLICY: "", "a.txt": ""})
    first, second = ["a" * 3000], ["b" * 3000]

    def rechecks(names, options=""):
        with Project() as project:
            return POLICY in once_per_run(project, scope.staged(project), options, names).changed

    assert rechecks(first) and rechecks(second)  # by hand, each call is a run
    monkeypatch.setenv("PRE_COMMIT", "1")
    assert rechecks(["a"]) and rechecks(["b"])  # too few names to have been split
    assert rechecks(first)
    assert not rechecks(second)
    assert rechecks(first)
    assert rechecks(second, options="other")


def test_a_named_file_that_is_not_on_disk_is_read_from_the_index_or_is_an_error(repo):
    commit({"m.pkl": BAD, "other.pkl": BAD})
    git("update-index", "--skip-worktree", "m.pkl")
    os.remove("m.pkl")
    assert check("m.pkl").failed == ["m.pkl"]
    assert "no such file" in check("missing.pkl").err


def test_a_range_leaves_out_what_changed_only_on_the_other_side(repo):
    commit({"m.pkl": BAD})
    git("branch", "topic")
    fixed = commit({"m.pkl": GOOD})
    git("checkout", "-q", "topic")
    commit({"notes.txt": ""})
    assert check("--from-ref", fixed).code == 0


def test_a_policy_that_is_too_large_is_an_error():
    policy(b"#" * ((8 << 20) + 1))
    assert "too large" in check(".").err


@pytest.fixture
def event(repo, monkeypatch):
    """Start a job in this repository, which is its own remote."""
    git("remote", "add", "origin", repo.as_uri())

    def event(name, payload, sha=None):
        write("../event.json", json.dumps(payload))
        monkeypatch.setenv("GITHUB_EVENT_NAME", name)
        monkeypatch.setenv("GITHUB_EVENT_PATH", "../event.json")
        monkeypatch.setenv("GITHUB_SHA", sha or git("rev-parse", "HEAD"))
        with Project() as project:
            job = Event(project, None)
            chosen, _ = job.scope(everything=False)
            return sorted(chosen.paths), job.policy_base(chosen)

    return event


def pull_request(head, base):
    return {"pull_request": {"head": {"sha": head}, "base": {"sha": base}}}


def merge(branch):
    git("merge", "-q", "--no-ff", "-m", "merge", branch)
    return git("rev-parse", "HEAD")


@pytest.fixture
def branches(repo):
    """The tips of `main`, which is checked out, and of `topic`. Each has a file of its own."""
    commit({"old": ""})
    git("checkout", "-qb", "topic")
    topic = commit({"on-topic": ""})
    git("checkout", "-q", "main")
    return commit({"on-main": ""}), topic


def test_every_file_is_judged_where_the_event_gives_no_base_for_the_checkout(event):
    base = commit({"old": ""})
    head = commit({"new": ""})
    assert event("push", {"before": base})[0] == ["new"]
    for name, payload, sha in [
        ("push", {"before": head}, head),
        ("push", {"before": base}, base),
        ("push", {"before": "HEAD~1"}, head),
        ("push", {"before": 1}, head),
        ("push", [], head),
        ("workflow_dispatch", {"before": base, "deleted": True}, head),
    ]:
        assert event(name, payload, sha)[0] == ["new", "old"], (name, payload)


def test_a_merge_group_needs_its_own_commit_to_have_a_base(event, branches):
    main, topic = branches
    payload = {"merge_group": {"base_sha": topic}}
    assert event("merge_group", payload) == (["on-main"], topic)
    with pytest.raises(UserError, match="needs the base commit"):
        event("merge_group", payload, sha=ABSENT_COMMIT)
    with pytest.raises(UserError, match="needs the base commit"):
        event("merge_group", {"merge_group": main})


def test_a_pull_requests_policy_comes_from_the_tip_of_its_base(event, branches):
    main, topic = branches
    assert event("pull_request_target", pull_request(topic, main)) == (["on-topic"], main)
    with pytest.raises(UserError, match="names no pull request"):
        event("pull_request_target", {})


@pytest.mark.parametrize("name", ["pull_request", "pull_request_review"])
def test_a_test_merge_is_compared_with_its_first_parent(event, branches, name):
    main, topic = branches
    merge("topic")
    assert event(name, pull_request(topic, ABSENT_COMMIT)) == (["on-topic"], main)


def test_the_test_merge_is_judged_although_the_event_names_an_older_head(event, branches):
    main, _ = branches
    merge("topic")
    assert event("pull_request", pull_request(ABSENT_COMMIT, main))[0] == ["on-topic"]


def test_another_merge_is_not_taken_for_the_test_merge(event, branches):
    main, topic = branches
    git("checkout", "-qb", "other", f"{main}~")
    commit({"on-other": ""})
    git("checkout", "-q", "main")
    tip = merge("other")
    payload = pull_request(topic, tip)
    assert event("pull_request_target", payload)[0] == ["on-topic"]
    assert event("pull_request", payload, sha=ABSENT_COMMIT)[0] == ["on-topic"]


def test_a_pull_request_that_ends_in_a_merge_is_judged_whole(event, branches):
    main, _ = branches
    git("checkout", "-q", "topic")
    head = merge("main")
    assert event("pull_request", pull_request(head, main))[0] == ["on-topic"]
