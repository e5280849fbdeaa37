"""Find the pickles in a file, wherever they are, and list the globals that they name."""

from picklegate.core.blobs import Blob, Window
from picklegate.core.budget import Budget
from picklegate.core.errors import Damaged, LimitExceeded
from picklegate.core.formats import sniff
from picklegate.core.formats.containers import compression, torchscript, zipdir
from picklegate.core.formats.containers.zips import read_zip
from picklegate.core.formats.scan import Expect, Observer, Place, Scan
from picklegate.core.formats.streams.pickles import read_pickles
from picklegate.core.records import Contents, Limits

_DEFAULT_LIMITS = Limits()


def read_contents(
    blob: Blob,
    limits: Limits = _DEFAULT_LIMITS,
    *,
    path: str = "",
    observer: Observer | None = None,
) -> Contents:
    """Read a file. Its path can only cause more of it to be read."""
    scan = Scan(Budget(limits, blob.size()), _read_layer, observer)
    try:
        scan.read(blob, Place(file_name=path))
        starts_as_zip = not sniff.is_named_zip(path) or blob.read_at(0, 4) in zipdir.MAGIC
        if not starts_as_zip and zipdir.find_archive(blob, blob.size()):
            read_zip(scan, blob, Place(file_name=path))
    except Damaged as damage:
        scan.damaged(damage, scan.place)
    except LimitExceeded as error:
        scan.unreadable(str(error), scan.place)
    except (MemoryError, RecursionError):
        scan.unreadable("reading it is past this machine's memory limit", scan.place)
    except ImportError as error:
        scan.unreadable(f"this Python has no `{error.name}` module to read it with", scan.place)
    if scan.is_torchscript and not torchscript.names_own_class(scan.contents().sightings):
        scan.problem("embedded-code", torchscript.NO_CLASS, Place())
    return scan.contents()


def _read_layer(scan: Scan, blob: Blob, place: Place, expect: Expect) -> None:
    """Read a blob as each container that its magic suggests, and as pickles: it can be both."""
    head = blob.read_at(0, sniff.HEAD_SIZE)
    if expect != "pickle" and not sniff.may_hold_pickle(head):
        return
    if expect == "anything":
        scan.unopened = scan.unopened or sniff.unopened_format(head)
    for read in (_read_as_zip, _read_as_tar, _read_as_compressed, _read_as_sequence):
        try:
            read(scan, blob, head, place, expect)
        except Damaged as damage:
            scan.damaged(damage, place)


def _read_as_zip(scan: Scan, blob: Blob, head: bytes, place: Place, expect: Expect) -> None:
    if head.startswith(zipdir.MAGIC):
        read_zip(scan, blob, place)


def _read_as_tar(scan: Scan, blob: Blob, head: bytes, place: Place, expect: Expect) -> None:
    if sniff.is_tar(head):
        from picklegate.core.formats.containers.tars import read_tar

        read_tar(scan, blob, place)


def _read_as_compressed(scan: Scan, blob: Blob, head: bytes, place: Place, expect: Expect) -> None:
    codec, before = compression.codec_of(head), scan.pickles
    if codec is None:
        # Many files start as lzma could. In decompressed bytes there may be no end to the zeros.
        may_be_lzma = compression.ANY_LZMA.match(head) and (blob.known_size or any(head[:18]))
        if may_be_lzma and expect != "raw" and not head.startswith(zipdir.MAGIC):
            with compression.inflate(blob, "lzma", scan.budget) as inflated:
                scan.read(inflated, place.inside("lzma"), "raw")
                if inflated.damage and scan.pickles > before:
                    raise Damaged(inflated.damage)
        return
    with compression.inflate(blob, codec, scan.budget) as inflated:
        is_compressed = (expect != "raw" and codec not in compression.WEAK) or inflated.reaches(512)
        if is_compressed:
            scan.found_container(codec)
        scan.read(inflated, place.inside(codec))
        if inflated.damage and (is_compressed or scan.pickles > before):
            raise Damaged(inflated.damage)


def _read_as_sequence(scan: Scan, blob: Blob, head: bytes, place: Place, expect: Expect) -> None:
    """One open file can take several `pickle.dump`, `np.save` and `torch.save` calls in turn."""
    if expect == "anything" and sniff.is_safetensors(head, blob.known_size):
        expect = "raw"
    position = 0
    while True:
        inside, due = place, expect if position == 0 else "anything"
        if head.startswith(sniff.NPY_MAGIC):
            from picklegate.core.formats.containers.npy import read_header

            scan.found_container("npy")
            header = read_header(blob, position, scan.budget)
            position, inside = header.data_offset + (header.data_size or 0), place.inside("npy")
            due = "pickle"
            head = blob.read_at(position, 16)
            if header.data_size is not None:
                continue
        elif position and (head.startswith(zipdir.MAGIC) or compression.codec_of(head)):
            scan.read(Window(blob, position), place.inside("bytes", f"bytes@{position}"))
            return
        before = scan.pickles
        end = read_pickles(scan, blob, position, inside, due)
        if end == position:
            return
        # The standard library's `shelve` pads each pickle to 512 bytes.
        padding = -end % 512
        is_padded = scan.pickles > before and blob.read_at(end, padding) == bytes(padding)
        position = end + padding * is_padded
        head = blob.read_at(position, 16)
        is_other_format = head.startswith(sniff.MAGICS) or compression.codec_of(head)
        if not head or not (is_other_format or position > end):
            return
