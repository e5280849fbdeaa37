"""What ties a conversion to its pickle: its default name, and the record of what it was made from.

The converter writes both, and the checker reads them. This is all that the two share.

A conversion that stands in for a whole pickle, under its default name, holds one key:

    "$picklegate.source": "sha256:9f86d0...0a08 pytorch_model.bin"

A safetensors file has it in its metadata, and each shard names its own pickle. JSON without a
safetensors file has it at the top level. A plain torch file has it, as JSON, in the zip's comment.
"""

import os
import re
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

from picklegate.core.blobs import CHUNK, Blob
from picklegate.core.errors import Damaged
from picklegate.core.policy.paths import folded

KEY = "$picklegate.source"
NAME_ONLY_KEY = "$picklegate.fix"  # Release 0.3.0 wrote "converted from 'pytorch_model.bin'" here.

PLAIN_TORCH_SUFFIX = ".plain.pt"
SUFFIXES = (".safetensors", ".json", PLAIN_TORCH_SUFFIX)  # of conversions

# The last suffix, or the last two where the last is a wrapper's, as in `.pkl.gz` and `.pth.tar`.
_SUFFIX = r"(?<=.)(\.[A-Za-z]\w*)?\.(gz|gzip|bz2|xz|lzma|lz4|zst|z|tar)$|(?<=.)\.[A-Za-z]\w*$"
# Libraries look for `model.safetensors` and `open_clip_model.safetensors`.
_PYTORCH_MODEL = r"^(open_clip_)?pytorch_(?=model[.-])"
_SHARD_NUMBER = r"-\d+-of-(\d+)"
_RECORD = r"(?s)sha256:([0-9a-f]{64}) (.+)"
_LONGEST_RECORD = 4096


class Provenance(NamedTuple):
    """The pickle that a conversion was made from."""

    name: str  # without its folder, so that the folder may move
    sha256: str | None  # None if release 0.3.0 wrote it, which named the model and not the shard

    def as_metadata(self) -> dict[str, str]:
        return {KEY: f"sha256:{self.sha256} {_as_unicode(self.name)}"}

    def is_about(self, name: str) -> bool:
        """Whether a pickle of this name is a version of the one that was converted.

        It is also if the model has since been saved in another number of shards.
        """
        recorded = folded(_as_unicode(self.name))
        name = folded(_as_unicode(name))
        if re.findall(_SHARD_NUMBER, recorded) == re.findall(_SHARD_NUMBER, name):
            return recorded == name
        return unsharded(recorded) == unsharded(name)


def made_from_other_content(
    conversions: Mapping[str, Provenance],
    sha256: Callable[[], str | None],
    has_same_tensors: Callable[[list[str]], bool],
) -> list[str]:
    """Those of a pickle's conversions, by path, that were not made from the content it has now.

    `sha256` gives the pickle's hash. Where none was recorded, `has_same_tensors` compares the
    pickle with the files at some paths. Both are slow, so they are called only if needed.
    """
    hashed = [path for path, source in conversions.items() if source.sha256]
    name_only = [path for path, source in conversions.items() if not source.sha256]
    differing = []
    if hashed:
        present = sha256()
        differing += [path for path in hashed if conversions[path].sha256 != present]
    if name_only and not has_same_tensors(name_only):
        differing += name_only
    return differing


def stem(path: str) -> str:
    """A file's name without its suffix: `best` for `runs/best.pth.tar`."""
    return re.sub(_SUFFIX, "", os.path.basename(path))


def default_stem(path: str) -> str:
    """What a pickle's safetensors and JSON files are called, without their suffixes."""
    return stem(re.sub(_PYTORCH_MODEL, r"\1", os.path.basename(path)))


def unsharded(name: str) -> str:
    """What a shard's model is called as one file: `model.bin` for `model-00001-of-00002.bin`."""
    return re.sub(_SHARD_NUMBER, "", name)


def model_of(name: str) -> str:
    """A word that a pickle's name has in common with the default names of its conversions.

    Unrelated files can have it too, so it only says whose provenance is worth reading.
    """
    # Release 0.3.0 wrote `m.converted.safetensors` where the usual name was taken.
    name = folded(name).replace(".converted.", ".")
    if name.endswith(PLAIN_TORCH_SUFFIX):
        name = name.removesuffix(PLAIN_TORCH_SUFFIX) + ".pt"
    return unsharded(default_stem(name))


def read_provenance(path: str, blob: Blob) -> Provenance | None:
    """What the file at `path` was converted from, if it says so."""
    try:
        metadata = _metadata(path, blob)
        if KEY in metadata:
            record = re.fullmatch(_RECORD, metadata[KEY])
            return record and Provenance(name=record[2], sha256=record[1])
        if NAME_ONLY_KEY in metadata:
            return _name_only(metadata[NAME_ONLY_KEY])
    except (Damaged, ValueError, TypeError, SyntaxError, RecursionError):
        pass  # Whatever this file is, picklegate did not write it so.
    return None


def _metadata(path: str, blob: Blob) -> Any:
    import json

    from picklegate.core.formats.safetensors import read_header

    if path.lower().endswith(".safetensors"):
        return read_header(blob).metadata
    if path.lower().endswith(".json"):
        # A data set can lie beside a pickle of its name, and parsing takes many times its size.
        windows = (blob.read_at(start, CHUNK + len(KEY)) for start in range(0, blob.size(), CHUNK))
        if not any(KEY.encode() in window for window in windows):
            return {}
        return json.loads(blob.read_at(0, blob.size()))
    tail = blob.read_at(max(blob.size() - _LONGEST_RECORD, 0), _LONGEST_RECORD)
    comment_start = tail.rindex(b'{"' + KEY.encode())
    return json.loads(tail[comment_start:])


def _name_only(text: str) -> Provenance | None:
    import ast

    quoted = re.fullmatch(r"""converted from ('([^'\\]|\\.)+'|"([^"\\]|\\.)+")""", text)
    return quoted and Provenance(name=ast.literal_eval(quoted[1]), sha256=None)


def _as_unicode(name: str) -> str:
    """Spell out the bytes of a name that is not UTF-8, which safetensors would refuse."""
    return name.encode(errors="backslashreplace").decode()
