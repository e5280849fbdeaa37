"""Every task in docs/tasks.md, typed into a shell. The Action's tests run the roll-out."""

import re
import shutil
from pathlib import Path

import pytest

from tests.support import (
    BAD,
    ROOT,
    WRITTEN,
    check,
    commit,
    follow,
    git,
    picklegate,
    policy,
    posix_only,
    printed_commands,
    sample,
    shell,
    stage,
    write,
)

pytestmark = posix_only


def read_tasks():
    """Map each heading to its code blocks, by language."""
    page = (ROOT / "docs/tasks.md").read_text(encoding="utf-8")
    tasks = {}
    for section in page.split("\n## ")[1:]:
        blocks = tasks[section.partition("\n")[0]] = {}
        for language, body in re.findall(r"(?s)```(\w+)\n(.*?)```", section):
            blocks.setdefault(language, []).append(body)
    return tasks


TASKS = read_tasks()
REFUSED = TASKS.pop("My commit was refused")
FLAGGED = TASKS.pop("The Hub says that my model is unsafe")
HUB = TASKS.pop("Make a folder ready for the Hub")
ONE_FILE = TASKS.pop("Make `weights_only=True` work")
EVERY_FILE = TASKS.pop("Keep `weights_only=True` working")
ADOPT = TASKS.pop("Adopt an existing repository")
STRANGER = TASKS.pop("Check someone else's model")
ROLL_OUT = TASKS.pop("Roll it out in an organisation")
WITH_NAMESPACE = sample("torch/checkpoint_namespace.pth.tar")


def exit_codes(block):
    return [shell(line).code for line in block.splitlines()]


@pytest.fixture
def trainer_run(repo):
    shutil.copytree(WRITTEN / "trainer/tf4_numpy1/checkpoint-2", "run")
    git("add", ".")
    assert check("--staged").code == 1


def test_no_task_goes_untested():
    assert TASKS == {}


@pytest.mark.parametrize("block", REFUSED["sh"], ids=["allow", "convert"])
def test_a_refused_commit(trainer_run, block):
    assert exit_codes(block) == [0, 0]
    assert check("--all").code == 0 and git("status", "--porcelain") == ""


def test_a_model_that_the_hub_flags(hub):
    hub.commit("YOUR-ORG/YOUR-MODEL", {"training_args.bin": sample("hub/sft/training_args.bin")})
    follow(printed_commands(shell(FLAGGED["sh"][0]).out))
    assert list(hub.files("YOUR-ORG/YOUR-MODEL")) == ["training_args.json"]
    assert exit_codes(FLAGGED["sh"][0]) == [0]


def test_a_folder_for_the_hub(trainer_run):
    assert exit_codes(HUB["sh"][0]) == [0, 0]
    assert Path("upload/training_args.json").exists()


def test_making_one_file_load():
    write("model.pt", WITH_NAMESPACE)
    assert exit_codes(ONE_FILE["sh"][0]) == [1, 0, 0]


def test_keeping_every_file_loading(repo):
    commit({"checkpoints/best.pt": WITH_NAMESPACE})
    policy(EVERY_FILE["yaml"][0])
    assert exit_codes(EVERY_FILE["sh"][0]) == [0, 1, 0, 0]
    assert check("--all").files["checkpoints/best.pt"]["status"] == "pass"
    stage({"checkpoints/next.pt": WITH_NAMESPACE})
    assert ("weights-only", None) in check("--staged").verdicts


def test_adopting_a_repository(trainer_run):
    stage({"legacy/agent.pkl": BAD})
    assert exit_codes(ADOPT["sh"][0]) == [0, 0, 0]


def test_someone_elses_model():
    write("downloaded/model.pt", sample("torch/state_dict.pt"))
    assert exit_codes(STRANGER["sh"][0]) == [0, 0]
    write("downloaded/extra.pkl", BAD)
    policy("exclude: [extra.pkl]")
    assert picklegate("check", "downloaded").code == 0
    assert exit_codes(STRANGER["sh"][0]) == [1, 1]


def test_converting_someone_elses_model():
    write("downloaded/model.pt", sample("torch/state_dict.pt"))
    write("downloaded/extra.pkl", BAD)
    write("downloaded/.picklegate.yaml", 'exclude: ["**"]')
    git("init", "-q", "downloaded")
    assert exit_codes(STRANGER["sh"][1]) == [1, 0]
    assert Path("converted/model.pt").exists() and not Path("converted/extra.pkl").exists()
