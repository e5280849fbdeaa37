import json
import sys

import pytest
import yaml

from picklegate.commands.init import snippets
from tests.support import BAD, git, posix_only, run, sample, stage, write


@posix_only
@pytest.mark.parametrize("source", ["wheel", "git"])
def test_installed_alone_it_runs_every_command(release, tmp_path, source):
    assert run(sys.executable, "-m", "venv", tmp_path / "env").code == 0
    pip, python, command = (tmp_path / "env/bin" / name for name in ("pip", "python", "picklegate"))
    requirement = f"git+{release.as_uri()}"
    if source == "wheel":
        assert run(pip, "wheel", "-q", "--no-deps", "-w", tmp_path, release).code == 0
        (requirement,) = tmp_path.glob("*.whl")
    assert run(pip, "install", "-q", requirement).code == 0
    assert run(python, "-c", "import numpy").code == run(python, "-c", "import torch").code == 1

    shown = run(python, "-c", f"from {snippets.__module__} import *; print(snippets())").out
    assert f"rev: {git('rev-parse', 'HEAD', cwd=release) if source == 'git' else 'main'}" in shown

    for name in ("hub/sft/training_args.bin", "pandas/frame.pkl.zst", "joblib/pipeline_lz4.joblib"):
        write(name, sample(name))
    assert run(command, "check", ".").code == 1
    assert run(command, "init").code == 0
    assert run(command, "check", "--policy", ".picklegate.yaml", ".").code == 0
    assert run(command, "convert", "hub/sft/training_args.bin").code == 0
    write("bad.pkl", BAD)
    inspected = run(command, "inspect", "--no-policy", "--decompile", "bad.pkl")
    assert "system('true')" in inspected.out


def pretend_installed(monkeypatch, record):
    write("../site/picklegate-0.dist-info/direct_url.json", json.dumps(record))
    monkeypatch.syspath_prepend("../site")


@pytest.mark.parametrize(
    ("recorded", "shown", "action"),
    [
        ("https://s3cret@github.com/a/b.git", "https://github.com/a/b.git", "a/b"),
        ("ssh://git:s3cret@github.com/a/b", "ssh://git@github.com/a/b", "a/b"),
        (
            "https://me:s3@cret@git.invalid/b?key=s3cret",
            "https://git.invalid/b",
            "OWNER/picklegate",
        ),
    ],
)
def test_the_snippets_name_the_origin_without_credentials(monkeypatch, recorded, shown, action):
    pretend_installed(monkeypatch, {"url": recorded, "vcs_info": {"commit_id": "a" * 40}})
    text = snippets()
    (hook,) = yaml.safe_load(text.split("\n\n")[1])["repos"]
    assert (hook["repo"], hook["rev"]) == (shown, "a" * 40)
    assert f"uses: {action}@{'a' * 40}" in text and "cret" not in text


def test_without_an_origin_the_snippet_works_with_no_tag(repo, release, tmp_path, monkeypatch):
    pretend_installed(monkeypatch, {"url": "file:///clone", "dir_info": {}})
    git("clone", "-q", "--no-tags", release, tmp_path / "copy")
    config = snippets().split("\n\n")[1]
    url = (tmp_path / "copy").as_uri()
    stage({".pre-commit-config.yaml": config.replace("https://github.com/OWNER/picklegate", url)})
    assert run("pre-commit", "autoupdate", env={"PRE_COMMIT_HOME": str(tmp_path)}).code == 0
    assert git("rev-parse", "HEAD", cwd=release) in (repo / ".pre-commit-config.yaml").read_text()
