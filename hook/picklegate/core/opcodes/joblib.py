"""joblib's inline arrays: raw bytes that follow a wrapper's BUILD, in the middle of the opcodes."""

from collections.abc import Callable
from typing import Any

from picklegate.core.errors import Damaged
from picklegate.core.opcodes.cursor import Cursor
from picklegate.core.opcodes.dtypes import element_count, pickled_dtype
from picklegate.core.opcodes.values import Global, Node, is_kind

WRAPPERS = (
    "joblib.numpy_pickle.NumpyArrayWrapper",
    "sklearn.externals.joblib.numpy_pickle.NumpyArrayWrapper",
)
_ODD_WRAPPER = "an array wrapper is not used as joblib writes it"


def is_wrapper(value: object) -> bool:
    return type(value) is Node and type(value.maker) is Global and value.maker.canonical in WRAPPERS


class InlineArrays:
    def __init__(self, load_inner_pickle: Callable[[], Any]) -> None:
        self._load_inner_pickle = load_inner_pickle
        self._wrappers: list[Node] = []
        self.first_holds_objects: bool | None = None  # None until an array is met

    def expect(self, wrapper: Node) -> None:
        self._wrappers.append(wrapper)

    def read(self, wrapper: Node, cursor: Cursor) -> None:
        """Step over the array, leaving its content as the wrapper's one item."""
        is_first = self.first_holds_objects is None
        self.first_holds_objects = bool(self.first_holds_objects)
        if wrapper.args != () or len(wrapper.states) != 1 or not is_kind(wrapper.states[0], "dict"):
            raise Damaged(_ODD_WRAPPER)
        state = wrapper.states[0].fields()
        dtype = pickled_dtype(state.get("dtype"))
        if is_first:
            self.first_holds_objects = dtype.has_objects
        cursor.leave_frame()
        if dtype.has_objects:
            wrapper.items = [self._load_inner_pickle()]
            return
        if state.get("numpy_array_alignment_bytes") is not None:
            cursor.take(cursor.take(1)[0])
        wrapper.items = [cursor.step_over(element_count(state.get("shape")) * dtype.size)]

    def check_all_read(self) -> None:
        """A wrapper that got away could be built elsewhere, and make joblib skip other bytes."""
        for wrapper in self._wrappers:
            if wrapper.loose or not wrapper.states:
                raise Damaged(_ODD_WRAPPER)
        self._wrappers.clear()
