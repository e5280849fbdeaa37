"""The 68 pickle opcodes, as data: how each one's argument is laid out, and what it does.

A test compares this table with the standard library's `pickletools`.
"""

BARE = 0  # no argument
FIXED = 1  # `width` bytes
COUNTED = 2  # a length in `width` bytes, and then that many bytes
LINES = 3  # `width` lines of text


class Opcode:
    def __init__(self, byte: bytes, name: str, layout: int, width: int, action: str) -> None:
        self.code = ord(byte)
        self.name = name
        self.layout = layout
        self.width = width
        self.action = action  # the method of the machine that carries it out


_TABLE = [
    (b"(", "MARK", BARE, 0, "mark"),
    (b".", "STOP", BARE, 0, "stop"),
    (b"0", "POP", BARE, 0, "pop"),
    (b"1", "POP_MARK", BARE, 0, "pop_mark"),
    (b"2", "DUP", BARE, 0, "duplicate"),
    (b"\x80", "PROTO", FIXED, 1, "protocol"),
    (b"\x95", "FRAME", FIXED, 8, "frame"),
    (b"N", "NONE", BARE, 0, "literal"),
    (b"\x88", "NEWTRUE", BARE, 0, "literal"),
    (b"\x89", "NEWFALSE", BARE, 0, "literal"),
    (b")", "EMPTY_TUPLE", BARE, 0, "literal"),
    (b"I", "INT", LINES, 1, "literal"),
    (b"L", "LONG", LINES, 1, "literal"),
    (b"J", "BININT", FIXED, 4, "literal"),
    (b"K", "BININT1", FIXED, 1, "literal"),
    (b"M", "BININT2", FIXED, 2, "literal"),
    (b"\x8a", "LONG1", COUNTED, 1, "literal"),
    (b"\x8b", "LONG4", COUNTED, 4, "literal"),
    (b"F", "FLOAT", LINES, 1, "literal"),
    (b"G", "BINFLOAT", FIXED, 8, "literal"),
    (b"S", "STRING", LINES, 1, "literal"),
    (b"T", "BINSTRING", COUNTED, 4, "literal"),
    (b"U", "SHORT_BINSTRING", COUNTED, 1, "literal"),
    (b"V", "UNICODE", LINES, 1, "literal"),
    (b"X", "BINUNICODE", COUNTED, 4, "literal"),
    (b"\x8c", "SHORT_BINUNICODE", COUNTED, 1, "literal"),
    (b"\x8d", "BINUNICODE8", COUNTED, 8, "literal"),
    (b"B", "BINBYTES", COUNTED, 4, "literal"),
    (b"C", "SHORT_BINBYTES", COUNTED, 1, "literal"),
    (b"\x8e", "BINBYTES8", COUNTED, 8, "literal"),
    (b"\x96", "BYTEARRAY8", COUNTED, 8, "literal"),
    (b"\x97", "NEXT_BUFFER", BARE, 0, "literal"),
    (b"\x98", "READONLY_BUFFER", BARE, 0, "readonly"),
    (b"\x85", "TUPLE1", BARE, 0, "short_tuple"),
    (b"\x86", "TUPLE2", BARE, 0, "short_tuple"),
    (b"\x87", "TUPLE3", BARE, 0, "short_tuple"),
    (b"t", "TUPLE", BARE, 0, "tuple"),
    (b"]", "EMPTY_LIST", BARE, 0, "empty"),
    (b"}", "EMPTY_DICT", BARE, 0, "empty"),
    (b"\x8f", "EMPTY_SET", BARE, 0, "empty"),
    (b"l", "LIST", BARE, 0, "collect"),
    (b"d", "DICT", BARE, 0, "collect"),
    (b"\x91", "FROZENSET", BARE, 0, "collect"),
    (b"a", "APPEND", BARE, 0, "append"),
    (b"e", "APPENDS", BARE, 0, "extend"),
    (b"\x90", "ADDITEMS", BARE, 0, "extend"),
    (b"s", "SETITEM", BARE, 0, "set_item"),
    (b"u", "SETITEMS", BARE, 0, "set_items"),
    (b"g", "GET", LINES, 1, "get"),
    (b"h", "BINGET", FIXED, 1, "get"),
    (b"j", "LONG_BINGET", FIXED, 4, "get"),
    (b"p", "PUT", LINES, 1, "put"),
    (b"q", "BINPUT", FIXED, 1, "put"),
    (b"r", "LONG_BINPUT", FIXED, 4, "put"),
    (b"\x94", "MEMOIZE", BARE, 0, "memoize"),
    (b"c", "GLOBAL", LINES, 2, "global"),
    (b"\x93", "STACK_GLOBAL", BARE, 0, "stack_global"),
    (b"\x82", "EXT1", FIXED, 1, "extension"),
    (b"\x83", "EXT2", FIXED, 2, "extension"),
    (b"\x84", "EXT4", FIXED, 4, "extension"),
    (b"R", "REDUCE", BARE, 0, "reduce"),
    (b"\x81", "NEWOBJ", BARE, 0, "new"),
    (b"\x92", "NEWOBJ_EX", BARE, 0, "new_with_keywords"),
    (b"i", "INST", LINES, 2, "inst"),
    (b"o", "OBJ", BARE, 0, "obj"),
    (b"b", "BUILD", BARE, 0, "build"),
    (b"P", "PERSID", LINES, 1, "persistent_line"),
    (b"Q", "BINPERSID", BARE, 0, "persistent"),
]

OPCODES = {ord(row[0]): Opcode(*row) for row in _TABLE}

# These work on an empty stack and memo, so a pickle starts with one of them.
_FIRST_ACTIONS = {
    "mark",
    "protocol",
    "frame",
    "literal",
    "empty",
    "global",
    "extension",
    "persistent_line",
}
FIRST_BYTES = bytes(code for code, opcode in OPCODES.items() if opcode.action in _FIRST_ACTIONS)
