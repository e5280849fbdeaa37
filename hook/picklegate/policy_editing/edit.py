"""Changing a policy's text in place, so that its comments, order, indentation and line ends stay.

Each function takes the whole text and returns it edited. YAML allows more than is handled here,
such as anchors, so `PolicyFile` parses every result and keeps it only if it means what it should.

Where there are several edits they are made from the end of the text backwards. The positions of
the nodes that are still to be edited then stay right.
"""

import re
from collections.abc import Iterator, Mapping, Sequence

from yaml import MappingNode, Node, SequenceNode

from picklegate.core.policy import syntax
from picklegate.policy_editing import render
from picklegate.policy_editing.layout import (
    LINE_END,
    PolicyLayout,
    Setting,
    end_of,
    end_of_last_child,
    is_flow,
    line_after,
    line_start,
    settings_in,
    start_of,
    trimmed_end_of,
)
from picklegate.policy_editing.render import Item
from picklegate.remedies import Paste

_END_OF_DOCUMENT = re.compile(r"^\.\.\.\s*$", re.MULTILINE)
_COMMA_AFTER = re.compile(r"\s*, *")
_COMMA_BEFORE = re.compile(r", *\Z")
# The other fields say which entry it is, so a replacement has the same ones.
_FIELDS_THAT_CHANGE = ("sha256", "reason", "expires")


def add_items(text: str, key: str, items: Sequence[Item]) -> str:
    """Add items at the end of a key's list, and the key itself if it is missing."""
    layout = PolicyLayout(text)
    setting = layout.find(key)
    if setting is None:
        return _add_key(layout, key, items)
    value = setting.value
    if isinstance(value, SequenceNode) and is_flow(value):
        return _append_in_flow(text, value, _joined(items))
    if layout.takes_block_items(value):
        end = max(end_of(setting.key), end_of(value))
        return _insert_lines(text, line_after(text, end), layout.lines_for_items(items, like=value))
    # What is left is a lone value, which a policy takes for a list of one.
    if isinstance(value, MappingNode) and not is_flow(value):
        return add_items(_as_block_item(text, value), key, items)
    return _as_flow_list(text, value, items)


def _add_key(layout: PolicyLayout, key: str, items: Sequence[Item]) -> str:
    text = layout.text
    if layout.root and layout.is_one_flow_mapping:
        return _append_in_flow(text, layout.root, f"{key}: [{_joined(items)}]")
    end_marker = _END_OF_DOCUMENT.search(text)
    end = end_marker.start() if end_marker else len(text)
    return _insert_lines(text, end, layout.lines_for_new_key(key, items))


def _as_block_item(text: str, mapping: Node) -> str:
    """Put a dash before a block mapping, and indent its other lines to match."""
    start = start_of(mapping)
    end = trimmed_end_of(text, mapping)
    indented = LINE_END.sub(r"\g<0>  ", text[start:end])
    return f"{text[:start]}- {indented}{text[end:]}"


def _as_flow_list(text: str, value: Node, items: Sequence[Item]) -> str:
    """Turn `allow: x.Y` into `allow: [x.Y, a.B]`, or `allow: ~` into `allow: [a.B]`."""
    start = start_of(value)
    end = end_of(value)
    listed = _joined(items)
    if not syntax.is_empty(value):
        listed = f"{text[start:end]}, {listed}"
    before = text[:start]
    if not before.endswith(" "):
        before += " "
    return f"{before}[{listed}]{text[end:]}"


def _append_in_flow(text: str, container: Node, addition: str) -> str:
    if not container.value:
        closing_bracket = end_of(container) - 1
        return text[:closing_bracket] + addition + text[closing_bracket:]
    end = end_of_last_child(container)
    separator = ", "
    if text[end - 1] == ":":  # after a key with no value, the colon still needs its space
        separator = " , "
    return text[:end] + separator + addition + text[end:]


def remove_items(text: str, positions: Mapping[str, Sequence[int]]) -> str:
    """Remove the items at these positions under each key. The keys stay."""
    layout = PolicyLayout(text)
    containers: dict[Node, Node] = {}  # by item
    for key, chosen in positions.items():
        value = _value_of(layout, key)
        items = syntax.items(value)
        containers |= {items[position]: value for position in chosen}
    for item in sorted(containers, key=start_of, reverse=True):
        text = _without_item(text, containers[item], item)
    return text


def _without_item(text: str, container: Node, item: Node) -> str:
    start = start_of(item)
    end = end_of(item)
    if not isinstance(container, SequenceNode):  # a lone value
        return text[:start].rstrip(" ") + text[end:]
    if is_flow(container):
        return _without_flow_item(text, start, end)
    dash = text.rindex("-", 0, start)
    return _without_lines(text, dash, trimmed_end_of(text, item))


def _without_flow_item(text: str, start: int, end: int) -> str:
    """Remove the item with one comma, and its line too if nothing else is on that."""
    comma_after = _COMMA_AFTER.match(text, end)
    comma_before = _COMMA_BEFORE.search(text[:start])
    if comma_after:
        end = comma_after.end()
    elif comma_before:
        start = comma_before.start()
    this_line = line_start(text, start)
    next_line = line_after(text, end)
    rest_of_line = text[this_line:start] + text[end:next_line]
    if rest_of_line.strip():
        return text[:start] + text[end:]
    return text[:this_line] + text[next_line:]


def replace_item(text: str, key: str, position: int, item: Item) -> str:
    """Put an item in another's place. In a block mapping, the comments beside its fields stay."""
    node = syntax.items(_value_of(PolicyLayout(text), key))[position]
    fields = render.as_data(item)
    if not isinstance(node, MappingNode) or is_flow(node) or isinstance(fields, str):
        return text[: start_of(node)] + render.flow(item) + text[end_of(node) :]

    old_fields = settings_in(node)
    new_fields = {name: value for name, value in fields.items() if name not in old_fields}
    if new_fields:
        indent = " " * node.start_mark.column
        lines = [indent + line for line in render.pairs(new_fields)]
        text = _insert_lines(text, line_after(text, end_of(node)), lines)
    for name, old in reversed(old_fields.items()):
        start = start_of(old.key)
        end = trimmed_end_of(text, old.value)
        is_on_the_dashs_line = start == start_of(node)
        if name not in fields and is_on_the_dashs_line:
            text = text[:start] + text[end:]
        elif name not in fields:
            text = _without_lines(text, start, end)
        elif name in _FIELDS_THAT_CHANGE and old.value.value != str(fields[name]):
            text = f"{text[:start]}{name}: {render.flow_value(fields[name])}{text[end:]}"
    return text


def pastes(text: str, source: str, additions: Mapping[str, Sequence[Item]]) -> Iterator[Paste]:
    """What `add_items` would do, as lines for the user to paste.

    The lowest come first, so that pasting them leaves the others' line numbers right.
    """
    layout = PolicyLayout(text)
    if layout.is_one_flow_mapping:
        for key, items in additions.items():
            text = add_items(text, key, items)
        yield Paste(f"in place of all of {source}", tuple(text.splitlines()))
        return

    new_lines = []
    present = []
    for key, items in additions.items():
        setting = layout.find(key)
        if setting:
            present.append(setting)
        else:
            new_lines += layout.lines_for_new_key(key, items)
    if new_lines:
        yield Paste(f"at the end of {source}", tuple(new_lines))
    for setting in sorted(present, key=lambda setting: start_of(setting.key), reverse=True):
        yield _paste_into(layout, source, setting, additions[setting.key.value])


def _paste_into(
    layout: PolicyLayout, source: str, setting: Setting, items: Sequence[Item]
) -> Paste:
    key = setting.key.value
    first_line = syntax.line_of(setting.key)
    if layout.takes_block_items(setting.value):
        lines = layout.lines_for_items(items, like=setting.value)
        return Paste(f"under line {first_line} of {source} (`{key}:`)", tuple(lines))

    # No lines can simply be added, so the key's own lines are replaced.
    text = layout.text
    start = line_start(text, start_of(setting.key))
    end = line_after(text, end_of(setting.value))
    edited = add_items(text, key, items)
    edited_end = end + len(edited) - len(text)
    last_line = first_line + len(text[start:end].splitlines()) - 1
    span = f"line {first_line}"
    if last_line > first_line:
        span = f"lines {first_line} to {last_line}"
    return Paste(f"in place of {span} of {source}", tuple(edited[start:edited_end].splitlines()))


def _value_of(layout: PolicyLayout, key: str) -> Node:
    setting = layout.find(key)
    if setting is None:
        raise KeyError(key)
    return setting.value


def _joined(items: Sequence[Item]) -> str:
    return ", ".join(map(render.flow, items))


def _insert_lines(text: str, index: int, lines: Sequence[str]) -> str:
    """Insert whole lines, ended as the text's first line is."""
    first_line_end = LINE_END.search(text)
    newline = first_line_end[0] if first_line_end else "\n"
    before = text[:index]
    if before and not before.endswith(("\r", "\n")):
        before += newline
    return before + "".join(line + newline for line in lines) + text[index:]


def _without_lines(text: str, start: int, end: int) -> str:
    """Remove every line that the text from `start` to `end` lies on."""
    line_end = LINE_END.search(text, end)
    rest = text[line_end.end() :] if line_end else ""
    return text[: line_start(text, start)] + rest
