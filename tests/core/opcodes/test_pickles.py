import collections
import datetime
import io
import pickle
import pickletools
import types
from random import Random

import pytest

from picklegate.core.opcodes import table as opcodes
from tests.core.opcodes.generators import asked_for
from tests.support import (
    CANARY,
    GOOD,
    GUARD,
    binary,
    call,
    check,
    names_in,
    pickled,
    problems_in,
    read,
    ref,
    sample,
    text,
    write,
)


def test_the_opcode_table_agrees_with_pickletools():
    counted = {
        pickletools.TAKEN_FROM_ARGUMENT1: 1,
        pickletools.TAKEN_FROM_ARGUMENT4: 4,
        pickletools.TAKEN_FROM_ARGUMENT4U: 4,
        pickletools.TAKEN_FROM_ARGUMENT8U: 8,
    }
    expected = {}
    for op in pickletools.opcodes:
        if op.arg is None:
            layout = opcodes.BARE, 0
        elif op.arg.n == pickletools.UP_TO_NEWLINE:
            layout = opcodes.LINES, 2 if op.arg.name.endswith("pair") else 1
        else:
            layout = (
                (opcodes.FIXED, op.arg.n) if op.arg.n > 0 else (opcodes.COUNTED, counted[op.arg.n])
            )
        expected[ord(op.code)] = (op.name, *layout)
    ours = {code: (op.name, op.layout, op.width) for code, op in opcodes.OPCODES.items()}
    assert ours == expected
    needs_nothing = {ord(op.code) for op in pickletools.opcodes if not op.stack_before}
    assert set(opcodes.FIRST_BYTES) == needs_nothing - set(
        b"ghjpqr"
    )  # those need the memo or a value


@pytest.mark.parametrize("protocol", range(2, 6))
def test_a_truncated_pickle_is_never_clean(protocol):
    whole = pickle.dumps({"epoch": 3, "day": datetime.date(2020, 1, 1)}, protocol)
    assert all(problems_in(whole[:size]) for size in range(2, len(whole)))


def test_a_truncated_legacy_file_is_never_clean():
    whole = sample("torch/state_dict_legacy.pth")
    assert all(problems_in(whole[:size]) for size in range(2, len(whole)))


@pytest.mark.parametrize(
    "data",
    [
        b"I0x10\n0ccanary_pkg\ntouch\n)R",
        b"I010\n0ccanary_pkg\ntouch\n)R",
        b"I1\0junk\n0ccanary_pkg\ntouch\n)R",
        b"(0ccanary_pkg\ntouch\n)R",
        b"(icanary_pkg\ntouch\n",
        b"(ccanary_pkg\ntouch\no",
        b"ccanary_pkg\ntouch\n.",
        b"ccanary_pkg\ntouch\n.\0trailing",
        b"N.N.ccanary_pkg\ntouch\n)R",
        b"Vcanary\\u005fpkg\nS'to\\x75ch'\n\x93)R.",
        b"\x80\x02"
        + text("canary_pkg")
        + b"r\xff\xff\xff\x7f0j\xff\xff\xff\x7f"
        + text("touch")
        + b"\x93.",
        pickled(text("os"), b"q\x000", text("canary_pkg"), b"q\x000h\x00", text("touch"), b"\x93"),
        pickled(b"Nq\x050", text("canary_pkg"), b"\x940h\x01", text("touch"), b"\x93"),
        pickled(b"\x95\x03\0\0\0\0\0\0\0", call(CANARY)),
        b"S''\n0ccanary_pkg\ntouch\n)R",
        b"F" + b"0" * 300 + b"\n0ccanary_pkg\ntouch\n)R",
        GOOD + b"ccanary_pkg\ntouch\n",
    ],
)
def test_names_are_found_however_they_are_spelled(data):
    assert CANARY in names_in(data)


@pytest.mark.parametrize(
    "data",
    [
        b"",
        b"class Model:\n    pass\n",
        b"import os\nimport sys\n",
        b"coverage\ndist\n.env\n",
        b"(see the notes)\n",
        b".venv\n",
        b"const a=" + b"1+" * 100_000 + b"1\nb\n",
        b"Marrow and other words\n",
        b"N" * 100_000,
        b"<html>404</html>",
        (640).to_bytes(8, "little") + b"{}".ljust(640),
    ],
    ids=lambda data: repr(data[:12]),
)
def test_other_content_is_no_pickle(data):
    assert read(data) == read(b"")


def test_a_later_pickle_is_read_with_a_fresh_memo_and_with_a_kept_one():
    first = pickled(text("canary_pkg"), b"\x94", text("touch"), b"\x94")
    second = pickled(text("collections"), b"\x94", text("Counter"), b"\x94h\x00h\x01\x93)R")
    assert names_in(first + second) == {"collections.Counter", CANARY}


def test_appended_pickles_invent_no_names():
    day = datetime.date(2020, 1, 1)
    values = [{"epoch": "one", "b": "c"}, [day, datetime.time(1)], collections.Counter()]
    expected = {"datetime.date", "datetime.time", "collections.Counter"}
    assert names_in(b"".join(pickle.dumps(value, 4) for value in values)) == expected
    stream = io.BytesIO()
    pickler = pickle.Pickler(stream, 4)
    for value in (day, ["a", "b", datetime.time(1)], collections.Counter()):
        pickler.dump(value)
    assert names_in(stream.getvalue()) == expected


def test_trailing_bytes_that_are_no_pickle_are_ignored():
    assert problems_in(GOOD + b"\n(checksum 1234)\n") == []


def test_an_argument_that_crosses_a_frame_is_refused():
    # Reading from a file, the C unpickler drops the rest of the frame and takes the bytes after it.
    hidden = b"ccanary_pkg\ntouch\n)R."
    data = b"\x80\x04\x95\x03\0\0\0\0\0\0\0J\0\0" + b"\0\0C" + bytes([len(hidden)]) + hidden + b"."
    assert "frame" in problems_in(data)[0]


def test_a_computed_or_registered_name_is_unresolved():
    computed = pickled(call("builtins.str", text("os")), text("system"), b"\x93")
    computed_name = pickled(text("os"), call("builtins.str", text("system")), b"\x93")
    for data in (computed, computed_name, pickled(b"\x82\x01)R")):
        assert not all(sighting.resolved for sighting in read(data).sightings)


def test_a_nested_torch_file_is_read_at_every_depth():
    inner = pickled(call("torch.storage._load_from_bytes", binary(GUARD)))
    as_latin1 = call("_codecs.encode", text(inner.decode("latin-1") + " " * 500), text("latin1"))
    (found,) = [
        sighting
        for sighting in read(pickled(call("torch.storage._load_from_bytes", as_latin1))).sightings
        if sighting.dotted == CANARY
    ]
    assert found.member.count("bytes@") == 2


def test_tensor_data_is_not_taken_for_a_pickle():
    whole = sample("torch/state_dict_legacy.pth")
    assert names_in(whole[: -len(GUARD)] + GUARD) == names_in(whole)


def test_a_file_after_a_legacy_file_or_an_array_is_read():
    for first in ("torch/state_dict_legacy.pth", "numpy/np2_numeric.npy", "numpy/np2_object.npy"):
        assert CANARY in names_in(sample(first) + GUARD)
    assert "numpy.dtype" in names_in(
        GOOD + sample("numpy/np2_numeric.npy") + sample("numpy/np2_object.npy")
    )


def test_a_joblib_wrapper_that_escapes_is_refused():
    wrapper = ref("joblib.numpy_pickle.NumpyArrayWrapper") + b")\x81"
    assert "wrapper" in problems_in(pickled(call("builtins.list", wrapper)))[0]


def test_a_legacy_file_whose_end_is_unknown_is_refused():
    header = b"".join(pickle.dumps(part, 2) for part in (0x1950A86A20F9469CFC6C, 1001, {}, {}))
    assert problems_in(header + pickle.dumps([], 2)) == []
    assert "storages" in problems_in(header + pickle.dumps((), 2))[0]


def wrapper(**fields):
    state = b"(K\x03" + text("|") + b"NNN" + b"J\xff\xff\xff\xff" * 2 + b"K\x00tb"
    usual = {
        "subclass": ref("numpy.ndarray"),
        "shape": b"K\x06\x85",
        "order": text("C"),
        "dtype": call("numpy.dtype", text("u1"), b"\x89\x88") + state,
        "allow_mmap": b"\x88",
    }
    pairs = b"".join(text(key) + value for key, value in (usual | fields).items() if value)
    return b"cjoblib.numpy_pickle\nNumpyArrayWrapper\n)\x81}(" + pairs + b"ub"


@pytest.mark.parametrize("padding", [0, 5000])
def test_joblibs_arrays_are_not_taken_for_opcodes(padding):
    data = pickled(b"N0" * padding, wrapper(), b"c\x01\n\x03\n\x07", b"N0" * 20)
    assert problems_in(data) == []
    assert names_in(data) == names_in(pickled(wrapper(), b"\xff" * 6))


@pytest.mark.parametrize(
    "opcodes",
    [
        wrapper(extra=b"N") + bytes(6),
        wrapper(order=None) + bytes(6),
        wrapper(shape=call("builtins.tuple", b"]")) + bytes(6),
        wrapper(numpy_array_alignment_bytes=call("builtins.int")) + bytes(7),
        wrapper(subclass=b"N") + bytes(6),
        wrapper().replace(b")\x81", b"N\x85\x81") + bytes(6),
        wrapper().partition(b"}")[0] + b"Nb",
        wrapper().replace(text("u1"), ref("pkg.bfloat16")).replace(b"J\xff\xff\xff\xff", b"K\1")
        + bytes(6),
        call("sklearn.neighbors._kd_tree.newObj", ref("joblib.numpy_pickle.NumpyArrayWrapper")),
    ],
    ids=range(9),
)
def test_a_wrapper_has_exactly_joblibs_form(opcodes):
    assert [each.rule for each in read(pickled(opcodes)).problems] == ["irregular"]


TOUCH = b"ccanary_pkg\ntouch\n)R."


@pytest.mark.parametrize("odd_call", [b"]R", b"}R", b"Vab\nR", b"]\x81"])
def test_reading_goes_on_after_a_call_that_some_loader_survives(odd_call):
    opcodes = b"cbuiltins\nlist\n" + odd_call + b"0" + TOUCH
    in_an_array = wrapper(shape=b"K%c\x85" % len(opcodes)) + opcodes
    for data in (opcodes, pickled(in_an_array)):
        assert CANARY in names_in(data)


def test_a_broken_text_pickle_can_call_into_a_module_with_a_hyphen():
    assert names_in(b"cmy-script\nrun\n)R") == {"my-script.run"}


def test_a_frame_that_only_plain_pickle_meets_in_an_array_is_refused():
    array = b"0\x95" + (2).to_bytes(8, "little") + b"M\0\0\xff" + TOUCH
    assert "frame" in problems_in(pickled(wrapper(shape=b"K%c\x85" % len(array)), array))[0]


def test_nested_files_of_every_reading_are_read():
    harmless = pickled(binary(GOOD), b"\x94")
    loads = call("torch.storage._load_from_bytes", b"h\0")
    for first, second in ((GOOD, GUARD), (GUARD, GOOD)):
        data = pickled(binary(first), b"\x94") + pickled(binary(second), b"\x940", loads)
        assert CANARY in names_in(data + pickled(b"h\0"))
    assert CANARY not in names_in(harmless + pickled(binary(GOOD), b"\x940", loads))


def object_wrapper(allow_mmap):
    state = b"(K\x03" + text("|") + b"NNN" + b"J\xff\xff\xff\xff" * 2 + b"K\x3ftb"
    dtype = call("numpy.dtype", text("O8"), b"\x89\x88") + state
    return wrapper(dtype=dtype, allow_mmap=allow_mmap)


def test_an_object_arrays_pickle_is_also_read_with_the_outer_memo():
    objects = object_wrapper(b"\x89")
    outer, inner = (
        text(module) + b"\x940" + text(name) + b"\x940"
        for module, name in (("canary_pkg", "touch"), ("builtins", "list"))
    )
    assert CANARY in names_in(pickled(outer, objects, pickled(inner, b"h\0h\1\x93)R")))


@pytest.mark.parametrize("end", [b"", b"Vx\n.env\n"])
def test_a_call_of_a_computed_name_makes_text_a_pickle(end):
    write("m.txt", b"ccanary_pkg\n__name__\nVtouch\n\x93)R" + end)
    assert "unresolved" in {rule for rule, _ in check("m.txt").verdicts}


def test_the_last_line_of_a_call_needs_no_line_end():
    assert names_in(b"(icanary_pkg\ntouch.") == {CANARY}


@pytest.mark.parametrize("padding", [b"", b"N0" * 5000], ids=["short", "skimmed"])
@pytest.mark.parametrize(
    ("inside", "after"), [(b"B\xff", bytes(4)), (b"M\0", b"\0\xff"), (b"\x8c\x02\xff", b"ab")]
)
def test_an_opcode_that_fails_across_a_frames_end_proves_nothing(padding, inside, after):
    frame = b"\x95" + len(padding + inside).to_bytes(8, "little") + padding + inside
    assert "frame" in problems_in(frame + after + TOUCH)[0]


def test_an_object_array_that_could_be_mapped_is_irregular():
    assert problems_in(pickled(object_wrapper(b"\x89"), GOOD)) == []
    assert "mapped" in problems_in(pickled(object_wrapper(b"\x88"), GOOD))[0]


def test_a_python_2_string_is_no_constant_for_a_nested_file():
    nested = b"C\x02\xc2\xa0."
    encoded = call("_codecs.encode", b"U%c" % len(nested) + nested, text("latin1"))
    write("m.pkl", pickled(call("torch.storage._load_from_bytes", encoded)))
    assert check("m.pkl").verdicts == {("dangerous", "torch.storage._load_from_bytes")}


@pytest.mark.parametrize(
    ("before", "after"), [(b")\x81", b"20"), (b")\x81}", b"q\x000h\0")], ids=["wrapper", "state"]
)
def test_a_wrapper_or_its_state_that_a_call_could_have_changed_is_irregular(before, after):
    opcodes = wrapper().replace(before, before + after) + bytes(6)
    assert "not as joblib writes it" in problems_in(pickled(opcodes))[0]


def test_nothing_is_appended_to_what_an_array_turned_out_to_be():
    assert "not as joblib" in problems_in(pickled(object_wrapper(b"\x89"), GOOD, b"Na"))[0]


def test_a_dtype_of_records_has_its_size_in_its_state():
    state = b"(K\x03" + text("|") + b"NNNK\x02K\x01K\x10tb"
    dtype = call("numpy.dtype", ref("numpy.record"), b"\x89\x88") + state
    assert problems_in(pickled(wrapper(dtype=dtype), b"\xff" * 12)) == []


@pytest.mark.parametrize("start", [b")R", b"]R", b"}\x81", b"R]R", b"Q", b"\x8fQ", b"\x93}b"])
def test_an_old_array_that_starts_like_a_use_of_its_wrapper_is_ordinary(start):
    assert problems_in(pickled(b"](", text("w"), wrapper(), start.ljust(6, b"\xff"), b"e")) == []


@pytest.mark.parametrize("start", [b"0l\x81", b"\x83ABb"])
def test_an_old_array_among_attributes_is_ordinary_too(start):
    attributes = b"}(" + text("w") + wrapper() + start.ljust(6, b"\xff") + b"u"
    assert problems_in(pickled(call("types.SimpleNamespace"), attributes, b"b")) == []


@pytest.mark.parametrize("length", [10, 300, 2000])
@pytest.mark.parametrize(("opcode", "filler"), [(b"i", b"\xff"), (b"p", b"\0"), (b"g", b"\0")])
def test_an_old_array_that_starts_like_a_line_of_text_is_ordinary(opcode, filler, length):
    array = opcode + filler * length + b"\nB\n\xff"
    shape = b"M" + len(array).to_bytes(2, "little") + b"\x85"
    data = pickled(b"](", wrapper(shape=shape), array, b"e")
    assert problems_in(data) == []
    assert names_in(data) == names_in(pickled(wrapper(), b"\xff" * 6))


@pytest.mark.parametrize("length", [10, 200, 900])
def test_a_name_is_utf8_at_any_length(length):
    name = "\N{MATHEMATICAL BOLD SMALL A}" * length
    assert names_in(pickled(f"cmade_up\n{name}\n".encode())) == {f"made_up.{name}"}


def test_a_name_that_is_cut_inside_a_character_is_still_too_long():
    name = "\N{EURO SIGN}" * 2000
    assert "length limit" in problems_in(pickled(f"cmade_up\n{name}\n".encode()))[0]


def test_a_long_name_is_never_cut_short_in_silence():
    name = "a" * 200 + ".os.system"
    escaped = b"V" + b"\\U00000061" * 200 + b".os.system\n"
    assert names_in(pickled(text("pkg"), escaped, b"\x93")) == {f"pkg.{name}"}
    assert "length limit" in problems_in(pickled(ref("pkg", "\N{EURO SIGN}" * 1001)))[0]


def test_a_long_memo_index_ends_at_a_nul_unless_padding_hides_it():
    def stored_at(index):
        return pickled(text("made_up"), b"p" + index + b"\n0g5\n", text("B"), b"\x93")

    assert pickle.loads(b"K\x07p5" + bytes(300) + b"\n0g5\n.") == 7
    assert names_in(stored_at(b"5" + bytes(300))) == {"made_up.B"}
    assert "padded" in problems_in(stored_at(b"0" * 4100 + b"5\0"))[0]


def test_an_array_of_numpys_strings_is_a_pickle_of_its_own():
    strings = call("numpy._core._internal._convert_to_stringdtype_kwargs", b"K\1")
    assert problems_in(pickled(wrapper(dtype=strings, allow_mmap=b"\x89"), GOOD)) == []


@pytest.mark.parametrize(
    "data",
    [
        pytest.param(pickled(b"\x80\x06N"), id="protocol 6"),
        pytest.param(pickled(b"N\x86"), id="short tuple"),
        pytest.param(pickled(b"}(Nu"), id="key without a value"),
        pytest.param(pickled(b"N\x94h\1"), id="unset memo entry"),
        pytest.param(pickled(b"N\x94g-1\n"), id="negative memo index"),
        pytest.param(pickled(b"Saa\n"), id="no quotes"),
        pytest.param(pickled(b"S'\n"), id="one quote"),
        pytest.param(pickled(b"S'a\"\n"), id="unlike quotes"),
    ],
)
def test_a_pickle_that_python_refuses_is_unreadable(data):
    with pytest.raises((ValueError, pickle.UnpicklingError)):
        pickle.loads(data)
    assert [problem.rule for problem in read(data).problems] == ["unreadable"]


def put(index):
    return b"r" + index.to_bytes(4, "little")


def get(index):
    return b"j" + index.to_bytes(4, "little")


MEMOIZE = b"\x94"


@pytest.mark.parametrize("padding", [b"", b"N0" * 600], ids=["short", "long"])
@pytest.mark.parametrize(
    ("stores", "index"),
    [
        ([put(0), put(1), put(0)], 0),
        ([put(1), put(0)], 1),
        ([put(1), put(0)], 0),
        ([put(1), put(0), put(1)], 1),
        ([put(1), put(0), put(1), MEMOIZE], 2),
        ([put(5), MEMOIZE], 1),
        ([put(5), put(5), MEMOIZE], 1),
        ([put(1), MEMOIZE, MEMOIZE], 1),
        ([MEMOIZE, put(3), MEMOIZE, MEMOIZE], 3),
        ([put(16), put(10)], 16),
        ([put(2), put(0), put(1), put(2), MEMOIZE], 3),
    ],
    ids=range(11),
)
def test_a_memo_with_gaps_is_numbered_as_python_numbers_it(stores, index, padding):
    words = [text(f"module{number}") + store + b"0" for number, store in enumerate(stores)]
    padded = [ref("builtins.int"), b"0", padding, *words, padding]
    data = pickled(*padded, get(index), text("Net"), b"\x93", b"N0" * 9)
    assert len(asked_for(data)) == 2
    assert (names_in(data), problems_in(data)) == (asked_for(data), [])


def test_a_gap_is_not_filled_by_the_values_that_a_long_pickle_memoizes_later():
    # The memo holds index 1 alone, so each MEMOIZE overwrites that one.
    words = b"](" + b"\x8c\1a\x94" * 1200 + b"e(" + b"\x8c\1b\x94" * 400 + b"e0"
    start = ref("builtins.int") + put(1) + b"0"
    data = pickled(start, words, text("Net"), b"0h\0", text("Net"), b"\x93", b"N0" * 9)
    assert "memo entry 0" in problems_in(data)[0]
    data = data.replace(b"0h\0", b"0h\1")
    assert names_in(data) == asked_for(data) == {"builtins.int", "b.Net"}


def test_any_order_of_memo_indexes_gives_the_names_that_python_asks_for():
    random = Random(5)
    for _ in range(200):
        stores = random.choices([MEMOIZE, MEMOIZE, *map(put, range(5))], k=random.randint(1, 7))
        words = [text(f"module{number}") + store + b"0" for number, store in enumerate(stores)]
        data = pickled(*words, get(random.randrange(5)), text("Net"), b"\x93")
        assert names_in(data) == asked_for(data), data


def test_a_long_pickle_that_names_nothing_still_fills_a_kept_memo():
    first = pickled(b"N0" * 600, text("canary_pkg"), MEMOIZE, text("touch"), MEMOIZE)
    second = pickled(text("collections"), MEMOIZE, text("Counter"), MEMOIZE, b"h\0h\1\x93)R")
    assert names_in(first + second) == {"collections.Counter", CANARY}


@pytest.mark.parametrize("keeps_values", [False, True])
def test_names_are_exact_after_a_vocabulary_of_several_frames(keeps_values):
    vocabulary = {f"word{number}": number for number in range(6000)}
    # A class as an attribute makes the reader keep every value.
    first = types.SimpleNamespace(kind=int if keeps_values else None)
    data = pickle.dumps(
        [first, list(vocabulary.values()), vocabulary, datetime.date.min, datetime.time.min], 4
    )
    assert (names_in(data), problems_in(data)) == (asked_for(data), [])


def test_a_long_line_ends_wherever_its_line_end_falls_in_the_buffer():
    for length in range(2040, 2056):
        assert names_in(b"V" + b"a" * length + b"\n0" + TOUCH) == {CANARY}, length


@pytest.mark.parametrize(("after", "is_broken"), [(b"", False), (b"\xff", True)])
def test_a_frame_may_outlast_its_pickle_only_at_the_end_of_the_file(after, is_broken):
    data = b"\x80\x04\x95" + (4).to_bytes(8, "little") + b"N.\xff\xff" + after
    assert bool(problems_in(data)) == is_broken


def test_protocol_0_spells_false_as_a_number():
    assert problems_in(pickled(object_wrapper(b"I00\n"), GOOD)) == []


def test_a_long_name_is_decoded_as_its_opcode_says():
    escaped = b"V" + b"\\u0061" * 50 + b"\n"
    assert names_in(pickled(text("made_up"), escaped, b"\x93")) == {"made_up." + "a" * 50}


def test_each_of_many_wrappers_in_a_long_pickle_has_its_own_array():
    arrays = [wrapper(shape=b"K%c\x85" % size) + b"\xff" * size for size in range(1, 5)]
    assert problems_in(pickled(ref("builtins.int"), b"N0" * 600, *arrays, b"N0" * 9)) == []


def test_a_wrappers_class_may_not_be_stored():
    assert "wrapper" in problems_in(pickled(ref("joblib.numpy_pickle.NumpyArrayWrapper")))[0]


def test_a_later_pickle_may_use_the_kept_memo_only_near_its_end():
    first = pickled(text("canary_pkg"), MEMOIZE, text("touch"), MEMOIZE)
    own = text("collections") + MEMOIZE + text("Counter") + MEMOIZE
    second = pickled(own, b"N0" * 600, b"h\0h\1\x93)R", b"N0" * 9)
    assert names_in(first + second) == {"collections.Counter", CANARY}


@pytest.mark.parametrize(
    ("module", "could_be_text"),
    [
        (call("builtins.str", text("os")), True),
        (call("numpy.object_", text("os")), True),
        (call("pkg.Net"), True),
        (ref("pkg.NAME"), True),
        (b"Px\n", True),
        (call("collections.OrderedDict"), False),
        (ref("numpy.ndarray"), False),
        (b"]", False),
    ],
    ids=repr,
)
def test_a_name_is_unresolved_only_if_its_parts_could_be_text(module, could_be_text):
    data = pickled(module, text("system"), b"\x93")
    assert ("?.system" in names_in(data)) == could_be_text
    assert ("a global's name is not a string" in problems_in(data)) != could_be_text
