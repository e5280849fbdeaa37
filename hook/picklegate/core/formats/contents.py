"""Find the pickles in a file, wherever they are, and list the globals that they name.

Contract: `read_contents` never raises over a file's bytes. Whatever it could not read is among
the result's `problems`, beside the globals that it met before that.

A file is read in layers. Each layer is tried as every container whose magic number it has, and as
pickles too, because the same bytes can be both: a tar starts with a member's name, and that name
can be a pickle. A container hands each of its parts to `Scan.read`, which comes back here.

    model.tar.gz                  gzip
      (decompressed)              tar
        run/model.pt              zip, in torch's layout
          archive/data.pkl        pickles: names `torch._utils._rebuild_tensor_v2`
          archive/data/0          tensor data, left unread
"""

from picklegate.core.blobs import Blob
from picklegate.core.budget import Budget
from picklegate.core.errors import Damaged, LimitExceeded
from picklegate.core.formats import sniff
from picklegate.core.formats.containers import compression, torchscript, zipdir
from picklegate.core.formats.containers.zips import read_zip
from picklegate.core.formats.scan import Expect, Observer, Place, Scan
from picklegate.core.formats.sequence import read_sequence
from picklegate.core.records import Contents, Limits

_DEFAULT_LIMITS = Limits()
# Bytes that decompress this far were compressed on purpose.
_PROOF_OF_COMPRESSION = 512


def read_contents(
    blob: Blob,
    limits: Limits = _DEFAULT_LIMITS,
    *,
    path: str = "",
    observer: Observer | None = None,
) -> Contents:
    """Read a file. Its path can only cause more of it to be read."""
    scan = Scan(Budget(limits, blob.size()), _read_layer, observer)
    whole_file = Place(file_name=path)
    try:
        scan.read(blob, whole_file)
        if sniff.is_named_zip(path) and _has_zip_behind_other_bytes(blob):
            read_zip(scan, blob, whole_file)
    except Damaged as damage:
        scan.damaged(damage, scan.place)
    except LimitExceeded as error:
        scan.unreadable(str(error), scan.place)
    except (MemoryError, RecursionError):
        scan.unreadable("reading it is past this machine's memory limit", scan.place)
    except ImportError as error:
        scan.unreadable(f"this Python has no `{error.name}` module to read it with", scan.place)
    if scan.is_torchscript and not torchscript.names_own_class(scan.sightings()):
        scan.problem("embedded-code", torchscript.NO_CLASS, whole_file)
    return scan.contents()


def _has_zip_behind_other_bytes(blob: Blob) -> bool:
    """A self-extracting archive is one: `zipfile` finds it from its end, whatever comes first."""
    starts_as_zip = blob.read_at(0, 4) in zipdir.MAGIC
    return not starts_as_zip and zipdir.has_end_record(blob)


def _read_layer(scan: Scan, blob: Blob, place: Place, expect: Expect) -> None:
    """Read a blob as everything that it could be. Damage in one reading does not stop the next."""
    head = blob.read_at(0, sniff.HEAD_SIZE)
    if expect != "pickle" and not sniff.may_hold_pickle(head, place.file_name):
        return
    if expect == "anything" and scan.unopened is None:
        scan.unopened = sniff.unopened_format(head)

    if head.startswith(zipdir.MAGIC):
        with scan.noting_damage(place):
            read_zip(scan, blob, place)

    if sniff.is_tar(head):
        from picklegate.core.formats.containers.tars import read_tar

        with scan.noting_damage(place):
            read_tar(scan, blob, place)

    codec = compression.codec_of(head)
    if codec:
        with scan.noting_damage(place):
            _read_compressed(scan, blob, codec, place, expect)
    elif expect != "raw" and _may_be_unusual_lzma(blob, head):
        with scan.noting_damage(place):
            _read_unusual_lzma(scan, blob, place)

    if expect == "anything" and sniff.is_safetensors(head, blob.known_size):
        expect = "raw"
    with scan.noting_damage(place):
        read_sequence(scan, blob, head, place, expect)


def _read_compressed(scan: Scan, blob: Blob, codec: str, place: Place, expect: Expect) -> None:
    """Read what a stream decompresses to. Its damage counts unless the magic number was chance."""
    magic_is_proof = expect != "raw" and codec not in compression.WEAK_MAGIC
    pickles_before = scan.pickles_found
    with compression.inflate(blob, codec, scan.budget) as inflated:
        is_compressed = magic_is_proof or inflated.reaches(_PROOF_OF_COMPRESSION)
        if is_compressed:
            scan.found_container(codec)
        scan.read(inflated, place.inside(codec))
        holds_pickle = scan.pickles_found > pickles_before
        if inflated.damage and (is_compressed or holds_pickle):
            raise Damaged(inflated.damage)


def _may_be_unusual_lzma(blob: Blob, head: bytes) -> bool:
    if not compression.ANY_LZMA.match(head) or head.startswith(zipdir.MAGIC):
        return False
    # Zeros are empty lzma streams, and in decompressed bytes there may be no end to them.
    starts_with_zeros = not any(head[: compression.EMPTY_LZMA_STREAM])
    return bool(blob.known_size) or not starts_with_zeros


def _read_unusual_lzma(scan: Scan, blob: Blob, place: Place) -> None:
    """Many files of numbers start as lzma could, so only a pickle inside makes this one lzma."""
    pickles_before = scan.pickles_found
    with compression.inflate(blob, "lzma", scan.budget) as inflated:
        scan.read(inflated, place.inside("lzma"), "raw")
        if inflated.damage and scan.pickles_found > pickles_before:
            raise Damaged(inflated.damage)
