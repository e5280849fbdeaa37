"""The `weights-only` key in the gate. tests/core/weights_only has the rule itself."""

import hashlib
import json
import os

import pytest

from tests.support import check, commit, git, policy, posix_only, sample, stage, write

BASE = ("--base-policy", "../org.yaml")
KEY = "weights-only: [release/]"
ALLOW = "allow: [argparse.Namespace]"
PLAIN = sample("torch/state_dict.pt")
WITH_NAMESPACE = sample("torch/checkpoint_namespace.pth.tar")
POINTER = f"version https://git-lfs.github.com/spec/v1\noid sha256:{'0' * 64}\nsize 9\n"


def rules(*arguments):
    return {rule for rule, _ in check(*arguments).verdicts}


def exemptions(path, content):
    trust = {"path": path, "sha256": hashlib.sha256(content).hexdigest()}
    return [{"exclude": [path]}, {"trust": [trust]}]


def test_it_fails_only_torch_files_on_its_paths():
    write("release/plain.pt", PLAIN)
    write("release/args.pt", WITH_NAMESPACE)
    write("release/other.pkl", b"\x80\x04K\x01.")
    write("runs/args.pt", WITH_NAMESPACE)
    policy(ALLOW)
    assert check(".").code == 0
    policy(f"{ALLOW}\n{KEY}")
    assert (check(".").failed, rules(".")) == (["release/args.pt"], {"weights-only"})


@pytest.mark.parametrize("exemption", exemptions("release/m.pt", WITH_NAMESPACE))
def test_an_exemption_lifts_its_own_policys_key_and_never_the_bases(exemption):
    write("release/m.pt", WITH_NAMESPACE)
    both = json.dumps({"weights-only": ["release/"], **exemption})
    policy(both)
    assert check("release").code == 0
    write("../org.yaml", KEY)
    assert rules("release", *BASE) == {"weights-only"}
    write("../org.yaml", both)
    assert check("release", *BASE).code == 0


def test_no_pickle_says_all_that_there_is_to_say():
    write("release/m.pt", WITH_NAMESPACE)
    policy("no-pickle: [release/]")
    write("../org.yaml", KEY)
    assert rules("release", *BASE) == {"pickle-forbidden"}


def test_what_cannot_be_read_fails_the_bases_key_though_it_is_excluded(repo):
    stage({"release/absent.pt": POINTER, "release/photo.png": POINTER})
    stage({"release/cut.pt": PLAIN[: len(PLAIN) // 2]})
    stage({"release/corrupt.pt": POINTER.replace("size 9", "size nine")})
    policy("exclude: [release/]")
    assert check("release").code == 0
    write("../org.yaml", KEY)
    failed = ["release/absent.pt", "release/corrupt.pt", "release/cut.pt"]
    assert check("release", *BASE).failed == failed
    write("../org.yaml", f"{KEY}\nstrict: true")
    assert check("release", *BASE).failed == [*failed, "release/photo.png"]


def test_adding_the_key_rechecks_and_removing_it_is_reported(repo):
    commit({"release/m.pt": WITH_NAMESPACE})
    stage({".picklegate.yaml": KEY})
    assert check("--staged").failed == ["release/m.pt"]
    commit()
    stage({".picklegate.yaml": "version: 1"})
    outcome = check("--staged")
    (warning,) = outcome.json["warnings"]
    assert warning["kind"] == "policy-widened"
    assert warning["message"].endswith("`weights_only=True` to work in release/")
    assert list(outcome.files) == [".picklegate.yaml"]


@posix_only
def test_a_link_brings_a_file_under_the_key(repo):
    commit({"runs/m.pt": WITH_NAMESPACE, ".picklegate.yaml": f"{ALLOW}\n{KEY}"})
    os.mkdir("release")
    os.symlink("../runs/m.pt", "release/m.pt")
    git("add", "release")
    assert (check("--staged").failed, rules("--staged")) == (["release/m.pt"], {"weights-only"})
