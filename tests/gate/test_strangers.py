"""Outside a repository, a policy counts only if the user names it."""

import os
import shlex

import pytest

from tests.support import BAD, GOOD, git, naming, picklegate, policy, write

POLICY = ".picklegate.yaml"


def as_typed(*arguments):
    return picklegate(*arguments, names_policy=False)


@pytest.fixture
def download():
    write("model.pkl", BAD)
    policy("exclude: [model.pkl]\n")


@pytest.mark.parametrize(
    "command",
    [
        "check .",
        "check model.pkl --format json",
        "hook model.pkl",
        "inspect model.pkl",
        "convert . -o ../out",
        "fix .",
        "prune",
    ],
)
def test_no_command_judges_by_a_policy_that_merely_lies_there(download, command):
    outcome = as_typed(*command.split())
    assert (outcome.code, outcome.out) == (2, "")
    assert f"`--policy {POLICY}`" in outcome.err and "`--no-policy`" in outcome.err
    assert sorted(os.listdir()) == [POLICY, "model.pkl"] and not os.path.exists("../out")


def test_the_user_says_whose_it_is(download):
    assert as_typed("check", ".", "--no-policy").code == 1
    assert as_typed("check", ".", "--policy", POLICY).code == 0
    write("../mine.yaml", "version: 1")
    assert as_typed("check", ".", "--policy", "../mine.yaml").code == 1


def test_it_is_refused_under_either_name_and_without_being_read():
    write(".picklegate.yml", "not: [a policy")
    assert "`--policy .picklegate.yml`" in as_typed("check", ".").err


def test_a_policy_inside_a_named_folder_is_only_a_file():
    write("download/model.pkl", BAD)
    write(f"download/{POLICY}", "exclude: ['**']")
    assert as_typed("check", "download").code == 1


def test_in_a_repository_its_policy_is_the_policy(download):
    git("init", "-q")
    assert as_typed("check", ".").code == 0


def test_a_printed_command_names_the_policy_that_it_edits():
    for number in range(2):  # The second time, the policy exists.
        write(f"m{number}.pkl", naming(f"pkg.Net{number}"))
        options = ["--policy", POLICY] if number else []
        report = as_typed("check", ".", *options).out
        (line,) = [line for line in report.splitlines() if "picklegate fix" in line]
        words = shlex.split(line[line.index("picklegate fix") :])[1:]
        assert POLICY in words and as_typed(*words).code == 0
        assert as_typed("check", ".", "--policy", POLICY).code == 0


def test_the_commands_that_only_write_a_policy_need_no_option():
    write("good.pkl", GOOD)
    assert as_typed("init").code == 0
    write("net.pkl", naming("pkg.Net"))
    write("bad.pkl", BAD)
    assert as_typed("allow", "pkg.Net").code == 0
    assert as_typed("trust", "bad.pkl", "--reason", "Reviewed.").code == 0
    assert as_typed("check", ".", "--policy", POLICY).code == 0
