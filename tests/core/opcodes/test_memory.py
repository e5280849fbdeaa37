import gzip
import pickle

import pytest

from picklegate.core import budget
from picklegate.core.blobs import BytesBlob
from picklegate.core.errors import LimitExceeded
from picklegate.core.opcodes import memory
from picklegate.core.opcodes.machine import Machine
from picklegate.core.records import Limits
from tests.core.opcodes.generators import asked_for
from tests.support import names_in, pickled, problems_in, ref


@pytest.mark.parametrize("extra_values", range(3))
def test_a_chain_of_tuples_is_counted_past_the_limit(extra_values, monkeypatch):
    monkeypatch.setattr(budget, "_BYTES_PER_VALUE", Limits().bytes // 10_000)
    chain = pickled(b"N" * extra_values, ref("builtins.int"), b"\x85" * 50_000, b"N")
    assert "values" in problems_in(gzip.compress(chain))[0]


WORDS = [f"word{number}" for number in range(5000)]


def test_strings_are_numbered_rightly_in_a_long_run_after_a_gap_in_the_memo():
    batches = [WORDS[start : start + 1000] for start in range(0, len(WORDS), 1000)]
    spelled = [b"".join(b"\x8c%c%s\x94" % (len(w), w.encode()) for w in each) for each in batches]
    listed = b"]" + b"".join(b"(" + batch + b"e" for batch in spelled)
    gap = ref("builtins.int") + b"r\0\0\1\0"
    fetches = b"j" + (3001).to_bytes(4, "little") + b"j" + (3002).to_bytes(4, "little")
    data = pickled(gap, listed, fetches, b"\x93")
    assert names_in(data) == asked_for(data) == {"builtins.int", "word3000.word3001"}


def test_a_reading_that_keeps_values_skips_none():
    data = pickle.dumps(WORDS, 4)
    machine = Machine(BytesBlob(data), 0, budget.Budget(Limits(), len(data)), keep_values=True)
    assert machine.load().items == WORDS


@pytest.mark.parametrize("start", [b"", ref("builtins.int")], ids=["nameless", "named"])
def test_a_flood_of_marks_is_refused_long_before_its_end(start):
    data = pickled(start, b"(" * 30_000_000, b"N")
    machine = Machine(BytesBlob(data), 0, budget.Budget(Limits(), len(data)))
    with pytest.raises(LimitExceeded, match="its stack and memo hold over"):
        machine.load()
    assert len(machine.marked) < 500_000


@pytest.mark.parametrize("opcode", [b"N", b"\x94"])
def test_a_small_gzip_is_refused_for_its_stack_without_counting_it_again_and_again(
    opcode, monkeypatch
):
    counts = []
    count_values = memory._count_values
    monkeypatch.setattr(
        memory, "_count_values", lambda *args: counts.append(1) or count_values(*args)
    )
    data = gzip.compress(pickled(ref("builtins.int"), opcode * 20_000_000))
    assert "its stack and memo hold over" in problems_in(data)[0]
    assert len(counts) <= 2
