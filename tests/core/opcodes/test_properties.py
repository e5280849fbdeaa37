import itertools
import pickle
from random import Random

import pytest
from fickling.fickle import Pickled

from picklegate.core.blobs import BytesBlob
from picklegate.core.budget import Budget
from picklegate.core.errors import Damaged
from picklegate.core.opcodes import machine, memory, table
from picklegate.core.opcodes.fast import QuickLoop
from picklegate.core.opcodes.values import Global, Node, Span
from picklegate.core.records import Limits
from tests.core.opcodes.generators import (
    asked_for,
    misdeeds,
    random_object,
    random_opcodes,
    random_uses,
)
from tests.support import (
    CANARY,
    GUARDS,
    WRITTEN,
    binary,
    call,
    manifest,
    names_in,
    pickled,
    read,
    ref,
    text,
)

SMALL_FILES = [
    folder / row["path"]
    for folder in (WRITTEN, GUARDS)
    for row in manifest(folder)
    if row["kind"] != "no-pickle" and (folder / row["path"]).stat().st_size < 12_000
]


def test_generated_objects_list_exactly_what_python_asks_for():
    random = Random(1)
    for _ in range(1500):
        data = b"".join(
            pickle.dumps(random_object(random), random.randrange(6))
            for _ in range(random.randint(1, 2))
        )
        assert (names_in(data), read(data).problems) == (asked_for(data), ()), data


def test_generated_opcodes_hide_no_name():
    random = Random(2)
    sound_with_names = 0
    for _ in range(20_000):
        data = random_opcodes(random)
        contents = read(data)
        if not contents.problems:
            expected = asked_for(data)
            sound_with_names += bool(expected)
            assert expected <= names_in(data), data
            # A kept memo can put an ordinary name in another module; see docs/audit/guarantees.md.
            listed = {sighting.name for sighting in contents.sightings}
            for name in asked_for(data, one_unpickler=True):
                assert name.endswith(tuple(listed)), data
    assert sound_with_names > 500


def summary(data):
    contents = read(data)
    return set(contents.sightings), {each.rule for each in contents.problems}


@pytest.mark.parametrize("batch", [1, 7])
def test_the_fast_paths_agree_with_the_plain_machine(batch, monkeypatch):
    random = Random(batch)
    inputs = [pickle.dumps(random_object(random), random.randrange(6)) for _ in range(500)]
    inputs += [random_opcodes(random) + bytes(12) for _ in range(4000)]
    inputs += [path.read_bytes() for path in SMALL_FILES]
    monkeypatch.setattr(machine, "BATCH", 10**9)
    plain = [summary(data) for data in inputs]
    monkeypatch.setattr(machine, "BATCH", batch)
    monkeypatch.setattr(memory, "NEVER_FORGOTTEN", 0)
    for data, (sightings, problems) in zip(inputs, plain, strict=True):
        fast_sightings, fast_problems = summary(data)
        # A pickle that names nothing is skimmed, and so can pass although it would not load.
        assert fast_sightings >= sightings and fast_problems >= problems - {"unreadable"}, data
        if not problems and data.count(b".") == 1:
            assert (fast_sightings, fast_problems) == (sightings, problems), data


def described(value):
    """A value in a form that can be compared between two machines."""
    if isinstance(value, list | tuple):
        return type(value), [described(item) for item in value]
    if isinstance(value, Global):
        return Global, value.dotted
    if isinstance(value, Node):
        return value.kind, value.stage, value.is_shared, described([value.items, value.pairs])
    if isinstance(value, Span):
        return Span, value.offset, value.length, value.encoding
    return type(value), value


def state_of(reader):
    record = reader.record
    return (
        described([reader.stack, reader.marked, reader.memo.dense]),
        reader.memo.sparse.keys(),
        [record.sighting(found, None) for found in record.globals.values()],
        record.oddities,
    )


def spellings_of(opcode):
    """An opcode with a few arguments. Indexes 0 to 2 are in the memo, and 3 is the next."""
    code = bytes([opcode.code])
    if opcode.layout == table.BARE:
        return [code]
    if opcode.layout == table.LINES:
        return [code + line * opcode.width for line in (b"1\n", b"\0\n")]
    numbers = [number for number in (0, 1, 2, 3, 4, 255, 256, 300) if number < 256**opcode.width]
    if opcode.layout == table.FIXED:
        return [code + number.to_bytes(opcode.width, "little") for number in numbers]
    return [code + number.to_bytes(opcode.width, "little") + b"a" * number for number in numbers]


def machine_at(position, data, keep_values):
    reader = machine.Machine(BytesBlob(data), 0, Budget(Limits(), 0), keep_values=keep_values)
    while reader.cursor.position < position:
        reader.step(1)
    return reader


MEMOIZED = b"ca\nB\n\x94\x85\x94" + text("word") + b"\x94"
STACKS = [
    b"](K\1K\2",
    b"}(K\1",
    b"ca\nB\n)\x81(K\1K\2",
    b"](]ca\nB\n)\x81(K\1K\2",
    b"(" + text("module") + text("storage") + b"\x86",
    b"}(K\1K\2K\3",
    b"(ca\nB\n)",
    b"(ca\nB\nK\1",
    b"(ca\nB\n)\x81N",
    b"(" + text("storage") + b"N\x86",
    b"(" + text("module") + b"N\x86",
    b"cbuiltins\nset\n)",
    b"ccollections\nCounter\n)R",
]


@pytest.mark.parametrize("keep_values", [False, True])
@pytest.mark.parametrize("opcode", table.OPCODES.values(), ids=lambda opcode: opcode.name)
def test_the_quick_loop_does_with_each_opcode_what_the_machine_does(opcode, keep_values):
    stacks = STACKS if opcode.layout == table.BARE else STACKS[:1]
    for stack, spelled in itertools.product(stacks, spellings_of(opcode)):
        start = len(MEMOIZED + stack)
        data = MEMOIZED + stack + spelled + b"\xff" * 20
        quick = machine_at(start, data, keep_values)
        try:
            QuickLoop(quick).run(1)
        except Damaged:
            with pytest.raises(Damaged):
                machine_at(start + 1, data, keep_values)
            continue
        assert quick.cursor.position in (start, start + len(spelled)), data
        plain = machine_at(quick.cursor.position, data, keep_values)
        assert state_of(quick) == state_of(plain), data


@pytest.mark.parametrize(
    "spelled",
    [
        b"\x8c\x14" + b"a" * 20,
        b"C\x14" + b"a" * 20,
        text("a" * 20),
        binary(bytes(300)),
        b"G12345678",
    ],
    ids=["short text", "short bytes", "text", "bytes", "float"],
)
def test_the_quick_loop_never_reads_across_the_end_of_a_frame(spelled):
    for length in (len(spelled) - 1, len(spelled) - 5):
        data = b"\x95" + length.to_bytes(8, "little") + spelled + b"N" * 20
        quick = machine_at(9, data, keep_values=False)
        QuickLoop(quick).run(1)
        assert (quick.cursor.position, quick.stack) == (9, [])


@pytest.mark.parametrize(
    "following", [b"\x94", b"\x93", b"\x95", b"q\3\0\0\0", b"r\3\0\0\0", b"r\2\0\0\0", b"r\4\0\0\0"]
)
def test_the_quick_loop_memoizes_a_value_where_the_machine_does(following):
    data = MEMOIZED + text("other") + following + b"\xff" * 20
    quick = machine_at(len(MEMOIZED), data, keep_values=False)
    QuickLoop(quick).run(1)
    assert state_of(quick) == state_of(machine_at(quick.cursor.position, data, keep_values=False))


@pytest.mark.parametrize(
    "spelled",
    [b"K.", b"M..", b"J....", b"G........", b"C\2..", binary(b".."), text(".."), b"V..\n", b"Nq."],
    ids=repr,
)
def test_a_skim_takes_no_byte_of_an_argument_for_the_end(spelled):
    assert names_in(pickled(b"N0" * 600, spelled, call(CANARY), b"N0" * 9)) == {CANARY}


def test_no_generated_pickle_that_passes_changes_a_class_or_calls_an_object():
    random = Random(4)
    caught = 0
    for _ in range(30_000):
        data = random_uses(random)
        if misdeeds(data):
            caught += 1
            assert read(data).problems, data
    assert caught > 1000


def test_names_and_uses_are_exact_late_in_a_long_pickle():
    padding = b"K\x010" * 20_000
    late = pickled(padding, call("builtins.getattr", ref("a.B"), text("c")), padding)
    uses = {each.dotted: set(each.uses) for each in read(late).sightings}
    assert uses == {"builtins.getattr": {"called"}, "a.B": {"held"}, "a.B.c": {"held", "stored"}}


def test_a_name_made_of_strings_that_were_dropped_is_still_found():
    words = [f"word{number}" for number in range(120_000)]
    words[100_000:100_002] = CANARY.split(".")
    fetches = b"".join(b"j" + slot.to_bytes(4, "little") for slot in (100_001, 100_002))
    listed = b"".join(b"\x8c%c%s\x94" % (len(word), word.encode()) for word in words)
    data = pickled(b"]\x94(", listed, b"e", fetches, b"\x93")
    assert names_in(data) == asked_for(data) == {CANARY}


def test_fickling_agrees_wherever_it_can_read_the_pickle():
    random = Random(3)
    compared = 0
    for _ in range(300):
        data = pickle.dumps(random_object(random), 4)
        try:
            imports = Pickled.load(data).properties.imports
        except Exception:
            continue
        theirs = {f"{node.module}.{alias.name}" for node in imports for alias in node.names}
        # It writes no import for a builtin.
        assert {name for name in names_in(data) if not name.startswith("builtins.")} <= theirs
        assert theirs <= names_in(data)
        compared += bool(theirs)
    assert compared > 50


@pytest.mark.parametrize("path", SMALL_FILES, ids=lambda path: path.name)
def test_no_cut_or_flipped_byte_crashes_the_reader(path):
    random = Random(path.name)
    whole = path.read_bytes()
    for _ in range(25):
        index = random.randrange(len(whole))
        flipped = (
            whole[:index] + bytes([whole[index] ^ 1 << random.randrange(8)]) + whole[index + 1 :]
        )
        for data in (whole[:index], flipped):
            contents = read(data)
            assert contents.has_pickle or not contents.sightings


def state_dict(tensors):
    """Tensors as `torch.save` spells them. From the first, the loop learns their calls."""
    known = [ref("torch._utils._rebuild_tensor_v2"), text("storage"), ref("torch.FloatStorage")]
    known += [text("cpu"), ref("collections.OrderedDict"), ref("pkg.Other"), text("module")]
    slots = itertools.count(len(known))

    def put():
        return b"r" + next(slots).to_bytes(4, "little")

    spelled = b"".join(value + b"\x940" for value in known) + b"]("
    for number in range(tensors):
        spelled += b"h\0((h\1h\2" + text(str(number)) + put() + b"h\3M\0\1t" + put() + b"QK\0"
        spelled += b"K\2K\3\x86" + put() + b"(K\1K\1K\1K\1t" + put()
        spelled += b"\x89h\4)R" + put() + b"t" + put() + b"R" + put()
    return b"\x80\x02" + spelled + b"e" + b"N0" * 10


def outcome_of(data):
    ids = []
    reader = machine.Machine(BytesBlob(data), 0, Budget(Limits(), 0))
    try:
        reader.load(on_persistent_id=lambda found: ids.append((reader.offset, described(found))))
    except Damaged as damage:
        return str(damage)
    *_, sightings, oddities = state_of(reader)
    objects = [described(value) for value in reader.memo.dense if isinstance(value, Node)]
    return ids, sightings, oddities, objects, len(reader.memo.dense), reader.memo.sparse.keys()


def test_a_tensor_in_one_step_is_what_the_machine_makes_of_it(monkeypatch):
    sound = state_dict(4) + b"."
    third = sound.index(text("2")) - 8
    inputs = [sound]
    for at, byte in itertools.product(range(third, sound.index(text("3")) - 8), b"\0\1\2\3\4\5\6K"):
        inputs.append(sound[:at] + bytes([byte]) + sound[at + 1 :])
    plain = [outcome_of(data) for data in inputs]

    taken = []
    repeat = QuickLoop._repeat_tensor

    def watched(*args):
        taken.append(repeat(*args))
        return taken[-1]

    monkeypatch.setattr(QuickLoop, "_repeat_tensor", watched)
    monkeypatch.setattr(machine, "BATCH", 5)
    for data, expected in zip(inputs, plain, strict=True):
        assert outcome_of(data) == expected, data
    assert taken[:4] == [False, True, True, True]
