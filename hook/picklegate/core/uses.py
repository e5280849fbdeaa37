"""What a global amounts to as one file uses it: dangerous, irregular, or neither.

Both answers depend on the file alone, never on the policy. Where a function here takes `presets`,
they only say where to look first for a name's marks.
"""

from collections.abc import Sequence
from typing import NamedTuple

from picklegate.core.danger import known_danger, suspected_danger
from picklegate.core.names import GETATTR, LOAD_FROM_BYTES, LOAD_TYPE, PARTIALS, is_python2_name
from picklegate.core.policy import catalog
from picklegate.core.policy.catalog import Marks
from picklegate.core.sightings import Sighting, Use


class _Followed(NamedTuple):
    """A name that could do anything, but whose ordinary uses the reader follows."""

    ordinary_uses: set[Use]
    danger: str  # what any other use amounts to


_PARTIAL = _Followed(
    {"called", "given-state"},
    "wraps something that this check cannot follow, and calls it with arguments from the file",
)
_FOLLOWED = {
    GETATTR: _Followed(
        {"called"},
        "is used for more than a constant attribute of a global, so it can fetch anything",
    ),
    LOAD_TYPE: _Followed(
        {"called"}, "fetches a type by name, which can be that of functions or of bytecode"
    ),
    LOAD_FROM_BYTES: _Followed(
        {"called"}, "loads bytes that this check could not read as a nested file"
    ),
    **dict.fromkeys(PARTIALS, _PARTIAL),
}

# None of these runs a class's constructor.
_RESTORING: set[Use] = {"instantiated", "given-state", "given-items", "appended", "hooked"}


def danger_of(sighting: Sighting, presets: Sequence[str] = ()) -> str | None:
    """Why a global is dangerous as it is used. The answer completes "it ..."."""
    name = sighting.canonical
    if name in _FOLLOWED:
        if sighting.uses <= _FOLLOWED[name].ordinary_uses:
            return None
        return _FOLLOWED[name].danger

    known = known_danger(name)
    if known:
        return known

    marks = catalog.marks(name, presets)
    if marks is None:
        return _suspicion(sighting)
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


def depends_on_use(name: str) -> bool:
    """Whether some uses of a canonical name are dangerous, and others are not."""
    if name in _FOLLOWED:
        return True
    marks = catalog.marks(name)
    return marks is not None and marks.effects


def misuse_of(sighting: Sighting, presets: Sequence[str] = ()) -> str | None:
    """How a global is used as its library never uses it, going by its marks."""
    uses = sighting.uses
    if "bound" in uses and uses & {"called", "instantiated"}:
        return "it is fetched from an object and called, where ordinary pickles call only globals"

    marks = catalog.marks(sighting.canonical, presets)
    if marks is None:
        return None
    if "called" in uses and not marks.called:
        return "it is called, where its library only stores it or restores its state"
    if "stored" in uses and marks.function:
        return "it is stored as a value, where its library only calls it"
    if uses & _forbidden_mutations(marks):
        return "what it makes is changed afterwards in a way that its library never does"

    for position, argument in sorted(sighting.handed, key=str):
        if not _fits(sighting.canonical, marks, position, argument, presets):
            return f"it is handed {argument or 'an object'}, where its library never puts that"
    return None


def _forbidden_mutations(marks: Marks) -> set[Use]:
    forbidden: set[Use] = set()
    if marks.is_default:
        if not (marks.state or marks.attributes):
            forbidden.add("given-state")
        if not marks.items:
            forbidden.update(["given-items", "appended"])
    elif marks.sealed and marks.called:
        forbidden.update(["given-state", "appended"])
    elif marks.sealed:
        # A dict whose items are also its attributes. It is created bare and filled.
        forbidden.add("hooked")
    return forbidden


def _fits(
    helper: str, marks: Marks, position: int, argument: str | None, presets: Sequence[str]
) -> bool:
    """Whether a helper may be handed this global, or an object, in this position."""
    is_called = position in marks.calls
    if argument is None:
        return not is_called
    if not is_called and position not in marks.takes:
        return False

    argument_marks = catalog.marks(argument, presets)
    if argument_marks is None:
        return True  # it needs an entry, which vouches for it

    kind = marks.calls.get(position) or marks.takes.get(position)
    if kind and argument_marks.is_default:
        return argument_marks.kind == kind
    if not is_called:
        return not argument_marks.function
    # A helper calls only what belongs to its own library. It would hand back the shared result of
    # a sealed name without that seal.
    is_same_library = argument.partition(".")[0] == helper.partition(".")[0]
    return is_same_library and argument_marks.called and not argument_marks.sealed
