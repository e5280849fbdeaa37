"""Stable-Baselines3's JSON, and other members that happen to be called `data`."""

import base64
import json

import pytest

from picklegate.core.formats import zips
from tests.support import CANARY, GUARD, names_in, problems_in, read, zipped

SERIALIZED = {":serialized:": base64.b64encode(GUARD).decode()}


def model(data):
    return zipped({"data": data, "_stable_baselines3_version": "2.0"})


@pytest.mark.parametrize("indent", [0, 600])
def test_pickles_are_found_among_plain_attributes(indent):
    data = model(" " * indent + json.dumps({"steps": 3, "options": {}, "space": SERIALIZED}))
    assert (names_in(data), problems_in(data), read(data).format) == ({CANARY}, [], "sb3-zip")


@pytest.mark.parametrize(
    "text",
    [
        '{"a": {":serialized:": "gA',
        '{"a": {":serialized:": 1}}',
        '{"a": {":serialized:": "g"}}',
        " " * 600 + '[":serialized:"]',
    ],
    ids=["cut", "number", "base64", "list"],
)
def test_malformed_json_fails(text):
    assert "malformed" in problems_in(model(text))[0]


@pytest.mark.parametrize("limit", ["_SB3_SIZE_LIMIT", "_SB3_VALUE_LIMIT"])
def test_only_json_that_may_hold_a_pickle_is_limited(monkeypatch, limit):
    monkeypatch.setattr(zips, limit, 50)
    numbers = list(range(100))
    assert "limit" in problems_in(model(json.dumps({"a": SERIALIZED, "b": numbers})))[0]
    assert problems_in(zipped({"data": json.dumps({"b": numbers})})) == []
    assert problems_in(zipped({"data": f"see :serialized: {numbers}"})) == []


def test_malformed_json_fails_in_a_model_within_another_archive():
    inner = model('{"a": {":serialized:": "gA')
    assert "malformed" in problems_in(zipped({"best_model.zip": inner}))[0]
