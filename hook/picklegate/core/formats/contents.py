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

import re
from contextlib import closing

from picklegate.core.blobs import Blob
from picklegate.core.budget import Budget
from picklegate.core.errors import Damaged, LimitExceeded
from picklegate.core.formats import sniff
from picklegate.core.formats.scan import OnPickle, OnTorchFile, Part, Place, Scan
from picklegate.core.records import Contents, Limits

_DEFAULT_LIMITS = Limits()
_UNKNOWN = "it is in no format that picklegate knows"
# GGUF, and `._model.pt`, in which macOS keeps a file's attributes.
_OTHER_MAGICS = (b"GGUF", b"\0\x05\x16\x07")
_NOT_IN_TEXT = "[\0-\x08\x0e-\x1f\N{REPLACEMENT CHARACTER}]"
_WEB_PAGE = rb"(?is)(\xef\xbb\xbf)?\s*(<!--.*-->\s*)?<(!doctype\s+html|html|head|body)\b"
# A pickle's first byte, 0x80, after a trip through UTF-8 from Latin-1, from Windows-1252, or with
# the replacement character. Its protocol follows.
_PICKLE_AS_TEXT = rb"(\xef\xbb\xbf)?(\xc2\x80|\xe2\x82\xac|\xef\xbf\xbd)[\x02-\x05]"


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

    if part.expect != "anything":
        return
    if _ends_in_zip(part, head, is_recognised=scan.recognised > recognised_before):
        from picklegate.core.formats.zips import read_zip

        with scan.noting_damage(part.place), closing(read_zip(scan, part)) as members:
            for member in members:
                _read(scan, member)
    if part.is_file and scan.recognised == recognised_before:
        _note_unknown_format(scan, part, head)


def _ends_in_zip(part: Part, head: bytes, *, is_recognised: bool) -> bool:
    """`zipfile` finds a zip from its end, whatever comes first, as in a self-extracting archive."""
    name = part.place.file_name
    suffix = sniff.suffix_of(name)
    if suffix not in sniff.SUFFIXES_THAT_MAY_END_IN_ZIP or head.startswith(sniff.ZIP_MAGIC):
        return False
    if part.place.member and suffix == "npy" and head.startswith(sniff.NPY_MAGIC):
        return False  # the end of each array in an npz would cost decompressing all of them
    # The end of decompressed bytes costs a whole pass, which only a missing checkpoint is worth.
    lacks_checkpoint = sniff.is_name_of_checkpoints_only(name) and not is_recognised
    if not (part.is_file or lacks_checkpoint or suffix == "zip"):
        return False

    from picklegate.core.formats.zipdir import has_directory

    # A pickle can hold a zip's bytes as a value, and then its STOP follows them.
    return has_directory(part.blob, must_end_the_blob=is_recognised and suffix != "zip")


def _note_unknown_format(scan: Scan, file: Part, head: bytes) -> None:
    """Nothing was found in a file. That clears it, unless it should have held something."""
    name = file.place.file_name
    must_be_checkpoint = sniff.is_name_of_checkpoints_only(name)
    is_member = bool(file.place.layers)
    if is_member and not must_be_checkpoint:
        return  # every spreadsheet has a member that ends in `.bin`
    is_other_format = head.startswith(_OTHER_MAGICS) or sniff.is_safetensors(head, None)
    if is_other_format or sniff.is_pythons_pth(head, name):
        return

    # A stream with a weak magic number was given the benefit of the doubt, if it broke at once.
    damage = None
    codec = sniff.codec_of(head)
    text = head.decode("utf-8", "replace")[:-1]  # the last character may be cut in two
    if codec and re.search(_NOT_IN_TEXT, text):
        from picklegate.core.formats.compression import PROOF_OF_COMPRESSION, inflate

        with inflate(file.blob, codec, scan.budget) as inflated:
            inflated.reaches(PROOF_OF_COMPRESSION)
            damage = inflated.damage

    if damage and must_be_checkpoint:
        scan.unreadable(damage, file.place)
    elif damage:
        scan.not_read(damage, file.place)
    elif sniff.has_checkpoint_suffix(name):
        what = _UNKNOWN
        if re.match(_WEB_PAGE, head):
            what = "it is a web page; download the file itself"
        elif re.match(_PICKLE_AS_TEXT, head):
            what = "it looks like a pickle that was re-encoded as text; get the original"
        elif must_be_checkpoint and codec is None:
            what = f"{_UNKNOWN}; if it should be one, get it again" if head else "it is empty"
        scan.is_misnamed = what != _UNKNOWN and not is_member
        scan.not_read(f"it is named like a checkpoint, but {what}", file.place)
