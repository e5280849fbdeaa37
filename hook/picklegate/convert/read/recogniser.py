"""Recognise a checkpoint's tensors among its inert values.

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

import math
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any

from picklegate.convert.read import arrays
from picklegate.convert.read.checkpoint import Bytes, Checkpoint, open_checkpoint
from picklegate.convert.read.refusals import NoEquivalent
from picklegate.convert.read.tensors import Storage, Tensor, require_known, swap_width
from picklegate.core.blobs import Blob
from picklegate.core.budget import Budget
from picklegate.core.errors import Damaged
from picklegate.core.names import LOAD_FROM_BYTES
from picklegate.core.opcodes.byte_values import open_bytes
from picklegate.core.opcodes.dtypes import TORCH_STORAGES, element_count
from picklegate.core.opcodes.values import Node, is_kind
from picklegate.core.records import Limits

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
            tensor = self._from_torch(node.kind, node.args, node.states) or arrays.as_tensor(node)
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
