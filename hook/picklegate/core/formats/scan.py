"""What the readers of one file share: the parts that they yield, and all that they have found."""

from collections.abc import Callable, Generator, Iterator
from contextlib import contextmanager
from typing import Literal, NamedTuple

from picklegate.core.blobs import Blob
from picklegate.core.budget import MAX_GLOBALS, Budget
from picklegate.core.errors import Damaged, Irregular, LimitExceeded
from picklegate.core.records import Cause, Contents, Finding, Rule, Sighting

# What a container's layout says of some bytes in it.
#   "pickle":    a loader unpickles them, so anything else is damage.
#   "anything":  the layout says nothing.
#   "raw":       they are probably tensor data, which can start like a pickle by chance.
Expect = Literal["pickle", "anything", "raw"]

TORCHSCRIPT_NAMESPACE = "__torch__"  # see TorchScript in zips.py

_NO_CLASS = "it ships TorchScript code, but names no `__torch__` class for an entry to vouch for"
_MAX_PROBLEMS_OF_A_KIND = 20
# A format's name stops at one of these layers: "npz" says all that "npz>npy>pickle" would.
_SELF_DESCRIBING = {
    *("torch-zip", "torchscript", "torch-package", "pt2", "distcp"),
    *("npy", "npz", "sb3-zip"),
}


class Place(NamedTuple):
    """Where in a file some bytes are."""

    member: str | None = None  # such as "run/model.pt!archive/data.pkl"
    layers: tuple[str, ...] = ()  # such as ("gzip", "tar", "torch-zip")
    file_name: str = ""  # of the innermost file or member that they are in

    def inside(self, layer: str, name: str | None = None) -> "Place":
        """The place one layer further in. An archive's members have names; a gzip's has none."""
        layers = (*self.layers, layer)
        if not name:
            return Place(self.member, layers, self.file_name)
        if self.member:
            return Place(f"{self.member}!{name}", layers, name)
        return Place(name, layers, name)

    def at_offset(self, offset: int, layer: str = "bytes") -> "Place":
        """The place of bytes that have no name, only a position among these."""
        return self.inside(layer, f"bytes@{offset}")


class Part(NamedTuple):
    """Bytes that are to be read."""

    blob: Blob
    place: Place
    expect: Expect = "anything"
    is_file: bool = False  # they are all of the file or member that `place` names


# What a reader yields. When it goes on after a part, that part has been read.
Parts = Generator[Part, None, None]

# These are called while the blob is open: with where a sound pickle starts and ends in it, and for
# each file that torch wrote.
OnPickle = Callable[[Place, Blob, int, int], None]
OnTorchFile = Callable[[Place, Blob], None]


class Scan:
    def __init__(
        self,
        path: str,
        budget: Budget,
        on_pickle: OnPickle | None,
        on_torch_file: OnTorchFile | None,
    ) -> None:
        self.path = path
        self.budget = budget
        self.on_pickle = on_pickle
        self.place = Place()  # the last one entered, to say where a limit was hit

        # To learn what a part held, compare these before and after it.
        self.recognised = 0  # archives, arrays, pickles, problems, and what was not read
        self.pickles_found = 0  # a run of pickles counts once
        self.globals_found = 0  # also counts those that were found before

        self.storage_forms_read: set[bytes] = set()  # see legacy.py
        # What counts only if the file would otherwise pass on the defaults: see streams.py.
        self.excused_sightings: list[Sighting] = []
        self.excused_problems: list[Finding] = []

        self.format: str | None = None
        self.secret: Finding | None = None
        self.has_converted_line_ends = False
        self.is_torchscript = False
        self.is_misnamed = False
        self._on_torch_file = on_torch_file
        self._has_torch_file = False
        self._not_read: str | None = None
        self._top: str | None = None
        self._sightings: dict[Sighting, Sighting] = {}
        self._problems: dict[tuple[Rule, Cause | None], dict[str | None, Finding]] = {}

    # Formats

    def found_container(self, layer: str) -> None:
        """A file without a pickle is named for its outermost layer."""
        self.recognised += 1
        self.format = self.format or layer

    def found_pickle(self, place: Place, kind: str, top: str | None) -> None:
        """A file with pickles is named for the layers that lead to the first one."""
        if not self.pickles_found:
            self.name_format(place, kind)
            self._top = top
        self.recognised += 1
        self.pickles_found += 1

    def name_format(self, place: Place, kind: str) -> None:
        layers = []
        for layer in (*place.layers, kind):
            layers.append(layer)
            if layer in _SELF_DESCRIBING:
                break
        self.format = ">".join(layers)

    def found_torch_file(self, part: Part) -> None:
        if "bytes" in part.place.layers:
            return  # it is a value in a pickle, or follows one, so nobody hands it to `torch.load`
        self._has_torch_file = True
        if self._on_torch_file:
            self._on_torch_file(part.place, part.blob)

    # Globals and problems

    def add(self, sighting: Sighting) -> None:
        """Of the globals that are used alike, the first stands for all."""
        self.globals_found += 1
        wherever_it_is = sighting._replace(member=None, offset=0)
        self._sightings.setdefault(wherever_it_is, sighting)
        if len(self._sightings) > MAX_GLOBALS:
            raise LimitExceeded(f"it names more than the limit of {MAX_GLOBALS:,} globals")

    def problem(self, problem: Finding) -> None:
        """Record a finding that needs no policy."""
        self.recognised += 1
        # Each kind has its own room, so that one which may be excused crowds out no other.
        by_member = self._problems.setdefault((problem.rule, problem.cause), {})
        if len(by_member) >= _MAX_PROBLEMS_OF_A_KIND:
            return
        # This replaces an earlier message on purpose. The later one comes from an outer layer and
        # gives the reason: the pickle broke off because the gzip stream is corrupt.
        by_member[problem.member] = problem

    def unreadable(self, message: str, place: Place, cause: Cause | None = None) -> None:
        self.problem(Finding("unreadable", message, member=place.member, cause=cause))

    def damaged(self, damage: Damaged, place: Place, offset: int | None = None) -> None:
        rule: Rule = "irregular" if isinstance(damage, Irregular) else "unreadable"
        self.problem(Finding(rule, str(damage), member=place.member, offset=offset))

    @contextmanager
    def noting_damage(self, place: Place) -> Iterator[None]:
        """Record any damage that the block raises, and go on after it."""
        try:
            yield
        except Damaged as damage:
            self.damaged(damage, place)

    def not_read(self, reason: str, place: Place) -> None:
        """Record that bytes which could hold a pickle were left unread. The first reason stands."""
        self.recognised += 1
        if place.member:
            reason += f" (member {place.member})"
        self._not_read = self._not_read or reason

    # The result

    def finish(self) -> Contents:
        """Apply the two rules that depend on all of a file's globals, and sum up."""
        has_excuses = self.excused_sightings or self.excused_problems
        if has_excuses and not any(map(needs_preset_or_entry, self._sightings)):
            for sighting in self.excused_sightings:
                self._sightings.setdefault(sighting._replace(member=None, offset=0), sighting)
            for problem in self.excused_problems:
                self.problem(problem)

        if self.is_torchscript:
            packages = {sighting.module.partition(".")[0] for sighting in self._sightings}
            if TORCHSCRIPT_NAMESPACE not in packages:
                self.problem(Finding("embedded-code", _NO_CLASS))

        problems: list[Finding] = []
        for by_member in self._problems.values():
            problems += by_member.values()
        return Contents(
            format=self.format,
            has_pickle=self.pickles_found > 0,
            sightings=tuple(self._sightings.values()),
            problems=tuple(problems),
            secret=self.secret,
            top=self._top,
            not_read=self._not_read,
            is_misnamed=self.is_misnamed,
            has_torch_file=self._has_torch_file,
            has_converted_line_ends=self.has_converted_line_ends,
            is_torchscript=self.is_torchscript,
        )


def odd_use(message: str, place: Place, offset: int) -> Finding:
    """The problem that a pickle does something with its globals that no ordinary one does."""
    return Finding("irregular", message, member=place.member, offset=offset, cause="use")


def needs_preset_or_entry(sighting: Sighting) -> bool:
    """Whether a global is sure to fail on the defaults alone."""
    from picklegate.core.names import GETATTR, PARTIALS
    from picklegate.core.policy.catalog import default_marks

    is_judged_by_another_name = sighting.owner or sighting.canonical in (GETATTR, *PARTIALS)
    return not is_judged_by_another_name and default_marks(sighting.canonical) is None
