import pickle
from random import Random

import pytest
from fickling.fickle import Pickled

from picklegate.core.opcodes import machine, memory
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
            # A kept memo can put an ordinary name in another module; see docs/guarantees.md.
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
