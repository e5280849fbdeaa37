import collections
import pickle
import types

from picklegate.core import graph
from picklegate.core.blobs import BytesBlob
from picklegate.core.budget import Budget
from picklegate.core.opcodes.machine import Machine
from picklegate.core.opcodes.values import Node
from picklegate.core.records import Limits


def inert(value):
    data = value if isinstance(value, bytes) else pickle.dumps(value, 2)
    return Machine(BytesBlob(data), 0, Budget(Limits(), len(data)), keep_values=True).load()


def places(value, kind, **options):
    visits = graph.walk(inert(value), **options)
    return [graph.spell(path) for each, path in visits if type(each) is Node and each.kind == kind]


def test_a_path_has_the_keys_attributes_and_indexes_that_a_program_would_use():
    value = {
        "logging": {"dice": [1.0, 1j]},
        "args": types.SimpleNamespace(betas=(2j, 0.9)),
        "state": collections.OrderedDict({3: 3j, (1, 2): 4j}),
    }
    assert places(value, "builtins.complex") == [
        "logging.dice[1]",
        "args.betas[0]",
        "state[3]",
        "state[...]",
    ]
    assert places(1j, "builtins.complex") == [""]


def test_a_shared_or_cyclic_value_comes_once_where_it_first_lies():
    shared = [1j]
    shared.append(shared)
    assert places({"a": shared, "b": shared}, "builtins.complex") == ["a[0]"]
    doubling = b"\x80\x02]" + b"2\x86" * 200 + b"."
    assert len(list(graph.walk(inert(doubling)))) == 201


def test_a_deep_value_needs_no_recursion_and_its_path_is_cut_short():
    deep = b"\x80\x02" + b"]" * 5000 + b"}" + b"a" * 5000 + b"."
    assert places(deep, "dict") == ["[0]" * 12 + "..."]


def test_the_walk_stays_out_of_what_it_is_told_to_stop_at():
    value = {"kept": 1j, "skipped": [2j]}
    assert places(value, "builtins.complex", stop_at=lambda node: node.kind == "list") == ["kept"]
