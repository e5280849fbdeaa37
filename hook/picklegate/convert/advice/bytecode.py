"""Which of a file's fields hold functions or classes that cloudpickle stored as bytecode."""

import base64
import json
import re
from typing import Any

from picklegate.core import graph
from picklegate.core.blobs import Blob
from picklegate.core.budget import Budget
from picklegate.core.errors import Unreadable
from picklegate.core.formats.containers import zipdir
from picklegate.core.opcodes.values import Node
from picklegate.core.records import Contents, Limits

_HELPER = re.compile(r"cloudpickle\.[\w.]*_(make_(function|skel)|fill_function|builtin_type)")
_LARGEST_JSON = 16 << 20
_LONGEST_NAME = 40
_MALFORMED = (ValueError, LookupError, TypeError, AttributeError, RecursionError)


def is_in(contents: Contents) -> bool:
    return any(_HELPER.search(each.dotted) for each in contents.sightings)


def fields_in_value(root: Any) -> list[str]:
    """Paths such as `config.policy_mapping_fn`."""
    fields = [
        graph.spell(path)
        for value, path in graph.walk(root, stop_at=_is_bytecode)
        if path and isinstance(value, Node) and _is_bytecode(value)
    ]
    return list(dict.fromkeys(fields))


def fields_in_sb3(blob: Blob) -> list[str]:
    """Stable-Baselines3 pickles each attribute on its own, into the JSON member `data`."""
    try:
        attributes = json.loads(_read_member(blob, "data"))
        return [name[:_LONGEST_NAME] for name, item in attributes.items() if _is_cloudpickled(item)]
    except (Unreadable, *_MALFORMED):
        return []


def _is_bytecode(node: Node) -> bool:
    return _HELPER.search(node.kind) is not None


def _read_member(blob: Blob, name: str) -> bytes:
    budget = Budget(Limits(), blob.size())
    archives = list(zipdir.open_zip(blob, budget))
    members = {member.name: member for member in archives[-1].members}
    with zipdir.open_member(blob, members[name], budget) as member:
        return member.read_at(0, _LARGEST_JSON)


def _is_cloudpickled(attribute: Any) -> bool:
    if not isinstance(attribute, dict):
        return False
    return b"cloudpickle" in base64.b64decode(attribute.get(":serialized:", ""))
