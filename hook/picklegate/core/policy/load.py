"""From a policy file to a `Policy`, or to every mistake in it at once.

Contract: `load` and `parse` return a Policy only if each key and value in the file was understood.
Nothing is ignored, since a misspelt `deny` would otherwise let files through. They raise UserError
with one line for each mistake, in the file's order. For example:

    alow: [pkg.Net]       .picklegate.yaml:1: `alow` is not a key of the policy; did you mean ...
    presets: [sklern]     .picklegate.yaml:2: `sklern` is not a preset; did you mean `sklearn`?

There are two layers. Each `parse_...` function takes one value's text, and raises ValueError in
words for the user; the command line uses them for its arguments too. `_Reader` follows the file's
structure, calls them, and collects the errors with their lines.

A new key needs a field in `Policy`, its name in KEYS, a line in `_Reader.policy`, and a property in
docs/policy.schema.json.
"""

import contextlib
import re
from collections.abc import Callable, Iterable, Sequence
from typing import TypeVar

from picklegate.core.errors import UserError
from picklegate.core.names import is_listable
from picklegate.core.policy import catalog, syntax
from picklegate.core.policy.model import Entry, Policy, Trust
from picklegate.core.policy.paths import parse_pattern
from picklegate.core.policy.syntax import MappingNode, Node, ScalarNode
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
# Only year-first dates are unambiguous. Some tools write a date with midnight after it.
_DATE = r"(?P<year>\d{4})[-/.](?P<month>\d\d?)[-/.](?P<day>\d\d?)([T ]00:00(:00)?Z?)?"

Value = TypeVar("Value")


def load(data: bytes, source: str) -> Policy:
    """Read a policy from a file's bytes. `source` is what messages call the file."""
    return parse(syntax.decode(data, source), source)


def parse(text: str, source: str) -> Policy:
    """Read a policy from its text."""
    root = syntax.compose(text, source)
    if root is None:
        return Policy(source, text)
    reader = _Reader(source)
    policy = reader.policy(root, text)
    if reader.errors:
        raise UserError(*(f"{source}:{line}: {cause}" for line, cause in sorted(reader.errors)))
    return policy


def parse_global(text: str) -> str:
    """A global such as `module.Name`, or a wildcard such as `package.*`."""
    if text == "*":
        raise ValueError("a bare `*` would match everything; name a package, as in `mypackage.*`")
    example = text
    if text.endswith(".*"):
        example = text.removesuffix("*") + "Name"
    if not is_listable(example):
        raise ValueError(f"`{text}` is no global; write `module.Name` or `package.*`")
    return text


def parse_preset(text: str) -> str:
    if text not in catalog.names():
        raise ValueError(f"`{text}` is not a preset; {_suggestion(text, catalog.names())}")
    return text


def parse_date(text: str) -> str:
    """A day, in ISO's spelling."""
    from datetime import date

    match = re.fullmatch(_DATE, text)
    if match:
        with contextlib.suppress(ValueError):  # such as the 30th of February
            return date(int(match["year"]), int(match["month"]), int(match["day"])).isoformat()
    raise ValueError(f"`{text}` is not a date; write year-month-day, as in 2030-06-30")


def parse_sha256(text: str) -> str:
    if len(text) != 64 or text.strip("0123456789abcdefABCDEF"):
        raise ValueError("`sha256` needs 64 hex digits; `picklegate trust` writes it for you")
    return text.lower()


def _parse_version(text: str) -> None:
    if text not in ("1", "1.0"):
        raise ValueError(f"version `{text}` is unknown; write `version: 1`, or upgrade picklegate")


def _parse_boolean(text: str) -> bool:
    if text.lower() not in _BOOLEANS:
        raise ValueError(f"`{text}` is neither `true` nor `false`")
    return _BOOLEANS[text.lower()]


def _parse_limit(text: str) -> int:
    if not re.fullmatch(r"[1-9](_?[0-9]){0,20}", text):
        raise ValueError(f"`{text}` is no limit; write a whole number above zero, without a unit")
    return int(text)


def _suggestion(word: str, choices: Sequence[str]) -> str:
    """What to write in place of a word that is not among the choices."""
    import difflib

    if word.lower() in choices:
        return f"names are lower case, so write `{word.lower()}`"
    if "\xa0" in word:
        return "it has a non-breaking space; replace that with a plain one"
    close = difflib.get_close_matches(word.lower(), choices, n=1)
    if close:
        return f"did you mean `{close[0]}`?"
    return f"choose from {', '.join(choices)}"


def _seems_to_be_a_list(node: Node, *, is_alone: bool) -> bool:
    """Whether one value without quotes looks like several: `a, b`, `-a`, or `a` over `b`.

    Inside a list, a bare comma is part of a name, as in the folders that Hydra makes.
    """
    if not isinstance(node, ScalarNode) or node.style not in (None, ">"):
        return False
    if is_alone and ("," in node.value or node.value.startswith("-")):
        return True
    joins_lines = " " in node.value and node.start_mark.line != node.end_mark.line
    return joins_lines or ", " in node.value


class _Reader:
    """Reads a policy's nodes, and goes on after a mistake so that the next is found too.

    A method that meets a mistake adds to `errors` and returns a placeholder. What the reader
    returns is therefore of use only if `errors` is empty. A node of None is a key that is absent.
    """

    def __init__(self, source: str) -> None:
        self._source = source
        self.errors: set[tuple[int, str]] = set()  # line and cause

    def policy(self, root: Node, text: str) -> Policy:
        fields = self._fields(root, KEYS, "the policy")
        self._optional(fields.get("version"), _parse_version)
        return Policy(
            source=self._source,
            text=text,
            presets=self._list(fields.get("presets"), parse_preset),
            defaults=self._optional(fields.get("defaults"), _parse_boolean),
            allow=tuple(self._entry(item) for item in syntax.items(fields.get("allow"))),
            deny=tuple(self._entry(item) for item in syntax.items(fields.get("deny"))),
            no_pickle=self._paths(fields.get("no-pickle")),
            weights_only=self._paths(fields.get("weights-only")),
            trust=tuple(self._trust(item) for item in syntax.items(fields.get("trust"))),
            exclude=self._paths(fields.get("exclude")),
            limits=self._limits(fields.get("limits")),
            strict=self._optional(fields.get("strict"), _parse_boolean) or False,
        )

    def _entry(self, node: Node) -> Entry:
        """An item of `allow` or `deny`: a bare name, or `global:` with other keys."""
        fields: dict[str, Node]
        if isinstance(node, ScalarNode):
            fields = {"global": node}
        else:
            fields = self._fields(node, ENTRY_KEYS, "an entry", required=["global"])
        paths = self._paths(fields.get("paths"))
        # An entry without paths holds everywhere, which is the opposite of what `paths: []` says.
        if "paths" in fields and not paths:
            self._fail(fields["paths"], "`paths` is empty; give a pattern, or remove the key")
        return Entry(
            name=self._required(fields.get("global"), parse_global),
            paths=paths,
            reason=self._optional(fields.get("reason"), str) or None,
            expires=self._optional(fields.get("expires"), parse_date),
            source=self._source,
            line=syntax.line_of(node),
        )

    def _trust(self, node: Node) -> Trust:
        fields = self._fields(node, TRUST_KEYS, "a trust entry", required=["path", "sha256"])
        return Trust(
            path=self._required(fields.get("path"), parse_pattern),
            sha256=self._required(fields.get("sha256"), parse_sha256),
            reason=self._optional(fields.get("reason"), str) or None,
            expires=self._optional(fields.get("expires"), parse_date),
            source=self._source,
            line=syntax.line_of(node),
        )

    def _paths(self, node: Node | None) -> tuple[str, ...]:
        """A list of paths. YAML takes many a slip for one path, which would match nothing."""
        if isinstance(node, ScalarNode) and node.style is None:  # one value, without quotes
            switch = _BOOLEANS.get(node.value.lower())
            if switch is False:
                return ()
            if switch is True:
                self._fail(node, 'this key takes a list of paths; write ["**"] for every file')
        for item in syntax.items(node):
            if _seems_to_be_a_list(item, is_alone=item is node):
                remedy = 'write a list as ["a", "b"], or put quotes around the one path'
                self._fail(item, f"`{item.value.strip()}` would be one path; {remedy}")
        return self._list(node, parse_pattern)

    def _limits(self, node: Node | None) -> dict[str, int]:
        if node is None or syntax.is_empty(node):
            return {}
        limits = {}
        for key, value in self._fields(node, Limits._fields, "`limits`").items():
            limit = self._optional(value, _parse_limit)
            if limit is None:
                continue
            if key == "depth" and limit > MAX_DEPTH:
                self._fail(value, f"`depth` can be {MAX_DEPTH} at most")
            limits[key] = limit
        return limits

    def _fields(
        self, node: Node, keys: Sequence[str], what: str, required: Iterable[str] = ()
    ) -> dict[str, Node]:
        """A mapping's values by key. `what` is what messages call the mapping."""
        if not isinstance(node, MappingNode):
            self._fail(node, f"{what} must be `key: value` pairs, with keys from {', '.join(keys)}")
            return {}
        fields: dict[str, Node] = {}
        lines: dict[str, int] = {}
        for key_node, value in node.value:
            key = key_node.value if isinstance(key_node, ScalarNode) else "[...]"
            if key not in keys:
                self._fail(key_node, f"`{key}` is not a key of {what}; {_suggestion(key, keys)}")
            elif key in fields:
                # YAML libraries keep the last, which would drop all that the first one lists.
                self._fail(key_node, f"duplicate key `{key}`; merge it into line {lines[key]}")
            else:
                fields[key] = value
                lines[key] = syntax.line_of(key_node)
        for key in required:
            if key not in fields:
                self._fail(node, f"{what} needs `{key}`")
        return fields

    def _list(self, node: Node | None, parse_text: Callable[[str], str]) -> tuple[str, ...]:
        return tuple(self._required(item, parse_text) for item in syntax.items(node))

    def _required(self, node: Node | None, parse_text: Callable[[str], str]) -> str:
        """A value that may not be empty. If its key is absent, `_fields` has said so."""
        if node is not None and syntax.is_empty(node):
            self._fail(node, "this item is empty; give it a value, or remove it")
        return self._optional(node, parse_text) or ""

    def _optional(self, node: Node | None, parse_text: Callable[[str], Value]) -> Value | None:
        """A single value, or None if it is absent or empty."""
        if node is None or syntax.is_empty(node):
            return None
        if node.tag.startswith("!"):  # YAML has taken a negated pattern for a tag
            self._fail(node, "a value that starts with `!` needs quotes")
            return None
        if not isinstance(node, ScalarNode):
            self._fail(node, "one value is due here; put quotes around it if it has `[` or `:`")
            return None
        try:
            return parse_text(node.value.strip())
        except ValueError as error:
            self._fail(node, str(error))
            return None

    def _fail(self, node: Node, cause: str) -> None:
        self.errors.add((syntax.line_of(node), cause))
