"""A tensor as a view of raw bytes, whether torch or numpy wrote it."""

import math
from typing import NamedTuple

from picklegate.convert.read.checkpoint import Data
from picklegate.convert.read.refusals import NoEquivalent
from picklegate.core.opcodes.dtypes import TORCH_STORAGES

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
