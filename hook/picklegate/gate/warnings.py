"""What is worth saying about a file's content, although it fails nothing."""

import re
from collections.abc import Iterator

from picklegate.core.blobs import Blob
from picklegate.core.formats.streams.pickles import LINE_ENDS
from picklegate.core.records import Contents
from picklegate.results import Notice

KEEP_LINE_ENDS = "give it `-text` in .gitattributes, and add it again as it was saved"

_LARGEST_SETTINGS = 1 << 20
_TOKEN = "it holds a Hugging Face token; revoke that if the file was shared. `convert` masks it"


def about(path: str, blob: Blob, contents: Contents) -> Iterator[Notice]:
    if contents.has_converted_line_ends and not contents.problems:
        yield Notice("line-ends", f"{LINE_ENDS}; {KEEP_LINE_ENDS}", path)
    if contents.unopened and contents.has_pickle:
        yield Notice("content-missing", f"not read: the {contents.unopened} data in it", path)
    # Secret scanners pass over binary files.
    is_settings = "training_args" in path or (contents.top or "").endswith(("Arguments", "Config"))
    if (
        is_settings
        and contents.has_pickle
        and blob.size() <= _LARGEST_SETTINGS
        and re.search(rb"(hf|api_org)_[A-Za-z0-9]{30}", blob.read_at(0, _LARGEST_SETTINGS))
    ):
        yield Notice("secret", _TOKEN, path)
