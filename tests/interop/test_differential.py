"""Files with their structure mutated: whatever passes must load as picklegate said it would."""

import io
import lzma
import pickle
import re
import struct
import tarfile
from random import Random

import joblib
import numpy as np
import pytest
import torch

from tests.interop.oracle import Thing, loaded_events, verdict
from tests.support import CANARY, tarred, text, zipped

HIDDEN = b"ccanary_pkg\ntouch\n)R."
PLAIN = pickle.dumps("x" * 6, 2).ljust(len(HIDDEN))
PAYLOAD = np.frombuffer(HIDDEN * 4, np.uint8)


def saved(save, value, **options):
    stream = io.BytesIO()
    if save is np.save:
        save(stream, value)
    else:
        save(value, stream, **options)
    return stream.getvalue()


def torch_like(content):
    return zipped({"a/data.pkl": content, "a/data/0": b"", "a/version": b"3"})


def with_field_changed(random, data, starts, values):
    at = random.choice(starts) + random.randrange(46)
    width = random.choice([1, 2, 4])
    old = int.from_bytes(data[at : at + width], "little")
    value = random.choice([*values, 0, -1, old + 1, old - 1, old + random.choice(values)])
    return data[:at] + (value % 256**width).to_bytes(width, "little") + data[at + width :]


def mutated_zip(random):
    bad, good = torch_like(HIDDEN), torch_like(PLAIN)
    holding = saved(torch.save, {"w": torch.frombuffer(bytearray(bad), dtype=torch.uint8)})
    parts = [good, good, holding, holding, bad[:-22], bad[: bad.index(b"PK\x01\x02")]]
    data = b"".join(random.choices(parts, k=random.randint(0, 2))) + random.choice([good, holding])
    starts = [match.start() for match in re.finditer(rb"PK[\1-\7]", data)]
    for _ in range(random.randrange(3)):
        values = [random.choice(starts), abs(random.choice(starts) - random.choice(starts))]
        data = with_field_changed(random, data, starts[-random.choice([1, 3, 99]) :], values)
    return data, random.choice([".pt", ".pt", ".zip"])


def mutated_tar(random):
    inner = tarred({"b": HIDDEN}, format=tarfile.USTAR_FORMAT)[:1024]
    members = {random.choice(["a", "a" * 120]): b"\xff" * 512 + inner, "c": PLAIN}
    if random.random() < 0.3:
        members = {"a": HIDDEN}
    data = bytearray(tarred(members, format=random.randrange(1, 3)))
    at = random.choice([n for n in range(0, 3072, 512) if data[n + 257 : n + 262] == b"ustar"])
    field, values = random.choice(
        [
            (124, [b"%011o\0" % size for size in (0, 1, 512, 1024)] + [b"\x80".ljust(12, b"\0")]),
            (156, [bytes([kind]) for kind in b"\0001234567gxLKS"]),
            (257, [bytes(8)]),
            (0, [b"a/", b"\0"]),
        ]
    )
    value = random.choice(values)
    data[at + field : at + field + len(value)] = value
    data[at + 148 : at + 156] = b" " * 8
    spelling = random.choice([b"%06o\0 ", b"\x1f%06o\0", b"+%06o\t", b"0o_%05o"])
    data[at + 148 : at + 156] = spelling % sum(data[at : at + 512])
    return bytes(data), ".tar"


def with_bytes_changed(random, data, end, pieces):
    for _ in range(random.randint(1, 2)):
        at = random.randrange(end)
        piece = random.choice([*pieces, bytes([(data[at] + random.choice([-1, 1])) % 256])])
        data = data[:at] + piece + data[at + random.choice([0, 1, len(piece)]) :]
    return data


def mutated_joblib(random):
    # However many bytes a loader takes for the array, it goes on at a run of harmless opcodes.
    slide = np.frombuffer(b"N" * 40 + HIDDEN, np.uint8)
    value = [np.zeros(1, np.uint8), slide.view(random.choice(["u1", "S61", [("a", "u1")]]))]
    data = saved(joblib.dump, value, protocol=random.choice([2, 4]))
    frame = b"\x95" + struct.pack("<Q", random.randrange(300))
    pieces = [b"K\0", b"\0", b"\1", b"K\x15", b"N", b"0", b"b", b"\x88", b"?", b"O", b"", frame]
    pieces += [text("shape") + b"K\0\x85", text("numpy_array_alignment_bytes") + b"N"]
    if random.random() < 0.5:
        return with_bytes_changed(random, data, len(data) - 64, pieces), ".joblib"
    # A shape, a size, a flag or the alignment, as another value or as the same one spelled oddly.
    number = random.choice(list(re.finditer(rb"K.", data[:-64], re.DOTALL)))
    spellings = [b"K%c" % random.randrange(70), b"N", b"\x88", b"\x89", b"I%d\n" % number[0][1]]
    spellings += [b"cbuiltins\nint\n" + number[0] + b"\x85R", b"J\xff\xff\xff\xff"]
    return data[: number.start()] + random.choice(spellings) + data[number.end() :], ".joblib"


def mutated_npy(random):
    data = saved(np.save, PAYLOAD.view(random.choice(["u1", [("O", "u1")], "V21"])))
    spellings = ["'O'", "'|O8'", "'T'", "('O', 1)", "('u1', 'O')", "[('a', 'O', (0,))]", "'u1,O'"]
    spellings += ["'obj' 'ect'", "'\\x4f'", "b'O'", "'(0,)O'", "[(('t', 'a'), 'O')]", "'\x11'"]
    spellings += ["'|u1'", "'V21'", "[('O', 'u1')]", "('u1', (2,))", "('V8', [('a', 'O')])"]
    spellings += ["[('a', 'V21'), ('b', ('V0', 'O'))]", "('V0', {'names': 'a', 'formats': 'O'})"]
    header = data[10:128].decode()
    header = re.sub("'descr': .*, 'f", lambda _: f"'descr': {random.choice(spellings)}, 'f", header)
    data = data[:8] + struct.pack("<H", len(header)) + header.encode() + data[128:]
    if random.random() < 0.5:
        data = with_bytes_changed(random, data, 80, [b"L", b" ", b"#", b"\x02", b"\\", b"O"])
    if random.random() < 0.3:
        names = random.choice([["a.npy"], ["a/data/0", "a/data.pkl", "a/version"]])
        return zipped(zip(names, [data, PLAIN, b"3"], strict=False)), ".npz"
    return data, ".npy"


def mutated_lzma(random):
    content = random.choice([HIDDEN, PLAIN])
    filters = [{"id": lzma.FILTER_LZMA1, "lc": random.randrange(4), "pb": random.randrange(4)}]
    data = lzma.compress(content, lzma.FORMAT_ALONE, filters=filters)
    size = random.choice([data[5:13], struct.pack("<Q", len(content))])
    return bytes(random.choice([0, 0, 4, 18])) + data[:5] + size + data[13:], ".xz"


def mutated_long_pickle(random):
    record = b"h\x00)\x81\x94}\x94(\x8c\x04name\x94K\x01ub"
    odd = [b"h\x00", b"h\x01", b"}b", b"N}\x8c\x01xNs\x86b", b")R", b"0", b"2", b"NNs", b"q\x00"]
    odd += [b"}\x8c\x0c__setstate__h\x01sb", b"\x8c\x0acanary_pkg\x8c\x05touch\x93", b"\x94"]
    records = [record] * 500
    records[random.randrange(400, 500)] += b"".join(random.choices(odd, k=random.randint(1, 3)))
    return b"\x80\x04cstand_ins\nThing\n\x94)\x81\x940](" + b"".join(records) + b"e.", ".pkl"


def mutated_text(random):
    """Protocol 0 that calls nothing, between other text, and perhaps cut off."""
    before = [b"", b"", b"(", b"N.", b"Vx\n", b"I1\n"]
    names = [b"ccanary_pkg\ntouch\n", b"icanary_pkg\ntouch\n", b"Vcanary_pkg\nVtouch\n\x93"]
    names += [b"ccanary_pkg.a b\nc d\n", b"ccollections\nOrderedDict\n", b"N"]
    after = [b"", b".", b".", b".env\n", b"0N.", b"words\n", b"\xff"]
    data = random.choice(before) + random.choice(names) + random.choice(after)
    if random.random() < 0.3:
        data = data[: -random.randrange(1, 9)]
    return data, random.choice([".pkl", ".pt", ".npy"])


# How many files to make of each kind.
MUTATORS = {
    mutated_zip: 1000,
    mutated_tar: 1000,
    mutated_joblib: 1000,
    mutated_npy: 1000,
    mutated_lzma: 150,
    mutated_long_pickle: 150,
    mutated_text: 300,
}


@pytest.mark.parametrize("mutate", MUTATORS)
def test_what_passes_loads_as_was_said(mutate):
    random = Random(mutate.__name__)
    passed = caught = 0
    for _ in range(MUTATORS[mutate]):
        data, suffix = mutate(random)
        listed = verdict(data, suffix)
        if listed is not None:
            passed += 1
            assert loaded_events(data, suffix) <= listed, data
        elif caught < 5:
            caught += CANARY in loaded_events(data, suffix)
    # Neither side of the comparison is idle.
    assert passed > 20 and caught


def test_the_oracle_sees_a_changed_class_and_a_called_object():
    assert loaded_events(pickle.dumps(Thing(), 2)[:-1] + b")R.", ".pkl") > {"an object was called"}
    changing = b"cstand_ins\nThing\nN}" + text("x") + b"Ns\x86b."
    assert "a class was changed" in loaded_events(changing, ".pkl")
