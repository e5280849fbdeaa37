"""What to tell people about each kind of file, beyond the entry that would let it in."""

from picklegate.convert.files import Files
from picklegate.convert.offers import Advice, Adviser
from picklegate.core.blobs import Blob, BytesBlob
from picklegate.core.records import Contents
from picklegate.results import FileResult
from picklegate.sources import NOT_OPENED


def advise(adviser: Adviser, files: Files, file: FileResult, contents: Contents) -> Advice:
    if any(finding.rule == "content-missing" for finding in file.findings):
        return Advice(("`--fetch` reads only the parts of an LFS object that hold pickles.",))
    blob: Blob
    try:
        blob = files.open(file.path)
    except NOT_OPENED:
        blob = BytesBlob(b"")  # it was read from a server, so no conversion can be tried
    with blob:
        return adviser.consult(file.path, blob, contents, file.findings)
