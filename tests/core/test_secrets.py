"""The rule `secret`, through `check`."""

import gzip
import io
import re
import zipfile

import pytest

from tests.support import (
    bare,
    check,
    pickled,
    picklegate,
    policy,
    sample,
    stage,
    tarred,
    text,
    torch_zip,
    write,
    zipped,
)

TOKEN = "hf_" + "aB" * 17
LENIENT = "presets: [huggingface]\nallow: [mine.*]\n"


def arguments(token, kind="transformers.training_args.TrainingArguments"):
    return torch_zip(pickled(bare(kind), b"}", text("hub_token"), text(token), b"sb"))


@pytest.mark.parametrize(
    ("name", "data"),
    [
        ("training_args.bin", arguments(TOKEN)),
        ("training_args.bin", arguments(TOKEN, "mine.Settings")),
        ("renamed.bin", arguments(TOKEN)),
        ("renamed.bin", arguments(f"https://me:{TOKEN}@example.org", "mine.SFTConfig")),
        ("run.zip", zipped({"a.bin": arguments(TOKEN)}, zipfile.ZIP_DEFLATED)),
        ("run.tgz", gzip.compress(tarred({"a.pkl": pickled(b"}"), "a.bin": arguments(TOKEN)}))),
    ],
    ids=range(6),
)
def test_a_token_fails_whatever_is_allowed(name, data):
    policy(LENIENT)
    write(name, data)
    outcome = check(name)
    assert (outcome.code, outcome.verdicts) == (1, {("secret", None)})


def test_arguments_without_a_token_pass():
    policy(LENIENT)
    write("training_args.bin", sample("hub/sft/training_args.bin"))
    write("masked.bin", arguments("<HUB_TOKEN>"))
    assert check("training_args.bin", "masked.bin").code == 0


@pytest.mark.parametrize(
    "command",
    [
        *(["check", "--verbose", "--format", each] for each in ("text", "json", "sarif", "github")),
        ["inspect", "--decompile"],
        ["inspect", "--decompile", "--format", "json"],
    ],
    ids=" ".join,
)
def test_the_token_is_never_printed(command):
    write("training_args.bin", arguments(TOKEN))
    outcome = picklegate(*command, "training_args.bin")
    assert outcome.code == 1 and "Hugging Face token" in outcome.out
    assert TOKEN[3:] not in outcome.out + outcome.err


def test_converting_clears_it(repo):
    def with_token(key):
        return key[1] + text(TOKEN)

    with zipfile.ZipFile(io.BytesIO(sample("hub/sft/training_args.bin"))) as archive:
        members = {name: archive.read(name) for name in archive.namelist()}
    (name,) = [each for each in members if each.endswith("data.pkl")]
    members[name] = re.sub(rb"(?s)(\0hub_token(?:q.|r....))N", with_token, members[name])
    stage({".picklegate.yaml": LENIENT, "run/training_args.bin": zipped(members)})
    assert check("--staged").verdicts == {("secret", None)}
    assert picklegate("fix", "--convert").code == 0
    assert check("--staged").code == 0
    assert TOKEN not in (repo / "run" / "training_args.json").read_text()


@pytest.mark.parametrize("settings", ["exclude: [a.bin]", "no-pickle: [a.bin]"])
def test_only_an_exemption_lifts_the_rule(settings):
    policy(settings)
    write("a.bin", arguments(TOKEN))
    assert (("secret", None) in check("a.bin").verdicts) == settings.startswith("no-pickle")


def test_the_report_says_to_revoke_the_token():
    write("training_args.bin", arguments(TOKEN))
    assert "revoke" in picklegate("check", "training_args.bin").out
