"""Changing a policy's text in place, so that its comments, order, indentation and line ends stay.

Each function takes the whole text and returns it edited. YAML allows more than is handled here,
such as anchors, so `PolicyFile` parses every result and keeps it only if it means what it should.

YAML has two styles for a list or a mapping, and a policy may mix them:

    allow:                  block style: an item to a line, each after a dash
      - mymodels.Net
    deny: [os.*, sys.*]     flow style: brackets and commas

An index here is a position in the text, counted in characters, as in PyYAML's marks. Where there
are several edits they are made from the end of the text backwards. The positions of the nodes that
are still to be edited then stay right.
"""

import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import NamedTuple

from picklegate.core.policy import syntax
from picklegate.core.policy.model import Entry, Trust
from picklegate.core.policy.syntax import MappingNode, Node, ScalarNode, SequenceNode
from picklegate.escape import yaml_scalar

# A preset's name or a path pattern, an entry of `allow` or `deny`, or an entry of `trust`.
Item = str | Entry | Trust

_LINE_END = re.compile(r"\r\n|\r|\n")
_DASH = re.compile(r"(?P<indent> *)(?P<dash_and_gap>- +)")
_END_OF_DOCUMENT = re.compile(r"^\.\.\.\s*$", re.MULTILINE)
_COMMA_AFTER = re.compile(r"\s*, *")
_COMMA_BEFORE = re.compile(r", *\Z")
# The other fields say which entry it is, so a replacement has the same ones.
_FIELDS_THAT_CHANGE = ("sha256", "reason", "expires")


# Items as YAML


def as_data(item: Item) -> str | dict[str, object]:
    """An item as a YAML parser would return it. An entry with only a name is just that name."""
    if isinstance(item, str):
        return item
    fields: dict[str, object]
    if isinstance(item, Trust):
        fields = {"path": item.path, "sha256": item.sha256}
    elif item.paths or item.reason or item.expires:
        fields = {"global": item.name, "paths": list(item.paths)}
    else:
        return item.name
    fields |= {"reason": item.reason, "expires": item.expires}
    return {key: value for key, value in fields.items() if value}


def flow(item: Item) -> str:
    """An item on one line: `{global: mymodels.Net, paths: [model.pt]}`."""
    return _flow_value(as_data(item))


def _flow_value(value: object) -> str:
    if isinstance(value, dict):
        return "{" + ", ".join(_pairs(value)) + "}"
    if isinstance(value, list):
        return "[" + ", ".join(map(_flow_value, value)) + "]"
    return yaml_scalar(str(value))


def _pairs(fields: Mapping[str, object]) -> list[str]:
    return [_pair(key, value) for key, value in fields.items()]


def _pair(key: str, value: object) -> str:
    if key == "expires":
        return f"expires: {value}"  # a date needs no quotes
    return f"{key}: {_flow_value(value)}"


def block(items: Iterable[Item], *, dash_column: int = 2, dash_width: int = 2) -> list[str]:
    """Items with a dash before each. `dash_width` counts the dash and the spaces after it."""
    indent = " " * dash_column
    lines = []
    for data in map(as_data, items):
        first, *rest = [_flow_value(data)] if isinstance(data, str) else _pairs(data)
        lines.append(indent + "-".ljust(dash_width) + first)
        lines += [indent + " " * dash_width + row for row in rest]
    return lines


def additions(presets: Sequence[str], entries: Sequence[Entry]) -> list[str]:
    """The lines of a policy that has just these presets and `allow` entries."""
    lines = []
    if presets:
        lines.append(f"presets: {_flow_value(list(presets))}")
    if entries:
        lines += ["allow:", *block(entries)]
    return lines


# Places in the text


class _Setting(NamedTuple):
    """A key of a mapping, and its value."""

    key: Node
    value: Node


class _Layout:
    """The parsed form of one text. It goes out of date when that text is edited."""

    def __init__(self, text: str) -> None:
        self.text = text
        root = syntax.compose(text, "the policy")
        self.root = root if isinstance(root, MappingNode) else None
        self.settings = _settings_in(self.root) if self.root else {}
        first = next(iter(self.settings.values()), None)
        self._key_column = first.key.start_mark.column if first else 0

    @property
    def is_one_flow_mapping(self) -> bool:
        """Whether the whole policy is written as `{version: 1, ...}`."""
        return self.root is not None and _is_flow(self.root)

    def takes_block_items(self, value: Node) -> bool:
        """Whether lines with a dash can follow: after others, or after a bare `allow:`."""
        if isinstance(value, SequenceNode):
            return not _is_flow(value)
        return value.value == "" and not self.is_one_flow_mapping

    def lines_for_new_key(self, key: str, items: Sequence[Item]) -> list[str]:
        return [" " * self._key_column + f"{key}:", *self.lines_for_items(items)]

    def lines_for_items(self, items: Sequence[Item], *, like: Node | None = None) -> list[str]:
        """Block items, indented as in the list `like`, or else as in any list of the policy."""
        for example in (like, *(setting.value for setting in self.settings.values())):
            if not isinstance(example, SequenceNode) or _is_flow(example):
                continue
            first_line = _line_start(self.text, _start_of(example.value[0]))
            dash = _DASH.match(self.text, first_line)
            if dash:
                return block(
                    items, dash_column=len(dash["indent"]), dash_width=len(dash["dash_and_gap"])
                )
        return block(items, dash_column=self._key_column + 2)


def _settings_in(mapping: MappingNode) -> dict[str, _Setting]:
    return {key.value: _Setting(key, value) for key, value in mapping.value}


def _is_flow(node: Node) -> bool:
    return bool(getattr(node, "flow_style", False))


def _start_of(node: Node) -> int:
    return int(node.start_mark.index)


def _end_of(node: Node) -> int:
    """Where a node's own text ends. A block's end mark runs on over the comments after it."""
    if isinstance(node, ScalarNode) or _is_flow(node):
        return int(node.end_mark.index)
    return _end_of_last_child(node)


def _end_of_last_child(node: Node) -> int:
    if isinstance(node, MappingNode):
        return max(_end_of(part) for pair in node.value for part in pair)
    return max(_end_of(item) for item in node.value)


def _trimmed_end_of(text: str, node: Node) -> int:
    """The same as `_end_of`, without the line ends that a `|` scalar takes along."""
    return len(text[: _end_of(node)].rstrip())


def _line_start(text: str, index: int) -> int:
    return max(text.rfind("\n", 0, index), text.rfind("\r", 0, index)) + 1


def _line_after(text: str, end: int) -> int:
    """Where the next line starts, given where a node ends."""
    if text[end - 1 : end] in "\r\n":  # a `|` scalar takes its line end along
        return end
    line_end = _LINE_END.search(text, end)
    return line_end.end() if line_end else len(text)


# Edits


def add_items(text: str, key: str, items: Sequence[Item]) -> str:
    """Add items at the end of a key's list, and the key itself if it is missing."""
    layout = _Layout(text)
    setting = layout.settings.get(key)
    if setting is None:
        return _add_key(layout, key, items)
    value = setting.value
    if isinstance(value, SequenceNode) and _is_flow(value):
        return _append_in_flow(text, value, _joined(items))
    if layout.takes_block_items(value):
        end = max(_end_of(setting.key), _end_of(value))
        lines = layout.lines_for_items(items, like=value)
        return _insert_lines(text, _line_after(text, end), lines)
    # What is left is a lone value, which a policy takes for a list of one.
    if isinstance(value, MappingNode) and not _is_flow(value):
        return add_items(_as_block_item(text, value), key, items)
    return _as_flow_list(text, value, items)


def _add_key(layout: _Layout, key: str, items: Sequence[Item]) -> str:
    text = layout.text
    if layout.root and layout.is_one_flow_mapping:
        return _append_in_flow(text, layout.root, f"{key}: [{_joined(items)}]")
    end_marker = _END_OF_DOCUMENT.search(text)
    end = end_marker.start() if end_marker else len(text)
    return _insert_lines(text, end, layout.lines_for_new_key(key, items))


def _as_block_item(text: str, mapping: Node) -> str:
    """Put a dash before a block mapping, and indent its other lines to match."""
    start = _start_of(mapping)
    end = _trimmed_end_of(text, mapping)
    indented = _LINE_END.sub(r"\g<0>  ", text[start:end])
    return f"{text[:start]}- {indented}{text[end:]}"


def _as_flow_list(text: str, value: Node, items: Sequence[Item]) -> str:
    """Turn `allow: x.Y` into `allow: [x.Y, a.B]`, or `allow: ~` into `allow: [a.B]`."""
    start = _start_of(value)
    end = _end_of(value)
    listed = _joined(items)
    if not syntax.is_empty(value):
        listed = f"{text[start:end]}, {listed}"
    before = text[:start]
    if not before.endswith(" "):
        before += " "
    return f"{before}[{listed}]{text[end:]}"


def _append_in_flow(text: str, container: Node, addition: str) -> str:
    if not container.value:
        closing_bracket = _end_of(container) - 1
        return text[:closing_bracket] + addition + text[closing_bracket:]
    end = _end_of_last_child(container)
    separator = ", "
    if text[end - 1] == ":":  # after a key with no value, the colon still needs its space
        separator = " , "
    return text[:end] + separator + addition + text[end:]


def remove_items(text: str, positions: Mapping[str, Sequence[int]]) -> str:
    """Remove the items at these positions under each key. The keys stay."""
    layout = _Layout(text)
    containers: dict[Node, Node] = {}  # by item
    for key, chosen in positions.items():
        value = layout.settings[key].value
        items = syntax.items(value)
        containers |= {items[position]: value for position in chosen}
    for item in sorted(containers, key=_start_of, reverse=True):
        text = _without_item(text, containers[item], item)
    return text


def _without_item(text: str, container: Node, item: Node) -> str:
    start = _start_of(item)
    end = _end_of(item)
    if not isinstance(container, SequenceNode):  # a lone value
        return text[:start].rstrip(" ") + text[end:]
    if _is_flow(container):
        return _without_flow_item(text, start, end)
    dash = text.rindex("-", 0, start)
    return _without_lines(text, dash, _trimmed_end_of(text, item))


def _without_flow_item(text: str, start: int, end: int) -> str:
    """Remove the item with one comma, and its line too if nothing else is on that."""
    comma_after = _COMMA_AFTER.match(text, end)
    comma_before = _COMMA_BEFORE.search(text[:start])
    if comma_after:
        end = comma_after.end()
    elif comma_before:
        start = comma_before.start()
    this_line = _line_start(text, start)
    next_line = _line_after(text, end)
    rest_of_line = text[this_line:start] + text[end:next_line]
    if rest_of_line.strip():
        return text[:start] + text[end:]
    return text[:this_line] + text[next_line:]


def replace_item(text: str, key: str, position: int, item: Item) -> str:
    """Put an item in another's place. In a block mapping, the comments beside its fields stay."""
    node = syntax.items(_Layout(text).settings[key].value)[position]
    fields = as_data(item)
    if not isinstance(node, MappingNode) or _is_flow(node) or isinstance(fields, str):
        return text[: _start_of(node)] + flow(item) + text[_end_of(node) :]

    old_fields = _settings_in(node)
    new_fields = {name: value for name, value in fields.items() if name not in old_fields}
    if new_fields:
        indent = " " * node.start_mark.column
        lines = [indent + line for line in _pairs(new_fields)]
        text = _insert_lines(text, _line_after(text, _end_of(node)), lines)
    for name, old in reversed(old_fields.items()):
        start = _start_of(old.key)
        end = _trimmed_end_of(text, old.value)
        is_on_the_dashs_line = start == _start_of(node)
        if name not in fields and is_on_the_dashs_line:
            text = text[:start] + text[end:]
        elif name not in fields:
            text = _without_lines(text, start, end)
        elif name in _FIELDS_THAT_CHANGE and old.value.value != str(fields[name]):
            text = text[:start] + _pair(name, fields[name]) + text[end:]
    return text


def lines_to_paste(
    text: str, source: str, additions: Mapping[str, Sequence[Item]]
) -> Iterator[str]:
    """What `add_items` would do, as lines for the user to paste, under comments that say where.

    The lowest come first, so that pasting them leaves the others' line numbers right.
    """
    layout = _Layout(text)
    if layout.is_one_flow_mapping:
        for key, items in additions.items():
            text = add_items(text, key, items)
        yield f"# in place of all of {source}"
        yield from text.splitlines()
        return

    new_lines = []
    present = []
    for key, items in additions.items():
        setting = layout.settings.get(key)
        if setting:
            present.append(setting)
        else:
            new_lines += layout.lines_for_new_key(key, items)
    if new_lines:
        yield f"# at the end of {source}"
        yield from new_lines
    for setting in sorted(present, key=lambda setting: _start_of(setting.key), reverse=True):
        yield from _paste_into(layout, source, setting, additions[setting.key.value])


def _paste_into(
    layout: _Layout, source: str, setting: _Setting, items: Sequence[Item]
) -> list[str]:
    key = setting.key.value
    first_line = syntax.line_of(setting.key)
    if layout.takes_block_items(setting.value):
        lines = layout.lines_for_items(items, like=setting.value)
        return [f"# under line {first_line} of {source} (`{key}:`)", *lines]

    # No lines can simply be added, so the key's own lines are replaced.
    text = layout.text
    start = _line_start(text, _start_of(setting.key))
    end = _line_after(text, _end_of(setting.value))
    edited = add_items(text, key, items)
    edited_end = end + len(edited) - len(text)
    last_line = first_line + len(text[start:end].splitlines()) - 1
    span = f"line {first_line}"
    if last_line > first_line:
        span = f"lines {first_line} to {last_line}"
    return [f"# in place of {span} of {source}", *edited[start:edited_end].splitlines()]


def _joined(items: Sequence[Item]) -> str:
    return ", ".join(map(flow, items))


def _insert_lines(text: str, index: int, lines: Sequence[str]) -> str:
    """Insert whole lines, ended as the text's first line is."""
    first_line_end = _LINE_END.search(text)
    newline = first_line_end[0] if first_line_end else "\n"
    before = text[:index]
    if before and not before.endswith(("\r", "\n")):
        before += newline
    return before + "".join(line + newline for line in lines) + text[index:]


def _without_lines(text: str, start: int, end: int) -> str:
    """Remove every line that the text from `start` to `end` lies on."""
    line_end = _LINE_END.search(text, end)
    rest = text[line_end.end() :] if line_end else ""
    return text[: _line_start(text, start)] + rest
