import pickle
from random import Random

import pytest
from fickling.fickle import Pickled

from picklegate.core.opcodes import machine
from tests.core.opcodes.generators import asked_for, random_object, random_opcodes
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


@pytest.mark.parametrize("batch", [1, 3, 10])
def test_the_fast_path_agrees_with_the_exact_one(batch, monkeypatch):
    random = Random(batch)
    inputs = [pickle.dumps(random_object(random), random.randrange(6)) for _ in range(700)]
    inputs += [random_opcodes(random) for _ in range(4000)]
    inputs += [path.read_bytes() for path in SMALL_FILES]
    exact = [read(data, exact=True) for data in inputs]
    monkeypatch.setattr(machine, "BATCH", batch)
    for data, expected in zip(inputs, exact, strict=True):
        names = {sighting.dotted for sighting in expected.sightings if sighting.resolved}
        fast = read(data)
        if expected.problems:
            assert fast.problems or names <= names_in(data), data
        else:
            assert (fast.problems, fast.has_pickle) == ((), expected.has_pickle), data
            assert names <= names_in(data), data
            if data.count(b".") == 1:
                assert names_in(data) == {each.dotted for each in expected.sightings}, data


def test_a_watched_name_late_in_a_long_pickle_gets_its_true_uses():
    padding = b"K\x010" * 20_000
    late = pickled(padding, call("builtins.getattr", ref("a.B"), text("c")), padding)
    uses = {each.dotted: set(each.uses) for each in read(late).sightings}
    assert uses == {"builtins.getattr": {"called"}, "a.B": {"held"}, "a.B.c": {"held"}}
    from_memo = pickled(text("canary_pkg"), b"\x940", padding, b"h\x00", text("touch"), b"\x93")
    assert names_in(from_memo) == {CANARY}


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
