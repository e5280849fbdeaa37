"""The `weights-only` key, through `check`. tests/interop holds the same rule against torch."""

import argparse
import collections
import gzip
import pickle
import zipfile

import pytest

from picklegate.core.blobs import BytesBlob
from picklegate.core.budget import Budget
from picklegate.core.opcodes.table import LINES, OPCODES
from picklegate.core.records import Limits
from picklegate.core.weights_only import torch_rules
from picklegate.core.weights_only.objections import _skim_pickles
from tests.support import (
    GOOD,
    ROOT,
    WRITTEN,
    check,
    manifest,
    picklegate,
    policy,
    sample,
    tarred,
    text,
    torch_zip,
    write,
    zipped,
)

CASES = ROOT / "tests" / "data" / "cases"
UNDER_THE_KEY = "weights-only: ['**']\n"
NAMESPACE = torch_zip(pickle.dumps({"args": argparse.Namespace(lr=0.1)}, 2))
TORCH_SAMPLES = [
    row for row in manifest(WRITTEN) if "weights_only" in row and row["format"] != "pickle"
]


def objections(data, name="m.pt", settings=""):
    policy(UNDER_THE_KEY + settings)
    write(name, data)
    outcome = check(name)
    found = [each["message"] for each in outcome.findings if each["rule"] == "weights-only"]
    assert outcome.code == 1 or not found
    return found


def only_objection(data, **options):
    (objection,) = objections(data, **options)
    return objection


def saved(value, protocol=2):
    return torch_zip(pickle.dumps(value, protocol))


def storage(key, count, kind=b"ctorch\nFloatStorage\nq\x01"):
    return b"(" + text("storage") + kind + text(key) + text("cpu") + b"K" + bytes([count]) + b"tQ"


@pytest.mark.parametrize("row", TORCH_SAMPLES, ids=lambda row: row["path"])
def test_a_sample_passes_if_torch_was_seen_to_load_it(row):
    assert (objections(sample(row["path"])) == []) == row["weights_only"]


def test_the_finding_says_what_torch_objects_to_and_where():
    found = only_objection(sample("trainer/sft_lora/checkpoint-2/rng_state.pth"))
    assert "`numpy[1]` is a numpy array" in found
    value = {"log": {"steps": [1, range(2), range(3)]}, "args": argparse.Namespace(at=slice(1))}
    found = objections(saved(value))
    assert "`log.steps[1]` is of type `builtins.range` (and 1 more like it)" in found[0]
    assert "`args` is of type `argparse.Namespace`" in found[1]
    assert "`args.at` is of type `builtins.slice`" in found[2]


def test_a_file_with_many_kinds_of_fault_gets_few_findings():
    names = b"".join(b"cpkg\nClass%d\n" % number for number in range(30))
    found = objections(torch_zip(b"\x80\x02](" + names + b"e."))
    assert len(found) == 10 and "21 more kinds" in found[-1]


@pytest.mark.parametrize("protocol", [0, 1, 3, 4, 5])
def test_another_protocol_fails_once_it_uses_an_opcode_that_torch_lacks(protocol):
    assert "pickle protocol" in objections(saved({"a": b"x", "b": True}, protocol))[0]


def test_protocol_3_passes_while_it_uses_no_opcode_of_its_own():
    assert objections(saved({"a": 1.5}, 3)) == []


@pytest.mark.parametrize("padding", [0, 40_000])
@pytest.mark.parametrize(
    ("value", "expected"),
    [
        (1 << 3000, "the pickle opcode LONG4"),
        (b"", "`[1]` is an empty `bytes`"),
        (frozenset(), "`[1]` is of type `builtins.frozenset`"),
        (collections.defaultdict(None, a=1), "`[1]` is of type `collections.defaultdict`"),
    ],
    ids=["huge integer", "empty bytes", "frozenset", "defaultdict"],
)
def test_a_fault_is_found_after_any_amount_of_plain_data(value, expected, padding):
    plain = [(number, f"word {number}" * (number % 9), 0.5) for number in range(padding // 20)]
    assert objections(saved([plain, {1, 2j}, b"x", collections.Counter("ab")])) == []
    assert expected in only_objection(saved([plain, value]))


def test_the_skim_passes_over_no_opcode_that_torch_lacks():
    for opcode in OPCODES.values():
        data = b"N" + bytes([opcode.code]) + example_argument(opcode) + b"N." * 20
        _, found = _skim_pickles(BytesBlob(data), 1, Budget(Limits(), len(data)))
        assert (not found) == (opcode.name in torch_rules.OPCODES), opcode.name


def example_argument(opcode):
    if opcode.layout == LINES:
        return b"1\n" * opcode.width
    return bytes(opcode.width)


@pytest.mark.parametrize("length", [200, 4000, 5000, 100_000])
def test_a_name_of_any_length_is_an_objection(length):
    write("m.pt", torch_zip(b"\x80\x02cpkg\n" + b"n" * length + b"\n."))
    write("base.yaml", UNDER_THE_KEY)
    policy("exclude: [m.pt]")
    assert check("m.pt", "--base-policy", "base.yaml").verdicts == {("weights-only", None)}


def test_text_that_spells_opcodes_is_only_text():
    spelled = "cos\nsystem\n\x95" + storage("7", 4).decode("latin-1")
    assert objections(saved([spelled[:length] for length in range(len(spelled) + 1)])) == []


@pytest.mark.parametrize(
    ("opcodes", "expected"),
    [
        (b"U\x01\xff", "Python 2 string that is not UTF-8"),
        (b"I7\n", "the pickle opcode INT"),
        (b"cbuiltins\nset\n)RK\x01a", "of type `builtins.set`"),
        (b"ctorch\nfloat32\n)R", "not pickled as `torch.save`"),
        (b"ctorch\ndevice\n" + text("cpu") + b"\x85R}b", "not pickled as `torch.save`"),
        (b"cpkg\nLeftBehind\nN", "names `pkg.LeftBehind`"),
        (b"ctorch\nfloat33\n", "`torch.float33`"),
    ],
)
def test_what_else_the_restricted_loader_refuses(opcodes, expected):
    assert any(expected in each for each in objections(torch_zip(b"\x80\x02" + opcodes + b".")))


@pytest.mark.parametrize("position", [0, 1, 999])
@pytest.mark.parametrize("data", [bytes(8), bytes(32), None])
def test_each_storage_must_be_there_in_its_full_size(position, data):
    ids = storage("0", 4) + b"".join(storage(str(key), 4, b"h\x01") for key in range(1, 1000))
    members = {"m/data.pkl": b"\x80\x02]q\x00(" + ids + b"e.", "m/version": b"3\n"}
    members |= {f"m/data/{key}": bytes(16) for key in range(1000)}
    assert objections(zipped(members)) == []
    members[f"m/data/{position}"] = data
    members = {name: content for name, content in members.items() if content}
    assert f"`data/{position}`, is missing or the wrong size" in only_objection(zipped(members))


@pytest.mark.parametrize(
    ("members", "expected"),
    [
        ({}, "no `version` record"),
        ({"m/version": b"11\n"}, "`version` record"),
        ({"m/version": b"3\n", "m/byteorder": b"middle"}, "`byteorder` record"),
        ({"m/version": b"3\n", "__MACOSX/._m": b""}, "outside the folder `m/`"),
        ({"m/version": b"3\n", "m/VERSION": b"3\n"}, "occurs twice"),
    ],
)
def test_a_zip_that_torch_would_not_open_fails(members, expected):
    assert expected in only_objection(zipped({"m/data.pkl": b"\x80\x02}.", **members}))


def test_a_legacy_file_must_start_as_torch_requires():
    legacy = sample("torch/state_dict_legacy.pth")
    assert "magic number" in only_objection(b"\x80\x02N." + legacy)
    assert "magic number" in only_objection(b"\x80\x02M\xe9\x03." + legacy)
    assert "magic number" in only_objection(legacy.replace(b"M\xe9\x03", b"M\xe8\x03", 1))


def test_torch_would_not_unpickle_a_file_that_is_named_as_safetensors():
    assert "safetensors" in only_objection(saved({}), name="m.safetensors")


@pytest.mark.parametrize("name", ["package.pt", "exported.pt2", "dcp/__0_0.distcp"])
def test_torchs_other_layouts_fail(name):
    assert only_objection(sample(f"torch/{name}"))


def test_other_pickles_are_judged_as_anywhere():
    policy(UNDER_THE_KEY)
    write("plain.pkl", pickle.dumps({"a": range(2)}, 4))
    write("args.pkl", pickle.dumps(argparse.Namespace(), 4))
    assert check("plain.pkl", "args.pkl").verdicts == {("not-allowed", "argparse.Namespace")}


def test_no_entry_clears_it_and_other_paths_are_free_of_it():
    policy("weights-only: [release/]\nallow: [argparse.Namespace]\n")
    write("release/m.pt", NAMESPACE)
    write("scratch/m.pt", NAMESPACE)
    outcome = check("release", "scratch")
    assert (outcome.failed, outcome.verdicts) == (["release/m.pt"], {("weights-only", None)})


@pytest.mark.parametrize("data", [NAMESPACE, NAMESPACE[:-30]], ids=["refused", "cut off"])
@pytest.mark.parametrize("exemption", ["exclude", "trust"])
def test_an_exemption_lifts_the_repositorys_key_and_not_the_base_policys(exemption, data):
    write("m.pt", data)
    write("base.yaml", UNDER_THE_KEY)
    policy(UNDER_THE_KEY + ("exclude: [m.pt]\n" if exemption == "exclude" else ""))
    if exemption == "trust":
        assert picklegate("trust", "m.pt", "--reason", "Reviewed.").code == 0
    assert check("m.pt").code == 0
    assert check("m.pt", "--base-policy", "base.yaml").verdicts == {("weights-only", None)}


@pytest.mark.parametrize(
    "data",
    [
        torch_zip(b"\x80\x02U\x02\xc3\xa9."),
        torch_zip(b"\x80\x02](ctorch\nFloatTensor\n)R)bctorch\nfloat32\ne."),
        zipped({"m/data.pkl": b"\x80\x02}.", "m/.data/version": b"3\n"}),
    ],
    ids=["Python 2 string", "old tensor and a dtype", "version in .data"],
)
def test_what_else_draws_no_objection(data):
    assert objections(data) == []


def test_torch_reads_no_zip_that_is_packed_otherwise_or_follows_other_bytes():
    members = {"m/data.pkl": b"\x80\x02}.", "m/version": b"3\n"}
    assert "packed in a way" in only_objection(zipped(members, zipfile.ZIP_BZIP2))
    assert "first byte" in only_objection(b"#" + zipped(members), name="m.zip")


def test_an_irregular_use_of_torchs_own_names_is_an_objection():
    replaces_its_class = b"ccollections\nOrderedDict\n)RN}" + text("__class__") + b"Ns\x86b"
    assert "is irregular" in only_objection(torch_zip(b"\x80\x02" + replaces_its_class + b"."))


def test_damage_fails_an_excluded_file_under_the_base_key_only_if_it_could_be_torchs():
    cut = b"\x80\x02}"
    write("m.pt", zipped({"m/data.pkl": b"\x80\x02}.", "m/version": b"3\n", "m/extra": cut}))
    write("m.pkl", cut)
    write("base.yaml", UNDER_THE_KEY)
    policy("exclude: [m.*]")
    assert check("m.pt", "m.pkl", "--base-policy", "base.yaml").failed == ["m.pt"]


@pytest.mark.parametrize(
    ("name", "expected"),
    [
        ("not-by-torch.pt", "is not laid out as `torch.save` writes one"),
        ("padded-magic.pt", "torch"),
        ("uint16-legacy.pt", "cannot read back"),
    ],
)
def test_a_file_that_torch_refuses_although_its_names_are_fine(name, expected):
    assert expected in only_objection((CASES / "weights-only" / name).read_bytes())


@pytest.mark.parametrize("name", ["m.pt", "m.PTH", "m.ckpt"])
@pytest.mark.parametrize(
    "data",
    [GOOD, b"", b"<html>", zipped({"notes.txt": b"text"}), gzip.compress(saved({}))],
    ids=["a pickle", "empty", "a web page", "another zip", "a compressed torch file"],
)
def test_what_is_named_as_a_torch_file_must_be_one(name, data):
    assert "named like a torch file" in only_objection(data, name=name)
    assert objections(data, name="m.dat") == []


PACKINGS = {
    "zip": lambda data: zipped({"run/m.pt": data}, zipfile.ZIP_DEFLATED),
    "tar.gz": lambda data: gzip.compress(tarred({"first.pkl": GOOD, "run/m.pt": data})),
    "zip in a tar": lambda data: tarred({"inner.zip": zipped({"run/m.pt": data})}),
}


@pytest.mark.parametrize("pack", PACKINGS.values(), ids=PACKINGS)
def test_a_torch_file_is_covered_at_any_depth(pack):
    for name in ("state_dict.pt", "state_dict_legacy.pth"):
        assert objections(pack(sample(f"torch/{name}")), name="m.bundle") == []
    assert "named like a torch file" in only_objection(pack(GOOD), name="m.bundle")
    assert "`args` is of type" in only_objection(pack(NAMESPACE), name="m.bundle")
    (finding,) = [each for each in check("m.bundle").findings if each["rule"] == "weights-only"]
    assert finding["member"].endswith("run/m.pt")


def test_a_compressed_torch_file_is_covered():
    assert objections(gzip.compress(saved({})), name="m.pt.gz") == []
    assert "`args` is of type" in only_objection(gzip.compress(NAMESPACE), name="m.pt.gz")


def test_an_agents_optimizer_fails_for_its_numpy_learning_rate():
    found = objections((CASES / "reports" / "agent.zip").read_bytes(), name="agent.zip")
    assert any("lr` is a numpy scalar" in each for each in found)


def test_tensors_in_a_plain_pickle_are_no_torch_file():
    data = (CASES / "weights-only" / "not-by-torch.pt").read_bytes()
    assert objections(data, name="m.pkl") == []
    assert objections(zipped({"m.pkl": data}), name="m.zip") == []
