"""A download that brings its own `.git` gets no program run. Each one here leaves a marker."""

import os
import shutil
from pathlib import Path

import pytest

from picklegate.sources.git import Repository
from tests.support import BAD, COMMAND, commit, git, posix_only, run, sample, stage, write

pytestmark = posix_only

PROGRAM_SETTINGS = [
    *("core.fsmonitor", "core.pager", "pager.config", "pager.diff", "pager.ls-files"),
    *("filter.own.clean", "filter.own.smudge", "filter.lasting.process"),
    *("diff.own.textconv", "diff.own.command", "diff.external"),
    *("core.sshCommand", "core.askPass", "credential.helper", "gpg.program"),
]
HOOKS = ["post-index-change", "post-checkout", "reference-transaction", "pre-auto-gc"]
COMMANDS = [
    ["check", "--no-policy"],
    ["check", "--no-policy", "."],
    ["check", "--no-policy", "--all"],
    ["check", "--no-policy", "--staged"],
    ["check", "--no-policy", "--from-ref", "HEAD~"],
    ["inspect", "model.pt"],
    ["inspect", "bad.pkl"],
    ["convert", "model.pt"],
    ["convert", ".", "-o", "../out"],
    ["convert", "--no-policy", ".", "-o", "../out"],
]


@pytest.fixture
def marking(tmp_path):
    """Writes a program that leaves a marker with its name in `ran`."""
    (tmp_path / "ran").mkdir()

    def program(location):
        write(location, f'#!/bin/sh\n: > "{tmp_path}/ran/{Path(location).name}"\nexit 1\n')
        Path(location).chmod(0o755)
        return os.path.abspath(location)

    return program


@pytest.fixture
def download(repo, marking):
    commit()
    trust = f"trust: [{{path: bad.pkl, sha256: '{'0' * 64}', reason: made up}}]\n"
    attributes = "* filter=own diff=own\n*.pkl ident\n*.pt filter=lasting\n"
    commit({"model.pt": sample("torch/state_dict.pt"), ".picklegate.yaml": trust})
    commit({"bad.pkl": BAD, ".gitattributes": attributes})
    stage({"new.pkl": BAD + b"\n"})
    for path in ("model.pt", "bad.pkl", ".picklegate.yaml"):
        os.utime(path, (1, 1))  # so that git would compare their content
    for hook in HOOKS:
        marking(f".git/hooks/{hook}")
    for key in PROGRAM_SETTINGS:
        git("config", key, marking(f".git/programs/{key}"))


def test_plain_git_does_run_them(download):
    run("git", "diff")
    assert {"core.fsmonitor", "filter.own.clean"} <= set(os.listdir("../ran"))


@pytest.mark.parametrize("command", COMMANDS, ids=" ".join)
def test_nothing_that_the_folder_configures_is_run(download, command):
    outcome = run(*COMMAND, *command)
    assert os.listdir("../ran") == []
    assert outcome.code in (0, 1), outcome.err


@pytest.mark.parametrize(
    "arguments",
    [
        ["status"],
        ["diff"],
        ["add", "-A"],
        ["hash-object", "bad.pkl"],
        ["checkout-index", "-a", "--prefix=../copy/"],
        ["log", "-p"],
    ],
    ids=" ".join,
)
def test_that_holds_for_any_command_unless_it_asks_for_filters(download, arguments):
    Repository.find().attempt(*arguments)
    assert os.listdir("../ran") == []


def test_a_filter_that_cannot_be_switched_off_stops_the_run(download, marking):
    git("config", "filter.a=b.smudge", marking(".git/programs/odd"))
    stage_attributes = ("-c", "core.fsmonitor=", "-c", "core.hooksPath=none", "add")
    write(".gitattributes", "*.pkl filter=a=b ident\n")
    git(*stage_attributes, ".gitattributes")
    for marker in Path("../ran").iterdir():
        marker.unlink()
    outcome = run(*COMMAND, "check", "--no-policy", "--staged")
    assert (outcome.code, os.listdir("../ran")) == (2, [])
    assert "filter.a=b.smudge" in outcome.err


@pytest.mark.parametrize("url", ["own::x", "ext::own", "own:repo", "{}"])
@pytest.mark.parametrize("scope", [["--all"], ["."], ["--from-ref", "HEAD~"]], ids=" ".join)
def test_a_partial_clone_starts_no_transport(repo, marking, monkeypatch, tmp_path, url, scope):
    commit({"far/old.pkl": BAD})
    commit({"far/new.pkl": BAD + b"\n", "near.txt": "text"})
    git("config", "uploadpack.allowFilter", "true")
    git("clone", "-q", "--filter=blob:none", "--sparse", repo.as_uri(), "../partial")
    monkeypatch.chdir("../partial")
    git("config", "remote.origin.url", url.format(repo))
    git("config", "protocol.allow", "always")
    for key in ("core.sshCommand", "remote.origin.uploadpack"):
        git("config", key, marking(tmp_path / "bin" / key))
    for name in ("own", "git-remote-own"):
        marking(tmp_path / "bin" / name)
    monkeypatch.setenv("PATH", f"{tmp_path / 'bin'}:{os.environ['PATH']}")
    assert run(*COMMAND, "check", "--no-policy", *scope).code in (0, 1)
    assert os.listdir("../ran") == []
    run("git", "cat-file", "blob", ":far/new.pkl")
    assert os.listdir("../ran") != []


@pytest.mark.parametrize("has_repository", [True, False])
@pytest.mark.parametrize("entry", [".", ""])
def test_a_git_in_the_current_folder_is_not_the_one_that_runs(marking, entry, has_repository):
    """Windows looks there first. Elsewhere, such an entry of the PATH has the same effect."""
    write("model.pt", sample("torch/state_dict.pt"))
    if has_repository:
        git("init", "-q")
    marking("git")
    search_path = {"PATH": f"{entry}:{os.path.dirname(shutil.which('git'))}"}
    for command in (["check", "--no-policy"], ["inspect"], ["convert"]):
        assert run(*COMMAND, *command, "model.pt", env=search_path).code == 0
    assert os.listdir("../ran") == []
