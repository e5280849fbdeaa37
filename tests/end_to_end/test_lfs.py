import base64
import hashlib
import os
import random
import shutil
import subprocess
from pathlib import Path
from types import SimpleNamespace

import pytest

from tests.support import (
    BAD,
    COMMAND,
    GOOD,
    check,
    commit,
    git,
    needs_lfs,
    picklegate,
    policy,
    posix_only,
    run,
    sample,
    shell,
    stage,
    torch_zip,
    write,
)

MISSING = {("content-missing", None)}
DANGEROUS = {("dangerous", "os.system")}
TOKEN = "Basic " + base64.b64encode(b"x-access-token:s3cret").decode()
NOISE = random.Random(0).randbytes(1 << 16)


@needs_lfs
@pytest.mark.parametrize("storage", ["lfs", "elsewhere", "~/taken-literally"])
def test_a_pointer_resolves_to_the_local_object(repo, storage):
    git("lfs", "install", "--local")
    git("lfs", "track", "*.pt")
    git("config", "lfs.storage", storage)
    stage({"bad.pt": BAD, "good.pt": GOOD})
    assert git("show", ":bad.pt").startswith("version ")
    assert check("--staged").verdicts == DANGEROUS
    picklegate("trust", "bad.pt", "--reason", "ok")
    git("add", ".picklegate.yaml")
    oid = hashlib.sha256(GOOD).hexdigest()
    stored = Path(".git", storage, "objects", oid[:2], oid[2:4], oid)
    stored.unlink()
    stored.write_bytes(bytes(len(GOOD)))
    assert "corrupt" in check("--staged").findings[0]["message"]
    shutil.rmtree(stored.parents[2], ignore_errors=True)
    assert check("--staged").failed == ["good.pt"]


@needs_lfs
def test_a_missing_object_fails_with_the_command_that_fetches_it(remote):
    commit(
        {"a, b[1].pt": remote.add(GOOD), "photo.JPG": remote.add(b"x"), "skip.pt": remote.add(b"y")}
    )
    policy("exclude: [skip.pt]")
    outcome = check("--all")
    assert (outcome.failed, outcome.json["summary"]["not_read"]) == (["a, b[1].pt"], 1)
    lenient = check("--all", "--allow-missing")
    assert lenient.code == 0 and "content-missing" in [w["kind"] for w in lenient.json["warnings"]]
    assert remote.requests == []
    assert shell(outcome.findings[0]["fixes"][0]["command"]).code == 0
    assert check("--all").files["a, b[1].pt"]["status"] == "pass"


def test_missing_objects_cost_no_git_process_each(remote, tmp_path):
    def processes(count):
        commit({f"{count}/{number}.pt": remote.add(bytes(number + 1)) for number in range(count)})
        trace = tmp_path / f"trace{count}"
        assert (
            run(*COMMAND, "check", "--from-ref", "HEAD~", env={"GIT_TRACE": str(trace)}).code == 1
        )
        return trace.read_text().count("built-in: git")

    commit()
    assert processes(1) == processes(30)


def test_a_lax_or_malformed_pointer_is_never_taken_for_text(remote):
    pointer = remote.add(BAD)
    for lax in (
        pointer.replace("\n", "\r\n"),
        "\n  " + pointer.strip(),
        pointer.replace("size ", "size +"),
    ):
        write("m.pt", lax)
        assert check("m.pt", "--fetch").verdicts == DANGEROUS
    for odd in (
        pointer.ljust(2000) + "x",
        pointer + "extra 1\n",
        f"ext-0-x sha256:{'0' * 64}\n{pointer}",
    ):
        write("m.pt", odd)
        assert check("m.pt").verdicts == {("unreadable", None)}


@posix_only
def test_git_annex_links_and_pointer_files(repo):
    key = f"SHA256E-s{len(BAD)}--{hashlib.sha256(BAD).hexdigest()}.pt"
    target = f".git/annex/objects/Ab/cd/{key}/{key}"
    os.symlink(target, "locked.pt")
    stage({"unlocked.pt": f"/annex/objects/{key}\n"})
    git("add", "locked.pt")
    for expected in (MISSING, DANGEROUS):
        for scope in ("--staged", "--all", "."):
            assert (check(scope).verdicts, len(check(scope).failed)) == (expected, 2)
        write(target, BAD)


def test_fetching_reads_only_the_directory_and_the_pickles(remote):
    stage({"big.pt": remote.add(torch_zip(BAD, [NOISE] * 500))})
    assert check("--staged", "--fetch").verdicts == DANGEROUS
    assert remote.bytes_sent < 200_000


def test_fetch_all_reads_pointers_of_any_suffix(remote):
    stage({f"{number}.png": remote.add(BAD + bytes(number)) for number in range(120)})
    assert (check("--staged", "--fetch").code, remote.requests) == (0, [])
    assert len(check("--staged", "--fetch-all").failed) == 120
    assert [method for method, _ in remote.requests].count("POST") == 2


def test_without_ranges_it_streams_stops_early_and_checks_the_hash(remote):
    remote.honours_range = False
    stage({"video": remote.add(b"\0\0\0\x18ftypmp42" + NOISE * 1000)})
    assert check("--staged", "--fetch").files["video"]["reason"] == "holds no pickle"
    assert remote.bytes_sent < len(NOISE) * 500
    stage({"big.pt": remote.add(torch_zip(BAD, [NOISE] * 10))})
    assert check("big.pt", "--fetch").verdicts == DANGEROUS
    swapped = remote.add(BAD.ljust(100) + NOISE * 10, served=GOOD.ljust(100) + NOISE * 10)
    write("swapped.pt", swapped)
    assert "hash" in check("swapped.pt", "--fetch").findings[0]["message"]


def test_a_failed_fetch_is_never_a_pass(remote):
    stage(
        {
            "absent.pt": remote.add(b"gone"),
            "swapped.pt": remote.add(BAD, served=GOOD.ljust(len(BAD))),
        }
    )
    stage({"short.pt": remote.add(GOOD + NOISE * 9, served=GOOD)})
    del remote.objects[hashlib.sha256(b"gone").hexdigest()]
    outcome = check("--staged", "--fetch")
    assert (outcome.verdicts, len(outcome.failed)) == (MISSING, 3)


def test_retries_are_bounded_and_obey_retry_after(remote, monkeypatch):
    waits = []
    monkeypatch.setattr("picklegate.sources.lfs_api.time", SimpleNamespace(sleep=waits.append))
    stage({"m.pt": remote.add(GOOD)})
    remote.failures = [(429, {"Retry-After": "7"}), (503, {})]
    assert (check("--staged", "--fetch").code, waits[0]) == (0, 7)
    remote.failures = [(503, {})] * 10
    assert check("--staged", "--fetch").verdicts == MISSING and remote.failures


def test_a_token_stays_on_its_own_host_and_out_of_the_log(remote, other_server, monkeypatch):
    monkeypatch.setenv("PICKLEGATE_TOKEN", "s3cret")
    stage({"m.pt": remote.add(BAD)})
    other_server.add(BAD)
    remote.authorization, remote.redirect_to = TOKEN, other_server.url
    assert check("--staged", "--fetch").verdicts == DANGEROUS
    assert other_server.requests == [("GET", None)]
    remote.authorization = "another"
    outcome = check("--staged", "--fetch")
    assert outcome.verdicts == MISSING and len(remote.requests) < 12
    assert not any(secret in outcome.out + outcome.err for secret in ("s3cret", TOKEN[6:]))


@pytest.mark.parametrize("is_same_origin", [True, False])
@pytest.mark.parametrize("how", ["token", "extraheader", "helper"])
def test_a_download_gets_the_credentials_only_at_the_servers_own_origin(
    remote, other_server, monkeypatch, how, is_same_origin
):
    if how == "token":
        monkeypatch.setenv("PICKLEGATE_TOKEN", "s3cret")
    elif how == "extraheader":
        git("config", f"http.{remote.url}/.extraheader", f"AUTHORIZATION: {TOKEN}")
    else:
        helper = "!f() { echo username=x-access-token; echo password=s3cret; }; f"
        git("config", f"credential.{remote.url}.helper", helper)
    remote.authorization = TOKEN
    store = remote if is_same_origin else other_server
    remote.url = store.url  # the address that the batch API gives for a download
    store.add(BAD)
    stage({"m.pt": remote.add(BAD)})
    assert check("--staged", "--fetch").verdicts == DANGEROUS
    downloads = {given for method, given in store.requests if method == "GET"}
    assert downloads == {TOKEN if is_same_origin else None}


def test_a_redirect_to_a_local_file_is_not_followed(remote):
    stage({"m.pt": remote.add(GOOD)})
    remote.redirect_to = Path.cwd().as_uri()
    assert check("--staged", "--fetch").verdicts == MISSING


@pytest.mark.parametrize("how", ["extraheader", "helper", "url"])
def test_gits_own_credentials_are_used(remote, how):
    remote.authorization = TOKEN
    if how == "extraheader":
        git("config", f"http.{remote.url}/.extraheader", f"AUTHORIZATION: {TOKEN}")
    elif how == "helper":
        git(
            "config",
            "credential.helper",
            "!f() { echo username=x-access-token; echo password=s3cret; }; f",
        )
    else:
        git(
            "remote",
            "set-url",
            "origin",
            remote.url.replace("//", "//x-access-token:s3cret@") + "/r",
        )
    stage({"m.pt": remote.add(BAD)})
    assert check("--staged", "--fetch").verdicts == DANGEROUS


def test_a_changed_lfsconfig_redirects_nothing(remote, other_server, monkeypatch):
    monkeypatch.setenv("PICKLEGATE_TOKEN", "s3cret")
    base = commit()
    other_server.add(BAD)
    commit({".lfsconfig": f"[lfs]\nurl = {other_server.url}\n", "m.pt": remote.add(BAD)})
    for scope in (["--from-ref", base], ["--all"]):
        assert check(*scope, "--fetch").verdicts == DANGEROUS
    assert other_server.requests == []
    # Once it is in the base it is the project's own setting, but it still gets no token.
    stage({"next.pt": other_server.add(GOOD)})
    assert check("--staged", "--fetch").code == 0
    assert {authorization for _, authorization in other_server.requests} == {None}


@needs_lfs
@pytest.mark.parametrize("on_disk", [True, False])
def test_git_lfs_is_the_fallback_where_only_it_gets_in(remote, other_server, monkeypatch, on_disk):
    remote.only_git_lfs = True
    monkeypatch.setenv("GIT_LFS_SKIP_SMUDGE", "1")
    stage(
        {
            ".lfsconfig": f"[lfs]\nurl = {other_server.url}\nfetchexclude = *\n",
            "m.pt": remote.add(BAD),
        }
    )
    if not on_disk:
        os.unlink(".lfsconfig")
    assert check("--staged", "--fetch").verdicts == DANGEROUS
    assert other_server.requests == [] and not os.path.exists(".git/hooks/pre-push")


@needs_lfs
def test_a_remote_on_disk_is_read_through_git_lfs(repo, monkeypatch):
    git("lfs", "install", "--local")
    git("lfs", "track", "*.pt")
    commit({"bad.pt": BAD})
    git("clone", "-q", repo.as_uri(), "../clone")
    monkeypatch.chdir("../clone")
    git("remote", "set-url", "origin", "../work")
    assert check("--all").verdicts == MISSING
    assert check("--all", "--fetch").verdicts == DANGEROUS


def test_a_failed_fetch_does_not_get_past_a_base_policy(remote):
    write("../org.yaml", "deny: [os.system]")
    stage({"m.pt": remote.add(BAD), ".picklegate.yaml": "exclude: [m.pt]"})
    remote.objects.clear()
    assert check("--staged", "--fetch", "--base-policy", "../org.yaml").verdicts == MISSING


@posix_only
def test_fetching_and_converting_show_progress_on_a_terminal_only(remote):
    stage({"m.pt": remote.add(GOOD)})
    write("local.pt", sample("torch/state_dict.pt"))
    for arguments in (["check", "--staged", "--fetch"], ["convert", "local.pt", "--force"]):
        assert run(*COMMAND, *arguments).err == ""
        screen, terminal = os.openpty()
        subprocess.run(
            [*COMMAND, *arguments], stdout=subprocess.DEVNULL, stderr=terminal, check=True
        )
        os.write(terminal, b".")
        assert b"B/s" in os.read(screen, 4096)
        os.close(screen)
        os.close(terminal)


def test_with_no_server_to_ask_it_says_how_to_name_one(repo, server):
    stage({"m.pt": server.add(GOOD)})
    assert "add a remote, or set `lfs.url`" in check("--staged", "--fetch").findings[0]["message"]


def test_an_address_that_parsers_disagree_on_gets_no_token(remote, other_server, monkeypatch):
    monkeypatch.setenv("PICKLEGATE_TOKEN", "s3cret")
    git("config", "lfs.url", other_server.url + "\\@" + remote.url.removeprefix("http://"))
    stage({"m.pt": other_server.add(GOOD)})
    outcome = check("--staged", "--fetch")
    assert (other_server.requests, outcome.verdicts) == ([], MISSING)
