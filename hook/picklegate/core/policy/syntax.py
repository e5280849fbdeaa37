"""From a policy file's bytes to YAML nodes, with errors in terms of what the user typed.

The YAML is only composed into nodes, and never constructed into objects. So no tag can run code,
each value keeps its line, and `no` or `2030-06-30` is still the text that was written.
"""

from json import detect_encoding

import yaml

from picklegate.core.errors import UserError

# What to do about an error of PyYAML's, by a phrase in its message. The first that fits is used.
_HINTS = {
    "character '\\t'": "YAML does not allow tabs here; indent with spaces",
    "character '`'": "remove the Markdown code fence, or put quotes around the value",
    "alias": 'a value that starts with `*` needs quotes, as in "*.pt"',
    "double-quoted scalar found unknown escape": "write `/`, not a backslash, in paths",
    "escape sequence": "write `/`, not a backslash, in paths",
    "single document": "keep one YAML document, without a second `---`",
    "mapping values": "check the indentation, and put quotes around a value that has `: ` in it",
}


def decode(data: bytes, source: str) -> str:
    """The text of a file in UTF-8, UTF-16 or UTF-32, which YAML tells apart as JSON does."""
    try:
        return data.decode(detect_encoding(data))
    except UnicodeDecodeError as error:
        line = data[: error.start].count(b"\n") + 1
        raise UserError(
            f"{source}:{line}: the file is not valid {error.encoding.upper()}; save it as UTF-8"
        ) from None


def compose(text: str, source: str) -> yaml.Node | None:
    """The root node, or None for a file with nothing but comments."""
    try:
        root: yaml.Node | None = yaml.compose(text, yaml.SafeLoader)
    except yaml.MarkedYAMLError as error:
        mark = error.problem_mark or error.context_mark
        line = mark.line + 1 if mark else 1
        cause = " ".join(part for part in (error.context, error.problem) if part)
        raise UserError(f"{source}:{line}: not valid YAML: {cause}; {_hint(cause, text)}") from None
    except yaml.reader.ReaderError as error:
        line = text[: error.position].count("\n") + 1
        raise UserError(
            f"{source}:{line}: the file has a control character; remove it and save it as UTF-8"
        ) from None
    except (RecursionError, ValueError):
        raise UserError(f"{source}:1: not a policy: it is nested too deeply or malformed") from None
    if root is None or is_empty(root):
        return None
    return root


def _hint(cause: str, text: str) -> str:
    # These come with text pasted from a web page, look like spaces, and cause errors of any kind.
    if "\xa0" in text:
        return "the file has non-breaking spaces; replace them with plain ones"
    for phrase, hint in _HINTS.items():
        if phrase in cause:
            return hint
    return "check indentation and quotes"


def is_empty(node: yaml.Node) -> bool:
    """Whether a value was left out, or written as `null` or `~`."""
    return node.tag == "tag:yaml.org,2002:null"


def items(node: yaml.Node | None) -> list[yaml.Node]:
    """A list's items. An empty value is an empty list, and a lone value a list of one."""
    if node is None or is_empty(node):
        return []
    if isinstance(node, yaml.SequenceNode):
        return list(node.value)
    return [node]


def line_of(node: yaml.Node) -> int:
    """The line on which a node starts, counting from 1."""
    return int(node.start_mark.line) + 1
