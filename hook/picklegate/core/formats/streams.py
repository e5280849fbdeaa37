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

from collections.abc import Generator

from picklegate.core import secrets
from picklegate.core.blobs import Window
from picklegate.core.budget import MAX_NAME_LENGTH
from picklegate.core.errors import Damaged, Irregular
from picklegate.core.formats import legacy, sniff
from picklegate.core.formats.reading import Reading, Run, read_run, would_import
from picklegate.core.formats.scan import Part, Parts, Place, Scan, needs_preset_or_entry, odd_use
from picklegate.core.names import canonical
from picklegate.core.opcodes.calls import CALLS_AN_OBJECT
from picklegate.core.opcodes.record import FirstArray
from picklegate.core.opcodes.values import Global, open_bytes
from picklegate.core.policy.danger import depends_on_use, known_danger
from picklegate.core.records import Finding, Sighting

_SHELVE_BLOCK = 512
_LINE_END_SAMPLE = 512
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
    run = _first_run(scan, part, head)
    while True:
        if head.startswith(sniff.NPY_MAGIC):
            from picklegate.core.formats import npy

            scan.found_container("npy")
            header = npy.read_header(run.blob, run.start, scan.budget)
            if header.data_size is None:
                objects = run._replace(start=header.data_offset, expect="pickle")
                position = yield from _read_pickles(scan, objects, part.place.inside("npy"))
            else:
                position = header.data_offset + header.data_size
        else:
            position = yield from _read_pickles(scan, run, part.place)
        if position is None:
            return

        head = part.blob.read_at(position, sniff.LONGEST_MAGIC)
        if _starts_container(head):
            yield Part(Window(part.blob, position), part.place.at_offset(position))
            return
        run = run._replace(start=position, expect="anything")


def _first_run(scan: Scan, part: Part, head: bytes) -> Run:
    """What is known of a stream before it is read, from its name and its first bytes."""
    name = part.place.file_name
    run = Run(part.blob, 0, part.expect, is_meant_for_loading=sniff.has_checkpoint_suffix(name))
    if part.expect != "anything":
        return run
    if sniff.is_safetensors(head, part.blob.known_size):
        return run._replace(expect="raw")
    if sniff.is_list_of_paths(head, name):
        # `configs` and `src` on two lines spell a global. Only a call makes such a file fail.
        if read_run(run, "fresh-memo", scan.budget).is_pickle():
            scan.not_read(_PATHS_THAT_IMPORT, part.place)
        return run._replace(is_meant_for_loading=False)
    return run


def _starts_container(head: bytes) -> bool:
    return head.startswith(sniff.ZIP_MAGIC) or sniff.codec_of(head) is not None


def _read_pickles(scan: Scan, run: Run, place: Place) -> Generator[Part, None, int | None]:
    """Report a run of pickles, if it is one. Returns where the stream may go on, if anywhere."""
    fresh = read_run(run, "fresh-memo", scan.budget)
    main = fresh
    sides = []
    if fresh.memo_matters:
        kept = read_run(run, "kept-memo", scan.budget)
        if kept.end > fresh.end:
            main = kept
            sides.append(fresh)
        else:
            sides.append(kept)
    first_array = fresh.machine.first_array
    if first_array:
        sides.append(read_run(run, "arrays-as-opcodes", scan.budget))
    readings = [main, *sides]

    is_pickle = any(reading.is_pickle() for reading in readings)
    if is_pickle:
        in_main = _report_main_reading(scan, run, main, place)
        for side in sides:
            _report_side_reading(scan, run, side, place, in_main, first_array)
        yield from _nested_files(scan, run, readings, place)
    for reading in readings:
        if reading.limit:
            scan.place = place
            raise reading.limit
    if not main.has_loaded_any():
        return None

    # The standard library's `shelve` pads each pickle with zeros to a whole block.
    padding = -main.end % _SHELVE_BLOCK
    following = run.blob.read_at(main.end, max(padding, sniff.LONGEST_MAGIC))
    if is_pickle and padding and following.startswith(bytes(padding)):
        return main.end + padding
    # What follows the run has been tried as a pickle already.
    if following.startswith(sniff.NPY_MAGIC) or _starts_container(following):
        return main.end
    return None


# What the readings found


def _report_main_reading(scan: Scan, run: Run, main: Reading, place: Place) -> list[Sighting]:
    """Report all that the main reading recorded, and return its globals."""
    scan.found_pickle(place, main.kind(), main.top)
    if scan.on_pickle:
        for start, end in main.extents:
            scan.on_pickle(place, run.blob, start, end)
    if main.is_legacy and run.start == 0:
        scan.found_torch_file(Part(run.blob, place))

    record = main.record
    if record.has_overlong_name:
        scan.unreadable(f"a name is past the length limit of {MAX_NAME_LENGTH} characters", place)
    if record.has_wrapper and (main.is_legacy or _is_never_joblibs(run, place)):
        scan.damaged(Irregular(_MISPLACED_WRAPPER), place)

    if _has_converted_line_ends(run):
        sightings = _report_line_ends(scan, main, place)
    else:
        sightings = [record.sighting(found, place.member) for found in record.globals.values()]
        if main.damage:
            scan.damaged(main.damage, place, main.machine.offset)
    if main.damage and main.may_have_missed_names():
        scan.damaged(main.damage, place, main.machine.offset)

    for sighting in sightings:
        scan.add(sighting)
    for offset, oddity in record.oddities.items():
        scan.problem(odd_use(oddity, place, offset))

    is_arguments = secrets.are_training_arguments(
        sightings, main.top, f"{scan.path}!{place.member}"
    )
    if is_arguments and any(secrets.has_token(run.blob, *extent) for extent in main.extents):
        scan.secret = Finding("secret", "it holds a Hugging Face token", member=place.member)
    return sightings


def _is_never_joblibs(run: Run, place: Place) -> bool:
    """Whether pickles lie where another loader reads them: torch, numpy, or a call in a pickle."""
    return run.expect == "pickle" or place.layers[-1:] == ("bytes",)


def _has_converted_line_ends(run: Run) -> bool:
    """Whether a text pickle's lines all end in CRLF, as git on Windows can leave them."""
    sample = run.blob.read_at(run.start, _LINE_END_SAMPLE)
    if sample.startswith(b"\x80"):
        return False
    return b"\r\n" in sample and sample.count(b"\n") == sample.count(b"\r\n")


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
    scan: Scan,
    run: Run,
    side: Reading,
    place: Place,
    in_main: list[Sighting],
    first_array: FirstArray | None,
) -> None:
    if side.damage and side.may_have_missed_names():
        scan.damaged(side.damage, place, side.machine.offset)

    has_wrong_memo = _has_wrong_memo(run, side, place, first_array)
    main_globals = {sighting.dotted for sighting in in_main}
    main_names = {sighting.name for sighting in in_main}
    nonsense = []
    for found in side.record.globals.values():
        sighting = side.record.sighting(found, place.member)
        matters = found.dotted in main_globals or bool(found.uses) or would_import(found)
        if has_wrong_memo and found.name in main_names:
            if _is_dangerous_even_so(found, main_globals):
                scan.add(sighting)
            elif matters:
                nonsense.append(sighting)
        elif matters:
            scan.add(sighting)

    odd_uses = [
        odd_use(oddity, place, offset)
        for offset, oddity in side.record.oddities.items()
        if not _is_harmless_first_byte(run, first_array, offset, oddity)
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
    run: Run, first_array: FirstArray | None, offset: int, oddity: str
) -> bool:
    """Whether an oddity is one that ordinary numbers spell at the start of joblib's first array.

    That byte is taken for an opcode, and finds the array's wrapper on top of the stack. BUILD and
    APPEND can then hand over nothing but the wrapper. OBJ calls an earlier object in the same list
    or dict, and no object that passes on the defaults can be called, but for a partial. Calling
    one of those is followed, or else makes `partial` dangerous.
    """
    if first_array is None or offset != first_array.offset:
        return False
    is_build_or_append = run.blob.read_at(offset, 1) in (b"b", b"a")
    return is_build_or_append or oddity == CALLS_AN_OBJECT


def _nested_files(scan: Scan, run: Run, readings: list[Reading], place: Place) -> Parts:
    """Yield, each once, the bytes in a run that a loader may go on to unpickle."""
    storages: dict[object, tuple[int, object]] = {}
    handed: dict[object, tuple[int, object]] = {}
    for reading in reversed(readings):  # the main reading's offsets win
        storages |= reading.record.nested_files
        handed |= reading.record.handed_bytes

    for offset, value in storages.values():
        yield from legacy.read_pickled_storage(scan, value, offset, place)
    for offset, value in handed.values():
        yield from _read_handed_bytes(scan, value, place.at_offset(offset))
    for offset in readings[0].storage_starts:
        # One `pickle.load` too many would take a legacy file's tensor data for a sixth pickle.
        yield Part(Window(run.blob, offset), place.at_offset(offset), "raw")


def _read_handed_bytes(scan: Scan, value: object, place: Place) -> Parts:
    """Yield bytes that a name outside the defaults is given, if they are a pickle with a global.

    Such a name may unpickle them, as numba's helper does.
    """
    try:
        blob = open_bytes(value)
    except Damaged:
        return  # the call that makes them fails
    with blob:
        run = Run(blob, 0, "anything", is_meant_for_loading=False)
        trial = read_run(run, "fresh-memo", scan.budget)
        if trial.limit:
            raise trial.limit
        if trial.record.globals and (trial.has_loaded_any() or trial.is_pickle()):
            yield Part(blob, place, "pickle")


# The two excuses


def _has_wrong_memo(run: Run, side: Reading, place: Place, first_array: FirstArray | None) -> bool:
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
    if side.is_legacy or _is_never_joblibs(run, place):
        return False
    return first_array is not None and first_array.holds_objects


def _is_dangerous_even_so(found: Global, main_globals: set[str]) -> bool:
    """A name that the main reading has too, perhaps in another module, counts only for danger."""
    if found.dotted in main_globals:
        return depends_on_use(found.canonical)
    return known_danger(found.canonical) is not None


def _only_joblib_would_open(place: Place) -> bool:
    """Whether a file is named for joblib, or is compressed where only joblib would notice."""
    name = place.file_name
    if sniff.suffix_of(name) in ("joblib", "jbl"):
        return True
    codec = place.layers[-1] if place.layers else None
    if codec not in sniff.CODECS or sniff.has_wrapping_suffix(name):
        return False
    # zlib is joblib's own choice. A name such as `.pgz` tells people to use `gzip.open`.
    return codec == "zlib" or sniff.has_checkpoint_suffix(name)
