"""What one reading of some pickles has met: globals, nested files and odd uses."""

import codecs
from typing import Any, NamedTuple

from picklegate.core.budget import MAX_GLOBALS, MAX_NAME_LENGTH
from picklegate.core.errors import Damaged, LimitExceeded
from picklegate.core.opcodes.tally import Tally
from picklegate.core.opcodes.values import Global, Node, Span, require_kept
from picklegate.core.sightings import Sighting

_MOST_ODDITIES = 8
# Enough to show that any name is too long. An escape such as `\U00000061` takes ten bytes.
_NAME_BYTES = 10 * (MAX_NAME_LENGTH + 1)


class Bookmark(NamedTuple):
    """How much a record held at some moment."""

    globals: int
    oddities: int
    nested_files: int


class Record:
    def __init__(self) -> None:
        self.globals: dict[tuple[object, ...], Global] = {}
        self.tally = Tally()
        self.recently_named: set[Global] = set()  # since the last bookmark
        self.oddities: dict[int, str] = {}  # by offset: what no ordinary pickle does
        self.nested_files: dict[object, tuple[int, Any]] = {}  # by identity: offset and bytes
        self.name_parts: set[str] = set()  # the strings that names were made of
        self.has_overlong_name = False
        self.has_module_source = False  # legacy torch stores a whole module's source beside it

    def sighting(self, found: Global, member: str | None) -> Sighting:
        uses = set(found.uses)
        if self.tally.is_held(found):
            uses.add("held")
        if self.tally.is_stored(found):
            uses.add("stored")
        owner = None
        if found.owner:
            owner = found.owner.canonical
        return Sighting(
            module=found.module,
            name=found.name,
            canonical=found.canonical,
            member=member,
            offset=found.offset,
            uses=frozenset(uses),
            owner=owner,
            resolved=found.resolved,
            handed=frozenset(found.handed),
        )

    def bookmark(self) -> Bookmark:
        """Call this before reading bytes that may turn out to be no pickle."""
        self.recently_named.clear()
        return Bookmark(len(self.globals), len(self.oddities), len(self.nested_files))

    def roll_back(self, bookmark: Bookmark) -> None:
        """Forget what is new since a bookmark. New uses of an earlier global stay."""
        _truncate(self.globals, bookmark.globals)
        _truncate(self.oddities, bookmark.oddities)
        _truncate(self.nested_files, bookmark.nested_files)

    def note_oddity(self, oddity: str, offset: int) -> None:
        if len(self.oddities) < _MOST_ODDITIES:
            self.oddities[offset] = oddity

    def named(self, module: object, name: object, offset: int, *, python2: bool) -> Global:
        """The global that two operands of GLOBAL, STACK_GLOBAL or INST spell."""
        module_text = self._spelling(module)
        name_text = self._spelling(name)
        if module_text is None or name_text is None:
            return self.unresolved(module_text or "?", name_text or "?", offset)
        self.name_parts.update((module_text, name_text))
        return self._register(module_text, name_text, offset, python2=python2)

    def unresolved(self, module: str, name: str, offset: int) -> Global:
        """A global whose name only the loader could know."""
        return self._register(module, name, offset, resolved=False)

    def fetched(self, module: str, name: str, offset: int, owner: Global) -> Global:
        """A global that a call such as `getattr` returns, and so puts on the stack."""
        found = self._register(module, name, offset, owner=owner, python2=owner.python2)
        self.tally.count_push(found)
        return found

    def _register(
        self,
        module: str,
        name: str,
        offset: int,
        *,
        owner: Global | None = None,
        resolved: bool = True,
        python2: bool = False,
    ) -> Global:
        key = (module, name, owner is None, resolved, python2)
        found = self.globals.get(key)
        if found is None:
            if len(self.globals) >= MAX_GLOBALS:
                raise LimitExceeded(f"it names more than the limit of {MAX_GLOBALS:,} globals")
            found = Global(module, name, offset, owner=owner, resolved=resolved, python2=python2)
            self.globals[key] = found
        self.recently_named.add(found)
        return found

    def _spelling(self, operand: object) -> str | None:
        """An operand's text, or None if only the loader could know it."""
        require_kept(operand)
        if isinstance(operand, Global | Node):
            return None
        text = _text_of(operand)
        # This is no error yet, since any long line of text that starts with `c` comes here.
        if len(text) > MAX_NAME_LENGTH:
            self.has_overlong_name = True
        return str(text[:MAX_NAME_LENGTH])


def _text_of(operand: object) -> str:
    if isinstance(operand, str):
        return operand
    if isinstance(operand, Span):
        if operand.encoding:
            return operand.text(_NAME_BYTES)
        operand = operand.window().read_at(0, _NAME_BYTES)
    if not isinstance(operand, bytes):
        raise Damaged("a global's name is not a string")
    is_whole = len(operand) < _NAME_BYTES  # otherwise the last character may be cut in two
    try:
        return codecs.utf_8_decode(operand, "strict", is_whole)[0]
    except UnicodeError:
        raise Damaged("a global's name is not UTF-8") from None


def _truncate(found: dict[Any, Any], length: int) -> None:
    while len(found) > length:
        found.popitem()
