"""Fresh files from the real libraries, against the names that their own loaders look up."""

import argparse
import gzip
import io
import pickle
import types
import zipfile

import joblib
import numpy as np
import pytest
import torch
from joblib.numpy_pickle import NumpyUnpickler
from sklearn.ensemble import HistGradientBoostingClassifier, RandomForestClassifier
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import OneHotEncoder

from tests.support import CANARY, GUARD, check, policy, tarred, write, zipped


def listed(path):
    (file,) = check(path).json["files"]
    assert "unreadable" not in {finding["rule"] for finding in file["findings"]}
    return set(file["globals"])


def recording(base, names):
    class Recorder(base):
        def find_class(self, module, name):
            names.add(f"{module}.{name}")
            return super().find_class(module, name)

    return Recorder


def training_state():
    model = torch.nn.Sequential(torch.nn.Linear(3, 3), torch.nn.BatchNorm1d(3), torch.nn.GRU(3, 2))
    optimizer = torch.optim.AdamW(model.parameters())
    model(torch.randn(4, 3))[0].sum().backward()
    optimizer.step()
    return {"model": model, "optimizer": optimizer.state_dict(), "rng": np.random.get_state()}


@pytest.mark.parametrize("protocol", [2, 3, 4, 5])
@pytest.mark.parametrize("as_zip", [True, False])
def test_torch(protocol, as_zip):
    torch.save(
        training_state(), "m.pt", pickle_protocol=protocol, _use_new_zipfile_serialization=as_zip
    )
    names = set()
    unpickler = recording(pickle.Unpickler, names)
    module = types.SimpleNamespace(__name__="recorder", Unpickler=unpickler, load=pickle.load)
    torch.load("m.pt", pickle_module=module, weights_only=False)
    # Torch answers for its storage classes itself.
    assert {name for name in listed("m.pt") if not name.endswith("Storage")} == names
    policy("presets: [torch-modules]")
    assert check("m.pt").code == 0


def test_a_state_dict_of_every_dtype_passes_with_no_policy():
    dtypes = {*torch.storage._new_dtypes(), *torch.storage._dtype_to_storage_type_map()}
    plain = [dtype for dtype in dtypes if not str(dtype).startswith("torch.q")]
    tensors = {str(dtype): torch.empty(2, dtype=dtype) for dtype in plain}
    torch.save({**tensors, **{str(n): torch.ones(1) for n in range(3000)}}, "m.pt")
    assert len(tensors) > 20 and check("m.pt").code == 0


ARRAYS = [
    np.arange(6.0).reshape(2, 3).T,
    np.array(1),
    np.empty((0, 3)),
    np.array(["ab", "cde"]),
    np.array([b"cos\n"]),
    np.array(["2020-01-01"], "datetime64[D]"),
    np.zeros(2, np.dtype([("a", "i1"), ("b", ">f8", (2,))], align=True)),
    np.array([{"a": 1j}, range(2)], object),
    np.zeros(2, [("O", "i4"), ("b", object)]),
    np.array(["a"], np.dtypes.StringDType()),
    np.ones(3, np.longdouble),
    np.ma.masked_array([1, 2], [0, 1]),
]


@pytest.mark.parametrize("protocol", [2, 3, 4, 5])
@pytest.mark.parametrize("compress", [0, 3, ("xz", 1), ("lz4", 1)])
def test_joblib(protocol, compress, monkeypatch):
    features = np.random.default_rng(0).integers(0, 3, (40, 2))
    models = [
        make_pipeline(OneHotEncoder(), RandomForestClassifier(3)).fit(features, features[:, 0]),
        HistGradientBoostingClassifier(max_iter=2).fit(features, features[:, 0]),
    ]
    policy("presets: [sklearn]")
    for value in (*([array, slice(1)] for array in ARRAYS), [ARRAYS, models]):
        joblib.dump(value, "m.joblib", protocol=protocol, compress=compress)
        names = set()
        monkeypatch.setattr("joblib.numpy_pickle.NumpyUnpickler", recording(NumpyUnpickler, names))
        joblib.load("m.joblib")
        assert listed("m.joblib") == names
        assert check("m.joblib").code == 0


@pytest.mark.filterwarnings("ignore:Custom dtypes")
@pytest.mark.parametrize("array", ARRAYS[:-1], ids=lambda array: str(array.dtype))
def test_numpy(array, monkeypatch):
    np.save("a.npy", array)
    np.savez_compressed("a.npz", plain=np.ones(2), array=array)
    names = set()
    monkeypatch.setattr(
        pickle, "load", lambda file, **_: recording(pickle.Unpickler, names)(file).load()
    )
    np.load("a.npy", allow_pickle=True)
    assert listed("a.npy") == listed("a.npz") == names


class Scorer:
    def __init__(self, data):
        self.data = data

    def score(self):
        pass


@pytest.mark.parametrize("protocol", [2, 4])
@pytest.mark.parametrize("data", [np.array(["a", None]), np.ones(3)], ids=["objects", "numbers"])
@pytest.mark.parametrize("name", ["m.joblib", "m.pkl"])
@pytest.mark.parametrize("hold", [lambda f: f, lambda f: {"a": [f]}], ids=["alone", "in a dict"])
def test_a_bound_method_is_no_more_dangerous_in_joblibs_file(hold, name, data, protocol):
    value = hold(Scorer(data).score)
    joblib.dump(value, name, protocol=protocol)
    write("plain.pkl", pickle.dumps(value, protocol))
    assert {rule for rule, _ in check("plain.pkl").verdicts} == {"not-allowed"}
    assert check(name).verdicts == check("plain.pkl").verdicts


def saved_by_torch(value, **options):
    file = io.BytesIO()
    torch.save(value, file, **options)
    return file.getvalue()


def deflated(data):
    with zipfile.ZipFile(io.BytesIO(data)) as archive:
        members = {name: archive.read(name) for name in archive.namelist()}
    return zipped(members, zipfile.ZIP_DEFLATED)


LAYOUTS = {
    "zip": saved_by_torch,
    "protocol 4": lambda value: saved_by_torch(value, pickle_protocol=4),
    "legacy": lambda value: saved_by_torch(value, _use_new_zipfile_serialization=False),
    "zipped again": lambda value: deflated(saved_by_torch(value)),
    "pickle": pickle.dumps,
    "protocol 0": lambda value: pickle.dumps(value, 0),
}


@pytest.mark.parametrize("save", LAYOUTS.values(), ids=LAYOUTS)
@pytest.mark.parametrize("kind", ["TrainingArguments", "Namespace", "dict"])
@pytest.mark.parametrize("token", ["hf_" + "AbCdEfGhIjKlMnOpQ" * 2, "<HUB_TOKEN>", "hf_...", None])
def test_a_hub_token_is_found_in_each_layout_of_training_arguments(save, kind, token):
    import transformers

    make = {"Namespace": argparse.Namespace, "dict": dict}.get(kind, transformers.TrainingArguments)
    data = save(make(output_dir="out", hub_token=token))
    write("training_args.bin", data)
    write("model.tar.gz", gzip.compress(tarred({"run/training_args.bin": data})))
    is_real = token is not None and token[3:].isalpha()
    for path in ("training_args.bin", "model.tar.gz"):
        assert (("secret", None) in check(path).verdicts) == is_real


class ArrayWithBytes(np.ndarray):
    def __reduce__(self):
        function, args, state = super().__reduce__()
        return function, args, (*state, GUARD)


class TensorWithBytes(torch.Tensor):
    def __getstate__(self):
        return GUARD


@pytest.mark.parametrize("protocol", range(2, 6))
def test_bytes_in_the_state_of_an_arrays_or_a_tensors_subclass_are_read(protocol):
    write("array.pkl", pickle.dumps(np.zeros(3).view(ArrayWithBytes), protocol))
    torch.save(torch.zeros(3).as_subclass(TensorWithBytes), "tensor.pt", pickle_protocol=protocol)
    assert CANARY in listed("array.pkl")
    assert CANARY in listed("tensor.pt")
