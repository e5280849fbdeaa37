"""The advice says only what is true of the file in hand, and where to stop the cause."""

import pytest

from picklegate.core.records import Finding
from tests.convert.making import CASES, VECTOR, checkpoint, convert, mapping
from tests.convert.test_offers import NAMESPACE, UNKNOWN, WEIGHTS, advice_on, consult
from tests.support import bare, call, git, pickled, picklegate, ref, sample, stage, text, write


def module(**parameters):
    state = mapping(_parameters=mapping(**parameters), _buffers=b"}", _modules=b"}")
    return bare("mine.Net") + state + b"b"


def test_only_a_trainers_arguments_are_called_needless():
    trainers = advice_on("training_args.bin", sample("hub/sft/training_args.bin"))
    assert "only record" in trainers and "to_json_string()" in trainers
    scripts = advice_on("training_args.bin", checkpoint(NAMESPACE))
    assert "only record" not in scripts and "vars(args)" in scripts


@pytest.mark.parametrize(
    ("name", "source"),
    [
        ("training_args.bin", "hub/sft/training_args.bin"),
        ("rng_state.pth", "trainer/tf4_numpy1/checkpoint-2/rng_state.pth"),
    ],
)
def test_a_trainers_file_is_not_blamed_on_the_users_code(name, source):
    write(name, sample(source))
    advice = " ".join(consult(name, [Finding("weights-only")]).sentences)
    assert "code that saves it" not in advice and "each new one" in advice


@pytest.mark.parametrize("name", ["training_args.bin", "optimizer.pt"])
def test_ignoring_a_file_comes_with_unstaging_it(repo, name):
    stage({name: sample("hub/sft/training_args.bin")})
    said = " ".join(picklegate("check", "--staged").out.split())
    assert ".gitignore, take it out of git with `git rm --cached`" in said
    git("rm", "--cached", name)
    assert picklegate("check", "--staged").code == 0


def test_the_users_own_file_is_to_be_saved_with_plain_values():
    write("m.pt", checkpoint(mapping(w=VECTOR, args=NAMESPACE)))
    assert "code that saves it" in " ".join(consult("m.pt", [Finding("weights-only")]).sentences)


@pytest.mark.parametrize(
    ("name", "is_search"),
    [
        ("sklearn.model_selection._search.RandomizedSearchCV", True),
        ("sklearn.model_selection._search_successive_halving.HalvingGridSearchCV", True),
        ("sklearn.linear_model._logistic.LogisticRegressionCV", False),
    ],
)
def test_a_search_is_told_to_save_its_best_estimator(name, is_search):
    advice = advice_on("m.pkl", pickled(bare(name)))
    assert ("search.best_estimator_" in advice) == is_search and "skops" in advice


def test_a_name_alone_earns_no_advice():
    assert advice_on("training_args.bin", checkpoint(call("mine.function"))) == ""
    assert advice_on("training_args.bin", sample("hub/sft/training_args.bin")[:-40]) == ""


def test_a_state_dict_is_advised_only_for_a_module_with_tensors():
    assert "model.state_dict()" in advice_on("m.pt", checkpoint(module(w=VECTOR)))
    without = advice_on("m.pt", checkpoint(module()))
    assert "no tensors" in without and "state_dict" not in without


def test_a_namespace_in_a_checkpoint_is_traced_to_its_line():
    assert '"args": vars(args)' in advice_on("m.pt", checkpoint(mapping(w=VECTOR, args=NAMESPACE)))
    assert "vars(" not in advice_on("m.pt", checkpoint(mapping(w=VECTOR, args=bare("mine.Args"))))


def test_a_numpy_scalar_is_mentioned_only_where_it_is_refused():
    scalar = call("numpy._core.multiarray.scalar", call("numpy.dtype", text("f8")), b"C\x00")
    write("m.pt", checkpoint(mapping(loss=scalar)))
    assert "float(loss)" in " ".join(consult("m.pt", [Finding("weights-only")]).sentences)
    assert "float(loss)" not in " ".join(consult("m.pt", UNKNOWN).sentences)


def test_a_librarys_weights_are_traced_to_safe_serialization():
    write("config.json", '{"model_type": "bert"}')
    assert "safe_serialization=True" in advice_on("pytorch_model.bin", WEIGHTS)
    assert "transformers 4.30 or later" in consult("pytorch_model.bin").offer.why


def test_quantized_weights_are_not_said_to_load_as_safetensors():
    (sentence,) = consult(str(CASES / "quantized/pytorch_model.bin"), UNKNOWN).sentences
    assert "no conversion can take their place" in sentence


@pytest.mark.parametrize("wrap", [lambda model: model, lambda model: mapping(model=model)])
def test_a_keras_model_is_told_to_save_itself(wrap):
    method = call("builtins.getattr", ref("mine.Model"), text("_unpickle_model"))
    advice = advice_on("m.pkl", pickled(wrap(method + b"N\x85R")))
    assert advice.count('model.save("model.keras")') == 1


def test_torchs_oldest_format_is_named_with_the_way_to_save_it_again():
    sentences, offer = consult(str(CASES / "backbone.pth"), [Finding("unreadable")])
    assert offer is None and "torch.save(torch.load(" in sentences[0]


def test_torchscript_gets_no_advice_meant_for_weights():
    assert consult(str(CASES / "inpaint.pt"), UNKNOWN).sentences == []


def test_lightning_is_said_to_take_a_plain_torch_file_and_no_other():
    plain = convert("m.ckpt", "lightning/omegaconf.ckpt", "--to", "torch").out
    assert "load_from_checkpoint" in plain and "needs the original" not in plain
    weights = convert("m.ckpt", "lightning/omegaconf.ckpt", "--key", "state_dict").out
    assert "reads only torch files, so keep" in weights
    assert consult("m.ckpt").offer is None


def test_installing_comes_before_importing():
    printed = convert("m.pt", "torch/checkpoint_namespace.pth.tar").out
    assert printed.index("pip install") < printed.index("import picklegate")
    assert "pip install" in consult("m.pt").offer.code_changes[0]
    assert "pip install" not in convert("w.pt", WEIGHTS).out
