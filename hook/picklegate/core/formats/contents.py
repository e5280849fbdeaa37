"""Find the pickles in a file, wherever they are, and list the globals that they name.

Contract: `read_contents` never raises over a file's bytes. Whatever it could not read is among
the result's `problems`, or in its `not_read`, beside the globals that it met before that.

A file is read in layers. Each layer is tried as every container whose magic number it has, and as
pickles too, because the same bytes can be both: a tar starts with a member's name, and that name
can be a pickle. A reader yields the parts that it finds inside, and each is read in the same way.

    model.tar.gz                  compression.py
      (decompressed)              tars.py
        run/model.pt              zips.py
          archive/data.pkl        streams.py: names `torch._utils._rebuild_tensor_v2`
          archive/data/0          tensor data, left unread

To add a container format, write a reader like `tars.read_tar`, and add it to `sniff.readers`.
"""

from contextlib import closing

from picklegate.core.blobs import Blob
from picklegate.core.budget import Budget
from picklegate.core.errors import Damaged, LimitExceeded
from picklegate.core.formats import sniff
from picklegate.core.formats.scan import OnPickle, OnTorchFile, Part, Place, Scan
from picklegate.core.records import Contents, Limits

_DEFAULT_LIMITS = Limits()
_UNKNOWN = "it is in no format that picklegate knows"


def read_contents(
    blob: Blob,
    limits: Limits = _DEFAULT_LIMITS,
    *,
    path: str = "",
    observer: OnPickle | None = None,
    on_torch_file: OnTorchFile | None = None,
) -> Contents:
    """Read a file. Its path says which loaders it is likely to meet."""
    scan = Scan(path, Budget(limits, blob.size()), observer, on_torch_file)
    try:
        _read(scan, Part(blob, Place(file_name=path), is_file=True))
    except Damaged as damage:
        scan.damaged(damage, scan.place)
    except LimitExceeded as error:
        scan.unreadable(str(error), scan.place)
    except (MemoryError, RecursionError):
        scan.unreadable("reading it is past this machine's memory limit", scan.place)
    except ImportError as error:
        scan.unreadable(f"this Python has no `{error.name}` module to read it with", scan.place)
    return scan.finish()


def _read(scan: Scan, part: Part) -> None:
    """Read some bytes as everything that they could be, and then all that lies inside them."""
    if len(part.place.layers) > scan.budget.limits.depth:
        scan.unreadable(scan.budget.too_deep(), part.place)
        return
    scan.place = part.place
    head = part.blob.read_at(0, sniff.HEAD_SIZE)
    must_load = part.expect == "pickle"
    if not must_load and not sniff.may_hold_pickle(head, part.place.file_name):
        return
    recognised_before = scan.recognised

    unopened = sniff.unopened_format(head)
    if unopened and part.expect == "anything":
        scan.not_read(f"{unopened} files are not opened", part.place)

    for reader in sniff.readers(head, part.place.file_name, must_load=must_load):
        # Damage in one reading does not stop the next.
        with scan.noting_damage(part.place), closing(reader(scan, part)) as inner_parts:
            for inner in inner_parts:
                _read(scan, inner)

    if not part.is_file or part.expect != "anything":
        return
    if _has_zip_at_the_end(part, head, is_recognised=scan.recognised > recognised_before):
        from picklegate.core.formats.zips import read_zip

        with scan.noting_damage(part.place), closing(read_zip(scan, part)) as members:
            for member in members:
                _read(scan, member)
    if scan.recognised == recognised_before:
        _note_unknown_format(scan, part, head)


def _has_zip_at_the_end(file: Part, head: bytes, *, is_recognised: bool) -> bool:
    """`zipfile` finds a zip from its end, whatever comes first, as in a self-extracting archive."""
    suffix = sniff.suffix_of(file.place.file_name)
    if suffix not in sniff.SUFFIXES_THAT_MAY_END_IN_ZIP or head.startswith(sniff.ZIP_MAGIC):
        return False
    if file.place.layers and head.startswith(sniff.NPY_MAGIC):
        return False  # the end of each array in an npz would cost decompressing all of them

    from picklegate.core.formats.zipdir import has_directory

    # A pickle can hold a zip's bytes as a value, and then its STOP follows them.
    return has_directory(file.blob, must_end_the_blob=is_recognised and suffix != "zip")


def _note_unknown_format(scan: Scan, file: Part, head: bytes) -> None:
    """Nothing was found in a file. That clears it, unless it should have held something."""
    name = file.place.file_name
    must_be_checkpoint = sniff.is_name_of_checkpoints_only(name)
    is_member = bool(file.place.layers)
    if is_member and not must_be_checkpoint:
        return  # every spreadsheet has a member that ends in `.bin`
    if sniff.is_other_format(head, name):
        return

    damage = None
    codec = sniff.codec_of(head)
    if codec and not sniff.is_text(head):
        from picklegate.core.formats.compression import damage_in

        damage = damage_in(file.blob, codec, scan.budget, to_the_end=must_be_checkpoint)

    if damage and must_be_checkpoint:
        scan.unreadable(damage, file.place)
    elif damage:
        scan.not_read(damage, file.place)
    elif sniff.has_checkpoint_suffix(name):
        what = sniff.mishap(head)
        if what is None and must_be_checkpoint and codec is None:
            what = f"{_UNKNOWN}; if it should be one, get it again" if head else "it is empty"
        if what and not is_member:
            scan.is_misnamed = True
        scan.not_read(f"it is named like a checkpoint, but {what or _UNKNOWN}", file.place)
