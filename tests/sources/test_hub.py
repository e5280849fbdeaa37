"""`hf://` paths, with the real client against a hub on loopback.

The client reads its settings when it is imported, so each command is a process of its own.
"""

import json
import pickle
import shutil
import sys
import time
from pathlib import Path

import pytest

from tests.support import (
    BAD,
    COMMAND,
    WRITTEN,
    follow,
    git,
    policy,
    posix_only,
    printed_commands,
    run,
    sample,
    torch_zip,
    write,
)

ARGUMENTS = sample("hub/sft/training_args.bin")
PLAIN = sample("torch/state_dict.pt")
CORPUS = {
    path.relative_to(WRITTEN / "hub").as_posix(): path.read_bytes()
    for path in (WRITTEN / "hub").rglob("*.bin")
}


def command(*arguments):
    return run(*COMMAND, *arguments, timeout=120)


def check(*arguments):
    return command("check", "--format", "json", *arguments)


def test_files_get_the_verdicts_that_they_get_on_disk_and_nothing_is_stored(hub, tmp_path):
    hub.commit("lab/run", CORPUS)
    remote = check("hf://lab/run")
    assert list(tmp_path.rglob("*")) == [tmp_path / "work"]
    shutil.copytree(WRITTEN / "hub", ".", dirs_exist_ok=True)
    local = check(".")
    assert remote.code == local.code == 1
    assert {f"hf://lab/run/{path}" for path in local.files} == remote.files.keys()
    for path, file in local.files.items():
        other = remote.files[f"hf://lab/run/{path}"]
        assert (other["status"], other["globals"]) == (file["status"], file["globals"])


@pytest.mark.parametrize("format_name", ["text", "json", "sarif", "github"])
def test_every_format_names_the_commit_and_the_files_of_both_kinds(hub, format_name):
    sha = hub.commit("lab/run", {"remote.pkl": BAD})
    write("local.pkl", BAD)
    outcome = command("check", "hf://lab/run", "local.pkl", "--verbose", "--format", format_name)
    assert (outcome.code, outcome.err) == (1, "")
    assert all(each in outcome.out for each in (sha, "hf://lab/run/remote.pkl", "local.pkl"))
    assert all(sha in path for path, _ in hub.requests if "/resolve/" in path)


@pytest.mark.parametrize(
    ("address", "paths"),
    [
        ("hf://lab/run/", ["a.pt", "b/c.pt", "b/d/e.pt", "bb.pt"]),
        ("hf://lab/run/b", ["b/c.pt", "b/d/e.pt"]),
        ("hf://lab/run/b/d/e.pt", ["b/d/e.pt"]),
        ("hf://lab/run@old", ["old.pt"]),
        ("hf://lab/run@refs/pr/1/new.pt", ["new.pt"]),
        ("hf://datasets/lab/run", ["data.pt"]),
        ("hf://spaces/lab/run", ["space.pt"]),
    ],
)
def test_an_address_chooses_its_files(hub, address, paths):
    hub.commit("lab/run", dict.fromkeys(["a.pt", "b/c.pt", "b/d/e.pt", "bb.pt"], PLAIN))
    hub.commit("lab/run", {"old.pt": PLAIN}, branch="old")
    hub.commit("lab/run", {"new.pt": PLAIN, "other.pt": PLAIN}, branch="refs/pr/1")
    hub.commit("datasets/lab/run", {"data.pt": PLAIN})
    hub.commit("spaces/lab/run", {"space.pt": PLAIN})
    outcome = check(address)
    assert outcome.code == 0 and len(outcome.files) == len(paths)
    for reported, path in zip(outcome.files, paths, strict=True):
        assert reported.startswith(address.rstrip("/")) and reported.endswith(f"/{path}")


def test_a_large_checkpoint_costs_its_pickle_and_other_large_files_nothing(hub):
    weights = torch_zip(BAD, [bytes(20 << 20)])
    hub.commit("lab/run", {"big.pt": weights, "model.safetensors": bytes(1 << 20)})
    outcome = check("hf://lab/run")
    assert outcome.failed == ["hf://lab/run/big.pt"] and outcome.json["summary"]["not_read"] == 1
    assert hub.bytes_sent < 200_000


def test_a_small_file_is_read_whatever_its_name_and_a_large_one_on_request(hub):
    large = BAD + pickle.dumps(bytes(1 << 20))
    hub.commit("lab/run", {"small.png": BAD, "README.md": BAD, "large.png": large, "empty": b""})
    assert len(check("hf://lab/run").failed) == 2
    assert len(check("hf://lab/run", "--fetch-all").failed) == 3


def test_many_files_are_listed_in_pages_and_read_several_at_once(hub):
    hub.commit("lab/run", {f"checkpoint-{number}/model.pt": PLAIN for number in range(60)})
    hub.delay = 0.05
    assert check("hf://lab/run").json["summary"]["passed"] == 60
    assert hub.busiest > 1


def test_a_server_that_ignores_ranges_does_not_mislead(hub):
    hub.commit("lab/run", {"big.pt": torch_zip(BAD, [bytes(1 << 20)])})
    hub.honours_range = False
    assert {rule for rule, _ in check("hf://lab/run").verdicts} == {"dangerous"}


def login_page(handler):
    handler.close_connection = True
    handler.send(200, [b"<html>" + bytes(70_000)], {})


def cut_short(handler):
    handler.close_connection = True
    handler.send(200, [BAD[:2]], {"Content-Length": len(BAD)})


@pytest.mark.parametrize("name", ["a.pkl", "README.md"])
@pytest.mark.parametrize(
    "fault",
    [
        login_page,
        cut_short,
        lambda handler: handler.answer(206, bytes(len(BAD)), {"Content-Range": "bytes 5-9/10"}),
        lambda handler: handler.refuse(404, "EntryNotFound"),
    ],
)
def test_a_file_that_could_not_be_read_fails(hub, name, fault):
    hub.commit("lab/run", {name: BAD, "other.pt": PLAIN})
    hub.faults[f"/{name}"] = fault
    outcome = check("hf://lab/run")
    assert (outcome.code, outcome.verdicts) == (1, {("content-missing", None)})
    assert outcome.json["summary"]["passed"] == 1


def test_other_content_of_the_same_size_fails(hub):
    hub.commit("lab/run", {"a.pkl": BAD})
    hub.faults["/store/"] = lambda handler: handler.answer(200, bytes(len(BAD)))
    assert check("hf://lab/run").verdicts == {("content-missing", None)}


def rate_limit(handler):
    handler.answer(429, headers={"RateLimit": '"api";r=0;t=300', "Retry-After": 300})


@pytest.mark.parametrize(
    ("address", "faults", "words"),
    [
        ("hf://lab/other", {}, "hf auth login"),
        ("hf://lab/run@nope", {}, "check the revision"),
        ("hf://lab/run/nope", {}, "no such file or folder"),
        ("hf://lab/run/nope/a.pt", {}, "no such file or folder"),
        ("hf://lab", {}, "hf://ORG/NAME"),
        ("hf://buckets/lab/run", {}, "name a repository"),
        ("hf://lab/run", {"/resolve/": lambda each: each.refuse(403, "GatedRepo")}, "is gated"),
        ("hf://lab/run", {"/api/": rate_limit}, "rate limit"),
        ("hf://lab/run", {"/tree/": rate_limit}, "rate limit"),
        ("hf://lab/run", {"/resolve/": rate_limit}, "rate limit"),
        ("hf://lab/run", {"/api/": lambda each: each.answer(200, b"<html>")}, "HF_ENDPOINT"),
        ("hf://lab/run", {"/tree/": lambda each: time.sleep(30)}, "nothing came"),
        ("hf://lab/run", {"/store/": lambda each: time.sleep(30)}, "nothing came"),
    ],
)
def test_what_stops_the_whole_check_is_named_with_the_next_step(hub, address, faults, words):
    hub.commit("lab/run", {"a.pt": PLAIN})
    hub.faults = faults
    outcome = check(address)
    assert (outcome.code, outcome.out) == (2, "")
    assert words in outcome.err and len(outcome.err.splitlines()) == 1


def test_a_server_that_is_gone(hub):
    hub.shutdown()
    hub.server_close()
    outcome = check("hf://lab/run")
    assert outcome.code == 2 and "check the connection" in outcome.err


def test_the_token_goes_to_the_hub_alone_and_no_telemetry_anywhere(hub, monkeypatch):
    hub.commit("lab/run", {"a.pt": PLAIN})
    hub.token = "made-up"
    assert "private" in check("hf://lab/run").err
    hub.requests.clear()
    monkeypatch.setenv("HF_TOKEN", "made-up")
    assert check("hf://lab/run").code == 0
    has_token = {path.split("/")[1]: "Authorization" in headers for path, headers in hub.requests}
    assert has_token == {"api": True, "lab": True, "store": False}
    assert all("lab/run" in path or "/store/" in path for path, _ in hub.requests)
    assert not any("agent/" in headers["User-Agent"] for _, headers in hub.requests)


def test_only_a_named_policy_counts_and_its_paths_start_at_the_hubs_root(hub, repo):
    everything = b'exclude: ["**"]'
    files = {"a/training_args.bin": ARGUMENTS, "b/a/model.pt": PLAIN, "a/model.pt": PLAIN}
    hub.commit("lab/run", {**files, ".picklegate.yaml": everything, "mine.yaml": everything})
    policy("presets: [huggingface]")
    write("training_args.bin", ARGUMENTS)
    assert check("hf://lab/run", ".").failed == ["hf://lab/run/a/training_args.bin"]
    write("mine.yaml", "presets: [huggingface]\nno-pickle: [/a/model.pt]")
    assert check("hf://lab/run", "--policy", "mine.yaml").failed == ["hf://lab/run/a/model.pt"]


def test_a_configured_base_policy_only_restricts(hub, repo):
    hub.commit("lab/run", {"training_args.bin": ARGUMENTS, "release/model.pt": PLAIN})
    write("base.yaml", "presets: [huggingface]\nno-pickle: [release/]")
    git("config", "picklegate.basePolicy", "base.yaml")
    assert len(check("hf://lab/run").failed) == 2


def test_remote_code_is_reported_also_with_a_policy(hub):
    hub.commit("lab/run", {"config.json": b'{"auto_map": {"AutoModel": "modeling.Net"}}'})
    write("mine.yaml", "version: 1")
    for options in ([], ["--policy", "mine.yaml"]):
        warnings = check("hf://lab/run", *options).json["warnings"]
        places = {each["kind"]: each["path"] for each in warnings}
        assert places["remote-code"] == "hf://lab/run/config.json"


def test_inspect_explains_one_file_and_lists_many(hub):
    hub.commit("lab/run", CORPUS)
    one = command("inspect", "hf://lab/run/sft/training_args.bin")
    assert one.code == 1 and "layout: torch-zip" in one.out and "hf upload" in one.out
    assert len([path for path, _ in hub.requests if "/store/" in path]) == 1
    many = json.loads(command("inspect", "hf://lab/run", "--format", "json").out)
    users = {row["global"]: row["files"] for row in many["inventory"]}
    assert users["trl.trainer.sft_config.SFTConfig"] == ["hf://lab/run/sft/training_args.bin"]


@posix_only
@pytest.mark.parametrize(
    ("name", "branch"), [("lab/run", "main"), ("datasets/lab/run", "next")], ids=["model", "data"]
)
def test_the_printed_lines_replace_the_flagged_pickles_and_no_other_file(hub, name, branch):
    odd = "-$(touch marker) [1]\x1b"
    flagged = ["training_args.bin", f"{odd}/training_args.bin"]
    others = {"pytorch_model.bin": PLAIN, "-$(touch marker) 1\x1b/training_args.bin": PLAIN}
    others |= {"config.json": b'{"model_type": "bert"}', "agent.pkl": BAD}
    hub.commit(name, others)
    hub.commit(name, others | dict.fromkeys(flagged, ARGUMENTS), branch)
    report = command("check", f"hf://{name}@{branch}").out
    assert "\x1b" not in report and "picklegate fix" not in report
    assert not any("/commit/" in path for path, _ in hub.requests)

    follow(printed_commands(report))
    converted = {path.replace(".bin", ".json") for path in flagged}
    assert hub.files(name, branch).keys() == others.keys() | converted
    assert check(f"hf://{name}@{branch}").failed == [f"hf://{name}@{branch}/agent.pkl"]
    assert not Path("marker").exists()


@posix_only
def test_a_conversion_that_needs_a_change_of_code_has_lines_of_its_own(hub):
    hub.commit("lab/run", {"runs/best.pt": sample("torch/checkpoint_namespace.pth.tar")})
    (fix,) = check("hf://lab/run").findings[0]["fixes"]
    assert "code that reads it must change" in fix["description"]
    follow(fix["command"].splitlines())
    assert list(hub.files("lab/run")) == ["runs/best.plain.pt"]
    assert check("hf://lab/run").code == 0


def test_no_line_overwrites_another_file_on_the_hub(hub):
    hub.commit("lab/run", {"training_args.bin": ARGUMENTS, "training_args.json": b"{}"})
    assert printed_commands(command("check", "hf://lab/run").out) == []


def test_without_the_client_the_line_that_installs_it_is_printed(hub):
    hide = "import sys; sys.modules['huggingface_hub'] = None"
    start = "from picklegate.cli import main; sys.exit(main(['check', 'hf://lab/run']))"
    outcome = run(sys.executable, "-c", f"{hide}; {start}")
    assert outcome.code == 2 and "picklegate[" not in outcome.err
    assert Path(sys.executable).as_posix() in outcome.err
    assert '-m pip install "huggingface_hub>=' in outcome.err
