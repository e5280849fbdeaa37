"""What a file's name and first bytes say before it is read."""

import pytest

from picklegate.core.formats import sniff


@pytest.mark.parametrize("path", ["a/model.pt", "MODEL.PKL", "data.pkl.gz", "best.pth.tar"])
def test_checkpoint_suffixes(path):
    assert sniff.has_checkpoint_suffix(path)


@pytest.mark.parametrize("path", ["", "pt", "model.pt/notes.txt", "logs.tar", "model.pt.dvc"])
def test_other_suffixes(path):
    assert not sniff.has_checkpoint_suffix(path)


def test_a_name_only_causes_more_to_be_read():
    words = b"cat\ndog\nzebra\n"
    assert not sniff.may_hold_pickle(words, "words.txt")
    assert sniff.may_hold_pickle(words, "words.pkl")
    assert sniff.may_hold_pickle(b"#!/bin/sh\n", "installer.zip")
    assert sniff.may_hold_pickle(b"\x80\x04N.", "notes.txt")


@pytest.mark.parametrize(
    ("header_size", "ninth", "size", "expected"),
    [
        (640, b"{", 648, True),
        (640, b"{", None, True),
        (640, b"N", 648, False),
        (640, b"{", 100, False),
        (1 << 28, b"{", 1 << 30, False),
    ],
)
def test_safetensors_has_a_json_header_that_fits(header_size, ninth, size, expected):
    assert sniff.is_safetensors(header_size.to_bytes(8, "little") + ninth, size) == expected
