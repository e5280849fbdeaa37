"""Real objects that each preset, with the defaults, has to cover."""

import tempfile
from collections.abc import Iterator
from contextlib import suppress

import lightgbm
import numpy as np
import omegaconf
import pandas as pd
import peft
import torch
import transformers
import trl
import xgboost
from sklearn import model_selection, utils

X = np.random.default_rng(0).random((60, 4))
Y = np.arange(60) % 2


def arrays() -> Iterator[object]:
    yield [np.zeros(2, code) for code in np.typecodes["All"] + "T"], list(np.sctypeDict.values())
    yield X[0, 0], np.matrix(X), np.ma.masked_less(X, 0.5), np.ma.masked, np.rec.array([(1, 2.0)])
    yield np.random.RandomState(0), np.random.default_rng(0), np.random.Philox(0)


def tensors() -> Iterator[object]:
    eye = torch.eye(2)
    yield torch.nn.Parameter(eye), eye.to_sparse(), eye.to_sparse_csr(), eye.to("meta"), eye.shape
    yield torch.nested.nested_tensor([eye]), torch.get_rng_state()
    yield torch.quantize_per_tensor(eye, 0.1, 0, torch.qint8), torch.__version__, eye.device


def modules() -> Iterator[object]:
    yield torch.nn.Transformer(4, 2, 1, 1, activation="gelu"), torch.nn.LSTM(2, 2)
    optimizer = torch.optim.AdamW(torch.nn.LazyLinear(2).parameters())
    yield optimizer, torch.optim.lr_scheduler.ReduceLROnPlateau(optimizer)


def arguments() -> Iterator[object]:
    with tempfile.TemporaryDirectory() as folder:
        for kind in (transformers.Seq2SeqTrainingArguments, trl.SFTConfig, trl.GRPOConfig):
            yield kind(folder, use_cpu=True)
    yield peft.LoraConfig(task_type=peft.TaskType.CAUSAL_LM), transformers.GenerationConfig()


def estimators() -> Iterator[object]:
    for _, kind in utils.all_estimators():
        with suppress(TypeError, ValueError, AttributeError):  # It needs other data or arguments.
            yield kind().fit(X, Y)
    ridge = dict(utils.all_estimators())["RidgeClassifier"]()
    yield model_selection.GridSearchCV(ridge, {"alpha": [1]}, scoring="f1").fit(X, Y)


def frames() -> Iterator[object]:
    days = pd.date_range("2020", periods=2, tz="UTC")
    kinds = "Int8 Float32 boolean category str string[python] Sparse[int] int64[pyarrow]"
    columns = [pd.Series([0, 1]).astype(kind) for kind in kinds.split()]
    indexes = [days, days - days, days.to_period("D"), pd.interval_range(0, 2)]
    indexes += [pd.CategoricalIndex([0, 1]), pd.MultiIndex.from_arrays(indexes)]
    yield pd.DataFrame(dict(enumerate(columns + indexes))), columns, indexes, pd.NA, pd.NaT
    yield [index[0] for index in indexes], pd.DateOffset(months=1)


SAMPLES = {
    "numpy": arrays,
    "torch": tensors,
    "torch-modules": modules,
    "huggingface": arguments,
    "lightning": lambda: [omegaconf.OmegaConf.create({"a": [1, {"b": "${a}"}]})],
    "sklearn": estimators,
    "pandas": frames,
    "xgboost": lambda: [xgboost.XGBClassifier(n_estimators=2).fit(X, Y)],
    "lightgbm": lambda: [lightgbm.LGBMClassifier(n_estimators=2, verbose=-1).fit(X, Y)],
}
