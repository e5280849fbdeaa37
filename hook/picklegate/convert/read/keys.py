"""How a mapping's key is spelled: in JSON, in a tensor's name, and on the command line."""

import json
from typing import Any

from picklegate.convert.read.refusals import NoEquivalent
from picklegate.convert.read.scalars import as_scalar, for_json
from picklegate.core.opcodes.values import Global

_LONGEST_TUPLE = 16


def key_value(key: Any) -> object:
    """A key as a JSON value. A short tuple of single values becomes a list."""
    if type(key) is str:
        return key
    if type(key) is tuple and len(key) <= _LONGEST_TUPLE:
        return [for_json(as_scalar(part)).value for part in key]
    return for_json(as_scalar(key)).value


def key_text(key: Any) -> str:
    """A key as text: `lr` for "lr", `0` for 0, and `[1, "a"]` for (1, "a")."""
    value = key_value(key)
    if isinstance(value, str):
        return value
    return json.dumps(value)


def label(key: Any) -> str:
    """What messages and options call a key, even one that JSON cannot hold."""
    try:
        return key_text(key)
    except NoEquivalent:
        if isinstance(key, Global):
            return key.dotted
        return "?"
