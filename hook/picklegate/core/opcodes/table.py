"""The 68 pickle opcodes, as data: how each one's argument is laid out, and what it does.

A test compares this table with the standard library's `pickletools`.
"""

BARE = 0  # no argument
FIXED = 1  # `width` bytes
COUNTED = 2  # a length in `width` bytes, and then that many bytes
LINES = 3  # `width` lines of text

TO_MARK = -1  # in place of a number of items: all that lie above the last MARK


class Opcode:
    def __init__(
        self, byte: bytes, name: str, layout: int, width: int, action: str, items: int = 0
    ) -> None:
        self.code = ord(byte)
        self.name = name
        self.layout = layout
        self.width = width
        self.action = action  # the method of the machine that carries it out
        self.items = items  # how many values it makes a container of, or adds to one


_TABLE = [
    Opcode(b"(", "MARK", BARE, 0, "mark"),
    Opcode(b".", "STOP", BARE, 0, "stop"),
    Opcode(b"0", "POP", BARE, 0, "pop"),
    Opcode(b"1", "POP_MARK", BARE, 0, "pop_mark"),
    Opcode(b"2", "DUP", BARE, 0, "duplicate"),
    Opcode(b"\x80", "PROTO", FIXED, 1, "protocol"),
    Opcode(b"\x95", "FRAME", FIXED, 8, "frame"),
    Opcode(b"N", "NONE", BARE, 0, "literal"),
    Opcode(b"\x88", "NEWTRUE", BARE, 0, "literal"),
    Opcode(b"\x89", "NEWFALSE", BARE, 0, "literal"),
    Opcode(b")", "EMPTY_TUPLE", BARE, 0, "literal"),
    Opcode(b"I", "INT", LINES, 1, "literal"),
    Opcode(b"L", "LONG", LINES, 1, "literal"),
    Opcode(b"J", "BININT", FIXED, 4, "literal"),
    Opcode(b"K", "BININT1", FIXED, 1, "literal"),
    Opcode(b"M", "BININT2", FIXED, 2, "literal"),
    Opcode(b"\x8a", "LONG1", COUNTED, 1, "literal"),
    Opcode(b"\x8b", "LONG4", COUNTED, 4, "literal"),
    Opcode(b"F", "FLOAT", LINES, 1, "literal"),
    Opcode(b"G", "BINFLOAT", FIXED, 8, "literal"),
    Opcode(b"S", "STRING", LINES, 1, "literal"),
    Opcode(b"T", "BINSTRING", COUNTED, 4, "literal"),
    Opcode(b"U", "SHORT_BINSTRING", COUNTED, 1, "literal"),
    Opcode(b"V", "UNICODE", LINES, 1, "literal"),
    Opcode(b"X", "BINUNICODE", COUNTED, 4, "literal"),
    Opcode(b"\x8c", "SHORT_BINUNICODE", COUNTED, 1, "literal"),
    Opcode(b"\x8d", "BINUNICODE8", COUNTED, 8, "literal"),
    Opcode(b"B", "BINBYTES", COUNTED, 4, "literal"),
    Opcode(b"C", "SHORT_BINBYTES", COUNTED, 1, "literal"),
    Opcode(b"\x8e", "BINBYTES8", COUNTED, 8, "literal"),
    Opcode(b"\x96", "BYTEARRAY8", COUNTED, 8, "literal"),
    Opcode(b"\x97", "NEXT_BUFFER", BARE, 0, "literal"),
    Opcode(b"\x98", "READONLY_BUFFER", BARE, 0, "readonly"),
    Opcode(b"\x85", "TUPLE1", BARE, 0, "tuple", 1),
    Opcode(b"\x86", "TUPLE2", BARE, 0, "tuple", 2),
    Opcode(b"\x87", "TUPLE3", BARE, 0, "tuple", 3),
    Opcode(b"t", "TUPLE", BARE, 0, "tuple", TO_MARK),
    Opcode(b"]", "EMPTY_LIST", BARE, 0, "container"),
    Opcode(b"}", "EMPTY_DICT", BARE, 0, "container"),
    Opcode(b"\x8f", "EMPTY_SET", BARE, 0, "container"),
    Opcode(b"l", "LIST", BARE, 0, "container", TO_MARK),
    Opcode(b"d", "DICT", BARE, 0, "container", TO_MARK),
    Opcode(b"\x91", "FROZENSET", BARE, 0, "container", TO_MARK),
    Opcode(b"a", "APPEND", BARE, 0, "append", 1),
    Opcode(b"e", "APPENDS", BARE, 0, "append", TO_MARK),
    Opcode(b"\x90", "ADDITEMS", BARE, 0, "append", TO_MARK),
    Opcode(b"s", "SETITEM", BARE, 0, "set_items", 2),
    Opcode(b"u", "SETITEMS", BARE, 0, "set_items", TO_MARK),
    Opcode(b"g", "GET", LINES, 1, "get"),
    Opcode(b"h", "BINGET", FIXED, 1, "get"),
    Opcode(b"j", "LONG_BINGET", FIXED, 4, "get"),
    Opcode(b"p", "PUT", LINES, 1, "put"),
    Opcode(b"q", "BINPUT", FIXED, 1, "put"),
    Opcode(b"r", "LONG_BINPUT", FIXED, 4, "put"),
    Opcode(b"\x94", "MEMOIZE", BARE, 0, "memoize"),
    Opcode(b"c", "GLOBAL", LINES, 2, "global"),
    Opcode(b"\x93", "STACK_GLOBAL", BARE, 0, "stack_global"),
    Opcode(b"\x82", "EXT1", FIXED, 1, "extension"),
    Opcode(b"\x83", "EXT2", FIXED, 2, "extension"),
    Opcode(b"\x84", "EXT4", FIXED, 4, "extension"),
    Opcode(b"R", "REDUCE", BARE, 0, "reduce"),
    Opcode(b"\x81", "NEWOBJ", BARE, 0, "new"),
    Opcode(b"\x92", "NEWOBJ_EX", BARE, 0, "new_with_keywords"),
    Opcode(b"i", "INST", LINES, 2, "inst"),
    Opcode(b"o", "OBJ", BARE, 0, "obj"),
    Opcode(b"b", "BUILD", BARE, 0, "build"),
    Opcode(b"P", "PERSID", LINES, 1, "persistent_line"),
    Opcode(b"Q", "BINPERSID", BARE, 0, "persistent"),
]

OPCODES = {opcode.code: opcode for opcode in _TABLE}

# Literals and these work on an empty stack and memo, so a pickle starts with one of them.
_FIRST_NAMES = ("MARK", "PROTO", "FRAME", "GLOBAL", "PERSID", "EMPTY_", "EXT")
FIRST_BYTES = bytes(
    each.code for each in _TABLE if each.action == "literal" or each.name.startswith(_FIRST_NAMES)
)
