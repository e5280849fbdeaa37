"""The `weights-only` rule and `inspect`'s snippets, against the real `torch.load`."""

import argparse
import collections
import datetime
import decimal
import enum
import fractions
import functools
import importlib.util
import io
import os
import pathlib
import pickle
import pickletools
import random
import sys
import types
import zipfile

import numpy as np
import pytest
import torch
from torch import _utils, _weights_only_unpickler

from picklegate.core.weights_only import torch_rules
from tests.interop.test_reading import ARRAYS
from tests.support import ROOT, check, picklegate, policy, read, torch_zip, write, zipped

pytestmark = pytest.mark.filterwarnings("ignore")

DATA = ROOT / "tests" / "data"
REPORTS = DATA / "cases" / "reports"
TREES = int(os.environ.get("PICKLEGATE_TREES", "150"))


def torch_files(*folders):
    paths = sorted(path for folder in folders for path in folder.rglob("*") if path.is_file())
    layouts = ("torch", "pt2", "distcp")
    return [path for path in paths if (read(path.read_bytes()).format or "").startswith(layouts)]


def loads_with(path, snippet=""):
    before = torch.serialization.get_safe_globals()
    torch.serialization.clear_safe_globals()
    try:
        exec(snippet, {})
        torch.load(path, map_location="cpu", weights_only=True)
    except Exception:  # its refusals come as many types
        return False
    finally:
        torch.serialization.clear_safe_globals()
        torch.serialization.add_safe_globals(before)
    return True


def passes_the_rule(path):
    """Under a base policy with everything else exempt, the rule alone decides."""
    pathlib.Path("judged.pt").write_bytes(pathlib.Path(path).read_bytes())
    pathlib.Path("base.yaml").write_text("weights-only: [judged.pt]")
    policy("exclude: [judged.pt]")
    outcome = check("judged.pt", "--base-policy", "base.yaml")
    assert outcome.verdicts <= {("weights-only", None)}
    return outcome.code == 0


def answer_for(path):
    return picklegate("inspect", "--format", "json", path).json["files"][0]["weights_only"]


def is_installed(snippet):
    modules = [line.split()[1] for line in snippet.splitlines() if line.startswith("from ")]
    return all(importlib.util.find_spec(module.partition(".")[0]) for module in modules)


def assert_agrees_with_torch(path):
    loads = loads_with(path)
    answer = answer_for(path)
    assert passes_the_rule(path) == loads, answer
    assert (answer["verdict"] == "loads") == loads
    if answer["verdict"] == "needs-allowlist" and is_installed(answer["snippet"]):
        assert loads_with(path, answer["snippet"]), answer
    return answer["verdict"]


def test_torchs_default_allowlist_is_known_exactly():
    theirs = _weights_only_unpickler._get_allowed_globals()
    assert set(theirs) - {"torch.bcomplex32"} == torch_rules.BUILT_IN
    assert {
        name for name in torch_rules.BUILT_IN if not callable(theirs[name])
    } == torch_rules.CONSTANTS
    assert tuple(_weights_only_unpickler._blocklisted_modules) == torch_rules.BLOCKED_MODULES


def test_torchs_opcodes_are_known_exactly():
    for opcode in pickletools.opcodes:
        try:
            _weights_only_unpickler.load(io.BytesIO(opcode.code.encode("latin-1")))
        except Exception as error:  # a known opcode fails too, for want of what should follow
            is_foreign = isinstance(error, pickle.UnpicklingError) and "operand" in str(error)
        assert is_foreign == (opcode.name not in torch_rules.OPCODES), opcode.name


def test_python_2s_names_are_translated_as_torch_does():
    for module, renamed in _utils.IMPORT_MAPPING.items():
        assert torch_rules.torch_spelling(module, "x") == f"{renamed}.x"
    for old, new in _utils.NAME_MAPPING.items():
        assert torch_rules.torch_spelling(*old) == ".".join(new)


@pytest.mark.parametrize(
    "path", torch_files(DATA / "written", REPORTS), ids=lambda path: str(path.relative_to(DATA))
)
def test_every_ordinary_sample(path):
    assert_agrees_with_torch(path)


def test_no_crafted_sample_passes_unless_torch_takes_it():
    paths = torch_files(DATA / "guards", DATA / "cases" / "crafted", DATA / "cases" / "irregular")
    assert len(paths) > 5
    assert [path for path in paths if passes_the_rule(path) and not loads_with(path)] == []


@pytest.mark.parametrize(
    "changes",
    [
        {},
        {"m/data/0": None},
        {"m/data/0": bytes(8)},
        {"m/data/0": bytes(32)},
        {"m/version": None},
        {"m/version": b"10"},
        {"m/version": b"11"},
        {"m/version": None, "m/.data/version": b"3"},
        {"m/byteorder": b"big"},
        {"m/byteorder": b"middle"},
        {"m/.storage_alignment": b"wide"},
        {"m/notes.txt": b"more"},
        {"__MACOSX/._m": b""},
    ],
    ids=str,
)
@pytest.mark.parametrize("method", [zipfile.ZIP_DEFLATED, zipfile.ZIP_BZIP2])
def test_an_archive_that_was_packed_again(changes, method):
    torch.save(torch.ones(4), "m.pt")
    with zipfile.ZipFile("m.pt") as archive:
        members = {name: archive.read(name) for name in archive.namelist()} | changes
    write("m.pt", zipped([each for each in members.items() if each[1] is not None], method))
    assert_agrees_with_torch("m.pt")


@pytest.mark.parametrize("opcodes", [b"U\x02\xc3\xa9", b"U\x01\xff", b"T\1\0\0\0a", b"I7\n"])
def test_what_python_2_wrote(opcodes):
    write("m.pt", torch_zip(b"\x80\x02" + opcodes + b"."))
    assert_agrees_with_torch("m.pt")


def test_the_snippet_loads_megatrons_checkpoint(monkeypatch):
    stand_ins = {
        "megatron.core.enums": "ModelType",
        "megatron.core.transformer.enums": "AttnBackend",
    }
    for module_name, name in stand_ins.items():
        module = types.ModuleType(module_name)
        setattr(module, name, enum.Enum(name, [f"member{number}" for number in range(8)]))
        monkeypatch.setitem(sys.modules, module_name, module)
    path = REPORTS / "model_optim_rng.pt"
    assert not loads_with(path)
    assert loads_with(path, answer_for(path)["snippet"])


@pytest.mark.parametrize(
    "value",
    [
        *ARRAYS,
        np.float32(1),
        np.random.default_rng(0),
        np.random.RandomState(0),
        b"",
        frozenset("a"),
    ],
    ids=lambda value: type(value).__name__,
)
def test_snippets_are_complete(value):
    torch.save({"value": value}, "m.pt")
    assert assert_agrees_with_torch("m.pt") == "needs-allowlist"


def test_the_finding_leads_to_the_value_that_torch_refuses():
    checkpoint = {"model": torch.nn.Linear(2, 2).state_dict(), "logging": {"dice": [np.float64(1)]}}
    torch.save(checkpoint, "m.pt")
    policy("weights-only: [m.pt]")
    (finding,) = check("m.pt").findings
    assert "`logging.dice[0]` is a numpy scalar" in finding["message"]
    checkpoint["logging"]["dice"][0] = float(checkpoint["logging"]["dice"][0])
    torch.save(checkpoint, "m.pt")
    assert check("m.pt").code == 0 and loads_with("m.pt")


def with_attribute(value, attribute):
    value.note = attribute
    return value


def ring():
    inner = []
    outer = (inner,)
    inner.append(outer)
    return outer


def taken_leaves():
    shared = torch.arange(12.0)
    return [
        *(None, True, 0, -1, 300, 1 << 40, 1 << 200, 0.5, 2j, "", "é" * 100, "\ud800", "7"),
        *(b"\xff", bytearray(b"x"), {1, "a"}, collections.Counter("aab"), ()),
        *(torch.float16, torch.device("cpu"), torch.Size([2]), torch.strided),
        *(shared, shared[2:5], shared.reshape(3, 4).T, torch.empty(0), torch.ones(70_000)),
        *(torch.ones(2, dtype=dtype) for dtype in (torch.bool, torch.bfloat16, torch.complex64)),
        torch.eye(2).to_sparse(),
        torch.empty(2, device="meta"),
        torch.quantize_per_tensor(torch.ones(2), 0.1, 0, torch.qint8),
        torch.nn.Parameter(torch.ones(2)),
        with_attribute(torch.ones(1), "text"),
        with_attribute(torch.nn.Parameter(torch.ones(1)), [1]),
        torch.nn.BatchNorm1d(2).state_dict(),
    ]


def refused_leaves():
    return [
        *(1 << 3000, b"", frozenset([1]), range(3), slice(1), ring(), float, np.float32),
        *(np.float64(1), np.bool_(True), np.str_("a"), np.ones(2), np.dtype("i2")),
        *(datetime.date(2020, 1, 1), decimal.Decimal(1), fractions.Fraction(1, 2)),
        *(pathlib.PurePosixPath("a"), collections.deque([1]), collections.deque()),
        *(collections.defaultdict(list), collections.defaultdict(int, a=1)),
        with_attribute(torch.ones(1), np.int64(1)),
        torch.nn.ReLU(),
        functools.partial(torch.nn.LayerNorm, eps=0.1),
        torch.__version__,
    ]


def tree(choices, leaves, depth):
    if depth == 0 or choices.random() < 0.2:
        return choices.choice(leaves)
    items = [tree(choices, leaves, depth - 1) for _ in range(choices.randrange(5))]
    keys = [choices.choice([number, f"key{number}", str(number)]) for number in range(len(items))]
    pairs = list(zip(keys, items, strict=True))
    return choices.choice([items, tuple(items), dict(pairs), collections.OrderedDict(pairs)])


def test_generated_trees():
    taken, refused = taken_leaves(), refused_leaves()
    verdicts = collections.Counter()
    for seed in range(TREES):
        choices = random.Random(seed)
        value = tree(choices, taken + choices.sample(refused, choices.choice([0, 2, 9])), 3)
        if choices.random() < 0.1:
            value = argparse.Namespace(value=value)
        if choices.random() < 0.2:  # a long pickle is read by other paths than a short one
            value = [[{"n": number, "text": str(number)} for number in range(1500)], value]
        name = f"tree-{seed}.pt"
        torch.save(
            value,
            name,
            pickle_protocol=choices.choice([2] * 12 + [1, 3, 3, 4, 5]),
            _use_new_zipfile_serialization=choices.random() < 0.7,
        )
        verdicts[assert_agrees_with_torch(name)] += 1
        os.remove(name)
    assert len(verdicts) == 3 and min(verdicts.values()) > TREES // 10


@pytest.mark.parametrize("path", sorted((DATA / "cases" / "weights-only").iterdir()))
def test_what_torch_refuses_for_other_reasons_than_names(path):
    assert not loads_with(path) and not passes_the_rule(path)


@pytest.mark.parametrize("is_zip", [True, False], ids=["zip", "legacy"])
def test_every_dtype_that_torch_saves(is_zip):
    dtypes = {each for each in vars(torch).values() if isinstance(each, torch.dtype)}
    verdicts = collections.Counter()
    for dtype in dtypes - {getattr(torch, "bcomplex32", None)}:
        try:
            torch.save(torch.empty(4, dtype=dtype), "m.pt", _use_new_zipfile_serialization=is_zip)
        except (KeyError, RuntimeError):
            continue  # Torch cannot save a tensor of this dtype.
        verdicts[assert_agrees_with_torch("m.pt")] += 1
    assert verdicts["loads"] >= 12 and (is_zip or verdicts["blocked"])


def test_each_member_of_an_agent_gets_torchs_verdict():
    answer = answer_for(REPORTS / "agent.zip")
    with zipfile.ZipFile(REPORTS / "agent.zip") as archive:
        names = [name for name in archive.namelist() if name.endswith(".pth")]
        archive.extractall(members=names)
    assert sorted(answer["members"]) == sorted(names)
    for name, verdict in answer["members"].items():
        assert loads_with(name) == (verdict == "loads")
        assert loads_with(name, answer["snippet"])
