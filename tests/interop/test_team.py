"""Two clones take turns with real pre-commit, LFS and transformers, and never ship old weights."""

import os
import re
from pathlib import Path

import peft
import pytest
import torch
import transformers

from tests.support import git, needs_lfs, picklegate, run, shell, write

pytestmark = [needs_lfs, pytest.mark.filterwarnings("ignore")]

TOKENS = torch.arange(8).reshape(1, 8)
HOOKS = """\
repos:
- repo: local
  hooks:
  - id: picklegate
    name: picklegate
    entry: picklegate hook
    language: system
    always_run: true
    require_serial: true
"""


def bert(seed):
    """The seed stands for a training run, and decides all the weights."""
    torch.manual_seed(seed)
    config = transformers.BertConfig(
        vocab_size=8,
        hidden_size=8,
        num_hidden_layers=1,
        num_attention_heads=2,
        intermediate_size=8,
        initializer_range=0.5,
    )
    return transformers.BertForSequenceClassification(config).eval()


class WholeModel:
    pickle, conversion = "pytorch_model.bin", "model.safetensors"

    def train(self, folder, seed):
        model = bert(seed)
        model.config.save_pretrained(folder)
        torch.save(model.state_dict(), Path(folder, self.pickle))
        return model(TOKENS).logits.tolist()

    def logits(self, folder):
        model = transformers.AutoModelForSequenceClassification.from_pretrained(folder)
        return model(TOKENS).logits.tolist()


class Lora:
    pickle, conversion = "adapter_model.bin", "adapter_model.safetensors"

    def train(self, folder, seed):
        base = bert(0)
        torch.manual_seed(seed)
        config = peft.LoraConfig(r=2, target_modules=["value"], init_lora_weights=False)
        model = peft.get_peft_model(base, config).eval()
        model.save_pretrained(folder, safe_serialization=False, save_embedding_layers=False)
        return model(TOKENS).logits.tolist()

    def logits(self, folder):
        return peft.PeftModel.from_pretrained(bert(0), folder)(TOKENS).logits.tolist()


@pytest.fixture
def clones(folder, tmp_path, monkeypatch):
    """The folders of Ann's clone and of Bob's. A test begins in Ann's."""
    monkeypatch.setenv("PRE_COMMIT_HOME", str(tmp_path / "pre-commit"))
    git("init", "-q", "--bare", "origin.git")
    for name in ("Ann", "Bob"):
        git("clone", "-q", "-c", f"user.name={name}", (folder / "origin.git").as_uri(), name)
        git("lfs", "install", "--local", cwd=name)
        assert run("pre-commit", "install", cwd=name).code == 0
    os.chdir(folder / "Ann")
    git("lfs", "track", "*.bin", "*.safetensors")
    write(".pre-commit-config.yaml", HOOKS)
    return folder / "Ann", folder / "Bob"


def follow(command):
    outcome = shell(command)
    assert outcome.code == 0, (command, outcome)


def commit_and_push(*options):
    git("commit", "--allow-empty", "-m", "Update", *options)
    git("push", "-q", "origin", "HEAD")


def pull_into(clone):
    os.chdir(clone)
    git("pull", "-q", "origin", "main")


def publish(model, seed):
    """Train, convert and push. Returns the logits."""
    logits = model.train("run", seed)
    git("add", "--force", ".")
    follow("picklegate fix --convert")
    commit_and_push()
    return logits


def refused_commit(*options):
    """What the hook says, and its two commands: to convert, and to set aside."""
    outcome = run("git", "commit", "--allow-empty", "-m", "Update", *options)
    report = outcome.out + outcome.err
    assert outcome.code == 1 and "stale-conversion" in report, report
    assert "newer" not in report
    (convert,) = re.findall(r"picklegate fix --convert .*", report)
    (set_aside,) = re.findall(r"picklegate fix --set-aside .*", report)
    return report, convert, set_aside


def test_the_other_clone_loads_the_retrained_weights(clones):
    ann, bob = clones
    model = Lora()
    first = publish(model, 1)
    pull_into(bob)
    assert model.logits("run") == first

    # `commit -a` does not take the new pickle, since git no longer tracks that name.
    second = model.train("run", 2)
    report, convert, _ = refused_commit("-a")
    assert "Ann committed it" in report
    follow(convert)
    commit_and_push("-a")
    pull_into(ann)
    assert model.logits("run") == second != first

    # Nor does `add -A` take one that is ignored.
    write(".gitignore", "*.bin\n")
    third = model.train("run", 3)
    git("add", "-A")
    report, convert, _ = refused_commit()
    assert "Bob committed it" in report
    follow(convert)
    commit_and_push()
    pull_into(bob)
    assert model.logits("run") == third != second

    # The folder moves, and the new pickle is staged.
    git("mv", "run", "prod")
    fourth = model.train("prod", 4)
    git("add", "--force", "prod")
    assert picklegate("check", "--all").code == 1
    report, convert, _ = refused_commit()
    assert "Ann committed it" in report
    follow(convert)
    commit_and_push()
    pull_into(ann)
    assert model.logits("prod") == fourth != third

    assert not Path("prod", model.pickle).exists() and not Path(".picklegate.yaml").exists()
    assert git("lfs", "ls-files", "--name-only") == f"prod/{model.conversion}"


def test_a_forgotten_pickle_never_replaces_a_colleagues_weights(clones):
    ann, bob = clones
    model = WholeModel()
    write(".gitignore", "*.bin\n")
    git("add", "-A")
    commit_and_push()
    pull_into(bob)
    forgotten = model.train("run", 1)
    Path("run/config.json").unlink()
    pickle = Path("run", model.pickle)
    content = pickle.read_bytes()

    os.chdir(ann)
    retrained = publish(model, 2)
    pull_into(bob)
    # By every time that the disk records, the forgotten pickle is now the newer file.
    pickle.touch()
    pickle.chmod(0o600)
    assert picklegate("convert", "run", "-o", "../upload").code == 1
    assert not [*Path("../upload").glob("*.bin"), *Path("../upload").glob("*.safetensors")]
    assert picklegate("fix", "--convert").code == 1
    assert git("status", "--porcelain") == ""

    _, _, set_aside = refused_commit()
    follow(set_aside)
    commit_and_push()
    kept = [path for path in Path(".git").rglob("*") if path.is_file()]
    assert content in map(Path.read_bytes, kept)
    follow("picklegate convert run -o ../export")
    pull_into(ann)
    assert model.logits("run") == model.logits("../export") == retrained != forgotten


def test_a_pickle_that_crosses_a_branch_switch_is_not_lost(clones):
    _, bob = clones
    model = WholeModel()
    write(".gitignore", "*.bin\n")
    first = publish(model, 1)
    git("switch", "-q", "-c", "experiment")
    publish(model, 2)
    retrained = model.train("run", 3)
    # This writes the old conversion to the disk again, after the only copy of the new weights.
    git("switch", "-q", "main")

    _, convert, _ = refused_commit()
    follow(convert)
    commit_and_push()
    pull_into(bob)
    assert model.logits("run") == retrained != first
