import pytest

from picklegate.core.policy import patterns
from picklegate.editing.patterns import lasting_pattern


@pytest.mark.parametrize(
    ("path", "later"),
    [
        ("runs/checkpoint-500/a.bin", "runs/checkpoint-1000/a.bin"),
        ("epoch=3-loss=0.25.ckpt", "epoch=12-loss=1.5.ckpt"),
        *((path, path) for path in ("a[1]*?.pt", "!a", "#a", "a\\b\nc ", "\udcff.pt", "é/ü.pt2")),
    ],
)
def test_a_suggested_pattern_is_valid_and_matches_later_runs_only(path, later):
    pattern = lasting_pattern(path)
    assert patterns.fault(pattern) is None
    assert patterns.matches((pattern,), path) and patterns.matches((pattern,), later)
    assert not patterns.matches((pattern,), "elsewhere/" + path)
