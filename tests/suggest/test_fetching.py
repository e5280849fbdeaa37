"""The one command that fetches the content of all the pointers in an error."""

import hashlib
import pickle
from pathlib import Path

import pytest

from tests.support import check, commit, git, needs_lfs, picklegate, posix_only, shell


def fetch_commands(*arguments):
    lines = picklegate("check", *arguments).out.splitlines()
    return [line.strip() for line in lines if line.startswith("      git ")]


@needs_lfs
@posix_only
@pytest.mark.parametrize("count", [3, 60], ids=["listed", "too many to list"])
def test_one_lfs_command_fetches_every_pointer(repo, tmp_path, monkeypatch, count):
    git("lfs", "install", "--local")
    git("lfs", "track", "*.pt")
    files = {f"{'run' * 25}/a, b[{n}].pt": pickle.dumps(n) for n in range(count)}
    commit({".gitattributes": Path(".gitattributes").read_bytes(), **files})
    git("clone", "-q", repo.as_uri(), tmp_path / "clone")
    monkeypatch.chdir(tmp_path / "clone")
    assert len(check("--all").failed) == count

    (command,) = fetch_commands("--all")
    git("lfs", "install", "--local", "--skip-smudge")
    assert shell(command).code == 0
    assert check("--all").json["summary"]["passed"] == count


@needs_lfs
def test_a_pointer_that_is_only_staged_is_fetched(repo, tmp_path, monkeypatch):
    git("lfs", "install", "--local")
    git("lfs", "track", "*.pt")
    commit({".gitattributes": Path(".gitattributes").read_bytes(), "m.pt": pickle.dumps(1)})
    commit({"m.pt": pickle.dumps(2)})
    git("clone", "-q", repo.as_uri(), tmp_path / "clone")
    monkeypatch.chdir(tmp_path / "clone")
    git("reset", "--soft", "HEAD~")

    (command,) = fetch_commands("--staged")
    git("lfs", "install", "--local", "--skip-smudge")
    assert shell(command).code == 0
    assert check("--staged").json["summary"]["passed"] == 1


@needs_lfs
@pytest.mark.parametrize("scope", [["--all"], ["--from-ref", "HEAD~"]], ids=["disk", "range"])
def test_a_corrupt_object_is_set_aside_before_it_is_fetched(repo, tmp_path, monkeypatch, scope):
    git("lfs", "install", "--local")
    git("lfs", "track", "*.pt")
    commit({".gitattributes": Path(".gitattributes").read_bytes()})
    commit({"m.pt": pickle.dumps(1)})
    git("clone", "-q", repo.as_uri(), tmp_path / "clone")
    monkeypatch.chdir(tmp_path / "clone")
    git("lfs", "install", "--local", "--skip-smudge")
    git("lfs", "fetch")
    (stored,) = Path(".git/lfs/objects").glob("*/*/*")
    stored.unlink()  # It may be a hard link to the origin's.
    stored.write_bytes(bytes(len(pickle.dumps(1))))

    for command in fetch_commands(*scope):
        shell(command)
    assert check(*scope).json["summary"]["passed"] == 1


def test_one_command_fetches_all_that_a_partial_clone_lacks(repo, tmp_path, monkeypatch):
    commit({"README": "first"})
    commit({f"{number}.pt": pickle.dumps(number) for number in range(3)})
    git("config", "uploadpack.allowFilter", "true")
    git("config", "uploadpack.allowAnySHA1InWant", "true")
    git("clone", "-q", "--filter=blob:none", "--no-checkout", repo.as_uri(), tmp_path / "clone")
    monkeypatch.chdir(tmp_path / "clone")
    assert len(check("--from-ref", "HEAD~").failed) == 3

    (command,) = fetch_commands("--from-ref", "HEAD~")
    assert shell(command).code == 0
    assert check("--from-ref", "HEAD~").json["summary"]["passed"] == 3


def test_one_annex_command_names_every_file(repo):
    key = f"SHA256E-s5--{hashlib.sha256().hexdigest()}.pt"
    commit(dict.fromkeys(("a.pt", "b.pt"), f"/annex/objects/{key}\n"))
    (command,) = fetch_commands("--all")
    assert command.startswith("git annex get -- ") and "a.pt" in command and "b.pt" in command
