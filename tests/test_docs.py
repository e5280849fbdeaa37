"""The manual's examples, run and validated."""

import json
import re
import shlex
import shutil
from pathlib import Path

import pytest
import yaml

from picklegate import __version__
from picklegate.cli import COMMANDS
from picklegate.core.policy import catalog, load
from picklegate.report.wording import WORDING
from tests.support import BAD, ROOT, check, commit, git, picklegate, posix_only, run, sample, write

PAGES = {
    page.name: (page, page.read_text(encoding="utf-8"))
    for page in (ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md")))
}
ACTION = yaml.safe_load((ROOT / "action.yml").read_text())


def blocks(language, *names):
    texts = (PAGES[name][1] for name in names or PAGES)
    return [body for text in texts for body in re.findall(rf"(?s)```{language}\n(.*?)```", text)]


@posix_only
def test_the_readmes_refusal_is_the_real_one(repo):
    shutil.copytree(ROOT / "examples/run", "run")
    git("add", ".")
    shown = blocks("text", "README.md")[0].partition("\n")[2]
    pattern = ".*".join(map(re.escape, shown.split("    ...\n")))
    assert re.fullmatch(pattern, picklegate("check", "--staged").out, re.DOTALL)


@pytest.mark.parametrize(
    "block",
    [each for each in blocks("sh") if each.startswith("picklegate ")],
    ids=lambda b: b[11:30],
)
def test_commands_run_as_shown(repo, block):
    commit({"runs/model.pt": sample("torch/checkpoint_namespace.pth.tar")})
    git("update-ref", "refs/remotes/origin/main", "HEAD")
    write("legacy/agent.pkl", BAD)
    for line in block.splitlines():
        outcome = picklegate(*shlex.split(line, comments=True)[1:])
        judges = line.split()[1] in ("check", "inspect")
        assert outcome.code in (0, judges) and outcome.out and not outcome.err, line


@pytest.mark.parametrize("block", blocks("yaml"), ids=lambda block: block.split()[1])
def test_yaml_examples_are_valid(block):
    name = block.split()[1]
    if name == ".picklegate.yaml":
        assert load.parse(block, name).allow
    elif name == ".pre-commit-config.yaml":
        write(name, block)
        assert run("pre-commit", "validate-config", name).code == 0
        assert f"rev: v{__version__}" in block
    else:
        steps = yaml.safe_load(block)["jobs"]["picklegate"]["steps"]
        (ours,) = [step for step in steps if step["uses"].endswith(f"/picklegate@v{__version__}")]
        assert set(ours.get("with", {})) <= set(ACTION["inputs"])


def test_json_examples_have_the_real_fields():
    def shape(value):
        if isinstance(value, dict) and value.keys() != {"presets"}:
            return {key: shape(item) for key, item in value.items() if key != "warnings"}
        return shape(value[0]) if isinstance(value, list) and value else None

    write("training_args.bin", sample("hub/sft/training_args.bin"))
    assert shape(json.loads(blocks("json", "commands.md")[0])) == shape(check(".").json)
    write("m.pt", sample("torch/no_tensors.pt"))
    picklegate("convert", "m.pt")
    shown = json.loads(blocks("json", "conversion.md")[0])["$picklegate"]
    assert shown.keys() == json.loads(Path("m.json").read_text())["$picklegate"].keys()


def test_everything_that_users_can_name_is_documented():
    manual = "\n".join(text for _, text in PAGES.values())
    for name in (*COMMANDS, *WORDING, *catalog.names(), *ACTION["inputs"], *ACTION["outputs"]):
        assert f"`{name}`" in manual or f"picklegate {name}" in manual
    for command in COMMANDS:
        for option in set(re.findall(r"--[a-z][a-z0-9-]+", picklegate(command, "--help").out)):
            assert option in manual or option in ("--help", "--output")


def test_links_lead_somewhere():
    for page, text in PAGES.values():
        for target, anchor in re.findall(r"\]\(([^)#:]+)#?([^)]*)\)", text):
            headings = re.findall(
                r"(?m)^#+ (.*)", (page.parent / target).read_text(encoding="utf-8")
            )
            assert not anchor or anchor in [each.lower().replace(" ", "-") for each in headings]
