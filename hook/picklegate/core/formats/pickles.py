"""Every way that a run of pickles loads, and what is recorded of each."""

from collections.abc import Iterator

from picklegate.core.blobs import Blob, Sequential, Window
from picklegate.core.budget import MAX_NAME_LENGTH, MEMBER
from picklegate.core.danger import known_danger
from picklegate.core.errors import Damaged
from picklegate.core.formats.reading import Reading, is_well_formed
from picklegate.core.formats.scan import Expect, Place, Scan
from picklegate.core.opcodes.values import Global, open_bytes


def read_pickles(scan: Scan, blob: Blob, start: int, place: Place, expect: Expect) -> int:
    """Record the pickles from `start` on. Returns where the sound ones end."""
    usual = Reading(scan, blob, start, expect)
    readings = [usual]
    if usual.memo_matters:
        # An Unpickler that is asked again keeps its memo, where `pickle.load` starts afresh.
        shared = Reading(scan, blob, start, expect, shared_memo=True)
        readings.insert(0 if shared.end > usual.end else 1, shared)
    main = readings[0]
    first_holds_objects = usual.first_array_holds_objects()
    if first_holds_objects is not None:
        # `pickle.load` takes the bytes of joblib's arrays for opcodes.
        readings.append(Reading(scan, blob, start, expect, inline_arrays=False))

    if any(reading.is_pickle() for reading in readings):
        _record_outcome(scan, main, place)
        nested: dict[int, object] = {}
        for reading in readings:
            invents_names = bool(first_holds_objects) and reading is readings[-1]
            counted = _counted_beside(main, reading, invents_names)
            for found in main.calls.globals.values() if reading is main else counted:
                scan.add(found.sighting(place.member))
            if not invents_names:
                nested = dict(reading.calls.nested_files.values()) | nested
        for offset, value in sorted(nested.items()):
            _read_nested_file(scan, value, place.inside("bytes", f"bytes@{offset}"))
        for offset in main.storage_starts:
            # One `pickle.load` too many would take the tensor data for a sixth pickle.
            scan.read(Window(blob, offset), place.inside("bytes", f"bytes@{offset}"), "raw")
    for reading in readings:
        if reading.limit:
            scan.place = place
            raise reading.limit
    return main.end


def _record_outcome(scan: Scan, main: Reading, place: Place) -> None:
    scan.found_pickle(place, main.kind())
    if main.damage:
        scan.unreadable(main.damage, place, main.machine.offset)
    if main.calls.overlong_name:
        scan.unreadable(f"a name is past the length limit of {MAX_NAME_LENGTH} characters", place)
    if scan.observer:
        for start, end in main.extents:
            scan.observer(place, main.blob, start, end)


def _counted_beside(main: Reading, other: Reading, invents_names: bool) -> Iterator[Global]:
    """The globals to report from a reading that the file's writer probably did not mean."""
    known = {found.dotted for found in main.calls.globals.values()}
    names = {found.name for found in main.calls.globals.values()}
    for found in other.calls.globals.values():
        # Picklers take a module's name from the memo where they can. In ordinary files a kept
        # memo then pairs the class with some other value: an accident, not a second meaning.
        is_accident = other.shared_memo and found.name in names
        if found.dotted in known:
            counts = main.calls.is_watched(found) and not invents_names
        elif invents_names or is_accident:
            counts = known_danger(found.canonical) is not None
        else:
            counts = bool(found.uses) or is_well_formed(found)
        if counts:
            yield found


def _read_nested_file(scan: Scan, value: object, place: Place) -> None:
    scan.budget.spend_work(MEMBER)
    before = scan.pickles
    try:
        with open_bytes(value) as nested:
            scan.read(nested, place)
            if isinstance(nested, Sequential) and nested.damage:
                raise Damaged(nested.damage)
        if scan.pickles == before:
            raise Damaged("the bytes given to `_load_from_bytes` are no torch file")
    except Damaged as damage:
        scan.unreadable(str(damage), place)
