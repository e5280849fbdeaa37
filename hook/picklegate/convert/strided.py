"""Copy a strided view out as contiguous little-endian bytes, in bounded memory.

A tensor in a torch file can be any view of its storage: transposed, sliced or broadcast.
safetensors wants its elements one after another. For the transpose of a 2 x 3 matrix:

    source   a b c d e f     shape (3, 2), strides (1, 3)
    target   a d b e c f

A view may be larger than memory, so it is cut into tiles that are compact both in the source and in
the target. Each tile is gathered, and then written as one or more runs. Slices of an `array` do
the element-by-element work, so Python loops once for each row, and not for each element.

Offsets and strides count elements here. Only `pieces` gives bytes.
"""

import math
from array import array
from collections.abc import Callable, Iterator
from typing import NamedTuple

from picklegate.convert.tensors import Tensor, offsets
from picklegate.core.blobs import Blob

OnBytes = Callable[[int], object]  # is told of each stretch of tensor data that was written

TILE_BYTES = 8 << 20

_SMALL_READ = 1 << 14  # bytes; a read of less costs no less
_TYPE_CODES = {1: "B", 2: "H", 4: "I", 8: "Q"}  # the `array` type for each size of element
_FLIP_SIGN = bytes(byte ^ 0x80 for byte in range(256))


class _Axis(NamedTuple):
    length: int
    source_stride: int  # 0 if it is broadcast
    target_stride: int


class _Box(NamedTuple):
    """A rectangular part of the view."""

    source_start: int
    target_start: int
    axes: tuple[_Axis, ...]

    @property
    def elements(self) -> int:
        return math.prod(axis.length for axis in self.axes)

    @property
    def source_span(self) -> int:
        """How many elements lie in the source from its first to its last."""
        return 1 + sum(map(_source_reach, self.axes))

    def split(
        self, is_small: Callable[["_Box"], bool], reach: Callable[[_Axis], int]
    ) -> Iterator["_Box"]:
        """Halve the axis that reaches farthest, again and again, until every part is small."""
        if is_small(self):
            yield self
            return
        axis = max((each for each in self.axes if each.length > 1), key=reach)
        half = axis.length // 2
        for start, length in ((0, half), (half, axis.length - half)):
            axes = list(self.axes)
            axes[axes.index(axis)] = axis._replace(length=length)
            source_start = self.source_start + start * axis.source_stride
            target_start = self.target_start + start * axis.target_stride
            yield from _Box(source_start, target_start, tuple(axes)).split(is_small, reach)


def pieces(tensor: Tensor, blob: Blob) -> Iterator[tuple[int, memoryview]]:
    """Each stretch of the output, with its offset in bytes. They can come in any order."""
    if not tensor.byte_count:
        return
    size = tensor.item_size
    whole = _Box(tensor.offset, 0, _axes(tensor))
    for tile in whole.split(lambda box: box.elements * size <= TILE_BYTES, _least_reach):
        data = memoryview(_as_loaded(_gather(tile, blob, size), tensor))
        # The tile's inner axes, as far as they have no gaps in the target, make one run.
        run = 1
        outer = list(tile.axes)
        while outer and outer[-1].target_stride == run:
            run *= outer.pop().length
        starts = offsets(tile.target_start, ((each.length, each.target_stride) for each in outer))
        run_bytes = run * size
        for number, start in enumerate(starts):
            yield start * size, data[number * run_bytes : (number + 1) * run_bytes]


def swapped(data: bytes, width: int) -> bytes:
    """The data with the bytes of each unit of some width reversed."""
    if width <= 1:
        return data
    units = array(_TYPE_CODES[width], data)
    units.byteswap()
    return units.tobytes()


def _axes(tensor: Tensor) -> tuple[_Axis, ...]:
    """The view's axes, as few as can be. A contiguous tensor of any shape has at most one."""
    inner_first: list[_Axis] = []
    target_stride = 1
    for length, stride in zip(reversed(tensor.shape), reversed(tensor.strides), strict=True):
        if inner_first and stride == inner_first[-1].length * inner_first[-1].source_stride:
            # This axis steps to just where the one inside it ends, so the two are one.
            inner = inner_first.pop()
            inner_first.append(inner._replace(length=inner.length * length))
        elif length > 1:
            inner_first.append(_Axis(length, stride, target_stride))
        target_stride *= length
    return tuple(reversed(inner_first))


def _least_reach(axis: _Axis) -> int:
    """How far an axis reaches on its denser side. Halving the farthest keeps tiles compact."""
    if axis.source_stride == 0:
        return axis.length * axis.target_stride
    return axis.length * min(axis.source_stride, axis.target_stride)


def _source_reach(axis: _Axis) -> int:
    return (axis.length - 1) * axis.source_stride


def _gather(tile: _Box, blob: Blob, size: int) -> bytes:
    """A tile's elements, one after another."""
    # From here on, the target is the tile alone.
    lengths = [axis.length for axis in tile.axes]
    axes = tuple(
        axis._replace(target_stride=math.prod(lengths[index + 1 :]))
        for index, axis in enumerate(tile.axes)
    )
    if all(axis.source_stride == axis.target_stride for axis in axes):
        return blob.read_exactly(tile.source_start * size, tile.elements * size)

    def is_dense(box: _Box) -> bool:
        """Whether it can be read in one go, with at most half of that wasted."""
        return box.source_span <= max(2 * box.elements, _SMALL_READ // size)

    code = _TYPE_CODES[size]
    target = array(code, [0]) * tile.elements
    for part in _Box(tile.source_start, 0, axes).split(is_dense, _source_reach):
        source = array(code, blob.read_exactly(part.source_start * size, part.source_span * size))
        _copy_rows(part, source, target)
    return target.tobytes()


def _copy_rows(part: _Box, source: "array[int]", target: "array[int]") -> None:
    """`source` begins at the part's first element. Rows run along the longest axis."""
    *outer, (length, source_stride, target_stride) = sorted(part.axes)
    sources = offsets(0, ((axis.length, axis.source_stride) for axis in outer))
    targets = offsets(part.target_start, ((axis.length, axis.target_stride) for axis in outer))
    for source_start, target_start in zip(sources, targets, strict=True):
        if source_stride == 0:
            row = source[source_start : source_start + 1] * length
        else:
            row = source[source_start : source_start + length * source_stride : source_stride]
        target[target_start : target_start + length * target_stride : target_stride] = row


def _as_loaded(data: bytes, tensor: Tensor) -> bytes:
    """Apply what the loader would: byte order, then the conjugate and negative bits."""
    data = swapped(data, tensor.swap)
    size = tensor.item_size
    if tensor.dtype == "complex64":
        # It is two floats. Negating flips both, and conjugating flips the second.
        if tensor.negative:
            data = _flip_signs(data, sign_byte=3, size=size)
        if tensor.negative != tensor.conjugate:
            data = _flip_signs(data, sign_byte=7, size=size)
        return data
    if not tensor.negative:
        return data
    if "int" in tensor.dtype:
        code = _TYPE_CODES[size]
        modulus = 1 << (8 * size)
        return array(code, (-number % modulus for number in array(code, data))).tobytes()
    return _flip_signs(data, sign_byte=size - 1, size=size)


def _flip_signs(data: bytes, *, sign_byte: int, size: int) -> bytes:
    """Negate floats, given which byte of each element has the sign."""
    flipped = bytearray(data)
    flipped[sign_byte::size] = flipped[sign_byte::size].translate(_FLIP_SIGN)
    return bytes(flipped)
