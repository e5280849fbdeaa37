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
from picklegate.core.formats.streams.reading import Run

_LONGEST_MAGIC = 16
_SHELVE_BLOCK = 512


def read_sequence(scan: Scan, blob: Blob, head: bytes, place: Place, expect: Expect) -> None:
    """Read each record from the first byte on. `expect` holds for the first one alone."""
    run = Run(blob, 0, expect, sniff.is_meant_for_loading(head, place.file_name))
    while True:
        if head.startswith(sniff.NPY_MAGIC):
            position = _read_array(scan, run, place)
        else:
            position = _read_run(scan, run, place)
        if position is None:
            return
        head = blob.read_at(position, _LONGEST_MAGIC)
        if _starts_container(head):
            scan.read(Window(blob, position), place.at_offset(position))
            return
        run = run._replace(start=position, expect="anything")


def _starts_container(head: bytes) -> bool:
    return head.startswith(zipdir.MAGIC) or compression.codec_of(head) is not None


def _read_array(scan: Scan, run: Run, place: Place) -> int | None:
    """Read an npy record. Returns where the next record may be, if anywhere."""
    from picklegate.core.formats.containers.npy import read_header

    scan.found_container("npy")
    header = read_header(run.blob, run.start, scan.budget)
    if header.data_size is not None:
        return header.data_offset + header.data_size
    objects = run._replace(start=header.data_offset, expect="pickle")
    return _read_run(scan, objects, place.inside("npy"))


def _read_run(scan: Scan, run: Run, place: Place) -> int | None:
    """Read a run of pickles. Returns where the next record may be, if anywhere."""
    pickles_before = scan.pickles_found
    end = read_pickles(scan, run, place)
    if end == run.start:
        return None

    # The standard library's `shelve` pads each pickle with zeros to a whole block.
    padding = -end % _SHELVE_BLOCK
    following = run.blob.read_at(end, max(padding, _LONGEST_MAGIC))
    were_pickles = scan.pickles_found > pickles_before
    if were_pickles and padding and following.startswith(bytes(padding)):
        return end + padding

    # What follows the run has been tried as a pickle already.
    if following.startswith(sniff.NPY_MAGIC) or _starts_container(following):
        return end
    return None
