"""joblib's inline arrays: raw bytes that follow a wrapper's BUILD, in the middle of the opcodes.

Where those bytes end decides what the next opcode is, so only joblib's own form is accepted.
"""

from collections.abc import Callable, Iterable
from contextlib import suppress
from typing import Any

from picklegate.core.errors import Irregular
from picklegate.core.opcodes.cursor import Cursor
from picklegate.core.opcodes.dtypes import element_count, pickled_dtype
from picklegate.core.opcodes.values import Global, Node, is_kind, require_kept

WRAPPERS = (
    "joblib.numpy_pickle.NumpyArrayWrapper",
    "sklearn.externals.joblib.numpy_pickle.NumpyArrayWrapper",
)
ODD_WRAPPER = "an array wrapper is not as joblib writes it"

_ALIGNMENT = "numpy_array_alignment_bytes"
_FIELDS = {"subclass", "shape", "order", "dtype", "allow_mmap"}


def is_wrapper(value: object) -> bool:
    return type(value) is Node and type(value.maker) is Global and value.maker.canonical in WRAPPERS


def read_array(wrapper: Node, cursor: Cursor, load_inner_pickle: Callable[[], Any]) -> Any:
    """Step over the array that follows a wrapper, and return its content."""
    state = _state(wrapper)
    if cursor.leave_frame():
        raise Irregular(f"{ODD_WRAPPER}: a frame is open at its array")
    dtype = pickled_dtype(state["dtype"])
    if dtype.has_objects and state["allow_mmap"] is not False:
        raise Irregular(f"{ODD_WRAPPER}: its objects could be mapped as raw bytes")
    if dtype.has_objects:
        return load_inner_pickle()
    if state.get(_ALIGNMENT) is not None:
        cursor.take(cursor.take(1)[0])
    return cursor.step_over(element_count(state["shape"]) * dtype.size)


def as_plain_data(value: Any) -> Any:
    """None for a wrapper in joblib's own form, which no loader can call or take apart either.

    Plain `pickle.load` meets it when it takes the array for opcodes.
    """
    if is_wrapper(value):
        with suppress(Irregular):
            _state(value)
            return None
    return value


def holds_objects(wrapper: Node) -> bool:
    return pickled_dtype(_state(wrapper)["dtype"]).has_objects


def _state(wrapper: Node) -> dict[str, Any]:
    if wrapper.args != () or len(wrapper.states) != 1 or not is_kind(wrapper.states[0], "dict"):
        raise Irregular(ODD_WRAPPER)
    pairs = wrapper.states[0].pairs
    require_kept(*pairs)
    state: dict[str, Any] = wrapper.states[0].fields()
    if (
        wrapper.is_shared
        or wrapper.states[0].is_shared
        or 2 * len(state) != len(pairs)
        or state.keys() - {_ALIGNMENT} != _FIELDS
        or type(state["subclass"]) is not Global
        or type(state.get(_ALIGNMENT)) not in (int, type(None))
    ):
        raise Irregular(ODD_WRAPPER)
    return state


def has_escaped(named: Iterable[Global]) -> bool:
    """Whether a helper or an object got hold of the class, and so could make a wrapper unseen."""
    return any(each.loose > 0 for each in named if each.canonical in WRAPPERS)
