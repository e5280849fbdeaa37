"""Change a policy's text in place, so that its comments, order, indentation and line ends stay."""

import re
from collections.abc import Iterator, Mapping, Sequence

from yaml import MappingNode, Node, ScalarNode, SequenceNode

from picklegate.core.policy import syntax
from picklegate.policy_editing import render
from picklegate.policy_editing.render import Item
from picklegate.remedies import Paste

_LINE_END = re.compile(r"\r\n|\r|\n")


def add_items(text: str, key: str, items: Sequence[Item]) -> str:
    layout = _Layout(text)
    key_node, value = layout.find(key)
    listed = ", ".join(map(render.flow, items))
    if key_node is None or value is None:
        if layout.root and layout.root.flow_style:
            return _append_flow(text, layout.root, f"{key}: [{listed}]")
        end = re.search(r"^\.\.\.\s*$", text, re.MULTILINE)
        return layout.insert_lines(end.start() if end else len(text), layout.new_key(key, items))
    if isinstance(value, SequenceNode) and value.flow_style:
        return _append_flow(text, value, listed)
    if layout.takes_block_items(value):
        after = max(key_node.end_mark.index, _last_index(value))
        return layout.insert_lines(layout.line_after(after), layout.block(value, items))
    # One value stood for a list.
    start, end_index = value.start_mark.index, _last_index(value)
    if isinstance(value, MappingNode) and not value.flow_style:
        body = text[start:end_index].rstrip()
        as_item = "- " + _LINE_END.sub(r"\g<0>  ", body)
        return add_items(text[:start] + as_item + text[start + len(body) :], key, items)
    kept = "" if syntax.is_empty(value) else text[start:end_index] + ", "
    space = "" if text[start - 1] == " " else " "
    return f"{text[:start]}{space}[{kept}{listed}]{text[end_index:]}"


def remove_items(text: str, positions: Mapping[str, Sequence[int]]) -> str:
    layout = _Layout(text)
    doomed = []
    for key, chosen in positions.items():
        value = layout.find(key)[1]
        items = syntax.items(value)
        doomed += [(value, items[position]) for position in chosen]
    # From the end, so that the marks of the others still hold.
    for value, item in sorted(doomed, key=lambda pair: -pair[1].start_mark.index):
        layout.text = _without_item(layout, value, item)
    return layout.text


def _without_item(layout: "_Layout", value: Node | None, item: Node) -> str:
    text = layout.text
    start, end = item.start_mark.index, _last_index(item)
    if not isinstance(value, SequenceNode):
        return text[:start].rstrip(" ") + text[end:]
    if not value.flow_style:
        return _without_lines(layout, text, text.rindex("-", 0, start), len(text[:end].rstrip()))
    if comma := re.compile(r"\s*, *").match(text, end):
        end = comma.end()
    elif comma := re.search(r", *\Z", text[:start]):
        start = comma.start()
    line_start, next_line = layout.line_start(start), layout.line_after(end)
    if not (text[line_start:start] + text[end:next_line]).strip():
        start, end = line_start, next_line
    return text[:start] + text[end:]


def replace_item(text: str, key: str, position: int, item: Item) -> str:
    """Rewrite one field at a time, so that the comments beside the others stay."""
    layout = _Layout(text)
    container = layout.find(key)[1]
    node, data = syntax.items(container)[position], render.as_data(item)
    start, end = node.start_mark.index, _last_index(node)
    if not isinstance(node, MappingNode) or node.flow_style or isinstance(data, str):
        return text[:start] + render.flow(item) + text[end:]
    old = {name.value: (name, value) for name, value in node.value}
    added = [f"{name}: {render.flow_value(data[name])}" for name in data if name not in old]
    indented = [" " * node.start_mark.column + line for line in added]
    text = layout.insert_lines(layout.line_after(end), indented) if added else text
    for name, (name_node, value) in reversed(old.items()):
        first, last = name_node.start_mark.index, len(text[: _last_index(value)].rstrip())
        if name not in data:
            text = (
                text[:first] + text[last:]
                if first == start
                else _without_lines(layout, text, first, last)
            )
        elif name in ("sha256", "reason", "expires") and value.value != str(data[name]):
            text = f"{text[:first]}{name}: {render.flow_value(data[name])}{text[last:]}"
    return text


def _without_lines(layout: "_Layout", text: str, first: int, last: int) -> str:
    end = _LINE_END.search(text, last)
    return text[: layout.line_start(first)] + text[end.end() if end else len(text) :]


def pastes(text: str, source: str, additions: Mapping[str, Sequence[Item]]) -> Iterator[Paste]:
    """The same additions, as lines to paste. Later lines come first, so numbers hold."""
    layout = _Layout(text)
    if layout.root and layout.root.flow_style:
        for key, items in additions.items():
            text = add_items(text, key, items)
        yield Paste(f"in place of all of {source}", tuple(text.splitlines()))
        return
    found = {key: layout.find(key) for key in additions}
    new = [key for key in additions if found[key][0] is None]
    if new:
        lines = [line for key in new for line in layout.new_key(key, additions[key])]
        yield Paste(f"at the end of {source}", tuple(lines))
    present = [(key, node, value) for key, (node, value) in found.items() if node and value]
    for key, node, value in sorted(present, key=lambda each: -each[1].start_mark.line):
        first = node.start_mark.line + 1
        if layout.takes_block_items(value):
            lines = layout.block(value, additions[key])
            yield Paste(f"under line {first} of {source} (`{key}:`)", tuple(lines))
            continue
        start, end = layout.line_start(node.start_mark.index), layout.line_after(_last_index(value))
        edited = add_items(text, key, additions[key])
        last = first + len(text[start:end].splitlines()) - 1
        span = f"line {first}" if last == first else f"lines {first} to {last}"
        lines = edited[start : len(edited) - len(text) + end].splitlines()
        yield Paste(f"in place of {span} of {source}", tuple(lines))


class _Layout:
    """Where things are in a policy's text, and the style that it is written in."""

    def __init__(self, text: str) -> None:
        self.text = text
        root = syntax.compose(text, "the policy")
        self.root = root if isinstance(root, MappingNode) else None
        self.pairs: list[tuple[Node, Node]] = self.root.value if self.root else []
        self.column = self.pairs[0][0].start_mark.column if self.pairs else 0

    def find(self, key: str) -> tuple[Node | None, Node | None]:
        return next((pair for pair in self.pairs if pair[0].value == key), (None, None))

    def takes_block_items(self, value: Node) -> bool:
        if isinstance(value, SequenceNode):
            return not value.flow_style
        return value.value == "" and not (self.root and self.root.flow_style)

    def new_key(self, key: str, items: Sequence[Item]) -> list[str]:
        return [" " * self.column + f"{key}:", *self.block(None, items)]

    def block(self, value: Node | None, items: Sequence[Item]) -> list[str]:
        """Items indented like this list's, or else like any other's."""
        for example in (value, *(other for _, other in self.pairs)):
            if isinstance(example, SequenceNode) and not example.flow_style:
                line = self.text[self.line_start(example.value[0].start_mark.index) :]
                if dash := re.match(r"( *)(- +)", line):
                    return render.block(items, len(dash[1]), len(dash[2]))
        return render.block(items, self.column + 2)

    def line_start(self, index: int) -> int:
        return max(self.text.rfind("\n", 0, index), self.text.rfind("\r", 0, index)) + 1

    def line_after(self, index: int) -> int:
        if self.text[index - 1 : index] in "\r\n":  # a block scalar takes its line end along
            return index
        end = _LINE_END.search(self.text, index)
        return end.end() if end else len(self.text)

    def insert_lines(self, index: int, lines: list[str]) -> str:
        first_end = _LINE_END.search(self.text)
        newline = first_end[0] if first_end else "\n"
        before = self.text[:index]
        if before and before[-1] not in "\r\n":
            before += newline
        return before + "".join(line + newline for line in lines) + self.text[index:]


def _append_flow(text: str, container: Node, addition: str) -> str:
    if not container.value:
        index = container.end_mark.index - 1
        return text[:index] + addition + text[index:]
    index = max(map(_last_index, _children(container)))
    separator = " , " if text[index - 1] == ":" else ", "
    return text[:index] + separator + addition + text[index:]


def _children(node: Node) -> list[Node]:
    if isinstance(node, MappingNode):
        return [part for pair in node.value for part in pair]
    return list(node.value)


def _last_index(node: Node) -> int:
    """Where a node's own text ends. A block's end mark runs on over the comments after it."""
    if isinstance(node, ScalarNode) or getattr(node, "flow_style", False):
        return int(node.end_mark.index)
    return max(map(_last_index, _children(node)))
