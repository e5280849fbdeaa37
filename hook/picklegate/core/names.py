"""Dotted names: their one canonical spelling, and which are well formed."""

import re
import sys
from _compat_pickle import IMPORT_MAPPING, NAME_MAPPING
from functools import lru_cache

# The names that are judged by their use, in canonical spelling.
GETATTR = "builtins.getattr"
PARTIALS = ("functools.partial", "_functools.partial")
LOAD_TYPE = "dill._dill._load_type"
LOAD_FROM_BYTES = "torch.storage._load_from_bytes"

_MOVED_MODULES = {"numpy.core": "numpy._core", "pathlib._local": "pathlib"}
_PYTHON2_MODULES = {**IMPORT_MAPPING, **_MOVED_MODULES}
del _PYTHON2_MODULES["dbm"]  # it moved into a package of the same name
_PYTHON2_NAMES = {".".join(old): ".".join(new) for old, new in NAME_MAPPING.items()}

# The modules whose names people know, by those under which their contents are pickled.
_PUBLIC_MODULES = {
    **{f"_{name}": name for name in sys.stdlib_module_names if name != "codecs"},
    **dict.fromkeys(("posix", "nt"), "os"),
    **dict.fromkeys(("posixpath", "ntpath", "genericpath"), "os.path"),
}

# Hyphens occur in the modules that transformers makes for code from a hub.
_LISTABLE = r"\w[\w-]*(\.[\w-]+)+"


@lru_cache(maxsize=4096)
def canonical(dotted: str, python2: bool = False) -> str:
    """The one spelling of a name that presets and the danger list use.

    `numpy.core.multiarray.scalar` becomes `numpy._core.multiarray.scalar`. With `python2`,
    `__builtin__.set` becomes `builtins.set` too, as a loader renames it below protocol 3.
    """
    if not python2:
        return _with_new_module(dotted, _MOVED_MODULES)
    if dotted in _PYTHON2_NAMES:
        return str(_PYTHON2_NAMES[dotted])
    return _with_new_module(dotted, _PYTHON2_MODULES)


def is_python2_name(module: str) -> bool:
    """Whether a module is gone from Python 3, where its name is free for anyone's own."""
    if module.startswith("_") or module in sys.stdlib_module_names:
        return False
    return module in _PYTHON2_MODULES


def public_spelling(dotted: str) -> str:
    """The name that people know: `os.system` for `posix.system`."""
    return _with_new_module(dotted, _PUBLIC_MODULES)


def _with_new_module(dotted: str, new_modules: dict[str, str]) -> str:
    parts = dotted.split(".")
    for length in (2, 1):  # no renamed module lies deeper
        new_module = new_modules.get(".".join(parts[:length]))
        if new_module and len(parts) > length:
            return ".".join([new_module, *parts[length:]])
    return dotted


def is_identifier_path(text: str) -> bool:
    return all(part.isidentifier() for part in text.split("."))


def is_listable(dotted: str) -> bool:
    """Whether a policy entry can name exactly this global."""
    return re.fullmatch(_LISTABLE, dotted) is not None


def is_dunder(name: str) -> bool:
    return len(name) > 4 and name.startswith("__") and name.endswith("__")
