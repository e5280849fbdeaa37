"""joblib's inline arrays: raw bytes that lie in the middle of a pickle's opcodes.

In place of each array, joblib pickles a wrapper that describes it. The array's bytes come straight
after the wrapper's BUILD, and the opcodes go on after them:

    GLOBAL joblib.numpy_pickle NumpyArrayWrapper; EMPTY_TUPLE; NEWOBJ
    {"subclass": ndarray, "shape": (3,), "order": "C", "dtype": dtype("f8"), "allow_mmap": True}
    BUILD
    24 raw bytes, or a whole pickle of its own if the dtype holds objects

Contract: after a wrapper's BUILD, the cursor is where joblib would read its next opcode. That
depends on the wrapper's state, so only joblib's own form is accepted, and nothing else may get
hold of a wrapper, its state or its class. Anything else raises Irregular, at STOP at the latest.
"""

from collections.abc import Callable
from typing import Any

from picklegate.core.errors import Irregular
from picklegate.core.opcodes.cursor import Cursor
from picklegate.core.opcodes.dtypes import element_count, pickled_dtype
from picklegate.core.opcodes.record import FirstArray, Record
from picklegate.core.opcodes.values import (
    ALIGNMENT,
    WRAPPER_FIELDS,
    WRAPPERS,
    Global,
    Node,
    is_array,
    is_kind,
    is_object,
    require_details,
    require_kept,
)

_ODD_WRAPPER = "an array wrapper is not as joblib writes it"


def read_array(
    record: Record, wrapper: Node, cursor: Cursor, load_inner_pickle: Callable[[], Any]
) -> None:
    """Step over the array that follows a wrapper, and keep it as the wrapper's one item."""
    state = own_state(wrapper)
    if state is None:
        raise Irregular(_ODD_WRAPPER)
    dtype = pickled_dtype(state["dtype"])
    if record.first_array is None:
        record.first_array = FirstArray(cursor.position, dtype.has_objects)
    if cursor.leave_frame():
        raise Irregular(f"{_ODD_WRAPPER}: a frame is open at its array")

    if dtype.has_objects:
        if state["allow_mmap"] is not False:
            raise Irregular(f"{_ODD_WRAPPER}: its objects could be mapped as raw bytes")
        array = load_inner_pickle()
        # joblib calls an array's methods on this value, and the wrapper stands for it from now on.
        is_plain_data = type(array) is not Global and not is_object(array)
        if not (is_plain_data or is_array(array)):
            raise Irregular(f"{_ODD_WRAPPER}: it holds no array")
    else:
        require_kept(state["shape"])
        if state.get(ALIGNMENT) is not None:
            padding = cursor.take(1)[0]
            cursor.take(padding)
        array = cursor.step_over(element_count(state["shape"]) * dtype.size)
    wrapper.items = [array]


def check_wrappers(record: Record, without_state: int) -> None:
    """Call this at STOP, with the number of wrappers that were made and never given state."""
    if without_state:
        raise Irregular(_ODD_WRAPPER)
    for found in record.recently_named:
        # Whatever got hold of the class could make a wrapper unseen. And items that seem to go to a
        # wrapper go to whatever its inner pickle held.
        is_misused = found.is_held or "appended" in found.uses or "given-items" in found.uses
        if is_misused and found.canonical in WRAPPERS:
            raise Irregular(_ODD_WRAPPER)


def own_state(wrapper: Node) -> dict[str, Any] | None:
    """A wrapper's fields, or None unless it was made and given state exactly as joblib does."""
    require_details(wrapper, *wrapper.states)
    if wrapper.args != () or len(wrapper.states) != 1 or not is_kind(wrapper.states[0], "dict"):
        return None
    spelled = wrapper.states[0]
    if wrapper.is_shared or spelled.is_shared:
        return None  # a call may have changed it

    require_kept(*spelled.pairs)
    state: dict[str, Any] = spelled.fields()
    has_other_keys = 2 * len(state) != len(spelled.pairs)  # repeated, or no strings
    if has_other_keys or state.keys() | {ALIGNMENT} != WRAPPER_FIELDS:
        return None
    if type(state["subclass"]) is not Global or type(state.get(ALIGNMENT)) not in (int, type(None)):
        return None
    return state
