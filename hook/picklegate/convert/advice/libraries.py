"""The table of libraries: what reads each kind of file, and what it can read in that file's place.

Each row is a function from a `Subject` to a `Library`, or to None if the file is not of its kind.
The first row of `_ROWS` that answers holds. A row goes by the top-level object, the file's name and
its neighbours, and never by a library that merely occurs somewhere inside.

A file is identified twice: first without its value, to see whether reading that is worth the time,
and then with it. So a row must say only what is true when `subject.value` is None, too.
"""

import re
from collections.abc import Callable

from picklegate.convert.advice.hub import hub_weights
from picklegate.convert.advice.kinds import TORCH_FORMATS, Library, Reads, Subject, is_state_dict
from picklegate.convert.advice.resuming import is_resume_state
from picklegate.convert.advice.routes import KERAS_MODEL, route_for
from picklegate.convert.conversion import Conversion
from picklegate.convert.read import naming, values
from picklegate.convert.source import Source
from picklegate.convert.weights import holds_weights
from picklegate.core.opcodes.values import Node

_RLLIB_FILES = ("algorithm_state.pkl", "policy_state.pkl", "class_and_ctor_args.pkl")
_SKLEARN_FLAVOR = re.compile(rb"(?m)^ +sklearn:")
# The keys that weights are wrapped in, best first.
_WRAPPERS = ("state_dict", "model_state_dict", "model", "params_ema", "params", "net", "module")
_SHARE_THE_WEIGHTS = "To share just the weights, convert it with `--key state_dict`."


def identify(subject: Subject) -> Library:
    for row in _ROWS:
        library = row(subject)
        if library:
            return library
    return _own_code(subject)


def identify_in(source: Source, path: str, format_name: str | None = None) -> Library:
    """Identify a file whose value has been read."""
    value = source.checkpoints[path].value
    top = value.kind if isinstance(value, Node) else ""
    return identify(Subject(path, source.files, top, value, format_name))


def _own_pickle(name: str, advice: str) -> Library:
    return Library(
        Reads.OWN_PICKLE,
        advice,
        why_kept=f"{name} reads only its own pickle",
        needs_original=(
            f"{name} needs the original, so keep that. The result is only for code of your own"
            " that reads it as plain data"
        ),
        takes_plain=False,
    )


def _oldest_torch_format(subject: Subject) -> Library | None:
    if subject.format != "torch-tar":
        return None
    advice = (
        "Old weights still circulate in this format, and torch loads it, but with no protection."
        " So only if you trust where it came from, run:"
        ' `torch.save(torch.load(path, map_location="cpu", weights_only=False), path)`.'
    )
    return _own_pickle("torch", advice)._replace(why_kept="it is in torch's oldest format")


def _stable_baselines3(subject: Subject) -> Library | None:
    if subject.format != "sb3-zip":
        return None
    advice = (
        "Stable-Baselines3 reads only its own archive. To share just the weights, convert the"
        " `policy.pth` inside it."
    )
    bytecode_advice = (
        "Stable-Baselines3 before 2.7 stores its schedules (`lr_schedule`, `clip_range`)"
        " as bytecode. Load and save the model with a later release, giving it numbers or classes"
        " such as `LinearSchedule` for schedules, never lambdas."
    )
    return _own_pickle("Stable-Baselines3", advice)._replace(bytecode_advice=bytecode_advice)


def _mlflow(subject: Subject) -> Library | None:
    if subject.name == "python_model.pkl" and subject.has("MLmodel"):
        advice = (
            "MLflow stores the object given as `python_model` with cloudpickle, its class as"
            " bytecode if a script defined it. Give the path of a script instead"
            ' (`python_model="model.py"`, "models from code"), and no pickle is written.'
        )
    elif subject.name == "model.pkl" and _has_sklearn_flavor(subject):
        advice = (
            "MLflow stores `sk_model` with cloudpickle, and any function or class from a script as"
            ' bytecode. With MLflow 3.9 or later, log it with `serialization_format="skops"`,'
            " which writes no pickle."
        )
    elif subject.name == "model.pth" and subject.has("pickle_module_info.txt"):
        advice = (
            "MLflow stores `pytorch_model` with cloudpickle, its class as bytecode if a script"
            " defined it. Import the class from a module. Or, with MLflow 3.19 or later, log it"
            ' with `serialization_format="pt2"` and an `input_example`.'
        )
    else:
        return None
    return _own_pickle("MLflow", advice)


def _has_sklearn_flavor(subject: Subject) -> bool:
    description = subject.files.read(naming.beside(subject.path, "MLmodel"))
    return _SKLEARN_FLAVOR.search(description) is not None


def _rllib(subject: Subject) -> Library | None:
    if subject.name not in _RLLIB_FILES:
        return None
    advice = (
        "RLlib writes its checkpoints with cloudpickle. Its `convert_to_msgpack_checkpoint`, in"
        " `ray.rllib.utils.checkpoints`, writes one whose state is no pickle."
    )
    bytecode_advice = (
        "Functions in the algorithm's config, such as `policy_mapping_fn`, are stored as"
        " bytecode unless they are imported from a module."
    )
    return _own_pickle("RLlib", advice)._replace(bytecode_advice=bytecode_advice)


def _setfit(subject: Subject) -> Library | None:
    if subject.name != "model_head.pkl":
        return None
    advice = "SetFit reads only its own `model_head.pkl`. Without it, the model gets a random head."
    return _own_pickle("SetFit", advice)


def _library_object(subject: Subject) -> Library | None:
    route = route_for(subject.top)
    if route is None:
        return None
    if route == KERAS_MODEL:
        return _own_pickle("Keras", route)  # the model's class may be the user's own
    package = subject.top.partition(".")[0]
    return _own_pickle(package, route)


def _yolo(subject: Subject) -> Library | None:
    models = [subject.fields.get("model"), subject.fields.get("ema")]
    kinds = [model.kind for model in models if isinstance(model, Node)]
    if not any(kind.startswith(("ultralytics.", "models.yolo.")) for kind in kinds):
        return None
    advice = (
        "YOLO reads only its own pickle, which also holds the architecture and the class"
        " labels. For inference alone, its ONNX export needs no pickle."
    )
    return _own_pickle("YOLO", advice)


def _pyannote(subject: Subject) -> Library | None:
    if "pyannote.audio" not in subject.fields:
        return None
    advice = "pyannote reads only its own checkpoints, whatever they are called."
    library = _own_pickle("pyannote", f"{advice} {_SHARE_THE_WEIGHTS}")
    return library._replace(weights_key="state_dict", takes_plain=True)


def _lightning(subject: Subject) -> Library | None:
    if "pytorch-lightning_version" not in subject.fields:
        return None
    return Library(
        Reads.TORCH,
        f"Lightning reads only torch files, and resumes from a plain one too. {_SHARE_THE_WEIGHTS}",
        why_kept="Lightning reads only torch files",
        weights_key="state_dict",
        code_change=_pass_the_config_again,
    )


def _pass_the_config_again(conversion: Conversion) -> str | None:
    edited = [path for change, paths in conversion.changes.items() if change.edit for path in paths]
    if not any(path and path[0].endswith("hyper_parameters") for path in edited):
        return None
    return (
        "pass your config to `load_from_checkpoint` again, since it is plain values now;"
        " `trainer.fit(ckpt_path=...)` resumes without that"
    )


def _fairseq(subject: Subject) -> Library | None:
    if not {"model", "optimizer_history"} <= subject.fields.keys():
        return None
    library = _own_pickle("fairseq", "fairseq reads only its own checkpoints.")
    return library._replace(weights_key="model", takes_plain=True)


def _mmengine(subject: Subject) -> Library | None:
    if not {"meta", "state_dict", "message_hub"} <= subject.fields.keys():
        return None
    return Library(
        Reads.TORCH,
        "mmengine reads only torch files, and resumes only from its own.",
        why_kept="mmengine reads only torch files",
        needs_original="mmengine's `load_from` reads a torch file, but `resume` needs the original",
        weights_key="state_dict",
    )


def _resume_state(subject: Subject) -> Library | None:
    if not is_resume_state(subject):
        return None
    return Library(
        Reads.TORCH_OF_SAME_NAME,
        "Optimizer, scheduler and RNG state serve only to resume training, and the trainer reads"
        " them only as torch files. Unless you need that, leave them out of git: add each such file"
        f" to .gitignore{_how_to_untrack(subject)}, and keep it on disk.",
        why_kept="the trainer resumes only from a torch file",
        why_drop_in="the trainer still resumes from it, and it names only what tensors need",
        needs_original="a Trainer resumes only from a torch file of the original's name; keep that",
        is_saved_by_trainer=True,
    )


def _training_arguments(subject: Subject) -> Library | None:
    if subject.name != "training_args.bin":
        return None
    if subject.top.endswith(("Namespace", "dict")):
        advice = (
            "These are a script's own arguments, which it may need to build its model. To stop it"
            " at the source, save them with `json.dump(vars(args), file)`."
        )
        return Library(Reads.ANYTHING, advice, why_kept="a script may build its model from it")
    # A subclass can have any name, so it is known by its fields.
    has_the_fields = subject.value is None or values.is_training_arguments(subject.value)
    if not has_the_fields and not subject.top.endswith("TrainingArguments"):
        return None
    return Library(
        Reads.NOTHING,
        "Training arguments only record a run's settings, and a model hub flags them as a pickle."
        " The Trainer always writes them, so to stop it at the source, add `training_args.bin` to"
        f" .gitignore{_how_to_untrack(subject)}, and save JSON instead, from"
        " `args.to_json_string()`.",
        why_drop_in="loading the model never needs the pickle",
        is_saved_by_trainer=True,
        takes_plain=False,
    )


def _how_to_untrack(subject: Subject) -> str:
    """A clause to follow ".gitignore", which has no effect on a file that is already staged."""
    if subject.files.repository is None:
        return ""
    return ", take it out of git with `git rm --cached`"


def _own_code(subject: Subject) -> Library:
    """Any other file is taken to be read by code that the user can change."""
    weights_key = next((key for key in _WRAPPERS if is_state_dict(subject.fields.get(key))), None)
    modules = filter(values.is_module, (subject.value, subject.fields.get("model")))
    module = next(modules, None)
    if module is not None and holds_weights(module):
        advice = (
            "A whole module needs its classes to load. To stop it at the source, save"
            " `model.state_dict()` in place of `model`, as a torch file or as safetensors."
        )
    elif module is not None:
        advice = "This module holds no tensors, so build it in code instead of saving it."
    elif is_state_dict(subject.value):
        advice = "Weights need no pickle: `safetensors.torch.save_model(model, path)` writes none."
    elif subject.value is None and subject.format in TORCH_FORMATS:
        advice = (
            "Tensors need no pickle: `picklegate convert` rewrites a checkpoint as safetensors, or"
            " as a torch file of plain values."
        )
    else:
        advice = ""
    return Library(Reads.ANYTHING, advice, weights_key=weights_key)


_ROWS: tuple[Callable[[Subject], Library | None], ...] = (
    _oldest_torch_format,
    _stable_baselines3,
    _mlflow,
    _rllib,
    _setfit,
    _library_object,
    _yolo,
    _pyannote,  # its checkpoints are Lightning's too
    _lightning,
    _fairseq,
    _mmengine,
    _resume_state,
    _training_arguments,
    hub_weights,
)
