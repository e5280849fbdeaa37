"""On a project that real DVC wrote (see tests/data/dvc/make.sh), and on pointers by hand."""

import hashlib
import json
import os
import shutil
from pathlib import Path

import pytest

from tests.support import (
    BAD,
    GOOD,
    ROOT,
    check,
    commit,
    git,
    picklegate,
    policy,
    posix_only,
    stage,
    torch_zip,
    write,
)

OUTPUTS = ["model.pkl", "models/nested/é.pkl", "pipeline/work/out.pkl"]
BASE = ("--base-policy", "../org.yaml")


def md5(content):
    return hashlib.md5(content).hexdigest()


def pointer(path, content):
    return f"outs:\n- md5: {md5(content)}\n  hash: md5\n  path: {path}\n"


def lock(path, content, *stages):
    definition = {"cmd": "train", "outs": [{"path": path, "hash": "md5", "md5": md5(content)}]}
    return json.dumps({"schema": "2.0", "stages": dict.fromkeys(stages or ["train"], definition)})


def warnings(outcome):
    return {each["path"]: each["message"] for each in outcome.json["warnings"]}


@pytest.fixture
def project(repo):
    shutil.unpack_archive(ROOT / "tests/data/dvc/project.tar.gz")
    git("add", "-A")
    assert "model.pkl" not in git("ls-files").split()


def without_workspace():
    os.unlink("model.pkl")
    shutil.rmtree("models")
    shutil.rmtree("pipeline/work")


def without_cache():
    shutil.rmtree(".dvc/cache")


@pytest.mark.parametrize("remove", [without_cache, without_workspace])
@pytest.mark.parametrize("scope", ["--staged", "--all", "."])
def test_outputs_are_judged_under_their_own_paths(project, remove, scope):
    assert set(OUTPUTS) <= set(check(scope).failed)
    remove()
    outcome = check(scope)
    assert [path for path in outcome.failed if not path.startswith(".dvc/")] == OUTPUTS
    assert ("dangerous", "posix.system") in outcome.verdicts
    assert warnings(outcome) == {}


def test_fix_admits_an_output_and_prune_keeps_the_entry(project):
    assert picklegate("fix").code == 1
    assert check("--staged").failed == ["model.pkl"]
    written = Path(".picklegate.yaml").read_bytes()
    assert picklegate("prune").code == 0
    without_workspace()
    without_cache()
    assert picklegate("prune").code == 1
    assert Path(".picklegate.yaml").read_bytes() == written


def test_missing_content_warns_and_under_strict_fails(project):
    without_workspace()
    without_cache()
    missing = ["model.pkl", "models", "pipeline/work/out.pkl"]
    outcome = check("--staged")
    assert (outcome.code, outcome.json["summary"]["not_read"]) == (0, 3)
    assert [path for path, text in warnings(outcome).items() if "dvc pull" in text] == missing

    write("../org.yaml", "strict: true")
    stage({".picklegate.yaml": "exclude: [models]"})
    outcome = check("--staged", *BASE)
    assert (outcome.failed, outcome.verdicts) == (missing, {("content-missing", None)})


def test_the_caches_version_comes_before_the_workspaces(project):
    write("model.pkl", GOOD)
    assert "model.pkl" in check("--staged").failed


def test_another_version_in_the_workspace_is_judged_with_a_warning(project):
    without_cache()
    write("model.pkl", GOOD)
    write("pipeline/work/out.pkl", BAD)
    outcome = check("--staged")
    assert outcome.files["model.pkl"]["status"] == "pass"
    assert ("dangerous", "os.system") in outcome.verdicts
    assert list(warnings(outcome)) == ["model.pkl", "pipeline/work/out.pkl"]
    assert "dvc status" in warnings(outcome)["model.pkl"]

    write("../org.yaml", "strict: true")
    (finding,) = check("--staged", *BASE).files["model.pkl"]["findings"]
    assert finding["rule"] == "content-missing" and "`dvc commit`" in finding["message"]


@pytest.mark.parametrize("removed", [["nested/é.pkl"], ["nested/é.pkl", "notes.txt"]])
def test_a_folder_that_is_partly_here_is_missing_too(project, removed):
    without_cache()
    for name in removed:
        os.unlink(f"models/{name}")
    assert check("--staged").files["models"]["reason"].startswith("not read")
    write("../org.yaml", "strict: true")
    assert "models" in check("--staged", *BASE).failed


@posix_only
def test_outputs_that_are_links_into_a_shared_cache(project):
    without_cache()
    os.mkdir("../shared")
    for number, path in enumerate(OUTPUTS):
        os.rename(path, f"../shared/{number}")
        os.symlink(os.path.abspath(f"../shared/{number}"), path)
    outcome = check("--staged")
    assert (outcome.failed, warnings(outcome)) == (OUTPUTS, {})


def test_a_folder_with_a_file_that_dvc_ignores(project):
    without_cache()
    stage({".dvcignore": "*.log\n"})
    write("models/train.log", "text")
    outcome = check("--staged")
    assert (outcome.failed, list(warnings(outcome))) == (OUTPUTS, ["models"])
    assert "dvc pull" not in outcome.out


def test_a_dvc_2_folder_with_windows_line_ends(repo):
    write("models/m.pkl", GOOD)
    write("models/notes.txt", b"one\r\n")
    rows = [{"md5": md5(GOOD), "relpath": "m.pkl"}, {"md5": md5(b"one\n"), "relpath": "notes.txt"}]
    digest = md5(json.dumps(rows).encode())
    stage({"models.dvc": f"outs:\n- md5: {digest}.dir\n  nfiles: 2\n  path: models\n"})
    write("../org.yaml", "strict: true")
    outcome = check("--staged", *BASE)
    assert (outcome.code, outcome.files["models/m.pkl"]["status"]) == (0, "pass")
    assert list(warnings(outcome)) == ["models"]


@posix_only
@pytest.mark.parametrize("name", ["run:1.pkl", "a:b.pkl", "on", "${x}.pkl"])
def test_an_output_with_an_unusual_name(repo, name):
    write(name, BAD)
    stage({"m.dvc": pointer(name, BAD)})
    assert check("--staged").failed == [name]


MERGED_WDIR = "stages:\n  other: &shared {cmd: x, wdir: release}\n  train: {<<: *shared}\n"
UNRESOLVED = {
    "merged outs": {"m.dvc": f"<<: {{outs: [{{md5: {md5(GOOD)}, path: release/m.pkl}}]}}"},
    "merged wdir": {"m.dvc": "<<: {wdir: release}\n" + pointer("m.pkl", GOOD)},
    "tagged merge": {"m.dvc": "!!merge x: {wdir: release}\n" + pointer("m.pkl", GOOD)},
    "repeated key": {"m.dvc": pointer("release/m.pkl", GOOD) + "outs: []\n"},
    "capital md5": {"m.dvc": f"outs: [{{md5: {md5(GOOD).upper()}, path: release/m.pkl}}]"},
    "absolute": {"m.dvc": pointer("/srv/work/release/m.pkl", GOOD)},
    "out and back": {"m.dvc": pointer("../work/release/m.pkl", GOOD)},
    "named remote": {"m.dvc": pointer("remote://here/m.pkl", GOOD)},
    "backslash": {"m.dvc": pointer("release\\m.pkl", GOOD)},
    "merged stage": {"dvc.lock": lock("m.pkl", GOOD), "dvc.yaml": MERGED_WDIR},
    "variable": {
        "dvc.lock": lock("m.pkl", GOOD, "train@release"),
        "dvc.yaml": "stages:\n  train: {foreach: [release], do: {cmd: x, wdir: '${item}'}}",
    },
    "no list": {"m.dvc": "outs: 3"},
    "no path": {"m.dvc": "outs: [{md5: a}]"},
    "no YAML": {"m.dvc": "["},
    "no mapping": {"m.dvc": "- a"},
}


@pytest.mark.parametrize("files", UNRESOLVED.values(), ids=UNRESOLVED)
def test_a_pointer_that_is_not_understood_fails_where_that_matters(repo, files):
    path = next(iter(files))
    write("release/m.pkl", GOOD)
    stage(files)
    outcome = check("--staged")
    assert (outcome.code, outcome.json["summary"]["not_read"]) == (0, 1)
    assert list(warnings(outcome)) == [path]

    for demand in ("no-pickle: [release/]", "weights-only: [release/]"):
        policy(demand)
        assert check("--all").failed == [path]
    policy(f"no-pickle: [release/]\nexclude: [{path}]")
    assert check("--all").code == 0
    for demand in ("strict: true", "no-pickle: [release/]"):
        write("../org.yaml", demand)
        assert check("--all", *BASE).failed == [path]


def test_an_output_in_cloud_storage_is_under_no_path_of_the_policy(repo):
    stage({"m.dvc": pointer("s3://bucket/m.pkl", GOOD), ".picklegate.yaml": "no-pickle: ['**']"})
    outcome = check("--staged")
    assert (outcome.code, outcome.json["summary"]["not_read"]) == (0, 1)
    write("../org.yaml", "strict: true")
    assert check("--staged", *BASE).failed == ["m.dvc"]


def test_a_null_wdir_is_no_folder(repo):
    write("m.pkl", BAD)
    stage({"m.dvc": "wdir: null\n" + pointer("m.pkl", BAD)})
    assert check("--staged").failed == ["m.pkl"]


def test_merge_keys_that_cannot_move_an_output_are_no_obstacle(repo):
    write("m.pkl", BAD)
    pipeline = "stages:\n  other: &shared {cmd: x}\n  train: {<<: *shared, outs: [m.pkl]}\n"
    stage({"dvc.lock": lock("m.pkl", BAD), "dvc.yaml": pipeline})
    assert check("--staged").failed == ["m.pkl"]


def test_one_unresolved_stage_hides_no_other(repo):
    write("release/m.pkl", BAD)
    stage({"dvc.lock": lock("m.pkl", BAD, "train", "other"), "dvc.yaml": MERGED_WDIR})
    outcome = check("--staged")
    assert (outcome.failed, list(warnings(outcome))) == (["release/m.pkl"], ["dvc.lock"])


def test_a_stage_that_was_removed_is_not_missed(repo):
    stage({"dvc.lock": lock("old.pkl", GOOD, "old"), "dvc.yaml": "stages: {new: {cmd: x}}"})
    write("../org.yaml", "strict: true")
    assert check("--staged", *BASE).code == 0


def test_a_pipeline_that_has_not_run_has_no_outputs(repo):
    commit({".picklegate.yaml": "no-pickle: [release/]"})
    stage({"dvc.yaml": MERGED_WDIR})
    outcome = check("--staged")
    assert (outcome.code, warnings(outcome)) == (0, {})


def test_moving_an_output_in_the_pipeline_alone_rechecks_it(project):
    commit({".picklegate.yaml": "allow: [pkg.Trained]\nno-pickle: [release/]"})
    moved = Path("pipeline/dvc.yaml").read_text().replace("wdir: work", "wdir: ../release")
    stage({"pipeline/dvc.yaml": moved})
    assert check("--staged").failed == ["release/out.pkl"]


def test_a_second_pointer_to_one_path_hides_nothing(project):
    write(f".dvc/cache/files/md5/{md5(GOOD)[:2]}/{md5(GOOD)[2:]}", GOOD)
    stage({"z.dvc": pointer("model.pkl", GOOD)})
    assert "model.pkl" in check("--staged").failed


def test_weights_only_applies_to_an_output(repo):
    checkpoint = torch_zip(GOOD)  # protocol 4, which torch's restricted loader does not take
    write("m.pt", checkpoint)
    stage({"m.pt.dvc": pointer("m.pt", checkpoint)})
    assert check("--staged").code == 0
    stage({".picklegate.yaml": "weights-only: [m.pt]"})
    assert check("--staged").verdicts == {("weights-only", None)}


@posix_only
def test_a_link_brings_an_output_under_no_pickle(project):
    commit({".picklegate.yaml": "exclude: [models/, model.pkl, work/]\nno-pickle: [release/]"})
    os.symlink("models/nested", "release")
    git("add", "release")
    assert check("--staged").failed == ["release/é.pkl"]


@posix_only
@pytest.mark.parametrize("path", ["../outside/m.pkl", "{}/outside/m.pkl", "link", "link/m.pkl"])
def test_a_change_cannot_have_a_file_outside_the_repository_opened(repo, path):
    write("../outside/m.pkl", BAD)
    os.symlink("../outside", "link")
    git("add", "link")
    stage({"m.dvc": pointer(path.format(repo.parent), BAD)})
    outcome = check("--staged")
    assert outcome.code == 0 and "not read" in warnings(outcome)["m.dvc"]


def test_a_committed_file_does_not_count_as_the_cache(repo):
    write("m.pkl", BAD)
    planted = f".dvc/cache/files/md5/{md5(BAD)[:2]}/{md5(BAD)[2:]}"
    stage({"m.dvc": pointer("m.pkl", BAD), planted: GOOD})
    assert check("--staged").failed == ["m.pkl"]


def test_aliases_cannot_multiply_outputs(repo):
    rows = ", ".join(["*file"] * 200)
    outs = ", ".join(["*out"] * 200)
    stages = ", ".join(f"s{number}: *stage" for number in range(200))
    multiplied = f"""
        schema: '2.0'
        a: &file {{relpath: a, md5: {md5(GOOD)}}}
        b: &out {{path: p, files: [{rows}]}}
        c: &stage {{outs: [{outs}]}}
        stages: {{{stages}}}
    """
    stage({"dvc.lock": multiplied})
    assert "is used twice" in warnings(check("--staged"))["dvc.lock"]


def test_a_pointer_that_is_not_understood_passes_where_the_base_policy_excludes_it(repo):
    stage({"m.pkl.dvc": "outs: 1\n"})
    write("../org.yaml", "strict: true")
    assert check("--staged", *BASE).failed == ["m.pkl.dvc"]
    write("../org.yaml", "strict: true\nexclude: [m.pkl.dvc]")
    assert check("--staged", *BASE).code == 0


def test_an_output_in_cloud_storage_cannot_lie_under_a_base_no_pickle(repo):
    stage({"m.pkl.dvc": pointer("s3://made-up/m.pkl", GOOD)})
    write("../org.yaml", "no-pickle: [release/]")
    assert check("--staged", *BASE).code == 0


@pytest.mark.parametrize(
    ("wdir", "written", "path"),
    [(".", "models\\model.pkl", "models/model.pkl"), ("a\\b", ".\\..\\m.pkl", "a/m.pkl")],
)
def test_a_lock_file_from_windows(repo, wdir, written, path):
    write(path, BAD)
    pipeline = json.dumps({"stages": {"train": {"cmd": "train", "wdir": wdir}}})
    stage({"dvc.lock": lock(written, BAD), "dvc.yaml": pipeline})
    outcome = check("--staged")
    assert (outcome.failed, warnings(outcome)) == ([path], {})


@pytest.mark.parametrize("written", ["..\\m.pkl", "C:\\work\\m.pkl", "\\\\host\\share\\m.pkl"])
def test_backslashes_lead_no_output_out_of_the_repository(repo, written):
    write("../m.pkl", BAD)
    stage({"dvc.lock": lock(written, BAD)})
    assert "not a path inside" in warnings(check("--staged"))["dvc.lock"]


@pytest.mark.parametrize(
    ("name", "cached"),
    [("m.pkl", GOOD), ("weights", GOOD), ("m.pkl", b""), ("m.pkl", bytes(len(BAD)))],
    ids=["another size", "any name", "empty", "zeros"],
)
def test_a_damaged_object_in_the_cache_is_missing(repo, name, cached):
    assert len(GOOD) != len(BAD)
    write(f".dvc/cache/files/md5/{md5(BAD)[:2]}/{md5(BAD)[2:]}", cached)
    stage({"m.dvc": pointer(name, BAD) + f"  size: {len(BAD)}\n"})
    outcome = check("--staged")
    assert outcome.json["summary"]["not_read"] == 1 and "damaged" in warnings(outcome)[name]
    write("../org.yaml", "strict: true")
    assert check("--staged", *BASE).verdicts == {("content-missing", None)}
    write(name, BAD)
    assert check("--staged").verdicts == {("dangerous", "os.system")}


def test_a_cached_folder_must_add_up_to_its_pointers_size(project):
    without_workspace()
    (listing,) = Path(".dvc/cache").rglob("*.dir")
    rows = {row["relpath"]: row["md5"] for row in json.loads(listing.read_bytes())}
    cut_short = Path(".dvc/cache/files/md5", rows["notes.txt"][:2], rows["notes.txt"][2:])
    cut_short.chmod(0o644)
    cut_short.write_bytes(b"")
    assert "damaged" in warnings(check("--staged"))["models"]
