"""Records that follow one another in a file.

One open file can take several `pickle.dump`, `np.save` and `torch.save` calls in turn, and gives
the objects back in turn. So where an array or a run of pickles ends, another record may start:

    npy header | raw numbers | npy header | pickle | zip
"""

from picklegate.core.blobs import Blob, Window
from picklegate.core.formats import sniff
from picklegate.core.formats.containers import compression, zipdir
from picklegate.core.formats.scan import Expect, Place, Scan
from picklegate.core.formats.streams.pickles import read_pickles

_LONGEST_MAGIC = 16
_SHELVE_BLOCK = 512


def read_sequence(scan: Scan, blob: Blob, place: Place, expect: Expect) -> None:
    """Read each record from the first byte on. `expect` holds for the first one alone."""
    position = _read_record(scan, blob, 0, place, expect)
    while position is not None:
        head = blob.read_at(position, _LONGEST_MAGIC)
        if _starts_container(head):
            scan.read(Window(blob, position), place.at_offset(position))
            return
        position = _read_record(scan, blob, position, place, "anything")


def _starts_container(head: bytes) -> bool:
    return head.startswith(zipdir.MAGIC) or compression.codec_of(head) is not None


def _read_record(scan: Scan, blob: Blob, start: int, place: Place, expect: Expect) -> int | None:
    """Read an array or a run of pickles. Returns where the next record may be, if anywhere."""
    if blob.read_at(start, len(sniff.NPY_MAGIC)) != sniff.NPY_MAGIC:
        return _read_run(scan, blob, start, place, expect)

    from picklegate.core.formats.containers.npy import read_header

    scan.found_container("npy")
    header = read_header(blob, start, scan.budget)
    if header.data_size is None:
        return _read_run(scan, blob, header.data_offset, place.inside("npy"), "pickle")
    return header.data_offset + header.data_size


def _read_run(scan: Scan, blob: Blob, start: int, place: Place, expect: Expect) -> int | None:
    pickles_before = scan.pickles_found
    end = read_pickles(scan, blob, start, place, expect)
    if end == start:
        return None

    # The standard library's `shelve` pads each pickle with zeros to a whole block.
    padding = -end % _SHELVE_BLOCK
    were_pickles = scan.pickles_found > pickles_before
    if were_pickles and padding and blob.read_at(end, padding) == bytes(padding):
        return end + padding

    # What follows the run has been tried as a pickle already.
    head = blob.read_at(end, _LONGEST_MAGIC)
    if head.startswith(sniff.NPY_MAGIC) or _starts_container(head):
        return end
    return None
