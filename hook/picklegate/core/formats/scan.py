"""The state of reading one file, shared by the readers of every layer in it."""

from collections.abc import Callable
from typing import Literal, NamedTuple

from picklegate.core.blobs import Blob
from picklegate.core.budget import MAX_GLOBALS, Budget
from picklegate.core.errors import Damaged, Irregular, LimitExceeded
from picklegate.core.records import Cause, Contents, Finding, Rule
from picklegate.core.sightings import Sighting

# What the layout says of some bytes. "raw": they may be tensor data, which starts like a pickle
# by chance, so only a well-formed name makes them one.
Expect = Literal["pickle", "anything", "raw"]

_MAX_PROBLEMS = 20
# Layers whose name already says that a pickle is inside.
_SELF_DESCRIBING = (
    "torch-zip",
    "torchscript",
    "torch-package",
    "pt2",
    "distcp",
    "npy",
    "npz",
    "sb3-zip",
)


class Place(NamedTuple):
    """Where in a file some bytes are."""

    member: str | None = None
    layers: tuple[str, ...] = ()
    file_name: str = ""  # of the file or member that they are in

    def inside(self, layer: str, name: str | None = None) -> "Place":
        member = f"{self.member}!{name}" if self.member and name else name or self.member
        return Place(member, (*self.layers, layer), name or self.file_name)


Observer = Callable[[Place, Blob, int, int], None]  # told each sound pickle's start and end


class Scan:
    def __init__(
        self,
        budget: Budget,
        read_layer: Callable[["Scan", Blob, Place, Expect], None],
        observer: Observer | None,
    ) -> None:
        self.budget, self.observer, self._read_layer = budget, observer, read_layer
        self.place = Place()  # the last one entered, to say where a limit was hit
        self.pickles = 0
        self.forms_read: set[bytes] = set()  # of nested files
        self.unopened: str | None = None
        self.has_converted_line_ends = False
        self.is_torchscript = False
        self._format: str | None = None
        self._top: str | None = None
        self._sightings: dict[tuple[object, ...], Sighting] = {}
        self._problems: dict[tuple[Rule, Cause | None], dict[str | None, Finding]] = {}

    def read(self, blob: Blob, place: Place, expect: Expect = "anything") -> None:
        """Read some bytes as everything that they could be."""
        if len(place.layers) > self.budget.limits.depth:
            self.unreadable(self.budget.too_deep(), place)
            return
        self.place = place
        self._read_layer(self, blob, place, expect)

    def found_container(self, layer: str) -> None:
        self._format = self._format or layer

    def name_format(self, place: Place) -> None:
        """A container has turned out to be a format of its own, and holds pickles."""
        self._format = ">".join(place.layers)
        self.pickles += 1

    def found_pickle(self, place: Place, kind: str, top: str | None) -> None:
        if not self.pickles:
            layers = [*place.layers, kind]
            ends = (n for n, layer in enumerate(layers, 1) if layer in _SELF_DESCRIBING)
            self._format, self._top = ">".join(layers[: next(ends, None)]), top
        self.pickles += 1

    def add(self, sighting: Sighting) -> None:
        self._sightings.setdefault(sighting._replace(member=None, offset=0), sighting)
        if len(self._sightings) > MAX_GLOBALS:
            raise LimitExceeded(f"it names more than the limit of {MAX_GLOBALS:,} globals")

    def problem(
        self,
        rule: Rule,
        message: str,
        place: Place,
        offset: int | None = None,
        cause: Cause | None = None,
    ) -> None:
        # Each kind has its own room, so that one which may be excused crowds out no other.
        alike = self._problems.setdefault((rule, cause), {})
        # A later message comes from an outer layer, and explains the earlier one.
        if len(alike) < _MAX_PROBLEMS:
            alike[place.member] = Finding(rule, message, None, place.member, offset, cause=cause)

    def odd_use(self, message: str, place: Place, offset: int) -> None:
        self.problem("irregular", message, place, offset, "use")

    def unreadable(self, cause: str, place: Place) -> None:
        self.problem("unreadable", cause, place)

    def damaged(self, damage: Damaged, place: Place, offset: int | None = None) -> None:
        rule: Rule = "irregular" if isinstance(damage, Irregular) else "unreadable"
        self.problem(rule, str(damage), place, offset)

    def contents(self) -> Contents:
        return Contents(
            self._format,
            self.pickles > 0,
            tuple(self._sightings.values()),
            tuple(each for alike in self._problems.values() for each in alike.values()),
            self._top,
            self.unopened,
            self.has_converted_line_ends,
            self.is_torchscript,
        )
