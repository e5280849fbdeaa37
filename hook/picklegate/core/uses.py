"""What a global amounts to as a file uses it: dangerous, or not as its library would."""

from collections.abc import Sequence

from picklegate.core.danger import known_danger, suspected_danger
from picklegate.core.names import GETATTR, LOAD_FROM_BYTES, LOAD_TYPE, is_python2_name
from picklegate.core.policy import catalog
from picklegate.core.sightings import Sighting

_FOLLOWED_CALLS = {
    GETATTR: "is used for more than a constant attribute of a global, so it can fetch anything",
    LOAD_TYPE: "fetches a type by name, which can be that of functions or of bytecode",
    LOAD_FROM_BYTES: "loads bytes that this check could not read as a nested file",
}


def danger_of(sighting: Sighting, presets: Sequence[str] = catalog.DEFAULTS) -> str | None:
    """Completes "it ...". `presets` only say where to look first, which spares reading the rest."""
    name = sighting.canonical
    if name in _FOLLOWED_CALLS:
        return None if sighting.uses <= {"called"} else _FOLLOWED_CALLS[name]
    if known := known_danger(name):
        return known
    if marks := catalog.marks(name, presets) or catalog.marks(name):
        if marks.effects and not sighting.uses <= {"instantiated", "filled", "hooked"}:
            return "is used for more than restoring its state, and its constructor has effects"
        return None
    # Split where the file does: what follows the module is an attribute path.
    is_same_name = name.endswith("." + sighting.name)
    module = name[: -len(sighting.name) - 1] if is_same_name else name.rpartition(".")[0]
    return suspected_danger("" if is_python2_name(module) else module, sighting.name)


def depends_on_use(name: str) -> bool:
    """Whether some uses of a name are dangerous, and others not."""
    marks = catalog.marks(name)
    return name in _FOLLOWED_CALLS or bool(marks and marks.effects)


def misuse_of(sighting: Sighting, presets: Sequence[str]) -> str | None:
    """How a name in one of these presets is used other than its marks allow."""
    if "bound" in sighting.uses and sighting.uses & {"called", "instantiated"}:
        return "it is fetched from an object and called, where ordinary pickles call only globals"
    # The defaults' marks hold even while they are off, or turning them off would clear a failure.
    presets = (*catalog.DEFAULTS, *presets)
    marks = catalog.marks(sighting.canonical, presets)
    if marks is None:
        return None
    if "called" in sighting.uses and not marks.called:
        return "it is called, where its library only stores it or restores its state"
    if marks.sealed and ("filled" if marks.called else "hooked") in sighting.uses:
        return "what it makes is changed afterwards, which its library never does"
    for position, name in sorted(sighting.handed, key=str):
        is_called = position in marks.calls
        if name is None:
            fits = not is_called
        elif is_called:
            other = catalog.marks(name, presets)
            # What a sealed name makes may be shared, and here it would come without its seal.
            is_kin = name.partition(".")[0] == sighting.canonical.partition(".")[0]
            fits = other is None or (other.called and is_kin and not other.sealed)
        else:
            fits = position in marks.takes
        if not fits:
            return f"it is handed {name or 'an object'}, where its library never puts that"
    return None
