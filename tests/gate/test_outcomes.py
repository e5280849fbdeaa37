"""What becomes of a file that is exempt, or whose content cannot be had."""

import gzip
import hashlib
import json
import os
import pickle
from collections import OrderedDict
from contextlib import redirect_stdout
from datetime import date, timedelta
from pathlib import Path

import pytest

from picklegate.cli import main
from tests.support import (
    BAD,
    GOOD,
    ROOT,
    call,
    check,
    commit,
    git,
    naming,
    pickled,
    policy,
    ref,
    stage,
    text,
    write,
    zipped,
)

CASES = ROOT / "tests/data/cases"
BASE = ("--base-policy", "../org.yaml")
POINTER = f"version https://git-lfs.github.com/spec/v1\noid sha256:{'1' * 64}\nsize 9\n"
EXCLUDE = "exclude: ['m.*']"
NO_PICKLE = "no-pickle: ['m.*']"
DENY = "deny: [os.system]"
STRICT = "strict: true"


def verdict(path, own, base, *options):
    """Sum up a file's result in a word."""
    policy(own)
    write("../org.yaml", base)
    outcome = check(path, *BASE, *options)
    file = outcome.files[path]
    if file["findings"]:
        return file["findings"][0]["rule"]
    if any(warning["path"] == path for warning in outcome.json["warnings"]):
        return "warned"
    return file["reason"].split()[0]


@pytest.mark.parametrize(
    ("path", "own", "base", "expected"),
    [
        ("m.pt", "", "", "content-missing"),
        ("m.pt", EXCLUDE, "", "excluded"),
        ("m.pt", EXCLUDE, DENY, "warned"),
        ("m.pt", EXCLUDE, NO_PICKLE, "content-missing"),
        ("m.pt", EXCLUDE, STRICT, "content-missing"),
        ("m.pt", "", f"{STRICT}\n{EXCLUDE}", "excluded"),
        ("m.png", "", "", "not"),  # "not read"
        ("m.png", "", STRICT, "not"),
        ("m.png", NO_PICKLE, NO_PICKLE, "not"),
        ("m.png", NO_PICKLE, STRICT, "content-missing"),
        ("m.png", "", f"{STRICT}\n{NO_PICKLE}", "content-missing"),
    ],
)
def test_missing_content(repo, path, own, base, expected):
    write(path, POINTER)
    assert verdict(path, own, base) == expected
    if expected == "content-missing":
        assert verdict(path, own, base, "--allow-missing") == "warned"


@pytest.mark.parametrize(
    ("path", "own", "base", "option", "expected"),
    [
        ("m.pt", EXCLUDE, DENY, "--fetch", "content-missing"),
        ("m.png", "", "", "--fetch", "not"),
        ("m.png", "", "", "--fetch-all", "content-missing"),
    ],
)
def test_content_that_the_remote_lacks(repo, path, own, base, option, expected):
    git("init", "-q", "--bare", "../remote.git")
    git("remote", "add", "origin", (repo.parent / "remote.git").as_uri())
    write(path, POINTER)
    assert verdict(path, own, base, option) == expected


def test_content_that_is_not_in_lfs_is_not_fetched():
    write("m.pt", POINTER)
    assert verdict("m.pt", "", "", "--fetch") == "content-missing"  # There is no repository.
    git("init", "-q")
    git("init", "-q", "--bare", "../remote.git")
    git("remote", "add", "origin", Path("../remote.git").resolve().as_uri())
    write("m.pt", f"/annex/objects/SHA256E-s9--{'1' * 64}.pt\n")
    outcome = check("m.pt", "--fetch")
    assert outcome.findings[0]["message"].endswith("git-annex pointer, and the content is not here")


@pytest.mark.parametrize(
    ("own", "base", "expected"),
    [
        ("", "", "unreadable"),
        (EXCLUDE, DENY, "excluded"),
        (EXCLUDE, NO_PICKLE, "unreadable"),
        (EXCLUDE, STRICT, "unreadable"),
    ],
)
def test_a_pointer_that_is_malformed(repo, own, base, expected):
    write("m.pt", POINTER.replace("size 9", "size nine"))
    assert verdict("m.pt", own, base) == expected


@pytest.mark.parametrize("content", [b"text", b"(lp0\r\n.", GOOD], ids=["text", "crlf", "pickle"])
def test_a_file_that_is_read_for_the_base_alone_keeps_its_exemption(content):
    write("m.pkl", content)
    write("../org.yaml", DENY)
    trust = json.dumps(
        {"trust": [{"path": "m.pkl", "sha256": hashlib.sha256(content).hexdigest()}]}
    )
    for own, reason in [(EXCLUDE, "excluded by {}"), (trust, "trusted by {}:1")]:
        policy(own)
        outcome = check("m.pkl", *BASE)
        assert outcome.files["m.pkl"]["reason"] == reason.format(".picklegate.yaml")
        assert outcome.json["warnings"] == []
    write("../org.yaml", EXCLUDE)
    assert check("m.pkl", *BASE).files["m.pkl"]["reason"] == "excluded by ../org.yaml"


def test_exclude_comes_before_trust():
    write("m.pkl", GOOD)
    write("../org.yaml", DENY)
    policy(f"{EXCLUDE}\ntrust: [{{path: m.pkl, sha256: '{hashlib.sha256(GOOD).hexdigest()}'}}]")
    assert check("m.pkl", *BASE).files["m.pkl"]["reason"] == "excluded by .picklegate.yaml"


def test_a_trusted_pointer_needs_no_content(repo):
    write("m.pt", POINTER)
    assert verdict("m.pt", f"trust: [{{path: m.pt, sha256: '{'1' * 64}'}}]", "") == "trusted"


def test_a_pickle_beside_data_that_is_not_opened_counts_as_not_read():
    write("m.zip", zipped({"a.pkl": GOOD, "b.h5": b"\x89HDF\r\n\x1a\n" + bytes(99)}))
    outcome = check("m.zip")
    summary = outcome.json["summary"]
    assert (outcome.code, summary["passed"], summary["not_read"]) == (0, 0, 1)
    assert "HDF5" in outcome.json["warnings"][0]["message"]


@pytest.mark.parametrize(
    ("path", "content", "is_quiet"),
    [
        ("m.zip", (CASES / "partly-read.zip").read_bytes(), False),
        ("m.pkl", b"Entry not found", False),
        ("firmware.bin", bytes(range(1, 256)) * 8, True),
    ],
    ids=["in part", "unknown", "firmware"],
)
def test_what_was_not_read_is_counted_as_such_and_does_not_fail(path, content, is_quiet):
    write(path, content)
    outcome = check(path)
    assert (outcome.code, outcome.json["summary"]["not_read"]) == (0, 1)
    assert outcome.files[path]["reason"].startswith("not read: ")
    assert (outcome.json["warnings"] == []) == is_quiet


def test_a_damaged_stream_is_unreadable_under_a_checkpoints_name():
    write("m.pkl.gz", gzip.compress(b"1 2 3\n" * 9000)[:-40])
    assert check("m.pkl.gz").verdicts == {("unreadable", None)}


def test_a_file_that_imports_only_with_crlf_fails_where_git_would_write_that(repo):
    honest = pickle.dumps(OrderedDict(a=1), 0)
    stage({"m.pkl": (CASES / "imports-after-crlf.pkl").read_bytes(), "honest.pkl": honest})
    assert check("--staged").code == 0
    stage({".gitattributes": "*.pkl eol=crlf"})
    outcome = check("--staged")
    assert outcome.failed == ["m.pkl"]
    assert all("once checked out" in finding["message"] for finding in outcome.findings)


def test_the_listed_globals_are_those_that_the_file_imports_by_name():
    fetched = call("builtins.getattr", ref("a.Colour"), text("RED"))
    computed = call("builtins.str", text("a")) + text("Net") + b"\x93"
    write("m.pkl", pickled(b"(", fetched, computed, b"t"))
    listed = check("m.pkl").files["m.pkl"]["globals"]
    assert listed == ["a.Colour", "builtins.getattr", "builtins.str"]


def test_a_trust_holds_through_its_last_day():
    write("m.pkl", BAD)
    for days, code in [(0, 0), (-1, 1)]:
        expires = date.today() + timedelta(days)
        sha256 = hashlib.sha256(BAD).hexdigest()
        policy(f"trust: [{{path: m.pkl, sha256: '{sha256}', expires: {expires}}}]")
        assert check("m.pkl").code == code


def entry(key, **fields):
    return {key: [{"global": "a.Net", **fields}]}


def trusting(**fields):
    return {"trust": [{"path": "m.pkl", "sha256": "1" * 64, **fields}]}


@pytest.mark.parametrize(
    ("strict", "loose"),
    [
        ({}, entry("allow")),
        (entry("allow", paths=["a/"]), entry("allow")),
        (entry("allow", paths=["a/"]), entry("allow", paths=["a/", "b/"])),
        (entry("allow", paths=["a/"]), entry("allow", paths=["a/"], reason="ours")),
        (entry("allow", expires="2098-01-01"), entry("allow", expires="2099-01-01")),
        (entry("deny"), entry("deny", paths=["a/"])),
        (entry("deny"), entry("deny", expires="2099-01-01")),
        ({"deny": ["a.Net", "a.Other"]}, {"deny": ["a.Other"]}),
        ({}, trusting()),
        (trusting(expires="2099-01-01"), trusting()),
        ({"exclude": ["a/", "!a/x"]}, {"exclude": ["a/"]}),
        ({"no-pickle": ["a/", "b/"]}, {"no-pickle": ["a/"]}),
        ({}, {"limits": {"depth": 9}}),
    ],
)
def test_a_change_is_reported_one_way_and_rechecks_the_other(repo, strict, loose):
    def kinds_after(settings):
        stage({".picklegate.yaml": json.dumps(settings)})
        kinds = {warning["kind"] for warning in check("--staged").json["warnings"]}
        commit()
        return kinds

    commit({".picklegate.yaml": json.dumps(strict)})
    assert kinds_after(loose) == {"policy-widened"}
    assert kinds_after(strict) == {"scope"}


def test_a_new_order_of_patterns_rechecks_if_one_is_a_negation(repo):
    commit({"x.pkl": naming("a.Net"), ".picklegate.yaml": "exclude: ['!x.pkl', '*.pkl']"})
    stage({".picklegate.yaml": "exclude: ['*.pkl', '!x.pkl']"})
    assert check("--staged").failed == ["x.pkl"]


def test_mending_a_broken_policy_rechecks(repo):
    commit({"m.pkl": BAD, ".picklegate.yaml": "alow: []"})
    stage({".picklegate.yaml": "version: 1"})
    assert check("--staged").failed == ["m.pkl"]


def test_a_report_can_go_to_a_device_that_only_claims_to_be_a_terminal(monkeypatch):
    write("m.pkl", BAD)
    with open(os.devnull, "w") as device, redirect_stdout(device):
        monkeypatch.setattr(device, "isatty", lambda: True)  # as NUL does on Windows
        assert main(["check", "m.pkl"]) == 1
