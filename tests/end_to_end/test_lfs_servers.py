"""`--fetch` against servers that are hard to reach, slow, or say no."""

import base64
import gc
import hashlib
import os
import random
import shutil
import signal
import socket
import ssl
import subprocess
import sys
import time
from email.utils import formatdate
from pathlib import Path

import pytest
import trustme

from tests.end_to_end.lfs_server import Server
from tests.support import (
    BAD,
    COMMAND,
    GOOD,
    check,
    commit,
    git,
    needs_lfs,
    posix_only,
    stage,
    torch_zip,
    write,
    zipped,
)

DANGEROUS = {("dangerous", "os.system")}
NOISE = random.Random(0).randbytes(100_000)
AGENT = """
import json, shutil, sys
for request in map(json.loads, sys.stdin):
    answer = {}
    if request["event"] == "download":
        copy = shutil.copy(sys.argv[1], sys.argv[1] + ".copy")
        answer = {"event": "complete", "oid": request["oid"], "path": copy}
    print(json.dumps(answer), flush=True)
"""
either_client = pytest.mark.parametrize(
    "only_git_lfs", [False, pytest.param(True, marks=needs_lfs)], ids=["ranges", "git-lfs"]
)


def basic(login):
    return "Basic " + base64.b64encode(login.encode()).decode()


def fetched():
    return check("--staged", "--fetch")


@pytest.fixture
def short_deadline(monkeypatch):
    monkeypatch.setattr("picklegate.sources.network.SECONDS", 2)


@pytest.fixture
def no_git_lfs(tmp_path, monkeypatch):
    (tmp_path / "bin").mkdir()
    (tmp_path / "bin/git").symlink_to(shutil.which("git"))
    monkeypatch.setenv("PATH", str(tmp_path / "bin"))


@needs_lfs
def test_a_proxy_in_gits_configuration(remote, other_server, monkeypatch):
    monkeypatch.setenv("no_proxy", "")
    monkeypatch.setenv("NO_PROXY", "")
    other_server.url, proxy = "http://lfs.invalid", other_server.url
    git("config", "lfs.url", other_server.url)
    git("config", "http.proxy", proxy)
    stage({"m.pt": other_server.add(BAD)})
    assert fetched().verdicts == DANGEROUS


def test_a_proxy_in_the_environment_still_gets_ranges(remote, other_server, monkeypatch):
    monkeypatch.setenv("no_proxy", "")
    monkeypatch.setenv("http_proxy", other_server.url.replace("//", "//me:p%40ss@"))
    other_server.needed_headers = {"Proxy-Authorization": basic("me:p@ss")}
    stage({"m.pt": other_server.add(torch_zip(BAD, [NOISE] * 20))})
    assert (fetched().verdicts, remote.requests) == (DANGEROUS, [])
    assert other_server.bytes_sent < 200_000


@needs_lfs
def test_a_private_certificate_authority(repo, tmp_path):
    authority, tls = trustme.CA(), ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    authority.issue_cert("127.0.0.1").configure_cert(tls)
    authority.cert_pem.write_to_path(tmp_path / "ca.pem")
    git("config", "lfs.transfer.maxretries", "1")
    with Server(tls) as server:
        git("config", "lfs.url", server.url)
        stage({"m.pt": server.add(BAD)})
        assert "certificate" in fetched().findings[0]["message"]
        git("config", "http.sslCAInfo", tmp_path / "ca.pem")
        assert fetched().verdicts == DANGEROUS


@needs_lfs
def test_several_extra_headers_and_one_batch_for_all_objects(remote):
    remote.needed_headers = {"X-Client": "a", "X-Secret": "b"}
    for name, value in remote.needed_headers.items():
        git("config", "--add", "http.extraHeader", f"{name}: {value}")
    stage({f"{number}, [x].pt": remote.add(BAD + b" " * number) for number in range(20)})
    outcome = fetched()
    assert (outcome.verdicts, len(outcome.failed)) == (DANGEROUS, 20)
    assert [method for method, _ in remote.requests].count("POST") == 2


def test_instead_of_applies_to_the_lfs_url(remote, other_server):
    git("config", "lfs.url", f"{remote.url}/lfs")
    git("config", f"url.{other_server.url}/.insteadOf", f"{remote.url}/")
    stage({"m.pt": other_server.add(BAD)})
    assert (fetched().verdicts, remote.requests) == (DANGEROUS, [])


@needs_lfs
def test_a_transfer_agent(remote, tmp_path):
    write(tmp_path / "agent.py", AGENT)
    write(tmp_path / "object", BAD)
    git("config", "lfs.standalonetransferagent", "folder")
    git("config", "lfs.customtransfer.folder.path", Path(sys.executable).as_posix())
    git("config", "lfs.customtransfer.folder.args", "../agent.py ../object")
    stage({"m.pt": remote.add(BAD)})
    assert (fetched().verdicts, remote.requests) == (DANGEROUS, [])


@needs_lfs
def test_a_download_from_another_host_that_needs_its_own_credentials(remote, other_server):
    other_server.needed_headers = {"Authorization": basic("me:pass")}
    helper = "!f() { echo username=me; echo password=pass; }; f"
    git("config", f"credential.{other_server.url}.helper", helper)
    git("config", f"lfs.{other_server.url}.access", "basic")
    remote.url = other_server.url
    other_server.add(BAD)
    stage({"m.pt": remote.add(BAD)})
    assert fetched().verdicts == DANGEROUS


@needs_lfs
def test_git_lfs_gets_the_token_for_its_own_host_only(remote, other_server, monkeypatch):
    monkeypatch.setenv("PICKLEGATE_TOKEN", "s3cret")
    git("config", "credential.helper", "store --file=../stored")
    remote.only_git_lfs, remote.authorization = True, basic("x-access-token:s3cret")
    remote.redirect_to = other_server.url
    other_server.add(BAD)
    stage({"m.pt": remote.add(BAD)})
    assert (fetched().verdicts, other_server.requests) == (DANGEROUS, [("GET", None)])
    assert not os.path.exists("../stored")

    other_server.authorization = remote.authorization
    commit({".lfsconfig": f"[lfs]\nurl = {other_server.url}\n"})
    stage({"next.pt": other_server.add(GOOD)})
    assert fetched().failed == ["next.pt"]
    assert {authorization for _, authorization in other_server.requests} == {None}


@pytest.mark.parametrize(
    "has_git_lfs", [pytest.param(False, marks=posix_only), pytest.param(True, marks=needs_lfs)]
)
def test_the_servers_own_error_is_shown(remote, request, has_git_lfs):
    said = {
        "a.pt": "Over the quota; see https://me:key@x.invalid/buy?sig=key",
        "b.pt": "\x1b[2JGone",
    }
    for name, message in said.items():
        stage({name: remote.add(name.encode())})
        remote.errors[hashlib.sha256(name.encode()).hexdigest()] = {"code": 403, "message": message}
    remote.objects.clear()
    if not has_git_lfs:
        request.getfixturevalue("no_git_lfs")
    first, second = (finding["message"] for finding in fetched().findings)
    assert "Over the quota; see https://x.invalid/buy" in first and "key" not in first
    assert "Gone" in second and ("not installed" in second) != has_git_lfs
    assert "\x1b" not in check("--staged", "--fetch", "--format", "text").out
    remote.failures = [(403, {})] * 9
    assert "over the quota" in fetched().findings[0]["message"]


@pytest.mark.skipif(sys.platform != "linux", reason="counts open files in /proc")
def test_few_of_the_objects_that_were_read_stay_open(remote):
    stage({f"{n}.dat": remote.add(bytes([0, n]) + NOISE * 12) for n in range(40)})
    gc.collect()
    gc.disable()
    try:
        before = len(os.listdir("/proc/self/fd"))
        assert fetched().code == 0
        assert len(os.listdir("/proc/self/fd")) < before + 20
    finally:
        gc.enable()


def test_an_archive_of_many_members_reuses_its_connection(remote):
    stage({"images.zip": remote.add(zipped({f"{n}.jpg": b"\xff\xd8" + NOISE for n in range(50)}))})
    assert fetched().files["images.zip"]["reason"] == "holds no pickle"
    assert len(remote.requests) > 40 and remote.connections == 1


@either_client
def test_a_dripping_server_is_given_up_once_for_all_files(remote, short_deadline, only_git_lfs):
    remote.only_git_lfs, remote.pace = only_git_lfs, (1, 0.2)
    stage({f"{number}.pt": remote.add(GOOD.ljust(500 + number)) for number in range(30)})
    messages = [finding["message"] for finding in fetched().findings]
    assert len(messages) == 30 and all("stalled" in message for message in messages)
    assert len(remote.requests) < 15


@pytest.mark.parametrize("is_redirected", [False, True])
def test_error_replies_earn_no_time(remote, other_server, short_deadline, is_redirected):
    remote.download_failure = other_server.download_failure = (503, {})
    if is_redirected:
        remote.redirect_to = other_server.url
    stage({f"{number}.pt": remote.add(GOOD.ljust(500 + number)) for number in range(80)})
    outcome = fetched()
    messages = [finding["message"] for finding in outcome.findings]
    assert len(messages) == 80 and all("503: over the quota" in each for each in messages)
    assert not any(file["advice"] for file in outcome.files.values())  # such as to try `--fetch`
    assert len(remote.requests) < 80


@pytest.mark.parametrize("limited", ["batch", "download"])
@pytest.mark.parametrize("is_date", [False, True])
def test_a_long_rate_limit_is_reported_at_once(remote, short_deadline, limited, is_date):
    retry_after = formatdate(time.time() + 90, usegmt=True) if is_date else "90"
    failure = (429, {"Retry-After": retry_after})
    if limited == "batch":
        remote.failures = [failure]
    else:
        remote.download_failure = failure
    stage({f"{number}.pt": remote.add(GOOD.ljust(500 + number)) for number in range(20)})
    (message,) = {finding["message"] for finding in fetched().findings}
    assert "rate limit: over the quota; try again in" in message and "stalled" not in message
    assert len(remote.requests) <= 5


def test_a_malformed_retry_after_is_ignored(remote):
    remote.failures = [(429, {"Retry-After": "soon"})]
    stage({"m.pt": remote.add(BAD)})
    assert fetched().verdicts == DANGEROUS and not os.path.exists(".git/lfs/objects")


@pytest.mark.parametrize(
    "headers",
    [
        {"/org/repo": "right"},
        {"/org/repo": "right", "/": "wrong"},
        {"/org/repo.git": "right", "/": "wrong"},
        {"/org/repository": "wrong", "/": "right"},
    ],
)
def test_a_header_for_the_remotes_url_without_git_still_gets_ranges(remote, headers):
    remote.needed_headers = {"Authorization": "bearer right"}
    for path, token in headers.items():
        git("config", f"http.{remote.url}{path}.extraheader", f"AUTHORIZATION: bearer {token}")
    stage({"m.pt": remote.add(torch_zip(BAD, [NOISE] * 20))})
    assert fetched().verdicts == DANGEROUS
    assert remote.bytes_sent < 200_000


def test_a_silent_server_is_given_up(repo, short_deadline, server):
    with socket.create_server(("127.0.0.1", 0)) as silent:
        git("config", "lfs.url", f"http://127.0.0.1:{silent.getsockname()[1]}")
        stage({"m.pt": server.add(GOOD)})
        assert "stalled" in fetched().findings[0]["message"]


@either_client
def test_a_slow_download_may_outlast_the_deadline(remote, short_deadline, only_git_lfs):
    remote.only_git_lfs, remote.pace = only_git_lfs, (5000, 0.1)
    stage({"m.pt": remote.add(torch_zip(BAD, [NOISE] * 2))})
    assert fetched().verdicts == DANGEROUS


@posix_only
@either_client
def test_ctrl_c_does_not_wait_for_the_server(remote, only_git_lfs):
    remote.only_git_lfs, remote.pace = only_git_lfs, (1, 600)
    stage({"m.pt": remote.add(GOOD)})
    with subprocess.Popen(
        [*COMMAND, "check", "--staged", "--fetch"],
        stderr=subprocess.PIPE,
        preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),
    ) as process:
        assert remote.is_downloading.wait(60)
        process.send_signal(signal.SIGINT)
        assert (process.wait(15), process.stderr.read()) == (
            130,
            b"picklegate: error: interrupted\n",
        )


@pytest.fixture
def treeless(repo, server, monkeypatch):
    commit({"a/old.pkl": GOOD})
    commit({"a/m.pkl": BAD, "a/m.pt": server.add(BAD), ".picklegate.yaml": "allow: []"})
    git("config", "uploadpack.allowFilter", "true")
    git("config", "uploadpack.allowAnySHA1InWant", "true")
    server.git_folder = repo
    git("clone", "-q", "--filter=tree:0", "--sparse", f"{server.url}/r", "../partial")
    monkeypatch.chdir("../partial")
    server.requests.clear()
    return server


def test_the_token_also_gets_what_a_partial_clone_lacks(treeless, monkeypatch):
    treeless.authorization = basic("x-access-token:s3cret")
    monkeypatch.setenv("PICKLEGATE_TOKEN", "s3cret")
    outcome = check("--from-ref", "HEAD~", "--fetch")
    assert (outcome.verdicts, outcome.failed) == (DANGEROUS, ["a/m.pkl", "a/m.pt"])


def test_a_git_server_that_stalls_is_not_asked_again(treeless, short_deadline):
    treeless.pace = (1, 600)
    stage({"new.pt": treeless.add(GOOD)})
    outcome = check("--all", "--fetch")
    assert outcome.failed == ["a/m.pkl", "a/m.pt", "a/old.pkl", "new.pt"]
    assert "stalled" in outcome.findings[-1]["message"] and len(treeless.requests) == 1
