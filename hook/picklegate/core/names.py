"""Dotted names: their one canonical spelling, and which are well formed."""

import re
from _compat_pickle import IMPORT_MAPPING, NAME_MAPPING
from functools import lru_cache

GETATTR = "builtins.getattr"
LOAD_FROM_BYTES = "torch.storage._load_from_bytes"

_MOVED_MODULES = {**IMPORT_MAPPING, "numpy.core": "numpy._core", "pathlib._local": "pathlib"}
del _MOVED_MODULES["dbm"]  # it moved into a package of the same name
_MOVED_NAMES = {".".join(old): ".".join(new) for old, new in NAME_MAPPING.items()}

# Hyphens occur in the modules that transformers makes for code from a hub.
_LISTABLE = re.compile(r"\w[\w-]*(\.[\w-]+)+")


@lru_cache(maxsize=4096)
def canonical(dotted: str) -> str:
    """Fold Python 2's, numpy 1's and Python 3.13's spellings into one."""
    if dotted in _MOVED_NAMES:
        return str(_MOVED_NAMES[dotted])
    parts = dotted.split(".")
    for length in (2, 1):
        moved = _MOVED_MODULES.get(".".join(parts[:length]))
        if moved and len(parts) > length:
            return ".".join([moved, *parts[length:]])
    return dotted


def is_identifier_path(text: str) -> bool:
    return all(part.isidentifier() for part in text.split("."))


def is_listable(dotted: str) -> bool:
    """Whether a policy entry can name exactly this global."""
    return _LISTABLE.fullmatch(dotted) is not None


def is_dunder(name: str) -> bool:
    return len(name) > 4 and name.startswith("__") and name.endswith("__")
