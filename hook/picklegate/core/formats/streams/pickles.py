"""Every way that a run of pickles loads, and what is recorded of each."""

import re
from collections.abc import Iterator

from picklegate.core.blobs import Blob, Window
from picklegate.core.budget import MAX_NAME_LENGTH
from picklegate.core.danger import known_danger
from picklegate.core.formats.scan import Expect, Place, Scan
from picklegate.core.formats.streams.reading import Reading, is_well_formed, read
from picklegate.core.opcodes.values import Global
from picklegate.core.uses import depends_on_use

LINE_ENDS = (
    "it is a text pickle (protocol 0) whose line ends were converted to CRLF, so it does not load"
    " as it was saved"
)


def read_pickles(scan: Scan, blob: Blob, start: int, place: Place, expect: Expect) -> int:
    """Record the pickles from `start` on. Returns where the sound ones end."""
    usual = read(blob, start, scan.budget, expect, "usual")
    readings = [usual]
    if usual.memo_matters:
        kept = read(blob, start, scan.budget, expect, "kept-memo")
        readings.insert(0 if kept.end > usual.end else 1, kept)
    if usual.machine.first_array:
        readings.append(read(blob, start, scan.budget, expect, "no-arrays"))
    main = readings[0]
    if any(reading.is_pickle() for reading in readings):
        _record_outcome(scan, main, start, place)
        for reading in readings:
            if reading.damage and reading.may_have_gone_on():
                scan.damaged(reading.damage, place, reading.machine.offset)
        _record_names(scan, readings, usual.machine.first_array or (-1, False), place)
        for offset in main.storage_starts:
            # One `pickle.load` too many would take the tensor data for a sixth pickle.
            scan.read(Window(blob, offset), place.inside("bytes", f"bytes@{offset}"), "raw")
    for reading in readings:
        if reading.limit:
            scan.place = place
            raise reading.limit
    return main.end


def _record_outcome(scan: Scan, main: Reading, start: int, place: Place) -> None:
    scan.found_pickle(place, main.kind(), main.top)
    if main.record.has_overlong_name:
        scan.unreadable(f"a name is past the length limit of {MAX_NAME_LENGTH} characters", place)
    head = main.blob.read_at(start, 512)
    if head[:1] != b"\x80" and b"\r\n" in head and not re.search(rb"(?<!\r)\n", head):
        scan.has_converted_line_ends = True
        # Nothing can be imported by these names, but a loader would import their packages.
        named = main.record.globals
        main.record.globals = {key: each for key, each in named.items() if "\r" not in each.dotted}
        if main.damage or len(main.record.globals) < len(named):
            scan.problem("unreadable", LINE_ENDS, place, cause="line-ends")
    elif main.damage:
        scan.damaged(main.damage, place, main.machine.offset)
    if scan.observer:
        for begin, end in main.extents:
            scan.observer(place, main.blob, begin, end)


def _record_names(
    scan: Scan, readings: list[Reading], first_array: tuple[int, bool], place: Place
) -> None:
    main, (array_offset, holds_objects) = readings[0], first_array
    nested: dict[object, tuple[int, object]] = {}
    for reading in readings:
        # `pickle.load` takes an object array's own pickle with the outer memo.
        is_jumbled = reading.loader == "no-arrays" and holds_objects
        mixes_memos = reading is not main and (is_jumbled or reading.loader == "kept-memo")
        counted = _counted_beside(main, reading, mixes_memos)
        for found in main.record.globals.values() if reading is main else counted:
            scan.add(reading.record.sighting(found, place.member))
        nested = reading.record.nested_files | nested
        for offset, oddity in () if mixes_memos else reading.record.oddities.items():
            # An array's first byte is some opcode by chance, and finds the wrapper on top.
            if reading is main or offset != array_offset:
                scan.odd_use(oddity, place, offset)
    if nested:
        from picklegate.core.formats.streams.nested import read_nested_file

        for offset, value in nested.values():
            read_nested_file(scan, value, offset, place)


def _counted_beside(main: Reading, other: Reading, mixes_memos: bool) -> Iterator[Global]:
    """The globals to report from a reading that the file's writer probably did not mean."""
    known = {found.dotted for found in main.record.globals.values()}
    names = {found.name for found in main.record.globals.values()}
    for found in other.record.globals.values():
        if found.dotted in known:
            counts = not mixes_memos or depends_on_use(found.canonical)
        elif mixes_memos and found.name in names:
            # Picklers take a module's name from the memo where they can. In ordinary files another
            # memo then pairs the class with some other value: an accident, not a second meaning.
            counts = known_danger(found.canonical) is not None
        else:
            counts = bool(found.uses) or is_well_formed(found)
        if counts:
            yield found
