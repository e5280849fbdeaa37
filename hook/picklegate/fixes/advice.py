"""What to tell people about each kind of file, beyond the entry that would let it in."""

from collections.abc import Iterator

from picklegate.convert.loaders import ROUTES, is_resume_state
from picklegate.results import FileResult


def can_replace(file: FileResult, converts_to: str | None) -> bool:
    """Whether conversion works, and whatever reads the file could read the result."""
    if converts_to is None or is_resume_state(file.path):
        return False
    is_forbidden = any(finding.rule == "pickle-forbidden" for finding in file.findings)
    return is_forbidden or converts_to == "safetensors" or _is_training_args(file, converts_to)


def advise(file: FileResult, converts_to: str | None) -> Iterator[str]:
    packages = {name.partition(".")[0] for name in file.globals}
    if any(finding.rule == "content-missing" for finding in file.findings):
        yield "`--fetch` reads only the parts of an LFS object that hold pickles."
    elif is_resume_state(file.path):
        yield (
            "Optimizer, scheduler and RNG state serve only to resume training, and the trainer"
            " reads them only as pickles. Unless you need that, leave them out of git (.gitignore)."
        )
    elif _is_training_args(file, converts_to):
        yield (
            "training_args.bin only records a run's settings; loading the model never needs it."
            " A model hub goes on flagging it until you replace it with JSON or leave it out."
        )
    elif route := next((ROUTES[each] for each in ROUTES if each in packages), None):
        yield route
    elif converts_to == "lightning":
        yield (
            "Lightning resumes only from its own checkpoints. To share just the weights, use"
            " `picklegate convert --key state_dict`, and leave the checkpoint out of git."
        )
    elif any("._rebuild_tensor" in name for name in file.globals):
        yield "Weights need no pickle: save the `state_dict()` as safetensors."
    if "__main__" in packages:
        yield (
            "A name in `__main__` means whichever script is running, so the file loads only from"
            " the one that saved it. Move the class into a module, import it, and save again."
        )


def _is_training_args(file: FileResult, converts_to: str | None) -> bool:
    return file.path.endswith("training_args.bin") or (
        converts_to == "json"
        and any(name.startswith("transformers.training_args.") for name in file.globals)
    )
