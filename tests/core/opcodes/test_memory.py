import gzip

import pytest

from picklegate.core import budget
from picklegate.core.records import Limits
from tests.support import pickled, problems_in, ref


@pytest.mark.parametrize("extra_values", range(3))
def test_a_chain_of_tuples_is_counted_past_the_limit(extra_values, monkeypatch):
    monkeypatch.setattr(budget, "_BYTES_PER_VALUE", Limits().bytes // 10_000)
    chain = pickled(b"N" * extra_values, ref("builtins.int"), b"\x85" * 50_000, b"N")
    assert "values" in problems_in(gzip.compress(chain))[0]
