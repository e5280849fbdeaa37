"""A TorchScript archive ships code, so it needs an entry, and its code stays under `__torch__`."""

import gzip

import pytest

from tests.support import GOOD, ROOT, check, naming, policy, read, tarred, write, zipped

TRACED = (ROOT / "tests/data/cases/reports/inpaint.pt").read_bytes()


def archive(data_pkl, *others):
    members = {"m/data.pkl": data_pkl, "m/version": b"3"}
    return zipped({**members, **{f"m/{name}": GOOD for name in others}})


def findings(data):
    write("m.pt", data)
    return [(finding["rule"], finding["member"]) for finding in check("m.pt").findings]


def test_a_traced_model_needs_entries_and_passes_on_exact_ones():
    write("m.pt", TRACED)
    refused = check("m.pt").verdicts
    assert {rule for rule, _ in refused} == {"not-allowed"}
    policy(f"allow: [{', '.join(name for _, name in refused)}]")
    assert check("m.pt").code == 0


def test_it_is_known_wherever_it_lies():
    assert read(gzip.compress(tarred({"a.pkl": GOOD, "m.pt": TRACED}))).is_torchscript
    assert read(zipped({"m.pt": TRACED, "n.pt": archive(GOOD)})).is_torchscript


@pytest.mark.parametrize(
    "data",
    [
        archive(GOOD, "constants.pkl"),
        archive(GOOD, "CONSTANTS.pkl", "code/__torch__.py"),
        archive(GOOD, "constants.pkl", "archive_format"),
        archive(GOOD, "constants.pkl", ".data/extern_modules"),
        archive(GOOD, "model.json", "code/__torch__.py"),
        zipped({"m/constants.pkl": GOOD, "m/.data/version": b"3"}),
        b"PK\3\4PTMF" + archive(GOOD)[8:],
    ],
    ids=["bare", "case", "pt2", "package", "json", "no-data", "flatbuffer"],
)
def test_one_that_names_no_class_of_its_own_does_not_pass(data):
    assert read(data).is_torchscript
    assert findings(data) == [("embedded-code", None)]


def test_a_name_that_only_looks_like_its_own_does_not_count():
    policy("allow: [__torch__x.Net]")
    assert findings(archive(naming("__torch__x.Net"), "constants.pkl")) == [("embedded-code", None)]


@pytest.mark.parametrize(
    "stray", ["code/collections.py", "CODE/torch/_utils.PY", "code/__torch__x.py", "code/.py"]
)
def test_no_entry_admits_code_outside_its_namespace(stray):
    policy("allow: [__torch__.Net]")
    usual = ["constants.pkl", "code/__torch__.py", "code/__torch__/a/b.py", "extra/notes.py"]
    assert findings(archive(naming("__torch__.Net"), *usual, "code/.DS_Store")) == []
    assert findings(archive(naming("__torch__.Net"), *usual, stray)) == [
        ("embedded-code", f"m/{stray}")
    ]


@pytest.mark.parametrize(
    "data",
    [
        zipped({"app/data.pkl": GOOD, "app/constants.pkl": GOOD, "app/code/main.py": b"x = 1"}),
        archive(GOOD, "model.json"),
        archive(GOOD, "code/main.py"),
    ],
    ids=["no-version", "json-alone", "code-alone"],
)
def test_a_zip_that_torch_takes_no_code_from_is_none(data):
    assert not read(data).is_torchscript
    assert findings(data) == []
