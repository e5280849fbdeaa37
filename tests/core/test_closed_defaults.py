"""The promise that a pass on the default presets means data only, rule by rule.

Nothing here is loaded. tests/interop/test_closed_defaults.py gives such files to the real loaders.
"""

import array
import collections
import datetime
import decimal
import fractions
import functools
import pathlib
import pickle
import re
import time
import types
import uuid

import pytest

from picklegate.core.opcodes import machine, memory
from picklegate.core.policy import catalog
from tests.core.opcodes.test_pickles import object_wrapper, wrapper
from tests.core.policy.test_uses import LONG, rules_of, state
from tests.support import GOOD, bare, binary, call, pickled, ref, text

FROM_TYPE = "torch._tensor._rebuild_from_type_v2"
FROM_CPU = "torch._utils._rebuild_device_tensor_from_cpu_tensor"
WITH_STATE = "torch._utils._rebuild_parameter_with_state"
REBUILD = ref("torch._utils._rebuild_tensor_v2")
TENSOR = call("torch.FloatTensor")
A_CLASS = ref("numpy.object_")


def number(value):
    return b"J" + value.to_bytes(4, "little", signed=True)


def row(*items):
    return b"(" + b"".join(items) + b"t"


def listed(*items):
    return b"](" + b"".join(items) + b"e"


def namespace(key, value):
    return call("types.SimpleNamespace") + state(key, value) + b"b"


def dtype_state(subarray=b"N", names=b"N", fields=b"N", size=-1, alignment=1, flags=0):
    numbers = map(number, (size, alignment, flags))
    return row(number(3), text("|"), subarray, names, fields, *numbers)


def dtype(code, **parts):
    return call("numpy.dtype", text(code), b"\x89\x88") + dtype_state(**parts) + b"b"


def record(size, flags, **fields):
    entries = [text(name) + row(kind, number(at)) for name, (kind, at) in fields.items()]
    names = row(*map(text, fields))
    return dtype("V1", names=names, fields=b"}(" + b"".join(entries) + b"u", size=size, flags=flags)


def array_of(element, items):
    empty = call("numpy._core.multiarray._reconstruct", ref("numpy.ndarray"), b"K\0\x85", b"C\1b")
    return empty + row(b"K\1", b"K\1\x85", element, b"\x89", items) + b"b"


def masked(element, items, fill_value):
    classes = ref("numpy.ma.MaskedArray") + ref("numpy.ndarray")
    empty = call("numpy.ma.core._mareconstruct", classes, b"K\0\x85", text("b"))
    return empty + row(b"K\1", b"K\1\x85", element, b"\x89", items, b"C\1\0", fill_value) + b"b"


def array_with(*parts, rebuild="numpy._core.multiarray._reconstruct"):
    return call(rebuild, ref("numpy.ndarray")) + row(b"K\1", *parts) + b"b"


def one_field(entry, name=None, names=None):
    """A dtype of eight bytes, with its field's entry spelled out."""
    name = name or text("a")
    return dtype("V8", names=names or row(name), fields=b"}" + name + entry + b"s", size=8)


def partial(function, args=b")", keywords=b"}", attributes=b"N"):
    # The function is memoized, as Python does it.
    made = call("functools.partial", ref(function) + b"r\0\0\0\1")
    return made + row(b"j\0\0\0\1", args, keywords, attributes) + b"b"


NEW_DTYPE = call("numpy.dtype", text("f8"), b"\x89\x88")
OBJECT = dtype("O8", flags=63)
FLOAT = dtype("f8")
TO_FIELD = record(8, 27, to=(OBJECT, 0))
DECOY = namespace("to", A_CLASS)
STORE = b"r\1\0\0\1"
FETCH = b"j\1\0\0\1"
ORDERED = call("collections.OrderedDict")

IRREGULAR = {
    "a function in a list": listed(REBUILD),
    "a function as an attribute": namespace("f", ref("torch.jit._pickle.build_intlist")),
    "a function as a factory": call("collections.defaultdict", REBUILD),
    "a function in a slice": call("builtins.slice", REBUILD),
    "a function in arguments that are also stored": (
        ref(FROM_TYPE) + row(REBUILD, ref("torch.Tensor"), b")}") + STORE + b"R0" + FETCH
    ),
    "another class for a tensor": call(FROM_TYPE, REBUILD, ref("collections.Counter"), b")}"),
    "another function for a rebuilder": call(
        FROM_TYPE, ref("torch._utils._rebuild_parameter"), ref("torch.Tensor"), b")}"
    ),
    "another class for an array": call(
        "numpy.ma.core._mareconstruct", ref("builtins.str"), ref("numpy.ndarray"), b")N"
    ),
    "another class for a bit generator": call(
        "numpy.random._pickle.__bit_generator_ctor", ref("builtins.str")
    ),
    "another class for a base": call(
        "copyreg._reconstructor", ref("pathlib.Path"), ref("pathlib.Path"), b"N"
    ),
    "a scalar type called": call("numpy.str_", binary(b""), text("idna")),
    "a codec for encode": call("_codecs.encode", text("a"), text("made_up")),
    "a codec for str": call("builtins.str", binary(b"a"), text("made_up")),
    "a codec for bytearray": call("builtins.bytearray", text("a"), text("made_up")),
    "a codec for a version": call("torch.torch_version.TorchVersion", binary(b"a"), text("idna")),
    "an error handler": call("builtins.bytes", text("a"), text("latin1"), text("made_up")),
    "a codec by keyword": ref("builtins.str") + b")" + state("encoding", text("idna")) + b"\x92",
    "a codec through copyreg": call("copyreg.__newobj_ex__", ref("builtins.str"), b")}"),
    "state for a shared value": call("zoneinfo.ZoneInfo", text("UTC")) + b"}b",
    "state for a path": call("pathlib.PosixPath") + b"}b",
    "items for what a helper hands back": call("torch.jit._pickle.build_intlist", b"}") + b"NNs",
    "items for a wrapper of a dict": bare("collections.UserDict") + b"NNs",
    "items for an array": array_of(OBJECT, b"]") + b"NNs",
    "attributes as an argument": call("types.SimpleNamespace", b"}"),
    "attributes that are computed": ORDERED + call("builtins.dict", b"]") + b"b",
    "a slot whose name is computed": ORDERED + b"N}" + call("builtins.str") + b"Ns\x86b",
    "a class under a computed name": ORDERED + b"}" + call("builtins.str") + A_CLASS + b"sb",
    "a decoy by a computed name": call("builtins.list", ORDERED + b"}" + TENSOR + b"Nsb"),
    "another object's attributes": ORDERED + b"N" + state("__dict__", b"}") + b"\x86b",
    "a special method": namespace("__torch_function__", A_CLASS),
    "a decoy as an argument": call(FROM_CPU, DECOY, b"NNN"),
    "a decoy deep in an argument": call("torch.FloatTensor", listed(row(state("a", DECOY)))),
    "a decoy that is put there later": (
        b"]" + STORE + b"0" + call("builtins.slice", FETCH) + b"0" + FETCH + DECOY + b"a"
    ),
    "a decoy in another's attribute": call("torch.FloatTensor", namespace("data", DECOY)),
    "a decoy in state that is read": TENSOR + row(DECOY, b"NNN") + b"b",
    "a decoy among an array's numbers": array_of(FLOAT, listed(DECOY)),
    "a decoy as a key": b"}" + DECOY + b"Ns",
    "a decoy in a set": b"\x8f(" + DECOY + b"\x90",
    "a decoy in a persistent id": row(text("storage"), DECOY) + b"Q",
    "a decoy by its slots": call("builtins.list", ORDERED + b"N" + state("a", A_CLASS) + b"\x86b"),
    "a decoy by a member": call(
        "builtins.list", namespace("a", call("builtins.getattr", ref("numpy.ndarray"), text("T")))
    ),
    "a decoy by a partial": call("builtins.list", namespace("to", partial("builtins.tuple"))),
    "a record with a class": call("builtins.list", array_of(TO_FIELD, listed(row(A_CLASS)))),
    "a record with an address": call(
        "builtins.list", array_of(record(8, 27, __cuda_array_interface__=(OBJECT, 0)), b"]")
    ),
    "an address for numpy": call("torch.FloatTensor", namespace("__array_interface__", b"}")),
    "a parameter as a decoy": call(
        FROM_CPU, call(WITH_STATE, TENSOR, b"\x89N", state("to", A_CLASS)), b"NNN"
    ),
    "a tensor as a decoy": call(
        FROM_CPU, call(FROM_TYPE, REBUILD, ref("torch.Tensor"), b")", state("to", A_CLASS)), b"NNN"
    ),
    "a decoy made of a tensor that is still in use": call(
        FROM_TYPE, ref(FROM_CPU), ref("torch.Tensor"), row(TENSOR), state("to", A_CLASS)
    ),
    "a decoy whose class runs code for attributes": call(
        FROM_TYPE, REBUILD, ref("torch.nn.parameter.Buffer"), b")", state("to", A_CLASS)
    ),
    "a partial that is handed back": call(
        "torch.jit._pickle.build_intlist", partial("builtins.set")
    ),
    "a partial after other objects": (
        call("torch.jit._pickle.build_intlist", TENSOR) * 2
        + call("torch.jit._pickle.build_intlist", call("functools.partial", A_CLASS))
    ),
    "a tensor that shares the file's dict": call(
        "torch._tensor._rebuild_from_type", REBUILD, ref("torch.nn.parameter.Parameter"), b")}"
    ),
    "a write into a parameter": call(WITH_STATE, TENSOR, b"\x89N", state("real", TENSOR)),
    "a write into a tensor": call(
        FROM_TYPE, REBUILD, ref("torch.Tensor"), b")", state("imag", b"N")
    ),
    "a computed attribute of a tensor": call(
        WITH_STATE, TENSOR, b"\x89N", b"}" + call("builtins.str") + b"Ns"
    ),
    "an array with memory before its state": call(
        "numpy._core.multiarray._reconstruct", ref("numpy.ndarray"), b"K\1\x85", b"C\1b"
    ),
    "a class for a missing string": call(
        "numpy._core._internal._convert_to_stringdtype_kwargs", b"K\1", A_CLASS
    ),
    "a field that hides behind another": dtype(
        "V16",
        names=row(text("a")),
        fields=(
            state("a", row(record(16, 27, o=(OBJECT, 0), f=(FLOAT, 8)), b"K\0"))
            + (text("b") + row(record(16, 27, f=(FLOAT, 0), o=(OBJECT, 8)), b"K\0") + b"s")
        ),
        size=16,
        flags=27,
    ),
    "a view of another array": call("numpy._core.numeric._frombuffer", array_of(OBJECT, b"]")),
    "a decoy in place of an array": object_wrapper(b"\x89") + pickled(DECOY),
    "a decoy as a fill value": masked(OBJECT, b"]", DECOY),
    "fields with one name": dtype(
        "V8",
        names=row(text("a")),
        fields=state("a", row(OBJECT, b"K\0")) + text("a") + row(FLOAT, b"K\0") + b"s",
        size=8,
    ),
    "fields whose long names differ late": dtype(
        "V8",
        names=row(text("n" * 5000 + "a")),
        fields=(
            state("n" * 5000 + "a", row(OBJECT, b"K\0"))
            + (text("n" * 5000 + "b") + row(FLOAT, b"K\0") + b"s")
        ),
        size=8,
    ),
    "a class in place of an array": object_wrapper(b"\x89") + pickled(A_CLASS),
    "a partial in place of an array": object_wrapper(b"\x89") + pickled(partial("builtins.set")),
    "items for what an array turned out to be": object_wrapper(b"\x89") + pickled(b"}") + b"NNs",
    "the source of a default class": row(text("module"), ref("pathlib.Path"), b"NN") + b"Q",
    "a partial of an array class": partial("numpy.ndarray", b"K\1\x85"),
    "a partial with a codec": partial("builtins.str", row(binary(b""), text("idna"))),
    "a codec for a partial": partial("builtins.str", row(binary(b""))) + row(text("idna")) + b"R",
    "keywords that a partial gets later": (
        partial("builtins.str", keywords=b"}" + STORE) + b"0" + FETCH + b"NNs"
    ),
    "a dtype from a format": call("numpy.dtype", text("(2,)f8,O")),
    "state for a shared dtype": call("numpy.dtype", text("f8")) + dtype_state() + b"b",
    "state for a dtype in use": (
        call("numpy.dtype", text("f8"), b"\x89\x88") + b"20" + dtype_state() + b"b"
    ),
    "objects that are denied": dtype("O8", flags=0),
    "objects that are not listed": dtype("O8", flags=1),
    "numbers as objects": dtype("i8", flags=63),
    "numbers as pointers": dtype("i8", flags=4),
    "bytes as objects": dtype("V8", size=8, flags=63),
    "fields of objects that are not listed": record(8, 17, a=(FLOAT, 0)),
    "no alignment": dtype("V8", size=8, alignment=0),
    "part of a character": dtype("U1", size=5),
    "a field of objects that is denied": record(8, 16, a=(OBJECT, 0)),
    "a field outside the element": record(8, 16, a=(FLOAT, 1)),
    "a field before the element": record(8, 16, a=(FLOAT, -8)),
    "a number over an object": record(16, 27, a=(OBJECT, 0), b=(FLOAT, 7)),
    "an object over a number": record(16, 27, a=(FLOAT, 0), b=(OBJECT, 7)),
    "a field without state": record(8, 16, a=(call("numpy.dtype", text("O")), 0)),
    "a field with no name": dtype("V8", names=b")", fields=state("a", row(FLOAT, b"K\0")), size=8),
    "a name with no field": dtype("V8", names=row(text("a")), fields=b"}", size=8),
    "fields of an object": dtype(
        "O8", names=row(text("a")), fields=state("a", row(FLOAT, b"K\0")), flags=63
    ),
    "objects in a number": dtype("i8", subarray=row(OBJECT, b")"), flags=0),
    "a subarray of another size": dtype("V8", subarray=row(FLOAT, b"K\2\x85"), size=8),
    "a subarray and fields": dtype(
        "V8", subarray=row(FLOAT, b")"), names=b")", fields=b"}", size=8
    ),
    "fields that change later": (
        dtype("V8", names=b")", fields=b"}" + STORE, size=8) + b"0" + FETCH + b"NNs"
    ),
    "a decoy for a parameter's tensor": call(WITH_STATE, DECOY, b"\x89N}"),
    "a decoy for an array's shape": array_with(DECOY, OBJECT, b"\x89]"),
    "a decoy in an array's shape": array_with(row(DECOY), OBJECT, b"\x89]"),
    "a decoy for an array's order": array_with(b")", OBJECT, DECOY, b"]"),
    "a decoy for an array's dtype": array_with(b")", DECOY, b"\x89]"),
    "a decoy for an array's objects": array_with(b")", OBJECT, b"\x89", DECOY),
    "a decoy after an array's objects": array_with(b")", OBJECT, b"\x89]", DECOY),
    "a decoy for an array's state": array_with()[:-5] + DECOY + b"b",
    "a decoy in a masked array": array_with(
        b")", OBJECT, b"\x89", listed(DECOY), rebuild="numpy.ma.core._mareconstruct"
    ),
    "a decoy in a dict that is built at once": call("builtins.list", b"(N" + DECOY + b"d"),
    "a decoy that is built at once": call(
        "builtins.list", ORDERED + b"(" + text("to") + A_CLASS + b"db"
    ),
    "a decoy from an array's own pickle": call(
        "builtins.list", object_wrapper(b"\x89") + pickled(listed(DECOY))
    ),
    "a partial with a list of arguments": partial("builtins.set") + b"]R",
    "state for a dtype that is no copy": (
        call("numpy.dtype", text("f8"), b"\x89\x89") + dtype_state() + b"b"
    ),
    "a dtype's state in a dict": NEW_DTYPE + b"}b",
    "a dtype's state without flags": NEW_DTYPE + dtype_state()[:-6] + b"tb",
    "flags that are no number": NEW_DTYPE + dtype_state()[:-6] + b"Ntb",
    "a dtype of an unknown version": FLOAT.replace(number(3), number(5)),
    "a size that is no number": dtype("V8", size=8).replace(number(8), b"N"),
    "an alignment that is no number": dtype("V8", size=8).replace(number(1), b"N"),
    "a negative size": dtype("V8", size=-1),
    "a character and a half": dtype("U1", size=6),
    "names without fields": dtype("V8", names=row(text("a")), size=8),
    "fields without names": dtype("V8", fields=state("a", row(FLOAT, b"K\0")), size=8),
    "a field that is no tuple": one_field(b"N"),
    "a field without an offset": one_field(row(FLOAT)),
    "a field whose offset is no number": one_field(row(FLOAT, b"N")),
    "a field one byte before the element": one_field(row(FLOAT, number(-1))),
    "a field that has no dtype": one_field(row(b"N", b"K\0")),
    "a field that is listed under a number": one_field(row(FLOAT, b"K\0"), name=b"K\1"),
    "a field's name that is a list": one_field(row(FLOAT, b"K\0"), names=row(b"]")),
    "an object in less room than a pointer": record(4, 27, a=(dtype("O4", flags=63), 0)),
    "a subarray that is no tuple": dtype("V8", subarray=b"K\1", size=8),
    "a subarray without a shape": dtype("V8", subarray=row(FLOAT), size=8),
    "a subarray of no dtype": dtype("V8", subarray=row(b"N)"), size=8),
    "a subarray of 65 dimensions": dtype("V8", subarray=row(FLOAT, row(b"K\1" * 65)), size=8),
}
DANGEROUS = {
    "a stored partial class": ref("functools.partial"),
    "a partial of a default function": partial("_codecs.encode"),
    "a partial of an object": call("functools.partial", TENSOR),
    "a partial with keywords": partial("builtins.str", keywords=state("encoding", text("idna"))),
    "a partial with attributes": partial("builtins.str", attributes=state("a", b"N")),
    "a partial that changes its function": (
        call("functools.partial", ref("builtins.int")) + row(A_CLASS, b")NN") + b"b"
    ),
    "a partial with computed arguments": partial("builtins.str", call("builtins.tuple", b"]")),
    "a partial with state twice": partial("builtins.int") + row(A_CLASS, b")NN") + b"b",
    "a call of a partial without state": call("functools.partial", A_CLASS) + b")R",
    "a partial of getattr": partial("builtins.getattr"),
    "a partial that is called without state": call("functools.partial", A_CLASS) + b")R",
    "a partial with two arguments": call("functools.partial", ref("builtins.int"), b"N"),
    "a partial whose state is no tuple": call("functools.partial", A_CLASS) + b"Nb",
    "a partial with too little state": partial("builtins.int", attributes=b""),
}
ORDINARY = {
    "stored types": listed(A_CLASS, ref("builtins.str"), ref("torch.Tensor"), ref("numpy.ndarray")),
    "a type as a factory": call("collections.defaultdict", ref("builtins.list")),
    "a type as an attribute": state("args", DECOY),
    "a version as an attribute": namespace("__version__", text("1")),
    "an attribute whose name is computed": ORDERED + b"}" + call("builtins.str") + b"Nsb",
    "a tensor's names on another object": namespace("real", TENSOR),
    "a decoy in a masked array": masked(OBJECT, listed(DECOY), b"N"),
    "a decoy in a decoy": namespace("inner", DECOY),
    "a decoy in an ordered dict": ORDERED + text("args") + DECOY + b"s",
    "a decoy in an array of objects": array_of(OBJECT, listed(DECOY)),
    "a dtype as an attribute": call("builtins.list", namespace("dtype", ref("torch.float32"))),
    "a type on a parameter": call(WITH_STATE, TENSOR, b"\x89N", state("kind", A_CLASS)),
    "a type on a tensor": call(FROM_TYPE, REBUILD, ref("torch.Tensor"), b")", state("a", A_CLASS)),
    "Python 2's bytearray": call("builtins.bytearray", text("a"), text("latin-1")),
    "a dtype by its name": call("numpy.dtype", text("float32")),
    "a record with objects": record(16, 27, a=(OBJECT, 0), b=(FLOAT, 8)),
    "a class in a record": array_of(TO_FIELD, listed(row(A_CLASS))),
    "one record": call("numpy._core.multiarray.scalar", TO_FIELD, array_of(TO_FIELD, listed(b"N"))),
    "numbers that share bytes": record(8, 16, a=(FLOAT, 0), b=(FLOAT, 0)),
    "a subarray of objects": dtype("V16", subarray=row(OBJECT, b"K\2\x85"), size=16, flags=63),
    "an array in a record": call(
        "builtins.list", array_of(TO_FIELD, listed(row(array_of(FLOAT, binary(bytes(8))))))
    ),
    "a joblib array as an argument": call("builtins.list", wrapper() + bytes(6)),
    "text of no characters": dtype("U0", size=0),
    "text of one character": dtype("U1", size=4),
    "an empty field within an object": record(8, 27, a=(OBJECT, 0), b=(dtype("S0", size=0), 4)),
    "numbers that share bytes beside an object": record(
        16, 27, a=(FLOAT, 0), b=(FLOAT, 0), c=(OBJECT, 8)
    ),
    "a field with a long name": one_field(row(FLOAT, b"K\0"), name=text("a" * 5000)),
    "a subarray of 64 dimensions": dtype("V8", subarray=row(FLOAT, row(b"K\1" * 64)), size=8),
    "a partial whose keywords come from the memo": (
        b"}" + STORE + b"0" + partial("builtins.set", keywords=FETCH)
    ),
}
EXPECTED = {
    **{name: (opcodes, {"irregular"}) for name, opcodes in IRREGULAR.items()},
    **{name: (opcodes, {"dangerous"}) for name, opcodes in DANGEROUS.items()},
    **{name: (opcodes, set()) for name, opcodes in ORDINARY.items()},
}
# Enough to reach the quick loop, which then meets the same opcodes three times over.
PADDING = ref("builtins.int") + b"0" + b"N0" * 600


@pytest.mark.parametrize("start", [b"", PADDING], ids=["short", "padded"])
@pytest.mark.parametrize("name", EXPECTED)
def test_each_rule_holds_at_any_length(name, start):
    opcodes, rules = EXPECTED[name]
    if start:
        # A memo with gaps keeps the quick loop away.
        start += b"N\x94\x940"
        opcodes = opcodes.replace(b"\0\0\0\1", b"\0\0\0\0").replace(b"\1\0\0\1", b"\1\0\0\0")
    assert rules_of(pickled(start, (opcodes + b"0") * 3, b"N0" * 9, b"N"), "") == rules


@pytest.mark.parametrize(
    ("remembered", "use"),
    [
        (text("__dict__"), lambda get: ORDERED + b"N}" + get + b"}s\x86b"),
        (state("to", A_CLASS), lambda get: call("builtins.list", ORDERED + get + b"b")),
        (text("made_up"), lambda get: call("builtins.str", binary(b""), get)),
        (partial("builtins.set"), lambda get: call("builtins.list", namespace("to", get))),
        (
            row(text("MT19937"), ref("numpy.random._pickle.__bit_generator_ctor")),
            lambda get: None,
        ),
    ],
    ids=["a name", "state", "a codec", "a partial", "arguments"],
)
def test_what_the_memo_forgets_is_not_lost(remembered, use):
    remembered = remembered.replace(b"\0\0\0\1", b"\0\0\0\0")
    get = b"j" + (70_000).to_bytes(4, "little")
    if use(get):
        opcodes = [remembered, b"\x940", b"N0" * 20_000, use(get)]
    else:
        maker = ref("numpy.random._pickle.__generator_ctor")
        opcodes = [maker, remembered, b"\x94R0", b"N0" * 20_000, get]
    assert rules_of(pickled(LONG, *opcodes), "allow: [pkg.First]") == {"irregular"}


@pytest.mark.parametrize("protocol", range(6))
def test_what_python_really_writes_passes(protocol):
    ordered = collections.OrderedDict(a=1)
    ordered._metadata = {"": {"version": 1}}
    values = [
        ordered,
        {1, 2},
        frozenset([b"\xff"]),
        bytearray(b"\xff"),
        (1j, range(3), slice(..., None), object()),
        array.array("i", [1]),
        collections.Counter("ab"),
        collections.deque([1], 2),
        collections.ChainMap({"a": 1}),
        collections.UserDict(a=1),
        collections.UserList([1]),
        collections.UserString("a"),
        collections.defaultdict(collections.OrderedDict, a=ordered),
        collections.defaultdict(functools.partial(collections.defaultdict, int)),
        datetime.datetime(2020, 1, 2, tzinfo=datetime.timezone.utc),
        (decimal.Decimal(1), fractions.Fraction(1, 3), pathlib.PurePosixPath("a")),
        (re.compile("a"), time.gmtime(0), uuid.UUID(int=1)),
        types.SimpleNamespace(kind=float, inner=types.SimpleNamespace(factory=list)),
    ]
    assert rules_of(pickle.dumps(values, protocol), "") == set()


def test_a_log_of_many_pickles_with_decoys_is_checked_once():
    entry = pickle.dumps({"args": types.SimpleNamespace(kind=float), "seen": {1, 2}}, 3)
    assert rules_of(entry * 3000, "") == set()
    assert rules_of(entry * 3 + pickled(call("builtins.list", DECOY)) + entry, "") == {"irregular"}


def test_arrays_that_share_their_elements_are_not_walked_again_and_again():
    shared = listed(*[b"]"] * 5000) + STORE + b"0"
    arrays = [array_of(OBJECT, listed(FETCH)) + b"0"] * 3000
    assert rules_of(pickled(TO_FIELD, shared, *arrays), "") == set()


def test_a_decoy_is_followed_through_a_memo_that_is_kept():
    first = pickled(DECOY, b"q\0")
    assert rules_of(first + pickled(call("builtins.list", b"h\0")), "") == {"irregular"}


def test_an_arrays_first_byte_excuses_no_call_that_could_work():
    program = b"o."
    array = wrapper(shape=b"K\2\x85") + program
    assert rules_of(pickled(b"(", TENSOR, array, b"t"), "") == set()
    assert rules_of(pickled(b"(", call("functools.partial", A_CLASS), array, b"t"), "") != set()
    assert rules_of(pickled(b"(", ref("types.SimpleNamespace"), array, b"t"), "") == {"irregular"}


def test_a_partial_counts_as_a_use_of_what_it_wraps():
    stored = pickled(partial("torch.nn.modules.normalization.LayerNorm", keywords=state("a", b"N")))
    called = stored[:-1] + b")R."
    assert rules_of(stored, "") == {"not-allowed"}
    assert rules_of(stored, "presets: [torch-modules]") == set()
    assert rules_of(called, "presets: [torch-modules]") == {"irregular"}
    admitted = "allow: [{global: functools.partial, paths: [m.pkl], reason: Reviewed.}]"
    assert rules_of(called, f"presets: [torch-modules]\n{admitted}") == set()


def test_each_kind_that_a_mark_asks_for_exists():
    names = [name for preset in catalog.DEFAULTS for name in catalog.preset(preset).globals]
    every = [catalog.marks(name) for name in names]
    asked_for = {kind for marks in every for kind in [*marks.takes.values(), *marks.calls.values()]}
    assert asked_for - {None} <= {marks.kind for marks in every}
    assert not any(marks.sealed or marks.effects for marks in every)
    assert not any(None in marks.calls.values() for marks in every)


@pytest.mark.parametrize(
    ("opcodes", "rules"),
    [
        (namespace("to", ref("pkg.make")), set()),
        (namespace("to", partial("pkg.make")), set()),
        (namespace("to", call("builtins.getattr", ref("pkg.Color"), text("RED"))), set()),
        (call("pkg.make", DECOY), set()),
        (partial("pkg.make", row(DECOY)), {"irregular"}),
        (call("numpy.dtype", ref("pkg.bfloat16"), b"\x89\x88") + dtype_state() + b"b", set()),
        (one_field(row(FLOAT.replace(ref("numpy.dtype"), ref("pkg.make")), b"K\0")), {"irregular"}),
    ],
    ids=["function", "partial", "member", "object", "decoy in a partial", "dtype", "false dtype"],
)
def test_an_entry_vouches_for_its_own_name_and_no_more(opcodes, rules):
    assert rules_of(pickled(call("builtins.list", opcodes)), "allow: [pkg.*, pkg.Color]") == rules


BIT_GENERATOR = "numpy.random._pickle.__bit_generator_ctor"


@pytest.mark.parametrize(
    ("harmless", "irregular"),
    [
        (call(BIT_GENERATOR, ref("numpy.random._pcg64.PCG64")), call(BIT_GENERATOR, A_CLASS)),
        (call(BIT_GENERATOR, b"\x96" + bytes(8)), call(BIT_GENERATOR, ORDERED)),
        (
            call("builtins.bytes", text("a"), text("latin1")),
            call("builtins.bytes", text("a"), text("made_up")),
        ),
        (namespace("a", b"N"), namespace("__torch_function__", A_CLASS)),
    ],
    ids=["another global", "an object for data", "another codec", "another attribute"],
)
def test_the_quick_loop_does_not_take_one_use_for_an_earlier_one(harmless, irregular):
    assert rules_of(pickled(PADDING, harmless * 2, b"N" * 20), "") == set()
    assert rules_of(pickled(PADDING, harmless * 2, irregular, b"N" * 20), "") == {"irregular"}


@pytest.fixture
def short_memory(monkeypatch):
    """Have the reader forget at once what it otherwise forgets after thousands of opcodes."""
    monkeypatch.setattr(machine, "BATCH", 1)
    monkeypatch.setattr(memory, "NEVER_FORGOTTEN", 0)
    monkeypatch.setattr(memory, "TIDY_EVERY", 1)


# The quick loop stops at each of these numbers, which is when the reader tidies its memo.
LATER = b"I0\n0" * 3


def forgotten(value):
    return value + b"\x940" + LATER + b"h\0"


@pytest.mark.parametrize(
    ("opcodes", "rules"),
    [
        (ORDERED + forgotten(b"N" + state("__dict__", b"}") + b"\x86") + b"b", {"irregular"}),
        (ORDERED + b"}" + forgotten(text("_metadata")) + b"Nsb", set()),
        (dtype("V8", subarray=forgotten(row(FLOAT, b")")), size=8), set()),
        (forgotten(call("_codecs.encode", text("a"), text("latin1"))) + b")R", {"irregular"}),
        (
            call(
                "torch.storage._load_from_bytes",
                forgotten(call("_codecs.encode", text(GOOD.decode("latin-1")), text("latin1"))),
            ),
            set(),
        ),
    ],
    ids=["state", "an attribute's name", "a subarray", "a callee", "a nested file"],
)
def test_forgetting_changes_no_verdict(opcodes, rules, short_memory):
    assert rules_of(pickled(opcodes), "") == rules


@pytest.mark.parametrize(
    ("helper", "rest"),
    [("copyreg.__newobj__", b""), ("copyreg._reconstructor", ref("builtins.object") + b"N")],
    ids=["newobj", "reconstructor"],
)
def test_forgotten_arguments_do_not_hide_that_a_class_is_stored(helper, rest, short_memory):
    created = ref(helper) + row(ref("accelerate.state.PartialState"), rest) + b"\x94R" + LATER
    assert rules_of(pickled(created), "presets: [huggingface]") == set()
    assert rules_of(pickled(created, b"h\0"), "presets: [huggingface]") == {"dangerous"}


def test_a_forgotten_object_is_still_an_object(short_memory):
    encoded = forgotten(call("_codecs.encode", text("a"), text("latin1")))
    assert rules_of(pickled(call(BIT_GENERATOR, encoded)), "") == {"irregular"}


def test_keywords_count_after_other_arguments():
    opcodes = ref("builtins.int") + row(text("7")) + state("base", b"K\x08") + b"\x92"
    assert rules_of(pickled(opcodes), "") == {"irregular"}


def test_some_columns_of_a_record_array_keep_the_flags_of_its_objects():
    assert not rules_of(pickled(array_of(record(16, 27, a=(FLOAT, 0)), b"]K\1\x85a")))
