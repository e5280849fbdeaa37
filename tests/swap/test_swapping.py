"""What `fix --convert` does with files that git, or the file system, treats specially."""

import json
import os
import stat
import zipfile
from pathlib import Path

import pytest

from tests.convert.making import CASES, checkpoint, header_of, mapping, tensor
from tests.support import (
    COMMAND,
    bare,
    check,
    commit,
    git,
    naming,
    needs_lfs,
    picklegate,
    posix_only,
    run,
    sample,
    shell,
    stage,
    text,
    torch_zip,
    write,
    zipped,
)
from tests.swap.runs import (
    ARGUMENTS,
    OTHER_ARGUMENTS,
    POLICY,
    RNG_STATE,
    converted_lengths,
    save_model,
    staged,
    state,
    way_back,
)

OWN = naming("pkg.Net")  # which needs an entry


def test_a_folder_that_was_converted_once_and_then_ignored_is_not_staged(repo):
    save_model(1)
    git("add", "-A")
    assert picklegate("fix", "--convert").code == 0
    commit()
    git("rm", "-rq", "--cached", "m")
    commit({".gitignore": "m/"})
    save_model(2)
    before = state()
    assert picklegate("fix", "--convert").code == 0
    assert "ignored by git" in picklegate("fix", "--convert", "m").out
    assert state() == before


def test_an_ignored_policy_is_written_and_not_staged(repo):
    stage({"training_args.bin": ARGUMENTS, "own.pkl": OWN, ".gitignore": POLICY.name})
    assert f"Staged {POLICY}" not in picklegate("fix", "--convert").out
    assert POLICY.exists() and staged() == [".gitignore", "own.pkl", "training_args.json"]


@posix_only
def test_hard_linked_inputs_convert_and_outputs_keep_their_permissions(repo):
    save_model(1)
    write("m/rng_state.pth", RNG_STATE)
    os.chmod("m/pytorch_model.bin", 0o600)
    os.chmod("m/rng_state.pth", 0o750)
    os.mkdir("copy")
    for name in os.listdir("m"):
        os.link(f"m/{name}", f"copy/{name}")
    os.link("m/rng_state.pth", "../outside.pth")
    git("add", "-A")
    assert picklegate("fix", "--convert").code == 0
    assert converted_lengths("m") == converted_lengths("copy") == [1]
    assert Path("../outside.pth").read_bytes() == RNG_STATE
    assert stat.S_IMODE(os.stat("copy/model.safetensors").st_mode) == 0o600
    assert stat.S_IMODE(os.stat("copy/rng_state.pth").st_mode) == 0o750
    assert git("diff") == ""


def test_a_damaged_file_is_named_and_the_rest_convert(repo):
    save_model(1, folder="damaged")
    save_model(2)
    with zipfile.ZipFile("damaged/pytorch_model.bin") as archive:
        members = {name: archive.read(name) for name in archive.namelist()}
    packed = bytearray(zipped(members, zipfile.ZIP_DEFLATED))
    packed[packed.index(b"archive/data/0") + len("archive/data/0")] = 0xFF
    write("damaged/pytorch_model.bin", bytes(packed))
    git("add", "-A")
    outcome = picklegate("fix", "--convert")
    assert outcome.code == 1 and "damaged/pytorch_model.bin was not converted" in outcome.out
    assert converted_lengths() == [2] and not POLICY.exists()
    assert Path("damaged/pytorch_model.bin").read_bytes() == packed


@pytest.mark.parametrize("mark", ["--skip-worktree", "--assume-unchanged"])
@pytest.mark.parametrize("path", ["training_args.bin", POLICY.name])
def test_a_file_whose_edits_git_does_not_see_is_refused(repo, mark, path):
    commit({"training_args.bin": ARGUMENTS, POLICY.name: "version: 1\n"})
    if path == POLICY.name:
        commit({"own.pkl": OWN})
    git("update-index", mark, path)
    write(path, OTHER_ARGUMENTS if path.endswith(".bin") else "allow: [my.Own]\n")
    before = state()
    outcome = picklegate("fix", "--convert")
    assert outcome.code == 1 and "assume-unchanged" in outcome.out + outcome.err
    assert state() == before


def test_a_policy_that_a_sparse_checkout_leaves_out_keeps_its_entries(repo):
    commit({"m/training_args.bin": ARGUMENTS, "m/own.pkl": OWN, POLICY.name: "deny: [pkg.Bad]\n"})
    git("sparse-checkout", "set", "--no-cone", "/m/")
    assert picklegate("fix", "--convert").code == 0
    assert {"deny:", "allow:"} <= set(git("show", f":{POLICY}").split())


@posix_only
def test_a_link_that_would_dangle_is_announced(repo):
    save_model(1)
    os.symlink("m/pytorch_model.bin", "latest.bin")
    git("add", "-A")
    for options in (["--dry-run"], []):
        outcome = picklegate("fix", "--convert", *options)
        assert "the link latest.bin leads to m/pytorch_model.bin" in outcome.out
    assert outcome.code == 0 and converted_lengths() == [1]


def test_two_pickles_for_one_output_are_both_left(repo):
    save_model(1)
    save_model(2, shards=2)
    git("add", "-A")
    before = state()
    outcome = picklegate("fix", "--convert")
    assert outcome.code == 1 and outcome.out.count("would become m/model.safetensors too") == 2
    assert state() == before


def test_the_conversion_of_another_model_is_not_replaced(repo):
    stage({POLICY.name: "no-pickle: ['*']\n", "m/a.pt": checkpoint(mapping(a=tensor((1,), (1,))))})
    assert picklegate("fix", "--convert").code == 0
    stage({"m/a.pth": checkpoint(mapping(a=tensor((2,), (1,))))})
    outcome = picklegate("fix", "--convert")
    assert outcome.code == 1 and "was made from a.pt; rename one" in outcome.out
    assert header_of("m/a.safetensors")["a"]["shape"] == [1]


def test_the_users_own_json_never_gives_way(repo):
    commit({POLICY.name: "no-pickle: [m/]\n", "m/model.json": '{"layers": 2}'})
    stage({"m/model.pt": sample("torch/checkpoint_namespace.pth.tar")})
    before = state()
    assert "may be your own file" in " ".join(picklegate("check", "--staged").out.split())
    outcome = picklegate("fix", "--convert", "m/model.pt")
    assert outcome.code == 1 and "may be your own file" in outcome.out and state() == before
    git("mv", "m/model.pt", "m/weights.pt")
    assert picklegate("fix", "--convert").code == 0


@needs_lfs
def test_a_large_output_in_the_place_of_a_pointer_goes_into_lfs_whole(repo):
    git("lfs", "install", "--local")
    commit({".gitattributes": "*.pt filter=lfs diff=lfs merge=lfs -text\n"})
    stage(
        {POLICY.name: "no-pickle: ['*']\n", "a b[1].pt": checkpoint(mapping(a=tensor((1,), (1,))))}
    )
    assert picklegate("fix", "--convert").code == 0
    commit()
    stage({"a b[1].pt": checkpoint(mapping(a=tensor((5000,), (0,))))})
    assert picklegate("fix", "--convert").code == 0
    size = os.path.getsize("a b[1].safetensors")
    assert size > 20_000 and git("show", ":a b[1].safetensors").endswith(f"size {size}")
    assert git("diff") == ""


@needs_lfs
def test_a_conversion_stays_in_lfs_when_its_folder_moves(repo):
    git("lfs", "install", "--local")
    git("lfs", "track", "*.bin")
    save_model(1, folder="run")
    git("add", "-A")
    assert picklegate("fix", "--convert").code == 0
    git("mv", "run", "m")
    commit()
    os.unlink("m/model.safetensors")
    git("checkout", "m")
    assert converted_lengths() == [1]


@needs_lfs
@pytest.mark.parametrize("stem", ["a", "#a", "!a"])
def test_no_other_tracked_file_is_taken_into_lfs(repo, stem):
    git("lfs", "install", "--local")
    git("lfs", "track", "*.pt")
    stage({POLICY.name: "no-pickle: [m/]\n", "other/b.safetensors": "theirs"})
    write(f"m/{stem}.pt", weights(1))
    write("m/b.pt", weights(1))
    git("add", "-A")
    assert picklegate("fix", "--convert").code == 0
    in_lfs = git("ls-files", ":(attr:filter=lfs)").split()
    assert in_lfs == [f"m/{stem}.safetensors", "m/b.safetensors"]


def test_it_ends_by_listing_the_changes_of_code(repo):
    stage({"best.pt": sample("torch/checkpoint_namespace.pth.tar")})
    stage({POLICY.name: "deny: [argparse.Namespace]\n"})
    outcome = picklegate("fix", "--convert")
    assert outcome.code == check("--staged").code == 0
    ending = outcome.out.partition("Change the code that loads these files:\n")[2]
    assert ending.startswith("    best.pt\n") and "best.plain.pt" in ending
    assert all(line.startswith("    ") for line in ending.splitlines())


def test_no_tensor_is_dropped(repo):
    quantized = CASES / "quantized"
    stage({f"m/{path.name}": path.read_bytes() for path in quantized.iterdir()})
    stage({POLICY.name: "no-pickle: [m/]\n"})
    before = state()
    assert picklegate("fix", "--convert").code == 1 and state() == before


def test_a_single_file_that_was_deleted_for_the_shards_leaves_the_index_too(repo):
    commit({"m/model.safetensors": b"mine"})
    save_model(1, shards=2)
    git("add", "-A")
    assert "delete whichever" in picklegate("fix", "--convert").out
    os.unlink("m/model.safetensors")
    assert picklegate("fix", "--convert").code == 0
    assert "m/model.safetensors" not in git("ls-files").split() and git("diff") == ""


@posix_only
def test_it_works_in_a_linked_work_tree_with_a_policy_outside_it(repo, monkeypatch):
    commit()
    git("worktree", "add", "-q", "../linked")
    monkeypatch.chdir("../linked")
    write("../policy.yaml", "# ours\n")
    stage({":odd/training_args.bin": ARGUMENTS, "own.pkl": OWN})
    before = state()
    outcome = picklegate("fix", "--convert", "--policy", "../policy.yaml")
    assert outcome.code == 0 and staged() == [":odd/training_args.json", "own.pkl"]
    assert "pkg.Net" in Path("../policy.yaml").read_text()
    assert shell(way_back(outcome.out)).code == 0
    assert state() == before and Path("../policy.yaml").read_text() == "# ours\n"


def test_a_pickle_that_is_not_checked_out_is_not_answered_with_a_preset(repo):
    commit({"m/training_args.bin": ARGUMENTS, "notes.txt": ""})
    git("sparse-checkout", "set", "--no-cone", "/notes.txt")
    outcome = picklegate("fix", "--convert")
    assert outcome.code == 1 and "not on disk" in outcome.out and not POLICY.exists()


def test_named_files_are_all_that_changes_even_if_they_are_not_staged(repo):
    save_model(1)
    write("m/training_args.bin", ARGUMENTS)
    write("old.pkl", naming("old.Net"))
    write("own.pkl", naming())
    git("add", "-A")
    commit()
    write("m/training_args.bin", OTHER_ARGUMENTS)  # as a refused `git commit -a` leaves them
    write("own.pkl", OWN)
    assert picklegate("fix", "--convert", "m/training_args.bin").code == 0
    assert staged() == ["m/training_args.bin", "m/training_args.json"]
    assert picklegate("fix", "own.pkl").code == 0
    assert "pkg.Net" in POLICY.read_text() and "old.Net" not in POLICY.read_text()


def test_an_ignored_pickle_such_as_dvcs_is_neither_offered_nor_converted(repo):
    commit({".gitignore": "/training_args.bin\n"})
    write("training_args.bin", ARGUMENTS)
    before = state()
    assert "fix --convert" not in picklegate("check", "training_args.bin").out
    assert "ignored by git" in picklegate("fix", "--convert", "training_args.bin").out
    assert state() == before


@posix_only
@pytest.mark.parametrize("place", ["linked", "inner"])
def test_nothing_changes_behind_a_link_or_in_another_repository(repo, place):
    commit({"m/training_args.bin": ARGUMENTS})
    os.symlink("m", "linked")
    git("clone", "-q", ".", "inner")
    write("inner/training_args.bin", ARGUMENTS)
    git("add", "linked", "inner")
    before = state()
    path = f"{place}/training_args.bin"
    report = picklegate("check", path)
    assert report.code == 1 and "fix --convert" not in report.out
    assert "not converted" in picklegate("fix", "--convert", path).out
    assert picklegate("fix", "--set-aside", path).code == 2 and state() == before


def test_a_clone_that_lacks_the_base_policy_says_why_nothing_changes(repo):
    commit({"a.pkl": naming()})
    said = " ".join(picklegate("fix", "--convert", "a.pkl").out.split())
    assert "no base policy is in force" in said and "--base-policy" in said


def test_converting_clears_a_secret(repo):
    fields = mapping(
        output_dir=text("out"),
        per_device_train_batch_size=b"K\x08",
        hub_token=text("hf_" + "aB3" * 11 + "z"),
    )
    arguments = bare("transformers.training_args.TrainingArguments") + fields + b"b"
    stage({POLICY.name: "presets: [huggingface]", "training_args.bin": checkpoint(arguments)})
    assert check("--staged").verdicts == {("secret", None)}
    assert picklegate("fix", "--convert").code == check("--staged").code == 0
    assert "hf_" not in git("show", ":training_args.json")


# Windows and macOS, as far as git's settings and limits can stand in for them


def weights(length):
    return checkpoint(mapping(a=tensor((length,), (1,))))


def test_an_earlier_conversion_in_another_case_is_replaced_under_its_own_name(repo):
    save_model(1)
    git("add", "-A")
    assert picklegate("fix", "--convert").code == 0
    git("mv", "m/model.safetensors", "m/Model.safetensors")
    commit()
    save_model(2)
    assert picklegate("fix", "--convert", "m/pytorch_model.bin").code == 0
    assert sorted(os.listdir("m")) == ["Model.safetensors", "config.json"]
    assert converted_lengths() == [2] and staged() == ["m/Model.safetensors"]


@posix_only
def test_no_file_is_deleted_that_the_file_system_takes_for_the_output(repo):
    save_model(1, shards=2)
    git("add", "-A")
    assert picklegate("fix", "--convert").code == 0
    shard = "model-00001-of-00002.safetensors"
    git("mv", f"m/{shard}", f"m/{shard.capitalize()}")
    if not os.path.exists(f"m/{shard}"):
        os.link(f"m/{shard.capitalize()}", f"m/{shard}")
    save_model(2, shards=2)
    before = state()
    outcome = picklegate("fix", "--convert", "m/pytorch_model.bin.index.json")
    assert outcome.code == 1 and "are one file here" in outcome.out and state() == before


@pytest.mark.parametrize("is_at_once", [True, False])
def test_names_that_differ_in_case_do_not_overwrite_each_others_result(repo, is_at_once):
    stage({POLICY.name: "no-pickle: [m/]\n", "m/Model.pkl": weights(1)})
    if not is_at_once:
        assert picklegate("fix", "--convert").code == 0
    stage({"m/model.pickle": weights(2)})
    picklegate("fix", "--convert")
    names = [name.lower() for name in os.listdir("m")]
    assert names.count("model.safetensors") == (0 if is_at_once else 1)
    assert is_at_once or header_of("m/Model.safetensors")["a"]["shape"] == [1]


def test_a_read_only_pickle_is_replaced_where_it_cannot_just_be_deleted(repo, monkeypatch):
    def as_on_windows(function):
        def refusing(*paths, **options):
            target = paths[-1]
            is_file = not options.get("dir_fd") and os.path.isfile(target)
            if is_file and not os.stat(target).st_mode & stat.S_IWUSR:
                raise PermissionError(13, "Access is denied", target)
            return function(*paths, **options)

        return refusing

    save_model(1)
    write("m/rng_state.pth", RNG_STATE)
    git("add", "-A")
    for path in ("m/pytorch_model.bin", "m/rng_state.pth"):
        os.chmod(path, 0o444)
    before = state()
    monkeypatch.setattr(os, "unlink", as_on_windows(os.unlink))
    monkeypatch.setattr(os, "replace", as_on_windows(os.replace))
    outcome = picklegate("fix", "--convert")
    assert outcome.code == 0 and converted_lengths() == [1]
    assert picklegate(*way_back(outcome.out).split()[1:]).code == 0 and state() == before


def test_safecrlf_stops_neither_fix_nor_the_commit(repo):
    git("config", "core.autocrlf", "true")
    git("config", "core.safecrlf", "true")
    stage({"training_args.bin": ARGUMENTS, "own.pkl": torch_zip(OWN)})
    assert picklegate("fix", "--convert").code == 0
    assert staged() == [POLICY.name, "own.pkl", "training_args.json"]
    assert "not staged" not in picklegate("check", "--staged").out
    git("commit", "-am", "convert")


@posix_only
def test_more_shards_than_open_files_convert(repo):
    names = {f"w{n}": f"pytorch_model-{n:05}-of-00300.bin" for n in range(1, 301)}
    write("m/config.json", '{"model_type": "bert"}')
    write("m/pytorch_model.bin.index.json", json.dumps({"weight_map": names}))
    for key, name in names.items():
        write(f"m/{name}", checkpoint(mapping(**{key: tensor((2,), (1,))})))
    git("add", "-A")
    outcome = run("sh", "-c", 'ulimit -n 256; exec "$@"', "sh", *COMMAND, "fix", "--convert")
    assert outcome.code == 0 and converted_lengths() == [2] * 300


def test_a_missing_shard_is_an_error_and_not_nothing_to_change(repo):
    save_model(1, shards=2)
    os.unlink("m/pytorch_model-00002-of-00002.bin")
    git("add", "-A")
    outcome = picklegate("fix", "--convert")
    assert outcome.code == 1 and "00002-of-00002.bin: no such file" in outcome.out
    assert "nothing for" not in outcome.out


@posix_only
def test_a_name_of_243_characters_converts(repo):
    stem = "n" * 240
    stage({POLICY.name: "no-pickle: [m/]\n", f"m/{stem}.pt": weights(1)})
    assert picklegate("fix", "--convert").code == 0
    assert os.listdir("m") == [f"{stem}.safetensors"]
