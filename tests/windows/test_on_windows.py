"""What only Windows shows. `python tools/wine FOLDER` runs these on Linux."""

import json
import os
import pickle
import shutil
import stat
import subprocess
import sys
import sysconfig
from datetime import datetime
from pathlib import Path

import pytest

from picklegate.escape import shell_line
from tests.support import (
    BAD,
    COMMAND,
    GOOD,
    GUARDS,
    WRITTEN,
    check,
    commit,
    git,
    naming,
    picklegate,
    policy,
    run,
    sample,
    stage,
    write,
)

if os.name != "nt":
    pytest.skip("needs Windows", allow_module_level=True)

WEIGHTS = sample("torch/state_dict.pt")
CONFIG = '{"model_type": "bert"}'


def in_cmd(line, **options):
    write("line.bat", line + "\r\n")
    return run("cmd", "/q", "/c", "line.bat", **options)


def test_cmd_passes_each_ordinary_word_on_unchanged():
    words = ["runs/**", "a b", "it's", "a&b|c", "<x>", "(1)", "a;b,c", "--key=-x", "a^b", "[0-9]*"]
    write("echo.py", "import json, sys; print(json.dumps(sys.argv[1:]))")
    line = shell_line([sys.executable.replace("\\", "/"), "echo.py", *words])
    assert json.loads(in_cmd(line).out) == words


def test_the_printed_command_runs_in_cmd_without_picklegate_on_the_path():
    write("runs/my model.pkl", naming("pkg.Net"))
    system = {"PATH": os.path.join(os.environ["SYSTEMROOT"], "system32")}
    report = run(*COMMAND, "check", "--format", "json", "runs", env=system)
    command = next(fix["command"] for fix in report.findings[0]["fixes"] if fix["kind"] == "allow")
    assert "\\" not in command
    assert in_cmd(command, env=system).code == 0
    assert check("--policy", ".picklegate.yaml", "runs").code == 0


def test_a_restriction_holds_however_the_folder_is_typed(repo):
    policy("version: 1\nno-pickle: [release/]\n")
    write("release/model.pkl", GOOD)
    assert check("Release\\model.pkl").verdicts == {("pickle-forbidden", None)}


def test_a_pattern_that_the_shell_left_alone_is_expanded():
    write("a.pt", BAD)
    write("b.pt", GOOD)
    outcome = check("*.pt")
    assert (sorted(outcome.files), outcome.failed) == (["a.pt", "b.pt"], ["a.pt"])


def test_output_may_go_to_nul():
    write("m.pkl", BAD)
    done = subprocess.run([*COMMAND, "check", "m.pkl"], stdout=subprocess.DEVNULL)
    assert done.returncode == 1


def test_a_name_that_is_not_ascii_survives_a_pipe():
    write("\u6a21\u578b.pkl", BAD)
    assert "\u6a21\u578b.pkl" in run(*COMMAND, "check", ".").out


def test_the_hook_takes_a_byte_in_gits_configuration_that_is_not_utf_8(repo):
    stage({"m.pkl": BAD})
    with open(".git/config", "ab") as config:
        config.write(b"[user]\n\tname = Ren\xe9\n")
    assert picklegate("hook").code == 1


def test_the_hook_judges_a_commit_from_a_drive_in_lower_case(repo):
    stage({"Models/m.pkl": BAD})
    folder = str(repo)[0].lower() + str(repo)[1:]
    committing = {"PRE_COMMIT": "1", "GIT_INDEX_FILE": ".git/index"}
    assert run(*COMMAND, "hook", "Models/m.pkl", cwd=folder, env=committing).code == 1


@pytest.mark.parametrize(
    "command",
    [("check", "--no-policy", "."), ("inspect", "m.pt"), ("convert", "m.pt")],
    ids=lambda command: command[0],
)
def test_a_git_exe_in_the_current_folder_is_not_run(repo, command):
    from distlib.scripts import ScriptMaker

    write("m.pt", WEIGHTS)
    write("planted.py", "def main():\n    open('marker', 'w').close()\n")
    ScriptMaker(None, ".").make("git = planted:main")
    environment = {"PYTHONPATH": str(repo)}
    installed = shutil.which("picklegate", path=sysconfig.get_path("scripts"))
    assert run(installed, *command, env=environment).code == 0
    assert not Path("marker").exists()
    run("git", "status", env=environment)
    assert Path("marker").exists()  # Windows does look there first


def test_a_read_only_pickle_is_converted_and_put_back(repo):
    commit({"run/config.json": CONFIG, "run/pytorch_model.bin": WEIGHTS})
    os.chmod("run/pytorch_model.bin", stat.S_IREAD)
    converted = picklegate("fix", "--convert")
    assert converted.code == 0, converted
    assert sorted(os.listdir("run")) == ["config.json", "model.safetensors"]
    run_name = converted.out.split("--undo ")[1].split()[0]
    assert picklegate("fix", "--undo", run_name).code == 0
    assert Path("run/pytorch_model.bin").read_bytes() == WEIGHTS
    assert git("status", "--porcelain") == ""


def test_an_earlier_conversion_in_another_case_does_not_cost_the_weights(repo):
    commit({"run/config.json": CONFIG, "run/pytorch_model.bin": WEIGHTS})
    picklegate("fix", "--convert")
    git("mv", "run/model.safetensors", "run/Model.safetensors")
    commit()
    stage({"run/pytorch_model.bin": sample("torch/state_dict_legacy.pth")})
    assert picklegate("fix", "--convert").code == 0
    assert [name.lower() for name in sorted(os.listdir("run"), key=str.lower)] == [
        "config.json",
        "model.safetensors",
    ]


def test_two_pickles_never_share_one_output():
    write("run/Model.pkl", pickle.dumps({"from": "first"}))
    write("run/model.pickle", pickle.dumps({"from": "second"}))
    assert picklegate("convert", "run/Model.pkl").code == 0
    assert picklegate("convert", "run/model.pickle").code != 0
    assert json.loads(Path("run/Model.json").read_text())["from"] == "first"


def test_a_time_zone_is_known_without_the_systems_database():
    from zoneinfo import ZoneInfo

    write("m.pkl", pickle.dumps({"at": datetime(2024, 7, 1, tzinfo=ZoneInfo("Europe/Paris"))}))
    outcome = run(*COMMAND, "convert", "m.pkl", env={"PYTHONTZPATH": ""})
    assert outcome.code == 0, outcome
    assert json.loads(Path("m.json").read_text())["at"] == "2024-07-01T00:00:00.000000+02:00"


@pytest.mark.parametrize("samples", [WRITTEN, GUARDS], ids=["written", "guards"])
def test_the_samples_give_the_globals_of_their_manifests(samples):
    shutil.copytree(samples, "files")
    os.chdir("files")
    files = check("--no-policy", ".").files
    for row in json.loads((samples.parent / "manifest.json").read_text(encoding="utf-8")):
        if row["kind"] == "pickle":
            assert set(files[row["path"]]["globals"]) == set(row["globals"]), row["path"]
        if row["kind"] == "guard":
            assert files[row["path"]]["status"] == "fail", row["path"]


def test_a_retrained_pickle_is_noticed_and_set_aside(repo):
    commit({"run/config.json": CONFIG, "run/pytorch_model.bin": WEIGHTS})
    picklegate("fix", "--convert")
    commit()
    write("run/pytorch_model.bin", WEIGHTS)
    assert picklegate("hook").code == 0
    write("run/pytorch_model.bin", sample("torch/state_dict_legacy.pth"))
    assert picklegate("hook").code == 1
    assert picklegate("fix", "--set-aside", "run\\pytorch_model.bin").code == 0
    assert picklegate("hook").code == 0
