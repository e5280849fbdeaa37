"""Values come out of a conversion as they went in, except for secrets."""

import argparse
import datetime
import math
import pickle
import random
import struct
import zipfile
import zoneinfo
from contextlib import ExitStack
from pathlib import Path, PurePosixPath
from types import SimpleNamespace

import pytest

from picklegate import load
from picklegate.convert.checkpoint import open_checkpoint
from picklegate.convert.to_torch import Rewrite
from picklegate.convert.torch_file import TorchFile
from picklegate.core.blobs import BytesBlob
from picklegate.core.budget import Budget
from picklegate.core.records import Limits
from tests.convert import released
from tests.convert.making import CASES, VECTOR, checkpoint, convert, header_of, mapping, number
from tests.support import bare, binary, call, check, pickled, text, torch_zip

TARGETS = ["safetensors", "torch"]
TOKEN = "hf_" + "aB3" * 12


def converted(content, target):
    """What comes back. The torch file is our own output, from values that a test made."""
    outcome = convert("m.pkl", content, "--to", target, "--force")
    assert outcome.code == 0, outcome.err
    if target == "safetensors":
        return load("m.json")
    with zipfile.ZipFile("m.plain.pt") as archive:
        return pickle.loads(archive.read("archive/data.pkl"))


@pytest.mark.parametrize("target", TARGETS)
@pytest.mark.parametrize("protocol", [0, 2, 4])
def test_a_long_string_keeps_its_characters(protocol, target):
    long = "é\\u1234\n\udc80€" * 1000
    assert converted(pickle.dumps({long: long}, protocol), target) == {long: long}


@pytest.mark.parametrize("target", TARGETS)
@pytest.mark.parametrize("encoding", ["utf-8", "latin-1"])
@pytest.mark.parametrize("repeats", [1, 2000])
def test_a_python_2_string_keeps_its_characters(repeats, encoding, target):
    original = "café\n" * repeats
    raw = original.encode(encoding)
    counted = b"T" + struct.pack("<I", len(raw)) + raw
    quoted = b"S" + repr(raw).removeprefix("b").encode() + b"\n"
    assert converted(pickled(b"(", counted, quoted, b"l"), target) == [original, original]


@pytest.mark.parametrize("protocol", [2, 4])
@pytest.mark.parametrize("zone", ["UTC", "fixed", "Europe/Paris"])
@pytest.mark.parametrize("fold", [0, 1])
def test_a_datetime_keeps_its_offset(fold, zone, protocol):
    zones = {"UTC": datetime.timezone.utc, "fixed": datetime.timezone(datetime.timedelta(hours=-5))}
    if zone not in (*zones, *zoneinfo.available_timezones()):
        pytest.skip("this system has no time zone database")
    # In Paris the clocks showed this time twice.
    moment = datetime.datetime(2024, 10, 27, 2, 30, fold=fold)
    moment = moment.replace(tzinfo=zones.get(zone) or zoneinfo.ZoneInfo(zone))
    content = pickle.dumps([moment], protocol)
    expected = pickle.loads(content)[0].isoformat(timespec="microseconds")
    assert converted(content, "safetensors")[0].isoformat(timespec="microseconds") == expected
    assert converted(content, "torch") == [expected]


def noon_in(zone):
    return pickled(call("datetime.datetime", binary(b"\x07\xe8\x07\x01\x0c\0\0\0\0\0"), zone))


@pytest.mark.parametrize(
    ("zone", "offset"),
    [
        (call("pytz._UTC"), "+00:00"),
        (call("pytz.FixedOffset", number(-90)), "-01:30"),
        (call("pytz._p", text("Europe/Paris"), number(7200), number(3600), text("CEST")), "+02:00"),
    ],
    ids=["utc", "fixed", "named"],
)
def test_pytzs_time_zones_keep_their_offsets(zone, offset):
    assert converted(noon_in(zone), "torch") == f"2024-07-01T12:00:00.000000{offset}"


@pytest.mark.parametrize(
    "zone", [bare("mine.Zone"), call("zoneinfo.ZoneInfo._unpickle", text("../m.pkl"), b"K\x01")]
)
def test_an_unknown_time_zone_is_refused(zone):
    outcome = convert("m.pkl", noon_in(zone))
    assert outcome.code == 1
    assert "save it in UTC" in outcome.err


@pytest.mark.parametrize("target", TARGETS)
@pytest.mark.parametrize(
    "value",
    [
        f"https://me%3A{TOKEN}@huggingface.co/a",
        f"token_{TOKEN}",
        "api_org_" + "x" * 34,
        TOKEN.encode(),
        PurePosixPath("/cache", TOKEN),
        {(TOKEN, 1): 2},
        {TOKEN},
        "x" * 5000 + TOKEN,
    ],
    ids=lambda value: repr(value)[:20],
)
def test_whatever_the_warning_finds_is_masked(value, target):
    found = converted(pickle.dumps({"url": value}, 4), target)
    assert "<HUB_TOKEN>" in repr(found)
    assert TOKEN not in repr(found)
    Path("m.pkl").rename("training_args.bin")
    assert "Hugging Face token" in check("training_args.bin").out


@pytest.mark.parametrize(
    ("value", "expected"),
    [(b"\xff\xfe", b"<SECRET>"), (datetime.date(2020, 1, 2), "<SECRET>"), (math.inf, math.inf)],
)
def test_a_value_of_any_type_loads_from_under_a_secrets_key(value, expected):
    assert converted(pickle.dumps({"secret": value}), "safetensors") == {"secret": expected}


def test_training_arguments_load_without_the_key_that_they_are_known_by():
    arguments = argparse.Namespace(output_dir="out", per_device_train_batch_size=8)
    assert convert("m.pkl", pickle.dumps(arguments), "--drop", "output_dir").code == 0
    assert load("m.json") == SimpleNamespace(per_device_train_batch_size=8)


@pytest.mark.parametrize(
    "value",
    [{"a": {"$tensor": "a"}}, {"$tensor": "a"}, {datetime.date(2020, 1, 2): 1}],
    ids=repr,
)
def test_awkward_keys_come_back(value):
    assert converted(pickle.dumps(value), "safetensors") == value


def test_a_set_of_objects_comes_back_as_a_list():
    member = bare("mine.Options") + mapping(a=b"K\x01") + b"b"
    assert converted(pickled(b"\x8f(", member, b"\x90"), "safetensors") == [SimpleNamespace(a=1)]


def random_key(generator):
    keys = [*"ab", "$tensor", "$picklegate", "value", "a.b", "", 0, -1, 0.5, None, b"k", (1, "a")]
    return generator.choice(keys)


def random_tree(generator, depth):
    if depth == 0 or generator.random() < 0.2:
        leaves = [None, True, 2**70, -math.inf, "NaN", "a", b"\xff", 1j, range(2), {frozenset([1])}]
        return generator.choice(leaves)
    items = [random_tree(generator, depth - 1) for _ in range(generator.randrange(4))]
    kind = generator.choice([list, tuple, dict])
    if kind is dict:
        return {random_key(generator): item for item in items}
    return kind(items)


def test_generated_trees_come_back():
    generator = random.Random(0)
    for _ in range(150):
        tree = random_tree(generator, 4)
        assert repr(converted(pickle.dumps(tree), "safetensors")) == repr(tree)


def test_the_header_lists_tensors_in_the_checkpoints_order():
    narrow = VECTOR.replace(text("FloatStorage"), text("ByteStorage"))
    assert convert("m.pt", checkpoint(mapping(z=narrow, a=VECTOR))).code == 0
    header = header_of("m.safetensors")
    assert list(header) == ["__metadata__", "z", "a"]
    assert header["a"]["data_offsets"] == [0, 16]  # The data is still aligned.


@pytest.mark.parametrize("target", TARGETS)
def test_a_tensor_in_another_tensors_attributes_is_refused(target):
    rebuilder, arguments = VECTOR.removesuffix(b"R").split(b"(", 1)
    scale = VECTOR.replace(text("0"), text("1"))
    subclassed = call(
        "torch._tensor._rebuild_from_type_v2",
        rebuilder,
        b"cmine\nScaled\n",
        b"(" + arguments,
        mapping(scale=scale),
    )
    content = torch_zip(pickled(mapping(w=subclassed)), [bytes(16), bytes(16)])
    outcome = convert("m.pt", content, "--to", target)
    assert outcome.code == 1
    assert "w: it keeps tensors in Python attributes" in outcome.err


@pytest.mark.parametrize("target", TARGETS)
def test_a_quantized_subclass_is_refused_by_its_name(target):
    outcome = convert("m.pt", (CASES / "quantized/pytorch_model.bin").read_bytes(), "--to", target)
    assert outcome.code == 1
    assert "only its class can read (torchao." in outcome.err


def test_converting_a_checkpoint_leaves_it_as_it_was():
    blob = BytesBlob(checkpoint(mapping(a=VECTOR, b=VECTOR)))
    with ExitStack() as resources:
        opened = open_checkpoint(blob, Budget(Limits(), blob.size()), resources)
        rewrites = [Rewrite(opened, None, ()) for _ in range(2)]
    first, second = (TorchFile(each.tree).pickled for each in rewrites)
    assert first == second


@pytest.mark.parametrize("release", released.FOLDERS, ids=["c23985b", "509e527"])
def test_json_from_an_earlier_release_loads(release):
    assert load(release / "values.json") == released.VALUES
    assert load(release / "training_args.json").hub_strategy == "every_save"
