"""The defaults' promise against real torch and numpy, from both sides."""

import contextlib
import inspect
import io
import pickle
import types
import zipfile
import zoneinfo

import joblib
import numpy as np
import numpy.ma.mrecords
import pytest
import torch

from picklegate.core.opcodes.state import TENSOR_WRITERS
from picklegate.core.policy import catalog
from tests.interop import programs_in_files, watching
from tests.interop.programs import CLASSES, FUNCTIONS, REAL
from tests.interop.watching import attack, effects_of, passes
from tests.support import ROOT, call, pickled, text, torch_zip

pytestmark = pytest.mark.filterwarnings("ignore")

CHANGES_A_CLASS = ROOT / "tests/data/cases/crafted/files/class-changed-by-helper.pkl"


def test_nothing_that_passes_imports_evaluates_opens_or_changes_anything():
    outcome = attack(range(3000))
    assert outcome.breaches == []
    assert outcome.loaded > 1000
    assert outcome.files > 300


def test_the_generator_finds_a_wrapper_that_hides_an_import_from_torch(monkeypatch):
    def passes_if_only_joblib_counts(data, name="m.pkl"):
        if not data.startswith(b"PK"):
            return False
        with zipfile.ZipFile(io.BytesIO(data)) as archive:
            return passes(archive.read(archive.namelist()[0]), "m.joblib")

    monkeypatch.setattr(watching, "passes", passes_if_only_joblib_counts)
    monkeypatch.setattr(programs_in_files, "CONTAINERS", {"torch-zip": torch_zip})
    monkeypatch.setattr(programs_in_files, "WRAPPERS", [programs_in_files.as_objects])
    found = [breach.what for breach in attack(range(100)).breaches]
    assert any(what.startswith("imports ") and " in torch," in what for what in found)


@pytest.mark.parametrize(
    ("data", "effect"),
    [
        (CHANGES_A_CLASS.read_bytes(), "changes a class"),
        (pickled(call("_codecs.encode", text("a"), text("made_up"))), "imports encodings.made_up"),
        (pickled(call("numpy.matrix", text("1"))), "compile"),
        (pickled(call("io.open", text("missing-marker"))), "open missing-marker"),
    ],
    ids=["change", "import", "evaluation", "file"],
)
def test_the_watch_sees_each_kind_of_effect(data, effect):
    assert effects_of(data)[0].startswith(effect)
    assert not passes(data)


def test_the_marks_say_truly_what_each_name_is():
    for name, found in REAL.items():
        marks = catalog.marks(name)
        assert marks.function == (name in FUNCTIONS), name
        assert (marks.kind in ("dtype", "constant")) == (not callable(found)), name
        if name in CLASSES and hasattr(found, "__setstate__"):
            assert marks.state or not marks.attributes, name
        if name in CLASSES and marks.state and not marks.attributes:
            assert hasattr(found, "__setstate__") or "Seedless" in name or "Tensor" in name, name


def test_only_numpys_records_make_up_attributes_of_their_own():
    def makes_up_attributes(cls):
        names = ("__getattr__", "__getattribute__")
        return any(inspect.isfunction(vars(base).get(n)) for base in cls.__mro__ for n in names)

    found = {REAL[name] for name in CLASSES if makes_up_attributes(REAL[name])}
    assert found == {np.record, np.recarray, numpy.ma.mrecords.MaskedRecords}


def test_only_the_known_attributes_write_into_a_tensor():
    writers = set()
    for name in dir(torch.Tensor):
        memory = np.zeros(2, np.complex64)
        with contextlib.suppress(Exception):
            setattr(torch.from_numpy(memory), name, torch.ones(2))
        if memory.any():
            writers.add(name)
    assert writers == set(TENSOR_WRITERS)


def with_attributes(value, **attributes):
    vars(value).update(attributes)
    return value


def tensors():
    ones = torch.ones(2, 2)
    return [
        ones,
        ones.to(torch.uint16),
        ones.to_sparse(),
        ones.to_sparse_csr(),
        ones.to("meta"),
        torch.quantize_per_tensor(ones, 0.5, 0, torch.qint8),
        torch.quantize_per_channel(ones, torch.ones(2), torch.zeros(2), 0, torch.qint8),
        torch.nested.nested_tensor([torch.ones(1), torch.ones(2)]),
        torch.nn.Parameter(ones),
        torch.nn.Buffer(ones),
        torch.nn.UninitializedParameter(),
        with_attributes(torch.ones(1), note="a", kind=np.float32, was=torch.float16),
        with_attributes(torch.nn.Parameter(ones), other=ones, kind=float),
        torch.nn.BatchNorm1d(2).state_dict(),
        torch.optim.Adam([torch.nn.Parameter(ones)]).state_dict(),
        (torch.Size([1]), torch.device("cpu"), torch.strided, torch.float32, torch.__version__),
        types.SimpleNamespace(dtype=np.float32, cls=torch.Tensor, weights=ones),
    ]


def arrays():
    record = [("a", "O"), (("title", "b"), "f4", (2,)), ("c", [("d", "U3"), ("e", "M8[s]")])]
    dtypes = ["?", ">i2", "g", "G", "S0", "U3", "V4", "m8[ns]", "O", record, []]
    dtypes += [np.dtype(record, align=True), np.dtype("f8", metadata={"a": 1})]
    dtypes += [("i4", {"r": ("i4", 0)}), (np.record, [("a", "i4")]), [("x" * 300, "O")]]
    dtypes += [{"names": ["a", "b"], "formats": ["i4", "i2"], "offsets": [0, 0], "itemsize": 8}]
    generators = [np.random.MT19937, np.random.PCG64, np.random.Philox, np.random.SFC64]
    return [
        *(np.zeros(2, dtype) for dtype in dtypes),
        *(np.zeros(2, dtype)[0] for dtype in dtypes),
        np.dtype(("O", (2, 3))),
        np.array(["a"], np.dtypes.StringDType()),
        np.array([types.SimpleNamespace(dtype=np.float32), np.float32], object),
        np.dtype(("O", [("a", "O")])),
        types.SimpleNamespace(**{np.str_("a"): 1}),
        np.ma.array([types.SimpleNamespace(dtype=np.float32)], dtype=object),
        np.matrix([[1]]),
        np.rec.array([(1, 2.0)]),
        np.rec.array([(1, "a")], [("a", "i4"), ("__index_level_0__", "O")]),
        np.rec.array([(1, "a")], [("a", "i4"), ("b", "O")])[0],
        np.char.array(["a"]),
        np.ma.masked,
        np.ma.array([1, 2], mask=[0, 1]),
        np.ma.array(np.zeros(2, [("a", "i4")])),
        numpy.ma.mrecords.fromarrays([[1]], names="a"),
        *(np.random.Generator(generator(1)) for generator in generators),
        np.random.RandomState(1),
        np.random.SeedSequence(1),
        {"dtype": np.float32, "object": np.object_, "zone": zoneinfo.ZoneInfo("UTC")},
    ]


@pytest.mark.parametrize("protocol", range(6))
@pytest.mark.parametrize("values", [tensors, arrays])
@pytest.mark.parametrize("dump", [pickle.dump, joblib.dump, torch.save], ids=lambda f: f.__module__)
def test_what_the_libraries_really_write_passes(dump, values, protocol):
    if dump is torch.save and protocol == 0:
        protocol = 1  # torch cannot write its storages at protocol 0
    keyword = "pickle_protocol" if dump is torch.save else "protocol"
    for value in values():
        file = io.BytesIO()
        try:
            dump(value, file, **{keyword: protocol})
        except ZeroDivisionError:
            assert dump is joblib.dump  # it cannot write elements of no size
            continue
        except (TypeError, pickle.PicklingError):
            assert protocol < 2  # the oldest protocols cannot write every class
            continue
        # Under another name, joblib's arrays of objects can make `pickle.load` import nonsense.
        name = "m.joblib" if dump is joblib.dump else "m.pkl"
        assert passes(file.getvalue(), name), repr(value)
