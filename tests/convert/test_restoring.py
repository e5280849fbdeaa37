"""`picklegate.load` on JSON alone. Tensors need the real libraries, so tests/interop has those."""

import argparse
import collections
import datetime
import json
import math
import pickle
import sys
from types import SimpleNamespace

import pytest

from picklegate import load
from tests.convert.making import convert, values_in
from tests.support import run, write


class Settings(dict):
    pass


@pytest.mark.parametrize(
    "value",
    [
        {1: (1, [2, (3,)]), (1, "a"): {4, (5, 6)}, None: frozenset([1]), True + 1: b"\xff"},
        {b"k": math.inf, math.inf: -math.inf, 0.5: "Infinity", "n": collections.Counter({3: 1})},
        [1j, range(3), datetime.date(2020, 1, 2), collections.deque([1])],
        {"$picklegate": 1, "a": {"$tensor": "b"}, "value": ()},
        "text",
    ],
)
def test_the_original_tree_comes_back(value):
    assert convert("m.pkl", pickle.dumps(value)).code == 0
    found = load("m.json")
    assert found == value and type(found) is type(value)


def test_objects_come_back_as_namespaces_and_dicts_as_dicts():
    state = collections.OrderedDict(a=1)
    state._metadata = {"": {"version": 2}}
    convert("m.pkl", pickle.dumps([argparse.Namespace(lr=(1,)), Settings(a=1), state]))
    found = load("m.json")
    assert found == [SimpleNamespace(lr=(1,)), {"a": 1}, state]
    assert found[2]._metadata == state._metadata
    convert("training_args.bin", "hub/sft/training_args.bin")
    assert load("training_args.json").hub_strategy == "every_save"


def test_nothing_that_the_file_names_is_imported():
    types = [{"path": [], "type": "this.Zen"}, {"path": ["a"], "type": "name"}]
    header = {"version": 1, "aliases": {}, "types": types}
    write("m.json", json.dumps({"a": "this.s", "$picklegate": header}))
    assert load("m.json", "np") == SimpleNamespace(a="this.s") and "this" not in sys.modules


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"$picklegate": {"version": 2}}, "upgrade picklegate"),
        ({"$picklegate": {"version": 1}}, "damaged"),
        ({"a": 3}, "damaged"),
        ({"w": {"$tensor": "w"}}, "needs the tensor 'w'"),
    ],
)
def test_a_damaged_file_gets_a_clear_error(change, message):
    convert("m.pkl", pickle.dumps({"a": (1,)}))
    write("m.json", json.dumps(values_in("m.json") | change))
    with pytest.raises(ValueError, match=f"m.json: .*{message}"):
        load("m.json")


def test_importing_the_package_imports_nothing_else():
    program = "import sys; old = set(sys.modules); import picklegate; print(set(sys.modules) - old)"
    assert run(sys.executable, "-c", program).out == "{'picklegate'}\n"
