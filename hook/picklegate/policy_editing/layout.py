"""Where things stand in a policy's text, and the style that it is written in.

YAML has two styles for a list or a mapping, and a policy may mix them:

    allow:                  block style: an item to a line, each after a dash
      - mymodels.Net
    deny: [os.*, sys.*]     flow style: brackets and commas

An index here is a position in the text, counted in characters, as in PyYAML's marks.
"""

import re
from collections.abc import Sequence
from typing import NamedTuple

from yaml import MappingNode, Node, ScalarNode, SequenceNode

from picklegate.core.policy import syntax
from picklegate.policy_editing import render
from picklegate.policy_editing.render import Item

LINE_END = re.compile(r"\r\n|\r|\n")

_DASH = re.compile(r"(?P<indent> *)(?P<dash_and_gap>- +)")


class Setting(NamedTuple):
    """A key of a mapping, and its value."""

    key: Node
    value: Node


class PolicyLayout:
    """The parsed form of one text. It goes out of date when that text is edited."""

    def __init__(self, text: str) -> None:
        self.text = text
        root = syntax.compose(text, "the policy")
        self.root = root if isinstance(root, MappingNode) else None
        self._settings = settings_in(self.root) if self.root else {}
        first = next(iter(self._settings.values()), None)
        self._key_column = first.key.start_mark.column if first else 0

    @property
    def is_one_flow_mapping(self) -> bool:
        """Whether the whole policy is written as `{version: 1, ...}`."""
        return self.root is not None and is_flow(self.root)

    def find(self, key: str) -> Setting | None:
        return self._settings.get(key)

    def takes_block_items(self, value: Node) -> bool:
        """Whether lines with a dash can follow: after others, or after a bare `allow:`."""
        if isinstance(value, SequenceNode):
            return not is_flow(value)
        return value.value == "" and not self.is_one_flow_mapping

    def lines_for_new_key(self, key: str, items: Sequence[Item]) -> list[str]:
        return [" " * self._key_column + f"{key}:", *self.lines_for_items(items)]

    def lines_for_items(self, items: Sequence[Item], *, like: Node | None = None) -> list[str]:
        """Block items, indented as in the list `like`, or else as in any list of the policy."""
        for example in (like, *(setting.value for setting in self._settings.values())):
            if not isinstance(example, SequenceNode) or is_flow(example):
                continue
            first_line = line_start(self.text, start_of(example.value[0]))
            dash = _DASH.match(self.text, first_line)
            if dash:
                return render.block(
                    items, dash_column=len(dash["indent"]), dash_width=len(dash["dash_and_gap"])
                )
        return render.block(items, dash_column=self._key_column + 2)


def settings_in(mapping: MappingNode) -> dict[str, Setting]:
    return {key.value: Setting(key, value) for key, value in mapping.value}


def is_flow(node: Node) -> bool:
    return bool(getattr(node, "flow_style", False))


def start_of(node: Node) -> int:
    return int(node.start_mark.index)


def end_of(node: Node) -> int:
    """Where a node's own text ends. A block's end mark runs on over the comments after it."""
    if isinstance(node, ScalarNode) or is_flow(node):
        return int(node.end_mark.index)
    return end_of_last_child(node)


def end_of_last_child(node: Node) -> int:
    if isinstance(node, MappingNode):
        return max(end_of(part) for pair in node.value for part in pair)
    return max(end_of(item) for item in node.value)


def trimmed_end_of(text: str, node: Node) -> int:
    """The same as `end_of`, without the line ends that a `|` scalar takes along."""
    return len(text[: end_of(node)].rstrip())


def line_start(text: str, index: int) -> int:
    return max(text.rfind("\n", 0, index), text.rfind("\r", 0, index)) + 1


def line_after(text: str, end: int) -> int:
    """Where the next line starts, given where a node ends."""
    if text[end - 1 : end] in "\r\n":  # a `|` scalar takes its line end along
        return end
    line_end = LINE_END.search(text, end)
    return line_end.end() if line_end else len(text)
