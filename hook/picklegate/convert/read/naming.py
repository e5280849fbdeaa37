# FORWARD
from types import SimpleNamespace
from typing import Any

from picklegate.convert import inputs, naming
from picklegate.provenance import stem as stem

beside = naming.beside
plain_file = naming.plain_file
is_index = naming.is_index
unsharded = naming.as_one_file


def find_index(path: str, files: inputs.Files) -> str | None:
    return files.find_index(path)


def read_index(path: str, files: inputs.Files) -> inputs.ShardIndex:
    return files.read_index(path)


def single(source: str, output: str | None) -> Any:
    tensors_file = naming.tensors_file(source, output)
    return SimpleNamespace(tensors_file=tensors_file, json_file=naming.json_file(tensors_file))
