"""Read the pickles and arrays that follow one another in a stream, and report what they name.

One open file can take several `pickle.dump`, `np.save` and `torch.save` calls in turn, and gives
the objects back in turn. So where an array or a run of pickles ends, something else may start:

    npy header | raw numbers | npy header | pickle | zip

A run of pickles means different things to different loaders, and we do not know which one a file
will meet. So it is read in up to three ways, each of which an ordinary file needs:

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

Contract: every global that one of these loaders could import is reported, but for the two excuses
at the end of this file.
"""

import re
from collections.abc import Generator

from picklegate.core import secrets
from picklegate.core.blobs import Window
from picklegate.core.budget import MAX_NAME_LENGTH
from picklegate.core.errors import Damaged, Irregular
from picklegate.core.formats import legacy, sniff
from picklegate.core.formats.reading import Reading, read_run, would_import
from picklegate.core.formats.scan import Part, Parts, Place, Scan, needs_preset_or_entry, odd_use
from picklegate.core.names import canonical
from picklegate.core.opcodes.calls import CALLS_AN_OBJECT
from picklegate.core.opcodes.record import FirstArray
from picklegate.core.opcodes.values import open_bytes
from picklegate.core.policy.danger import depends_on_use, known_danger
from picklegate.core.records import Finding, Sighting

_SHELVE_BLOCK = 512
_LINE_END_SAMPLE = 512
_ABSOLUTE_PATH_LINE = rb"(?m)^(/|\\\\|[A-Za-z]:[/\\])"
_STOP_LINE = rb"\n\.\w"  # how a STOP with more after it looks
_LINE_ENDS = (
    "it is a text pickle (protocol 0) whose line ends were converted to CRLF, so it does not load"
    " as it was saved"
)
_PATHS_THAT_IMPORT = "it is a list of paths, though an unpickler would import a module from it"
_MISPLACED_WRAPPER = "it holds one of joblib's array wrappers, where joblib never writes one"
_NOT_FOR_PICKLE_LOAD = (
    "plain `pickle.load` would import `{}` from it, where joblib does not; if you saved it with"
    " joblib yourself, give it the suffix `.joblib`"
)


def read_stream(scan: Scan, part: Part) -> Parts:
    """Read each array and run of pickles in turn, and yield the files inside and after them."""
    head = part.blob.read_at(0, sniff.HEAD_SIZE)
    if part.expect == "anything" and sniff.is_safetensors(head, part.blob.known_size):
        part = part._replace(expect="raw")
    elif part.expect == "anything" and _is_list_of_paths(head, part.place.file_name):
        # `configs` and `src` on two lines spell a global. Only a call makes such a file fail.
        if read_run(part, 0, "fresh-memo", scan.budget).is_pickle():
            scan.not_read(_PATHS_THAT_IMPORT, part.place)
        part = part._replace(place=part.place._replace(file_name=""))

    start = 0
    while True:
        if head.startswith(sniff.NPY_MAGIC):
            from picklegate.core.formats import npy

            scan.found_container("npy")
            header = npy.read_header(part.blob, start, scan.budget)
            if header.data_size is None:
                objects = Part(part.blob, part.place.inside("npy"), "pickle")
                end = yield from _read_pickles(scan, objects, header.data_offset)
            else:
                end = header.data_offset + header.data_size
        else:
            end = yield from _read_pickles(scan, part, start)
        if end is None:
            return

        start = end
        part = part._replace(expect="anything")
        head = part.blob.read_at(start, sniff.HEAD_SIZE)
        if sniff.starts_container(head):
            # It meets the same loaders as the rest of the file, so it keeps the file's name.
            place = part.place.at_offset(start)._replace(file_name=part.place.file_name)
            yield Part(Window(part.blob, start), place)
            return


def _is_list_of_paths(head: bytes, path: str) -> bool:
    """Whether a `.pth` is surely Python's own, although its first lines may spell a global."""
    if not sniff.is_pythons_pth(head, path):
        return False
    return bool(re.search(_ABSOLUTE_PATH_LINE, head)) and not re.search(_STOP_LINE, head)


def _read_pickles(scan: Scan, part: Part, start: int) -> Generator[Part, None, int | None]:
    """Report a run of pickles, if it is one. Returns where the stream may go on, if anywhere."""
    fresh = read_run(part, start, "fresh-memo", scan.budget)
    readings = [fresh]
    if fresh.memo_matters:
        kept = read_run(part, start, "kept-memo", scan.budget)
        readings = [kept, fresh] if kept.end > fresh.end else [fresh, kept]
    first_array = fresh.machine.first_array
    if first_array:
        readings.append(read_run(part, start, "arrays-as-opcodes", scan.budget))
    main, *sides = readings

    is_pickle = any(reading.is_pickle() for reading in readings)
    if is_pickle:
        in_main = _report_main_reading(scan, main)
        for side in sides:
            _report_side_reading(scan, side, in_main, first_array)
        yield from _nested_files(scan, part, readings)
    for reading in readings:
        if reading.limit:
            scan.place = part.place
            raise reading.limit
    if not main.has_loaded_any():
        return None

    # The standard library's `shelve` pads each pickle with zeros to a whole block.
    padding = -main.end % _SHELVE_BLOCK
    following = part.blob.read_at(main.end, sniff.HEAD_SIZE)
    if is_pickle and padding and following.startswith(bytes(padding)):
        return main.end + padding
    # What follows the run has been tried as a pickle already.
    if following.startswith(sniff.NPY_MAGIC) or sniff.starts_container(following):
        return main.end
    return None


# What the readings found


def _report_main_reading(scan: Scan, main: Reading) -> list[Sighting]:
    """Report all that the main reading recorded, and return its globals."""
    blob = main.part.blob
    place = main.part.place
    kind = "joblib" if main.machine.first_array else "pickle"
    scan.found_pickle(place, "torch-legacy" if main.is_legacy else kind, main.top)
    if scan.on_pickle:
        for start, end in main.extents:
            scan.on_pickle(place, blob, start, end)
    if main.is_legacy and main.start == 0:
        scan.found_torch_file(main.part)

    record = main.record
    if record.has_overlong_name:
        scan.unreadable(f"a name is past the length limit of {MAX_NAME_LENGTH} characters", place)
    if record.has_wrapper and _is_never_joblibs(main):
        scan.damaged(Irregular(_MISPLACED_WRAPPER), place)

    # git on Windows can leave a text pickle with CRLF at the end of every line.
    sample = blob.read_at(main.start, _LINE_END_SAMPLE)
    is_all_crlf = b"\r\n" in sample and sample.count(b"\n") == sample.count(b"\r\n")
    has_converted_line_ends = is_all_crlf and not sample.startswith(b"\x80")
    if has_converted_line_ends:
        sightings = _report_line_ends(scan, main, place)
    else:
        sightings = [record.sighting(found, place.member) for found in record.globals.values()]
    if main.damage and (main.may_have_missed_names() or not has_converted_line_ends):
        scan.damaged(main.damage, place, main.machine.offset)

    for sighting in sightings:
        scan.add(sighting)
    for offset, oddity in record.oddities.items():
        scan.problem(odd_use(oddity, place, offset))

    path = f"{scan.path}!{place.member}"
    is_arguments = secrets.are_training_arguments(sightings, main.top, path)
    if is_arguments and any(secrets.has_token(blob, *extent) for extent in main.extents):
        scan.secret = Finding("secret", "it holds a Hugging Face token", member=place.member)
    return sightings


def _is_never_joblibs(reading: Reading) -> bool:
    """Whether pickles lie where another loader reads them: torch, numpy, or a call in a pickle."""
    part = reading.part
    return reading.is_legacy or part.expect == "pickle" or part.place.layers[-1:] == ("bytes",)


def _report_line_ends(scan: Scan, main: Reading, place: Place) -> list[Sighting]:
    """Report a text pickle in CRLF once, and return the globals that still matter.

    No loader finds `collections\\r`. It does import `numpy` and `numpy.core` on its way to
    `numpy.core.multiarray\\r`, so such a name counts as it was saved, although nothing uses it.
    """
    scan.has_converted_line_ends = True
    is_broken = main.damage is not None
    sightings = []
    for found in main.record.globals.values():
        sighting = main.record.sighting(found, place.member)
        if "\r" not in found.dotted:
            sightings.append(sighting)
            continue
        is_broken = True
        if would_import(found):
            module = found.module.removesuffix("\r")
            name = found.name.removesuffix("\r")
            spelling = canonical(f"{module}.{name}", found.python2)
            sightings.append(
                Sighting(module, name, spelling, place.member, found.offset, uses=frozenset())
            )
    if is_broken:
        scan.unreadable(_LINE_ENDS, place, cause="line-ends")
    return sightings


def _report_side_reading(
    scan: Scan, side: Reading, in_main: list[Sighting], first_array: FirstArray | None
) -> None:
    place = side.part.place
    if side.damage and side.may_have_missed_names():
        scan.damaged(side.damage, place, side.machine.offset)

    has_wrong_memo = _has_wrong_memo(side, first_array)
    main_globals = {sighting.dotted for sighting in in_main}
    main_names = {sighting.name for sighting in in_main}
    nonsense = []
    for found in side.record.globals.values():
        sighting = side.record.sighting(found, place.member)
        is_in_main = found.dotted in main_globals
        matters = is_in_main or bool(found.uses) or would_import(found)
        if has_wrong_memo and found.name in main_names:
            # The main reading has this name, perhaps in another module. It counts only for danger.
            is_dangerous = depends_on_use if is_in_main else known_danger
            if is_dangerous(found.canonical):
                scan.add(sighting)
            elif matters:
                nonsense.append(sighting)
        elif matters:
            scan.add(sighting)

    odd_uses = [
        odd_use(oddity, place, offset)
        for offset, oddity in side.record.oddities.items()
        if not _is_harmless_first_byte(side, first_array, offset, oddity)
    ]
    if not has_wrong_memo:
        for problem in odd_uses:
            scan.problem(problem)
    elif side.way == "arrays-as-opcodes" and not _only_joblib_would_open(place):
        scan.excused_sightings += nonsense
        scan.excused_problems += odd_uses
        for sighting in filter(needs_preset_or_entry, nonsense):
            why = _NOT_FOR_PICKLE_LOAD.format(sighting.dotted)
            scan.excused_problems.append(Finding("irregular", why, member=place.member))


def _is_harmless_first_byte(
    side: Reading, first_array: FirstArray | None, offset: int, oddity: str
) -> bool:
    """Whether an oddity is one that ordinary numbers spell at the start of joblib's first array.

    That byte is taken for an opcode, and finds the array's wrapper on top of the stack. BUILD and
    APPEND can then hand over nothing but the wrapper. OBJ calls an earlier object in the same list
    or dict, and no object that passes on the defaults can be called, but for a partial. Calling
    one of those is followed, or else makes `partial` dangerous.
    """
    if first_array is None or offset != first_array.offset:
        return False
    is_build_or_append = side.part.blob.read_at(offset, 1) in (b"b", b"a")
    return is_build_or_append or oddity == CALLS_AN_OBJECT


def _nested_files(scan: Scan, part: Part, readings: list[Reading]) -> Parts:
    """Yield, each once, the bytes in a run that a loader may go on to unpickle."""
    storages: dict[object, tuple[int, object]] = {}
    handed: dict[object, tuple[int, object]] = {}
    for reading in reversed(readings):  # the main reading's offsets win
        storages |= reading.record.nested_files
        handed |= reading.record.handed_bytes

    for offset, value in storages.values():
        yield from legacy.read_pickled_storage(scan, value, offset, part.place)
    for offset, value in handed.values():
        yield from _read_handed_bytes(scan, value, part.place.at_offset(offset))
    for offset in readings[0].storage_starts:
        # One `pickle.load` too many would take a legacy file's tensor data for a sixth pickle.
        yield Part(Window(part.blob, offset), part.place.at_offset(offset), "raw")


def _read_handed_bytes(scan: Scan, value: object, place: Place) -> Parts:
    """Yield bytes that a name outside the defaults is given, if they are a pickle with a global.

    Such a name may unpickle them, as numba's helper does.
    """
    try:
        blob = open_bytes(value)
    except Damaged:
        return  # the call that makes them fails
    with blob:
        trial = read_run(Part(blob, place), 0, "fresh-memo", scan.budget)
        if trial.limit:
            raise trial.limit
        if trial.record.globals and (trial.has_loaded_any() or trial.is_pickle()):
            yield Part(blob, place, "pickle")


# The two excuses


def _has_wrong_memo(side: Reading, first_array: FirstArray | None) -> bool:
    """Whether a side reading fetches from a memo that the writer did not mean.

    Then ordinary files name nonsense. Take these two pickles, written one after the other:

        dumps(["epoch", 1], 4) + dumps([OrderedDict(), Counter()], 4)

    The second spells `collections` once, and fetches it from its memo for `Counter`. With the first
    one's memo kept, it fetches "epoch", and names `epoch.Counter`. Other fetches go as wrong, so
    the uses of a global mean nothing either. That is the first excuse, and it always holds.

    `pickle.load` does the same to a joblib file whose first array holds objects. That array is a
    pickle with a memo of its own, which `pickle.load` reads with the outer one. This excuse holds
    if only joblib would open the file, or if the file needs a preset or an entry anyway, which
    `Scan.finish` decides. So it takes nothing from what a pass on the defaults promises.
    """
    if side.way != "arrays-as-opcodes":
        return side.way == "kept-memo"
    return first_array is not None and first_array.holds_objects and not _is_never_joblibs(side)


def _only_joblib_would_open(place: Place) -> bool:
    """Whether a file is named for joblib, or is compressed where only joblib would notice."""
    name = place.file_name
    if "bytes" in place.layers:
        return False  # joblib would meet something else first
    if sniff.suffix_of(name) in ("joblib", "jbl"):
        return True
    if not place.layers or sniff.has_wrapping_suffix(name):
        return False
    # zlib is joblib's own choice. A name such as `.pgz` tells people to use `gzip.open`.
    codec = place.layers[-1]
    return codec == "zlib" or (codec in sniff.CODECS and sniff.has_checkpoint_suffix(name))
