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
from itertools import takewhile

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
        return "{" + ", ".join(_pair(*field) for field in value.items()) + "}"
    if isinstance(value, list):
        return "[" + ", ".join(map(_flow_value, value)) + "]"
    return yaml_scalar(str(value))


def _pair(key: str, value: object) -> str:
    if key == "expires":
        return f"expires: {value}"  # a date needs no quotes
    return f"{key}: {_flow_value(value)}"


def block(items: Iterable[Item], *, dash_column: int = 2, dash_width: int = 2) -> list[str]:
    """Items with a dash before each. `dash_width` counts the dash and the spaces after it."""
    indent = " " * dash_column
    lines = []
    for data in map(as_data, items):
        if isinstance(data, str):
            rows = [yaml_scalar(data)]
        else:
            rows = [_pair(*field) for field in data.items()]
        lines.append(indent + "-".ljust(dash_width) + rows[0])
        lines += [indent + " " * dash_width + row for row in rows[1:]]
    return lines


def additions(presets: Sequence[str], entries: Sequence[Entry]) -> list[str]:
    """The lines of a policy that has just these presets and `allow` entries."""
    lines = []
    if presets:
        lines.append(f"presets: {_flow_value(list(presets))}")
    if entries:
        lines += ["allow:", *block(entries)]
    return lines


# Edits


def add_items(text: str, key: str, items: Sequence[Item]) -> str:
    """Add items at the end of a key's list, and the key itself if it is missing."""
    root = syntax.compose(text, "the policy")
    settings = _fields_of(root)
    in_flow = ", ".join(map(flow, items))
    if key not in settings:
        if root and _is_flow(root):  # the whole policy is written as `{version: 1, ...}`
            return _append_in_flow(text, root, f"{key}: [{in_flow}]")
        end_marker = _END_OF_DOCUMENT.search(text)
        end = end_marker.start() if end_marker else len(text)
        lines = [" " * _key_column(root) + f"{key}:", *_indented_block(text, root, items)]
        return _insert_lines(text, end, lines)

    _, value = settings[key]
    start = _start_of(value)
    end = _end_of(value)
    is_list = isinstance(value, SequenceNode)
    if is_list and _is_flow(value):
        return _append_in_flow(text, value, in_flow)
    is_left_out = value.value == "" and not _is_flow(root)  # a bare `allow:`
    if is_list or is_left_out:
        lines = _indented_block(text, root, items, like=value)
        return _insert_lines(text, _line_after(text, end), lines)

    # What is left is a lone value, which a policy takes for a list of one. It becomes a list.
    if isinstance(value, MappingNode) and not _is_flow(value):
        end = _trimmed_end_of(text, value)
        indented = _LINE_END.sub(r"\g<0>  ", text[start:end])
        return add_items(f"{text[:start]}- {indented}{text[end:]}", key, items)
    if not syntax.is_empty(value):
        in_flow = f"{text[start:end]}, {in_flow}"
    gap = "" if text[start - 1] == " " else " "
    return f"{text[:start]}{gap}[{in_flow}]{text[end:]}"


def _indented_block(
    text: str, root: Node | None, items: Sequence[Item], like: Node | None = None
) -> list[str]:
    """Block items, indented as in the list `like`, or else as in any list of the policy."""
    for example in (like, *(value for _, value in _fields_of(root).values())):
        if not isinstance(example, SequenceNode) or _is_flow(example):
            continue
        dash = _DASH.match(text, _line_start(text, _start_of(example.value[0])))
        if dash:
            width = len(dash["dash_and_gap"])
            return block(items, dash_column=len(dash["indent"]), dash_width=width)
    return block(items, dash_column=_key_column(root) + 2)


def _append_in_flow(text: str, container: Node, addition: str) -> str:
    if not container.value:
        closing_bracket = _end_of(container) - 1
        return text[:closing_bracket] + addition + text[closing_bracket:]
    end = _end_of_last_child(container)
    separator = ", "
    if text[end - 1] == ":":  # after a key with no value, the colon still needs its space
        separator = " , "
    return text[:end] + separator + addition + text[end:]


def replace_items(text: str, key: str, replacements: Mapping[int, Item | None]) -> str:
    """Put other items at these positions of a key's list. None removes the one that is there."""
    _, container = _fields_of(syntax.compose(text, "the policy"))[key]
    nodes = syntax.items(container)
    for position in sorted(replacements, reverse=True):
        item = replacements[position]
        if item is None:
            text = _without_item(text, container, nodes[position])
        else:
            text = _with_item(text, nodes[position], item)
    return text


def _without_item(text: str, container: Node, node: Node) -> str:
    start = _start_of(node)
    end = _end_of(node)
    if not isinstance(container, SequenceNode):  # a lone value
        return text[:start].rstrip(" ") + text[end:]
    if not _is_flow(container):
        dash = text.rfind("-", 0, start)
        return _without_lines(text, dash, _trimmed_end_of(text, node))

    # One comma goes with the item, and its line too if nothing else is on that.
    if comma_after := _COMMA_AFTER.match(text, end):
        end = comma_after.end()
    elif comma_before := _COMMA_BEFORE.search(text[:start]):
        start = comma_before.start()
    rest_of_line = text[_line_start(text, start) : start] + text[end : _line_after(text, end)]
    if rest_of_line.strip():
        return text[:start] + text[end:]
    return _without_lines(text, start, end)


def _with_item(text: str, node: Node, item: Item) -> str:
    """A block mapping is changed field by field, so that the comments beside them stay."""
    fields = as_data(item)
    if not isinstance(node, MappingNode) or _is_flow(node) or isinstance(fields, str):
        return text[: _start_of(node)] + flow(item) + text[_end_of(node) :]

    old_fields = _fields_of(node)
    indent = " " * _key_column(node)
    new_lines = [indent + _pair(name, fields[name]) for name in fields if name not in old_fields]
    if new_lines:
        text = _insert_lines(text, _line_after(text, _end_of(node)), new_lines)
    for name, (old_key, old_value) in reversed(old_fields.items()):
        start = _start_of(old_key)
        end = _trimmed_end_of(text, old_value)
        is_on_the_dashs_line = start == _start_of(node)
        if name not in fields and is_on_the_dashs_line:
            text = text[:start] + text[end:]
        elif name not in fields:
            text = _without_lines(text, start, end)
        elif name in _FIELDS_THAT_CHANGE and old_value.value != fields[name]:
            text = text[:start] + _pair(name, fields[name]) + text[end:]
    return text


def lines_to_paste(
    text: str, source: str, additions: Mapping[str, Sequence[Item]]
) -> Iterator[str]:
    """What `add_items` would do, as lines for the user to paste, under comments that say where.

    The lowest come first, so that pasting them leaves the others' line numbers right.
    """
    present = list(_fields_of(syntax.compose(text, "the policy")))
    keys = [key for key in additions if key not in present]
    keys += [key for key in reversed(present) if key in additions]
    at_the_end = f"# at the end of {source}"
    heading = None
    for key in keys:
        old = text.splitlines()
        text = add_items(text, key, additions[key])
        new = text.splitlines()
        # One stretch of lines has changed. These count the lines above it and below it.
        above = _count_same(old, new)
        below = _count_same(reversed(old[above:]), reversed(new[above:]))
        replaced = len(old) - above - below

        previous_heading = heading
        if replaced > 1:
            heading = f"# in place of lines {above + 1} to {above + replaced} of {source}"
        elif replaced:
            heading = f"# in place of line {above + 1} of {source}"
        elif below:
            heading = f"# under line {above} of {source}"
        else:
            heading = at_the_end
        if heading != at_the_end or previous_heading != at_the_end:
            yield heading
        yield from new[above : len(new) - below]


def _count_same(old: Iterable[str], new: Iterable[str]) -> int:
    """How many lines come before the first that differs."""
    same = takewhile(lambda pair: pair[0] == pair[1], zip(old, new, strict=False))
    return len(list(same))


# Places in the text


def _fields_of(mapping: Node | None) -> dict[str, tuple[Node, Node]]:
    """The node of each key and that of its value. None stands for an empty policy."""
    if mapping is None:
        return {}
    return {key.value: (key, value) for key, value in mapping.value}


def _key_column(mapping: Node | None) -> int:
    if mapping is None:
        return 0
    first_key, _ = mapping.value[0]
    return int(first_key.start_mark.column)


def _is_flow(node: Node | None) -> bool:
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
    return text[: _line_start(text, start)] + text[_line_after(text, end) :]
