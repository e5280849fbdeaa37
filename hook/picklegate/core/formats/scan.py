"""The state of reading one file, shared by the readers of every layer in it."""

from collections.abc import Callable, Container
from typing import Literal, NamedTuple

from picklegate.core.blobs import Blob
from picklegate.core.budget import MAX_GLOBALS, Budget
from picklegate.core.errors import LimitExceeded
from picklegate.core.records import Contents, Finding, Rule, Sighting

# What the layout says of some bytes. "raw": they may be tensor data, which starts like a pickle
# by chance, so only a well-formed name makes them one.
Expect = Literal["pickle", "anything", "raw"]

_MAX_PROBLEMS = 20  # of each rule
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

    def inside(self, layer: str, name: str | None = None) -> "Place":
        member = f"{self.member}!{name}" if self.member and name else name or self.member
        return Place(member, (*self.layers, layer))


Observer = Callable[[Place, Blob, int, int], None]  # told each sound pickle's start and end


class Scan:
    def __init__(
        self,
        budget: Budget,
        watched: Container[str],
        read_layer: Callable[["Scan", Blob, Place, Expect], None],
        observer: Observer | None,
        exact: bool,
    ) -> None:
        self.budget, self.watched, self.observer, self.exact = budget, watched, observer, exact
        self._read_layer = read_layer
        self.place = Place()  # the last one entered, to say where a limit was hit
        self.pickles = 0
        self._format: str | None = None
        self._sightings: dict[tuple[object, ...], Sighting] = {}
        self._problems: dict[tuple[Rule, str | None], Finding] = {}

    def read(self, blob: Blob, place: Place, expect: Expect = "anything") -> None:
        """Read some bytes as everything that they could be."""
        if len(place.layers) > self.budget.limits.depth:
            limit = self.budget.limits.depth
            self.unreadable(f"it is nested past the depth limit of {limit} (`limits.depth`)", place)
            return
        self.place = place
        self._read_layer(self, blob, place, expect)

    def found_container(self, layer: str) -> None:
        self._format = self._format or layer

    def found_pickle(self, place: Place, kind: str) -> None:
        if not self.pickles:
            layers = [*place.layers, kind]
            ends = (n for n, layer in enumerate(layers, 1) if layer in _SELF_DESCRIBING)
            self._format = ">".join(layers[: next(ends, None)])
        self.pickles += 1

    def add(self, sighting: Sighting) -> None:
        self._sightings.setdefault(sighting._replace(member=None, offset=0), sighting)
        if len(self._sightings) > MAX_GLOBALS:
            raise LimitExceeded(f"it names more than the limit of {MAX_GLOBALS:,} globals")

    def problem(self, rule: Rule, message: str, place: Place, offset: int | None = None) -> None:
        # A later cause comes from an outer layer, and explains the earlier one.
        if sum(each == rule for each, _ in self._problems) < _MAX_PROBLEMS:
            self._problems[rule, place.member] = Finding(rule, message, None, place.member, offset)

    def unreadable(self, cause: str, place: Place, offset: int | None = None) -> None:
        self.problem("unreadable", cause, place, offset)

    def contents(self) -> Contents:
        sightings, problems = self._sightings.values(), self._problems.values()
        return Contents(self._format, self.pickles > 0, tuple(sightings), tuple(problems))
