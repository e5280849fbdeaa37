import base64
import json
import os
import pickle
import shutil
from collections import namedtuple
from pathlib import Path

import pytest

from picklegate.convert import inputs
from picklegate.convert.inputs import Files
from picklegate.convert.offers import Adviser, perform
from picklegate.core.formats.contents import read_contents
from picklegate.core.records import Finding
from picklegate.gate.project import Project
from picklegate.results import Verdict
from tests.convert.making import CASES, NAMESPACE, VECTOR, checkpoint, convert, header_of, mapping
from tests.support import (
    WRITTEN,
    bare,
    binary,
    call,
    pickled,
    picklegate,
    posix_only,
    read,
    ref,
    sample,
    stage,
    write,
    zipped,
)

Advice = namedtuple("Advice", "sentences offer")

FORBIDDEN = [Finding("pickle-forbidden")]
WEIGHTS_ONLY = [Finding("weights-only")]
UNKNOWN = [Finding("not-allowed", name="argparse.Namespace")]
WEIGHTS = checkpoint(mapping(w=VECTOR))
FUNCTION = call("cloudpickle.cloudpickle._make_function")


def verdict_on(path, findings, files):
    with files.open(path) as blob:
        contents = read_contents(blob)
    return Verdict(path, "failed", None, contents, tuple(findings), reopen=lambda: files.open(path))


def consult(path, findings=FORBIDDEN, files=None, **options):
    files = files or Files(None)
    return Advice(*Adviser(files, **options).advise(verdict_on(path, findings, files)))


def replacement(path, findings):
    """What `fix --convert` would put in a file's place."""
    return Adviser(Files(None)).replacement(verdict_on(path, findings, Files(None)))


def follow(offer):
    outcome = picklegate(*offer.words(str))
    assert outcome.code == 0, outcome.err
    assert all(map(os.path.exists, offer.outputs))
    return outcome.out


def advice_on(path, content):
    write(path, content)
    return " ".join(consult(path, UNKNOWN).sentences)


@pytest.mark.parametrize("findings", [FORBIDDEN, UNKNOWN], ids=["no-pickle", "not-allowed"])
def test_every_offer_succeeds_as_printed(findings):
    shutil.copytree(WRITTEN, "written", ignore=shutil.ignore_patterns("nopickle"))
    shutil.copytree(CASES, "cases")
    followed = 0
    for path in sorted(path.as_posix() for path in Path().rglob("*") if path.is_file()):
        offer = consult(path, findings).offer
        if offer and not offer.in_the_way:
            printed = follow(offer)
            assert (offer.covers == "everything") != ("Keep it" in printed), path
            followed += 1
    assert followed > 40


def test_wrapped_weights_are_offered_without_their_prefix():
    shutil.copy(CASES / "soft.vae.pt", ".")
    offer = consult("soft.vae.pt").offer
    follow(offer)
    assert "quant_conv.weight" in header_of("soft.vae.safetensors")
    assert offer.covers == "weights"


@pytest.mark.parametrize("name", ["thing-seg.pt", "pyannote/pytorch_model.bin"])
def test_a_library_that_reads_only_its_own_pickle_gets_no_replacement(repo, name):
    stage({name: (CASES / name).read_bytes(), "pyannote/config.json": '{"model_type": "x"}'})
    sentences, offer = consult(name)
    assert offer is None and "reads only its own" in sentences[0]
    key = "train_args" if "seg" in name else "state_dict"
    printed = picklegate("convert", name, "--key", key).out
    assert "needs the original" in printed
    assert "git rm" not in printed and "AutoModel" not in printed


@pytest.mark.parametrize(
    ("name", "neighbour", "config", "output", "loading"),
    [
        ("pytorch_model", "config", {"architectures": ["BertForMaskedLM"]}, "model", "ForMaskedLM"),
        ("pytorch_model", "config", {"architectures": ["T5Model"]}, "model", ".T5Model."),
        ("pytorch_model", "config", {"architectures": ["x;import os"]}, "model", ".AutoModel."),
        ("adapter_model", "adapter_config", {}, "adapter_model", "PeftModel"),
    ],
)
def test_a_librarys_weights_get_the_name_and_the_line_that_load_them(
    name, neighbour, config, output, loading
):
    write(f"m/{name}.bin", WEIGHTS)
    write(f"m/{neighbour}.json", json.dumps(config))
    offer = consult(f"m/{name}.bin", ()).offer
    assert (offer.outputs, offer.is_drop_in) == ((f"m/{output}.safetensors",), True)
    assert loading in follow(offer)


def test_a_name_alone_makes_no_transformers_model():
    write("pytorch_model.bin", WEIGHTS)
    offer = consult("pytorch_model.bin").offer
    assert (offer.outputs, offer.is_drop_in) == (("model.safetensors",), False)
    assert "from_pretrained" not in follow(offer)


def test_resume_state_is_rewritten_under_its_own_name_once():
    write("rng_state.pth", sample("trainer/sft_lora/checkpoint-2/rng_state.pth"))
    assert consult("rng_state.pth").offer is None  # the result is still a pickle
    offer = consult("rng_state.pth", ()).offer
    assert offer.is_drop_in and offer.outputs == offer.inputs and offer.settings.to == "torch"
    follow(offer)
    assert consult("rng_state.pth", ()).offer is None
    write("optimizer.pt", sample("torch/checkpoint_namespace.pth.tar"))
    assert consult("optimizer.pt", UNKNOWN).offer is None  # its loader needs the object


def test_a_file_in_the_way_of_an_offer_is_named():
    write("m.pt", sample("torch/state_dict.pt"))
    write("m.json", "{}")
    sentences, offer = consult("m.pt")
    assert offer.in_the_way == ("m.json",) and "m.json is in the way" in sentences[-1]
    assert "--force" not in offer.words(str)
    write("w.pt", WEIGHTS)
    write("w.safetensors", "someone's")
    sentences, offer = consult("w.pt")
    assert offer.in_the_way == ("w.safetensors",) and "is in the way" in sentences[-1]


def test_a_file_that_fix_convert_replaces_is_not_called_in_the_way(repo):
    stage({"w.pt": WEIGHTS, "w.safetensors": "earlier", ".picklegate.yaml": "no-pickle: [w.pt]"})
    printed = picklegate("check", "--staged").out
    assert "fix --convert" in printed and "in the way" not in printed


def test_a_long_pickle_gets_advice_but_no_command_unless_asked_in_earnest(monkeypatch):
    monkeypatch.setattr(inputs, "_BRIEF_OPCODES", 100)
    write("m.pt", checkpoint(mapping(**{f"w{n}": VECTOR for n in range(500)})))
    sentences, offer = consult("m.pt")
    assert offer is None and "fix --convert" in sentences[-1]
    assert consult("m.pt", is_thorough=True).offer.outputs == ("m.safetensors",)


def test_a_set_is_offered_and_performed_from_gits_index(repo):
    stage({f"m/{path.name}": path.read_bytes() for path in (CASES / "diffusers-fp16").iterdir()})
    shutil.rmtree("m")
    with Project() as project:
        files = Files(project.repository, project.root, project.git_view())
        offer = consult("m/diffusion_pytorch_model.fp16-00002-of-00002.bin", (), files).offer
        perform(offer, files, "out")
    assert offer.is_drop_in and len(offer.inputs) == 3
    assert sorted(os.listdir("out")) == sorted(map(os.path.basename, offer.outputs))
    assert "diffusion_pytorch_model.safetensors.index.fp16.json" in os.listdir("out")


def test_advice_follows_the_top_level_object_alone():
    table = mapping(history=bare("pandas.core.frame.DataFrame"))
    prophet = advice_on("m.pkl", pickled(bare("prophet.forecaster.Prophet"), table, b"b"))
    assert "model_to_json" in prophet and "Parquet" not in prophet
    assert advice_on("m.pkl", pickled(bare("mine.Model"), table, b"b")) == ""


def test_a_librarys_object_is_not_read_a_second_time():
    contents = read(sample("pandas/frame.pkl.zip"))
    verdict = Verdict("m.pkl.zip", "failed", None, contents, UNKNOWN, reopen=pytest.fail)
    (advice,), offer = Adviser(Files(None)).advise(verdict)
    assert "Parquet" in advice and offer is None


def test_advice_says_how_each_library_avoids_bytecode():
    data = {
        name: {":serialized:": base64.b64encode(pickled(value)).decode()}
        for name, value in {"lr_schedule": FUNCTION, "policy_class": ref("a.B")}.items()
    }
    archive = zipped({"data": json.dumps(data), "_stable_baselines3_version": "2.0.0"})
    assert "(`lr_schedule`, `clip_range`) as bytecode" in advice_on("agent.zip", archive)
    state = pickled(mapping(config=mapping(policy_mapping_fn=FUNCTION)))
    rllib = advice_on("algorithm_state.pkl", state)
    assert "`policy_mapping_fn`" in rllib and "msgpack" in rllib
    write("MLmodel", "flavors:\n  sklearn:\n    pickled_model: model.pkl\n")
    assert "models from code" in advice_on("python_model.pkl", pickled(FUNCTION))
    assert '"skops"' in advice_on("model.pkl", sample("sklearn/pipeline.pkl"))


def test_git_commands_are_printed_only_where_they_work():
    assert "git " not in convert("m.pt", WEIGHTS).out


HOOK = ref("mine.hook")
TRANSFORMERS = '{"model_type": "bert"}'


@pytest.mark.parametrize("state", ["optimizer.pt", "optimizer.bin"])
def test_weights_beside_optimizer_state_are_no_drop_in(state):
    write("pytorch_model.bin", WEIGHTS)
    write("config.json", TRANSFORMERS)
    assert replacement("pytorch_model.bin", ())
    write(state, WEIGHTS)
    assert consult("pytorch_model.bin", ()).offer is None
    (change,) = consult("pytorch_model.bin", FORBIDDEN).offer.code_changes
    assert "save_safetensors=True" in change


@pytest.mark.parametrize(
    ("name", "config", "output", "change"),
    [
        ("pytorch_model", {"pretrained_cfg": {}}, "model", "timm 0.9"),
        ("open_clip_pytorch_model", {}, "open_clip_model", "open_clip 2.32"),
        ("pytorch_model", {"model_type": "x", "quantization_config": {}}, "model", "quantized"),
        ("pytorch_model", {}, "model", "load_file"),
    ],
)
def test_a_kind_that_is_not_proven_is_converted_only_if_it_must_be(name, config, output, change):
    write(f"{name}.bin", WEIGHTS)
    write("config.json", json.dumps(config))
    write("trainer_state.json", "{}")
    assert consult(f"{name}.bin", ()).offer is None
    offer = consult(f"{name}.bin", FORBIDDEN).offer
    assert offer.outputs == (f"{output}.safetensors",)
    assert change in offer.code_changes[0]


@pytest.mark.parametrize("findings", [FORBIDDEN, UNKNOWN, WEIGHTS_ONLY])
@pytest.mark.parametrize("name", ["quantized/pytorch_model.bin", "setfit/model_head.pkl"])
def test_nothing_is_offered_in_place_of_what_only_its_library_can_read(name, findings):
    assert consult(str(CASES / name), findings).offer is None


@pytest.mark.parametrize("to", ["safetensors", "torch"])
def test_no_drop_is_suggested_that_loses_weights(to):
    shutil.copy(CASES / "quantized/pytorch_model.bin", "q.bin")
    opaque = call("mine.make", VECTOR)
    write("m.pt", checkpoint(mapping(w=VECTOR, head=opaque)))
    for name in ("q.bin", "m.pt"):
        outcome = picklegate("convert", name, "--to", to)
        assert outcome.code == 1 and "--drop" not in outcome.err
        assert consult(name, UNKNOWN).offer is None


def test_a_drop_is_suggested_only_if_weights_are_left():
    assert "--drop hook" in convert("m.pt", checkpoint(mapping(w=VECTOR, hook=HOOK))).err
    assert "--drop" not in convert("n.pt", checkpoint(mapping(epoch=b"K\x01", hook=HOOK))).err


def test_no_key_is_offered_that_leaves_other_weights_behind():
    write("m.pt", checkpoint(mapping(params=mapping(w=VECTOR), params_ema=mapping(w=VECTOR))))
    offer = consult("m.pt").offer
    assert offer.settings.key is None and offer == replacement("m.pt", FORBIDDEN)


def test_a_renamed_file_lists_each_change_of_code():
    write("best.pt", checkpoint(mapping(w=VECTOR, args=NAMESPACE)))
    offer = consult("best.pt", UNKNOWN).offer
    renamed, edit = offer.code_changes
    assert "`best.plain.pt`" in renamed and '`args["lr"]`' in edit
    assert replacement("best.pt", UNKNOWN) is None


@pytest.mark.parametrize("holder", ["argparse.Namespace", "mine.Config"])
def test_weights_only_gets_a_rewrite_under_the_same_name(holder):
    write("best.pt", checkpoint(mapping(w=VECTOR, args=bare(holder) + mapping(lr=b"N") + b"b")))
    offer = consult("best.pt", WEIGHTS_ONLY).offer
    assert offer == replacement("best.pt", WEIGHTS_ONLY)
    assert offer.is_in_place and len(offer.code_changes) == 1
    before = Path("best.pt").read_bytes()
    assert picklegate(*offer.words(str)).code == 0
    assert Path("best.pt").read_bytes() == before and os.path.exists("best.plain.pt")


@pytest.mark.parametrize("name", ["iter_2.pth", "thing-seg.pt"])
def test_weights_only_rewrites_nothing_that_its_library_needs(name):
    offer = consult(str(CASES / name), WEIGHTS_ONLY).offer
    assert offer is None or not offer.is_in_place
    assert replacement(str(CASES / name), WEIGHTS_ONLY) is None


def test_each_shard_is_rewritten_on_its_own():
    names = [f"m-0000{n}-of-00002.pt" for n in (1, 2)]
    write("m.pt.index.json", json.dumps({"weight_map": dict(zip("ab", names, strict=True))}))
    for key, name in zip("ab", names, strict=True):
        write(name, checkpoint(mapping(**{key: VECTOR})))
    adviser = Adviser(Files(None))
    for name in names:
        _, offer = adviser.advise(verdict_on(name, WEIGHTS_ONLY, Files(None)))
        assert offer.inputs == offer.outputs == (name,)


def test_a_scripts_own_arguments_are_no_drop_in_and_convert_to_the_same_name_again():
    fields = mapping(output_dir=b"N", per_device_train_batch_size=b"K\x08")
    write("training_args.bin", checkpoint(bare("argparse.Namespace") + fields + b"b"))
    assert consult("training_args.bin", ()).offer is None
    offer = consult("training_args.bin").offer
    assert offer.outputs == ("training_args.json",) and offer.code_changes
    follow(offer)
    assert consult("training_args.bin").offer.outputs == offer.outputs


@pytest.mark.parametrize(
    ("value", "findings", "is_thorough"),
    [([[1, 2]] * 3, (), True), ({"words": list(map(str, range(11_000)))}, FORBIDDEN, False)],
    ids=["passing", "long"],
)
def test_no_conversion_is_planned_where_it_would_only_cost_time(
    monkeypatch, value, findings, is_thorough
):
    write("m.pkl", pickle.dumps(value))
    assert consult("m.pkl", FORBIDDEN, is_thorough=True).offer
    monkeypatch.setattr("picklegate.convert.offers.Conversion", None)
    assert consult("m.pkl", findings, is_thorough=is_thorough).offer is None


@posix_only
@pytest.mark.parametrize("mode", [0o600, 0o664])
def test_outputs_get_their_inputs_permissions(mode):
    write("m.pt", sample("torch/state_dict.pt"))
    os.chmod("m.pt", mode)
    offer = consult("m.pt").offer
    follow(offer)
    perform(offer, Files(None), "aside")
    outputs = [*offer.outputs, *Path("aside").iterdir()]
    assert [os.stat(path).st_mode & 0o777 for path in outputs] == [mode] * 4


def test_no_drop_is_suggested_of_a_buffer_that_a_library_saved_tensors_into():
    buffer = bare("_io.BytesIO") + b"(" + binary(WEIGHTS) + b"K\0Ntb"
    outcome = convert("m.pt", checkpoint(mapping(w=VECTOR, _extra_state=buffer)))
    assert outcome.code == 1 and "--drop" not in outcome.err


def test_a_module_without_weights_is_a_setting_and_has_no_state_dict():
    state = mapping(
        inplace=b"\x88", training=b"\x88", _parameters=b"}", _buffers=b"}", _modules=b"}"
    )
    activation = bare("torch.nn.modules.activation.ReLU") + state + b"b"
    write("m.pt", checkpoint(mapping(w=VECTOR, activation=activation)))
    offer = consult("m.pt", WEIGHTS_ONLY).offer
    assert offer == replacement("m.pt", WEIGHTS_ONLY) and offer.is_in_place
    assert "became a dict of its settings, so build it in code" in offer.code_changes[0]
    printed = picklegate("convert", "m.pt").out
    assert "has no weights" in printed and "state_dict" not in printed


def test_a_scaler_is_resume_state_only_beside_a_trainers_files():
    content = checkpoint(mapping(args=NAMESPACE))
    assert "resume" not in advice_on("scaler.pt", content)
    write("optimizer.pt", WEIGHTS)
    assert "resume" in advice_on("scaler.pt", content)
