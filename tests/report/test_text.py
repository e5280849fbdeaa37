"""The text report, as someone reads it."""

import pytest

from tests.support import (
    BAD,
    GOOD,
    ROOT,
    call,
    check,
    commit,
    git,
    naming,
    pickled,
    picklegate,
    policy,
    ref,
    sample,
    stage,
    write,
)

WHAT_A_PRESET_TRUSTS = "a crafted file can still run code"
FOREST = "sklearn.ensemble._forest.RandomForestClassifier"
TREE = "sklearn.tree._classes.DecisionTreeClassifier"


def said(*arguments):
    """A command's output with its wrapping undone."""
    return " ".join(picklegate(*arguments).out.split())


def test_what_a_preset_trusts_is_said_once_wherever_one_is_offered():
    write("a.pkl", naming(FOREST))
    write("b.pkl", naming("pandas.core.frame.DataFrame"))
    write("c.joblib", (ROOT / "tests/data/cases/reports/search.joblib").read_bytes())
    for paths in (["."], ["c.joblib"], [".", "--verbose"]):
        assert said("check", *paths).count(WHAT_A_PRESET_TRUSTS) == 1
    assert WHAT_A_PRESET_TRUSTS not in check("a.pkl").out
    assert WHAT_A_PRESET_TRUSTS not in said("allow", "--preset", "sklearn")
    assert WHAT_A_PRESET_TRUSTS not in said("fix", "b.pkl")


def test_presets_go_unexplained_where_none_is_offered():
    write("a.pkl", naming("pkg.Net"))
    write("b.pkl", naming(FOREST, "os.system"))
    report = said("check", ".")
    assert WHAT_A_PRESET_TRUSTS not in report and "--preset" not in report


def test_without_a_policy_a_librarys_names_are_still_ordinary():
    write("training_args.bin", sample("hub/sft/training_args.bin"))
    report = said("check", "--no-policy", ".")
    assert "ordinary names from transformers" in report and "A hostile file can use them" in report
    assert "TrainingArguments" not in report and "picklegate fix" not in report
    assert not any(
        fix["policy"] for each in check("--no-policy", ".").findings for fix in each["fixes"]
    )


@pytest.mark.parametrize("options", [[], ["--verbose"]])
def test_a_hint_is_printed_once(options):
    for number in range(4):
        write(f"{number}.pkl", naming(f"__main__.Net{number}"))
    report = said("check", ".", *options)
    assert report.count("error[") == 4 and report.count("hint:") == 1


def test_files_that_one_preset_clears_are_folded():
    write("a.pkl", naming(FOREST))
    write("b.pkl", naming(TREE))
    write("c.pkl", naming(TREE, "pkg.Net"))
    report = said("check", ".")
    assert "a.pkl, and 1 more like it 2 ordinary names from sklearn, which a preset would" in report
    assert "c.pkl pkg.Net" in report


def test_folded_files_each_get_their_command_or_are_counted():
    for number in range(6):
        write(f"{number}.pkl", BAD)
    report = said("check", ".")
    assert report.count("picklegate trust") == 3 and "and 3 more, which `--verbose`" in report
    assert said("check", ".", "--verbose").count("picklegate trust") == 6


def test_only_verbose_gives_offsets_and_skipped_files(monkeypatch):
    policy("exclude: [old.pkl]")
    write("bad.pkl", BAD)
    write("cut.pkl", GOOD[:-3])
    write("old.pkl", BAD)
    write("train.py", "import torch")
    verbose = said("check", ".", "--verbose")
    assert "byte 20" in verbose
    assert "skipped: train.py (holds no pickle)" in verbose
    assert "skipped: old.pkl (excluded by .picklegate.yaml)" in verbose
    for in_ci in ("", "true"):
        monkeypatch.setenv("CI", in_ci)
        report = said("check", ".")
        assert "byte " not in report and "train.py" not in report


def test_a_clean_run_counts_no_zeros(repo):
    assert said("check", "--staged").startswith("picklegate: 0 files to check;")
    stage({"a.py": "", "b.py": ""})
    assert said("check", "--staged").startswith("picklegate: 2 files: no pickles;")


def test_a_trust_entry_that_strict_overrides_is_mentioned():
    write("m.pkl", BAD)
    write("base.yaml", "strict: true")
    picklegate("trust", "m.pkl", "--reason", "Reviewed.")
    report = said("check", "m.pkl", "--base-policy", "base.yaml")
    assert "The trust entry at .picklegate.yaml:3 does not count" in report and "`strict`" in report


def test_strict_is_named_where_it_is_why_an_entry_does_not_count():
    write("m.pkl", BAD)
    picklegate("allow", "os.system", "--dangerous", "--path", "m.pkl", "--reason", "Reviewed.")
    write("strict.yaml", "strict: true")
    assert "strict.yaml is `strict`" in said("check", "m.pkl", "--base-policy", "strict.yaml")
    write("denying.yaml", "strict: true\ndeny: [os.*]")
    assert "`strict`" not in said("check", "m.pkl", "--base-policy", "denying.yaml")


@pytest.mark.parametrize(
    ("name", "is_warned_of"),
    [
        ("canary_pkg.touch", True),
        ("xml.sax.make_parser", True),
        ("ours.build", False),
        ("logging.getLogger", False),
    ],
)
def test_a_file_that_calls_an_unknown_function_is_not_to_be_loaded(repo, name, is_warned_of):
    stage({"ours.py": "def build(): ...", "m.pkl": pickled(call(name))})
    report = said("check", "m.pkl")
    assert "loading calls" in report
    assert ("do not load the file unless" in report) == is_warned_of


def test_the_summary_says_when_only_a_base_policys_restrictions_applied(repo):
    write("base.yaml", "presets: [sklearn]")
    write("m.pkl", naming(FOREST))
    git("config", "picklegate.basePolicy", "base.yaml")
    assert said("check", "--no-policy", "m.pkl").endswith(
        "1 failed; --no-policy, so the defaults applied, with the restrictions of base.yaml"
    )
    named = said("check", "--no-policy", "m.pkl", "--base-policy", "base.yaml")
    assert named.endswith("1 passed; --no-policy, so base.yaml applied")


def test_under_the_bases_policy_the_first_refusal_says_to_merge_the_policy_alone(repo):
    base = commit({"README": "first"})
    commit({"m.pkl": naming("pkg.Net")})
    assert "on its own" in said("check", "--from-ref", base, "--policy-ref", base)
    assert "on its own" not in said("check", "--from-ref", base)


def test_a_weights_only_finding_is_offered_conversion_and_no_entry(repo):
    policy("weights-only: ['*.pth.tar']")
    stage({"model.pth.tar": sample("torch/checkpoint_namespace.pth.tar")})
    report = said("check", "model.pth.tar")
    assert "error[weights-only]" in report and "picklegate fix --convert" in report
    assert report.count("picklegate fix") == 1 and "picklegate trust" not in report
    findings = check("model.pth.tar").findings
    fixes = next(each["fixes"] for each in findings if each["rule"] == "weights-only")
    assert [fix["kind"] for fix in fixes] == ["convert", "remove"]
    assert fixes[0]["command"] == "picklegate fix --convert model.pth.tar"
    assert picklegate("fix", "model.pth.tar").code == 1


def test_the_worst_finding_is_the_one_that_is_shown():
    write("cut.pkl", naming("pkg.Net")[:-1])
    lesser = [ref(f"asyncio.thing{number}") for number in range(8)]
    bytecode = call("dill._dill._create_code")
    write("code.pkl", pickled(*lesser, ref("builtins.__dict__"), bytecode))
    assert "error[unreadable]: cut.pkl" in said("check", "cut.pkl")
    report = said("check", "code.pkl")
    assert (
        "code.pkl dill._dill._create_code" in report and "more, which `--verbose` lists" in report
    )


def test_a_file_that_was_not_read_is_named_with_its_cause_in_every_format():
    write("partly.zip", (ROOT / "tests/data/cases/partly-read.zip").read_bytes())
    write("firmware.bin", bytes(range(1, 200)))
    outcome = check(".")
    assert outcome.json["summary"].items() >= {"not_read": 2, "passed": 0, "skipped": 0}.items()
    for name in ("text", "github", "sarif"):
        report = said("check", ".", "--format", name)
        assert "no pickles" not in report and "passed" not in report
        for path, file in outcome.files.items():
            assert path in report and file["reason"].removeprefix("not read: ") in report


def test_a_file_is_told_once_to_leave_git(repo):
    stage({"m.pkl": pickled(call("pkg.build"), call("os.system"))})
    assert said("check", "--staged").count("git rm") == 1


def test_what_pre_commit_set_aside_is_said_in_every_format(repo, monkeypatch):
    stage({"given.pkl": GOOD, "left-out.pkl": BAD})
    monkeypatch.setenv("PRE_COMMIT", "1")
    monkeypatch.setenv("GIT_INDEX_FILE", ".git/index")
    for name in ("text", "github", "sarif"):
        assert "1 other file set aside" in said("hook", "given.pkl", "--format", name)
    assert picklegate("hook", "given.pkl", "--format", "json").json["summary"]["set_aside"] == 1
