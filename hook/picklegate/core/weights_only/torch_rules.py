"""What torch's restricted loader takes without being told: layouts, opcodes and globals.

The facts are those of `torch/serialization.py` and `torch/_weights_only_unpickler.py`. The interop
tests compare them with the installed torch.
"""

from picklegate.core.policy.catalog import lists_in

# The releases for which a verdict holds. Where they differ, a file must suit each of them.
VERSIONS = "torch 2.13 and 2.14"

# The layouts that the loader never reads, each with what it is and what to do instead.
OTHER_LAYOUTS = {
    "torchscript": (
        "is a TorchScript archive, which holds code",
        "use `torch.jit.load` if you trust it",
    ),
    "torch-package": (
        "is a torch.package archive, which holds code",
        "use `torch.package` if you trust it",
    ),
    "pt2": (
        "is an exported program, which `torch.load` does not read",
        "use `torch.export.load` if you trust it",
    ),
    "distcp": (
        "is part of a distributed checkpoint, which `torch.load` does not read",
        "gather the parts with torch's `dcp_to_torch_save`",
    ),
    "torch-tar": (
        "is in torch's oldest format, a tar archive",
        "if you trust it, load it with `weights_only=False` and save it again",
    ),
}

# A legacy file is five pickles in a row, of which the fourth is the saved object.
LEGACY_VERSION = 1001
LEGACY_PICKLES = 5
LEGACY_OBJECT = 3

# A zip has one pickle, `ROOT/data.pkl`, and a member `ROOT/data/KEY` for each storage.
ZIP_METHODS = (0, 8)  # stored and deflated
# What torch requires of a zip's small records, where they are present.
ZIP_RECORDS = {
    "version": rb"([1-9]|10)\s*",
    ".data/version": rb"([1-9]|10)\s*",
    "byteorder": rb"little|big",
    ".storage_alignment": rb"\d+\s*",
}

_LISTS = lists_in("weights_only/torch_names.txt")  # It says what each list means.
OPCODES = frozenset(_LISTS["opcodes"])
CONSTANTS = _LISTS["constants"]
MAPPINGS = _LISTS["mappings"]
TAKES_STATE = {"collections.OrderedDict", *_LISTS["tensors"]}
BUILT_IN = CONSTANTS | MAPPINGS | TAKES_STATE | _LISTS["other callables"]
_RENAMED_MODULES = dict(pair.split("=") for pair in _LISTS["renamed modules"])
_RENAMED_GLOBALS = dict(pair.split("=") for pair in _LISTS["renamed globals"])

# The loader refuses the names in these modules even if the user allows them.
BLOCKED_MODULES = ("sys", "os", "posix", "nt")


def torch_spelling(module: str, name: str) -> str:
    """The text that the loader looks up for a global: `builtins.set` for `__builtin__.set`."""
    if f"{module}.{name}" in _RENAMED_GLOBALS:
        return _RENAMED_GLOBALS[f"{module}.{name}"]
    return f"{_RENAMED_MODULES.get(module, module)}.{name}"
