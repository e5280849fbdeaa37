"""What a pickle may do with the names that it is allowed."""

import collections
import pickle

import pytest

from tests.support import (
    GOOD,
    ROOT,
    bare,
    binary,
    call,
    check,
    manifest,
    pickled,
    policy,
    problems_in,
    ref,
    text,
    write,
)

IRREGULAR = ROOT / "tests/data/cases/irregular"
POLICY = "presets: [lightning, pandas, sklearn]\nallow: [pkg.*]\n"
ADMITTED = "allow: [{global: operator.attrgetter, paths: [m.pkl], reason: Reviewed.}]"
COUNTER, NAMESPACE = ref("collections.Counter"), ref("argparse.Namespace")
FROM_TYPE = "torch._tensor._rebuild_from_type_v2"
NEW_INDEX = "pandas.core.indexes.base._new_Index"
ATTRIBUTES = "lightning.fabric.utilities.data.AttributeDict"
# Enough to reach the fast paths, and for the memo to drop what it need not keep.
LONG = ref("pkg.First") + b"0](" + b"\x8c\x04word\x94" * 70_000 + b"e0"
# An object that is changed after it was fetched again makes the reader keep every value.
KEPT = bare("pkg.First") + b"2}b00"


def state(key, value):
    return b"}" + text(key) + value + b"s"


HOOK = state("__setstate__", COUNTER)
PLANTED = bare("pkg.Net") + state("run", COUNTER) + text("RED") + COUNTER + b"sb"
ODD = {
    "build on a class": COUNTER + b"N" + state("x", b"N") + b"\x86b",
    "build on one's own class": ref("pkg.Net") + b"}b",
    "item on a class": COUNTER + b"NNs",
    "append to a class": COUNTER + b"(Ne",
    "class from the memo": COUNTER + b"r\0\0\0\x010j\0\0\0\x01}b",
    "class from a persistent id": text("module") + COUNTER + b"\x86Q}b",
    "computed persistent id": call("builtins.tuple", b"]") + b"Q",
    "call of an instance": bare("pkg.Net") + b")R",
    "call of a result": call("pkg.make") + b")R",
    "computed arguments": COUNTER + call("builtins.tuple", b"]") + b"R",
    "arguments in a list": COUNTER + b"]R",
    "a call that pandas rescues": b"N" + COUNTER + b"\x85R",
    "planted method": call("builtins.getattr", PLANTED, text("run")) + b")R",
    "planted member": call("builtins.getattr", PLANTED, text("RED")) + b")R",
    "method by __dict__": bare("pkg.Net") + b"N" + state("__dict__", HOOK) + b"\x86b}b",
    "ndarray": call("numpy.ndarray", b"K\x01"),
    "ndarray's __new__": ref("numpy.ndarray") + b"K\x01\x85\x81",
    "ndarray through copyreg": call("copyreg.__newobj__", ref("numpy.ndarray"), b"K\x01"),
    "ndarray through torch": call(FROM_TYPE, ref("numpy.ndarray"), COUNTER, b")N"),
    "ndarray through pandas": call(NEW_INDEX, ref("numpy.ndarray"), b"}"),
    "instance through torch": call(FROM_TYPE, bare("pkg.Net"), COUNTER, b")N"),
    "instance through pandas": call(NEW_INDEX, bare("pkg.Net"), b"}"),
    "instance through copyreg": call("copyreg._reconstructor", COUNTER, bare("pkg.Net"), b"N"),
    "helper through a helper": call(FROM_TYPE, ref(FROM_TYPE), COUNTER, b")N"),
    "dtype of a dtype": call("numpy.dtype", call("numpy.dtype", text("V8"))),
    "dtype through pandas": call(NEW_INDEX, ref("numpy.dtype"), b"}"),
    "shared object through pandas": call(NEW_INDEX, ref("pandas.Timestamp"), b"}"),
    "no tensor through torch": call(FROM_TYPE, ref("types.SimpleNamespace"), COUNTER, b")N"),
    "an argument back through torch": call(
        FROM_TYPE, ref("torch.jit._pickle.build_intlist"), COUNTER, b")N"
    ),
    "masked array over an address": call("numpy.ma.MaskedArray", bare("argparse.Namespace")),
    "state for NaT": call("pandas.Timestamp", text("NaT")) + b"}b",
    "handed back": call("torch.jit._pickle.restore_type_tag", COUNTER, b"N"),
    "constructor of a state-only class": call("argparse.Namespace"),
    "a stored function called": call("numpy.mean", b"]"),
    "a stored function called by INST": b"(inumpy\nmean\n",
    "state twice": bare("pkg.Net") + state("__setstate__", COUNTER) + b"b}b",
    "state twice by the memo": bare("pkg.Net") + b"2" + state("__setstate__", COUNTER) + b"b0}b",
    "append after state": bare("pkg.Net") + state("extend", COUNTER) + b"b(Ne",
    "append after an item": bare("pkg.Net") + text("extend") + COUNTER + b"s(Ne",
    "state after an item": bare(ATTRIBUTES) + text("__setstate__") + COUNTER + b"s}b",
}
ORDINARY = {
    "class as a key": b"}" + NAMESPACE + b"Ns",
    "class in state": bare("argparse.Namespace") + state("kind", COUNTER) + b"b",
    "factory": call("collections.defaultdict", NAMESPACE),
    "old-style instance": b"(iargparse\nNamespace\n}b",
    "own function on a class": call("pkg.rebuild", COUNTER) + b"}b",
    "tensor subclass": call(FROM_TYPE, ref("torch._utils._rebuild_tensor_v2"), ref("pkg.T"), b")}"),
    "index subclass": call(NEW_INDEX, ref("pkg.Index"), b"}"),
    "slice to an ellipsis": call("builtins.slice", b"N", ref("builtins.Ellipsis"), b"N"),
    "empty state after items": bare(ATTRIBUTES) + text("lr") + b"Ns}b",
}


def rules_of(data, rules=POLICY):
    policy(rules)
    write("m.pkl", data)
    return {rule for rule, _ in check("m.pkl").verdicts}


@pytest.mark.parametrize("start", [b"", LONG, KEPT], ids=["short", "long", "kept"])
@pytest.mark.parametrize("name", [*ODD, *ORDINARY])
def test_the_rules_hold_at_any_length(name, start):
    # The same thing many times over, since the fast path remembers what it has checked.
    opcodes = ((ODD | ORDINARY)[name] + b"0") * 3
    assert rules_of(pickled(start, opcodes, b"N0" * 9, b"N")) == (
        {"irregular"} if name in ODD else set()
    )


@pytest.mark.parametrize("row", manifest(IRREGULAR / "files"), ids=lambda row: row["path"])
def test_files_that_fool_a_lenient_reader_fail(row):
    assert check("--policy", IRREGULAR / "policy.yaml", IRREGULAR / "files" / row["path"]).code == 1


class Child:
    def __init__(self, siblings):
        self.siblings = siblings

    def __reduce__(self):
        return Child, (self.siblings,), {"name": "first"}


@pytest.mark.parametrize("protocol", range(6))
def test_an_object_that_is_among_its_own_arguments_is_ordinary(protocol):
    child = Child([])
    child.siblings.append(child)
    assert problems_in(pickle.dumps([child, collections.Counter(append=1)], protocol)) == []


def test_a_dangerous_name_that_the_policy_admits_excuses_the_uses():
    data = pickled(call("operator.attrgetter", COUNTER), b")R", call("collections.UserList"))
    assert rules_of(data) == {"dangerous"}
    assert rules_of(data, ADMITTED) == set()


def test_an_admitted_name_excuses_no_other_name_from_being_allowed():
    method = call("builtins.getattr", bare("collections.UserList"), text("sort"))
    data = pickled(call("operator.attrgetter"), method, b")R")
    assert rules_of(data, ADMITTED) == {"not-allowed"}


@pytest.mark.parametrize("presets", ["[lightning]", "[]"])
def test_marks_hold_whether_or_not_their_preset_is_on(presets):
    rules = f"presets: {presets}\nallow: [argparse.Namespace]"
    assert rules_of(pickled(bare("argparse.Namespace")), rules) == set()
    assert rules_of(pickled(call("argparse.Namespace")), rules) == {"irregular"}


@pytest.mark.parametrize(
    ("protocol", "name", "rule"),
    [
        (2, b"__builtin__\nset", None),
        (3, b"copy_reg\n_reconstructor", "not-allowed"),
        (2, b"commands\ngetoutput", "dangerous"),
        (4, b"commands\nJob", "not-allowed"),
    ],
)
def test_python_2s_names_are_renamed_only_when_the_loader_would(protocol, name, rule):
    assert rules_of(b"\x80%cc%s\n." % (protocol, name)) == ({rule} if rule else set())


def test_dills_plain_types_are_judged_as_themselves():
    load_type, entry = "dill._dill._load_type", "allow: [dill._dill._load_type]"
    assert rules_of(pickled(call(call(load_type, text("set")), b"]")), entry) == set()
    assert rules_of(pickled(call(call(load_type, text("CodeType")))), entry) == {"dangerous"}


def test_only_a_member_that_is_fetched_from_the_class_and_stored_passes_with_a_preset():
    member = call("builtins.getattr", ref("collections.UserDict"), text("RED"))
    planted = call("builtins.getattr", bare("collections.UserDict"), text("RED"))
    assert rules_of(pickled(member)) == set()
    assert rules_of(pickled(member, b")R")) == rules_of(pickled(planted)) == {"not-allowed"}


def test_turning_the_defaults_off_does_not_lift_their_marks():
    entry = "allow: [collections.UserList]\ndefaults: false"
    assert rules_of(pickled(bare("collections.UserList")), entry) == set()
    assert rules_of(pickled(call("collections.UserList")), entry) == {"irregular"}


LOADS, NEW = ref("torch.storage._load_from_bytes"), ref("copyreg.__newobj_ex__")
NESTED = binary(GOOD) + b"\x85"


@pytest.mark.parametrize(
    "twice",
    [
        NEW + b"(" + LOADS + NESTED + b"}Nt\x94R" + NEW + b"h\0R",
        b"(" + text("reduce_package") + b"N" + LOADS + NESTED + b"t\x94Qh\0Q",
        NEW + ref("copyreg.__newobj__") + LOADS + binary(GOOD) + b"\x86}\x87\x94R" + NEW + b"h\0R",
    ],
    ids=["long tuple", "persistent id", "inner tuple"],
)
def test_reused_arguments_do_not_hide_that_a_global_is_stored(twice):
    assert rules_of(pickled(LOADS) + pickled(twice)) == {"dangerous"}


@pytest.mark.parametrize("start", [b"", KEPT], ids=["dropped", "kept"])
@pytest.mark.parametrize(
    "opcodes",
    [
        call(NEW_INDEX, ref("pandas.core.frame.DataFrame"), b"}"),
        ref("pkg.Net") + text("ab") + b"}\x92",
        b"(K\x01iargparse\nNamespace\n",
        call("copyreg._reconstructor", ref(ATTRIBUTES), ref("builtins.dict"), HOOK) + b"}b",
        bare("pkg.Net") + call("builtins.str") + b"Ns(Ne",
        text("storage") + b"N\x86Q}b",
        text("module") + ref("pkg.Net") + b"\x86Q}b",
        text("module") + b"N\x86Q",
        b"(" + text("reduce_package") + b"N" + NAMESPACE + b")tQ",
    ],
    ids=[
        "state-only class through pandas",
        "text for arguments with keywords",
        "old-style instance with arguments",
        "state after a base's items",
        "append after a computed key",
        "state for a storage",
        "state for a module's class",
        "module without a class",
        "state-only class through torch.package",
    ],
)
def test_a_roundabout_use_is_as_irregular_as_a_direct_one(opcodes, start):
    assert rules_of(pickled(start, opcodes)) == {"irregular"}


@pytest.mark.parametrize("start", [b"", KEPT], ids=["dropped", "kept"])
@pytest.mark.parametrize(
    "opcodes",
    [
        call("copyreg.__newobj__", NAMESPACE),
        call("copyreg.__newobj_ex__", ref("pkg.Net"), b")", state("size", b"K\x01")),
        ref("pkg.Net") + b")" + state("size", b"K\x01") + b"\x92",
        call("copyreg._reconstructor", ref(ATTRIBUTES), ref("builtins.list"), b"]") + b"}b",
        call("sklearn.tree._tree.Tree") + b"}b",
        call(FROM_TYPE, ref("torch._utils._rebuild_tensor_v2"), NAMESPACE, b")}"),
        bare("pkg.Net") + text("extend") + b"Ns}b",
        bare("pkg.Net") + b"N" + state("size", b"N") + b"\x86b}b",
        b"(" + text("module") + ref("pkg.Net") + b"NNtQ)\x81}b",
        b"(" + text("reduce_package") + b"N" + ref("pkg.make") + b")tQ",
        b")Q",
    ],
    ids=[
        "bare through copyreg",
        "keywords through copyreg",
        "keywords",
        "state after a base without items",
        "state for what a library's class makes",
        "library's class for a tensor",
        "state after an item with a method's name",
        "slots and then state",
        "module's class by a persistent id",
        "call through torch.package",
        "empty persistent id",
    ],
)
def test_a_roundabout_use_passes_where_a_direct_one_does(opcodes, start):
    assert rules_of(pickled(start, opcodes)) == set()


@pytest.mark.parametrize("helper", ["copyreg.__newobj__", FROM_TYPE])
def test_no_helper_may_call_another(helper):
    for opcodes in (
        call(FROM_TYPE, ref(helper), ref("pkg.T"), b")}"),
        call("copyreg.__newobj__", ref(helper)),
        call("copyreg._reconstructor", ref("pkg.Net"), ref(helper), b"N"),
    ):
        assert problems_in(pickled(opcodes)) == ["it has one of pickle's helpers call another"]


@pytest.mark.parametrize("arguments", [[text("range")], [text("set"), b"N"]], ids=["other", "more"])
def test_dill_may_fetch_nothing_but_one_plain_type(arguments):
    data = pickled(call("dill._dill._load_type", *arguments))
    assert rules_of(data, "allow: [dill._dill._load_type]") == {"dangerous"}


def test_a_storages_id_neither_calls_nor_hands_back_what_is_in_it():
    storage = b"(" + text("storage") + ref("pkg.Net") + b"NNtQ"
    assert rules_of(pickled(storage)) == set()
    assert rules_of(pickled(storage, b")R")) == {"irregular"}


def test_a_subclass_of_dict_from_the_oldest_protocols_can_refer_to_itself():
    made = call("copyreg._reconstructor", ref("pkg.Net"), ref("builtins.dict"), b"}")
    assert rules_of(pickled(made, b"2", b"}b")) == set()
