"""Recognise torch tensors and numpy arrays among inert values, as views of raw bytes."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any, NamedTuple

from picklegate.convert.read.checkpoint import Bytes, Checkpoint, Data, open_checkpoint
from picklegate.core.blobs import Blob
from picklegate.core.budget import Budget
from picklegate.core.errors import Damaged
from picklegate.core.names import LOAD_FROM_BYTES
from picklegate.core.opcodes.dtypes import (
    TORCH_STORAGES,
    NumpyType,
    element_count,
    parse_type_code,
    pickled_dtype,
)
from picklegate.core.opcodes.joblib import WRAPPERS
from picklegate.core.opcodes.values import Global, Node, is_kind, open_bytes
from picklegate.core.records import Limits

# By torch's name: safetensors' name, and bytes per element.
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
_ITEM_SIZES = {
    **dict(TORCH_STORAGES.values()),
    "complex32": 4,
    "bits16": 2,
    **dict.fromkeys(("bits8", "bits1x8", "bits2x4", "bits4x2"), 1),
    **{name: size for name, (_, size) in DTYPES.items()},
}
_NUMPY_KINDS = {"f": "float", "i": "int", "u": "uint", "c": "complex"}
REBUILD = "torch._utils._rebuild_"
# Tensors that are more than a view of one storage.
COMPOUND = {
    "sparse_tensor": "a sparse tensor; save its indices and values, or `.to_dense()`",
    "qtensor": "a quantized tensor; save `.int_repr()` with its scale, or `.dequantize()`",
    "meta_tensor_no_storage": "a meta tensor, which has no data",
    "nested_tensor": "a nested tensor; save its parts, from `.unbind()`",
}


class NoEquivalent(Exception):
    """A value has no form in the output. The message completes "it is ..."."""


class Storage(NamedTuple):
    data: Data
    dtype: str
    start: int  # the first element, as the oldest files have views of storages
    swap: int
    device: str


class Tensor(NamedTuple):
    dtype: str  # torch's name for it
    shape: tuple[int, ...]
    strides: tuple[int, ...]  # in elements, like the offset
    offset: int
    data: Data
    swap: int = 0  # the width of the units whose bytes are reversed
    conjugate: bool = False
    negative: bool = False
    is_torch: bool = False
    device: str = "cpu"
    requires_grad: bool = False

    @property
    def item_size(self) -> int:
        return _ITEM_SIZES[self.dtype]

    @property
    def byte_count(self) -> int:
        return math.prod(self.shape) * self.item_size


class Tensors:
    def __init__(self, checkpoint: Checkpoint) -> None:
        self._checkpoint = checkpoint
        self._data: dict[int, Any] = {}  # by a value's identity, so that sharing stays visible
        self._sizes: dict[tuple[int, ...], tuple[int, ...]] = {}  # one copy of each

    def recognise(self, node: Node) -> Tensor | None:
        try:
            tensor = self._from_torch(node.kind, node.args, node.states) or self._from_numpy(node)
        except (ValueError, TypeError, LookupError, AttributeError):
            raise Damaged("a tensor's arguments are malformed") from None
        if tensor and math.prod(filter(None, tensor.shape)) * tensor.item_size >= 1 << 63:
            raise Damaged("its shape is absurd")
        if tensor and tensor.byte_count:
            pairs = zip(tensor.shape, tensor.strides, strict=True)
            last = tensor.offset + sum((length - 1) * stride for length, stride in pairs)
            if (last + 1) * tensor.item_size > tensor.data.size:
                raise Damaged("its shape and strides reach outside its storage")
        if tensor and node.kind == REBUILD + "tensor_v2":
            node.args = tensor  # which frees the arguments, half the memory of a large checkpoint
        return tensor

    def _from_torch(self, kind: str, args: Any, states: Sequence[Any]) -> Tensor | None:
        if type(args) is Tensor:
            return args
        if kind.startswith("torch._tensor._rebuild_from_type"):
            kind, args = args[0].canonical, args[2]
        if kind in (
            REBUILD + "parameter",
            REBUILD + "parameter_with_state",
            "torch.nn.parameter.Parameter",
        ):
            inner = args[0] if args else states[0][0]
            return self._from_torch(inner.kind, inner.args, inner.states)
        if kind.startswith("torch.") and kind.endswith("Tensor") and len(states) == 1:
            kind, args = REBUILD + "tensor", states[0]  # as torch 0.2 wrote them
        short = kind.removeprefix(REBUILD)
        if short in COMPOUND:
            raise NoEquivalent(COMPOUND[short])
        if short not in ("tensor", "tensor_v2", "tensor_v3") or short == kind:
            return None

        storage, offset, shape, strides = args[:4]
        data, dtype, start, swap, device = self.storage(storage)
        if short == "tensor_v3":
            dtype = args[6].name
        flags = args[7 if short == "tensor_v3" else 6 :]
        bits = flags[0].fields() if flags and flags[0] is not None else {}
        shape = shape.args[0] if is_kind(shape, "torch.Size") else shape
        element_count((offset,)), element_count(shape), element_count(strides)
        if len(shape) != len(strides):
            raise ValueError
        if bits.get("neg") and dtype.startswith(("float8", "float4", "bool")):
            raise NoEquivalent(f"a negated view of {dtype}")
        return Tensor(
            _known(dtype),
            self._sizes.setdefault(shape, shape),
            self._sizes.setdefault(strides, strides),
            start + offset,
            data,
            swap,
            conjugate=bool(bits.get("conj")),
            negative=bool(bits.get("neg")),
            is_torch=True,
            device=device,
            requires_grad=len(args) > 4 and args[4] is True,
        )

    def storage(self, node: Node) -> Storage:
        if node.kind == LOAD_FROM_BYTES:
            if id(node) not in self._data:
                self._data[id(node)] = self._nested_storage(node.args[0])
            nested: Storage = self._data[id(node)]
            return nested
        if node.kind != "persistent":
            raise ValueError
        _, kind, key, device, _, *view = node.args
        dtype, size = TORCH_STORAGES[kind.name]
        if key not in self._checkpoint.storages:
            raise Damaged("a tensor's storage is not in the file")
        start = element_count(view[0][1:2]) if view and view[0] else 0
        swap = size // (2 if "complex" in dtype else 1) if self._checkpoint.big_endian else 0
        device = str(device) if isinstance(device, str) else "cpu"
        return Storage(self._checkpoint.storages[key], dtype, start, swap, device)

    def _nested_storage(self, payload: Any) -> Storage:
        """`pickle.dump(tensor)` keeps each storage as a torch file of its own."""

        @contextmanager
        def opened(budget: Budget | None = None) -> Iterator[Storage]:
            with open_bytes(payload) as blob, ExitStack() as resources:
                budget = budget or Budget(Limits(), blob.size())
                inner = open_checkpoint(blob, budget, resources)
                if not is_kind(inner.value, "persistent"):
                    raise ValueError
                yield Tensors(inner).storage(inner.value)

        @contextmanager
        def open_data() -> Iterator[Blob]:
            with opened() as storage, storage.data.open() as blob:
                yield blob

        with opened(self._checkpoint.budget) as storage:
            return storage._replace(data=Bytes(storage.data.size, open_data))

    def _from_numpy(self, node: Node) -> Tensor | None:
        axes = None
        if node.kind == "npy":
            header, raw = node.args
            dtype = parse_type_code(header["descr"]) if isinstance(header["descr"], str) else None
            shape, is_fortran = header["shape"], header["fortran_order"]
        elif node.kind in WRAPPERS and not object_array_items(node):
            state = node.states[0].fields()
            dtype, raw = pickled_dtype(state["dtype"]), node.items[0]
            shape, is_fortran = state["shape"], state["order"] == "F"
        elif node.kind == "numpy._core.numeric._frombuffer":
            raw, dtype, shape, order, *rest = node.args
            dtype, is_fortran = pickled_dtype(dtype), order == "F"
            axes = rest[0] if rest and order == "K" else None
        elif _is_reconstructed(node) and not object_array_items(node):
            shape, dtype, is_fortran, raw = node.states[0][-4:]
            dtype = None if is_record_dtype(dtype) else pickled_dtype(dtype)
        else:
            return None

        name = _numpy_name(dtype)
        assert dtype is not None
        element_count(shape)
        strides = [
            math.prod(shape[:n] if is_fortran else shape[n + 1 :]) for n in range(len(shape))
        ]
        if axes is not None:
            if sorted(axes) != list(range(len(shape))):
                raise ValueError
            shape, strides = tuple(shape[n] for n in axes), [strides[n] for n in axes]
        if id(node) not in self._data:
            with open_bytes(raw) as blob:
                self._data[id(node)] = Bytes(blob.size(), lambda: open_bytes(raw))
        swap = dtype.size // (2 if dtype.code == "c" else 1) if dtype.big_endian else 0
        return Tensor(name, shape, tuple(strides), 0, self._data[id(node)], swap)


def object_array_items(node: Node) -> tuple[tuple[int, ...], list[Any]] | None:
    """The shape and items of a numpy array of Python objects."""
    if node.kind in WRAPPERS and isinstance(node.items[0], Node):
        node = node.items[0]
    match node.states if _is_reconstructed(node) else None:
        case [(*_, tuple(shape), dtype, _, Node(maker="list") as listed)]:
            if not is_record_dtype(dtype) and pickled_dtype(dtype).code == "O":
                return shape, list(listed.items)
    return None


def is_record_dtype(value: Any) -> bool:
    """A `recarray`'s dtype names a class, where any other has a type code."""
    args = value.args if is_kind(value, "numpy.dtype") else None
    return type(args) is tuple and bool(args) and isinstance(args[0], Global)


def _is_reconstructed(node: Node) -> bool:
    return (
        node.kind in ("numpy._core.multiarray._reconstruct", "numpy._core._internal._reconstruct")
        and len(node.states) == 1
        and isinstance(node.args[0], Global)
        and node.args[0].canonical.startswith("numpy.")
    )


def _numpy_name(dtype: NumpyType | None) -> str:
    if dtype and dtype.code == "b":
        return "bool"
    if dtype and dtype.code in _NUMPY_KINDS:
        return _known(f"{_NUMPY_KINDS[dtype.code]}{dtype.size * 8}")
    raise NoEquivalent("an array of text, dates or records; save it as Parquet, or with `np.save`")


def _known(dtype: str) -> str:
    if dtype not in _ITEM_SIZES:
        raise NoEquivalent(f"a tensor of the rare type {dtype}; cast it first")
    return dtype
