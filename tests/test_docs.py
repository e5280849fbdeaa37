"""The manual's examples, run and validated. Those of tasks.md are in test_tasks.py."""

import json
import re
import shlex
import shutil
from pathlib import Path

import pytest
import yaml

from picklegate.cli import COMMANDS
from picklegate.core.policy import catalog
from picklegate.policy_editing.patterns import lasting_pattern
from picklegate.report.wording import RULES
from tests.support import (
    BAD,
    ROOT,
    check,
    commit,
    git,
    picklegate,
    policy,
    posix_only,
    run,
    sample,
    write,
)

PAGES = {
    page.name: (page, page.read_text(encoding="utf-8"))
    for page in (ROOT / "README.md", ROOT / "CHANGELOG.md", *sorted(ROOT.glob("docs/**/*.md")))
}
ACTION = yaml.safe_load((ROOT / "action.yml").read_text())


def blocks(language, *names):
    texts = (PAGES[name][1] for name in names or PAGES)
    return [body for text in texts for body in re.findall(rf"(?s)```{language}\n(.*?)```", text)]


@posix_only
def test_the_readmes_refusal_is_the_real_one(repo):
    shutil.copytree(ROOT / "examples/run", "run")
    git("add", ".")
    _, *shown = blocks("text", "README.md")[0].splitlines()
    real = iter(picklegate("check", "--staged").out.splitlines())
    assert [line for line in shown if line not in real] == []  # They come in this order.


@pytest.mark.parametrize(
    "block",
    [
        each
        for each in blocks("sh", *sorted(PAGES.keys() - {"tasks.md"}))
        if each.startswith("picklegate ")
    ],
    ids=lambda b: b[11:30],
)
def test_commands_run_as_shown(repo, block):
    commit({"runs/model.pt": sample("torch/checkpoint_namespace.pth.tar")})
    git("update-ref", "refs/remotes/origin/main", "HEAD")
    write("legacy/agent.pkl", BAD)
    for line in block.splitlines():
        outcome = picklegate(*shlex.split(line, comments=True)[1:])
        judges = line.split()[1] in ("check", "inspect", "fix")
        assert outcome.code in (0, judges) and outcome.out and not outcome.err, line


@pytest.mark.parametrize("block", blocks("yaml"), ids=lambda block: block.split()[1])
def test_yaml_examples_are_valid(block):
    document = yaml.safe_load(block)
    if "repos" in document:
        write(".pre-commit-config.yaml", block)
        assert run("pre-commit", "validate-config", ".pre-commit-config.yaml").code == 0
        assert "rev: main" in block
    elif "jobs" in document:
        steps = document["jobs"]["picklegate"]["steps"]
        (ours,) = [step for step in steps if step["uses"].endswith("/picklegate@main")]
        assert set(ours.get("with", {})) <= set(ACTION["inputs"])
    else:
        policy(block)
        outcome = picklegate("check", ".")
        assert outcome.code == 0 and "policy .picklegate.yaml" in outcome.out, outcome


def test_json_examples_have_the_real_fields():
    def shape(value):
        if isinstance(value, dict) and value.keys() != {"presets"}:
            return {key: shape(item) for key, item in value.items() if key != "warnings"}
        return shape(value[0]) if isinstance(value, list) and value else None

    write("training_args.bin", sample("hub/sft/training_args.bin"))
    assert shape(json.loads(blocks("json", "commands.md")[0])) == shape(check(".").json)
    write("m.pt", sample("torch/no_tensors.pt"))
    picklegate("convert", "m.pt")
    shown = json.loads(blocks("json", "converted-files.md")[0])["$picklegate"]
    assert shown.keys() == json.loads(Path("m.json").read_text())["$picklegate"].keys()


def test_everything_that_users_can_name_is_documented():
    manual = "\n".join(text for _, text in PAGES.values())
    for name in (*COMMANDS, *RULES, *catalog.names(), *ACTION["inputs"], *ACTION["outputs"]):
        assert f"`{name}`" in manual or f"picklegate {name}" in manual
    for command in COMMANDS:
        for option in set(re.findall(r"--[a-z][a-z0-9-]+", picklegate(command, "--help").out)):
            assert option in manual or option in ("--help", "--output")


def anchors(page):
    """The anchors that GitHub gives a page's headings."""
    headings = re.findall(r"(?m)^#+ (.*)", page.read_text(encoding="utf-8"))
    return [re.sub(r"[^\w -]", "", each.lower()).replace(" ", "-") for each in headings]


@pytest.mark.parametrize("name", PAGES)
def test_links_lead_somewhere(name):
    page, text = PAGES[name]
    broken = []
    for path, anchor in re.findall(r"\]\(([^)#:]*)(?:#([^)]*))?\)", text):
        target = page.parent / path if path else page
        if not target.exists() or (anchor and anchor not in anchors(target)):
            broken.append(f"{path}#{anchor}")
    assert broken == []


def test_the_patterns_shown_are_those_suggested():
    rows = re.findall(r"(?m)^\| `(\S+/\S+)` \| `(\S+)` \|$", PAGES["commands.md"][1])
    assert len(rows) == 2 and all(lasting_pattern(path) == shown for path, shown in rows)
