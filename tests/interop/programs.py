"""Seeded, well-formed pickles over the default presets' names, as a tree that can be altered.

A program starts as a call that a library might write, with one or two parts replaced by anything
at all. Nothing here reads the presets' marks, so it does not share their assumptions.
"""

import io
import pickle
import struct
from dataclasses import dataclass, field

import torch

from picklegate.core.policy import catalog
from tests.support import binary, text


@dataclass
class Name:
    dotted: str


@dataclass(eq=False)
class Made:
    """A call, and what is then done to its result."""

    callee: object
    args: list
    opcode: bytes = b"R"
    pairs: list = field(default_factory=list)
    items: list = field(default_factory=list)
    states: list = field(default_factory=list)


def _resolve(dotted):
    module, name = dotted.rsplit(".", 1)
    try:
        return pickle.Unpickler(io.BytesIO()).find_class(module, name)
    except (ImportError, AttributeError):
        return None  # a name from another release


_LISTED = [name for preset in catalog.DEFAULTS for name in catalog.preset(preset).globals]
REAL = {name: found for name in sorted(_LISTED) if (found := _resolve(name)) is not None}
CLASSES = [name for name, found in REAL.items() if isinstance(found, type)]
FUNCTIONS = [name for name, found in REAL.items() if callable(found) and name not in CLASSES]
WORDS = ["made_up", "latin1", "cpu", "UTC", "O", "f8", "V8", "MT19937", "torch.sparse_coo", ""]
SPECIAL = ["__class__", "__dict__", "__setstate__", "__torch_function__", "__array_interface__"]
SPECIAL += ["__array__", "__index__", "__fspath__", "keys", "items", "data"]


def _by_module(names):
    modules = {}
    for name in names:
        modules.setdefault(name.rpartition(".")[0], []).append(name)
    return list(modules.values())


POOLS = [_by_module(names) for names in (CLASSES, CLASSES, FUNCTIONS, FUNCTIONS, REAL)]


def _lone_storage():
    buffer = io.BytesIO()
    torch.save(torch.zeros(4).untyped_storage(), buffer, _use_new_zipfile_serialization=False)
    return buffer.getvalue()


STORAGE = _lone_storage()


def made(dotted, *args, state=None, **more):
    return Made(Name(dotted), list(args), states=[] if state is None else [state], **more)


class Composer:
    def __init__(self, random):
        self.random = random

    def ordinary(self):
        return self.random.choice([self.tensor, self.subclass, self.array, self.generator])()

    def program(self):
        pick = self.random.choice
        root = [pick([self.ordinary, self.ordinary, self.subclass, self.plain])()]
        for _ in range(pick([1, 1, 2, 3])):
            self.replace_a_part(root)
        return root

    # What libraries write.

    def storage(self):
        return made("torch.storage._load_from_bytes", STORAGE)

    def rebuilder(self, depth):
        """One of torch's functions that rebuild a tensor, and arguments that it takes."""
        hooks = made("collections.OrderedDict")
        float32 = Name("torch.float32")
        view = [self.storage(), 0, (2,), (1,)]
        choices = {
            "tensor": lambda: view,
            "tensor_v2": lambda: [*view, False, hooks],
            "tensor_v3": lambda: [*view, False, hooks, Name("torch.uint16")],
            "qtensor": lambda: [*view, (Name("torch.per_tensor_affine"), 0.5, 0), False, hooks],
            "meta_tensor_no_storage": lambda: [float32, (2,), (1,), False],
        }
        if depth < 2:
            choices |= {
                "device_tensor_from_cpu_tensor": lambda: [self.tensor(2), float32, "cpu", False],
                "device_tensor_from_numpy": lambda: [self.array(), float32, "cpu", False],
                "parameter": lambda: [self.tensor(2), False, hooks],
                "sparse_tensor": lambda: [
                    made("torch.serialization._get_layout", "torch.sparse_coo"),
                    ([[0, 1]], self.tensor(2), (2,)),
                ],
            }
        name = self.random.choice(sorted(choices))
        return f"torch._utils._rebuild_{name}", choices[name]()

    def tensor(self, depth=0):
        numbers = made("torch.FloatTensor", [1.0, 2.0])
        roll = self.random.random()
        if roll < 0.3:
            function = "torch._utils._rebuild_parameter_with_state"
            return made(function, numbers, False, None, {"note": 1})
        if roll < 0.4:
            kind = self.random.choice(["Parameter", "Buffer"])
            return made(f"torch.nn.parameter.{kind}", numbers)
        if roll < 0.5:
            return made("torch.FloatTensor", state=(self.storage(), 0, (2,), (1,)))
        function, args = self.rebuilder(depth)
        return made(function, *args)

    def subclass(self):
        function, args = self.rebuilder(0)
        forwarder = "torch._tensor._rebuild_from_type" + self.random.choice(["", "_v2", "_v2"])
        return made(forwarder, Name(function), Name("torch.Tensor"), tuple(args), {"note": 1})

    def dtype(self, code=None):
        code = code or self.random.choice(["f8", "O8", "V16"])
        state = (3, "|", None, None, None, -1, -1, 63 if code == "O8" else 0)
        if code == "V16":
            fields = {"a": (self.dtype("O8"), 0), "b": (self.dtype("f8"), 8)}
            state = (3, "|", None, ("a", "b"), fields, 16, 1, 27)
        return made("numpy.dtype", code, False, True, state=state)

    def array(self):
        code = self.random.choice(["f8", "O8", "V16"])
        content = {"f8": b"A" * 16, "O8": [1, "a"], "V16": [(1, 0.5), ("a", 0.5)]}[code]
        state = (1, (2,), self.dtype(code), False, content)
        ndarray = Name("numpy.ndarray")
        roll = self.random.random()
        if roll < 0.15:
            return made("numpy._core.multiarray.scalar", self.dtype(), b"A" * 8)
        if roll < 0.3:
            return made("numpy._core.numeric._frombuffer", b"A" * 16, self.dtype(), (2,), "C")
        if roll < 0.5:
            masked = [Name("numpy.ma.MaskedArray"), ndarray, (0,), "b"]
            return made("numpy.ma.core._mareconstruct", *masked, state=(*state, bytes(2), None))
        return made("numpy._core.multiarray._reconstruct", ndarray, (0,), b"b", state=state)

    def generator(self):
        maker = "numpy.random._pickle.__bit_generator_ctor"
        numbers = {"state": 1, "inc": 1}
        state = {"bit_generator": "PCG64", "state": numbers, "has_uint32": 0, "uinteger": 0}
        seed = made("numpy.random.bit_generator.SeedSequence", 1)
        bits = made(maker, Name("numpy.random._pcg64.PCG64"), state=(state, seed))
        outer = self.random.choice(["__generator_ctor", "__randomstate_ctor"])
        args = self.random.choice([[bits], ["PCG64", Name(maker)]])
        return made(f"numpy.random._pickle.{outer}", *args)

    def plain(self):
        dict_class = Name("builtins.dict")
        counter = Name("collections.Counter")
        choices = [
            lambda: made("_codecs.encode", "a", "latin1"),
            lambda: made("builtins.bytearray", "a", "latin1"),
            lambda: made("builtins.str", b"a"),
            lambda: made("copyreg._reconstructor", counter, dict_class, {"a": 1}),
            lambda: made("copyreg.__newobj__", Name("builtins.bytes"), "a", "latin1"),
            lambda: made("collections.OrderedDict", state={"a": 1}, pairs=["a", 1]),
            lambda: made("collections.Counter", self.holder()),
            lambda: made("uuid.UUID", state={"int": 1}, opcode=b"\x81"),
            lambda: made("collections.defaultdict", self.partial()),
            lambda: made("zoneinfo.ZoneInfo", "UTC"),
            lambda: made("builtins.set", [self.holder(), self.holder()]),
            lambda: self.any_call(0),
        ]
        return self.random.choice(choices)()

    def partial(self):
        function = self.any_name()
        args = tuple(self.any_value(2) for _ in range(self.random.randrange(3)))
        return made("functools.partial", function, state=(function, args, {}, None))

    def holder(self, attributes=None):
        """An object that takes whatever attributes it is given."""
        attributes = attributes or {"data": {}}
        cls = self.random.choice(
            ["types.SimpleNamespace", "collections.UserDict", "collections.OrderedDict"]
        )
        return made(cls, state=attributes, opcode=b"\x81")

    def record(self, attributes):
        """A numpy record, which shows its one field as an attribute."""
        ((name, value),) = attributes.items()
        fields = {name: (self.dtype("O8"), 0)}
        state = (3, "|", None, (name,), fields, 8, 1, 27)
        dtype = made("numpy.dtype", Name("numpy.record"), False, True, state=state)
        empty = [Name("numpy.ndarray"), (0,), b"b"]
        contents = (1, (), dtype, False, [(value,)])
        array = made("numpy._core.multiarray._reconstruct", *empty, state=contents)
        return made("numpy._core.multiarray.scalar", dtype, array)

    # Anything at all.

    def any_name(self):
        # First a module and then one of its names, or storage classes would crowd out the rest.
        modules = self.random.choice(POOLS)
        return Name(self.random.choice(self.random.choice(modules)))

    def any_attributes(self, owner, depth):
        own = sorted(vars(REAL[owner.dotted])) if owner.dotted in CLASSES else []
        names = self.random.choice([own or SPECIAL, SPECIAL])
        return {self.random.choice(names): self.any_value(depth + 1) for _ in range(2)}

    def any_call(self, depth):
        callee = self.any_name()
        args = [self.any_value(depth + 1) for _ in range(self.random.randrange(4))]
        call = Made(callee, args, self.random.choice([b"R", b"R", b"\x81"]))
        roll = self.random.random()
        if roll < 0.3:
            attributes = self.any_attributes(callee, depth)
            call.states.append(self.random.choice([attributes, (None, attributes)]))
        elif roll < 0.4:
            call.pairs += [self.any_value(depth + 1), self.any_value(depth + 1)]
        elif roll < 0.5:
            call.items.append(self.any_value(depth + 1))
        return call

    def any_value(self, depth=0):
        pick = self.random.choice
        makers = [self.any_name, self.any_name, lambda: pick(WORDS)]
        makers.append(lambda: pick([None, True, 0, 1, 4, 8, 63, -1, b"A" * 16, (), [], {}]))
        if depth < 2:
            makers += [
                lambda: self.any_call(depth),
                lambda: self.holder(self.any_attributes(self.any_name(), depth)),
                lambda: pick([self.tensor, self.array, self.dtype, self.partial])(),
                lambda: pick([list, tuple])([self.any_value(depth + 1), self.any_value(depth + 1)]),
            ]
        return pick(makers)()

    # Alterations.

    def replace_a_part(self, root):
        """Swap one global for another, share a value between two places, or put anything in."""
        pick = self.random.choice
        places = list(_places(root))
        shallow = [place for place in places if place.depth <= 1]
        names = [place for place in pick([places, shallow]) if isinstance(place.value, Name)]
        objects = [place.value for place in places if isinstance(place.value, Made | dict | list)]
        roll = self.random.random()
        if names and roll < 0.35:
            pick(names).put(self.any_name())
        elif objects and roll < 0.45:
            pick(places).put(pick(objects))
        else:
            pick(pick([places, shallow])).put(self.any_value())

    def plant(self, root, names):
        """Give objects in the program one of these attributes, with a callable for its value."""
        value = self.partial() if self.random.random() < 0.1 else self.any_name()
        attribute = {self.random.choice(names): value}
        places = list(_places(root))
        dicts = [place.value for place in places if isinstance(place.value, dict)]
        objects = [place for place in places if isinstance(place.value, Made)]
        if dicts and self.random.random() < 0.7:
            for each in self.random.choice([dicts, [self.random.choice(dicts)]]):
                each.update(attribute)
        elif objects:
            wrap = self.random.choice([self.holder, self.holder, self.record])
            self.random.choice(objects).put(wrap(attribute))


@dataclass
class _Place:
    value: object
    put: object
    depth: int


def _places(root):
    """Every place in a program where a value lies, with a function that replaces it."""
    seen = set()

    def inside(value, put, depth):
        yield _Place(value, put, depth)
        if id(value) in seen and not isinstance(value, tuple):
            return
        seen.add(id(value))
        if isinstance(value, Made):
            for parts in (value.args, value.pairs, value.items, value.states):
                yield from among(parts, range(len(parts)), depth)
        elif isinstance(value, list):
            yield from among(value, range(len(value)), depth)
        elif isinstance(value, dict):
            yield from among(value, list(value), depth)
        elif isinstance(value, tuple):
            for at, item in enumerate(value):

                def put_item(new, at=at):
                    put((*value[:at], new, *value[at + 1 :]))

                yield from inside(item, put_item, depth + 1)

    def among(container, keys, depth):
        for key in keys:

            def put(new, key=key):
                container[key] = new

            yield from inside(container[key], put, depth + 1)

    return among(root, [0], 0)


def assemble(root, shares_words=False):
    """The program as a pickle. A value that occurs twice is fetched from the memo.

    With `shares_words`, so is a module's name, as Python's own pickler does it.
    """
    memo = {}
    begun = set()

    def remember(value):
        memo[id(value)] = len(memo)
        return b"\x94"

    def word(value):
        if not shares_words:
            return text(value)
        if value in memo:
            return b"j" + struct.pack("<I", memo[value])
        memo[value] = len(memo)
        return text(value) + b"\x94"

    def several(values):
        return b"(" + b"".join(map(one, values))

    def one(value):
        if isinstance(value, Made | list | dict) and id(value) in memo:
            return b"j" + struct.pack("<I", memo[id(value)])
        if isinstance(value, Name):
            module, _, name = value.dotted.rpartition(".")
            return word(module) + text(name) + b"\x93"
        if isinstance(value, Made):
            return call(value)
        if isinstance(value, tuple):
            return several(value) + b"t"
        if isinstance(value, list):
            return b"]" + remember(value) + several(value) + b"e"
        if isinstance(value, dict):
            start = b"}" + remember(value)
            return start + several(part for pair in value.items() for part in pair) + b"u"
        if isinstance(value, str):
            return text(value)
        if isinstance(value, bytes):
            return binary(value)
        return pickle.dumps(value, 2)[2:-1]

    def call(value):
        if value in begun:
            raise RecursionError("a call is among its own arguments")
        begun.add(value)
        opcodes = one(value.callee) + several(value.args) + b"t" + value.opcode + remember(value)
        if value.items:
            opcodes += several(value.items) + b"e"
        if value.pairs:
            opcodes += several(value.pairs) + b"u"
        return opcodes + b"".join(one(state) + b"b" for state in value.states)

    return b"\x80\x04" + one(root[0]) + b"."
