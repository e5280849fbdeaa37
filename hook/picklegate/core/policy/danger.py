"""Which globals are dangerous, and why.

No pass depends on these lists being complete, since a name that nothing allows fails anyway. They
decide how hard a name is to allow: `fix` never adds a dangerous name, and no wildcard covers one.

    danger_of          the answer for one sighting, from the two lists and from its uses
    known_danger       our own list, dangers.txt; no preset has a name from it
    suspected_danger   fickling's list of modules; a preset outranks it
    is_plain_value     the exception to both, such as an enum in the module `signal`

Each reason completes "it ...", and is true of the very name. `os.system` "runs programs", whereas
`os.getcwd` only "belongs to `os`, which gives access to programs". No answer depends on the policy.
"""

import re
import sys
from collections.abc import Sequence
from functools import cache
from itertools import accumulate

from picklegate.core.names import (
    GETATTR,
    LOAD_FROM_BYTES,
    LOAD_TYPE,
    PARTIALS,
    is_dunder,
    is_python2_name,
)
from picklegate.core.policy import catalog
from picklegate.core.records import Sighting, Use

UNREVIEWED = "is unreviewed"  # how a reason starts if only the name's module is in doubt

_OUR_LIST = "policy/dangers.txt"
# CapWords, or the way SciPy names its distributions: `norm_gen` and `rv_continuous_frozen`.
_CLASS_NAME = r"_*[A-Z]\w*|\w+_(gen|frozen)|rv_\w+"

# These could do anything, but the reader follows their ordinary uses: a call, and the state that a
# partial is given. This is what any other use amounts to.
_FOLLOWED = {
    GETATTR: "is used for more than a constant attribute of a global, so it can fetch anything",
    LOAD_TYPE: "fetches a type by name, which can be that of functions or of bytecode",
    LOAD_FROM_BYTES: "loads bytes that this check could not read as a nested file",
    **dict.fromkeys(
        PARTIALS,
        "wraps something that this check cannot follow, and calls it with arguments from the file",
    ),
}

# None of these runs a class's constructor.
_RESTORING: set[Use] = {"instantiated", "given-state", "given-items", "appended", "hooked"}


def danger_of(sighting: Sighting, presets: Sequence[str] = ()) -> str | None:
    """Why a global is dangerous as it is used. `presets` says where to look first for marks."""
    name = sighting.canonical
    if name in _FOLLOWED:
        ordinary_uses = {"called", "given-state"} if name in PARTIALS else {"called"}
        return None if sighting.uses <= ordinary_uses else _FOLLOWED[name]

    marks = catalog.marks(name, presets)
    if marks is None:
        return known_danger(name) or _suspicion(sighting)
    if marks.effects and not sighting.uses <= _RESTORING:
        return "is used for more than restoring its state, and its constructor has effects"
    return None


def _suspicion(sighting: Sighting) -> str | None:
    # Split the name where the file does, since what follows the module is an attribute path.
    if sighting.canonical.endswith("." + sighting.name):
        module = sighting.canonical.removesuffix("." + sighting.name)
    else:
        module = sighting.canonical.rpartition(".")[0]  # Python 3 has another name for it
    if is_python2_name(module):
        module = ""  # the name is free for anyone's own module now
    return suspected_danger(module, sighting.name)


def runs_code(dotted: str) -> bool:
    """Whether a name is of the gravest kind: it runs a program or code that the file supplies."""
    examples = ("os.system", "builtins.eval", "dill._dill._create_code")
    return _act_of(dotted) in map(_act_of, examples)


def depends_on_use(name: str) -> bool:
    """Whether some uses of a canonical name are dangerous, and others are not."""
    if name in _FOLLOWED:
        return True
    marks = catalog.marks(name)
    return marks is not None and marks.effects


def known_danger(dotted: str) -> str | None:
    """Why a canonical name is on our own list, or None if it is not."""
    if dotted in catalog.lists_in(_OUR_LIST)["data classes"]:
        return None
    reason = _act_of(dotted) or _inherited_reason(dotted)
    if reason and not is_plain_value(dotted):
        return reason
    return None


def suspected_danger(module: str, name: str) -> str | None:
    """Why fickling's list of modules casts doubt on a name, or None if it does not.

    `name` is what the loader looks up in `module`. It can be a path of attributes, such as
    `os.system` in a module that imported `os`.
    """
    package = module.partition(".")[0]
    # Only the package counts. The `types` in `imitation.data.types` is not the standard one.
    is_in_unsafe_package = package in unsafe_modules()
    if is_in_unsafe_package and is_plain_value(f"{module}.{name}"):
        return None
    attributes = name.split(".")
    for index, attribute in enumerate(attributes[:-1]):
        if attribute in unsafe_modules() or known_danger(".".join(attributes[index:])):
            return f"reaches `{attribute}` through the attributes of another module"
    if any(map(is_dunder, attributes)):
        return "reaches Python's internals through a double-underscore attribute"
    if is_in_unsafe_package:
        return (
            f"{UNREVIEWED}, and other names in `{package}` can run code;"
            " look it up, and if it is harmless, use `picklegate allow --dangerous`"
        )
    return None


def is_plain_value(dotted: str) -> bool:
    """Whether a canonical name is an enum, named tuple, text method or logger of Python's own.

    Such a name needs an entry like any other, but it is harmless whatever its module, and even
    if the file calls it. An enum's member counts too: `signal.Signals.SIGTERM`.
    """
    plain_values = catalog.lists_in("policy/plain_values.txt")[""]
    owner, _, last = dotted.rpartition(".")
    return dotted in plain_values or (last.isupper() and owner in plain_values)


def is_library_class(module: str, name: str) -> bool:
    """Whether a dangerous name is a class that a library's ordinary objects can be made of.

    A frozen SciPy distribution is one: it is dangerous only for what a crafted state would make it
    do. Functions, the standard library, bytecode, and classes that exist to run programs or to
    open files are not.
    """
    dotted = f"{module}.{name}"
    if dotted == "numpy.vectorize":
        return True  # Each of SciPy's discrete distributions keeps a method of its own in one.
    if not re.fullmatch(_CLASS_NAME, name) or is_imported_danger(name) or _act_of(dotted):
        return False
    if module.partition(".")[0] in sys.stdlib_module_names:
        return False
    never_ordinary = (_purpose_of("os"), _purpose_of("dill"))
    if any(_purpose_of(prefix) in never_ordinary for prefix in _prefixes(dotted)):
        return False
    return bool(known_danger(dotted) or suspected_danger(module, name))


def is_library_method(dotted: str) -> bool:
    """Whether a name is a method of such a class, and has no danger of its own besides.

    A frozen `scipy.stats.randint` keeps its own `randint_gen._entropy` among its attributes.
    """
    owner, _, method = dotted.rpartition(".")
    if is_dunder(method) or is_imported_danger(method) or _act_of(dotted):
        return False
    module, _, class_name = owner.rpartition(".")
    return is_library_class(module, class_name)


def is_imported_danger(name: str) -> bool:
    """Whether a name in some package is probably a dangerous one that the package imported.

    After `from importlib import import_module` in `mine`, a pickle can name `mine.import_module`.
    So a wildcard must not cover `import_module`, nor `os` or `eval`.
    """
    return bool(_purpose_of(name)) or name in unsafe_modules() or name in _unmistakable_names()


def unsafe_modules() -> set[str]:
    """The modules that fickling holds unsafe."""
    return catalog.lists_in("policy/unsafe_modules.txt")[""]


def _act_of(dotted: str) -> str | None:
    """What this very name does, if our list says."""
    last = dotted.rpartition(".")[2]
    as_helper = [f"{package}.*.{last}" for package in _prefixes(dotted)[:-1]]
    for listed in (dotted, *as_helper, f"*.{last}"):
        if listed in _reasons():
            return _reasons()[listed]
    if dotted.startswith("pandas.read_"):
        return "reads files or reaches the network"
    return None


def _purpose_of(module: str) -> str | None:
    return _reasons().get(f"{module}.*")


def _inherited_reason(dotted: str) -> str | None:
    """Why the module or class that a name lies in is dangerous."""
    for prefix in _prefixes(dotted):
        reason = _purpose_of(prefix) or _reasons().get(prefix)
        if reason and prefix == dotted:
            return reason
        if reason:
            return f"belongs to `{prefix}`, which {reason}"
    return None


def _prefixes(dotted: str) -> list[str]:
    """`a`, `a.b` and `a.b.c`, for `a.b.c`."""
    return list(accumulate(dotted.split("."), lambda start, part: f"{start}.{part}"))


@cache
def _reasons() -> dict[str, str]:
    """The reason for each item of our list, by the item as the list spells it."""
    reasons: dict[str, str] = {}
    for heading, items in catalog.lists_in(_OUR_LIST).items():
        if heading.startswith("it "):
            reasons |= dict.fromkeys(items, heading.removeprefix("it "))
    return reasons


@cache
def _unmistakable_names() -> set[str]:
    lists = catalog.lists_in(_OUR_LIST)
    last_names = {listed.rpartition(".")[2] for listed in _reasons()}
    return (last_names - lists["everyday last names"]) | lists["unmistakable last names"]
