"""Validate a policy, and report all that is wrong with it at once. Nothing is ignored."""

import re
from collections.abc import Callable, Iterable, Iterator
from datetime import date
from typing import TypeVar

from yaml import MappingNode, Node, ScalarNode

from picklegate.core.errors import UserError
from picklegate.core.names import is_listable
from picklegate.core.policy import catalog, patterns, syntax
from picklegate.core.policy.model import Entry, Policy, Trust
from picklegate.core.records import MAX_DEPTH, Limits

KEYS = (
    "version",
    "presets",
    "defaults",
    "allow",
    "deny",
    "no-pickle",
    "weights-only",
    "trust",
    "exclude",
    "limits",
    "strict",
)
ENTRY_KEYS = ("global", "paths", "reason", "expires")
TRUST_KEYS = ("path", "sha256", "reason", "expires")

_BOOLEANS = {"true": True, "yes": True, "on": True, "false": False, "no": False, "off": False}
_HOW_TO_LIST = 'write a list as ["a", "b"], or put quotes around the one path'
Value = TypeVar("Value")


def load(data: bytes, source: str) -> Policy:
    return parse(syntax.decode(data, source), source)


def parse(text: str, source: str) -> Policy:
    root = syntax.compose(text, source)
    reader = _Reader(source)
    policy = reader.policy(root)._replace(text=text) if root else Policy(source, text)
    if reader.errors:
        raise UserError(*(f"{source}:{line}: {cause}" for line, cause in sorted(reader.errors)))
    return policy


def parse_global(text: str) -> str:
    if text == "*":
        raise ValueError("a bare `*` would match everything; name a package, as in `mypackage.*`")
    if not is_listable(text[:-1] + "x" if text.endswith(".*") else text):
        raise ValueError(f"`{text}` is no global; write `module.Name` or `package.*`")
    return text


def parse_pattern(text: str) -> str:
    if fault := patterns.fault(text):
        raise ValueError(f"the path `{text}` {fault}")
    return patterns.normalise(text)


def parse_preset(text: str) -> str:
    if text not in catalog.names():
        raise ValueError(f"`{text}` is not a preset; {_nearest(text, catalog.names())}")
    return text


def parse_date(text: str) -> date:
    try:
        match = re.fullmatch(r"(\d{4})[-/.](\d\d?)[-/.](\d\d?)([T ]00:00(:00)?Z?)?", text)
        return date(*map(int, match.group(1, 2, 3) if match else (0, 0, 0)))
    except ValueError:
        raise ValueError(
            f"`{text}` is not a date; write year-month-day, as in 2030-06-30"
        ) from None


def parse_sha256(text: str) -> str:
    if not re.fullmatch("[0-9a-fA-F]{64}", text):
        raise ValueError("`sha256` needs 64 hex digits; `picklegate trust` writes it for you")
    return text.lower()


def _parse_version(text: str) -> None:
    if text not in ("1", "1.0"):
        raise ValueError(f"version `{text}` is unknown; write `version: 1`, or upgrade picklegate")


def _parse_boolean(text: str) -> bool:
    if text.lower() not in _BOOLEANS:
        raise ValueError(f"`{text}` is neither `true` nor `false`")
    return _BOOLEANS[text.lower()]


def _parse_count(text: str) -> int:
    if not re.fullmatch(r"[1-9](_?[0-9]){0,20}", text):
        raise ValueError(f"`{text}` is no limit; write a whole number above zero, without a unit")
    return int(text)


def _nearest(word: str, choices: Iterable[str]) -> str:
    import difflib

    choices = list(choices)
    if word.lower() in choices:
        return f"names are lower case, so write `{word.lower()}`"
    if "\xa0" in word:
        return "it has a non-breaking space; replace that with a plain one"
    close = difflib.get_close_matches(word.lower(), choices, n=1)
    return f"did you mean `{close[0]}`?" if close else f"choose from {', '.join(choices)}"


class _Reader:
    def __init__(self, source: str) -> None:
        self.source = source
        self.errors: set[tuple[int, str]] = set()

    def policy(self, root: Node) -> Policy:
        fields = self._fields(root, KEYS, "the policy")
        self._value(fields.get("version"), _parse_version)
        return Policy(
            source=self.source,
            presets=self._values(fields.get("presets"), parse_preset),
            defaults=self._value(fields.get("defaults"), _parse_boolean),
            allow=tuple(self._entries(fields.get("allow"))),
            deny=tuple(self._entries(fields.get("deny"))),
            no_pickle=self._guarded_paths(fields.get("no-pickle")),
            weights_only=self._guarded_paths(fields.get("weights-only")),
            trust=tuple(self._trusts(fields.get("trust"))),
            exclude=self._values(fields.get("exclude"), parse_pattern),
            limits=self._limits(fields.get("limits")),
            strict=bool(self._value(fields.get("strict"), _parse_boolean)),
        )

    def _guarded_paths(self, node: Node | None) -> tuple[str, ...]:
        """Read `no-pickle` or `weights-only`, where a slip would quietly guard nothing.

        YAML takes `true`, `a, b` and `-a` each for one value, and so would we for one pattern.
        """
        if not isinstance(node, ScalarNode) or node.style is not None:
            return self._values(node, parse_pattern)
        switch = _BOOLEANS.get(node.value.lower())
        if switch is False:
            return ()
        if switch is True:
            self._fail(node, 'this key takes a list of paths; write ["**"] for every file')
        elif ", " in node.value or node.value.startswith("-"):
            self._fail(node, f"`{node.value}` would be one path; {_HOW_TO_LIST}")
        return self._values(node, parse_pattern)

    def _entries(self, node: Node | None) -> Iterator[Entry]:
        for item in syntax.items(node):
            fields = {"global": item}
            if not isinstance(item, ScalarNode):
                fields = self._fields(item, ENTRY_KEYS, "an entry", required=["global"])
            paths = fields.get("paths")
            if paths is not None and not syntax.items(paths):
                self._fail(paths, "`paths` is empty; give a pattern, or remove the key")
            yield Entry(
                self._required(fields.get("global"), parse_global),
                self._values(paths, parse_pattern),
                *self._reason_and_expiry(fields),
                self.source,
                item.start_mark.line + 1,
            )

    def _trusts(self, node: Node | None) -> Iterator[Trust]:
        for item in syntax.items(node):
            fields = self._fields(item, TRUST_KEYS, "a trust entry", required=["path", "sha256"])
            yield Trust(
                self._required(fields.get("path"), parse_pattern),
                self._required(fields.get("sha256"), parse_sha256),
                *self._reason_and_expiry(fields),
                self.source,
                item.start_mark.line + 1,
            )

    def _reason_and_expiry(self, fields: dict[str, Node]) -> tuple[str | None, date | None]:
        reason = self._value(fields.get("reason"), str)
        return reason or None, self._value(fields.get("expires"), parse_date)

    def _limits(self, node: Node | None) -> dict[str, int]:
        if node is None or syntax.is_empty(node):
            return {}
        fields = self._fields(node, Limits._fields, "`limits`")
        limits = {
            key: n for key, value in fields.items() if (n := self._value(value, _parse_count))
        }
        if limits.get("depth", 0) > MAX_DEPTH:
            self._fail(fields["depth"], f"`depth` can be {MAX_DEPTH} at most")
        return limits

    def _fields(
        self, node: Node, keys: tuple[str, ...], what: str, required: Iterable[str] = ()
    ) -> dict[str, Node]:
        if not isinstance(node, MappingNode):
            self._fail(node, f"{what} must be `key: value` pairs, with keys from {', '.join(keys)}")
            return {}
        fields: dict[str, Node] = {}
        lines: dict[str, int] = {}
        for key_node, value in node.value:
            key = key_node.value if isinstance(key_node, ScalarNode) else "[...]"
            if key not in keys:
                self._fail(key_node, f"`{key}` is not a key of {what}; {_nearest(key, keys)}")
            elif key in fields:
                self._fail(key_node, f"duplicate key `{key}`; merge it into line {lines[key]}")
            else:
                fields[key], lines[key] = value, key_node.start_mark.line + 1
        for key in required:
            if key not in fields:
                self._fail(node, f"{what} needs `{key}`")
        return fields

    def _value(self, node: Node | None, convert: Callable[[str], Value]) -> Value | None:
        if node is None or syntax.is_empty(node):
            return None
        try:
            if node.tag.startswith("!"):
                raise ValueError("a value that starts with `!` needs quotes")
            if not isinstance(node, ScalarNode):
                raise ValueError("one value is due here; put quotes around it if it has `[` or `:`")
            return convert(node.value.strip())
        except ValueError as error:
            self._fail(node, str(error))
            return None

    def _required(self, node: Node | None, convert: Callable[[str], str]) -> str:
        if node is not None and syntax.is_empty(node):
            self._fail(node, "this item is empty; give it a value, or remove it")
        return self._value(node, convert) or ""

    def _values(self, node: Node | None, convert: Callable[[str], str]) -> tuple[str, ...]:
        return tuple(self._required(item, convert) for item in syntax.items(node))

    def _fail(self, node: Node, cause: str) -> None:
        self.errors.add((node.start_mark.line + 1, cause))
