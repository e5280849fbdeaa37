"""What `convert` and `picklegate.load` agree on about a safetensors file and its JSON."""

import json
import os
from collections.abc import Iterator

VERSION = 1
# In the JSON this key holds the header. In the safetensors metadata it holds the fingerprint.
HEADER_KEY = "$picklegate"
SIGNATURE_KEY = "$picklegate.fix"
TENSOR_KEY = "$tensor"
SETTINGS_KEY = "output_dir"  # Training arguments have no header, and are known by this key.
STATE_DICT = "state_dict"  # the type of a whole module, whose nested keys join with dots


class Reference:
    """Stands for a tensor in the JSON. As dicts, 300,000 of these would weigh 55 MB."""

    __slots__ = ("key",)

    def __init__(self, key: str) -> None:
        self.key = key


def encode(document: object, indent: int | None = None) -> Iterator[bytes]:
    """Strict JSON, piece by piece."""
    encoder = json.JSONEncoder(
        indent=indent, allow_nan=False, default=lambda tensor: {TENSOR_KEY: tensor.key}
    )
    return (piece.encode() for piece in encoder.iterencode(document))


def fingerprint(document: object) -> str:
    """A hash that ties a safetensors file to its JSON, whatever its indentation or line ends."""
    import hashlib

    digest = hashlib.sha256()
    for piece in encode(document):
        digest.update(piece)
    return digest.hexdigest()


def signature(model: str) -> str:
    """The mark that `fix --convert` leaves in a safetensors file, to know it again later."""
    return f"converted from {os.path.basename(model)!a}"
