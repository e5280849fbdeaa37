"""Recognise torch's tensors and numpy's arrays among a checkpoint's inert values.

torch pickles `torch.ones(2, 3)` as a call, whose first argument refers to a storage outside the
pickle, here the zip member `data/0`:

    _rebuild_tensor_v2(("storage", FloatStorage, "0", "cpu", 6), 0, (2, 3), (3, 1), False, {})

That becomes Tensor("float32", shape=(2, 3), strides=(3, 1), offset=0, data=<data/0>).

- The values are only read, never changed, so one checkpoint can be converted several times.
- What was one object stays one: a node always gives the same Tensor, and views of one storage have
  the same `data`. That is how the writers find tied weights.
- Every element of a Tensor lies inside its `data`, so the writers need not check.
"""

from __future__ import annotations

import itertools
import math
import struct
from collections.abc import Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from typing import Any, NamedTuple

from picklegate.convert.checkpoint import Bytes, Checkpoint, Data, open_checkpoint
from picklegate.core.blobs import Blob
from picklegate.core.budget import Budget
from picklegate.core.errors import Damaged, Refused
from picklegate.core.names import LOAD_FROM_BYTES
from picklegate.core.opcodes.dtypes import NumpyType, element_count, parse_type_code, pickled_dtype
from picklegate.core.opcodes.values import (
    TORCH_STORAGES,
    WRAPPERS,
    Global,
    Node,
    is_kind,
    open_bytes,
)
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

_RECONSTRUCTORS = ("numpy._core.multiarray._reconstruct", "numpy._core._internal._reconstruct")
_JAX_RECONSTRUCTORS = (
    "jax._src.array._reconstruct_array",
    "jax._src.device_array.reconstruct_device_array",
)
_NUMBER_KINDS = {"f": "float", "i": "int", "u": "uint", "c": "complex"}
LARGEST_VALUE = 16 << 20  # bytes, of anything but a tensor

# The readers take a value apart as its library would have pickled it, without checking each step.
# A value of any other shape raises one of these.
MALFORMED = (
    ValueError,
    TypeError,
    LookupError,
    AttributeError,
    ArithmeticError,
    RecursionError,
    struct.error,
)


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
    def needs_torch(self) -> bool:
        """Whether it was torch's, or has a dtype that numpy lacks."""
        return self.is_torch or self.dtype.startswith(("bfloat", "float8"))

    @property
    def byte_count(self) -> int:
        return math.prod(self.shape) * self.item_size


def _require_known(dtype: str) -> None:
    if dtype not in _ITEM_SIZES:
        raise NoEquivalent(f"a tensor of the rare type {dtype}; cast it first")


def _swap_width(dtype: str, *, big_endian: bool) -> int:
    """A Tensor's `swap`. The two halves of a complex number are each reversed on their own."""
    if not big_endian:
        return 0
    if dtype.startswith("complex"):
        return _ITEM_SIZES[dtype] // 2
    return _ITEM_SIZES[dtype]


# torch's tensors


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
            tensor = self._from_torch(node.kind, node.args, node.states)
            tensor = tensor or _from_numpy(node, is_paddle=self._checkpoint.is_paddle)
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
            if not self._checkpoint.storages and not self._checkpoint.is_torch:
                raise Refused(
                    "it is one part of a torch checkpoint that was unzipped; convert the archive,"
                    " or zip its folder again: `python -m zipfile -c model.pt FOLDER`"
                )
            raise Damaged("a tensor's storage is not in the file")
        start = 0
        if rest and rest[0]:  # In a legacy file, a storage can be a view of another.
            _, start, _ = rest[0]
            element_count((start,))
        if not isinstance(device, str):
            device = "cpu"
        swap = _swap_width(dtype, big_endian=self._checkpoint.big_endian)
        return Storage(self._checkpoint.storages[key], dtype, start, swap, str(device))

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
        _require_known(dtype)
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


# numpy's arrays


class Array(NamedTuple):
    content: Any  # a value that stands for its bytes, or a list of objects
    dtype: NumpyType | str | None  # a name for a type that numpy lacks, and None for records
    shape: tuple[int, ...]
    strides: tuple[int, ...]

    def has_kind(self, letters: str) -> bool:
        return isinstance(self.dtype, NumpyType) and self.dtype.code in letters

    def tolist(self) -> list[Any]:
        """Objects or text, as nested lists. Without axes, it is a list of the one item."""
        items = list(self.content.items) if self.has_kind("O") else self._texts()
        if math.prod(self.shape) != len(items):
            raise Damaged("an array's shape does not match its items")
        if not items:
            return []
        for length in reversed(self.shape[1:]):
            rows = []
            for start in range(0, len(items), length):
                row = Node("list")
                row.items = items[start : start + length]
                rows.append(row)
            items = rows
        return items

    def _texts(self) -> list[Any]:
        assert isinstance(self.dtype, NumpyType)
        size = self.dtype.size
        count = math.prod(self.shape)
        if count * max(size, 1) > LARGEST_VALUE:
            raise NoEquivalent("an array of over 16 MiB of text; save it with `np.save`")
        if not count:
            return []
        with open_bytes(self.content) as blob:
            raw = blob.read_exactly(0, count * size)
        places = offsets(0, zip(self.shape, self.strides, strict=True))
        return [as_text(raw[place * size : (place + 1) * size], self.dtype) for place in places]


def as_listed_array(node: Node) -> Array | None:
    """An array of Python objects or of text, which is no tensor."""
    array = _as_array(node)
    return array if array and array.has_kind("OSU") else None


def text_count(node: Node) -> int:
    """How many items a node has, if it is an array of text."""
    with suppress(Damaged, *MALFORMED):
        array = _as_array(node)
        if array and array.has_kind("SU"):
            return math.prod(array.shape)
    return 0


def as_text(raw: bytes, dtype: NumpyType) -> str | bytes:
    """One element of the kind `U` or `S`, without the zeros that numpy pads it with."""
    if dtype.code == "S":
        return raw.rstrip(b"\0")
    encoding = "utf-32-be" if dtype.big_endian else "utf-32-le"
    return raw.decode(encoding, "surrogatepass").rstrip("\0")


def offsets(first: int, axes: Iterable[tuple[int, int]]) -> Iterator[int]:
    """The offset of each position, given the length and stride of each axis."""
    steps = ([index * stride for index in range(length)] for length, stride in axes)
    return (first + sum(each) for each in itertools.product(*steps))


def _from_numpy(node: Node, *, is_paddle: bool) -> Tensor | None:
    match node.kind, node.args:
        case "builtins.tuple", ((str(), Node() as named),):  # Paddle's tensor, after its name
            node = named
            is_paddle = True
    array = _as_array(node)
    if array is None or array.has_kind("OSU"):
        return None
    match array.dtype:
        case str(name):
            dtype = name
        case NumpyType(code="b"):
            dtype = "bool"
        case NumpyType(code="u", size=2) if is_paddle:
            dtype = "bfloat16"
        case NumpyType(code=code, size=size) if code in _NUMBER_KINDS:
            dtype = f"{_NUMBER_KINDS[code]}{size * 8}"
        case _:
            raise NoEquivalent("an array of dates or records; save it as Parquet or with `np.save`")
    _require_known(dtype)
    big_endian = isinstance(array.dtype, NumpyType) and array.dtype.big_endian
    with open_bytes(array.content) as blob:
        data = Bytes(blob.size(), lambda: open_bytes(array.content))
    swap = _swap_width(dtype, big_endian=big_endian)
    return Tensor(dtype, array.shape, array.strides, offset=0, data=data, swap=swap)


def _as_array(node: Node) -> Array | None:
    """An array's parts, from each of the ways in which it is stored."""
    kind = node.kind
    if kind == "npy":
        header, content = node.args
        dtype = parse_type_code(header["descr"]) if isinstance(header["descr"], str) else None
        return _dense(content, dtype, header["shape"], is_fortran=header["fortran_order"])

    if kind in WRAPPERS:  # joblib
        content = node.items[0]
        if isinstance(content, Node):  # It keeps an array of objects as a pickle of its own.
            return _as_array(content)
        state = node.states[0].fields()
        is_fortran = state["order"] == "F"
        return _dense(content, _dtype(state["dtype"]), state["shape"], is_fortran=is_fortran)

    if kind == "numpy._core.numeric._frombuffer":  # pickle's protocol 5
        content, pickled, shape, order, *rest = node.args
        array = _dense(content, _dtype(pickled), shape, is_fortran=order == "F")
        if order == "K" and rest:  # The axes come in another order.
            if sorted(rest[0]) != list(range(len(shape))):
                raise ValueError("the axes are no permutation")
            strides = tuple(array.strides[axis] for axis in rest[0])
            return array._replace(shape=tuple(shape[axis] for axis in rest[0]), strides=strides)
        return array

    if kind in _JAX_RECONSTRUCTORS:  # Its arguments are numpy's call, and the state for that.
        maker, args, state, *_ = node.args
        kind = maker.canonical
    elif kind in _RECONSTRUCTORS and len(node.states) == 1:  # the earlier protocols
        args = node.args
        state = node.states[0]
    else:
        return None
    is_numpys_own = isinstance(args[0], Global) and args[0].canonical.startswith("numpy.")
    if kind not in _RECONSTRUCTORS or not is_numpys_own:
        return None
    *_, shape, pickled, is_fortran, content = state
    return _dense(content, _dtype(pickled), shape, is_fortran=is_fortran)


def _dtype(pickled: Any) -> NumpyType | str | None:
    """A dtype has a type code, or else names a class: a `recarray`'s, or JAX's bfloat16."""
    match pickled:
        case Node(args=(Global(module="ml_dtypes", name=name), *_)):
            return name
        case Node(args=(Global(), *_)):
            return None
    return pickled_dtype(pickled)


def _dense(
    content: Any, dtype: NumpyType | str | None, shape: tuple[int, ...], *, is_fortran: bool
) -> Array:
    element_count(shape)  # It refuses a malformed shape.
    if is_fortran:
        strides = tuple(math.prod(shape[:axis]) for axis in range(len(shape)))
    else:
        strides = tuple(math.prod(shape[axis + 1 :]) for axis in range(len(shape)))
    return Array(content, dtype, shape, strides)
