"""Where the conversions of earlier releases lie, and what they were made of, apart from tensors."""

import collections
import datetime
import math

from tests.support import ROOT

FOLDERS = [ROOT / "tests/data/released-c23985b", ROOT / "tests/data/released-509e527/converted"]
SHARDS = FOLDERS[1] / "shards"  # by `fix --convert`, which marked them with the model's name

# `convert values.pkl` made values.json of this, which needs each kind of record.
VALUES = {
    "betas": (0.9, 0.99),
    "best": math.inf,
    "raw": b"\xff\x00",
    "sets": [{1}, frozenset([(2, 3)])],
    "keys": {0: "a", (1, "b"): "c", b"d": "e", -math.inf: "f"},
    "counts": collections.Counter(a=2),
    "others": [1j, range(3), collections.deque([1]), datetime.timedelta(2)],
    "dates": [datetime.date(2020, 1, 2), datetime.datetime(2020, 1, 2, 3, 4, 5)],
}
