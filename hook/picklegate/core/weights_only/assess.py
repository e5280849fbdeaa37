"""Whether `torch.load(weights_only=True)` takes a file. `check` and `inspect` both ask here.

Contract: `assess` returns no objection only if the file is laid out as torch requires, and asks of
the restricted loader only opcodes, globals and changes to objects that it permits by default.
Whatever could not be read is an objection.

Nothing is run, and the quick steps keep no stack. So a pickle that was assembled by hand can draw
no objection and still fail in torch: one that hands torch's own functions arguments that they
reject, or that changes a plain container as no pickler would, such as by appending to a dict.

The work is done in steps, and a file that passes costs only the first two:

1. `layout` finds the pickles, as torch would.
2. `survey` skims them for opcodes, globals and storages. How the globals are used is known already,
   from the sightings of the gate's own reading.
3. `places` reads the values, to say where each fault lies.
"""

from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

from picklegate.core.blobs import Blob
from picklegate.core.budget import Budget
from picklegate.core.errors import Damaged, LimitExceeded, Unreadable
from picklegate.core.records import Contents, Limits
from picklegate.core.sightings import Sighting
from picklegate.core.weights_only import allowlist, layout
from picklegate.core.weights_only.objection import Objection
from picklegate.core.weights_only.survey import Survey

_DEFAULT_PROTOCOL = 2


class Assessment(NamedTuple):
    """What torch objects to in a file. The other fields are set only if its values were read."""

    objections: list[Objection]
    unlisted: tuple[Sighting, ...] = ()  # the globals that an allowlist would have to hold
    value: Any = None


def assess(blob: Blob, contents: Contents, path: str, limits: Limits) -> Assessment:
    """Assess a torch file, given what `read_contents` found in it."""
    if contents.format in layout.OTHER_LAYOUTS:
        return Assessment([layout.OTHER_LAYOUTS[contents.format]])
    for problem in contents.problems:
        if problem.cause != "use":
            return _refused(f"cannot be checked: {problem.detail}", "get a sound copy")
    if path.endswith(".safetensors"):  # `torch.load` goes by that suffix
        return _refused("is named as a safetensors file, and is none", "rename it")
    budget = Budget(limits, blob.size())
    try:
        with layout.open_pickles(blob, contents, budget) as pickles:
            return _assess_pickles(pickles, contents, budget)
    except Unreadable as error:
        return _refused(f"cannot be loaded: {error}", "get a sound copy")


def _refused(predicate: str, remedy: str) -> Assessment:
    return Assessment([Objection(predicate, remedy)])


def _assess_pickles(pickles: layout.Pickles, contents: Contents, budget: Budget) -> Assessment:
    survey = Survey(pickles.blob)
    for _ in range(pickles.total):
        survey.read_pickle()
    if pickles.storage_sizes is not None:
        _check_storages(survey.storage_sizes, pickles.storage_sizes)

    to_file = list(_objections_to_opcodes(survey))
    if contents.problems:  # by now, only irregular uses of globals are left
        to_file.append(Objection(f"is irregular: {contents.problems[0].detail}", "save it again"))
    to_names = [Objection(f"names `{name}`") for name in sorted(survey.names - allowlist.BUILT_IN)]
    has_unusual_uses = any(_is_used_unusually(each) for each in contents.sightings)
    if not (to_file or to_names or has_unusual_uses):
        return Assessment([])

    from picklegate.core.weights_only import places  # a passing file does without

    try:
        saved = places.read_object(pickles, budget)
    except LimitExceeded:
        too_large = Objection("holds too many values to examine further", "raise `limits.bytes`")
        return Assessment([*to_file, *to_names, too_large])
    if saved.has_module_source:
        remedy = "save its `state_dict()`"
        to_file.append(Objection("holds a whole module in the legacy format", remedy))
    to_values = places.objections_within(saved.value, look_into_tensors=has_unusual_uses)
    # A pickle can name a global and then leave it out of the object, where it has no place.
    return Assessment(to_file + (to_values or to_names), saved.unlisted, saved.value)


def _check_storages(wanted: Mapping[str, int], present: Mapping[str, int]) -> None:
    """Torch requires each storage's member to be there, with exactly the size that its id gives."""
    for key, size in wanted.items():
        if present.get(key) != size:
            raise Damaged(f"the data of a tensor, `data/{key}`, is missing or the wrong size")


def _objections_to_opcodes(survey: Survey) -> Iterator[Objection]:
    if survey.foreign_opcode and survey.protocol != _DEFAULT_PROTOCOL:
        protocol = survey.protocol or "0 or 1"
        yield Objection(
            f"was saved with pickle protocol {protocol}, and torch's restricted loader needs 2",
            "save it with the default `pickle_protocol=2`",
        )
    elif survey.foreign_opcode:
        yield Objection(
            f"has the pickle opcode {survey.foreign_opcode}, which torch's restricted loader lacks",
            "save it again from Python 3, without huge integers or values that contain themselves",
        )
    if survey.has_undecodable_text:
        yield Objection(
            "has a Python 2 string that is not UTF-8",
            'load it with `encoding="latin1"` as well, and save it again',
        )


def _is_used_unusually(sighting: Sighting) -> bool:
    """Whether one of torch's own globals is used in a way that the loader may refuse.

    The values then decide: an old tensor that is given state loads, and a `torch.device` does not.
    """
    if sighting.canonical not in allowlist.BUILT_IN:
        return False
    usual = {"held", "stored"}
    if sighting.canonical not in allowlist.CONSTANTS:
        usual.add("called")
    if sighting.canonical == "collections.OrderedDict":
        usual.update(["given-items", "given-state"])
    return not sighting.uses <= usual
