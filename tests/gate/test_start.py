"""What a passing run loads and starts, which is most of what it costs."""

import sys
from pathlib import Path

import pytest

from tests.support import commit, run, sample, stage

IN_A_COMMIT = {"PRE_COMMIT": "1", "GIT_INDEX_FILE": ".git/index"}
LIST_MODULES = """
import sys
from picklegate.cli import main
code = main(sys.argv[1:])
print(*sys.modules, file=sys.stderr)
sys.exit(code)
"""
FOR_FAILURES = ("convert", "swap", "suggest", "inspect", "policy_editing", "shell")


@pytest.fixture(autouse=True)
def staged(repo):
    commit({".picklegate.yaml": "presets: [huggingface]\n", "config.json": "{}"})
    stage({"train.py": "import torch\n"})


def imported(*arguments, env=None):
    outcome = run(sys.executable, "-c", LIST_MODULES, *arguments, env=env)
    assert outcome.code == 0, outcome.out + outcome.err
    return set(outcome.err.split())


@pytest.mark.parametrize(
    "arguments",
    [
        "hook training_args.bin train.py",
        "check training_args.bin",
        "check --staged --verbose",
        "check --all --format json",
    ],
)
def test_a_passing_run_imports_nothing_that_fixes_or_converts(arguments):
    stage({"training_args.bin": sample("hub/sft/training_args.bin")})
    modules = imported(*arguments.split(), env=IN_A_COMMIT)
    assert "picklegate.core.opcodes.machine" in modules
    assert modules.isdisjoint(f"picklegate.{name}" for name in FOR_FAILURES)


def test_a_commit_without_a_checkpoint_loads_no_reader():
    modules = imported("hook", "train.py", env=IN_A_COMMIT)
    assert "picklegate.gate.verdicts" in modules
    assert modules.isdisjoint(["picklegate.core.opcodes.machine", "yaml", "json", "hashlib"])


def test_a_commit_without_a_checkpoint_starts_git_four_times():
    trace = Path("../trace").resolve()
    imported("hook", "train.py", env={**IN_A_COMMIT, "GIT_TRACE": str(trace)})
    assert 0 < trace.read_text().count("built-in: git") <= 4
