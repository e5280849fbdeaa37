import hashlib
import os
from pathlib import Path

import pytest

from picklegate.sources.hub_cache import leads_into_own_blobs
from tests.support import BAD, GOOD, check, picklegate, posix_only, write

pytestmark = posix_only
MODEL = "hub/models--org--name"
SNAPSHOT = f"{MODEL}/snapshots/{'c' * 40}"


def link(path, target):
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    os.symlink(os.path.relpath(target, os.path.dirname(path)), path)


def download(name, content, is_shared=False):
    digest = hashlib.sha256(content).hexdigest()
    blob = f"{MODEL}/blobs/{digest}"
    if is_shared:
        write(f"hub/blobs/{digest[:2]}/{digest}", content)
        link(blob, f"hub/blobs/{digest[:2]}/{digest}")
    else:
        write(blob, content)
    link(f"{SNAPSHOT}/{name}", blob)


@pytest.mark.parametrize("is_shared", [False, True])
@pytest.mark.parametrize("folder_name", ["hub", MODEL, SNAPSHOT])
def test_a_cache_is_reported_by_its_snapshots_names(folder_name, is_shared):
    download("training_args.bin", BAD, is_shared)
    download("unet/model.bin", GOOD, is_shared)
    outcome = check("--no-policy", folder_name)
    assert list(outcome.files) == [f"{SNAPSHOT}/training_args.bin", f"{SNAPSHOT}/unet/model.bin"]
    assert outcome.failed == [f"{SNAPSHOT}/training_args.bin"]
    inventory = picklegate("inspect", "--no-policy", folder_name).out
    assert "training_args.bin" in inventory and "blobs/" not in inventory


def test_a_blob_that_no_listed_link_stands_for_is_still_read():
    download("model.bin", BAD)
    assert len(check(f"{MODEL}/blobs").failed) == 1
    write(f"{MODEL}/blobs/{'0' * 64}", BAD)
    assert check(MODEL).failed == [f"{MODEL}/blobs/{'0' * 64}", f"{SNAPSHOT}/model.bin"]


@pytest.mark.parametrize(
    "target",
    ["secret", "hub/models--org--other/blobs/abc", "hub/blobs/notes", f"{MODEL}/refs/main"],
)
def test_a_link_to_anywhere_else_is_not_the_caches_own(target):
    write(target, "text")
    link(f"{SNAPSHOT}/model.bin", target)
    assert not leads_into_own_blobs(f"{SNAPSHOT}/model.bin")


@pytest.mark.parametrize("redirected", ["blobs", "blobs/abc"])
def test_blobs_that_lead_elsewhere_are_not_the_caches_own(redirected):
    write("elsewhere/blobs/abc", "text")
    link(f"{MODEL}/{redirected}", f"elsewhere/{redirected}")
    link(f"{SNAPSHOT}/model.bin", f"{MODEL}/blobs/abc")
    assert Path(f"{SNAPSHOT}/model.bin").read_text() == "text"
    assert not leads_into_own_blobs(f"{SNAPSHOT}/model.bin")
