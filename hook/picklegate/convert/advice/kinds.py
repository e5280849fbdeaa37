"""The two records of the table in `libraries.py`: a file to identify, and what reads its kind."""

import os
from collections.abc import Callable
from enum import Enum, auto
from typing import Any, NamedTuple

from picklegate.convert.conversion import Conversion
from picklegate.convert.read import naming
from picklegate.convert.read.files import Files
from picklegate.core.opcodes.values import Node, is_kind

TORCH_FORMATS = ("torch-zip", "torch-legacy")
_TENSOR_REBUILDERS = (
    "torch._utils._rebuild_tensor",
    "torch._utils._rebuild_tensor_v2",
    "torch._utils._rebuild_tensor_v3",
    "torch._utils._rebuild_parameter",
)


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

    def read_json(self, neighbour: str) -> dict[str, Any]:
        return self.files.read_json(naming.beside(self.path, neighbour))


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
    why_kept: str = ""  # why `convert FOLDER` leaves such a file a pickle
    why_drop_in: str = ""  # why a conversion needs no change of code
    needs_original: str = ""  # a warning, if it cannot do without what a conversion changes
    takes_plain: bool = True  # whether `--to torch` leaves anything of use
    is_saved_by_trainer: bool = False  # so the user cannot change what goes into it
    weights_key: str | None = None  # where the weights are, if they are wrapped
    output_name: str | None = None  # the name that it looks for, if not the usual one
    loading: str = ""  # Python that loads the safetensors, with `{}` for their folder
    bytecode_advice: str = ""  # how to keep cloudpickle's bytecode out
    # What the user must change before the library takes a conversion that is of the right kind.
    code_change: Callable[[Conversion], str | None] = lambda conversion: None


def is_state_dict(value: Any) -> bool:
    """Whether a value is a dict of ordinary tensors, and nothing else."""
    if not is_kind(value, "dict", "collections.OrderedDict") or not value.pairs:
        return False
    return all(is_kind(item, *_TENSOR_REBUILDERS) for _, item in value.entries())
