"""Which of a file's fields hold functions or classes that cloudpickle stored by value."""

import base64
import json
import re
from collections import deque
from collections.abc import Iterator
from typing import Any

from picklegate.core.blobs import Blob
from picklegate.core.budget import Budget
from picklegate.core.errors import Unreadable
from picklegate.core.formats.containers import zipdir
from picklegate.core.opcodes.values import Node
from picklegate.core.records import Limits

BY_VALUE = re.compile(r"cloudpickle\.[\w.]*_(make_(function|skel)|fill_function|builtin_type)")
_LARGEST_JSON = 16 << 20
_DEEPEST = 6


def fields_in_value(root: Any) -> Iterator[str]:
    pending: deque[tuple[Any, tuple[str, ...]]] = deque([(root, ())])
    seen = set()
    while pending:
        value, path = pending.popleft()
        if id(value) in seen or not isinstance(value, Node | tuple):
            continue
        seen.add(id(value))
        if isinstance(value, tuple):
            pending += [(item, path) for item in value]
        elif BY_VALUE.search(value.kind):
            yield from [".".join(path)] if path else []
        else:
            pending += [(item, path) for item in (value.args, *value.items, *value.states)]
            pending += [
                (item, (*path, key[:40])[:_DEEPEST]) for key, item in value.fields().items()
            ]


def fields_in_sb3(blob: Blob) -> list[str]:
    """Stable-Baselines3 pickles each attribute on its own, into a JSON member."""
    budget = Budget(Limits(), blob.size())
    try:
        archive = zipdir.find_archive(blob, blob.size())
        entries = (
            zipdir.read_entries(blob, archive.directory, archive.start, budget) if archive else []
        )
        with zipdir.open_entry(blob, {e.name: e for e in entries}["data"], budget) as member:
            fields = json.loads(member.read_at(0, _LARGEST_JSON))
        return [
            name[:40]
            for name, item in fields.items()
            if isinstance(item, dict)
            and b"cloudpickle" in base64.b64decode(item.get(":serialized:", ""))
        ]
    except (Unreadable, LookupError, ValueError, TypeError, AttributeError, RecursionError):
        return []
