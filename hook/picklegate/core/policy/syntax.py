"""From a policy file's bytes to YAML nodes, with errors in terms of what the user typed.

The YAML is only composed into nodes, and never constructed into objects. So no tag can run code,
each value keeps its line, and `no` or `2030-06-30` is still the text that was written.

PyYAML does all the parsing. But `import yaml` takes longer than checking a small checkpoint does,
most of it in regular expressions and in parts that build or write objects. So only its scanner,
parser and composer are imported, as submodules of this one, which leaves `yaml` itself untouched.
"""

from importlib.machinery import PathFinder
from typing import TYPE_CHECKING

from picklegate.core.errors import UserError

if TYPE_CHECKING:
    from yaml.composer import Composer
    from yaml.error import Mark, MarkedYAMLError
    from yaml.nodes import MappingNode, Node, ScalarNode, SequenceNode
    from yaml.parser import Parser
    from yaml.scanner import Scanner
else:
    __path__ = PathFinder.find_spec("yaml").submodule_search_locations
    from picklegate.core.policy.syntax.composer import Composer
    from picklegate.core.policy.syntax.error import Mark, MarkedYAMLError
    from picklegate.core.policy.syntax.nodes import MappingNode, Node, ScalarNode, SequenceNode
    from picklegate.core.policy.syntax.parser import Parser
    from picklegate.core.policy.syntax.scanner import Scanner

# Use these node classes. Those of `yaml` are other objects.
__all__ = ["MappingNode", "Node", "ScalarNode", "SequenceNode"]

_NULL = "tag:yaml.org,2002:null"
_SPELLINGS_OF_NULL = ("", "~", "null", "Null", "NULL")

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


def encoding_of(data: bytes) -> str:
    """UTF-8, UTF-16 or UTF-32, which YAML tells apart as JSON does."""
    if data.isascii() and b"\0" not in data:
        return "utf-8"  # The usual policy does not wait for `json` to be imported.
    from json import detect_encoding

    return detect_encoding(data)


def decode(data: bytes, source: str) -> str:
    try:
        return data.decode(encoding_of(data))
    except UnicodeDecodeError as error:
        line = data[: error.start].count(b"\n") + 1
        raise UserError(
            f"{source}:{line}: the file is not valid {error.encoding.upper()}; save it as UTF-8"
        ) from None


def compose(text: str, source: str) -> Node | None:
    """The root node, or None for a file with nothing but comments."""
    control_characters = [text.index(each) for each in set(text) if _is_control(each)]
    if control_characters:
        line = text[: min(control_characters)].count("\n") + 1
        raise UserError(
            f"{source}:{line}: the file has a control character; remove it and save it as UTF-8"
        )
    try:
        root = _Loader(text).get_single_node()
    except MarkedYAMLError as error:
        mark = error.problem_mark or error.context_mark
        line = mark.line + 1 if mark else 1
        cause = " ".join(part for part in (error.context, error.problem) if part)
        raise UserError(f"{source}:{line}: not valid YAML: {cause}; {_hint(cause, text)}") from None
    except (RecursionError, ValueError):
        raise UserError(f"{source}:1: not a policy: it is nested too deeply or malformed") from None
    if root is None or is_empty(root):
        return None
    return root


def _is_control(character: str) -> bool:
    """Whether YAML forbids a character. The scanner would take a NUL for the end of the text."""
    if character in "\t\n\r\x85":
        return False
    return character < " " or "\x7f" <= character <= "\x9f" or character in "\ufffe\uffff"


class _Loader(Scanner, Parser, Composer):
    """PyYAML's stages, with what they ask of its `Reader` and its `Resolver`."""

    encoding = None

    def __init__(self, text: str) -> None:
        self._text = text + "\0"
        self.index = 0
        self.line = 0
        self.column = 0
        Scanner.__init__(self)
        Parser.__init__(self)
        Composer.__init__(self)

    def peek(self, ahead: int = 0) -> str:
        return self._text[self.index + ahead]

    def prefix(self, length: int = 1) -> str:
        return self._text[self.index : self.index + length]

    def forward(self, length: int = 1) -> None:
        for character in self.prefix(length):
            self.index += 1
            if character in "\n\x85\u2028\u2029" or (character == "\r" and self.peek() != "\n"):
                self.line += 1
                self.column = 0
            elif character != "\ufeff":
                self.column += 1

    def get_mark(self) -> Mark:
        return Mark("", self.index, self.line, self.column, None, 0)

    def resolve(self, kind: type[Node], value: str | None, implicit: tuple[bool, bool]) -> str:
        """The tag of a node that has none. Only null matters, since every other value is text."""
        has_no_quotes = kind is ScalarNode and implicit[0]
        return _NULL if has_no_quotes and value in _SPELLINGS_OF_NULL else ""

    def descend_resolver(self, parent: Node | None, index: object) -> None:
        """No tag depends on where a node lies."""

    def ascend_resolver(self) -> None:
        pass


def _hint(cause: str, text: str) -> str:
    # These come with text pasted from a web page, look like spaces, and cause errors of any kind.
    if "\xa0" in text:
        return "the file has non-breaking spaces; replace them with plain ones"
    for phrase, hint in _HINTS.items():
        if phrase in cause:
            return hint
    return "check indentation and quotes"


def is_empty(node: Node) -> bool:
    """Whether a value was left out, or written as `null` or `~`."""
    return node.tag == _NULL


def items(node: Node | None) -> list[Node]:
    """A list's items. An empty value is an empty list, and a lone value a list of one."""
    if node is None or is_empty(node):
        return []
    if isinstance(node, SequenceNode):
        return list(node.value)
    return [node]


def line_of(node: Node) -> int:
    """The line on which a node starts, counting from 1."""
    return int(node.start_mark.line) + 1
