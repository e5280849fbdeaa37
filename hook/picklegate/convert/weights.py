"""Whether a part of a checkpoint holds weights, which no advice may suggest losing."""

import re
from typing import Any

from picklegate.core import graph
from picklegate.core.names import LOAD_FROM_BYTES
from picklegate.core.opcodes.values import Node

# A torch storage, a member of an npz file, or what a library serialized by itself, as XGBoost does
# with its model and Transformer Engine with a layer's extra state.
_RAW_DATA = (
    *("persistent", LOAD_FROM_BYTES, "npy"),
    *("bytearray", "builtins.bytearray", "_io.BytesIO", "io.BytesIO"),
)
_TENSOR = "torch._utils._rebuild_tensor"
_NUMPY_DTYPE = "numpy.dtype"
_NUMPY_SCALAR = "numpy._core.multiarray.scalar"
_NUMERIC_TYPE_CODE = re.compile(r"[fiubc]\d+")


def holds_weights(value: Any) -> bool:
    """Whether there is a tensor, a numeric array or raw model data anywhere inside a value."""
    for found, _ in graph.walk(value, stop_at=_is_scalar):
        if isinstance(found, Node) and _is_weights(found):
            return True
    return False


def _is_scalar(node: Node) -> bool:
    """A scalar has a numeric dtype too, but is no weight."""
    return node.kind == _NUMPY_SCALAR


def _is_weights(node: Node) -> bool:
    if node.kind in _RAW_DATA or node.kind.startswith(_TENSOR):
        return True
    # numpy and joblib pickle an array in several ways, and each of them holds its dtype.
    match node:
        case Node(args=(str(type_code), *_)) if node.kind == _NUMPY_DTYPE:
            return _NUMERIC_TYPE_CODE.fullmatch(type_code) is not None
    return False
