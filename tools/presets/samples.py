"""Real objects that a preset, with the defaults, has to cover.

Each function imports its own libraries, so that only those need be installed.
"""

import tempfile
from collections.abc import Iterator
from contextlib import suppress
from typing import Any


def training_data() -> tuple[Any, Any]:
    import numpy as np

    features = np.random.default_rng(0).random((60, 4))
    labels = np.arange(60) % 2
    return features, labels


def modules() -> Iterator[object]:
    import torch

    yield torch.nn.Transformer(4, 2, 1, 1, activation="gelu")
    yield torch.nn.LSTM(2, 2)
    optimizer = torch.optim.AdamW(torch.nn.LazyLinear(2).parameters())
    yield torch.optim.lr_scheduler.ReduceLROnPlateau(optimizer)


def trainer_arguments() -> Iterator[object]:
    import peft
    import transformers
    import trl

    with tempfile.TemporaryDirectory() as folder:
        for kind in (transformers.Seq2SeqTrainingArguments, trl.SFTConfig, trl.GRPOConfig):
            yield kind(folder, use_cpu=True)
    yield peft.LoraConfig(task_type=peft.TaskType.CAUSAL_LM)
    yield transformers.GenerationConfig()


def embedding_arguments() -> Iterator[object]:
    from sentence_transformers import SentenceTransformerTrainingArguments

    with tempfile.TemporaryDirectory() as folder:
        yield SentenceTransformerTrainingArguments(folder, use_cpu=True)


def configurations() -> Iterator[object]:
    from omegaconf import OmegaConf

    yield OmegaConf.create({"a": [1, {"b": "${a}"}]})


def estimators() -> Iterator[object]:
    from sklearn import linear_model, model_selection, utils

    for _, kind in utils.all_estimators():
        with suppress(TypeError, ValueError, AttributeError):  # It needs other data or arguments.
            yield kind().fit(*training_data())
    ridge = linear_model.RidgeClassifier()
    yield model_selection.GridSearchCV(ridge, {"alpha": [1]}, scoring="f1").fit(*training_data())


def frames() -> Iterator[object]:
    import pandas as pd

    kinds = "Int8 Float32 boolean category str string[python] Sparse[int] int64[pyarrow]"
    columns = [pd.Series([0, 1]).astype(kind) for kind in kinds.split()]
    days = pd.date_range("2020", periods=2, tz="UTC")
    indexes = [days, days - days, days.to_period("D"), pd.interval_range(0, 2)]
    indexes += [pd.CategoricalIndex([0, 1]), pd.MultiIndex.from_arrays(indexes)]
    yield from columns
    yield from indexes
    yield from (index[0] for index in indexes)
    yield pd.DataFrame(dict(enumerate(columns + indexes)))
    yield [pd.NA, pd.NaT, pd.DateOffset(months=1)]


def xgboost_models() -> Iterator[object]:
    import xgboost

    yield xgboost.XGBClassifier(n_estimators=2).fit(*training_data())


def lightgbm_models() -> Iterator[object]:
    import lightgbm

    yield lightgbm.LGBMClassifier(n_estimators=2, verbose=-1).fit(*training_data())


SAMPLES = {
    "torch-modules": modules,
    "huggingface": trainer_arguments,
    "sentence-transformers": embedding_arguments,
    "lightning": configurations,
    "sklearn": estimators,
    "pandas": frames,
    "xgboost": xgboost_models,
    "lightgbm": lightgbm_models,
}
