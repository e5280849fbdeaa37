import hashlib
import json
from unittest import mock

from picklegate.gate import review
from tests.support import (
    BAD,
    GOOD,
    ROOT,
    bare,
    check,
    commit,
    naming,
    pickled,
    picklegate,
    policy,
    sample,
    stage,
    text,
    torch_zip,
    write,
)


def test_a_range_shows_the_globals_that_each_file_gained_and_lost(repo):
    before = {
        "m.pkl": naming("collections.Counter", "builtins.set"),
        "cut.pkl": GOOD[:-3],
        "was.pkl": naming("builtins.set"),
    }
    base = commit({**before, "lfs.bin": sample("nopickle/lfs_pointer.bin")})
    commit(
        {
            "m.pkl": naming("collections.deque", "builtins.set"),
            "new.pkl": naming("builtins.set"),
            "cut.pkl": GOOD,
            "lfs.bin": GOOD,
            "was.pkl": "text",
        }
    )
    outcome = check("--from-ref", base)
    assert outcome.code == 0
    assert {path: file["changes"] for path, file in outcome.files.items()} == {
        "m.pkl": {"added": ["collections.deque"], "removed": ["collections.Counter"]},
        "new.pkl": {"added": ["builtins.set"], "removed": []},
        "was.pkl": {"added": [], "removed": ["builtins.set"]},
        "cut.pkl": None,
        "lfs.bin": None,
    }
    assert (
        "m.pkl: gains collections.deque; loses collections.Counter"
        in picklegate("check", "--from-ref", base).out
    )
    assert "gains" not in picklegate("hook", "--from-ref", base).out


def test_a_new_exemption_says_what_it_lets_through(repo):
    commit({"a.pkl": BAD, "old/b.pkl": naming("pkg.Net"), "docs/a.md": "text"})
    trust = f"{{path: a.pkl, sha256: '{hashlib.sha256(BAD).hexdigest()}'}}"
    stage({".picklegate.yaml": f"trust: [{trust}]\nexclude: [old/, docs/]"})
    messages = [each["message"].partition("; ")[2] for each in check("--staged").json["warnings"]]
    assert messages == [
        "that lets through os.system",
        "that lets through pkg.Net",
        "that lets through nothing that would fail today",
    ]


def test_under_the_bases_policy_the_author_is_told_to_merge_theirs_first(repo):
    base = commit()
    commit(
        {
            ".picklegate.yaml": "allow: [pkg.Net]",
            "a.pkl": naming("pkg.Net"),
            "b.pkl": naming("pkg.Other"),
        }
    )
    files = check("--from-ref", base, "--policy-ref", base).files
    assert "Merge the policy change first" in files["a.pkl"]["advice"][0]
    assert not any(fix["policy"] for fix in files["a.pkl"]["findings"][0]["fixes"])
    assert files["b.pkl"]["findings"][0]["fixes"][-1]["kind"] == "allow"


def test_a_hub_token_in_training_arguments_fails_and_is_not_shown():
    token = "hf_" + "aB3" * 12
    write(
        "training_args.bin",
        torch_zip(
            pickled(
                bare("transformers.training_args.TrainingArguments"),
                b"}",
                text("hub_token"),
                text(token),
                b"sb",
            )
        ),
    )
    write("other/training_args.bin", sample("hub/sft/training_args.bin"))
    policy("presets: [huggingface]")
    outcome = check(".")
    assert (outcome.failed, outcome.verdicts) == (["training_args.bin"], {("secret", None)})
    assert outcome.code == 1 and token not in outcome.out + picklegate("check", ".").out


def test_converted_line_ends_get_their_own_message_and_no_trust():
    folder = ROOT / "tests/data/cases/reports"
    broken, doubtful = (
        picklegate("check", folder / f"{name}_crlf.pkl") for name in ("array", "words")
    )
    assert (broken.code, doubtful.code) == (1, 0)
    for outcome in (broken, doubtful):
        assert "line ends" in " ".join(outcome.out.split()) and "`-text`" in outcome.out
        assert "picklegate trust" not in outcome.out


def test_each_new_trust_entry_is_tried_on_few_files(repo, monkeypatch):
    paths = [f"runs/{number}/model.pkl" for number in range(200)]
    commit(dict.fromkeys(paths, BAD))
    sha256 = hashlib.sha256(BAD).hexdigest()
    trust = [{"path": path, "sha256": sha256} for path in paths]
    stage({".picklegate.yaml": json.dumps({"trust": trust})})
    permits = mock.Mock(wraps=review.permits)
    monkeypatch.setattr(review, "permits", permits)
    warnings = check("--staged").json["warnings"]
    assert [each["message"].endswith("through os.system") for each in warnings] == [True] * 200
    assert permits.call_count < 10 * len(paths)
