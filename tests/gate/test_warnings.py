"""Warnings about someone else's folder."""

import gzip
import hashlib
import json

import pytest

from tests.support import GOOD, ROOT, check, picklegate, policy, sample, write

PAGE = (ROOT / "tests/data/cases/reports/faces.pth").read_bytes()
SAFETENSORS = (2).to_bytes(8, "little") + b"{}"
RAW = bytes(range(1, 256)) * 8


def warnings(*arguments):
    outcome = check(*arguments)
    assert outcome.code == 0
    return [(each["kind"], each["path"], each["message"]) for each in outcome.json["warnings"]]


@pytest.mark.parametrize(
    ("path", "content", "said"),
    [
        ("faces.pth", PAGE, "web page"),
        ("weights.bin", b"\n<!-- x -->\n<HTML lang=en>", "web page"),
        ("m.pkl", GOOD.decode("utf-8", "replace").encode(), "re-encoded"),
        ("m.bin", GOOD.decode("latin-1").encode(), "re-encoded"),
        ("m.joblib", GOOD.decode("latin-1").encode("utf-16"), "no format"),
        ("m.pth", b"Entry not found", "no format"),
        ("m.pth", b'{"error": "see https://example.invalid/login"}', "no format"),
        ("m.CKPT", RAW, "no format"),
        ("data.pkl.gz", b"Not Found", "no format"),
        ("pytorch_model-00001-of-00002.bin", bytes(4096), "no format"),
        ("m.pt", b"", "empty"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_file_that_is_only_named_like_a_checkpoint_is_named_in_a_warning(path, content, said):
    write(path, content)
    ((kind, where, message),) = warnings(".")
    assert (kind, where) == ("unknown-format", path) and said in message
    assert path in picklegate("check", ".").out


def test_ordinary_files_draw_no_warning():
    files = {
        "train.bin": RAW,
        "empty.bin": b"",
        "ggml-model.bin": b"GGUF" + RAW,
        "model.ckpt": SAFETENSORS,
        "pytorch_model.bin": SAFETENSORS,
        "easy-install.pth": "# ours\r\n./src\r\n\r\nC:\\Program Files\\lib\r\nvendor\r\n",
        "hook.pth": "import os; os.environ.get('X') and {'a': 1}\n",
        "numbers.pkl.gz": gzip.compress(b"1 2 3" * 200),
        "index.html": PAGE,
        "state.pt": sample("torch/state_dict.pt"),
    }
    for path, content in files.items():
        write(path, content)
    assert warnings(".") == []


def test_an_exempt_file_draws_no_warning():
    write("a.pth", PAGE)
    write("b.pth", PAGE)
    trust = {"path": "b.pth", "sha256": hashlib.sha256(PAGE).hexdigest()}
    policy(json.dumps({"exclude": ["a.pth"], "trust": [trust]}))
    write("../org.yaml", "strict: true")
    assert warnings(".") == warnings(".", "--base-policy", "../org.yaml") == []


def test_auto_map_draws_one_warning_for_a_folder_under_no_policy():
    remote = json.dumps({"auto_map": {"AutoModel": "modeling.Net"}})
    write("theirs/config.json", remote)
    write("theirs/tokenizer_config.json", remote)
    write("plain/config.json", json.dumps({"note": "auto_map"}))
    write("broken/config.json", b'\xff{"auto_map":')
    write("list/config.json", '["auto_map"]')
    ((kind, path, message),) = warnings("--no-policy", ".")
    assert (kind, path) == ("remote-code", "theirs/config.json")
    assert "Python is not checked" in message
    assert warnings(".") == []
