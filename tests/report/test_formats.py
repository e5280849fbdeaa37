import json
import re
from pathlib import Path

import jsonschema
import pytest

from tests.support import (
    BAD,
    COMMAND,
    GOOD,
    ROOT,
    check,
    naming,
    pickled,
    picklegate,
    posix_only,
    ref,
    run,
    write,
)

SARIF_SCHEMA = ROOT.parent / "shared" / "sarif-schema-2.1.0.json"


@pytest.fixture
def files():
    for number in (1, 2):
        write(f"run/checkpoint-{number}/m.pkl", naming("pkg.Net"))
    write("bad.pkl", BAD)
    write("good.pkl", GOOD)
    write("notes.txt", "hello")


@pytest.mark.parametrize("name", ["text", "json", "sarif", "github"])
@posix_only
def test_snapshot(files, name):
    outcome = picklegate("check", ".", "--format", name)
    expected = (Path(__file__).parent / f"snapshot.{name}").read_text()
    assert outcome.code == 1
    if name in ("json", "sarif"):
        assert outcome.json == json.loads(expected)
    else:
        assert outcome.out == expected


def test_success_is_one_line():
    write("good.pkl", GOOD)
    assert picklegate("check", ".") == (0, "picklegate: 1 file: 1 passed\n", "")


@pytest.mark.skipif(not SARIF_SCHEMA.exists(), reason="the OASIS schema is not beside the project")
def test_sarif_is_valid(files):
    write("a b#é.pkl", pickled(ref("a", "[x](y){0}")))
    document = picklegate("check", ".", "--format", "sarif").json
    jsonschema.validate(document, json.loads(SARIF_SCHEMA.read_text(encoding="utf-8")))
    result = document["runs"][0]["results"][0]
    assert (
        result["locations"][0]["physicalLocation"]["artifactLocation"]["uri"]
        == "a%20b%23%C3%A9.pkl"
    )
    assert "\\[x\\](y){{0}}" in result["message"]["text"]


@posix_only
def test_no_name_can_become_a_workflow_command():
    attack = "\n::set-output name=a::b\r::error::c ##[group]d,line=9%0A"
    write(attack, pickled(ref("a", attack)))
    write("::stop-commands::x", naming("a.B"))
    output = picklegate("check", ".", "--format", "github").out
    commands = [line for line in re.split("[\r\n]", output) if line.lstrip().startswith("::")]
    assert [line.startswith("::error file=") and line.count(",") >= 2 for line in commands] == [
        True
    ] * 2
    assert "##[" not in output and ",line=9" not in commands[0].split("::")[1]


def test_a_cp1252_console_gets_escapes_that_are_still_valid_yaml():
    write("模型/m.pkl", naming("pkg.Net"))
    outcome = run(*COMMAND, "check", ".", env={"PYTHONIOENCODING": "cp1252"})
    assert (outcome.code, outcome.err) == (1, "")
    write(".picklegate.yaml", outcome.out.split("by hand:")[1].split("picklegate: ")[0])
    assert check(".").code == 0


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["check", "absent.pt"], "absent.pt: no such file"),
        (["check"], "not a git repository"),
        (["check", "--staged"], "not a git repository"),
        (["check", ".", "--policy", "absent.yaml"], "cannot read the policy absent.yaml"),
        (["check", "--to-ref", "HEAD"], "needs --from-ref"),
        (["check", "--format", "xml"], "invalid choice"),
        (["chek"], "invalid choice"),
        (["inspect", "."], "is a folder"),
        (["convert", "absent.pt"], "no such file"),
    ],
)
def test_bad_usage_gets_one_clear_line(arguments, message):
    outcome = picklegate(*arguments)
    assert (outcome.code, outcome.out, outcome.err.count("\n")) == (2, "", 1)
    assert message in outcome.err
