"""Every command that a report prints for a sample file, followed to the letter."""

import os
import re
import shlex
import shutil
from pathlib import Path

import pytest
import yaml

from tests.support import (
    ROOT,
    check,
    commit,
    git,
    naming,
    paste,
    picklegate,
    run,
    sample,
    stage,
    write,
)

DATA = ROOT / "tests" / "data"
POLICY = ".picklegate.yaml"
# `fix` would admit the first two, and `fix --convert` would replace the second and the third.
UNRELATED = {
    "old/legacy.pkl": naming("unrelated.Thing"),
    "old/training_args.bin": sample("hub/custom-args/training_args.bin"),
    "old/pytorch_model.bin": sample("trainer/tf4_numpy1/checkpoint-2/pytorch_model.bin"),
    "old/config.json": '{"model_type": "bert"}',
}


def failing_in(folder, policy=""):
    """The files that fail by the defaults or, in a folder that has a policy, all of them."""
    if policy:
        files = sorted(folder.iterdir())
    else:
        files = [Path(path).resolve() for path in check("--no-policy", folder).failed]
    return [pytest.param(path, policy, id=f"{path.parent.name}/{path.name}") for path in files]


def samples():
    found = failing_in(DATA / "written/files") + failing_in(DATA / "guards/files")
    found += failing_in(DATA / "cases/reports") + failing_in(DATA / "cases/excused/files")
    found += failing_in(DATA / "cases/weights-only", "weights-only: [new/]")
    for folder in (DATA / "cases/crafted", DATA / "cases/irregular"):
        found += failing_in(folder / "files", (folder / "policy.yaml").read_text())
    return found


def commands_in(text):
    """The commands that stand on a line of their own, or after a colon that leads up to them."""
    return re.findall(r"(?m)^(?: {4,}|[A-Z][^`\n]*: +)((?:picklegate|git) .*)$", text)


def preview_of(command, report):
    """The indented lines under a command that begins at the margin."""
    under = re.search(rf"(?m)^\S.*: +{re.escape(command)}\n((?:    .*\n)*)", report)
    return under[1]


def follow(command):
    program, *arguments = shlex.split(command)
    if program == "picklegate":
        return picklegate(*arguments)
    return run(program, *arguments)


def work_tree():
    files = (path for path in Path().rglob("*") if ".git" not in path.parts)
    return {path.as_posix(): path.read_bytes() for path in files if path.is_file()}


def gained(old, new):
    """The items that a policy's text has gained, by key."""
    before, after = yaml.safe_load(old) or {}, yaml.safe_load(new) or {}
    lists = {key: items for key, items in after.items() if isinstance(items, list)}
    found = {
        key: [x for x in items if x not in before.get(key, [])] for key, items in lists.items()
    }
    return {key: items for key, items in found.items() if items}


def pasted(old_policy, report):
    """The policy that the report's lines make, if they are pasted by hand."""
    current = Path(POLICY).read_bytes()
    write(POLICY, old_policy)
    paste(report)
    by_hand = Path(POLICY).read_bytes()
    write(POLICY, current)
    return by_hand


def assert_it_does_what_it_showed(command, path, report):
    fixes = [fix for finding in check("--staged").findings for fix in finding["fixes"]]
    before = work_tree()
    outcome = follow(command)
    assert outcome.code == 0, outcome
    after = work_tree()
    old_policy = before.pop(POLICY)
    added_to_policy = gained(old_policy, after.pop(POLICY))
    changed = {name for name in before | after if before.get(name) != after.get(name)}

    _, verb, *words = command.split()
    if verb == "fix" and "--convert" in words:
        shown = preview_of(command, report)
        assert changed and not added_to_policy
        assert all(os.path.basename(name) in shown for name in changed), (changed, shown)
    elif verb == "fix":
        assert (changed, added_to_policy) == (set(), gained(old_policy, pasted(old_policy, report)))
    elif verb in ("allow", "trust"):
        promised = next(fix["policy"] for fix in fixes if fix["command"] == command)
        assert (changed, added_to_policy) == (set(), promised)
    elif verb == "convert":
        assert changed and not added_to_policy and not (changed - {path}) & set(before)
    else:
        assert (changed, added_to_policy) == (set(), {})
    assert all(name.startswith("new/") for name in changed)
    assert check("old/legacy.pkl").code == 1

    if verb in ("allow", "trust"):
        git("add", POLICY)  # as the command says to
    again = picklegate("check", "--staged", "--verbose")
    if again.code == 0:
        return
    # `convert` leaves its input alone, and either it or the next report says how to go on.
    next_steps = commands_in(outcome.out) + commands_in(again.out)
    assert verb == "convert" and next_steps and command not in next_steps, (outcome, again)
    assert follow(next_steps[0]).code == 0, next_steps[0]
    git("add", POLICY)
    assert check("--staged").code == 0


@pytest.mark.parametrize(("source", "policy"), samples())
def test_each_printed_command_does_what_it_showed(repo, monkeypatch, source, policy):
    commit({**UNRELATED, POLICY: policy or "version: 1\n"})
    path = f"new/{source.name}"
    # A library's files are told by their neighbours.
    settings = [each for each in source.parent.glob("*.json") if each.name != "manifest.json"]
    stage({f"new/{each.name}": each.read_bytes() for each in [source, *settings]})
    report = picklegate("check", "--staged", "--verbose")
    commands = commands_in(report.out)
    assert report.code == 1 and commands, report

    for number, command in enumerate(commands):
        if command.startswith("git lfs"):
            continue  # It needs a server, and test_fetching.py has one.
        monkeypatch.chdir(shutil.copytree(repo, repo.with_name(f"copy{number}")))
        assert_it_does_what_it_showed(command, path, report.out)
