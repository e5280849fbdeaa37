import hashlib
import os
from pathlib import Path

import pytest
import yaml

from tests.suggest.test_following import commands_in, follow
from tests.support import (
    BAD,
    ROOT,
    bare,
    check,
    commit,
    git,
    naming,
    pickled,
    picklegate,
    policy,
    posix_only,
    ref,
    sample,
    stage,
    text,
    torch_zip,
    write,
)
from tests.swap.runs import converted_lengths, save_model


def kinds(path, content):
    write(path, content)
    return [[fix["kind"] for fix in finding["fixes"]] for finding in check(path).findings]


def test_fixes_come_best_first():
    arguments = sample("hub/custom-args/training_args.bin")
    assert {tuple(each) for each in kinds("training_args.bin", arguments)} == {
        ("preset", "convert", "allow"),
        ("convert", "allow"),
    }
    assert kinds("bad.pkl", BAD) == [["remove", "trust"]]
    assert kinds("model.pth.tar", sample("torch/checkpoint_namespace.pth.tar")) == [
        ["convert", "allow"]
    ]


def test_conversion_is_offered_only_where_it_works_and_can_be_read_back():
    assert "convert" not in kinds("forest.sav", sample("sklearn/random_forest.sav"))[0]
    yolo = (ROOT / "tests/data/cases/reports/thing-seg.pt").read_bytes()
    assert "convert" not in kinds("best.pt", yolo)[0]
    policy("no-pickle: ['*']")
    assert kinds("model.pt", sample("torch/state_dict.pt")) == [["convert", "remove"]]
    assert kinds("sparse.pt", sample("torch/sparse.pt")) == [["remove"]]
    assert kinds("optimizer.pt", sample("trainer/sft_lora/checkpoint-2/optimizer.pt")) == [
        ["remove"]
    ]


@pytest.mark.parametrize(
    ("path", "source", "advice"),
    [
        ("m.pt", "torch/whole_module_custom.pt", "safetensors"),
        ("training_args.bin", "hub/sft/training_args.bin", "JSON"),
        ("rng_state.pth", "torch/checkpoint_namespace.pth.tar", "out of git"),
        ("m.pkl", "sklearn/pipeline.pkl", "skops"),
        ("m.pkl", "stdlib/py27_proto2.pkl", "into a module"),
    ],
)
def test_each_kind_of_file_gets_its_advice(path, source, advice):
    write(path, sample(source))
    assert advice in " ".join(check(path).files[path]["advice"])


def test_an_unknown_class_is_traced_to_its_source_without_importing_it(repo):
    source = "raise SystemExit\n\nclass Outer:\n    class Inner: ...\n"
    stage(
        {
            "src/training/arguments.py": source,
            "train.py": "class Net: ...\n",
            "bad.py": "class Net(",
        }
    )
    write("m.pkl", pickled(ref("training.arguments", "Outer.Inner"), ref("__main__.Net")))
    report = picklegate("check", "m.pkl").out
    assert "defined in src/training/arguments.py:4" in report
    assert "defined in train.py:1" in report


@pytest.mark.parametrize(
    "name", ["torchh.FloatStorage", "nunpy.dtype", "t\u043erch.Size", "mymodles.Net"]
)
def test_a_near_miss_gets_a_warning_and_no_entry(name):
    policy("allow: [mymodels.*]")
    write("m.pkl", naming(name))
    (finding,) = check("m.pkl").findings
    assert "looks like" in finding["message"]
    assert not any(fix["policy"] for fix in finding["fixes"])


@pytest.mark.parametrize("name", ["X\n  - os.system", "*", "X', os.system, '", "X\x1b[2J"])
def test_a_crafted_name_gets_no_entry_and_stays_text(name):
    write("m.pkl", pickled(ref("pkg", name)))
    report = picklegate("check", "m.pkl").out
    assert "picklegate fix" not in report and "\x1b" not in report and "\n  - os" not in report
    assert [fix["kind"] for fix in check("m.pkl").findings[0]["fixes"]] == ["remove", "trust"]


def test_a_file_with_a_dangerous_name_adds_nothing_to_the_paste():
    write("m.pkl", naming("pkg.Net", "os.system"))
    assert "picklegate fix" not in picklegate("check", "m.pkl").out


@pytest.mark.parametrize(
    ("names", "presets"),
    [
        (["argparse.Namespace"], set()),
        (["PIL.Image.Image"], set()),
        (["fastapi.applications.FastAPI"], set()),
        (["torch.nn.modules.linear.Linear"], {"torch-modules"}),
        (["torch.nn.modules.conv.Conv2d", "ultralytics.nn.tasks.DetectionModel"], {"ultralytics"}),
        (["prophet.forecaster.Prophet", "pandas.core.frame.DataFrame"], {"prophet"}),
    ],
)
def test_only_the_presets_of_the_files_own_libraries_are_added(names, presets):
    write("m.pkl", naming(*names))
    assert picklegate("fix", "m.pkl").code == 0
    assert set(yaml.safe_load(Path(".picklegate.yaml").read_text()).get("presets", ())) == presets


def test_an_output_of_dvc_is_offered_a_copy_since_it_cannot_be_swapped_in_git(repo):
    content = sample("torch/state_dict.pt")
    write("model.pt", content)
    digest = hashlib.md5(content).hexdigest()
    pointer = f"outs:\n- md5: {digest}\n  size: {len(content)}\n  hash: md5\n  path: model.pt\n"
    policy("no-pickle: [model.pt]")
    stage({"model.pt.dvc": pointer, ".gitignore": "/model.pt"})
    git("add", ".")
    report = picklegate("check", "--staged").out
    assert "picklegate convert model.pt" in report and "fix --convert" not in report


def test_text_with_a_checkpoints_name_is_told_to_take_another():
    write("labels.bin", "cat\ndog\nbird\n")
    (hint,) = check("labels.bin").files["labels.bin"]["advice"]
    assert "rename it to `.txt`" in hint
    os.rename("labels.bin", "labels.txt")
    assert check("labels.txt").code == 0


@posix_only
def test_a_link_is_not_sent_to_fix_convert_which_would_refuse_it(repo):
    stage({"runs/7.pt": sample("torch/state_dict.pt"), ".picklegate.yaml": "no-pickle: [best.pt]"})
    os.symlink("runs/7.pt", "best.pt")
    git("add", "best.pt")
    printed = picklegate("check", "--staged").out
    assert "fix --convert" not in printed and "picklegate convert best.pt" in printed
    converting, removing = commands_in(printed)
    converted = follow(converting)
    assert converted.code == 0 and "fix --convert" not in converted.out
    assert follow(removing).code == check("--staged").code == 0


@pytest.mark.parametrize("name", ["text", "json", "sarif", "github"])
def test_a_token_is_cleared_by_converting_and_is_never_printed(repo, name):
    token = "hf_" + "aB" * 17
    arguments = bare("transformers.training_args.TrainingArguments")
    fields = ("hub_token", token, "output_dir", "out", "per_device_train_batch_size", "8")
    content = torch_zip(pickled(arguments, b"}(", *map(text, fields), b"ub"))
    stage({"training_args.bin": content})
    assert token not in picklegate("check", "--staged", "--verbose", "--format", name).out

    report = picklegate("check", "--staged").out
    assert "revoke" in " ".join(report.split())
    (command,) = commands_in(report)
    assert command == "picklegate fix --convert training_args.bin"
    converted = follow(command)
    assert converted.code == check("--staged").code == 0
    assert token not in converted.out + git("diff", "--cached")


def test_a_stale_conversion_has_just_two_ways_out(repo):
    stage({"training_args.bin": sample("hub/sft/training_args.bin")})
    assert picklegate("fix", "--convert").code == 0
    commit()
    stage({"training_args.bin": sample("hub/custom-args/training_args.bin")})
    report = picklegate("check", "--staged").out
    assert commands_in(report) == [
        "picklegate fix --convert training_args.bin",
        "picklegate fix --set-aside training_args.bin",
    ]
    assert "error[stale-conversion]" in report and "replaces the committed" in report


@pytest.mark.parametrize(("way", "lengths"), [("--convert", [2, 2]), ("--set-aside", [1, 1])])
def test_each_way_out_for_stale_shards_is_one_command(repo, way, lengths):
    save_model(1, shards=2)
    git("add", "-A")
    assert picklegate("fix", "--convert").code == 0
    commit({".gitignore": "*.bin*"})
    save_model(2, shards=2)
    commands = commands_in(picklegate("check", "--staged").out)
    (command,) = [each for each in commands if way in each]
    assert follow(command).code == check("--staged").code == 0
    assert converted_lengths() == lengths


@pytest.mark.parametrize("content", [sample("torch/state_dict.pt")[:-99], BAD], ids=["cut", "code"])
def test_a_stale_pickle_that_cannot_be_converted_is_only_offered_to_be_set_aside(repo, content):
    save_model(1)
    git("add", "-A")
    assert picklegate("fix", "--convert").code == 0
    commit()
    write("m/pytorch_model.bin", content)
    report = picklegate("check", "--staged").out
    assert "cannot be replaced here" in report
    assert commands_in(report) == ["picklegate fix --set-aside m/pytorch_model.bin"]
