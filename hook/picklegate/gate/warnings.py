"""FORWARD"""

import posixpath
import re
from collections.abc import Iterator

from picklegate.core.formats import sniff
from picklegate.results import Notice

KEEP_LINE_ENDS = "give it `-text` in .gitattributes, and add it again as it was saved"

_LARGEST_SETTINGS = 1 << 20
_LARGEST_CONFIG = 1 << 24

_WEB_PAGE = rb"(?is)(\xef\xbb\xbf)?\s*(<!--.*-->\s*)?<(!doctype\s+html|html|head|body)\b"
# A pickle's first byte, 0x80, after a trip through UTF-8 from Latin-1, from Windows-1252, or with
# the replacement character. Its protocol follows.
_PICKLE_AS_TEXT = rb"(\xef\xbb\xbf)?(\xc2\x80|\xe2\x82\xac|\xef\xbf\xbd)[\x02-\x05]"
# A line of site-packages' .pth files: nothing, a comment, an import, or a folder.
_PATH_FILE_LINE = rb"|#.*|import[ \t].*|[\w.-]+|[^\0-\x1f<{\"]*[/\\][^\0-\x1f<{\"]*"
# Libraries give these names to torch files. Any other .bin may be raw data, which is ordinary.
_TORCH_BIN_NAMES = ("pytorch_model", "adapter_model", "training_args")
_OTHER_WEIGHTS_MAGIC = b"GGUF"


def about_unknown_format(path: str, head: bytes) -> Iterator[Notice]:
    """Warn if a file in which the readers found nothing is named like a checkpoint.

    It is often a failed download, and its owner would otherwise take silence for a pass.
    """
    if not sniff.has_checkpoint_suffix(path):
        return
    if re.match(_WEB_PAGE, head):
        what = "it is a web page; download the file itself"
    elif re.match(_PICKLE_AS_TEXT, head):
        what = "it looks like a pickle that was re-encoded as text; get the original"
    elif _is_another_known_format(path, head):
        return
    elif not head:
        what = "it is empty"
    else:
        what = "it is in no format that picklegate knows; if it should be one, get it again"
    yield Notice("unknown-format", f"it is named like a checkpoint, but {what}", path)


def _is_another_known_format(path: str, head: bytes) -> bool:
    """Tell whether a file is one of the ordinary things that share a checkpoint's suffix."""
    if sniff.is_safetensors(head, None) or head.startswith(_OTHER_WEIGHTS_MAGIC):
        return True
    name = posixpath.basename(path).lower()
    if name.endswith(".bin"):
        return not any(torch_name in name for torch_name in _TORCH_BIN_NAMES)
    if name.endswith(".pth") and head:
        return all(re.fullmatch(_PATH_FILE_LINE, line.strip()) for line in head.splitlines())
    return False
