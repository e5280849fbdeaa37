"""What Windows, macOS and shallow checkouts bring, as far as git's settings can show it."""

import os
import stat
import sys
from pathlib import Path
from types import SimpleNamespace

import pytest

from picklegate.sources import disk
from picklegate.sources.git import Repository
from picklegate.sources.view import DiskView, GitView
from tests.support import BAD, GOOD, check, commit, git, picklegate, posix_only, stage, write


@pytest.mark.parametrize("is_strict", [False, True], ids=["posix", "as on Windows"])
def test_a_byte_in_the_configuration_that_is_not_utf_8(repo, monkeypatch, is_strict):
    stage({"bad.pkl": BAD, "good.pkl": GOOD})
    with open(".git/config", "ab") as config:
        config.write(b'[user]\nname = Ren\xe9\n[branch "caf\xe9"]\nremote = origin\n')
    if is_strict:

        def fsdecode(name):
            name = os.fspath(name)
            return name if isinstance(name, str) else name.decode("utf-8", "surrogatepass")

        monkeypatch.setattr(os, "fsdecode", fsdecode)
    monkeypatch.setenv("GIT_INDEX_FILE", ".git/index")
    assert picklegate("hook", "--format", "json", "bad.pkl", "good.pkl").failed == ["bad.pkl"]


@posix_only
def test_such_a_byte_in_a_filters_name(repo):
    stage({"bad.pkl": BAD})
    with open(".git/config", "ab") as config:
        config.write(b'[filter "caf\xe9"]\nclean = cat\n')
    assert check("--staged").failed == ["bad.pkl"]


@posix_only
@pytest.mark.parametrize("rules", ["allow: []", "no-pickle: [release/]"])
def test_links_that_are_checked_out_as_files_get_the_same_verdict(repo, monkeypatch, rules):
    stage({"runs/7.pt": GOOD, "release/notes.txt": "text", ".picklegate.yaml": rules})
    os.symlink("../runs/7.pt", "release/best.pt")
    os.symlink("runs/7.pt", "latest.pkl")
    git("add", "-A")
    commit()
    with_links = check("--all")
    git("clone", "-q", "-c", "core.symlinks=false", ".", "../plain")
    monkeypatch.chdir("../plain")
    assert Path("latest.pkl").read_text() == "runs/7.pt"
    as_files = check("--all")
    assert as_files.findings == with_links.findings
    assert as_files.json["summary"] == with_links.json["summary"]
    for scope in ("--all", ".", "latest.pkl"):
        assert check(scope).json["warnings"] == []

    write("latest.pkl", BAD)  # git goes on calling it a link
    assert "latest.pkl" in check("--all").failed
    git("add", "latest.pkl")
    assert "latest.pkl" in check("--staged").failed


@posix_only
def test_a_named_link_is_followed_where_it_is_checked_out_as_a_file(repo, monkeypatch):
    stage({"runs/7.pt": BAD})
    os.symlink("runs/7.pt", "latest.pt")
    os.symlink("latest.pt", "best.pt")
    os.symlink("gone.pt", "dangling.pt")
    git("add", "-A")
    commit()
    names = ["latest.pt", "best.pt", "dangling.pt"]
    with_links = check(*names)
    git("clone", "-q", "-c", "core.symlinks=false", ".", "../plain")
    monkeypatch.chdir("../plain")
    assert check(*names).failed == with_links.failed == ["best.pt", "latest.pt"]


def test_a_walk_does_not_enter_a_junction(monkeypatch):
    write("models/linked/m.pkl", GOOD)
    lstat = os.lstat

    def as_on_windows(location):
        if os.path.basename(location) == "linked":
            return SimpleNamespace(st_mode=stat.S_IFDIR, st_reparse_tag=0xA0000003)
        return lstat(location)

    monkeypatch.setattr(os, "lstat", as_on_windows)
    assert list(disk.walk("models")) == [os.path.join("models", "linked")]


def test_whether_two_paths_are_one_file_is_asked_of_the_file_system():
    write("a.pkl", GOOD)
    write("copy.pkl", GOOD)
    os.link("a.pkl", "b.pkl")
    assert disk.is_same_file("a.pkl", "b.pkl")
    assert disk.is_same_file("a.pkl", "A.pkl") == os.path.exists("A.pkl")
    assert not disk.is_same_file("a.pkl", "copy.pkl")
    assert not disk.is_same_file("absent.pkl", "absent.pkl")


# A link under the other spelling stands for a file system that ignores the difference.
linux_only = pytest.mark.skipif(sys.platform != "linux", reason="needs names that differ in case")


@linux_only
def test_a_root_that_is_spelled_otherwise_than_gits(repo):
    os.symlink("work", "../WORK")
    assert disk.relative_path(str(repo.parent / "WORK/a/m.pkl"), str(repo)) == "a/m.pkl"


@linux_only
@pytest.mark.parametrize(("gits", "typed"), [("Models", "models"), ("caf\xe9", "cafe\u0301")])
def test_a_folder_that_is_spelled_otherwise_than_gits(repo, gits, typed):
    stage({f"{gits}/sub/m.pkl": GOOD})
    view = DiskView(str(repo), GitView(Repository.find()))
    write(f"{typed}/sub/m.pkl", GOOD)
    assert view.as_tracked(f"{typed}/sub/m.pkl") == f"{typed}/sub/m.pkl"  # another file

    os.rename(typed, "../elsewhere")
    os.symlink(gits, typed)
    assert view.as_tracked(f"{typed}/sub/m.pkl") == f"{gits}/sub/m.pkl"
    assert view.as_tracked(f"{typed}/sub/new.pkl") == f"{gits}/sub/new.pkl"
    assert view.find_tracked([f"{typed}/sub/m.pkl", "new.pkl"]) == [f"{typed}/sub/m.pkl"]


def test_nothing_is_tracked_outside_a_repository(folder):
    write("m.pkl", GOOD)
    assert DiskView(str(folder)).find_tracked(["m.pkl"]) == []


@pytest.mark.parametrize("has_merged_main", [False, True])
def test_a_shallow_clone_is_deepened_to_the_real_merge_base(repo, monkeypatch, has_merged_main):
    for _ in range(50):
        commit()
    git("branch", "topic")
    for _ in range(12):
        commit()
    git("checkout", "-q", "topic")
    commit({"README": "text"})
    if has_merged_main:
        git("merge", "-q", "--no-edit", "main~2")
    topic = git("rev-parse", "HEAD")
    git("checkout", "-q", "main")
    main = commit()
    real_base = git("merge-base", main, topic)

    git("clone", "-q", "--depth=1", repo.as_uri(), "../shallow")
    monkeypatch.chdir("../shallow")
    git("fetch", "-q", "--depth=1", "origin", topic)
    Repository.find().go_online(None).deepen_to_merge_base(topic, main)
    assert git("merge-base", main, topic) == real_base
    assert git("rev-parse", "--is-shallow-repository") == "true"
