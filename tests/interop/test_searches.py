"""A parameter search over SciPy's distributions, let through as the report says and retrained."""

import shlex
from pathlib import Path

import joblib
import numpy as np
import pytest
from scipy import stats
from sklearn.ensemble import RandomForestClassifier
from sklearn.model_selection import RandomizedSearchCV

from tests.support import check, picklegate

SEARCHES = {
    "randint": {"max_depth": stats.randint(1, 4)},
    "loguniform": {"ccp_alpha": stats.loguniform(1e-4, 1e-1)},
    "both kinds": {"max_depth": stats.poisson(2, loc=1), "max_features": stats.uniform(0.1, 0.8)},
    "listed values": {"max_depth": stats.rv_discrete(values=([1, 2], [0.5, 0.5]))},
}


def train(distributions, run):
    forest = RandomForestClassifier(n_estimators=2)
    search = RandomizedSearchCV(forest, distributions, n_iter=2, cv=2, random_state=run)
    search.fit(np.random.default_rng(run).random((20, 3)), np.arange(20) % 2)
    Path(f"runs/{run}").mkdir(parents=True)
    joblib.dump(search, f"runs/{run}/search.joblib")


@pytest.mark.parametrize("name", SEARCHES)
def test_the_printed_command_passes_this_search_and_the_next(name):
    train(SEARCHES[name], run=1)
    report = picklegate("check", "runs").out
    (command,) = [line for line in report.splitlines() if "picklegate allow " in line]
    assert picklegate(*shlex.split(command)[1:]).code == 0

    train(SEARCHES[name], run=2)
    outcome = check("runs")
    assert outcome.code == 0 and outcome.json["summary"]["passed"] == 2
