"""Whether what stands behind a Git LFS pointer is the pointer's content."""

import hashlib
import json
import os
import random
from pathlib import Path

import pytest

from picklegate.sources import disk
from tests.support import BAD, check, commit, git, picklegate, stage, torch_zip, write

MISSING = {("content-missing", None)}
DANGEROUS = {("dangerous", "os.system")}
NOISE = random.Random(0).randbytes(1 << 16)
LARGE = 33 << 20
LOGIN_PAGE = b"<!DOCTYPE html><title>Sign in</title>".ljust(70_000)
HEADER = json.dumps({"w": {"dtype": "U8", "shape": [0], "data_offsets": [0, 0]}}).encode()
ORDINARY = {
    "model.safetensors": len(HEADER).to_bytes(8, "little") + HEADER,
    "model.gguf": b"GGUF\x03\0\0\0",
    "model.onnx": b"\x08\x07\x12\x07pytorch",
    "flax_model.msgpack": b"\x82\xa6params",
    "scan.png": b"\x89PNG\r\n\x1a\n",
    "photo": b"\xff\xd8\xff\xe0",
    "train.parquet": b"PAR1",
    "train.csv": b"id,name\n" + "1,é\n".encode() * 500,
    "train.jsonl": b'{"id": 1}\n' * 500,
}


def pointer_to(content):
    oid = hashlib.sha256(content).hexdigest()
    return f"version https://git-lfs.github.com/spec/v1\noid sha256:{oid}\nsize {len(content)}\n"


def store(content, stored=None, git_folder=".git"):
    """Put an object in the local store, and return its pointer."""
    oid = hashlib.sha256(content).hexdigest()
    write(Path(git_folder, "lfs/objects", oid[:2], oid[2:4], oid), stored or content)
    return pointer_to(content)


@pytest.mark.parametrize("size", [1_000, 100_000, 1_000_000])
@pytest.mark.parametrize("page", [LOGIN_PAGE, b'{"error": "sign in"}'.ljust(70_000)], ids=len)
def test_a_login_page_without_a_length_is_no_content(remote, page, size):
    remote.page = page
    stage({name: remote.add(BAD.ljust(size)) for name in ("m.pt", "weights", "data.json")})
    write("../org.yaml", "strict: true")
    for options in ([], ["--base-policy", "../org.yaml"]):
        outcome = check("--staged", "--fetch-all", *options)
        assert (outcome.verdicts, len(outcome.failed)) == (MISSING, 3)


@pytest.mark.parametrize("honours_range", [True, False])
@pytest.mark.parametrize("start", [b"", LOGIN_PAGE], ids=["zeros", "page"])
def test_unrecognised_content_from_a_server_must_have_its_hash(remote, start, honours_range):
    remote.honours_range = honours_range
    content = torch_zip(BAD, [NOISE] * 10)
    stage({"m.pt": remote.add(content, served=start.ljust(len(content), b"\0"))})
    stage({"table.dat": remote.add(b"\0" + NOISE * 10)})
    outcome = check("--staged", "--fetch")
    assert (outcome.failed, outcome.verdicts) == (["m.pt"], MISSING)
    assert "hash" in outcome.findings[0]["message"]
    assert outcome.files["table.dat"]["reason"] == "holds no pickle"


def test_ordinary_large_files_are_not_downloaded_whole(remote):
    stage({name: remote.add(start + NOISE * 20) for name, start in ORDINARY.items()})
    outcome = check("--staged", "--fetch-all")
    assert [file["reason"] for file in outcome.files.values()] == ["holds no pickle"] * 9
    assert remote.bytes_sent < 9 * 70_000


@pytest.mark.parametrize("name", ["m.pt", "weights", "model.safetensors", "train.csv"])
def test_a_large_local_object_of_zeros_is_missing(repo, name):
    stage({name: store(BAD.ljust(LARGE), stored=bytes(LARGE))})
    outcome = check("--staged")
    if name in ORDINARY:  # Under such a name, content that is not here never fails.
        assert outcome.json["summary"]["not_read"] == 1
    else:
        assert outcome.verdicts == MISSING
    assert "corrupt" in outcome.out
    inspected = picklegate("inspect", name)
    assert "corrupt" in inspected.out + inspected.err


def test_a_large_local_object_is_hashed_only_if_it_is_not_recognised(repo, monkeypatch):
    monkeypatch.setattr("picklegate.sources.pointers._ALWAYS_HASHED", len(NOISE))
    stage({name: store(start + NOISE) for name, start in ORDINARY.items()})
    stage({"m.pt": store(torch_zip(BAD, [NOISE])), "table.dat": store(b"\0" + NOISE)})
    hashed_sizes = set()

    def hash_of(chunks, algorithm):
        content = b"".join(chunks)
        hashed_sizes.add(len(content))
        return hashlib.new(algorithm, content).hexdigest()

    monkeypatch.setattr(disk, "hash_of", hash_of)
    outcome = check("--staged")
    assert (outcome.failed, outcome.json["summary"]["not_read"]) == (["m.pt"], 0)
    assert hashed_sizes == {1 + len(NOISE)}


def test_a_pointer_of_size_0_is_an_empty_file(remote):
    stage({"empty.dat": pointer_to(b"")})
    for options in ([], ["--fetch"]):
        outcome = check("--staged", *options)
        assert (outcome.code, outcome.files["empty.dat"]["reason"]) == (0, "holds no pickle")
    assert remote.requests == []


@pytest.mark.parametrize("how", ["shared", "relative", "variable"])
def test_objects_in_an_alternates_store_are_found(repo, monkeypatch, how):
    commit({"m.pt": store(BAD)})
    git("clone", "-q", "--shared", ".", "../clone")
    monkeypatch.chdir("../clone")
    if how == "relative":
        write(".git/objects/info/alternates", "# borrowed\n../../../work/.git/objects\n")
    elif how == "variable":
        os.unlink(".git/objects/info/alternates")
        monkeypatch.setenv("GIT_ALTERNATE_OBJECT_DIRECTORIES", str(repo / ".git/objects"))
    assert check("--all").verdicts == DANGEROUS
    assert not os.path.exists(".git/lfs")
