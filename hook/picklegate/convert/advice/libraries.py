"""The table of loaders: what reads each kind of file, and which conversion that can still read.

A kind is told by the top-level object, the name and the neighbours, and never by a library that
merely occurs somewhere inside. The first row that matches holds.
"""

import os
import re
from collections.abc import Callable
from typing import Any, Literal, NamedTuple

from picklegate.convert.advice.routes import route_for
from picklegate.convert.conversion import Conversion
from picklegate.convert.read import naming
from picklegate.convert.read import values as plain
from picklegate.convert.read.files import Files
from picklegate.convert.safetensors.split import Plan
from picklegate.core.opcodes.values import Node, is_kind

TORCH_FORMATS = ("torch-zip", "torch-legacy")
_RESUME_STATE = re.compile(
    r"(optimizer|scheduler|scaler|sampler)(_\d+)?\.(pt|bin)|rng_state(_\d+)?\.pth"
    r"|random_states_\d+\.pkl|.*_(optim|model)_states\.pt|pytorch_model_fsdp(_\d+)?\.bin"
)
_WEIGHTS = re.compile(
    r"(?P<stem>\w+)(\.(?P<variant>\w+))?(?P<shard>-\d+-of-\d+(\.(?P<late>\w+))?)?\.bin", re.ASCII
)
_RLLIB_FILES = ("algorithm_state.pkl", "policy_state.pkl", "class_and_ctor_args.pkl")
# Where weights are wrapped, best first.
_WRAPPERS = ("state_dict", "model_state_dict", "model", "params_ema", "params", "net", "module")
_CLASS_NAME = re.compile(r"[A-Z]\w*", re.ASCII)
_AUTO_TASK = re.compile(
    r"For(CausalLM|MaskedLM|CTC|MultipleChoice|ObjectDetection|SemanticSegmentation"
    r"|(Sequence|Token|Image)Classification)$"
)


class Subject(NamedTuple):
    path: str
    files: Files
    top: str = ""  # the global that made the top-level object
    value: Any = None  # that object, if it has been read
    format: str | None = None

    @property
    def name(self) -> str:
        return os.path.basename(self.path)

    @property
    def fields(self) -> dict[str, Any]:
        return self.value.fields() if isinstance(self.value, Node) else {}

    def has(self, neighbour: str) -> bool:
        return self.files.exists(naming.beside(self.path, neighbour))


class Loader(NamedTuple):
    """`reads` is "any" where the reader is the user's own code, which can be changed to suit."""

    reads: Literal["any", "safetensors", "json", "torch", "itself"]
    advice: str = ""
    why: str = ""  # a few words on what the conversion does for this kind
    caveat: str = ""  # what a conversion that the loader cannot read is good for
    key: str | None = None  # where the weights are
    output: str | None = None  # the name that it looks for, if not the usual one
    loading: str = ""  # Python that loads the result, with `{}` for its folder
    bytecode: str = ""  # how to keep cloudpickle's bytecode out
    why_kept: str = ""  # why such a file has to stay a pickle
    takes_plain: bool = True  # whether `--to torch` leaves anything that it can use

    @property
    def is_drop_in(self) -> bool:
        return self.reads in ("safetensors", "json", "torch")


def identify(subject: Subject) -> Loader:
    return next(filter(None, (row(subject) for row in _ROWS)))


def is_read_by(loader: Loader, conversion: Conversion) -> bool:
    """Whether a loader takes the outputs in place of the inputs, with no change to any code."""
    if conversion.is_lossy or not loader.is_drop_in:
        return False
    if loader.reads == "json":
        return all(path.endswith(".json") for path in conversion.outputs)
    source = conversion.source.paths[0]
    wanted = loader.output or os.path.basename(naming.single(source, None).tensors_file)
    if os.path.basename(next(iter(conversion.outputs))) != wanted:
        return False
    if loader.reads == "torch":
        return conversion.is_equivalent
    return all(isinstance(walk, Plan) and walk.is_flat for walk in conversion.walks.values())


def stands_in(loader: Loader, conversion: Conversion) -> bool:
    """Whether the inputs can go, if need be after a change to the user's own code."""
    is_usable = not loader.caveat or conversion.is_equivalent or is_read_by(loader, conversion)
    return is_usable and not conversion.is_lossy


def _own_pickle(library: str, advice: str, **more: Any) -> Loader:
    caveat = (
        f"{library} needs the original, so keep that. The result is only for code of your own"
        " that reads it as plain data"
    )
    more = {"takes_plain": False, "why_kept": f"{library} reads only its own pickle", **more}
    return Loader("itself", advice, caveat=caveat, **more)


def _stable_baselines3(subject: Subject) -> Loader | None:
    if subject.format != "sb3-zip":
        return None
    return _own_pickle(
        "Stable-Baselines3",
        "Stable-Baselines3 reads only its own archive. To share just the weights, convert the"
        " `policy.pth` inside it.",
        bytecode="Stable-Baselines3 before 2.7 stores its schedules (`lr_schedule`, `clip_range`)"
        " as bytecode. Load and save the model with a later release, giving it numbers or classes"
        " such as `LinearSchedule` for schedules, never lambdas.",
    )


def _mlflow(subject: Subject) -> Loader | None:
    if subject.name == "python_model.pkl" and subject.has("MLmodel"):
        advice = (
            "MLflow stores the object given as `python_model` with cloudpickle, its class as"
            " bytecode if a script defined it. Give the path of a script instead"
            ' (`python_model="model.py"`, "models from code"), and no pickle is written.'
        )
    elif subject.name == "model.pkl" and subject.has("MLmodel") and _flavor(subject, "sklearn"):
        advice = (
            "MLflow stores `sk_model` with cloudpickle, and any function or class from a script as"
            ' bytecode. Log it with `serialization_format="skops"`, which writes no pickle.'
        )
    elif subject.name == "model.pth" and subject.has("pickle_module_info.txt"):
        advice = (
            "MLflow stores `pytorch_model` with cloudpickle, its class as bytecode if a script"
            ' defined it. Log it with `serialization_format="pt2"`, or import the class from a'
            " module."
        )
    else:
        return None
    return _own_pickle("MLflow", advice)


def _flavor(subject: Subject, name: str) -> bool:
    text = subject.files.read(naming.beside(subject.path, "MLmodel"))
    return re.search(rb"(?m)^ +%s:" % name.encode(), text) is not None


def _rllib(subject: Subject) -> Loader | None:
    if subject.name not in _RLLIB_FILES:
        return None
    return _own_pickle(
        "RLlib",
        "RLlib writes its checkpoints with cloudpickle. Its `convert_to_msgpack_checkpoint`, in"
        " `ray.rllib.utils.checkpoints`, writes one whose state is no pickle.",
        bytecode="Functions in the algorithm's config, such as `policy_mapping_fn`, are stored as"
        " bytecode unless they are imported from a module.",
    )


def _library_object(subject: Subject) -> Loader | None:
    route = route_for(subject.top)
    return _own_pickle(subject.top.partition(".")[0], route) if route else None


def _resume_state(subject: Subject) -> Loader | None:
    if not _RESUME_STATE.fullmatch(subject.name):
        return None
    return Loader(
        "torch",
        "Optimizer, scheduler and RNG state serve only to resume training, and the trainer reads"
        " them only as torch files. Unless you need that, leave them out of git (.gitignore).",
        why="the trainer still resumes from it, and it names only what tensors need",
        caveat="a Trainer resumes only from a torch file of the original's name, so keep that",
        output=subject.name,
        why_kept="the trainer resumes only from a torch file",
    )


def _training_arguments(subject: Subject) -> Loader | None:
    is_named = subject.name == "training_args.bin"
    if not is_named and not plain.is_training_arguments(subject.value):
        return None
    return Loader(
        "json" if is_named else "any",
        "Training arguments only record a run's settings; loading the model never needs them."
        " A model hub goes on flagging the file until you replace it with JSON or leave it out.",
        why="loading the model never needs the pickle",
        takes_plain=False,
    )


def _framework_checkpoint(subject: Subject) -> Loader | None:
    fields = subject.fields
    models = [fields[key].kind for key in ("model", "ema") if isinstance(fields.get(key), Node)]
    if any(kind.startswith(("ultralytics.", "models.yolo.")) for kind in models):
        return _own_pickle(
            "YOLO",
            "YOLO reads only its own pickle, which also holds the architecture and the class"
            " labels. For inference alone, its ONNX export needs no pickle.",
        )
    weights = " To share just the weights, convert it with `--key state_dict`."
    if "pyannote.audio" in fields:
        advice = "pyannote reads only its own checkpoints, whatever they are called."
        return _own_pickle("pyannote", advice + weights, key="state_dict", takes_plain=True)
    if "pytorch-lightning_version" in fields:
        advice = "Lightning's `load_from_checkpoint` reads only its own checkpoints."
        return _own_pickle("Lightning", advice + weights, key="state_dict", takes_plain=True)
    if {"model", "optimizer_history"} <= fields.keys():
        advice = "fairseq reads only its own checkpoints."
        return _own_pickle("fairseq", advice, key="model", takes_plain=True)
    if {"meta", "state_dict", "message_hub"} <= fields.keys():
        return Loader(
            "any",
            "mmengine reads only torch files, and resumes only from its own.",
            caveat="mmengine's `load_from` reads a torch file, but `resume` needs the original",
            key="state_dict",
        )
    return None


def _hub_weights(subject: Subject) -> Loader | None:
    """Weights whose library looks for safetensors first."""
    name = _WEIGHTS.fullmatch(subject.name)
    if not name or not (subject.value is None or is_state_dict(subject.value)):
        return None
    if name["shard"] and not naming.find_index(subject.path, subject.files):
        return None
    config = subject.files.read_json(naming.beside(subject.path, "config.json"))
    variant = name["variant"] or name["late"]
    call = ".from_pretrained({}" + (f', variant="{variant}")' if variant else ")")
    loading, output = "", None
    match name["stem"]:
        case "pytorch_model" if "model_type" in config or "architectures" in config:
            library, loading = "transformers", f"transformers.{_model_class(config)}{call}"
        case "diffusion_pytorch_model" if _CLASS_NAME.fullmatch(str(config.get("_class_name", ""))):
            library, loading = "diffusers", f"diffusers.{config['_class_name']}{call}"
        case "adapter_model" if subject.has("adapter_config.json"):
            library, loading = "PEFT", "peft.PeftModel.from_pretrained(base_model, {})"
        case "open_clip_pytorch_model" if not variant and not name["shard"]:
            library, output = "open_clip", "open_clip_model.safetensors"
        case "pytorch_model" if "pretrained_cfg" in config:
            library = "timm"
        case "pytorch_model" if subject.has("trainer_state.json"):
            library = "the Trainer"
        case _:
            return None
    why = f"{library} loads safetensors with no change to your code"
    advice = f"These weights need no pickle: {why}."
    return Loader("safetensors", advice, why, output=output, loading=loading)


def _model_class(config: dict[str, Any]) -> str:
    """An Auto class that keeps the model's head. Where several could, the model's own class."""
    listed, custom = config.get("architectures"), config.get("auto_map")
    name = str(listed[0]) if isinstance(listed, list) and listed else "AutoModel"
    for auto, target in custom.items() if isinstance(custom, dict) else ():
        if re.fullmatch(r"AutoModel[A-Za-z0-9]*", auto) and str(target).endswith(f".{name}"):
            return str(auto)
    if task := _AUTO_TASK.search(name.replace("LMHeadModel", "ForCausalLM")):
        return f"AutoModel{task[0]}"
    return name if _CLASS_NAME.fullmatch(name) else "AutoModel"


def _anything_else(subject: Subject) -> Loader:
    fields = subject.fields
    key = next((key for key in _WRAPPERS if is_state_dict(fields.get(key))), None)
    if plain.is_module(subject.value) or plain.is_module(fields.get("model")):
        advice = "A whole module needs its classes to load. Save its `state_dict()` as safetensors."
    elif key or is_state_dict(subject.value):
        advice = "Weights need no pickle: save the `state_dict()` as safetensors."
    elif subject.value is None and subject.format in TORCH_FORMATS:
        advice = (
            "Tensors need no pickle: `picklegate convert` rewrites a checkpoint as safetensors, or"
            " as a torch file of plain values."
        )
    else:
        advice = ""
    return Loader("any", advice, key=key)


def is_state_dict(value: Any) -> bool:
    if not is_kind(value, "dict", "collections.OrderedDict") or not value.pairs:
        return False
    kinds = {item.kind if isinstance(item, Node) else "" for item in value.pairs[1::2]}
    return all(kind.startswith("torch.") and "._rebuild_" in kind for kind in kinds)


_ROWS: tuple[Callable[[Subject], Loader | None], ...] = (
    _stable_baselines3,
    _mlflow,
    _rllib,
    _library_object,
    _framework_checkpoint,
    _resume_state,
    _training_arguments,
    _hub_weights,
    _anything_else,
)
