"""Whether a global is dangerous as a file uses it."""

from picklegate.core.danger import known_danger, suspected_danger
from picklegate.core.names import GETATTR, LOAD_FROM_BYTES
from picklegate.core.policy import catalog
from picklegate.core.records import Sighting

_FOLLOWED_CALLS = {
    GETATTR: "is used for more than a constant attribute of a global, so it can fetch anything",
    LOAD_FROM_BYTES: "loads bytes that this check could not read as a nested file",
}


def danger_of(sighting: Sighting) -> str | None:
    name = sighting.canonical
    if name in _FOLLOWED_CALLS:
        return None if sighting.uses <= {"called"} else _FOLLOWED_CALLS[name]
    if name in catalog.state_only() and not sighting.uses <= {"instantiated"}:
        return "is used for more than restoring its state, and its constructor has effects"
    if known := known_danger(name):
        return known
    if catalog.presets_with(name):
        return None
    # Split where the file does: what follows the module is an attribute path.
    is_same_name = name.endswith("." + sighting.name)
    module = name[: -len(sighting.name) - 1] if is_same_name else name.rpartition(".")[0]
    return suspected_danger(module, sighting.name)
