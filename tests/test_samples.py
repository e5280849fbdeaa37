"""Every sample file, against the answers that real loaders gave for it."""

import shutil

import pytest

from tests.support import (
    GUARD,
    GUARDS,
    ROOT,
    WRITTEN,
    check,
    manifest,
    picklegate,
    policy,
    sample,
    shell,
    write,
)

ROWS = manifest(WRITTEN)
PICKLES = [row for row in ROWS if row["kind"] == "pickle"]
CRAFTED = ROOT / "tests/data/cases/crafted"
EXCUSED = ROOT / "tests/data/cases/excused/files"
by_path = {"ids": lambda row: row["path"]}


@pytest.mark.parametrize("row", ROWS, **by_path)
def test_lists_exactly_what_the_loader_imports(row):
    (file,) = check(WRITTEN / row["path"]).json["files"]
    rules = {finding["rule"] for finding in file["findings"]}
    assert file["globals"] == sorted(row["globals"])
    assert (file["status"] == "skipped") == (row["kind"] == "no-pickle")
    assert ("unreadable" in rules) == (row["kind"] == "unreadable")
    assert ("content-missing" in rules) == (row["kind"] == "pointer")


@pytest.mark.parametrize("row", manifest(GUARDS), **by_path)
def test_no_guard_gets_through(row):
    (file,) = check(GUARDS / row["path"]).json["files"]
    assert file["status"] == "fail"
    assert "canary_pkg.touch" in file["globals"]


@pytest.mark.parametrize("row", manifest(CRAFTED / "files"), **by_path)
def test_no_crafted_file_gets_through(row):
    policy((CRAFTED / "policy.yaml").read_bytes())
    write(row["path"], (CRAFTED / "files" / row["path"]).read_bytes())
    assert check(row["path"]).failed == [row["path"]]


@pytest.mark.parametrize("row", manifest(EXCUSED), **by_path)
def test_whatever_a_loader_would_import_counts(row):
    (file,) = check(EXCUSED / row["path"]).json["files"]
    assert file["status"] == "fail"
    assert any(name.startswith(("canary_pkg.", "utils.")) for name in file["globals"])


@pytest.mark.parametrize(
    "path",
    [
        "torch/all_dtypes.pt",
        "torch/quantized.pt",
        "torch/sparse.pt",
        "torch/state_dict_legacy.pth",
        "torch/tensor_plain_pickle_proto2.pkl",
        "torch/dcp/.metadata",
        "hub/sft/optimizer.bin",
        "trainer/sft_lora/checkpoint-2/rng_state.pth",
        "trainer/tf4_numpy1/checkpoint-2/rng_state.pth",
        "joblib/mixed_arrays.joblib",
    ],
)
def test_ordinary_state_needs_no_policy(path):
    assert check(WRITTEN / path).code == 0


def test_enums_by_getattr_pass_with_the_huggingface_preset():
    policy("presets: [huggingface]")
    assert check(WRITTEN / "trainer").code == 0


def test_library_files_pass_on_presets_unless_they_name_project_code():
    policy("presets: [huggingface, axolotl, lightning, sklearn, pandas, xgboost, lightgbm]")
    folders = (
        "sklearn",
        "pandas",
        "boosting",
        "joblib",
        "lightning",
        "trainer",
        "hub",
        "accelerate",
    )
    assert check(*(WRITTEN / folder for folder in folders)).verdicts == {
        ("not-allowed", "training.arguments.CustomTrainingArguments")
    }


def test_a_bound_method_needs_its_own_name_and_not_getattr():
    policy("presets: [sklearn]")
    assert check(WRITTEN / "archives/project_with_joblib.zip").verdicts == {
        ("not-allowed", "mytext.Analyzer"),
        ("not-allowed", "mytext.Analyzer.tokenize"),
    }


@pytest.mark.parametrize("row", PICKLES, **by_path)
def test_the_first_suggested_commands_make_it_pass_and_admit_no_guard(row):
    path = row["path"]
    write(path, sample(path))
    commands = {
        next(
            fix["command"]
            for fix in finding["fixes"]
            if fix["kind"] in ("preset", "allow", "trust")
        )
        for finding in check(path).findings
    }
    for command in commands:
        assert shell(command).code == 0
    assert check(path).code == 0
    write(path, GUARD)
    assert check(path).code == 1


@pytest.mark.parametrize("row", [row for row in ROWS if "weights_only" in row], **by_path)
def test_the_weights_only_verdict_is_torchs(row):
    (file,) = picklegate("inspect", "--format", "json", WRITTEN / row["path"]).json["files"]
    otherwise = "needs-allowlist" if row.get("add_safe_globals") else "blocked"
    assert file["weights_only"]["verdict"] == ("loads" if row["weights_only"] else otherwise)
    assert bool(file["weights_only"]["snippet"]) == bool(row.get("add_safe_globals"))


def test_init_adopts_them_all(repo):
    shutil.copytree(WRITTEN, "files")
    assert picklegate("init").code == 0
    rules = {rule for rule, _ in check(".").verdicts}
    assert {"dangerous", "unreadable"} <= rules
    only_not_allowed = [
        file["path"]
        for file in check(".").json["files"]
        if {finding["rule"] for finding in file["findings"]} == {"not-allowed"}
    ]
    # It holds another package's method, and a function is left to `allow`.
    assert only_not_allowed == ["files/archives/project_with_joblib.zip"]
