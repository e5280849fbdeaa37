"""Whether `torch.load(weights_only=True)` takes a file. `check` and `inspect` both ask here.

Contract: `torch_files` lists each torch file in a file, at any depth, and whatever is named as one.
It has no objection only if it is laid out as torch requires, and asks of the restricted loader only
opcodes, globals and changes to objects that it permits by default. Whatever could not be read is an
objection.

Nothing is run, and the quick steps keep no values. So a pickle that was assembled by hand can draw
no objection and still fail in torch: one that hands torch's own functions arguments that they
reject, or that changes a plain container as no pickler would, such as by appending to a dict.

The work is done in steps, and a file that passes costs only the first two:

1. Find the pickles, as torch would.
2. Skim them for opcodes and globals, and list their storages. How the globals are used is known
   already, from the sightings of the gate's own reading.
3. Read the values, to say where each fault lies. That costs several times the gate's own reading.
"""

import re
from collections import Counter
from collections.abc import Callable, Mapping
from functools import partial
from typing import Any, NamedTuple

from picklegate.core import graph
from picklegate.core.blobs import Blob
from picklegate.core.budget import Budget
from picklegate.core.errors import Damaged, LimitExceeded, Unreadable
from picklegate.core.formats import legacy, zipdir
from picklegate.core.formats.contents import read_contents
from picklegate.core.formats.scan import Place
from picklegate.core.opcodes.cursor import Cursor
from picklegate.core.opcodes.fast import skim
from picklegate.core.opcodes.machine import Machine
from picklegate.core.opcodes.values import Global, Node, NotKept
from picklegate.core.policy.model import Demands
from picklegate.core.records import Contents, Finding, Limits, Sighting
from picklegate.core.weights_only import torch_rules

_TORCH_FORMATS = ("torch-zip", "torch-legacy", *torch_rules.OTHER_LAYOUTS)
_TORCH_SUFFIXES = (".pt", ".pth", ".ckpt")
_DEFAULT_PROTOCOL = 2
_MOST_FINDINGS = 10
_LONGEST_LINE = 4096  # a file with a longer name has been refused by then
_PLAIN_OPCODES = torch_rules.OPCODES - {"PROTO", "GLOBAL", "SHORT_BINSTRING"}

# What people call the results of some globals.
_DESCRIPTIONS = {
    "numpy._core.multiarray.scalar": "a numpy scalar",
    "numpy._core.multiarray._reconstruct": "a numpy array",
    "numpy._core.numeric._frombuffer": "a numpy array",
    "numpy.ma.core._mareconstruct": "a masked numpy array",
    "numpy.dtype": "a numpy dtype",
    "numpy.random._pickle.__generator_ctor": "a numpy random generator",
    "numpy.random._pickle.__randomstate_ctor": "a numpy random generator",
    "builtins.bytes": "an empty `bytes`",
}
# The modules whose classes have lower-case names. A plain container has no module.
_LOWER_CASE_CLASSES = ("", "builtins", "collections", "datetime")
_TAKES_ITEMS = {"dict", "builtins.dict", *torch_rules.MAPPINGS}
_TAKES_APPENDS = {"list", "builtins.list"}


class Objection(NamedTuple):
    """Something about the file, or about the value at `place` in it."""

    predicate: str  # completes "it ...", as in "is a numpy scalar"
    remedy: str | None = None  # what to do instead, where no allowlist helps
    place: str = ""  # such as "logging.dice[0]"
    others: int = 0  # how many more values have the same fault

    @property
    def allowlist_helps(self) -> bool:
        return self.remedy is None

    @property
    def clause(self) -> str:
        """For example, "`logging.dice[0]` is a numpy scalar (and 2 more like it)"."""
        subject = f"`{self.place}`" if self.place else "it"
        if self.others:
            return f"{subject} {self.predicate} (and {self.others:,} more like it)"
        return f"{subject} {self.predicate}"


_NO_TORCH_FILE = Objection(
    "is named like a torch file, but is not laid out as `torch.save` writes one",
    "write it with `torch.save`, or give it another suffix",
)
_NOT_UTF8 = Objection(
    "has a Python 2 string that is not UTF-8",
    'load it with `encoding="latin1"` as well, and save it again',
)


class ExaminedFile(NamedTuple):
    """Something that people would hand to `torch.load`, and what torch objects to in it."""

    objections: list[Objection]
    member: str | None = None
    # These two are set only if its values were read.
    unlisted: tuple[Sighting, ...] = ()  # the globals that an allowlist would have to hold
    value: Any = None


def weights_only_findings(
    blob: Blob, contents: Contents, path: str, demands: Demands, limits: Limits
) -> list[Finding]:
    """The findings for an open file on a path under `weights-only`."""
    from_base = "weights-only" in demands.base
    damage = [
        problem.detail
        for problem in contents.problems
        if problem.rule in ("unreadable", "irregular") and problem.cause != "use"
    ]
    if damage and not from_base:
        return []  # It fails the repository's policy by that finding.
    if damage and contents.format not in ("pickle", *_TORCH_FORMATS):
        found = [_refused(f"cannot be checked: {damage[0]}")]  # It could hide a torch file.
    else:
        found = torch_files(blob, contents, path, limits)

    findings = [
        Finding("weights-only", objection.clause, member=each.member, from_base=from_base)
        for each in found
        for objection in each.objections
    ]
    if len(findings) <= _MOST_FINDINGS:
        return findings
    shown = findings[: _MOST_FINDINGS - 1]
    rest = f"torch objects to {len(findings) - len(shown):,} more kinds of value in it"
    return [*shown, Finding("weights-only", rest, from_base=from_base)]


def torch_files(blob: Blob, contents: Contents, path: str, limits: Limits) -> list[ExaminedFile]:
    """The torch files in an open file, given what `read_contents` found in it."""
    if contents.format in _TORCH_FORMATS:
        return [_examine(blob, contents, path, limits)]
    if path.lower().endswith(_TORCH_SUFFIXES):
        return [ExaminedFile([_NO_TORCH_FILE])]
    is_archive = contents.format != "pickle" or contents.has_torch_file
    if not (contents.has_pickle and is_archive):
        return []

    # A member can be opened only while the reader is at it, so an archive is read again.
    found = []
    members_with_pickles = set()

    def note_pickle(place: Place, *_: object) -> None:
        members_with_pickles.add(place.member or "")

    def note_torch_file(place: Place, inner: Blob) -> None:
        torch_file = _examine(inner, read_contents(inner, limits), place.file_name, limits)
        found.append(torch_file._replace(member=place.member))

    read_contents(blob, limits, path=path, observer=note_pickle, on_torch_file=note_torch_file)
    for member in sorted(members_with_pickles.difference(each.member for each in found)):
        if member.lower().endswith(_TORCH_SUFFIXES):
            found.append(ExaminedFile([_NO_TORCH_FILE], member))
    return found


def _examine(blob: Blob, contents: Contents, name: str, limits: Limits) -> ExaminedFile:
    if contents.format in torch_rules.OTHER_LAYOUTS:
        return _refused(*torch_rules.OTHER_LAYOUTS[contents.format])
    for problem in contents.problems:
        if problem.cause != "use":
            return _refused(f"cannot be checked: {problem.detail}")
    if name.endswith(".safetensors"):  # `torch.load` goes by that suffix
        return _refused("is named as a safetensors file, and is none", "rename it")
    # Each pass over the pickles may cost what the gate's own reading did.
    new_budget = partial(Budget, limits, blob.size())
    budget = new_budget()
    try:
        if contents.format == "torch-legacy":
            header = Machine(blob, 0, budget, keep_values=True)
            if not legacy.is_magic(header.load()) or header.load() != torch_rules.LEGACY_VERSION:
                raise Damaged("it does not start with torch's magic number and version")
            return _examine_pickles(blob, contents, new_budget, records=None)
        records = _zip_records(blob, budget)
        with zipdir.open_member(blob, records["data.pkl"], budget) as pickle:
            return _examine_pickles(pickle, contents, new_budget, records)
    except Unreadable as error:
        return _refused(f"cannot be loaded: {error}")


def _refused(predicate: str, remedy: str = "get a sound copy") -> ExaminedFile:
    return ExaminedFile([Objection(predicate, remedy)])


def _zip_records(blob: Blob, budget: Budget) -> dict[str, zipdir.Member]:
    """A zip's members by their names below the root folder, which torch matches without case.

    Raises Damaged if torch would not open the zip.
    """
    archives = list(zipdir.open_zip(blob, budget))
    if len(archives) > 1 or archives[0].start > 0 or not archives[0].members:
        raise Damaged("it is not one zip archive from its first byte on")
    members = archives[0].members
    root = members[0].name.partition("/")[0] + "/"
    records = {}
    for member in members:
        if not member.name.startswith(root):
            raise Damaged(f"its member `{member.name}` lies outside the folder `{root}`")
        if member.method not in torch_rules.ZIP_METHODS:
            raise Damaged(f"its member `{member.name}` is packed in a way that torch cannot read")
        records[member.name[len(root) :].lower()] = member
    if len(records) < len(members):
        raise Damaged("a name occurs twice in the archive")

    if "data.pkl" not in records:
        raise Damaged("it has no `data.pkl`")
    if "version" not in records and ".data/version" not in records:
        raise Damaged("it has no `version` record")
    for name, form in torch_rules.ZIP_RECORDS.items():
        if name not in records:
            continue
        with zipdir.open_member(blob, records[name], budget) as record:
            if not re.fullmatch(form, record.read_at(0, 64)):
                raise Damaged(f"its `{name}` record is not one that torch knows")
    return records


# The pickles


def _examine_pickles(
    blob: Blob,
    contents: Contents,
    new_budget: Callable[[], Budget],
    records: Mapping[str, zipdir.Member] | None,
) -> ExaminedFile:
    """Examine the pickles that `blob` starts with. A legacy file has no `records`."""
    count = torch_rules.LEGACY_PICKLES if records is None else 1
    names, to_file = _skim_pickles(blob, count, new_budget())
    if records is not None and not to_file:
        _check_storages(blob, records, new_budget)
    if records is None and "torch.storage.UntypedStorage" in names:
        predicate = "has a dtype, such as uint16 or float8, that torch writes in the legacy format"
        remedy = "save it again in the default format"
        to_file.append(Objection(f"{predicate} but cannot read back", remedy))
    if contents.problems:  # by now, only irregular uses of globals are left
        to_file.append(Objection(f"is irregular: {contents.problems[0].detail}", "save it again"))
    unknown_names = sorted(names - torch_rules.BUILT_IN)
    to_names = [Objection(f"names `{name}`") for name in unknown_names]
    has_unusual_uses = any(_is_used_unusually(each) for each in contents.sightings)
    if not (to_file or to_names or has_unusual_uses):
        return ExaminedFile([])

    machine = Machine(blob, 0, new_budget(), keep_values=True)
    try:
        values = [machine.load() for _ in range(count)]
    except LimitExceeded:
        too_large = Objection("holds too many values to examine further", "raise `limits.bytes`")
        return ExaminedFile([*to_file, *to_names, too_large])
    value = values[torch_rules.LEGACY_OBJECT if records is None else 0]
    if machine.record.has_module_source:
        remedy = "save its `state_dict()`"
        to_file.append(Objection("holds a whole module in the legacy format", remedy))
    unlisted = tuple(
        machine.record.sighting(each, None)
        for each in machine.record.globals.values()
        if each.owner is None and not _is_built_in(each)
    )
    to_values = _objections_within(value, look_into_tensors=has_unusual_uses)
    # A pickle can name a global and then leave it out of the object, where it has no place.
    return ExaminedFile(to_file + (to_values or to_names), unlisted=unlisted, value=value)


def _skim_pickles(blob: Blob, count: int, budget: Budget) -> tuple[set[str], list[Objection]]:
    """The names that the loader would look up, and the objections to opcodes.

    Like the loader, this stops at the first opcode that it lacks.
    """
    names: set[str] = set()
    objections: list[Objection] = []
    protocol = 0
    cursor = Cursor(blob, 0, _LONGEST_LINE)
    for _ in range(count):
        for opcode, argument in skim(cursor, budget, over=_PLAIN_OPCODES):
            if opcode.name not in torch_rules.OPCODES:
                return names, [_objection_to_opcode(opcode.name, protocol), *objections]
            if opcode.name == "PROTO":
                protocol = argument[0]
            elif opcode.name == "GLOBAL":
                module, name = (line.decode(errors="replace") for line in argument)
                names.add(torch_rules.torch_spelling(module, name))
            elif opcode.name == "SHORT_BINSTRING":
                try:
                    argument.decode()
                except UnicodeDecodeError:
                    objections = [_NOT_UTF8]
    return names, objections


def _objection_to_opcode(opcode: str, protocol: int) -> Objection:
    if protocol == _DEFAULT_PROTOCOL:
        return Objection(
            f"has the pickle opcode {opcode}, which torch's restricted loader lacks",
            "save it again from Python 3, without huge integers or values that contain themselves",
        )
    number = protocol or "0 or 1"
    return Objection(
        f"was saved with pickle protocol {number}, and torch's restricted loader needs 2",
        "save it with the default `pickle_protocol=2`",
    )


def _check_storages(
    blob: Blob, records: Mapping[str, zipdir.Member], new_budget: Callable[[], Budget]
) -> None:
    """Torch requires each storage's member to be there, with exactly the size that its id gives."""
    sizes: dict[str, int] = {}
    note_size = partial(legacy.note_size, sizes)
    try:
        Machine(blob, 0, new_budget()).load(on_persistent_id=note_size)
    except NotKept:
        Machine(blob, 0, new_budget(), keep_values=True).load(on_persistent_id=note_size)
    for key, size in sizes.items():
        member = records.get(f"data/{key}")
        if member is None or member.size != size:
            raise Damaged(f"the data of a tensor, `data/{key}`, is missing or the wrong size")


def _is_used_unusually(sighting: Sighting) -> bool:
    """Whether one of torch's own globals is used in a way that the loader may refuse.

    The values then decide: an old tensor that is given state loads, and a `torch.device` does not.
    """
    if sighting.canonical not in torch_rules.BUILT_IN:
        return False
    usual = {"held", "stored"}
    if sighting.canonical not in torch_rules.CONSTANTS:
        usual.add("called")
    if sighting.canonical == "collections.OrderedDict":
        usual.update(["given-items", "given-state"])
    return not sighting.uses <= usual


# The values


def _objections_within(root: Any, *, look_into_tensors: bool) -> list[Objection]:
    """One objection for each kind of value that the loader refuses, at the first such value.

    A plain tensor is made of torch's own globals, so it is worth entering only if one of those is
    used oddly somewhere. That spares most of the walk.
    """
    closed = ["numpy.dtype"]  # its fields are more dtypes, at paths that no program would know
    if not look_into_tensors:
        closed.append("torch._utils._rebuild_tensor_v2")

    first: dict[str, Objection] = {}
    counts: Counter[str] = Counter()
    # An object's parts lie at its own path. Once a numpy array is reported, its dtype is not.
    reported: dict[int, graph.Path | None] = {}
    for value, path in graph.walk(root, stop_at=lambda node: node.kind in closed):
        objection = _objection_to(value)
        if objection is None or (objection.allowlist_helps and id(path) in reported):
            continue
        reported[id(path)] = path  # holding the path keeps its id from being used again
        counts[objection.predicate] += 1
        earlier = first.get(objection.predicate)
        # An empty defaultdict can be allowed and a full one cannot, so the full one is named.
        is_worse = earlier and earlier.allowlist_helps and not objection.allowlist_helps
        if earlier is None or is_worse:
            first[objection.predicate] = objection._replace(place=graph.spell(path))
    return [each._replace(others=counts[each.predicate] - 1) for each in first.values()]


def _objection_to(value: Any) -> Objection | None:
    if type(value) is Global and not _is_built_in(value):
        return Objection(f"refers to `{value.canonical}`")
    if type(value) is not Node:
        return None

    # The loader makes none of these changes to a value, whatever its allowlist.
    kind = value.kind
    if value.pairs and kind not in _TAKES_ITEMS:
        return Objection(
            _what_it_is(kind),
            "torch sets items only on a dict, an OrderedDict or a Counter, so save a plain dict",
        )
    if value.items and kind not in _TAKES_APPENDS:
        return Objection(
            _what_it_is(kind),
            "torch appends only to a list (from 2.14, also to an allowed subclass of one),"
            " so save a plain list",
        )
    is_torchs_own = type(value.maker) is not Global or kind in torch_rules.BUILT_IN
    has_refused_state = value.states and is_torchs_own and kind not in torch_rules.TAKES_STATE
    if has_refused_state or kind in torch_rules.CONSTANTS:
        return Objection("is not pickled as `torch.save` pickles it", "save it again")

    if type(value.maker) is Global and not _is_built_in(value.maker):
        return Objection(_what_it_is(kind))
    return None


def _what_it_is(kind: str) -> str:
    if kind in _DESCRIPTIONS:
        return f"is {_DESCRIPTIONS[kind]}"
    module, _, name = kind.rpartition(".")
    is_class = name.lstrip("_")[:1].isupper() or module in _LOWER_CASE_CLASSES
    if is_class:
        return f"is of type `{kind}`"
    return f"is made by `{kind}`"


def _is_built_in(found: Global) -> bool:
    return torch_rules.torch_spelling(found.module, found.name) in torch_rules.BUILT_IN
