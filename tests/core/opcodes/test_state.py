"""What calls and state are given: an array's objects, and bytes that could be a pickle."""

import functools
import pickle

import pytest

from picklegate.core.opcodes import machine, memory
from tests.core.test_closed_defaults import FLOAT, dtype, listed, row
from tests.support import (
    CANARY,
    GUARD,
    bare,
    binary,
    call,
    names_in,
    pickled,
    problems_in,
    read,
    ref,
    text,
)

MISCOUNTED = "an array is not given as many objects as its shape says"


@pytest.fixture(params=["short", "long"], autouse=True)
def each_way_of_reading(request, monkeypatch):
    if request.param == "long":
        monkeypatch.setattr(machine, "BATCH", 1)
        monkeypatch.setattr(memory, "NEVER_FORGOTTEN", 0)


def array(shape, elements, element=None):
    empty = call("numpy._core.multiarray._reconstruct", ref("numpy.ndarray"), b"K\0\x85", b"C\1b")
    lengths = row(*(b"M" + length.to_bytes(2, "little") for length in shape))
    return empty + row(b"K\1", lengths, element or dtype("O8", flags=63), b"\x89", elements) + b"b"


def numbers(count):
    batches = [min(1000, count - start) for start in range(0, count, 1000)]
    return b"]" + b"".join(b"(" + b"K\7" * size + b"e" for size in batches)


@pytest.mark.parametrize(
    ("shape", "count"), [((), 1), ((0,), 0), ((3,), 3), ((2, 3), 6), ((50, 100), 5000)]
)
def test_an_array_is_given_as_many_objects_as_its_shape_says(shape, count):
    assert problems_in(pickled(array(shape, numbers(count)))) == []
    assert problems_in(pickled(array(shape, numbers(count + 1)))) == [MISCOUNTED]
    if count:
        assert problems_in(pickled(array(shape, numbers(count - 1)))) == [MISCOUNTED]


def test_an_arrays_objects_are_counted_after_many_arrays_of_numbers():
    ordinary = array((1,), binary(bytes(8)), FLOAT) * 300
    assert problems_in(pickled(listed(ordinary, array((2,), numbers(1))))) == [MISCOUNTED]


def test_an_arrays_objects_are_counted_if_their_list_was_made_earlier():
    earlier = numbers(2) + b"\x940"
    assert problems_in(pickled(earlier, array((2,), b"h\0"))) == []
    assert problems_in(pickled(earlier, array((3,), b"h\0"))) == [MISCOUNTED]


def test_a_list_that_was_assigned_to_has_no_known_length():
    emptied = numbers(2) + call("builtins.slice", b"N") + b"]s"
    assert problems_in(pickled(array((2,), emptied))) == [MISCOUNTED]


def spellings(data):
    return {
        "bytes": binary(data),
        "bytearray": b"\x96" + len(data).to_bytes(8, "little") + data,
        "protocol 2": call("_codecs.encode", text(data.decode("latin-1")), text("latin1")),
        "Python 2": b"T" + len(data).to_bytes(4, "little") + data,
    }


HANDINGS = {
    "argument": lambda value: call("pkg.load", b"N", value),
    "keyword": lambda value: ref("pkg.Net") + b")}" + text("data") + value + b"s\x92",
    "state": lambda value: bare("pkg.Net") + value + b"b",
    "in a tuple of state": lambda value: bare("pkg.Net") + row(b"N", value) + b"b",
    "copyreg": lambda value: call("copyreg.__newobj__", ref("pkg.Net"), value),
}


@pytest.mark.parametrize("hidden", [GUARD, pickled(b"N0" * 200, call(CANARY))], ids=len)
@pytest.mark.parametrize("spelling", spellings(b""))
@pytest.mark.parametrize("hand", HANDINGS.values(), ids=HANDINGS)
def test_bytes_for_a_name_outside_the_defaults_are_read_after_many_like_them(
    hand, spelling, hidden
):
    ordinary = hand(spellings(b"data")[spelling]) * 3
    data = pickled(listed(ordinary, hand(spellings(hidden)[spelling]), ordinary))
    assert CANARY in names_in(data)


class Reduces:
    def __init__(self, *reduced):
        self.reduced = reduced

    def __reduce__(self):
        return self.reduced


class TakesKeywords:
    def __init__(self, value):
        self.value = value

    def __getnewargs_ex__(self):
        return (), {"data": self.value}

    def __getstate__(self):
        return None


WRITTEN_HANDINGS = {
    "argument": lambda value: Reduces(Reduces, (1, value)),
    "partial's argument": lambda value: functools.partial(Reduces, value),
    "partial's keyword": lambda value: functools.partial(Reduces, data=value),
    "state": lambda value: Reduces(Reduces, (), value),
    "in a tuple of state": lambda value: Reduces(Reduces, (), (1, value)),
}


@pytest.mark.parametrize("protocol", range(2, 6))
@pytest.mark.parametrize("kind", [bytes, bytearray])
@pytest.mark.parametrize("hand", WRITTEN_HANDINGS.values(), ids=WRITTEN_HANDINGS)
def test_bytes_are_read_as_python_writes_them_at_once_or_from_the_memo(hand, kind, protocol):
    for hidden in (GUARD, pickled(b"N0" * 3000, call(CANARY))):
        value = kind(hidden)
        between = [f"word{number}" for number in range(10_000)]
        assert CANARY in names_in(pickle.dumps(hand(value), protocol))
        assert CANARY in names_in(pickle.dumps([Reduces, value, between, hand(value)], protocol))
        assert CANARY not in names_in(pickle.dumps([Reduces, value], protocol))


@pytest.mark.parametrize("kind", [bytes, bytearray])
def test_bytes_that_python_writes_as_a_keyword_never_pass_unread(kind):
    for protocol in (4, 5):
        assert CANARY in names_in(pickle.dumps(TakesKeywords(kind(GUARD)), protocol))
    # Older protocols have no opcode for keywords, and fetch `__new__`, which is refused.
    for protocol in (2, 3):
        sightings = read(pickle.dumps(TakesKeywords(kind(GUARD)), protocol)).sightings
        refused = {each.dotted for each in sightings if "irregular" in each.uses}
        assert "functools.partial" in refused


@pytest.mark.parametrize(
    "before", [b"N0" * 10_000, listed(b"\x8c\x04word\x94" * 70_000) + b"0"], ids=len
)
def test_bytes_are_read_however_late_they_are_handed_over(before):
    assert CANARY in names_in(pickled(before, call("pkg.load", binary(GUARD)), b"N0" * 20))


@pytest.mark.parametrize("value", [binary(GUARD), row(binary(GUARD))], ids=["bytes", "tuple"])
def test_bytes_are_read_when_they_are_fetched_long_after(value):
    between = ref("pkg.First") + b"0" + b"N0" * 20_000
    assert CANARY in names_in(pickled(value, b"\x940", between, bare("pkg.Net"), b"h\0b"))


@pytest.mark.parametrize(
    "value",
    [
        array((len(GUARD),), binary(GUARD), dtype("u1")),
        call("numpy._core.multiarray.scalar", dtype("V1", size=len(GUARD)), binary(GUARD)),
        listed(binary(GUARD)),
    ],
    ids=["array", "scalar", "list"],
)
def test_data_is_never_read_as_a_pickle(value):
    assert CANARY not in names_in(pickled(call("pkg.load", value)))
