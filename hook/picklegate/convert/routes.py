"""Each library's own way to store its objects without a pickle."""

KERAS_MODEL = 'A Keras model needs no pickle: `model.save("model.keras")`, in Keras 2.13 or later.'
# Keras pickles a model as a call of one of these, under the name of the model's own class.
_KERAS_LOADERS = ("._unpickle_model", ".pickle_utils.deserialize_model_from_bytecode")

_SKOPS = (
    "needs no pickle: use `skops.io.dump`. `skops.io.load` asks you to trust some types by name,"
    " such as a forest's `Tree`."
)
_SEARCH = (
    "A search also holds what it tried, such as distributions and scorers. Predicting needs none of"
    f" that, so save `search.best_estimator_` in its place. That model {_SKOPS}"
)
# By how the name of an object's class starts.
_ROUTES = {
    ("xgboost.",): "An XGBoost model needs no pickle: `model.save_model('model.json')`.",
    ("lightgbm.basic.",): "A LightGBM booster needs no pickle: `booster.save_model('model.txt')`.",
    ("lightgbm.",): "A LightGBM model needs no pickle: `model.booster_.save_model('model.txt')`.",
    ("catboost.",): "A CatBoost model needs no pickle: `model.save_model('model.cbm')`.",
    ("sklearn.",): f"A scikit-learn model {_SKOPS} For inference alone, there is also ONNX.",
    ("imblearn.",): f"An imbalanced-learn estimator {_SKOPS}",
    ("prophet.", "fbprophet."): (
        "A Prophet model needs no pickle: `prophet.serialize.model_to_json(model)`, which"
        " `model_from_json` reads."
    ),
    ("pandas.DataFrame", "pandas.core.frame."): (
        "A pandas table needs no pickle: save it as Parquet (`frame.to_parquet`)."
    ),
    ("pandas.Series", "pandas.core.series."): (
        "A pandas series needs no pickle: save it as Parquet (`series.to_frame().to_parquet`)."
    ),
    ("geopandas.geodataframe.",): (
        "A GeoDataFrame needs no pickle: save it as GeoParquet (`frame.to_parquet`)."
    ),
    ("scipy.sparse.",): "A sparse matrix needs no pickle: `scipy.sparse.save_npz`.",
    ("gensim.corpora.dictionary.",): (
        "A gensim dictionary needs no pickle: `dictionary.save_as_text`, which"
        " `Dictionary.load_from_text` reads."
    ),
    ("gensim.models.keyedvectors.", "gensim.models.word2vec."): (
        "Word vectors need no pickle, unless you train them further:"
        " `KeyedVectors.save_word2vec_format` (a model's vectors are its `wv`)."
    ),
    (
        "keras.preprocessing.text.",
        "keras.src.preprocessing.text.",
        "keras.src.legacy.preprocessing.text.",
        "keras_preprocessing.text.",
        "tf_keras.src.preprocessing.text.",
    ): (
        "A Keras tokenizer needs no pickle: `tokenizer.to_json()`, which `tokenizer_from_json`"
        " reads."
    ),
    ("statsmodels.",): (
        "statsmodels stores a model only as a pickle. To do without, save `results.params` and"
        " build the model again in code."
    ),
    ("fastai.",): (
        "fastai's `load_learner` reads only its own pickle. To share just the weights, save"
        " `learn.model.state_dict()` as safetensors."
    ),
}


def route_for(name: str) -> str | None:
    """The advice for an object, given the global that made it."""
    if is_keras_model(name):
        return KERAS_MODEL
    if name.startswith("sklearn.") and name.endswith("SearchCV"):
        return _SEARCH
    for starts, route in _ROUTES.items():
        if name.startswith(starts):
            return route
    return None


def is_keras_model(name: str) -> bool:
    return name.endswith(_KERAS_LOADERS)
