"""The rows for weights that a library finds by name in a model's folder, as on the Hub.

A row without a `code_change` is a drop-in, which `fix --convert` and `convert FOLDER` make unasked.
So each has a test in tests/interop/test_drop_ins.py, where the real library loads the result.
"""

import os
import posixpath
import re
from typing import Any

from picklegate.convert.advice.kinds import Library, Reads, Subject, is_state_dict
from picklegate.convert.advice.resuming import lies_beside_resume_state
from picklegate.convert.conversion import Conversion
from picklegate.convert.read import naming

_WEIGHTS_NAME = re.compile(
    r"(?P<stem>(diffusion_|open_clip_)?pytorch_model|adapter_model)"
    r"(\.(?P<early_variant>\w+))?(?P<shard>-\d+-of-\d+(\.(?P<late_variant>\w+))?)?\.bin",
    re.ASCII,
)
_CLASS_NAME = re.compile(r"[A-Z]\w*", re.ASCII)
_AUTO_CLASS = re.compile(r"AutoModel[A-Za-z0-9]*")
_AUTO_TASK = re.compile(
    r"For(CausalLM|MaskedLM|CTC|MultipleChoice|ObjectDetection|SemanticSegmentation"
    r"|(Sequence|Token|Image)Classification)$"
)
_SAVE_PRETRAINED = (
    "To stop it at the source, call `model.save_pretrained(folder, safe_serialization=True)`."
)


def is_weights_name(path: str) -> bool:
    """Whether libraries would load a safetensors file of the matching name in this one's place."""
    return _WEIGHTS_NAME.fullmatch(os.path.basename(path)) is not None


def hub_weights(subject: Subject) -> Library | None:
    name = _WEIGHTS_NAME.fullmatch(subject.name)
    if name is None:
        return None
    if name["shard"] and not naming.find_index(subject.path, subject.files):
        return None
    library = _by_name(subject, name["stem"], name["early_variant"] or name["late_variant"])
    is_for_resuming = lies_beside_resume_state(subject)
    if library is None and not is_for_resuming:
        return None
    if subject.value is not None and not is_state_dict(subject.value):
        return _NOT_ONLY_TENSORS
    if is_for_resuming:
        return _TO_RESUME_FROM
    return library


def _by_name(subject: Subject, stem: str, variant: str | None) -> Library | None:
    config = subject.read_json("config.json")
    if stem == "diffusion_pytorch_model":
        return _diffusers(config, variant)
    if stem == "adapter_model":
        return _peft(subject)
    if stem == "open_clip_pytorch_model":
        return _open_clip(subject)
    if "model_type" in config or "architectures" in config:
        return _transformers(config, variant)
    if "pretrained_cfg" in config:
        return _TIMM
    return _sentence_transformers(subject)


def _drop_in(library_and_version: str, advice: str = _SAVE_PRETRAINED) -> Library:
    why = f"{library_and_version} or later loads safetensors with no change to your code"
    return Library(Reads.SAFETENSORS, advice, why_drop_in=why)


def _transformers(config: dict[str, Any], variant: str | None) -> Library:
    def code_change(conversion: Conversion) -> str | None:
        if "quantization_config" in config:
            return "check that the library which quantized the model loads it from safetensors"
        has_dtype = config.get("dtype") or config.get("torch_dtype")
        dtypes = [tensor.dtype for tensor in conversion.tensors.values() if "float" in tensor.dtype]
        if len(set(dtypes)) > 1 and not has_dtype:
            # transformers 5 then takes the first tensor's, and safetensors has another order.
            return f'add `"dtype": "{dtypes[0]}"` to config.json, as the weights have several'
        return None

    loading = _from_pretrained(f"transformers.{_model_class(config)}", variant)
    return _drop_in("transformers 4.30")._replace(loading=loading, code_change=code_change)


def _model_class(config: dict[str, Any]) -> str:
    """An Auto class that keeps the model's head. Where several could, the model's own class."""
    architectures = config.get("architectures")
    if not isinstance(architectures, list) or not architectures:
        return "AutoModel"
    name = str(architectures[0])
    auto_map = config.get("auto_map")
    if isinstance(auto_map, dict):
        for auto_class, target in auto_map.items():
            if _AUTO_CLASS.fullmatch(auto_class) and str(target).endswith(f".{name}"):
                return str(auto_class)
    task = _AUTO_TASK.search(name.replace("LMHeadModel", "ForCausalLM"))
    if task:
        return f"AutoModel{task[0]}"
    if _CLASS_NAME.fullmatch(name):  # it goes into Python that the user runs
        return name
    return "AutoModel"


def _diffusers(config: dict[str, Any], variant: str | None) -> Library | None:
    class_name = str(config.get("_class_name", ""))
    if not _CLASS_NAME.fullmatch(class_name):
        return None
    loading = _from_pretrained(f"diffusers.{class_name}", variant)
    return _drop_in("diffusers 0.20")._replace(loading=loading)


def _from_pretrained(model_class: str, variant: str | None) -> str:
    if variant:
        return f'{model_class}.from_pretrained({{}}, variant="{variant}")'
    return f"{model_class}.from_pretrained({{}})"


def _peft(subject: Subject) -> Library | None:
    if subject.name != "adapter_model.bin" or not subject.has("adapter_config.json"):
        return None
    return _drop_in("PEFT 0.4")._replace(loading="peft.PeftModel.from_pretrained(base_model, {})")


def _sentence_transformers(subject: Subject) -> Library | None:
    """A sub-module such as `2_Dense`, which the `modules.json` above its folder lists."""
    if subject.name != "pytorch_model.bin":
        return None
    folder = os.path.dirname(os.path.abspath(subject.files.location(subject.path)))
    listing = posixpath.normpath(naming.beside(subject.path, "../modules.json"))
    is_listed = any(
        module.get("path") == os.path.basename(folder)
        and str(module.get("type")).startswith("sentence_transformers.")
        for module in subject.files.read_json_objects(listing)
    )
    if not is_listed:
        return None
    advice = "To stop it at the source, call `model.save(folder, safe_serialization=True)`."
    return _drop_in("sentence-transformers 3.0.1", advice)._replace(code_change=_without_copies)


def _without_copies(conversion: Conversion) -> str | None:
    if conversion.tied and not conversion.settings.share_tied:
        return "convert the original with `--share-tied`, since copies of tied weights are refused"
    return None


def _open_clip(subject: Subject) -> Library | None:
    if subject.name != "open_clip_pytorch_model.bin":
        return None
    return Library(
        Reads.SAFETENSORS,
        "open_clip 2.32 loads these weights from safetensors too, though 2.26 does not.",
        why_kept="open_clip is given a local file by its path",
        output_name="open_clip_model.safetensors",
        code_change=lambda _: "use open_clip 2.32 or later, and give it the new file's path",
    )


_TIMM = Library(
    Reads.SAFETENSORS,
    "timm 0.9 loads these weights from safetensors too, though 0.6 does not.",
    why_kept="timm is given a local file by its path",
    code_change=lambda _: "use timm 0.9 or later, and give `checkpoint_path` the new file",
)

_TO_RESUME_FROM = Library(
    Reads.SAFETENSORS,
    "These weights lie beside optimizer state, so they are a checkpoint to resume from. To stop it"
    " at the source, pass `save_safetensors=True` to transformers 4's `TrainingArguments`, or"
    " `safe_serialization=True` to accelerate's `save_state`.",
    why_kept="it lies beside optimizer state, and training resumes from it",
    code_change=lambda _: (
        "to resume, pass `save_safetensors=True` to transformers 4's `TrainingArguments`;"
        " accelerate's `load_state` refuses the new file if the model has tied weights"
    ),
)

_NOT_ONLY_TENSORS = Library(
    Reads.TORCH_OF_SAME_NAME,
    "These weights are more than plain tensors, as a quantized model's are, so no conversion can"
    " take their place. If the library that made them can write safetensors, save them again.",
    why_kept="its weights are more than plain tensors, as a quantized model's are",
    needs_original="the model loads only from the original, so keep that",
)
