"""What docs/audit/loaders.md says of numpy, torch and joblib, held against them."""

import collections
import io
import pickle

import joblib
import numpy as np
import pytest
import torch

from tests.core.formats.test_npy import ITEM_SIZES, of_type
from tests.interop.oracle import loaded_events, verdict
from tests.support import CANARY, GUARD, ROOT, check, names_in, policy, read, write

CASES = ROOT / "tests/data/cases"


@pytest.mark.filterwarnings("ignore:Reading `.npy`")
@pytest.mark.parametrize("descr", [each for each in ITEM_SIZES if "h5py" not in each])
def test_item_sizes_are_numpys(descr):
    size = 2 * ITEM_SIZES[descr]
    header = of_type(descr)
    stream = io.BytesIO(header + bytes(size + 100))
    np.load(stream)
    assert stream.tell() == len(header) + size


@pytest.mark.filterwarnings("ignore:Stored array in format", "ignore:metadata", "ignore:Custom")
@pytest.mark.parametrize(
    "dtype",
    [
        *"?bBhiqefdgFDG",
        *("S3", "U3", "V3", "M8", "m8[25s]", ">i4", "O", "T"),
        [("O", "u1"), ("größe", "f8", (2, 3))],
        [(("title", "名前"), [("inner", "O")])],
        np.dtype([("a", "u1"), ("b", "i8")], align=True),
        np.dtype([("a", np.dtype("S9", metadata={"h5py_encoding": "ascii"}))]),
        [("a", ("i2", (2,)), (3,))],
    ],
    ids=str,
)
def test_whatever_numpy_saves_is_read_to_its_end(dtype):
    stream = io.BytesIO()
    array = np.zeros((2, 3), dtype)
    np.save(stream, array)
    contents = read(stream.getvalue())
    assert (contents.has_pickle, contents.problems) == (array.dtype.hasobject, ())
    assert CANARY in names_in(stream.getvalue() + GUARD)


@pytest.mark.parametrize("save", [joblib.dump, torch.save])
def test_numeric_columns_of_records_that_also_held_objects_pass(save):
    records = np.array([(1.5, 2, "x")], [("a", "f4"), ("b", "i4"), ("name", "O")])
    save(records[["a", "b"]], "columns.pkl")
    assert check("columns.pkl").code == 0


@pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::FutureWarning")
def test_what_torch_exports_as_torchscript_passes_on_its_own_names():
    model = torch.nn.Sequential(torch.nn.Linear(2, 2), torch.nn.ReLU())
    torch.jit.save(torch.jit.script(model), "scripted.pt")
    torch.jit.save(torch.jit.trace(model, torch.ones(2)), "traced.pt")
    torch.jit.save(torch.jit.trace(torch.sin, torch.ones(2)), "function.pt")
    torch.jit.script(model)._save_for_lite_interpreter("mobile.ptl")
    refused = check(".")
    assert len(refused.failed) == 4
    assert {(rule, name.partition(".")[0]) for rule, name in refused.verdicts} == {
        ("not-allowed", "__torch__")
    }
    policy(f"allow: [{', '.join(name for _, name in refused.verdicts)}]")
    assert check(".").code == 0


def test_torchs_oldest_tar_passes_once_it_is_saved_again():
    old = torch.load(CASES / "reports/backbone.pth", weights_only=False)
    torch.save(old, "m.pth")
    assert check("m.pth").code == 0
    new = torch.load("m.pth", weights_only=True)
    assert list(new) == list(old) and all(torch.equal(new[key], old[key]) for key in old)


@pytest.mark.parametrize(
    "data",
    [
        b"ccanary_pkg\ntouch\n.x",
        b"ccanary_pkg\nno name\nat all",
        b"ccanary_pkg.no module\ntouch\n",
        b"ccanary_pkg\n",
        b"ccanary_pkg!",
        b"icanary_pkg\ntouch\n",
        b"Vcanary_pkg\nVtouch\n\x93",
    ],
)
def test_text_that_makes_a_loader_import_fails(data):
    assert any(event.startswith("canary_pkg") for event in loaded_events(data, ".pkl"))
    assert verdict(data, ".pkl") is None


class Recording(pickle.Unpickler):
    def find_class(self, module, name):
        if module == "made_up":
            raise LookupError(name)
        return super().find_class(module, name)


def test_ordinary_files_make_a_loader_with_the_wrong_memo_invent_a_name():
    """This is why two readings count only in part."""
    appended = pickle.dumps(["made_up", 1], 4)
    appended += pickle.dumps([collections.OrderedDict(), collections.Counter()], 4)
    unpickler = Recording(io.BytesIO(appended))
    unpickler.load()
    with pytest.raises(LookupError, match="Counter"):
        unpickler.load()

    joblib.dump({"a": 1, "b": 2, "made_up": np.array(["x", None])}, "m.joblib")
    with open("m.joblib", "rb") as file, pytest.raises(LookupError, match="dtype"):
        Recording(file).load()

    write("appended.pkl", appended)
    assert check("appended.pkl", "m.joblib").code == 0


OBJECTS = np.array(["x", None])


@pytest.mark.parametrize(
    "value",
    [OBJECTS, [OBJECTS], (OBJECTS, 1), collections.OrderedDict(a=OBJECTS), [np.ones(2), OBJECTS]],
    ids=range(5),
)
def test_joblibs_file_passes_under_any_name_if_pickle_load_invents_nothing(value):
    joblib.dump(value, "m.pkl")
    with open("m.pkl", "rb") as file, pytest.raises(pickle.UnpicklingError):
        pickle.load(file)
    assert check("m.pkl").code == 0


def test_where_it_does_the_advice_to_rename_the_file_works():
    value = {"a": 1, "b": 2, "made_up": OBJECTS}
    for name, level in (("m.pkl", 0), ("m.joblib", 0), ("compressed.pkl", 3)):
        joblib.dump(value, name, compress=level)
    outcome = check(".")
    assert outcome.failed == ["m.pkl"]
    assert "suffix `.joblib`" in outcome.out
