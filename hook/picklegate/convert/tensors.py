"""A tensor as a view of raw bytes, whether torch or numpy wrote it."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any, NamedTuple

from picklegate.convert.checkpoint import Bytes, Checkpoint, Data, open_checkpoint
from picklegate.core.blobs import Blob
from picklegate.core.budget import Budget
from picklegate.core.errors import Damaged
from picklegate.core.names import LOAD_FROM_BYTES
from picklegate.core.opcodes.byte_values import open_bytes
from picklegate.core.opcodes.dtypes import (
    TORCH_STORAGES,
    NumpyType,
    element_count,
    parse_type_code,
    pickled_dtype,
)
from picklegate.core.opcodes.joblib import WRAPPERS
from picklegate.core.opcodes.values import Global, Node, is_kind
from picklegate.core.records import Limits

# The dtypes that safetensors has, by torch's name: its own name, and bytes per element.
DTYPES = {
    "float64": ("F64", 8),
    "float32": ("F32", 4),
    "float16": ("F16", 2),
    "bfloat16": ("BF16", 2),
    "complex64": ("C64", 8),
    "bool": ("BOOL", 1),
    **{f"int{bits}": (f"I{bits}", bits // 8) for bits in (8, 16, 32, 64)},
    **{f"uint{bits}": (f"U{bits}", bits // 8) for bits in (8, 16, 32, 64)},
    "float8_e4m3fn": ("F8_E4M3", 1),
    "float8_e4m3fnuz": ("F8_E4M3FNUZ", 1),
    "float8_e5m2": ("F8_E5M2", 1),
    "float8_e5m2fnuz": ("F8_E5M2FNUZ", 1),
    "float8_e8m0fnu": ("F8_E8M0", 1),
    "float4_e2m1fn_x2": ("F4", 1),
}
# A plain torch file can hold a few more.
_ITEM_SIZES = {
    **dict(TORCH_STORAGES.values()),
    "complex32": 4,
    "bits16": 2,
    **dict.fromkeys(("bits8", "bits1x8", "bits2x4", "bits4x2"), 1),
    **{name: size for name, (_, size) in DTYPES.items()},
}


class NoEquivalent(Exception):
    """A value has no form in the output. The message completes "it is ..."."""


class Storage(NamedTuple):
    """The bytes that one or more of torch's tensors are views of."""

    data: Data
    dtype: str
    start: int  # its first element, since the oldest files have views of storages too
    swap: int  # as in Tensor
    device: str


class Tensor(NamedTuple):
    """Element (i, j) lies at `offset + i * strides[0] + j * strides[1]`, counted in elements."""

    dtype: str  # torch's name for it
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    offset: int
    data: Data
    swap: int = 0  # for big-endian data, the width of the units whose bytes must be reversed
    conjugate: bool = False  # torch applies this and the next when the tensor is read
    negative: bool = False
    is_torch: bool = False  # if not, it was a numpy array
    device: str = "cpu"
    requires_grad: bool = False

    @property
    def item_size(self) -> int:
        return _ITEM_SIZES[self.dtype]

    @property
    def byte_count(self) -> int:
        return math.prod(self.shape) * self.item_size


def require_known(dtype: str) -> None:
    if dtype not in _ITEM_SIZES:
        raise NoEquivalent(f"a tensor of the rare type {dtype}; cast it first")


def swap_width(dtype: str, *, big_endian: bool) -> int:
    """A Tensor's `swap`. The two halves of a complex number are each reversed on their own."""
    if not big_endian:
        return 0
    if dtype.startswith("complex"):
        return _ITEM_SIZES[dtype] // 2
    return _ITEM_SIZES[dtype]


REBUILD = "torch._utils._rebuild_"
STORAGES = ("persistent", LOAD_FROM_BYTES)  # the kinds of node that stand for one
# Tensors that are more than a view of one storage.
COMPOUND = {
    f"{REBUILD}sparse_tensor": "a sparse tensor; save its indices and values, or `.to_dense()`",
    f"{REBUILD}qtensor": (
        "a quantized tensor; save `.int_repr()` with its scale, or `.dequantize()`"
    ),
    f"{REBUILD}meta_tensor_no_storage": "a meta tensor, which has no data",
    f"{REBUILD}nested_tensor": "a nested tensor; save its parts, from `.unbind()`",
}
_VIEWS = (f"{REBUILD}tensor", f"{REBUILD}tensor_v2", f"{REBUILD}tensor_v3")
_PARAMETERS = (
    f"{REBUILD}parameter",
    f"{REBUILD}parameter_with_state",
    "torch.nn.parameter.Parameter",
)


class Recogniser:
    def __init__(self, checkpoint: Checkpoint) -> None:
        self._checkpoint = checkpoint
        self._tensors: dict[Node, Tensor] = {}
        self._nested_storages: dict[Node, Storage] = {}

    def tensor(self, node: Node) -> Tensor | None:
        """The torch tensor or numpy array that a node stands for, or None if it is neither."""
        if node in self._tensors:
            return self._tensors[node]
        try:
            tensor = self._from_torch(node.kind, node.args, node.states) or as_tensor(node)
        except (ValueError, TypeError, LookupError, AttributeError):
            raise Damaged("a tensor's arguments are malformed") from None
        if tensor:
            _require_inside_storage(tensor)
            self._tensors[node] = tensor
        return tensor

    def storage(self, node: Node) -> Storage:
        """The storage that a node stands for, whose kind must be one of STORAGES."""
        if node.kind == LOAD_FROM_BYTES:
            if node not in self._nested_storages:
                self._nested_storages[node] = _nested_storage(node.args[0], self._checkpoint.budget)
            return self._nested_storages[node]
        if node.kind != "persistent":
            raise ValueError("it is no storage")

        _, storage_class, key, device, _, *rest = node.args
        dtype, _ = TORCH_STORAGES[storage_class.name]
        if key not in self._checkpoint.storages:
            raise Damaged("a tensor's storage is not in the file")
        if not isinstance(device, str):
            device = "cpu"
        start = 0
        if rest and rest[0]:  # In a legacy file, a storage can be a view of another.
            _, start, _ = rest[0]
            element_count((start,))
        return Storage(
            self._checkpoint.storages[key],
            dtype,
            start,
            swap=swap_width(dtype, big_endian=self._checkpoint.big_endian),
            device=str(device),
        )

    def _from_torch(self, kind: str, args: Any, states: Sequence[Any]) -> Tensor | None:
        """Look through what torch wraps a view in: a subclass, or a parameter."""
        if kind.startswith("torch._tensor._rebuild_from_type"):
            rebuilder, _subclass, args, *_ = args
            kind = rebuilder.canonical
        if kind in _PARAMETERS:
            inner, *_ = args or states[0]  # The oldest files give it its tensor as state.
            return self._from_torch(inner.kind, inner.args, inner.states)
        if kind.startswith("torch.") and kind.endswith("Tensor") and len(states) == 1:
            return self._view(f"{REBUILD}tensor", states[0])  # as torch 0.2 wrote it
        if kind in COMPOUND:
            raise NoEquivalent(COMPOUND[kind])
        if kind in _VIEWS:
            return self._view(kind, args)
        return None

    def _view(self, rebuilder: str, args: Any) -> Tensor:
        """Read the arguments of one of _VIEWS. Each version added some at the end:

        storage, offset, shape, strides[, requires_grad, hooks[, dtype, in v3 alone][, bits]]
        """
        storage_node, offset, shape, strides, *added = args
        storage = self.storage(storage_node)
        requires_grad = bool(added) and added[0] is True
        after_hooks = added[2:]
        dtype = storage.dtype
        if rebuilder.endswith("_v3"):
            dtype = after_hooks.pop(0).name
        bits = {}
        if after_hooks and after_hooks[0] is not None:
            bits = after_hooks[0].fields()
        if is_kind(shape, "torch.Size"):
            shape = shape.args[0]

        for numbers in ((offset,), shape, strides):
            element_count(numbers)  # It refuses all but a tuple of natural numbers.
        if len(shape) != len(strides):
            raise ValueError("each axis needs one stride")
        if bits.get("neg") and dtype.startswith(("float8", "float4", "bool")):
            raise NoEquivalent(f"a negated view of {dtype}")
        require_known(dtype)
        return Tensor(
            dtype,
            shape,
            strides,
            offset=storage.start + offset,
            data=storage.data,
            swap=storage.swap,
            conjugate=bool(bits.get("conj")),
            negative=bool(bits.get("neg")),
            is_torch=True,
            device=storage.device,
            requires_grad=requires_grad,
        )


def _require_inside_storage(tensor: Tensor) -> None:
    # An empty tensor has no element to lie outside, but loaders still multiply its other lengths.
    other_lengths = (length for length in tensor.shape if length)
    if math.prod(other_lengths) * tensor.item_size >= 1 << 63:
        raise Damaged("its shape is absurd")
    if 0 in tensor.shape:
        return
    axes = zip(tensor.shape, tensor.strides, strict=True)
    last = tensor.offset + sum((length - 1) * stride for length, stride in axes)
    if (last + 1) * tensor.item_size > tensor.data.size:
        raise Damaged("its shape and strides reach outside its storage")


def _nested_storage(payload: Any, budget: Budget) -> Storage:
    """`pickle.dump(tensor)` keeps each storage as a whole torch file, in a bytes value.

    That file is opened now to learn what it holds, and again when the data is copied, so that only
    one of them is open at a time.
    """

    @contextmanager
    def open_data() -> Iterator[Blob]:
        with _open_nested(payload, budget=None) as storage, storage.data.open() as blob:
            yield blob

    with _open_nested(payload, budget) as storage:
        return storage._replace(data=Bytes(storage.data.size, open_data))


@contextmanager
def _open_nested(payload: Any, budget: Budget | None) -> Iterator[Storage]:
    with open_bytes(payload) as blob, ExitStack() as resources:
        inner = open_checkpoint(blob, budget or Budget(Limits(), blob.size()), resources)
        if not is_kind(inner.value, "persistent"):
            raise ValueError("the nested file is no storage")
        yield Recogniser(inner).storage(inner.value)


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
