"""Each kind that is converted unasked: its real library gives the same outputs after the swap.

These run on transformers 4 as well as 5.
"""

import inspect
import json
import shutil
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
import transformers

from tests.convert.making import CASES
from tests.interop.comparing import model_loaded_by
from tests.interop.test_resuming import same_tensors
from tests.support import git, picklegate, run

pytestmark = pytest.mark.filterwarnings("ignore")

TOKENS = torch.arange(8).reshape(1, 8)


@pytest.fixture(params=["convert FOLDER", "fix --convert"])
def swap(request):
    """A function that converts the folder `m`, and returns the folder that holds the result."""

    def export():
        outcome = picklegate("convert", "m", "-o", "out")
        assert outcome.code == 0, outcome.out + outcome.err
        return Path("out")

    def fix():
        request.getfixturevalue("repo")
        git("add", "m")
        outcome = picklegate("fix", "--convert")
        assert outcome.code == 0, outcome.out + outcome.err
        return Path("m")

    return export if request.param == "convert FOLDER" else fix


def pickles_in(folder):
    return sorted(path.name for path in Path(folder).rglob("*.bin*"))


def gpt2(**options):
    """By default, its head is tied to its embedding."""
    config = transformers.GPT2Config(
        n_layer=1, n_head=2, n_embd=16, vocab_size=50, n_positions=8, **options
    )
    return transformers.GPT2LMHeadModel(config)


def save_as_pickle(model, folder):
    """As `save_pretrained(safe_serialization=False)` did, which transformers 5 no longer has."""
    model.save_pretrained(folder)
    Path(folder, "model.safetensors").unlink()
    torch.save(model.state_dict(), Path(folder, "pytorch_model.bin"))


def shard(folder):
    weights = torch.load(Path(folder, "pytorch_model.bin"))
    Path(folder, "pytorch_model.bin").unlink()
    names = ["pytorch_model-00001-of-00002.bin", "pytorch_model-00002-of-00002.bin"]
    weight_map = {key: names[number % 2] for number, key in enumerate(weights)}
    for name in names:
        part = {key: weights[key] for key in weights if weight_map[key] == name}
        torch.save(part, Path(folder, name))
    index = {"metadata": {}, "weight_map": weight_map}
    Path(folder, "pytorch_model.bin.index.json").write_text(json.dumps(index))


def logits(folder, **options):
    model = transformers.AutoModelForCausalLM.from_pretrained(folder, **options)
    return model(TOKENS).logits


@pytest.mark.parametrize("layout", ["single", "sharded", "variant"])
def test_transformers(swap, layout):
    save_as_pickle(gpt2(), "m")
    options = {}
    if layout == "sharded":
        shard("m")
    elif layout == "variant":
        Path("m/pytorch_model.bin").rename("m/pytorch_model.fp16.bin")
        options["variant"] = "fp16"
    expected = logits("m", **options)
    result = swap()
    assert pickles_in(result) == []
    assert same_tensors(logits(result, **options), expected)


def test_mixed_dtypes_wait_until_the_config_names_one():
    model = gpt2(tie_word_embeddings=False).half()
    model.lm_head.float()
    save_as_pickle(model, "m")
    config = json.loads(Path("m/config.json").read_text())
    config.pop("dtype")
    Path("m/config.json").write_text(json.dumps(config))
    expected = logits("m", dtype="auto")
    assert picklegate("convert", "m", "-o", "out").code == 0
    assert pickles_in("out") == ["pytorch_model.bin"]

    assert '`"dtype": "float16"`' in picklegate("convert", "m/pytorch_model.bin").out
    assert logits("m", dtype="auto").dtype != expected.dtype
    Path("m/config.json").write_text(json.dumps({**config, "dtype": "float16"}))
    assert same_tensors(logits("m", dtype="auto"), expected)


def test_peft(swap):
    import peft

    def adapted(folder):
        transformers.set_seed(0)
        return peft.PeftModel.from_pretrained(gpt2(), folder)(TOKENS).logits

    config = peft.LoraConfig(target_modules=["c_attn"], init_lora_weights=False)
    peft.get_peft_model(gpt2(), config).save_pretrained("m", safe_serialization=False)
    expected = adapted("m")
    result = swap()
    assert pickles_in(result) == []
    assert same_tensors(adapted(result), expected)


def test_diffusers(swap):
    import diffusers

    def decoded(folder):
        vae = diffusers.AutoencoderTiny.from_pretrained(folder)
        return vae(torch.ones(1, 3, 8, 8)).sample

    config = json.loads((CASES / "diffusers-fp16/config.json").read_text())
    diffusers.AutoencoderTiny.from_config(config).save_pretrained("m", safe_serialization=False)
    expected = decoded("m")
    result = swap()
    assert pickles_in(result) == []
    assert same_tensors(decoded(result), expected)


def test_a_sharded_diffusers_variant_loads_by_the_printed_lines():
    shutil.copytree(CASES / "diffusers-fp16", "vae")
    shards = sorted(Path("vae").glob("*.bin"))
    expected = {key: tensor for path in shards for key, tensor in torch.load(path).items()}
    printed = picklegate("convert", shards[0]).out
    for path in Path("vae").glob("*.bin*"):
        path.unlink()
    assert same_tensors(model_loaded_by(printed).half(), expected)


def test_a_sub_module_of_sentence_transformers(swap):
    from sentence_transformers import SentenceTransformer, models

    def encoded(folder):
        return SentenceTransformer(str(folder), device="cpu").encode(["two words"])

    modules = [models.BoW(["two", "words", "more"]), models.Dense(3, 2), models.LayerNorm(2)]
    model = SentenceTransformer(modules=modules, device="cpu")
    model.save("m", safe_serialization=False, create_model_card=False)
    assert len(pickles_in("m")) == 2
    expected = encoded("m")
    result = swap()
    assert pickles_in(result) == []
    assert same_tensors(encoded(result), expected)


def test_the_hubs_mixin_finds_the_name_that_convert_gives():
    from huggingface_hub import PyTorchModelHubMixin

    class Net(torch.nn.Linear, PyTorchModelHubMixin):
        def __init__(self):
            super().__init__(2, 2)

    net = Net()
    Path("m").mkdir()
    torch.save(net.state_dict(), "m/pytorch_model.bin")
    picklegate("convert", "m/pytorch_model.bin")
    Path("m/pytorch_model.bin").unlink()
    assert same_tensors(Net.from_pretrained("m"), net)


class Noisy(torch.utils.data.Dataset):
    """Each item draws on numpy's generator, so a wrong RNG state changes the weights."""

    def __len__(self):
        return 4

    def __getitem__(self, index):
        tokens = torch.from_numpy(np.random.randint(0, 50, 8))
        return {"input_ids": tokens, "labels": tokens}


def train(output, resume=None):
    transformers.set_seed(0)
    model = gpt2()
    options = {}
    if "save_safetensors" in inspect.signature(transformers.TrainingArguments).parameters:
        options["save_safetensors"] = False
    arguments = transformers.TrainingArguments(
        output,
        num_train_epochs=2,
        per_device_train_batch_size=2,
        learning_rate=0.01,
        save_strategy="epoch",
        report_to=[],
        use_cpu=True,
        disable_tqdm=True,
        **options,
    )
    transformers.Trainer(model, arguments, train_dataset=Noisy()).train(resume and str(resume))
    return model.state_dict()


def is_flagged(folder):
    """Whether the scanner that model hubs use objects to anything in a folder."""
    printed = run(sys.executable, "-m", "picklescan", "--strict", "--path", folder).out
    return "Infected files: 0" not in printed


def test_a_trainer_resumes_after_its_arguments_and_rng_state_are_swapped(swap):
    uninterrupted = train("m")
    if Path("m/checkpoint-2/model.safetensors").exists():  # transformers 5 writes nothing else
        model = transformers.AutoModelForCausalLM.from_pretrained("m/checkpoint-2")
        save_as_pickle(model, "m/checkpoint-2")
    assert is_flagged("m")

    result = swap()
    checkpoint = result / "checkpoint-2"
    assert pickles_in(checkpoint) == ["pytorch_model.bin"]
    assert not is_flagged(result)
    assert same_tensors(train("resumed", checkpoint), uninterrupted)
    (checkpoint / "rng_state.pth").unlink()
    assert not same_tensors(train("unseeded", checkpoint), uninterrupted)


def test_accelerate_resumes_a_model_with_tied_weights(swap):
    import accelerate

    def build():
        accelerator, model = accelerate.Accelerator(cpu=True), gpt2()
        model, _ = accelerator.prepare(model, torch.optim.Adam(model.parameters()))
        return accelerator, model

    def draws():
        return np.random.rand(), torch.rand(1).item()

    accelerator, model = build()
    accelerator.save_state("m", safe_serialization=False)
    expected = draws()
    result = swap()
    assert b"multiarray" not in (result / "random_states_0.pkl").read_bytes()
    accelerator, resumed = build()
    accelerator.load_state(str(result))
    assert same_tensors(resumed, model) and draws() == expected
