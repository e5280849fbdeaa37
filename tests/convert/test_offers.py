import base64
import json
import os
import shutil
from pathlib import Path

import pytest

from picklegate.convert import conversion as job
from picklegate.convert.advice.offers import Adviser, perform
from picklegate.convert.read.files import Files
from picklegate.core.blobs import Blob
from picklegate.core.formats.contents import read_contents
from picklegate.core.records import Finding
from picklegate.gate.project import Project
from tests.convert.making import CASES, VECTOR, checkpoint, convert, header_of, mapping
from tests.support import (
    WRITTEN,
    bare,
    call,
    pickled,
    picklegate,
    read,
    ref,
    sample,
    stage,
    write,
    zipped,
)

FORBIDDEN = [Finding("pickle-forbidden")]
UNKNOWN = [Finding("not-allowed", name="argparse.Namespace")]
WEIGHTS = checkpoint(mapping(w=VECTOR))
FUNCTION = call("cloudpickle.cloudpickle._make_function")


def consult(path, findings=FORBIDDEN, files=None, **options):
    files = files or Files(None)
    with files.open(path) as blob:
        return Adviser(files, **options).consult(path, blob, read_contents(blob), findings)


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
            assert offer.is_lossy == ("Keep it" in printed), path
            followed += 1
    assert followed > 40


def test_wrapped_weights_are_offered_without_their_prefix():
    shutil.copy(CASES / "soft.vae.pt", ".")
    offer = consult("soft.vae.pt").offer
    follow(offer)
    assert "quant_conv.weight" in header_of("soft.vae.safetensors") and offer.is_lossy


@pytest.mark.parametrize("name", ["thing-seg.pt", "last.ckpt", "pyannote/pytorch_model.bin"])
def test_a_library_that_reads_only_its_own_pickle_gets_no_replacement(repo, name):
    stage({name: (CASES / name).read_bytes(), "pyannote/config.json": '{"model_type": "x"}'})
    sentences, offer = consult(name)
    assert offer is None and "reads only its own" in sentences[0]
    printed = picklegate("convert", name, "--key", "model" if "seg" in name else "state_dict").out
    assert "needs the original" in printed
    assert "git rm" not in printed and "AutoModel" not in printed


@pytest.mark.parametrize(
    ("name", "neighbour", "config", "output", "loading"),
    [
        ("pytorch_model", "config", {"architectures": ["BertForMaskedLM"]}, "model", "ForMaskedLM"),
        ("pytorch_model", "config", {"architectures": ["T5Model"]}, "model", ".T5Model."),
        ("pytorch_model", "config", {"architectures": ["x;import os"]}, "model", ".AutoModel."),
        ("pytorch_model", "trainer_state", {}, "model", "load_file"),
        ("adapter_model", "adapter_config", {}, "adapter_model", "PeftModel"),
        ("open_clip_pytorch_model", "open_clip_config", {}, "open_clip_model", "load_file"),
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
    assert (offer.outputs, offer.is_drop_in) == (("pytorch_model.safetensors",), False)
    assert "from_pretrained" not in follow(offer)


def test_resume_state_is_rewritten_under_its_own_name_once():
    write("rng_state.pth", sample("trainer/sft_lora/checkpoint-2/rng_state.pth"))
    assert consult("rng_state.pth").offer is None  # the result is still a pickle
    offer = consult("rng_state.pth", ()).offer
    assert offer.is_drop_in and offer.outputs == offer.inputs and not offer.is_pickle_free
    follow(offer)
    assert consult("rng_state.pth", ()).offer is None
    write("optimizer.pt", sample("torch/checkpoint_namespace.pth.tar"))
    assert consult("optimizer.pt", UNKNOWN).offer is None  # its loader needs the object


def test_an_offer_steps_round_files_that_exist():
    write("m.pt", sample("torch/state_dict.pt"))
    follow(consult("m.pt").offer)
    assert "--force" in consult("m.pt").offer.words(str)
    write("m.json", "{}")
    follow(consult("m.pt").offer)
    assert Path("m.json").read_text() == "{}" and os.path.exists("m.converted.json")
    write("w.pt", WEIGHTS)
    write("w.safetensors", "someone's")
    sentences, offer = consult("w.pt")
    assert offer.in_the_way == ("w.safetensors",) and "which exists" in sentences[-1]


def test_a_long_pickle_gets_advice_but_no_command_unless_asked_in_earnest(monkeypatch):
    monkeypatch.setattr(job, "_TRIAL_OPCODES", 100)
    write("m.pt", checkpoint(mapping(**{f"w{n}": VECTOR for n in range(500)})))
    sentences, offer = consult("m.pt")
    assert sentences and offer is None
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
    (advice,), offer = Adviser(Files(None)).consult("m.pkl.zip", Blob(), contents, UNKNOWN)
    assert "Parquet" in advice and offer is None


def test_advice_names_the_field_that_holds_bytecode():
    data = {
        name: {":serialized:": base64.b64encode(pickled(value)).decode()}
        for name, value in {"lr_schedule": FUNCTION, "policy_class": ref("a.B")}.items()
    }
    archive = zipped({"data": json.dumps(data), "_stable_baselines3_version": "2.0.0"})
    assert "The bytecode is in `lr_schedule`. Stable" in advice_on("agent.zip", archive)
    state = pickled(mapping(config=mapping(policy_mapping_fn=FUNCTION)))
    rllib = advice_on("algorithm_state.pkl", state)
    assert "in `config.policy_mapping_fn`" in rllib and "msgpack" in rllib
    write("MLmodel", "flavors:\n  sklearn:\n    pickled_model: model.pkl\n")
    assert "models from code" in advice_on("python_model.pkl", pickled(FUNCTION))
    assert '"skops"' in advice_on("model.pkl", sample("sklearn/pipeline.pkl"))


def test_git_commands_are_printed_only_where_they_work():
    assert "git " not in convert("m.pt", WEIGHTS).out
