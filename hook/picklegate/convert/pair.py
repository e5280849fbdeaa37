"""What `convert` and `picklegate.load` agree on about a safetensors file and its JSON."""

import hashlib
import json

VERSION = 1
HEADER_KEY = "$picklegate"
TENSOR_KEY = "$tensor"
STATE_DICT = "state_dict"  # the type of a whole module, whose nested keys join with dots


def fingerprint(document: object) -> str:
    """By which a safetensors file knows its own JSON, whatever the layout or line ends."""
    digest = hashlib.sha256()
    for piece in json.JSONEncoder().iterencode(document):
        digest.update(piece.encode())
    return digest.hexdigest()
