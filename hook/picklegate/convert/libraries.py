"""The libraries: what reads each kind of file, and what it can read in that file's place.

`identify` goes by the top-level object, the file's name and its neighbours, and never by a library
that merely occurs somewhere inside. A file is identified twice: first without its value, to see
whether reading that is worth the time, and then with it. So each case must say only what is
true when `file.value` is None, too.

A library that reads safetensors and has no `code_change` takes a drop-in, which is made unasked. So
each has a test in tests/interop/test_drop_ins.py, where the real library loads the result.
"""

import os
import posixpath
import re
from collections.abc import Callable
from enum import Enum, auto
from typing import Any, NamedTuple

from picklegate.convert import meaning, naming
from picklegate.convert.conversion import Conversion
from picklegate.convert.inputs import Files, Source
from picklegate.convert.routes import KERAS_MODEL, route_for
from picklegate.convert.walk import holds_weights
from picklegate.core.opcodes.values import Node, is_kind

TORCH_FORMATS = ("torch-zip", "torch-legacy")


class Subject(NamedTuple):
    """What is known of the file in hand."""

    path: str
    files: Files
    top: str = ""  # the global that made the top-level object
    value: Any = None  # that object, or None if the file has not been read that closely
    format: str | None = None

    @property
    def name(self) -> str:
        return os.path.basename(self.path)

    @property
    def fields(self) -> dict[str, Any]:
        """The entries of the top-level dict."""
        if isinstance(self.value, Node):
            return self.value.fields()
        return {}

    def has(self, neighbour: str) -> bool:
        return self.files.exists(naming.beside(self.path, neighbour))

    def read(self, neighbour: str) -> bytes:
        return self.files.read(naming.beside(self.path, neighbour))


class Reads(Enum):
    """What a library can take in the place of the original file."""

    ANYTHING = auto()  # it is the user's own code, which can be changed to suit
    SAFETENSORS = auto()  # it looks for them in the model's folder
    NOTHING = auto()  # the file is only a record, so JSON will do
    TORCH = auto()  # a torch file, under any name
    TORCH_OF_SAME_NAME = auto()  # only a torch file that it reads just as it does the original
    OWN_PICKLE = auto()  # only the original


class Library(NamedTuple):
    """What reads a kind of file, and what there is to say about that."""

    reads: Reads
    advice: str = ""  # the hint under a finding
    how_to_save: str = ""  # a hint that helps only those whose code saves the file
    how_to_avoid_bytecode: str = ""  # another, for a file that cloudpickle put functions in
    why_kept: str = ""  # why `convert FOLDER` leaves such a file a pickle
    why_drop_in: str = ""  # why a conversion needs no change of code
    needs_original: str = ""  # a warning, if it cannot do without what a conversion changes
    takes_plain: bool = True  # whether `--to torch` leaves anything of use
    is_saved_by_trainer: bool = False  # so the user cannot change what goes into it
    weights_key: str | None = None  # where the weights are, if they are wrapped
    loading: str = ""  # Python that loads the safetensors, with `{}` for their folder
    # What the user must change before the library takes a conversion that is of the right kind.
    code_change: Callable[[Conversion], str | None] = lambda conversion: None


def identify(file: Subject) -> Library:
    """The first case that matches holds."""
    return (
        _unconvertible_torch(file)
        or _by_file_name(file)
        or _by_value(file)
        or _beside_weights(file)
        or _hub_weights(file)
        or _own_code(file)
    )


def identify_in(source: Source, path: str, format_name: str | None = None) -> Library:
    """Identify a file whose value has been read."""
    value = source.checkpoints[path].value
    top = value.kind if isinstance(value, Node) else ""
    return identify(Subject(path, source.files, top, value, format_name))


def _own_pickle(name: str, advice: str = "", **more: Any) -> Library:
    needs_original = (
        f"{name} needs the original, so keep that. The result is only for code of your own"
        " that reads it as plain data"
    )
    library = Library(
        Reads.OWN_PICKLE,
        advice,
        why_kept=f"{name} reads only its own pickle",
        needs_original=needs_original,
        takes_plain=False,
    )
    return library._replace(**more)


def _unconvertible_torch(file: Subject) -> Library | None:
    if file.name == "data.pkl" and file.has("version") and file.has("data/0"):
        return _own_pickle(
            "torch",
            "This is one part of a torch checkpoint that was unzipped. Load or convert the archive"
            " that it came from, or zip its folder again: `python -m zipfile -c model.pt FOLDER`.",
            why_kept="it is part of an unzipped checkpoint; convert the archive that it came from",
        )
    if file.top == "torch.distributed.checkpoint.metadata.Metadata" or file.name.endswith(
        ".distcp"
    ):
        return _own_pickle(
            "torch",
            "This is one part of a distributed checkpoint. To make one torch file of its folder:"
            " `python -m torch.distributed.checkpoint.format_utils dcp_to_torch FOLDER model.pt`.",
            why_kept="it is part of a distributed checkpoint, which torch's `dcp_to_torch` joins",
        )
    if file.format == "torch-tar":
        return _own_pickle(
            "torch",
            "Old weights still circulate in this format, and torch loads it, but with no"
            " protection. So only if you trust where it came from, run:"
            ' `torch.save(torch.load(path, map_location="cpu", weights_only=False), path)`.',
            why_kept="it is in torch's oldest format",
        )
    return None


def _by_file_name(file: Subject) -> Library | None:
    """The libraries that are known by what their files are called."""
    if file.format == "sb3-zip":
        return _own_pickle(
            "Stable-Baselines3",
            "Stable-Baselines3 reads only its own archive. To share just the weights, convert the"
            " `policy.pth` inside it.",
            how_to_avoid_bytecode="Stable-Baselines3 before 2.7 stores its schedules"
            " (`lr_schedule`, `clip_range`) as bytecode. Load and save the model with a later"
            " release, giving it numbers or classes such as `LinearSchedule` for schedules, never"
            " lambdas.",
        )
    if file.name == "python_model.pkl" and file.has("MLmodel"):
        return _own_pickle(
            "MLflow",
            how_to_save="MLflow stores the object given as `python_model` with cloudpickle, its"
            " class as bytecode if a script defined it. Give the path of a script instead"
            ' (`python_model="model.py"`, "models from code"), and no pickle is written.',
        )
    if file.name == "model.pkl" and re.search(rb"(?m)^ +sklearn:", file.read("MLmodel")):
        return _own_pickle(
            "MLflow",
            how_to_save="MLflow stores `sk_model` with cloudpickle, and any function or class from"
            " a script as bytecode. With MLflow 3.9 or later, log it with"
            ' `serialization_format="skops"`, which writes no pickle.',
        )
    if file.name == "model.pth" and file.has("pickle_module_info.txt"):
        return _own_pickle(
            "MLflow",
            how_to_save="MLflow stores `pytorch_model` with cloudpickle, its class as bytecode if a"
            " script defined it. Import the class from a module. Or, with MLflow 3.19 or later, log"
            ' it with `serialization_format="pt2"` and an `input_example`.',
        )
    if file.name in ("algorithm_state.pkl", "policy_state.pkl", "class_and_ctor_args.pkl"):
        return _own_pickle(
            "RLlib",
            how_to_save="RLlib writes its checkpoints with cloudpickle. Its"
            " `convert_to_msgpack_checkpoint`, in `ray.rllib.utils.checkpoints`, writes one whose"
            " state is no pickle.",
            how_to_avoid_bytecode="Functions in the algorithm's config, such as"
            " `policy_mapping_fn`, are stored as bytecode unless they are imported from a module.",
        )
    if file.name == "model_head.pkl":
        return _own_pickle(
            "SetFit",
            "SetFit reads only its own `model_head.pkl`. Without it, the model gets a random head.",
        )
    return None


def _by_value(file: Subject) -> Library | None:
    """The libraries that are known by the top-level object, or by its keys."""
    fields = file.fields
    models = [each for each in (fields.get("model"), fields.get("ema")) if isinstance(each, Node)]
    if any(model.kind.startswith(("ultralytics.", "models.yolo.")) for model in models):
        return _own_pickle(
            "YOLO",
            "YOLO reads only its own pickle, which also holds the architecture and the class"
            " labels. For inference alone, its ONNX export needs no pickle.",
        )
    share = "To share just the weights, convert it with `--key state_dict`."
    if "pyannote.audio" in fields:  # its checkpoints are Lightning's too
        advice = f"pyannote reads only its own checkpoints, whatever they are called. {share}"
        return _own_pickle("pyannote", advice, weights_key="state_dict", takes_plain=True)
    if "pytorch-lightning_version" in fields:
        return Library(
            Reads.TORCH,
            f"Lightning reads only torch files, and resumes from a plain one too. {share}",
            why_kept="Lightning reads only torch files",
            weights_key="state_dict",
            code_change=_change_for_lightning,
        )
    if {"model", "optimizer_history"} <= fields.keys():
        advice = "fairseq reads only its own checkpoints."
        return _own_pickle("fairseq", advice, weights_key="model", takes_plain=True)
    if {"meta", "state_dict", "message_hub"} <= fields.keys():
        return Library(
            Reads.TORCH,
            "mmengine reads only torch files, and resumes only from its own.",
            why_kept="mmengine reads only torch files",
            needs_original="mmengine's `load_from` reads a torch file, but `resume` needs the"
            " original",
            weights_key="state_dict",
        )
    if route := route_for(file.top):
        # The class of a Keras model may be the user's own.
        name = "Keras" if route == KERAS_MODEL else file.top.partition(".")[0]
        return _own_pickle(name, how_to_save=route)
    return None


def _change_for_lightning(conversion: Conversion) -> str | None:
    edited = [path for change, paths in conversion.changes.items() if change.edit for path in paths]
    if not any(path and path[0].endswith("hyper_parameters") for path in edited):
        return None
    return (
        "pass your config to `load_from_checkpoint` again, since it is plain values now;"
        " `trainer.fit(ckpt_path=...)` resumes without that"
    )


# What trainers save beside the weights

# A folder that has one of these is a checkpoint to resume from.
_SIGNS_OF_RESUMING = (
    "optimizer.pt",  # the Trainer
    "optimizer.bin",  # accelerate
    "random_states_0.pkl",  # accelerate, even without an optimizer
    "optimizer_0",  # FSDP's folder of shards
    "latest",  # DeepSpeed's note of which folder holds its state
)
# The pickles of such a checkpoint. A number counts processes, optimizers or models.
_STATE = (
    r"(optimizer|scheduler)(_\d+)?\.(pt|bin)|rng_state(_\d+)?\.pth"
    r"|random_states_\d+\.pkl|.*_(optim|model)_states\.pt|pytorch_model_fsdp(_\d+)?\.bin"
)
# So are these, but people also use such names for files of their own, such as a feature scaler.
_STATE_OF_COMMON_NAME = r"(scaler|sampler)(_\d+)?\.(pt|bin)"


def _beside_weights(file: Subject) -> Library | None:
    is_state = re.fullmatch(_STATE, file.name) is not None
    if re.fullmatch(_STATE_OF_COMMON_NAME, file.name):
        is_state = any(map(file.has, (*_SIGNS_OF_RESUMING, "trainer_state.json")))
    if is_state:
        return Library(
            Reads.TORCH_OF_SAME_NAME,
            how_to_save="Optimizer, scheduler and RNG state serve only to resume training, and the"
            " trainer reads them only as torch files. Unless you need that, leave them out of git:"
            " add each such file to .gitignore, and keep it on disk.",
            why_kept="the trainer resumes only from a torch file",
            why_drop_in="the trainer still resumes from it, and it names only what tensors need",
            needs_original="a Trainer resumes only from a torch file of the original's name; keep"
            " that",
            is_saved_by_trainer=True,
        )
    if file.name != "training_args.bin":
        return None
    if file.top.endswith(("Namespace", "dict")):
        return Library(
            Reads.ANYTHING,
            how_to_save="These are a script's own arguments, which it may need to build its model."
            " To stop it at the source, save them with `json.dump(vars(args), file)`.",
            why_kept="a script may build its model from it",
        )
    # Only its fields show a subclass for what it is, so the name decides until they are read.
    if file.value is None or meaning.is_training_arguments(file.value):
        return Library(
            Reads.NOTHING,
            how_to_save="Training arguments only record a run's settings, and a model hub flags"
            " them as a pickle. The Trainer always writes them, so to stop it at the source, add"
            " `training_args.bin` to .gitignore, and save JSON instead, from"
            " `args.to_json_string()`.",
            why_drop_in="loading the model never needs the pickle",
            is_saved_by_trainer=True,
            takes_plain=False,
        )
    return None


# Weights that a library finds by name in a model's folder, as on the Hub. Its config says which.

_WEIGHTS_NAME = (
    r"(?a)(?P<stem>(diffusion_|open_clip_)?pytorch_model|adapter_model)"
    r"(\.(?P<early_variant>\w+))?(?P<shard>-\d+-of-\d+(\.(?P<late_variant>\w+))?)?\.bin"
)
_CLASS_NAME = r"[A-Z][A-Za-z0-9_]*"  # A name from a config goes into Python that the user runs.
_AUTO_TASK = (
    r"For(CausalLM|MaskedLM|CTC|MultipleChoice|ObjectDetection|SemanticSegmentation"
    r"|(Sequence|Token|Image)Classification)$"
)

_OPEN_CLIP = Library(
    Reads.SAFETENSORS,
    "open_clip 2.32 loads these weights from safetensors too, though 2.26 does not.",
    why_kept="open_clip is given a local file by its path",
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
    how_to_save="These weights lie beside optimizer state, so they are a checkpoint to resume from."
    " To stop it at the source, pass `save_safetensors=True` to transformers 4's"
    " `TrainingArguments`, or `safe_serialization=True` to accelerate's `save_state`.",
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


def _hub_weights(file: Subject) -> Library | None:
    name = re.fullmatch(_WEIGHTS_NAME, file.name)
    if name is None:
        return None
    if name["shard"] and not file.files.find_index(file.path):
        return None
    if any(map(file.has, _SIGNS_OF_RESUMING)):
        library: Library | None = _TO_RESUME_FROM
    else:
        library = _by_config(file, name["stem"], name["early_variant"] or name["late_variant"])
    if library and file.value is not None and not _is_state_dict(file.value):
        return _NOT_ONLY_TENSORS
    return library


def _by_config(file: Subject, stem: str, variant: str | None) -> Library | None:
    if file.name == "open_clip_pytorch_model.bin":
        return _OPEN_CLIP
    if file.name == "adapter_model.bin" and file.has("adapter_config.json"):
        return _drop_in("PEFT 0.4", loading="peft.PeftModel.from_pretrained(base_model, {})")

    config = file.files.read_json(naming.beside(file.path, "config.json"))
    from_pretrained = "from_pretrained({})"
    if variant:
        from_pretrained = f'from_pretrained({{}}, variant="{variant}")'
    class_name = str(config.get("_class_name", ""))
    if stem == "diffusion_pytorch_model" and re.fullmatch(_CLASS_NAME, class_name):
        return _drop_in("diffusers 0.20", loading=f"diffusers.{class_name}.{from_pretrained}")
    if stem != "pytorch_model":
        return None
    if "model_type" in config or "architectures" in config:
        return _drop_in(
            "transformers 4.30",
            loading=f"transformers.{_model_class(config)}.{from_pretrained}",
            code_change=lambda conversion: _change_for_transformers(conversion, config),
        )
    if "pretrained_cfg" in config:
        return _TIMM
    if file.name == "pytorch_model.bin" and _is_sentence_transformers_module(file):
        return _drop_in("sentence-transformers 3.0.1", "save", code_change=_without_copies)
    return None


def _drop_in(library_and_version: str, method: str = "save_pretrained", **more: Any) -> Library:
    call = f"model.{method}(folder, safe_serialization=True)"
    why = f"{library_and_version} or later loads safetensors with no change to your code"
    how_to_save = f"To stop it at the source, call `{call}`."
    return Library(Reads.SAFETENSORS, how_to_save=how_to_save, why_drop_in=why, **more)


def _change_for_transformers(conversion: Conversion, config: dict[str, Any]) -> str | None:
    if "quantization_config" in config:
        return "check that the library which quantized the model loads it from safetensors"
    has_dtype = config.get("dtype") or config.get("torch_dtype")
    dtypes = [tensor.dtype for tensor in conversion.tensors.values() if "float" in tensor.dtype]
    if len(set(dtypes)) > 1 and not has_dtype:
        # transformers 5 then takes the first tensor's, and safetensors has another order.
        return f'add `"dtype": "{dtypes[0]}"` to config.json, as the weights have several'
    return None


def _model_class(config: dict[str, Any]) -> str:
    """An Auto class that keeps the model's head. Where several could, the model's own class."""
    architectures = config.get("architectures")
    if not isinstance(architectures, list) or not architectures:
        return "AutoModel"
    name = str(architectures[0])
    auto_map = config.get("auto_map")
    if isinstance(auto_map, dict):
        for auto_class, target in auto_map.items():
            is_auto_model = re.fullmatch("AutoModel[A-Za-z0-9]*", auto_class)
            if is_auto_model and str(target).endswith(f".{name}"):
                return str(auto_class)
    task = re.search(_AUTO_TASK, name.replace("LMHeadModel", "ForCausalLM"))
    if task:
        return f"AutoModel{task[0]}"
    if re.fullmatch(_CLASS_NAME, name):
        return name
    return "AutoModel"


def _is_sentence_transformers_module(file: Subject) -> bool:
    """Whether the `modules.json` above a folder lists it, as it does `2_Dense`."""
    folder = os.path.dirname(os.path.abspath(file.files.location(file.path)))
    listing = posixpath.normpath(naming.beside(file.path, "../modules.json"))
    return any(
        module.get("path") == os.path.basename(folder)
        and str(module.get("type")).startswith("sentence_transformers.")
        for module in file.files.read_json_objects(listing)
    )


def _without_copies(conversion: Conversion) -> str | None:
    if conversion.tied and not conversion.settings.share_tied:
        return "convert the original with `--share-tied`, since copies of tied weights are refused"
    return None


# Any other file is taken to be read by code that the user can change

# The keys that weights are wrapped in, best first.
_WRAPPERS = ("state_dict", "model_state_dict", "model", "params_ema", "params", "net", "module")
_TENSOR_REBUILDERS = (
    "torch._utils._rebuild_tensor",
    "torch._utils._rebuild_tensor_v2",
    "torch._utils._rebuild_tensor_v3",
    "torch._utils._rebuild_parameter",
)


def _own_code(file: Subject) -> Library:
    if file.value is None and file.format in TORCH_FORMATS:
        advice = (
            "Tensors need no pickle: `picklegate convert` rewrites a checkpoint as safetensors, or"
            " as a torch file of plain values."
        )
        return Library(Reads.ANYTHING, advice)
    fields = file.fields
    weights_key = next((key for key in _WRAPPERS if _is_state_dict(fields.get(key))), None)
    module = next(filter(meaning.is_module, (file.value, fields.get("model"))), None)
    advice = ""
    if module is not None and holds_weights(module):
        advice = (
            "A whole module needs its classes to load. To stop it at the source, save"
            " `model.state_dict()` in place of `model`, as a torch file or as safetensors."
        )
    elif module is not None:
        advice = "This module holds no tensors, so build it in code instead of saving it."
    elif _is_state_dict(file.value):
        advice = "Weights need no pickle: `safetensors.torch.save_model(model, path)` writes none."
    return Library(Reads.ANYTHING, how_to_save=advice, weights_key=weights_key)


def _is_state_dict(value: Any) -> bool:
    """Whether a value is a dict of ordinary tensors, and nothing else."""
    if not is_kind(value, "dict", "collections.OrderedDict") or not value.pairs:
        return False
    return all(is_kind(item, *_TENSOR_REBUILDERS) for _, item in value.entries())
