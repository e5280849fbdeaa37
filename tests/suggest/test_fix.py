"""`picklegate fix`, in real repositories."""

import json
import os
import pickle
import shutil
import subprocess
from pathlib import Path

import pytest

from tests.convert.making import header_of
from tests.support import (
    BAD,
    COMMAND,
    WRITTEN,
    call,
    check,
    commit,
    git,
    naming,
    needs_lfs,
    pickled,
    picklegate,
    policy,
    posix_only,
    ref,
    run,
    sample,
    shell,
    stage,
    write,
)
from tests.swap.runs import save_model

POLICY = Path(".picklegate.yaml")
ARGUMENTS = sample("hub/custom-args/training_args.bin")
WEIGHTS = sample("trainer/tf4_numpy1/checkpoint-2/pytorch_model.bin")


def train(*steps, arguments=ARGUMENTS):
    for step in steps:
        for file in (WRITTEN / "trainer/tf4_numpy1/checkpoint-2").iterdir():
            write(f"run/checkpoint-{step}/{file.name}", file.read_bytes())
        write(f"run/checkpoint-{step}/training_args.bin", arguments)


def everything():
    """The work tree, the index, and what is in the git directory besides git's objects."""
    files = (p for p in Path().rglob("*") if not {"objects", "lfs"} & set(p.parts))
    return {path: path.is_file() and path.read_bytes() for path in files}


def staged():
    return git("diff", "--cached", "--name-only").split()


@pytest.fixture
def hooked(repo):
    hook = {"id": "p", "name": "p", "language": "system", "entry": "picklegate hook"}
    config = {"repos": [{"repo": "local", "hooks": [hook | {"require_serial": True}]}]}
    git("lfs", "install", "--local")
    git("lfs", "track", "*.bin", "*.pt", "*.pth")
    commit(
        {
            ".pre-commit-config.yaml": json.dumps(config),
            ".gitattributes": Path(".gitattributes").read_bytes(),
        }
    )
    assert run("pre-commit", "install").code == 0

    def commit_all():
        git("add", "-A")
        return run(
            "git",
            "commit",
            "--allow-empty",
            "-m",
            "run",
            env={"PRE_COMMIT_HOME": str(repo.parent / "cache")},
        )

    return commit_all


@needs_lfs
def test_fix_alone_takes_a_refused_run_to_one_that_stays_accepted(hooked):
    train(500, 1000, 1500)
    refused = hooked()
    assert refused.code == 1 and "picklegate fix\n" in refused.err
    assert picklegate("fix").code == 0
    assert hooked().code == hooked().code == 0
    train(500, 2000, arguments=ARGUMENTS + b"\n")
    assert hooked().code == 0
    assert Path("run/checkpoint-500/pytorch_model.bin").read_bytes() == WEIGHTS


@needs_lfs
def test_fix_convert_alone_does_too_and_again_after_retraining(hooked):
    train(500, 1000)
    save_model(1)
    assert "picklegate fix --convert run/checkpoint-1000/training_args.bin run/" in hooked().err
    assert picklegate("fix", "--convert").code == hooked().code == hooked().code == 0
    tracked = git("ls-files", "run/checkpoint-500").split()
    assert not POLICY.exists() and "run/checkpoint-500/training_args.bin" not in tracked
    assert "model.safetensors" in git("lfs", "ls-files") and ".json" not in git("lfs", "ls-files")
    before = git("show", "HEAD:run/checkpoint-500/training_args.json")

    train(500, 1500, arguments=sample("hub/sft/training_args.bin"))
    assert hooked().code == 1
    assert picklegate("fix", "--convert").code == hooked().code == 0
    assert git("show", "HEAD:run/checkpoint-500/training_args.json") != before
    assert git("status", "--short") == ""


@pytest.mark.parametrize("options", [[], ["--convert"]], ids=["plain", "convert"])
def test_it_has_a_dry_run_is_idempotent_and_stages_nothing_unrelated(repo, options):
    commit({"notes.txt": "a"})
    train(1)
    write("own.pkl", naming("pkg.Net"))
    git("add", "-A")
    write("notes.txt", "b")
    write("untracked.txt", "c")
    before = everything()
    dry = picklegate("fix", "--dry-run", *options)
    assert (dry.code, everything()) == (0, before) and "pkg.Net" in dry.out
    assert picklegate("fix", *options).code == check("--staged").code == 0
    assert POLICY.name in staged() and not {"notes.txt", "untracked.txt"} & set(staged())
    after = everything()
    assert (picklegate("fix", *options).code, everything()) == (0, after)


def test_it_fixes_the_rest_and_admits_nothing_unfit(repo):
    unfit = {
        "bad.pkl": naming("pkg.Beside", "os.system"),
        "odd.pkl": pickled(ref("pkg.Changed"), b"}b"),
        "misused.pkl": pickled(call("sklearn.pipeline.Pipeline")),
        "denied.pkl": naming("pkg.Denied"),
        "alike.pkl": naming("torchh.Size"),
    }
    stage(
        {
            **unfit,
            POLICY.name: "deny: [pkg.Denied]\n",
            "ok.pkl": pickled(call("pkg.Made"), b"0", naming("pkg.Net")[2:-1]),
        }
    )
    outcome = picklegate("fix", "--verbose")
    assert (outcome.code, check("--staged").failed) == (1, sorted(unfit))
    assert all(name in outcome.out for name in unfit)
    text = POLICY.read_text()
    assert text.count("global:") == 2 and "trust" not in text and "presets" not in text


@pytest.mark.parametrize("edited", ["run/checkpoint-1/training_args.bin", POLICY.name])
@pytest.mark.parametrize("options", [[], ["--convert"]], ids=["plain", "convert"])
def test_it_refuses_when_staged_and_working_copies_differ(repo, options, edited):
    train(1)
    policy("version: 1\n")
    git("add", "-A")
    write(
        edited,
        sample("hub/sft/training_args.bin") if edited.endswith("bin") else "exclude: ['**']\n",
    )
    before = everything()
    outcome = picklegate("fix", *options)
    assert (outcome.code, everything()) == (1, before) and "copies differ" in outcome.err


def swap(*paths):
    """Run the command, and return the length of each tensor that the commit then holds."""
    outcome = picklegate("fix", "--convert", *paths)
    assert outcome.code == 0 and "warning" not in outcome.out
    commit()
    assert git("status", "--short") == "" and not list(Path("m").glob("*.bin*"))
    headers = map(header_of, sorted(Path("m").glob("*.safetensors")))
    return [each["shape"][0] for header in headers for each in header.values() if "shape" in each]


def test_it_knows_its_outputs_on_each_branch(repo):
    def retrain(name):
        stage({"training_args.bin": sample(f"hub/{name}/training_args.bin")})
        assert picklegate("fix", "--convert").code == 0 and not Path("training_args.bin").exists()
        commit()

    retrain("sft")
    git("checkout", "-b", "trial")
    retrain("custom-args")
    git("checkout", "-")
    retrain("custom-args")


def test_an_ignored_pickle_is_converted_only_to_keep_an_earlier_output_fresh(repo):
    save_model(1)
    commit({".gitignore": "*.bin", "m/config.json": Path("m/config.json").read_bytes()})
    assert "ignored by git: m/pytorch_model.bin" in picklegate("fix", "--convert", "m").out
    git("add", "-f", "m")
    assert swap() == [1]
    save_model(2)
    assert picklegate("fix", "--convert").code == 1
    assert swap("m/pytorch_model.bin") == [2]


def test_someones_own_single_file_stands_in_the_way_of_shards(repo):
    save_model(1, 2)
    write("m/model.safetensors", b"mine")
    git("add", "-A")
    assert "m/model.safetensors is in the way" in picklegate("fix", "--convert").out
    converted = picklegate("convert", "m/pytorch_model.bin.index.json")
    assert "libraries load m/model.safetensors in place of the shards" in converted.out


def test_a_masked_word_is_a_loss(repo):
    stage({"words.pkl": pickle.dumps({"secret": "geheim"}), POLICY.name: "no-pickle: ['*']\n"})
    assert picklegate("fix", "--convert").code == 1 and Path("words.pkl").exists()
    assert "Keep it" in picklegate("convert", "words.pkl").out


def test_convert_offers_no_swap_for_an_output_that_git_ignores(repo):
    stage({".gitignore": "*.pt", "m.pth": sample("torch/state_dict.pt")})
    outcome = picklegate("convert", "m.pth", "--to", "torch")
    assert outcome.code == 0 and "fix --convert" not in outcome.out
    assert Path("m.plain.pt").exists() and staged() == [".gitignore", "m.pth"]


def test_it_converts_what_the_policy_leaves_no_other_way(repo):
    stage({"release/m.pt": sample("torch/state_dict.pt"), "m.pt": sample("torch/state_dict.pt")})
    stage({POLICY.name: "no-pickle: [release/]\n"})
    assert picklegate("fix").code == 1
    assert picklegate("fix", "--convert").code == 0
    assert {"m.pt", "release/m.safetensors"} <= set(staged()) and "release/m.pt" not in staged()


def test_it_takes_a_retrained_model_that_is_named_by_its_index(repo):
    shutil.copytree(WRITTEN.parent.parent / "cases/reports/diffusers-fp16", "unet")
    git("add", "-A")
    assert picklegate("fix", "--convert").code == 0
    commit()
    shutil.copytree(
        WRITTEN.parent.parent / "cases/reports/diffusers-fp16", "unet", dirs_exist_ok=True
    )
    index = "unet/diffusion_pytorch_model.bin.index.fp16.json"
    assert picklegate("fix", "--convert", index).code == 0
    assert git("status", "--short") == "" and not list(Path("unet").glob("*.bin"))


def test_the_command_in_the_report_works_after_commit_all_and_outside_git(repo, monkeypatch):
    commit({"m.pkl": "text", "notes.txt": "a"})
    stage({"notes.txt": "b"})
    write("m.pkl", naming("pkg.Net"))
    write(".git/hooks/pre-commit", "#!/bin/sh\nexec picklegate hook m.pkl")
    os.chmod(".git/hooks/pre-commit", 0o755)
    assert "picklegate fix m.pkl\n" in run("git", "commit", "-am", "x").err
    assert picklegate("fix", "m.pkl").code == run("git", "commit", "-am", "x").code == 0

    write("../download/m.pkl", BAD)
    write("../download/training_args.bin", ARGUMENTS)
    write("../download/m.bin", sample("nopickle/lfs_pointer.bin"))
    monkeypatch.chdir("../download")
    report = picklegate("check", "--verbose", ".").out
    assert "git rm" not in report and "git lfs" not in report and "fix --convert" not in report
    commands = [
        line[line.index("picklegate ") :] for line in report.splitlines() if "picklegate " in line
    ]
    assert len(commands) == 3 and all(shell(line).err == "" for line in commands)
    assert check(".").failed == ["m.bin"]


@posix_only
def test_edits_at_once_lose_no_entry():
    names = [f"pkg.Name{number}" for number in range(6)]
    running = [
        subprocess.Popen([*COMMAND, "allow", name], stdout=subprocess.DEVNULL) for name in names
    ]
    assert [each.wait() for each in running] == [0] * 6
    assert all(name in POLICY.read_text() for name in names) and os.listdir() == [POLICY.name]
