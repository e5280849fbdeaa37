"""Read a run of pickles in each way that a loader might, and report what they name.

Why three ways? The same bytes mean different things to different loaders, and we do not know which
one a file will meet. Each way has an ordinary file that needs it:

"fresh-memo"
    `pickle.load` called once for each pickle, as torch, numpy and joblib also do. It suits nearly
    every file, such as a log that grew by one `pickle.dump` for each epoch. Like joblib, it steps
    over the raw arrays that joblib writes between opcodes.

"kept-memo"
    One `Unpickler`, asked again and again. A log that one `Pickler` object wrote needs this: its
    second pickle takes `collections` from the memo of the first. It is tried only if a later pickle
    uses the memo.

"arrays-as-opcodes"
    `pickle.load` on joblib's file, which is often called `model.pkl`. It takes the first array's
    bytes for opcodes. In an ordinary file it soon fails; in a crafted one the array is a program.
    It is tried only if there is an array.

Of the first two, the one that gets further is the main reading: the one that the writer meant. All
that it records is reported. The others are side readings. Their failing is no finding, since they
fail on ordinary files, but what they import and call before that is.

Contract: every global that one of these loaders could import is reported, except as
`_has_wrong_memo` explains. docs/loaders.md says what that leaves open.
"""

from typing import NamedTuple

from picklegate.core.blobs import Window
from picklegate.core.budget import MAX_NAME_LENGTH, Budget
from picklegate.core.danger import known_danger
from picklegate.core.formats.scan import Place, Scan
from picklegate.core.formats.streams import text
from picklegate.core.formats.streams.reading import Reading, Run, read
from picklegate.core.opcodes.calls import CALLS_AN_OBJECT
from picklegate.core.opcodes.joblib import FirstArray
from picklegate.core.opcodes.values import Global
from picklegate.core.uses import depends_on_use

LINE_ENDS = (
    "it is a text pickle (protocol 0) whose line ends were converted to CRLF, so it does not load"
    " as it was saved"
)


class _Readings(NamedTuple):
    main: Reading
    sides: list[Reading]
    first_array: FirstArray | None  # joblib's

    def all(self) -> list[Reading]:
        return [self.main, *self.sides]


def read_pickles(scan: Scan, run: Run, place: Place) -> int:
    """Report the pickles in a run, if there are any. Returns where the sound ones end."""
    readings = _read_in_each_way(run, scan.budget)
    if any(reading.is_pickle() for reading in readings.all()):
        _report(scan, run, readings, place)
    for reading in readings.all():
        if reading.limit:
            scan.place = place
            raise reading.limit
    return readings.main.end


def _read_in_each_way(run: Run, budget: Budget) -> _Readings:
    fresh = read(run, "fresh-memo", budget)
    main = fresh
    sides = []
    if fresh.memo_matters:
        kept = read(run, "kept-memo", budget)
        if kept.end > fresh.end:
            main = kept
            sides.append(fresh)
        else:
            sides.append(kept)
    first_array = fresh.machine.first_array
    if first_array:
        sides.append(read(run, "arrays-as-opcodes", budget))
    return _Readings(main, sides, first_array)


def _report(scan: Scan, run: Run, readings: _Readings, place: Place) -> None:
    main = readings.main
    scan.found_pickle(place, main.kind(), main.top)
    if scan.observer:
        for start, end in main.extents:
            scan.observer(place, run.blob, start, end)

    if main.record.has_overlong_name:
        scan.unreadable(f"a name is past the length limit of {MAX_NAME_LENGTH} characters", place)
    named = list(main.record.globals.values())
    if text.has_converted_line_ends(run.blob, run.start):
        named = _report_line_ends(scan, main, place)
    elif main.damage:
        scan.damaged(main.damage, place, main.machine.offset)
    for reading in readings.all():
        if reading.damage and reading.may_have_missed_names():
            scan.damaged(reading.damage, place, reading.machine.offset)

    for found in named:
        scan.add(main.record.sighting(found, place.member))
    for offset, oddity in main.record.oddities.items():
        scan.odd_use(oddity, place, offset)
    for side in readings.sides:
        _report_side_reading(scan, run, side, named, readings.first_array, place)

    _read_nested_files(scan, readings, place)
    for offset in main.storage_starts:
        # One `pickle.load` too many would take a legacy file's tensor data for a sixth pickle.
        scan.read(Window(run.blob, offset), place.at_offset(offset), "raw")


def _report_line_ends(scan: Scan, main: Reading, place: Place) -> list[Global]:
    """Report a text pickle in CRLF once, and return the globals that are still worth listing.

    A name such as `collections\\r.OrderedDict\\r` would only confuse. It still fails the file,
    since a loader would import the packages in it.
    """
    scan.has_converted_line_ends = True
    intact = [found for found in main.record.globals.values() if "\r" not in found.dotted]
    if main.damage or len(intact) < len(main.record.globals):
        scan.problem("unreadable", LINE_ENDS, place, cause="line-ends")
    return intact


def _report_side_reading(
    scan: Scan,
    run: Run,
    side: Reading,
    in_main: list[Global],
    first_array: FirstArray | None,
    place: Place,
) -> None:
    has_wrong_memo = _has_wrong_memo(side, first_array)
    main_globals = {found.dotted for found in in_main}
    main_names = {found.name for found in in_main}
    for found in side.record.globals.values():
        if has_wrong_memo and found.name in main_names:
            counts = _counts_despite_wrong_memo(found, main_globals)
        else:
            counts = found.dotted in main_globals or bool(found.uses) or text.would_import(found)
        if counts:
            scan.add(side.record.sighting(found, place.member))

    if has_wrong_memo:
        return
    for offset, oddity in side.record.oddities.items():
        is_first_byte_of_array = first_array is not None and offset == first_array.offset
        if not (is_first_byte_of_array and _is_harmless_chance(run, offset, oddity)):
            scan.odd_use(oddity, place, offset)


def _is_harmless_chance(run: Run, offset: int, oddity: str) -> bool:
    """Whether the oddity at an array's first byte is one that ordinary numbers spell.

    That byte is taken for an opcode, and finds the array's wrapper on top of the stack. BUILD and
    APPEND can then hand over nothing but the wrapper. OBJ calls an earlier object in the same list
    or dict, and no object that passes on the defaults can be called, but for a partial. Calling
    one of those is followed, or else makes `partial` dangerous.
    """
    is_build_or_append = run.blob.read_at(offset, 1) in (b"b", b"a")
    return is_build_or_append or oddity == CALLS_AN_OBJECT


def _has_wrong_memo(side: Reading, first_array: FirstArray | None) -> bool:
    """Whether a side reading fetches from a memo that the writer did not mean.

    Then ordinary files name nonsense. Take these two pickles, written one after the other:

        dumps(["epoch", 1], 4) + dumps([OrderedDict(), Counter()], 4)

    The second spells `collections` once, and fetches it from its memo for `Counter`. With the first
    one's memo kept, it fetches "epoch", and names `epoch.Counter`. Other fetches go as wrong, so
    the uses of a global mean nothing either.

    `pickle.load` does the same to a joblib file whose first array holds objects. That array is a
    pickle with a memo of its own, which `pickle.load` reads with the outer one.
    """
    if side.way == "arrays-as-opcodes":
        return first_array is not None and first_array.holds_objects
    return side.way == "kept-memo"


def _counts_despite_wrong_memo(found: Global, main_globals: set[str]) -> bool:
    """A name that the main reading has too, perhaps in another module, counts only for danger."""
    if found.dotted in main_globals:
        return depends_on_use(found.canonical)
    return known_danger(found.canonical) is not None


def _read_nested_files(scan: Scan, readings: _Readings, place: Place) -> None:
    """Read the bytes that any reading hands to `_load_from_bytes`, each once."""
    files: dict[object, tuple[int, object]] = {}
    for reading in readings.all():
        for identity, file in reading.record.nested_files.items():
            files.setdefault(identity, file)
    if not files:
        return

    from picklegate.core.formats.streams.nested import read_nested_file

    for offset, value in files.values():
        read_nested_file(scan, value, offset, place)
