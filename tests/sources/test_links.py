"""Tracked symbolic links, under a policy that guards some paths."""

import os
from pathlib import Path

import pytest

from tests.support import GOOD, check, commit, git, policy, posix_only, stage, torch_zip, write

pytestmark = posix_only
BASE = ("--base-policy", "../org.yaml")


def stage_links(links):
    for link, target in links.items():
        Path(link).parent.mkdir(exist_ok=True)
        os.symlink(target.format(root=os.getcwd()), link)
    git("add", *links)


@pytest.mark.parametrize("pattern", ["release/", "/release/**", "release/*.pkl"])
@pytest.mark.parametrize(
    ("links", "failing"),
    [
        ({"release/m.pkl": "{root}/legacy/m.pkl"}, "release/m.pkl"),
        ({"release/m.pkl": "../../work/legacy/m.pkl"}, "release/m.pkl"),
        ({"release": "{root}/legacy"}, "release"),
        ({"release": "../work/legacy"}, "release"),
        ({"release/m.pkl": "../up/work/legacy/m.pkl", "up": ".."}, "release/m.pkl"),
        ({"release": "view", "view/m.pkl": "{root}/legacy/m.pkl"}, "release/m.pkl"),
    ],
    ids=["absolute", "out and back", "absolute folder", "folder out and back", "chain", "nested"],
)
def test_a_link_that_leaves_the_repository_does_not_escape_no_pickle(repo, links, failing, pattern):
    commit({"legacy/m.pkl": GOOD, ".picklegate.yaml": f"no-pickle: ['{pattern}']"})
    stage_links(links)
    assert Path("release/m.pkl").read_bytes() == GOOD
    assert check("--staged").failed == check("--all").failed == [failing]


def test_any_change_could_be_where_such_a_link_leads(repo):
    stage_links({"release/m.pkl": "{root}/legacy/m.pkl"})
    commit({".picklegate.yaml": "no-pickle: [release/]"})
    stage({"legacy/m.pkl": GOOD})
    assert check("--staged").failed == ["release/m.pkl"]
    assert check("legacy/m.pkl").code == 0


@pytest.mark.parametrize("pattern", ["release/**", "'*.pkl'", "runs/model.bin"])
def test_a_link_to_data_elsewhere_passes_where_no_pattern_names_it(repo, pattern):
    stage_links({"runs/data": "/mnt/data"})
    stage({".picklegate.yaml": f"no-pickle: [{pattern}]"})
    write("../org.yaml", "strict: true")
    assert check("--staged", *BASE).code == 0


def test_only_the_policy_that_guards_a_path_can_exclude_its_link(repo):
    stage_links({"data": "/mnt/data"})
    policy("no-pickle: ['**']\nexclude: [data]")
    assert check("--all").code == 0
    write("../org.yaml", "no-pickle: ['**']")
    assert check("--all", *BASE).failed == ["data"]
    write("../org.yaml", "no-pickle: ['**']\nexclude: [data]")
    assert check("--all", *BASE).code == 0


@pytest.mark.parametrize(
    ("target", "rule"), [("../legacy/m.pt", "weights-only"), ("{root}/legacy/m.pt", "unreadable")]
)
def test_weights_only_sees_through_links(repo, target, rule):
    # Protocol 4, which torch's restricted loader does not take.
    commit({"legacy/m.pt": torch_zip(GOOD), ".picklegate.yaml": "weights-only: [release/]"})
    stage_links({"release/m.pt": target})
    outcome = check("--staged")
    assert (outcome.failed, outcome.verdicts) == (["release/m.pt"], {(rule, None)})


def test_a_new_link_that_leaves_fails_when_it_is_named(repo):
    stage_links({"release/m.pkl": "/mnt/m.pkl"})
    policy("no-pickle: [release/]")
    assert check("release").failed == ["release/m.pkl"]


def test_a_base_policy_guards_a_link_that_leaves_by_a_pattern_for_files(repo):
    stage_links({"m.pkl": "/mnt/m.pkl"})
    write("../org.yaml", "no-pickle: ['*.pkl']")
    assert check("--all", *BASE).failed == ["m.pkl"]


@pytest.mark.parametrize(
    ("links", "failing"),
    [
        ({"release/m.pkl": "m.pkl"}, "release/m.pkl"),
        ({"release/m.pkl": "../other.pkl", "other.pkl": "release/m.pkl"}, "release/m.pkl"),
        ({"release": "release/inner"}, "release"),
        ({"release/again": "."}, "release/again/again"),
    ],
    ids=["itself", "two links", "folder", "endless paths"],
)
def test_a_circle_fails_where_other_unresolved_links_do(repo, links, failing):
    stage_links(links)
    assert check("--staged").code == check("--all").code == 0
    stage({".picklegate.yaml": "no-pickle: [release/]"})
    assert check("--staged").failed == check("--all").failed == [failing]
