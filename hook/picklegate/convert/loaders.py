"""What reads each kind of file."""

import re

_RESUME_STATE = re.compile(
    r"(^|/)((optimizer|scheduler|scaler|sampler)(_\d+)?\.(pt|bin)|rng_state(_\d+)?\.pth"
    r"|random_states_\d+\.pkl|[^/]*_(optim|model)_states\.pt)$"
)

# By a package that the file names: the format that its library offers instead.
ROUTES = {
    "xgboost": "An XGBoost model needs no pickle: `model.save_model('model.json')`.",
    "lightgbm": "A LightGBM model needs no pickle: `model.booster_.save_model('model.txt')`.",
    "sklearn": "A scikit-learn model needs no pickle: use skops (`skops.io.dump`) or ONNX.",
    "pandas": "A pandas table needs no pickle: save it as Parquet (`frame.to_parquet`).",
    "scipy": "A sparse matrix needs no pickle: `scipy.sparse.save_npz`.",
}


def is_resume_state(path: str) -> bool:
    return _RESUME_STATE.search(path) is not None
