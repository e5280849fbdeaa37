"""An npy header is as numpy and other languages' writers write it, or irregular."""

import struct

import pytest

from picklegate.core.blobs import BytesBlob
from picklegate.core.budget import Budget
from picklegate.core.formats.npy import read_header
from picklegate.core.records import Limits
from tests.support import CANARY, GOOD, GUARD, names_in, problems_in, read


def npy(header, version=1):
    text = header.encode()
    length = struct.pack("<H" if version == 1 else "<I", len(text))
    return b"\x93NUMPY" + bytes([version, 0]) + length + text


def of_type(descr, shape="(2,)", version=1):
    return npy(f"{{'descr': {descr}, 'fortran_order': False, 'shape': {shape}, }}\n", version)


def rules(data):
    return [problem.rule for problem in read(data).problems]


ITEM_SIZES = {
    "'<f4'": 4,
    "'<U3'": 12,
    "'<M8[ns]'": 8,
    "'<V2'": 2,  # bfloat16
    "'int8'": 1,
    "'float32'": 4,
    "'?'": 1,
    "'bool'": 1,
    "[]": 0,
    "[('O', '<i2'), ('', '|V6')]": 8,
    "[(('title', 'a'), '<i2', (2, 3))]": 12,
    "[(u'a', [('b', '|u1'), ('c', '<f8')], (2L,))]": 18,
    "[['a', '<i2'], ['b', '<i4']]": 6,
    "[('a', ('<i2', (2,)), (3,))]": 12,
    "[('a', ('|S9', {'h5py_encoding': 'ascii'}))]": 9,
}


@pytest.mark.parametrize("descr", ITEM_SIZES)
def test_raw_data_ends_where_numpy_ends_it(descr):
    array = of_type(descr) + b"\xff" * 2 * ITEM_SIZES[descr]
    assert (read(array).has_pickle, rules(array)) == (False, [])
    assert names_in(array + GUARD) == {CANARY}


@pytest.mark.parametrize("version", [1, 2, 3])
@pytest.mark.parametrize(
    "descr", ["'|O'", "'|O4'", "[('a', '<i8'), ('b', [('c', '|O')])]", "[('a', '|O', (0,))]"]
)
def test_a_pickle_follows_a_type_with_objects(descr, version):
    header = of_type(descr, version=version)
    assert names_in(header + GUARD) == {CANARY}
    assert rules(header + GOOD) == []
    assert rules(header + b"no pickle") == ["unreadable"]


@pytest.mark.parametrize(
    "descr",
    [
        "'b'",
        "'u1,O'",
        "'(0,)O'",
        "'object'",
        "b'O'",
        "'|S4294967297'",
        "('|V0', 'O')",
        "('|V8', [('a', 'O')])",
        "('|V0', ('O', 1))",
        "('|V0', {'names': 'a', 'formats': 'O'})",
        "('|V0', {'a': ('O', 0)})",
        "('|V0', {-1: ['a'], 'a': ['O', 0]})",
        "[('a', '|V0', 'O')]",
        "[('a', '|V64'), ('b', ('|V0', 'O'))]",
        "['aO']",
        "{('a', 'O')}",
    ],
)
def test_a_type_that_no_writer_spells_so_is_irregular(descr):
    assert rules(of_type(descr) + GOOD.ljust(200)) == ["irregular"]


@pytest.mark.parametrize(
    "data",
    [
        npy("[]"),
        npy("{'descr': '<f4', 'shape': ()}"),
        npy("{'descr': '<f4', 'fortran_order': 0, 'shape': ()}"),
        npy("{'descr': '<f4', 'fortran_order': False, 'shape': (), 'more': 1}"),
        of_type("'<f4'", shape="(-1,)"),
        of_type("'|O'", shape="[1]"),
        of_type("'<f4'", version=4),
    ],
    ids=["no-dict", "key-missing", "order", "key-added", "negative", "shape", "version"],
)
def test_a_header_that_numpy_does_not_write_is_irregular(data):
    assert rules(data + GOOD) == ["irregular"]


def test_a_header_that_is_no_literal_is_damage():
    assert "malformed" in problems_in(npy("{'descr': 1" + "0" * 400 + "+1j}"))[0]
    assert "malformed" in problems_in(npy("{'descr': f()}"))[0]
    assert "256 KiB" in problems_in(npy(" " * 300_000, version=2))[0]


def test_field_names_keep_their_characters():
    data = of_type("[('größe 1L', '<f4')]", version=3)
    header = read_header(BytesBlob(data), 0, Budget(Limits(), len(data)))
    assert header.fields["descr"] == [("größe 1L", "<f4")]
