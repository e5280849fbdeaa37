"""What one reading of some pickles has met: globals, nested files and odd uses."""

import codecs
from collections.abc import Collection
from typing import Any

from picklegate.core.budget import MAX_GLOBALS, MAX_NAME_LENGTH, Budget
from picklegate.core.errors import Damaged, LimitExceeded
from picklegate.core.opcodes.values import (
    WRAPPERS,
    Global,
    Node,
    NotKept,
    Span,
    could_be_a_pickle,
    is_object,
    require_kept,
    spelling_of_bytes,
)
from picklegate.core.records import Sighting

_MOST_ODDITIES = 8
# Enough to show that any name is too long. An escape such as `\U00000061` takes ten bytes.
_NAME_BYTES = 10 * (MAX_NAME_LENGTH + 1)

Bookmark = tuple[int, ...]  # how much a record held at some moment


class FirstArray:
    """joblib's first array. From here on, plain `pickle.load` reads the file differently."""

    def __init__(self, offset: int, holds_objects: bool) -> None:
        self.offset = offset
        self.holds_objects = holds_objects


class Record:
    def __init__(self, offset: int, budget: Budget, *, keeps_values: bool) -> None:
        self.offset = offset  # where the current opcode starts; everything is noted under it
        self.budget = budget
        self.keeps_values = keeps_values  # otherwise lists, dicts and objects lose their contents
        self.globals: dict[tuple[object, ...], Global] = {}
        self.recently_named: set[Global] = set()  # since the last bookmark
        self.oddities: dict[int, str] = {}  # by offset: what no ordinary pickle does
        # In these two, each entry is the offset of a call or a BUILD, and the bytes that it takes.
        self.nested_files: dict[object, tuple[int, Any]] = {}  # for `_load_from_bytes`
        self.handed_bytes: dict[object, tuple[int, Any]] = {}  # for names outside the defaults
        self.name_parts: set[str] = set()  # the strings that names were made of
        self.has_wrapper = False  # one of the globals is joblib's
        self.first_array: FirstArray | None = None
        self.has_overlong_name = False
        self.has_module_source = False  # legacy torch stores a whole module's source beside it
        # Once there is a partial of a default name, it matters which object a call is handed.
        self.has_default_partial = False

        # These three are for the rule on decoys in state.py, and stay empty unless values are kept.
        self.decoys: dict[Node, int] = {}  # each with the offset of its state
        self.looked_into: list[Any] = []  # the values that the defaults' code reads
        self.object_fields: set[str] = set()  # the names in any dtype whose fields hold objects

    def sighting(self, found: Global, member: str | None) -> Sighting:
        uses = set(found.uses)
        if found.is_held:
            uses.add("held")
        if found.is_stored:
            uses.add("stored")
        return Sighting(
            module=found.module,
            name=found.name,
            canonical=found.canonical,
            member=member,
            offset=found.offset,
            uses=frozenset(uses),
            owner=found.owner.canonical if found.owner else None,
            resolved=found.resolved,
            handed=frozenset(found.handed),
        )

    def bookmark(self) -> Bookmark:
        """Call this before reading bytes that may turn out to be no pickle."""
        self.recently_named.clear()
        return tuple(map(len, self._tables()))

    def roll_back(self, bookmark: Bookmark) -> None:
        """Forget what is new since a bookmark. New uses of an earlier global stay."""
        for table, length in zip(self._tables(), bookmark, strict=True):
            while len(table) > length:
                table.popitem()

    def _tables(self) -> list[dict[Any, Any]]:
        return [self.globals, self.oddities, self.nested_files, self.handed_bytes]

    def note_oddity(self, oddity: str, offset: int | None = None) -> None:
        if len(self.oddities) < _MOST_ODDITIES:
            self.oddities[offset or self.offset] = oddity

    def note_nested_file(self, content: Any) -> None:
        self.nested_files[_identity(content)] = (self.offset, content)

    def note_handed(self, values: Collection[Any]) -> None:
        """Code outside the defaults gets these values, and might unpickle any that are bytes."""
        self.budget.spend_work(4 * len(values))
        for value in filter(could_be_a_pickle, values):
            self.handed_bytes.setdefault(_identity(value), (self.offset, value))

    def note_looked_into(self, value: Any) -> None:
        if self.keeps_values:
            self.looked_into.append(value)

    def note_decoy(self, decoy: Node) -> None:
        if not self.keeps_values:
            raise NotKept
        self.decoys[decoy] = self.offset

    def forget_values(self) -> None:
        """Call this once the values have been checked, and no later pickle can fetch them."""
        self.decoys.clear()
        self.looked_into.clear()
        self.object_fields.clear()

    def named(
        self, module: object, name: object, *, python2: bool, owner: Global | None = None
    ) -> Global:
        """The global that two operands spell, which is about to be pushed.

        It has an `owner` if a call such as `getattr` returns it.
        """
        module_text = self._spelling(module)
        name_text = self._spelling(name)
        resolved = True
        if module_text is None or name_text is None:
            module_text = module_text or "?"
            name_text = name_text or "?"
            resolved = False
            python2 = False

        key = (module_text, name_text, owner is None, resolved, python2)
        found = self.globals.get(key)
        if found is None:
            if len(self.globals) >= MAX_GLOBALS:
                raise LimitExceeded(f"it names more than the limit of {MAX_GLOBALS:,} globals")
            found = Global(
                module_text, name_text, self.offset, owner=owner, resolved=resolved, python2=python2
            )
            self.globals[key] = found
            self.name_parts.update((module_text, name_text))
            self.has_wrapper |= found.canonical in WRAPPERS
        self.recently_named.add(found)
        found.tally += 1
        return found

    def _spelling(self, operand: object) -> str | None:
        """An operand's text, or None if only the loader could know it."""
        require_kept(operand)
        if _could_be_any_text(operand):
            return None
        text = _text_of(operand)
        # This is no error yet, since any long line of text that starts with `c` comes here.
        if len(text) > MAX_NAME_LENGTH:
            self.has_overlong_name = True
        return str(text[:MAX_NAME_LENGTH])


def _could_be_any_text(operand: Any) -> bool:
    """Whether only running code could tell if a value is a `str`, and which."""
    if type(operand) is Global:
        return operand.default_marks is None
    if not is_object(operand):
        return False
    if type(operand.maker) is not Global or operand.maker.default_marks is None:
        return True
    # Arrays are no text, nor are instances of the default classes that take items or state.
    marks = operand.maker.default_marks
    is_instance = not marks.function and (marks.items or marks.state or marks.attributes)
    return not (is_instance or operand.maker.makes_arrays)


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


def _identity(content: Any) -> object:
    """A key that is the same for the same bytes, in every reading of a pickle."""
    spelling = spelling_of_bytes(content)
    if type(spelling) is Span:
        return (spelling.offset, spelling.length)
    return spelling
