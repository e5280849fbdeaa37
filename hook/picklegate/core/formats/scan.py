"""What has been found so far in one file, shared by the readers of every layer in it."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Literal, NamedTuple

from picklegate.core.blobs import Blob
from picklegate.core.budget import MAX_GLOBALS, Budget
from picklegate.core.errors import Damaged, Irregular, LimitExceeded
from picklegate.core.records import Cause, Contents, Finding, Rule
from picklegate.core.sightings import Sighting

# What a container's layout says of some bytes in it.
#   "pickle":    a loader unpickles them, so anything else is damage.
#   "anything":  the layout says nothing.
#   "raw":       they are probably tensor data, which can start like a pickle by chance.
Expect = Literal["pickle", "anything", "raw"]

_MAX_PROBLEMS_OF_A_KIND = 20
# A format's name stops at one of these layers: "npz" says all that "npz>npy>pickle" would.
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


# Is told where each sound pickle starts and ends in a blob.
Observer = Callable[[Place, Blob, int, int], None]
LayerReader = Callable[["Scan", Blob, Place, Expect], None]


class Scan:
    def __init__(self, budget: Budget, read_layer: LayerReader, observer: Observer | None) -> None:
        self.budget = budget
        self.observer = observer
        self.place = Place()  # the last one entered, to say where a limit was hit
        self.pickles_found = 0  # a run of pickles counts once
        self.globals_found = 0  # also counts those that were found before
        self.nested_forms_read: set[bytes] = set()  # see streams/nested.py
        self.unopened: str | None = None
        self.has_converted_line_ends = False
        self.is_torchscript = False
        self._read_layer = read_layer
        self._format: str | None = None
        self._top: str | None = None
        self._sightings: dict[Sighting, Sighting] = {}
        self._problems: dict[tuple[Rule, Cause | None], dict[str | None, Finding]] = {}

    def read(self, blob: Blob, place: Place, expect: Expect = "anything") -> None:
        """Read some bytes as everything that they could be."""
        if len(place.layers) > self.budget.limits.depth:
            self.unreadable(self.budget.too_deep(), place)
            return
        self.place = place
        self._read_layer(self, blob, place, expect)

    def found_container(self, layer: str) -> None:
        """A file without a pickle is named for its outermost container."""
        if self._format is None:
            self._format = layer

    def found_pickle(self, place: Place, kind: str, top: str | None) -> None:
        """A file with pickles is named for the layers that lead to the first one."""
        if not self.pickles_found:
            self.name_format(place, kind)
            self._top = top
        self.pickles_found += 1

    def name_format(self, place: Place, kind: str) -> None:
        layers = []
        for layer in (*place.layers, kind):
            layers.append(layer)
            if layer in _SELF_DESCRIBING:
                break
        self._format = ">".join(layers)

    def add(self, sighting: Sighting) -> None:
        """Record a global. Of those that are used alike, the first stands for all."""
        self.globals_found += 1
        wherever_it_is = sighting._replace(member=None, offset=0)
        self._sightings.setdefault(wherever_it_is, sighting)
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
        """Record a finding that needs no policy."""
        # Each kind has its own room, so that one which may be excused crowds out no other.
        by_member = self._problems.setdefault((rule, cause), {})
        if len(by_member) >= _MAX_PROBLEMS_OF_A_KIND:
            return
        # This replaces an earlier message on purpose. The later one comes from an outer layer and
        # gives the reason: the pickle broke off because the gzip stream is corrupt.
        by_member[place.member] = Finding(
            rule, message, member=place.member, offset=offset, cause=cause
        )

    def odd_use(self, message: str, place: Place, offset: int) -> None:
        self.problem("irregular", message, place, offset, cause="use")

    def unreadable(self, message: str, place: Place) -> None:
        self.problem("unreadable", message, place)

    def damaged(self, damage: Damaged, place: Place, offset: int | None = None) -> None:
        if isinstance(damage, Irregular):
            self.problem("irregular", str(damage), place, offset)
        else:
            self.problem("unreadable", str(damage), place, offset)

    @contextmanager
    def noting_damage(self, place: Place) -> Iterator[None]:
        """Record any damage that the block raises, and go on after it."""
        try:
            yield
        except Damaged as damage:
            self.damaged(damage, place)

    def sightings(self) -> tuple[Sighting, ...]:
        return tuple(self._sightings.values())

    def contents(self) -> Contents:
        problems: list[Finding] = []
        for by_member in self._problems.values():
            problems += by_member.values()
        return Contents(
            format=self._format,
            has_pickle=self.pickles_found > 0,
            sightings=self.sightings(),
            problems=tuple(problems),
            top=self._top,
            unopened=self.unopened,
            has_converted_line_ends=self.has_converted_line_ends,
            is_torchscript=self.is_torchscript,
        )
