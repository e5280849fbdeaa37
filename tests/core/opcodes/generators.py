"""Seeded inputs for the property tests and the fuzzer, and Python's own answer for each."""

import collections
import contextlib
import datetime
import decimal
import fractions
import io
import pathlib
import pickle

from tests.support import text

LEAVES = [
    None, True, -1, 70_000, 2**80, 0.5, "", "datetime", "x" * 300, "\n\\é", b"", b"c\n" * 90,
    bytearray(b"ab"), 1j, range(3), datetime.date(2020, 1, 2), datetime.timedelta(1), datetime.time,
    decimal.Decimal("1.5"), fractions.Fraction(1, 3), pathlib.PurePosixPath("a"), len,
]  # fmt: skip
WORDS = ["alpha", "beta", "pkg.sub", "Thing", "run"]


def random_object(random, depth=3):
    if depth == 0 or random.random() < 0.3:
        return random.choice(LEAVES)
    items = [random_object(random, depth - 1) for _ in range(random.randrange(5))]
    keyed = {random.choice(WORDS): item for item in items}
    return random.choice(
        [items, tuple(items), keyed, collections.OrderedDict(keyed), collections.deque(items)]
    )


def random_opcodes(random):
    def word():
        return random.choice(WORDS)

    def string():
        value = word()
        short = bytes([len(value)]) + value.encode()
        spellings = [text(value), b"\x8c" + short, b"U" + short, b"V%s\n" % value.encode()]
        return random.choice([*spellings, b"S'%s'\n" % value.encode(), b"\x8c" + short + b"\x94"])

    def slot(one_byte, line):
        index = random.randrange(4)
        return random.choice([one_byte + bytes([index]), line + b"%d\n" % index])

    makers = [
        *[string] * 8,
        *[lambda: b"\x93", lambda: b"\x94", lambda: slot(b"h", b"g"), lambda: slot(b"q", b"p")] * 3,
        lambda: random.choice([b"c", b"(i"]) + f"{word()}\n{word()}\n".encode(),
        lambda: bytes([random.choice(b"(((0012N)]}\x8f\x85\x86\x87tldaesuRRbo\x81\x90\x91Q.")]),
        lambda: random.choice([b")R", b")\x81", b"I0x1\n", b"K\x93", b"C\x02c\n", b".\x80\x04"]),
        lambda: b"\x95" + random.randrange(12).to_bytes(8, "little"),
    ]
    body = b"".join(random.choice(makers)() for _ in range(random.randrange(1, 16)))
    return b"\x80\x04" + string() + b"\x94" + string() + b"\x94" + body + b"."


class Inert:
    def __new__(cls, *arguments, **keywords):
        return object.__new__(cls)

    def __call__(self, *arguments):
        return self

    __init__ = __setstate__ = __setitem__ = append = extend = add = lambda self, *_, **__: None


def asked_for(data, one_unpickler=False):
    """The names that Python's C unpickler looks up, reading on until it fails."""
    names = set()

    class Recorder(pickle.Unpickler):
        def find_class(self, module, name):
            names.add(f"{module}.{name}")
            return Inert

        def persistent_load(self, identity):
            return Inert()

    stream = io.BytesIO(data)
    kept = Recorder(stream)
    try:
        while True:
            (kept if one_unpickler else Recorder(stream)).load()
    except Exception:
        return names


def random_uses(random):
    """A few values, and opcodes that combine them in every way."""
    values = [b"ca\nB\n", b"ca\nB\n)\x81", b"ca\nB\n)R", b"h\0", b"h\1", b"N", b"}", b")", b"2"]
    values += [b"N}" + text("x") + b"Ns\x86"]
    values += [b"}" + text(key) + b"ca\nB\n)\x81s" for key in ("x", "__setstate__", "extend")]
    uses = [
        b"b",
        b"}b",
        b"Na",
        b"NNs",
        b")R",
        b")\x81",
        b"q\0",
        b"q\1",
        b"0",
        b"\x85",
        b"R",
        b"(Ne",
    ]
    body = b"".join(
        random.choice(random.choice([values, uses])) for _ in range(random.randint(2, 8))
    )
    return b"\x80\x02ca\nB\nq\0)\x81q\1" + body + b"."


def misdeeds(data):
    """What Python's unpickler does that no ordinary pickle makes it do."""
    done = []

    class Watched(type):
        def __setattr__(cls, name, value):
            done.append("changed a class")

        __setitem__ = __setattr__

    class StandIn(metaclass=Watched):
        __init__ = __setitem__ = append = lambda self, *_: None

        def __call__(self, *arguments):
            done.append("called an object")

    class Loader(pickle.Unpickler):
        def find_class(self, module, name):
            return StandIn

    with contextlib.suppress(Exception):
        Loader(io.BytesIO(data)).load()
    return done
