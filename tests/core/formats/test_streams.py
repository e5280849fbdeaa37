"""Which bytes are pickles, and what counts of each way of reading them."""

import collections
import gzip
import pickle
import re

import pytest

from picklegate.core.formats.legacy import MAGIC_NUMBER
from picklegate.core.opcodes import memory
from tests.core.opcodes.test_pickles import wrapper
from tests.support import (
    CANARY,
    GOOD,
    GUARD,
    ROOT,
    binary,
    call,
    check,
    names_in,
    pickled,
    policy,
    problems_in,
    read,
    ref,
    sample,
    tarred,
    text,
    torch_zip,
    write,
    zipped,
)

CASES = ROOT / "tests/data/cases"
IMPORTS = [
    b"ccanary_pkg\ntouch\n.x",
    b"ccanary_pkg\nno name\n. and more",
    b"ccanary_pkg\ntouch\nzebra\n",
    b"ccanary_pkg.no module\ntouch\n",
    b"ccanary-pkg\ntouch\n",
    b"icanary_pkg\ntouch\n",
    b"Vcanary_pkg\nVtouch\n\x93",
    b"N.ccanary_pkg\ntouch\n",
    b"(" + b"N0" * 5000 + b"ccanary_pkg\ntouch\n",
]
CUT_OFF_IMPORTS = [
    b"ccanary_pkg\n",
    b"ccanary_pkg!",
    b"icanary_pkg\n",
    b"ccanary_pkg.no module",
    b"ccanary_pkg\n" + b"x" * 10_000,
    b"(" + b"N0" * 5000 + b"ccanary_pkg\ntou",
]


def short(data):
    return repr(data[-24:])


@pytest.mark.parametrize("data", IMPORTS + CUT_OFF_IMPORTS, ids=short)
def test_text_that_would_import_is_a_pickle_under_a_checkpoints_name(data):
    write("m.pkl", data)
    write("m.pt.gz", gzip.compress(data))
    write("m.tar", tarred({"inner.CKPT": data}))
    write("notes.txt", data)
    outcome = check(".")
    assert outcome.failed == ["m.pkl", "m.pt.gz", "m.tar"]
    assert "canary" in str(outcome.files["m.pkl"]["findings"])


@pytest.mark.parametrize(
    "data",
    [
        b"import os; os.getcwd()\nimport sys\n",
        b"import os",
        b"c:\\projects\\one\nc:\\projects\\two\n",
        b"could not find the model\ntry again\n",
        b"c\n",
        b"c.hidden\nname\n",
        b"ca\n\xff\xfe\n\0\0",
        b"Version\n",
        b"\x82\x01\xff",
    ],
    ids=short,
)
def test_text_that_imports_nothing_is_none_under_any_name(data):
    contents = read(data, path="m.pt")
    assert (contents.has_pickle, contents.sightings, contents.problems) == (False, (), ())


@pytest.mark.parametrize("name", ["m.sav", "m.p", "m.P.gz", "m.pth", "m.gpickle", "m.pdparams"])
@pytest.mark.parametrize("data", [*IMPORTS[:3], b"ccanary_pkg\ntouch\n"], ids=short)
def test_every_name_that_people_give_to_pickles_counts(name, data):
    assert any(each.startswith("canary_pkg") for each in names_in(data, path=name))


@pytest.mark.parametrize(
    "data", [b"configs\nsrc\n/opt/shared\n", b"include\nlib\nD:\\shared", b"configs\nsrc\n..\n/opt"]
)
def test_a_list_with_an_absolute_path_that_would_import_is_not_read(data):
    contents = read(data, path="project.pth")
    assert (contents.has_pickle, contents.problems, contents.is_misnamed) == (False, (), False)
    assert "list of paths" in contents.not_read
    assert read(data, path="project.pt").has_pickle


@pytest.mark.parametrize(
    "data", [b"/opt/shared\nconfigs\n", b"C:\\src\r\n", b"src\n", b"import os; os.getcwd()\n"]
)
def test_pythons_own_pth_holds_no_pickle(data):
    assert read(data, path="project.pth") == read(b"")


@pytest.mark.parametrize("rest", [b"", b"../lib", b".x\n/opt/shared\n", b")R/\n/opt/shared\n"])
def test_a_pth_is_not_excused_without_an_absolute_path_nor_if_it_loads_or_calls(rest):
    assert names_in(b"ccanary_pkg\ntouch\n" + rest, path="m.pth") == {CANARY}


@pytest.mark.parametrize("end", [b".x", b"\0", b"\xff", b")R"])
def test_a_pth_that_is_no_list_of_paths_is_a_checkpoint(end):
    assert names_in(b"ccanary_pkg\ntouch\n" + end, path="m.pth") == {CANARY}


def test_after_a_pickle_an_import_counts_under_any_name():
    assert names_in(GOOD + b"ccanary_pkg\nno name\n") == {"canary_pkg.no name"}
    assert problems_in(GOOD + b"created by hand\non Monday\n") == []
    assert problems_in(GOOD + b"checksum") == problems_in(GOOD + b"id\n7\n") == []


def test_an_import_counts_in_what_looks_like_safetensors():
    data = b"U\x07\0\0\0\0\0\0{ccanary_pkg\nno name\n".ljust(2000)
    assert names_in(data) == {"canary_pkg.no name"}


def test_an_import_in_a_joblib_array_counts():
    array = b"ccanary_pkg\nno name\n"
    data = pickled(wrapper(shape=b"K%c\x85" % len(array)), array)
    assert "canary_pkg.no name" in names_in(data)


@pytest.mark.parametrize(
    ("data", "is_pickle"),
    [
        (b"N.", True),
        (b"N. \r\n", True),
        (b"N." + b" " * 64 + b"more", False),
        (b"N. and more", False),
        (b"cpkg\nname\n. and more", True),
        (b"cpkg\nno name\n. and more", False),
        (b"cpkg\nname\n.env", False),
        (b"cos\nsystem\n.env", True),
        (b"cno module\nname\n)R. and more", True),
        (b"cno module\nname\n)R", False),
        (b"\x82\x01. and more", False),
    ],
    ids=repr,
)
def test_text_that_loads_is_a_pickle_if_it_seems_meant(data, is_pickle):
    assert read(data).has_pickle == is_pickle


def test_tensor_data_is_a_pickle_only_with_a_name_in_it():
    def as_weights(data):
        return read(zipped({"m/archive_format": b"pt2", "m/data/weights/weight_0": data}))

    assert not as_weights(b"N.").has_pickle
    assert as_weights(b"cno module\nname\n.").has_pickle
    assert as_weights(b"\x80\x02\xff").problems == ()


def test_a_second_pickle_that_declares_a_protocol_must_load():
    assert "breaks off" in problems_in(GOOD + GOOD[:-1])[0]


def test_a_legacy_file_must_load_at_any_protocol():
    assert "breaks off" in problems_in(pickle.dumps(MAGIC_NUMBER, 1) + b"I1001\n.")[0]


def legacy_file(value, keys=(), data=b""):
    header = b"".join(pickle.dumps(part, 2) for part in (MAGIC_NUMBER, 1001, {}))
    return header + pickled(value) + pickle.dumps(list(keys), 2) + data


def storage(kind="FloatStorage", count=b"K\x01"):
    fields = text("storage") + ref("torch", kind) + text("0") + text("cpu") + count
    return b"(" + fields + b"tQ"


@pytest.mark.parametrize(
    "data",
    [
        legacy_file(storage(count=b"J\xff\xff\xff\xff"), ["0"]),
        legacy_file(storage(kind="Size"), ["0"]),
        legacy_file(storage(), [0]),
    ],
    ids=["negative", "class", "key"],
)
def test_a_legacy_file_whose_storages_have_no_known_size_is_irregular(data):
    assert [problem.rule for problem in read(data).problems] == ["irregular"]


def test_a_legacy_files_tensor_data_can_be_a_sixth_pickle():
    assert CANARY in names_in(legacy_file(storage(count=b"K\x40"), ["0"], GUARD.ljust(264)))
    assert CANARY in names_in(legacy_file(b"N", ["unknown"], GUARD))


def findings_of_nested(inner):
    write("m.pkl", pickled(call("torch.storage._load_from_bytes", binary(inner))))
    return [finding["rule"] for finding in check("m.pkl").findings]


def test_a_nested_file_is_a_lone_storage_or_plain_data():
    assert findings_of_nested(legacy_file(storage(), ["0"], bytes(12))) == []
    assert findings_of_nested(GOOD) == []
    assert findings_of_nested(b"no torch file") == ["unreadable"]


@pytest.mark.parametrize(
    "inner",
    [
        pickled(ref("collections.Counter")),
        legacy_file(ref("collections.Counter")),
        legacy_file(storage() + b"\x85", ["0"], bytes(12)),
        legacy_file(storage() + b"0Pother\n", ["0"], bytes(12)),
        b"N0" + legacy_file(storage(), ["0"], bytes(12)),
        sample("torch/state_dict_legacy.pth"),
    ],
    ids=["pickle", "class", "tuple", "other-id", "no-protocol", "state-dict"],
)
def test_any_other_nested_file_is_irregular(inner):
    assert findings_of_nested(inner) == ["irregular"]


def test_with_the_wrong_memo_a_known_name_counts_only_from_a_dangerous_module():
    def after(module):
        first = pickled(text(module), b"\x94")
        second = pickled(text("made_up"), b"\x940h\0", text("system"), b"\x93")
        return names_in(first + second)

    assert after("epoch") == {"made_up.system"}
    assert after("os") == {"made_up.system", "os.system"}


def test_with_the_wrong_memo_a_use_counts_only_if_it_is_dangerous():
    def is_stored_by_the_second(name):
        first = pickled(ref(name), b"\x94", ref("made_up.Thing"), text("size"), b"\x86R")
        sightings = read(first + pickled(b"N\x940h\0\x85")).sightings
        return any("stored" in each.uses for each in sightings if each.dotted == name)

    assert is_stored_by_the_second("builtins.getattr")
    assert is_stored_by_the_second("accelerate.state.PartialState")
    assert not is_stored_by_the_second("made_up.function")


def test_with_the_wrong_memo_an_odd_use_is_no_finding():
    first = pickled(call("made_up.Thing"), b"\x94")
    second = pickled(ref("made_up.function"), b"\x940h\0)R")  # with the first's memo, calls a Thing
    assert problems_in(first + second) == []


def test_an_odd_use_in_an_array_of_numbers_is_a_finding():
    array = ref("made_up.Thing") + b"}b"
    assert problems_in(pickled(wrapper(shape=b"K%c\x85" % len(array)), array))


def test_line_ends_are_blamed_only_in_a_text_pickle_that_has_no_other():
    converted = pickle.dumps(collections.OrderedDict(a=1), 0).replace(b"\n", b"\r\n")
    contents = read(converted, path="m.pkl")
    assert [problem.cause for problem in contents.problems] == ["line-ends"]
    assert contents.sightings == ()
    assert not read(pickle.dumps("a\r\nb", 4)).has_converted_line_ends
    assert not read(b"(Va\r\nVb\nt.").has_converted_line_ends


def test_a_package_that_is_imported_before_the_line_end_counts():
    checked_out = (CASES / "imports-after-crlf.pkl").read_bytes().replace(b"\n", b"\r\n")
    assert names_in(checked_out) == {"canary_pkg.x.hit"}
    honest = b"cnumpy.core.multiarray\r\n_reconstruct\r\n(cnumpy\r\nndarray\r\ntR."
    write("m.pkl", honest)
    assert [finding["rule"] for finding in check("m.pkl").findings] == ["unreadable"]


def test_line_ends_are_blamed_for_damage_where_no_name_shows_them():
    contents = read(torch_zip(b"(lp0\r\nI1\r\n"))
    assert [problem.cause for problem in contents.problems] == ["line-ends"]


@pytest.mark.parametrize(
    ("data", "expected"),
    [
        (GOOD + pickled(b"]"), ("pickle", "dict")),
        (pickled(b"NN\x86"), ("pickle", "tuple")),
        (pickled(call("made_up.Thing")), ("pickle", "made_up.Thing")),
        (pickled(b"K\x07"), ("pickle", None)),
        (legacy_file(b"}"), ("torch-legacy", "dict")),
        (pickled(b"](", wrapper(), bytes(6), b"e"), ("joblib", "list")),
    ],
    ids=range(6),
)
def test_the_first_pickle_gives_the_format_and_the_top_value(data, expected):
    contents = read(data)
    assert (contents.format, contents.top, contents.problems) == (*expected, ())


def test_a_later_pickle_can_start_with_a_value_from_the_kept_memo():
    first = pickled(text("canary_pkg"), b"\x94")
    assert names_in(first + b"h\0" + text("touch") + b"\x93.") == {CANARY}


def test_pickles_from_one_pickler_are_judged_in_full():
    first = pickled(ref("made_up.Thing"), b"\x94")
    assert problems_in(first + pickled(b"h\0)R")) == []
    assert problems_in(first + pickled(b"h\0}b"))


def test_what_is_irregular_only_with_the_wrong_memo_is_no_finding():
    first = pickled(b"N\x94")
    subclass = ref("numpy.ndarray") + b"\x940h\0"
    assert problems_in(first + pickled(wrapper(subclass=subclass), bytes(6))) == []


def test_in_an_array_of_numbers_every_use_and_every_call_counts():
    def in_array(array):
        data = pickled(wrapper(shape=b"K%c\x85" % len(array)), array)
        return {(each.dotted, "called" in each.uses) for each in read(data).sightings}

    assert ("made_up.dtype", False) in in_array(b"cmade_up\ndtype\n\xff")
    assert ("no module.f", True) in in_array(b"cno module\nf\n)R.")
    assert ("no module.f", False) not in in_array(b"cno module\nf\n.")


def test_only_torchs_first_pickle_must_load():
    assert problems_in(torch_zip(GOOD + b"signature")) == []


def test_after_a_pickle_in_tensor_data_the_next_must_load():
    assert problems_in(torch_zip(GOOD, [b"\x80\x02\xff"]), path="m.zip") == []
    lone = pickle.dumps(MAGIC_NUMBER, 2) + legacy_file(b"N")[15:]
    assert problems_in(torch_zip(GOOD, [lone + b"\x80\x02\xff"]), path="m.zip")


def test_under_a_checkpoints_name_text_still_needs_to_import():
    assert not read(b"N. and more", path="m.pkl").has_pickle
    assert not read(b"Vword", path="m.pkl").has_pickle
    assert read("cmade\N{MIDDLE DOT}up\nname\n".encode(), path="m.pkl").has_pickle


def test_a_long_legacy_file_still_knows_its_storages():
    count = b"K\x01q\x000](" + b"\x8c\x04word\x94" * 70_000 + b"e0h\0"
    data = legacy_file(b"Nq\x000" + storage(count=count), ["0"], bytes(12))
    assert (CANARY in names_in(data + GUARD), problems_in(data)) == (True, [])


def test_storages_of_one_form_hide_no_other_class():
    whole = sample("torch/tensor_plain_pickle_proto2.pkl")
    other = whole.replace(b"ctorch\nFloatStorage", b"ctorch\nOtherStorage")
    assert other != whole
    both = whole[:-1] + b"0" + other[2:]
    assert "torch.OtherStorage" in names_in(both)


def test_converted_line_ends_that_do_no_harm_are_no_finding():
    contents = read(b"(Va\r\nt.")
    assert (contents.has_converted_line_ends, contents.problems) == (True, ())


def test_an_arrays_first_byte_may_spell_an_odd_use_by_chance():
    before = call("collections.OrderedDict")
    assert problems_in(pickled(b"](", before, wrapper(), b"b".ljust(6, b"\xff"), b"e")) == []


def test_a_legacy_file_can_hold_an_empty_tensor():
    assert problems_in(legacy_file(storage(count=b"K\0"), ["0"], bytes(8))) == []


def test_a_compressed_legacy_file_needs_its_last_byte_and_no_more():
    whole = legacy_file(storage(count=b"M\0\x40"), ["0"], bytes(8 + 4 * 0x4000))
    assert problems_in(gzip.compress(whole)) == []
    assert "breaks off" in problems_in(gzip.compress(whole[:-1]))[0]


def test_a_storage_late_in_a_long_legacy_file_has_a_known_size():
    late = ref("builtins.int") + b"N0" * 600 + storage() + b"N0" * 9
    assert "breaks off" in problems_in(legacy_file(late, ["0"], bytes(11)))[0]


def test_a_storages_key_can_come_from_a_memo_that_has_forgotten_it(monkeypatch):
    monkeypatch.setattr(memory, "NEVER_FORGOTTEN", 0)
    monkeypatch.setattr(memory, "TIDY_EVERY", 1)
    earlier = ref("builtins.int") + text("94011") + b"\x940" + b"I0\n0" * 600
    value = earlier + storage().replace(text("0"), b"h\0")
    data = legacy_file(value, ["94011"], bytes(12))
    assert (read(data).format, problems_in(data)) == ("torch-legacy", [])


def handing(data, callee="made_up.restore"):
    return pickled(call(callee, binary(data)))


@pytest.mark.parametrize(
    "inner",
    [
        GUARD,
        GOOD + GUARD,
        GUARD + bytes(300),
        GUARD[:-1] + b"\xff.",
        b"ccanary_pkg\ntouch\n.x",
        legacy_file(ref(CANARY)),
        handing(GUARD),
    ],
    ids=["plain", "second", "long", "calls-and-breaks-off", "text", "legacy", "twice"],
)
def test_a_pickle_that_is_handed_to_a_name_outside_the_defaults_is_read(inner):
    assert CANARY in names_in(handing(inner))


@pytest.mark.parametrize(
    "inner", [GOOD, GOOD[:-1], b"cat\ndog\nzebra.", b"\x80\x04\xff" * 100, gzip.compress(GOOD)[:-9]]
)
def test_other_bytes_that_are_handed_over_leave_no_trace(inner):
    assert read(handing(inner)) == read(handing(b""))


def test_bytes_that_only_default_names_get_are_data():
    for data in (handing(GUARD, "builtins.bytearray"), pickled(binary(GUARD))):
        assert CANARY not in names_in(data)


def test_an_entry_for_the_helper_does_not_clear_the_bytecode_that_it_is_handed():
    policy("allow: [numba.core.serialize._unpickle__CustomPickled]")
    assert check(CASES / "reports/explainer.pkl").verdicts == {
        ("dangerous", "cloudpickle.cloudpickle._make_function")
    }


def test_a_storage_whose_key_is_not_as_long_as_it_says_has_no_known_form():
    whole = sample("torch/tensor_plain_pickle.pkl")
    key = re.search(rb"X.\0\0\0\d+q\x02", whole, re.DOTALL)[0]
    longer = b"X" + bytes([key[1] + 1]) + key[2:]
    other = whole.replace(key[:-2], longer[:-2])
    assert problems_in(whole + whole) == []
    assert problems_in(whole + other)
