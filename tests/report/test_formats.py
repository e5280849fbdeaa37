import json
import os
import re
import struct
import subprocess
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
    snapshot = Path(__file__).parent / f"snapshot.{name}"
    if os.environ.get("UPDATE_SNAPSHOTS"):
        is_one_line = name == "json"
        snapshot.write_text(
            json.dumps(outcome.json, indent=2) + "\n" if is_one_line else outcome.out
        )
    expected = snapshot.read_text()
    assert outcome.code == 1
    if name in ("json", "sarif"):
        assert outcome.json == json.loads(expected)
    else:
        assert outcome.out == expected


def test_success_is_one_line():
    write("good.pkl", GOOD)
    assert picklegate("check", ".") == (
        0,
        "picklegate: 1 file: 1 passed; no policy file, so the defaults applied\n",
        "",
    )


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
    outcome = run(*COMMAND, "check", "--verbose", ".", env={"PYTHONIOENCODING": "cp1252"})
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
        (["fix", "--convert", "."], "not a repository"),
        (["convert", "absent.pt"], "no such file"),
    ],
)
def test_bad_usage_gets_one_clear_line(arguments, message):
    outcome = picklegate(*arguments)
    assert (outcome.code, outcome.out, outcome.err.count("\n")) == (2, "", 1)
    assert message in outcome.err


def test_many_failures_fit_a_screen_with_the_worst_first(monkeypatch):
    for number in range(60):
        write(f"a{number}/m.pkl", naming(*(f"pkg{number}.Net{each}" for each in range(9))))
        write(f"text{number}.pkl", b"(lp0\r\n.")
    write("z.pkl", BAD)
    lines = picklegate("check", ".").out.splitlines()
    errors = [line for line in lines if line.startswith("error")]
    assert len(lines) <= 40 and errors[0] == "error[dangerous]: z.pkl"
    assert f"Left out: {61 - len(errors)} more failing files" in "\n".join(lines)
    assert "more warnings" in "\n".join(lines)
    verbose = picklegate("check", "--verbose", ".").out
    annotated = picklegate("check", "--format", "github", ".").out
    monkeypatch.setenv("CI", "true")
    in_ci = picklegate("check", ".").out
    assert in_ci in annotated
    for complete in (verbose, in_ci):
        assert all(f"pkg{number}.Net8" in complete for number in range(60))


def test_the_last_line_names_the_policy_and_counts_trusted_files_apart():
    write("m.pkl", BAD)
    picklegate("trust", "m.pkl", "--reason", "The download says so.")
    assert picklegate("check", ".").out.endswith(
        "2 files: 1 trusted, 1 without a pickle; policy .picklegate.yaml\n"
    )
    assert check(".").json["summary"].items() >= {"passed": 1, "trusted": 1}.items()
    outcome = picklegate("check", "--no-policy", ".")
    assert outcome.code == 1 and outcome.out.endswith("--no-policy, so the defaults applied\n")
    assert "picklegate trust" not in outcome.out


@posix_only
@pytest.mark.parametrize(("setting", "has_colour"), [("", True), ("1", False)])
def test_a_terminal_gets_colour_and_prose_of_its_width(files, setting, has_colour):
    import termios

    primary, terminal = os.openpty()
    size = struct.pack("4H", 24, 50, 0, 0)
    pytest.importorskip("fcntl").ioctl(terminal, termios.TIOCSWINSZ, size)
    environment = os.environ | {"NO_COLOR": setting, "TERM": "xterm", "COLUMNS": ""}
    subprocess.run([*COMMAND, "check", "."], stdout=terminal, env=environment)
    shown = os.read(primary, 1 << 16).decode()
    assert ("\x1b[" in shown) == has_colour
    assert shown.startswith("Loading a pickle imports and calls the names\r\ninside it.")
    assert 'picklegate trust bad.pkl --reason "Reviewed and accepted."' in shown
