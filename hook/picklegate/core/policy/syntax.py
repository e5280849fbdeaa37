"""From a policy file's bytes to YAML nodes, with errors in terms of what the user typed."""

from json import detect_encoding

import yaml

from picklegate.core.errors import UserError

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
    try:
        return data.decode(detect_encoding(data))  # JSON's rule is YAML's too
    except UnicodeDecodeError as error:
        line = data[: error.start].count(b"\n") + 1
        raise UserError(
            f"{source}:{line}: the file is not valid {error.encoding.upper()}; save it as UTF-8"
        ) from None


def compose(text: str, source: str) -> yaml.Node | None:
    try:
        root: yaml.Node | None = yaml.compose(text, yaml.SafeLoader)
    except yaml.MarkedYAMLError as error:
        mark = error.problem_mark or error.context_mark
        line = mark.line + 1 if mark else 1
        cause = " ".join(filter(None, (error.context, error.problem)))
        hint = next((hint for sign, hint in _HINTS.items() if sign in cause), None)
        if "\xa0" in text:
            hint = "the file has non-breaking spaces; replace them with plain ones"
        raise UserError(
            f"{source}:{line}: not valid YAML: {cause}; {hint or 'check indentation and quotes'}"
        ) from None
    except yaml.reader.ReaderError as error:
        line = text[: error.position].count("\n") + 1
        raise UserError(
            f"{source}:{line}: the file has a control character; remove it and save it as UTF-8"
        ) from None
    except (RecursionError, ValueError):
        raise UserError(f"{source}:1: not a policy: it is nested too deeply or malformed") from None
    return None if root is None or is_empty(root) else root


def is_empty(node: yaml.Node) -> bool:
    return node.tag == "tag:yaml.org,2002:null"


def items(node: yaml.Node | None) -> list[yaml.Node]:
    """A list's items. An empty key is an empty list, and a lone value a list of one."""
    if node is None or is_empty(node):
        return []
    return list(node.value) if isinstance(node, yaml.SequenceNode) else [node]
