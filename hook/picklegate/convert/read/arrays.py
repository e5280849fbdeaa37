"""Recognise numpy arrays among inert values, in each of the four ways that they are stored."""

import math
from typing import Any, NamedTuple

from picklegate.convert.read.checkpoint import Bytes
from picklegate.convert.read.refusals import NoEquivalent
from picklegate.convert.read.tensors import Tensor, require_known, swap_width
from picklegate.core.opcodes.byte_values import open_bytes
from picklegate.core.opcodes.dtypes import NumpyType, element_count, parse_type_code, pickled_dtype
from picklegate.core.opcodes.joblib import WRAPPERS
from picklegate.core.opcodes.values import Global, Node, is_kind

_RECONSTRUCTORS = ("numpy._core.multiarray._reconstruct", "numpy._core._internal._reconstruct")
_NUMBER_KINDS = {"f": "float", "i": "int", "u": "uint", "c": "complex"}


class ObjectArray(NamedTuple):
    """An array of Python objects, which is no tensor."""

    shape: tuple[int, ...]
    items: list[Any]


class _Array(NamedTuple):
    raw: Any  # a value that stands for its bytes
    dtype: NumpyType | None  # None for records
    shape: tuple[int, ...]
    is_fortran: bool
    axes: tuple[int, ...] | None = None  # how it is transposed, if in neither C nor Fortran order


def as_tensor(node: Node) -> Tensor | None:
    """An array of numbers as a tensor, or None if the node is no such array."""
    array = _parts_of(node)
    if array is None:
        return None
    if array.dtype is None or array.dtype.code not in ("b", *_NUMBER_KINDS):
        raise NoEquivalent(
            "an array of text, dates or records; save it as Parquet, or with `np.save`"
        )
    dtype = _torch_name(array.dtype)
    require_known(dtype)
    element_count(array.shape)  # It refuses a malformed shape.
    shape = array.shape
    strides = _dense_strides(array)
    if array.axes is not None:
        if sorted(array.axes) != list(range(len(shape))):
            raise ValueError("the axes are no permutation")
        shape = tuple(shape[axis] for axis in array.axes)
        strides = tuple(strides[axis] for axis in array.axes)
    with open_bytes(array.raw) as blob:
        data = Bytes(blob.size(), lambda: open_bytes(array.raw))
    swap = swap_width(dtype, big_endian=array.dtype.big_endian)
    return Tensor(dtype, shape, strides, offset=0, data=data, swap=swap)


def as_object_array(node: Node) -> ObjectArray | None:
    if node.kind in WRAPPERS and isinstance(node.items[0], Node):
        node = node.items[0]  # joblib keeps such an array as a pickle of its own
    if not _is_reconstructed(node):
        return None
    match node.states[0]:
        case (*_, tuple(shape), dtype, _, Node(maker="list") as listed):
            if not is_record_dtype(dtype) and pickled_dtype(dtype).code == "O":
                return ObjectArray(shape, list(listed.items))
    return None


def is_record_dtype(value: Any) -> bool:
    """A `recarray`'s dtype names a class, where any other has a type code."""
    if not is_kind(value, "numpy.dtype") or type(value.args) is not tuple:
        return False
    return bool(value.args) and isinstance(value.args[0], Global)


def _parts_of(node: Node) -> _Array | None:
    if node.kind == "npy":
        header, raw = node.args
        dtype = None
        if isinstance(header["descr"], str):
            dtype = parse_type_code(header["descr"])
        return _Array(raw, dtype, header["shape"], is_fortran=header["fortran_order"])

    if node.kind in WRAPPERS and not as_object_array(node):  # joblib
        state = node.states[0].fields()
        dtype = pickled_dtype(state["dtype"])
        return _Array(node.items[0], dtype, state["shape"], is_fortran=state["order"] == "F")

    if node.kind == "numpy._core.numeric._frombuffer":  # pickle's protocol 5
        raw, pickled, shape, order, *rest = node.args
        array = _Array(raw, pickled_dtype(pickled), shape, is_fortran=order == "F")
        if order == "K" and rest:
            return array._replace(axes=rest[0])
        return array

    if _is_reconstructed(node) and not as_object_array(node):  # the earlier protocols
        *_, shape, pickled, is_fortran, raw = node.states[0]
        dtype = None
        if not is_record_dtype(pickled):
            dtype = pickled_dtype(pickled)
        return _Array(raw, dtype, shape, is_fortran)
    return None


def _is_reconstructed(node: Node) -> bool:
    """Whether a node is one of numpy's own array classes, made empty and then given its state."""
    return (
        node.kind in _RECONSTRUCTORS
        and len(node.states) == 1
        and isinstance(node.args[0], Global)
        and node.args[0].canonical.startswith("numpy.")
    )


def _dense_strides(array: _Array) -> tuple[int, ...]:
    axes = range(len(array.shape))
    if array.is_fortran:
        return tuple(math.prod(array.shape[:axis]) for axis in axes)
    return tuple(math.prod(array.shape[axis + 1 :]) for axis in axes)


def _torch_name(dtype: NumpyType) -> str:
    if dtype.code == "b":
        return "bool"
    return f"{_NUMBER_KINDS[dtype.code]}{dtype.size * 8}"
