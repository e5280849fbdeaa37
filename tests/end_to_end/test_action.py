"""The real steps of action.yml, run as a runner would, on simulated events in depth-1 clones."""

import hashlib
import json
import os
import re
import shutil
import sys
import tempfile
from pathlib import Path
from typing import NamedTuple

import pytest
import yaml

from tests.gate.test_summary import Page
from tests.support import (
    BAD,
    GOOD,
    ROOT,
    commit,
    git,
    naming,
    pickled,
    posix_only,
    ref,
    run,
    sample,
    shell,
    stage,
    write,
)
from tests.test_tasks import ROLL_OUT

ACTION_TEXT = (ROOT / "action.yml").read_text()
ACTION = yaml.safe_load(ACTION_TEXT)
_, INSTALL, CHECK = ACTION["runs"]["steps"]
POLICY = ".picklegate.yaml"
pytestmark = [posix_only, pytest.mark.xdist_group("action")]


class Job(NamedTuple):
    code: int
    log: str
    outputs: dict
    summary: str
    workspace: Path

    @property
    def annotated(self):
        return re.findall(r"^::error file=(.*?),line=", self.log, re.MULTILINE)


def run_step(step, workspace, environment, inputs):
    values = {f"inputs.{name}": each["default"] for name, each in ACTION["inputs"].items()}
    values["inputs.token"] = "s3cret"
    values["steps.python.outputs.python-path"] = environment.get("SETUP_PYTHON", sys.executable)
    values |= {f"inputs.{name.replace('_', '-')}": value for name, value in inputs.items()}
    filled = {
        name: re.sub(r"\$\{\{ (.+?) \}\}", lambda match: values[match[1]], value)
        for name, value in step["env"].items()
    }
    bash = (shutil.which("bash"), "--noprofile", "--norc", "-e", "-o", "pipefail", "-c")
    return run(*bash, step["run"], cwd=workspace, env={**environment, **filled})


def plant_shadows(folder):
    for name in ("json", "pip", "venv", "yaml", "picklegate", "sitecustomize"):
        write(folder / f"{name}.py", "raise SystemExit('imported from the checkout')")


@pytest.fixture(scope="session")
def runner(release, tmp_path_factory):
    environment = {
        "GITHUB_ACTIONS": "true",
        "GITHUB_ACTION_PATH": str(release),
        "RUNNER_TEMP": str(tmp_path_factory.mktemp("runner")),
        "PYTHONPATH": ".",
    }
    workspace = tmp_path_factory.mktemp("workspace")
    plant_shadows(workspace)
    outcome = run_step(INSTALL, workspace, environment, {})
    assert outcome.code == 0, outcome.err
    return environment


@pytest.fixture
def job(repo, runner, tmp_path, server):
    def job(
        event, payload, checkout="HEAD", sha=None, sets_lfs_url=True,
        path=".", leave_out=None, sparse=None, variables=(), beside=(), **inputs,
    ):  # fmt: skip
        commit_id = git("rev-parse", checkout)
        files = Path(tempfile.mkdtemp(dir=tmp_path))
        workspace = files / "checkout"
        clone = workspace / path
        git("init", "-q", clone)
        git("remote", "add", "origin", repo.as_uri(), cwd=clone)
        if sets_lfs_url:
            git("config", "lfs.url", server.url, cwd=clone)
        partial = [f"--filter={leave_out}"] if leave_out else []
        git("fetch", "-q", "--depth=1", *partial, "origin", commit_id, cwd=clone)
        if sparse:
            git("config", "core.sparseCheckout", "true", cwd=clone)
            write(clone / ".git/info/sparse-checkout", sparse)
        git("checkout", "-q", commit_id, cwd=clone)
        for folder, source in dict(beside).items():
            git("clone", "-q", source, workspace / folder)
        plant_shadows(workspace)
        for name, content in (("event", json.dumps(payload)), ("output", ""), ("summary", "")):
            write(files / name, content)
        environment = {
            **runner,
            "GITHUB_EVENT_NAME": event,
            "GITHUB_SHA": sha or commit_id,
            "GITHUB_EVENT_PATH": str(files / "event"),
            "GITHUB_OUTPUT": str(files / "output"),
            "GITHUB_STEP_SUMMARY": str(files / "summary"),
            **dict(variables),
        }
        outcome = run_step(CHECK, workspace, environment, inputs)
        outputs = dict(line.split("=", 1) for line in (files / "output").read_text().splitlines())
        summary = (files / "summary").read_text()
        return Job(outcome.code, outcome.out + outcome.err, outputs, summary, workspace)

    git("config", "uploadpack.allowFilter", "true")
    git("config", "uploadpack.allowAnySHA1InWant", "true")
    commit({"old.pkl": BAD})
    return job


def pull_request(files):
    """Leaves GitHub's test merge checked out, and returns the event's payload."""
    stale_base = git("rev-parse", "main")
    git("checkout", "-q", "--detach", "main")
    head = commit(files)
    git("checkout", "-q", "main")
    commit({"landed-since.pkl": BAD})
    git("checkout", "-q", "--detach")
    git("merge", "-q", "--no-ff", "--no-edit", head)
    return {"pull_request": {"head": {"sha": head}, "base": {"sha": stale_base}}}


def test_the_action_declares_every_input_that_it_uses():
    assert set(re.findall(r"inputs\.([\w-]+)", ACTION_TEXT)) == set(ACTION["inputs"])
    assert not any("${{" in step["run"] for step in (INSTALL, CHECK))


@pytest.mark.parametrize(("content", "result"), [(GOOD, "pass"), (BAD, "fail")])
def test_a_pull_request_that_adds_an_lfs_checkpoint(job, server, content, result):
    outcome = job("pull_request", pull_request({"new.png": server.add(content)}))
    failures = ["new.png"] * (result == "fail")
    assert (outcome.code, outcome.annotated) == (len(failures), failures), outcome.log
    assert outcome.outputs == {"result": result, "findings": str(len(failures)), "sarif-file": ""}


def test_the_summary_has_a_table_and_the_yaml_to_paste(job):
    attack = "<img src=x> | [a](b) `c` @d\n::error::e"
    files = {
        "training_args.bin": sample("hub/sft/training_args.bin"),
        "x|<b>```": pickled(ref("a", attack)),
    }
    outcome = job("pull_request", pull_request(files), fail="false", sarif_file="out/r.sarif")
    assert (outcome.code, outcome.outputs["result"]) == (0, "fail")
    assert "| `training_args.bin` | not-allowed | `accelerate." in outcome.summary
    assert "`accelerate.state.PartialState`<br>" in outcome.summary
    assert "presets:\n  - huggingface\n```" in outcome.summary
    assert not {"img", "b", "a"} & set(Page(outcome.summary).texts)
    sarif = json.loads((outcome.workspace / outcome.outputs["sarif-file"]).read_text())
    assert len(sarif["runs"][0]["results"]) == int(outcome.outputs["findings"])


def test_a_pull_request_can_widen_the_policy_only_under_policy_from_head(job):
    payload = pull_request({"net.pkl": naming("a.Net"), POLICY: "allow: [a.Net]"})
    outcome = job("pull_request", payload)
    assert outcome.code == 0
    assert f"::warning file={POLICY},line=1,title=picklegate%3A policy-widened::" in outcome.log
    assert job("pull_request", payload, policy_from="base").annotated == ["net.pkl"]


def test_the_documented_roll_out_gives_the_hook_and_the_action_the_same_verdicts(job, tmp_path):
    workflow = yaml.safe_load(ROLL_OUT["yaml"][1])
    project, policies, ours = (step["with"] for step in workflow["jobs"]["picklegate"]["steps"])
    hub = tmp_path / "hub"
    git("init", "-q", hub / policies["repository"])
    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(hub / policies["repository"])
        commit({"organisation.yaml": ROLL_OUT["yaml"][0]})

    # A laptop of its own, on which GitHub's address leads to that folder and nowhere else.
    home = tmp_path / "home"
    settings = Path(os.environ["GIT_CONFIG_GLOBAL"]).read_text()
    write(home / "config", f'{settings}[url "{hub}/"]\ninsteadOf = https://github.com/\n')
    laptop = {
        "HOME": str(home),
        "GIT_CONFIG_GLOBAL": str(home / "config"),
        "GIT_ALLOW_PROTOCOL": "file",
    }
    (hook,) = yaml.safe_load((ROOT / ".pre-commit-hooks.yaml").read_text())
    hooks = {"repos": [{"repo": "local", "hooks": [hook | {"language": "system"}]}]}
    git("rm", "-q", "old.pkl")
    start = commit({".pre-commit-config.yaml": json.dumps(hooks)})
    assert run("pre-commit", "install", env=laptop).code == 0
    for line in ROLL_OUT["sh"][0].splitlines():
        assert shell(line, env=laptop).code == 0, line

    trust = json.dumps({"trust": [{"path": "m.pkl", "sha256": hashlib.sha256(BAD).hexdigest()}]})
    for files, code in [
        ({"training_args.bin": sample("hub/sft/training_args.bin")}, 0),  # the base's preset
        ({"net.pkl": naming("a.Net"), POLICY: "allow: [a.Net]"}, 0),
        ({"net.pkl": naming("a.Net")}, 1),
        ({"release/m.pkl": GOOD}, 1),
        ({"m.pkl": BAD, POLICY: trust}, 1),
    ]:
        git("reset", "-q", "--hard", start)
        stage(files)
        assert run("git", "commit", "-qm", "change", env=laptop).code == code, list(files)
        event = {"pull_request": {"head": {"sha": commit()}, "base": {"sha": start}}}
        beside = {policies["path"]: hub / policies["repository"]}
        outcome = job("pull_request", event, path=project["path"], beside=beside, **ours)
        assert outcome.code == code, outcome.log


def test_the_change_is_judged_even_when_it_is_not_the_checkout(job):
    payload = pull_request({"new.pkl": BAD})
    assert job("pull_request_target", payload, checkout="main").annotated == ["new.pkl"]
    head = payload["pull_request"]["head"]["sha"]
    assert job("pull_request", payload, head, git("rev-parse", "HEAD")).annotated == ["new.pkl"]
    payload["pull_request"]["head"]["sha"] = "1" * 40
    outcome = job("pull_request_target", payload, checkout="main", fail="false")
    assert (outcome.code, outcome.outputs["result"]) == (2, "error")


def test_a_pull_request_is_not_blamed_for_what_its_base_has_since_deleted(job):
    git("checkout", "-q", "--detach")
    commit({"README.md": "one"})
    head = commit({"README.md": "two"})
    git("checkout", "-q", "main")
    git("rm", "-q", "old.pkl")
    for _ in range(12):
        base = commit()
    payload = {"pull_request": {"head": {"sha": head}, "base": {"sha": base}}}
    outcome = job("pull_request_target", payload, checkout="main")
    assert outcome.code == 0 and "1 file: no pickles" in outcome.log, outcome.log


def test_pushes_merge_groups_and_manual_runs(job):
    before = git("rev-parse", "HEAD")
    commit({"new.pkl": BAD})
    commit({"notes": "text"})
    assert job("push", {"before": before}).annotated == ["new.pkl"]
    assert job("merge_group", {"merge_group": {"base_sha": before}}).annotated == ["new.pkl"]
    assert job("push", {"before": before, "deleted": True}).code == 0
    for event, payload, inputs in [
        ("push", {"before": "0" * 40}, {}),
        ("push", {"before": "1" * 40}, {}),
        ("push", {"before": before, "forced": True}, {}),
        ("push", {"before": before}, {"scope": "all"}),
        ("workflow_dispatch", {}, {}),
    ]:
        assert job(event, payload, **inputs).annotated == ["new.pkl", "old.pkl"]


def test_a_new_branch_takes_its_lfs_server_from_the_default_branch(job, server, other_server):
    commit({".lfsconfig": f"[lfs]\nurl = {server.url}\n", POLICY: "exclude: [old.pkl]"})
    git("checkout", "-qb", "topic")
    commit({".lfsconfig": f"[lfs]\nurl = {other_server.url}\n", "m.pt": server.add(GOOD)})
    git("checkout", "-q", "main")
    outcome = job("push", {"before": "0" * 40}, "topic", sets_lfs_url=False)
    assert (outcome.code, other_server.requests) == (0, [])
    assert {authorization for _, authorization in server.requests} == {None}


def test_the_other_inputs(job, server, tmp_path):
    write(tmp_path / "org.yaml", "no-pickle: [good.pkl]")
    commit(
        {
            "ci/p.yaml": "exclude: [old.pkl]",
            "good.pkl": GOOD,
            "m.pt": server.add(GOOD),
            "a.png": server.add(BAD),
        }
    )
    assert job("schedule", {}, policy="ci/p.yaml").code == 0
    outcome = job(
        "schedule",
        {},
        policy="ci/p.yaml",
        fetch_lfs="false",
        base_policy=str(tmp_path / "org.yaml"),
    )
    assert outcome.annotated == ["good.pkl", "m.pt"]
    outcome = job("schedule", {}, scope="$(touch x)")
    assert outcome.code == 2 and "use `changed` or `all`" in outcome.log


def test_a_container_job_whose_checkout_is_another_users(job, server, repo):
    # Git's own switch for this. The remote, on the same disk, has to stay readable.
    git("config", "--file", "../safe", "safe.directory", repo / ".git")
    variables = {"GIT_TEST_ASSUME_DIFFERENT_OWNER": "1", "GIT_CONFIG_GLOBAL": str(repo / "../safe")}
    server.only_git_lfs = bool(shutil.which("git-lfs"))
    outcome = job("pull_request", pull_request({"m.pt": server.add(BAD)}), variables=variables)
    assert outcome.annotated == ["m.pt"] and "os.system" in outcome.log


def test_a_python_that_has_to_be_told_where_its_library_is(job, runner, tmp_path):
    def python_at(path, then):
        needs = f'[ "$LD_LIBRARY_PATH" = "{tmp_path}/x64/lib:/theirs" ] || exit 127'
        write(path, f"#!/bin/sh\n{needs}\n{then}\n")
        path.chmod(0o755)
        return str(path)

    variables = {
        "SETUP_PYTHON": python_at(tmp_path / "x64/bin/python", "exit 0"),
        "RUNNER_TEMP": str(tmp_path),
        "LD_LIBRARY_PATH": "/theirs",
    }
    in_venv = "picklegate-venv/bin/python"
    python_at(tmp_path / in_venv, "echo pip ran")
    assert run_step(INSTALL, ".", runner | variables, {}).out == "pip ran\n"
    python_at(tmp_path / in_venv, f'exec "{runner["RUNNER_TEMP"]}/{in_venv}" "$@"')
    assert job("schedule", {}, variables=variables).annotated == ["old.pkl"]


def test_an_image_without_git(job):
    outcome = job("schedule", {}, variables={"PATH": "/nowhere"})
    assert outcome.outputs["result"] == "error" and "git is not installed" in outcome.log


def test_a_checkout_with_a_path(job):
    commit({"ci/p.yaml": "exclude: [old.pkl]", "org.yaml": "deny: [a.Net]"})
    payload = pull_request({"new.pkl": naming("a.Net")})
    inputs = {"policy": "ci/p.yaml", "base_policy": "app/org.yaml", "sarif_file": "r.sarif"}
    outcome = job("pull_request", payload, path="app", working_directory="app", **inputs)
    assert outcome.annotated == ["new.pkl"] and (outcome.workspace / "r.sarif").exists()
    for inputs in ({}, {"working_directory": "elsewhere"}):
        outcome = job("pull_request", payload, path="app", **inputs)
        assert outcome.outputs["result"] == "error" and "`working-directory`" in outcome.log


@pytest.mark.parametrize("leave_out", ["tree:0", "blob:none"])
def test_a_partial_and_sparse_checkout(job, server, leave_out):
    commit({".lfsconfig": f"[lfs]\nurl = {server.url}\n", POLICY: "allow: [a.Net]", "src/x": ""})
    files = {"a/bad.pkl": BAD, "a/net.pkl": naming("a.Net"), "a/lfs.pt": server.add(GOOD)}
    payload = pull_request(files)
    clone = {"leave_out": leave_out, "sparse": "/src/\n", "sets_lfs_url": False}
    outcome = job("pull_request", payload, policy_from="base", **clone)
    assert outcome.annotated == ["a/bad.pkl"] and "os.system" in outcome.log
    server.requests.clear()
    outcome = job("pull_request", payload, fetch_lfs="false", **clone)
    assert (sorted(outcome.annotated), server.requests) == (["a/bad.pkl", "a/lfs.pt"], [])
    assert "os.system" in outcome.log
