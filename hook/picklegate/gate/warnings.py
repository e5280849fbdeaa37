"""Warnings about a file's content. None of them fails a check."""

import posixpath
import re
from collections.abc import Iterable, Iterator

from picklegate.core.blobs import Blob
from picklegate.core.formats import sniff
from picklegate.core.formats.streams.pickles import LINE_ENDS
from picklegate.core.hub_tokens import TOKEN_IN_BYTES
from picklegate.core.records import Contents
from picklegate.results import Notice
from picklegate.sources.view import NOT_OPENED, View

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


def about_contents(path: str, blob: Blob, contents: Contents) -> Iterator[Notice]:
    """Warn about a file in which the readers found something."""
    if contents.has_converted_line_ends and not contents.problems:
        yield Notice("line-ends", f"{LINE_ENDS}; {KEEP_LINE_ENDS}", path)
    if contents.unopened and contents.has_pickle:
        yield Notice("content-missing", f"not read: the {contents.unopened} data in it", path)
    if contents.has_pickle and _holds_hub_token(path, blob, contents):
        message = (
            "it holds a Hugging Face token; revoke that if the file was shared. `convert` masks it"
        )
        yield Notice("secret", message, path)


def _holds_hub_token(path: str, blob: Blob, contents: Contents) -> bool:
    """Look for a token in a small file of settings, since secret scanners skip binary files."""
    top_object = contents.top or ""
    is_settings = "training_args" in path or top_object.endswith(("Arguments", "Config"))
    if not is_settings or blob.size() > _LARGEST_SETTINGS:
        return False
    return bool(re.search(TOKEN_IN_BYTES, blob.read_at(0, _LARGEST_SETTINGS)))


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


def about_remote_code(view: View, paths: Iterable[str]) -> Iterator[Notice]:
    """Warn, once for each folder, where a config tells transformers to import Python files."""
    warned_folders = set()
    # Tokenizers and processors have configs of their own, such as tokenizer_config.json.
    configs = [path for path in paths if path.endswith("config.json")]
    for path in sorted(configs, key=len):
        folder = posixpath.dirname(path)
        if folder not in warned_folders and _has_auto_map(view, path):
            warned_folders.add(folder)
            message = (
                "its `auto_map` names Python code that `trust_remote_code=True` would run;"
                " this folder's Python is not checked, so read it first"
            )
            yield Notice("remote-code", message, path)


def _has_auto_map(view: View, path: str) -> bool:
    import json

    try:
        with view.open(path) as blob:
            config = json.loads(blob.read_at(0, _LARGEST_CONFIG))
    except (*NOT_OPENED, ValueError, RecursionError):
        return False
    return isinstance(config, dict) and bool(config.get("auto_map"))
