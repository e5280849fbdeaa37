# FORWARD
from typing import Any

from picklegate.core.policy.model import Demands
from picklegate.core.weights_only.objections import weights_only_findings


def findings(blob: Any, contents: Any, path: str, treatment: Any, limits: Any) -> Any:
    demands = Demands(frozenset([treatment.base]), frozenset([treatment.own]))
    return weights_only_findings(blob, contents, path, demands, limits)
