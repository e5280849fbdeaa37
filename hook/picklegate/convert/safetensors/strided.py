"""Copy a strided view out as contiguous little-endian bytes, in bounded memory.

The view is cut into tiles that are compact both in the source and in the output. Array slices do
the element-by-element work, so Python loops once a row, not once an element.
"""

import itertools
import math
from array import array
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from picklegate.convert.read.tensors import Tensor
from picklegate.core.blobs import Blob

TILE_BYTES = 8 << 20

_SMALL_READ = 1 << 14
_TYPE_CODES = {1: "B", 2: "H", 4: "I", 8: "Q"}
_FLIP_SIGN = bytes(byte ^ 0x80 for byte in range(256))


class _Axis(NamedTuple):
    length: int
    source: int  # strides, in elements
    target: int


class _Box(NamedTuple):
    source: int  # of its first element
    target: int
    axes: tuple[_Axis, ...]

    @property
    def elements(self) -> int:
        return math.prod(axis.length for axis in self.axes)

    @property
    def source_span(self) -> int:
        return 1 + sum((axis.length - 1) * axis.source for axis in self.axes)

    def halves(self, axis: _Axis) -> Iterator["_Box"]:
        index, half = self.axes.index(axis), axis.length // 2
        for skipped, length in ((0, half), (half, axis.length - half)):
            axes = (*self.axes[:index], axis._replace(length=length), *self.axes[index + 1 :])
            yield _Box(
                self.source + skipped * axis.source, self.target + skipped * axis.target, axes
            )


def pieces(tensor: Tensor, blob: Blob) -> Iterator[tuple[int, memoryview]]:
    """Each stretch of the output, with its offset in bytes."""
    size = tensor.item_size
    if not tensor.byte_count:
        return
    for tile in _tiles(_Box(tensor.offset, 0, _axes(tensor)), TILE_BYTES // size):
        data = memoryview(_as_loaded(_gather(tile, blob, size), tensor))
        run, outer = 1, list(tile.axes)
        while outer and outer[-1].target == run:
            run *= outer.pop().length
        starts = _offsets(tile.target, [(axis.length, axis.target) for axis in outer])
        for number, start in enumerate(starts):
            yield start * size, data[number * run * size : (number + 1) * run * size]


def _axes(tensor: Tensor) -> tuple[_Axis, ...]:
    """The view's axes, with neighbours that follow on in the source merged into one."""
    axes: list[_Axis] = []
    target = 1
    for length, stride in zip(tensor.shape[::-1], tensor.strides[::-1], strict=True):
        if axes and stride == axes[-1].length * axes[-1].source:
            axes[-1] = axes[-1]._replace(length=axes[-1].length * length)
        elif length > 1:
            axes.append(_Axis(length, stride, target))
        target *= length
    return tuple(axes[::-1]) or (_Axis(1, 1, 1),)


def _tiles(box: _Box, most: int) -> Iterator[_Box]:
    if box.elements <= most:
        yield box
        return
    # Halve the axis that does least for the length of either the reads or the writes.
    splittable = (axis for axis in box.axes if axis.length > 1)
    axis = max(splittable, key=lambda a: a.length * min(a.source or a.target, a.target))
    for half in box.halves(axis):
        yield from _tiles(half, most)


def _dense_parts(box: _Box, size: int) -> Iterator[_Box]:
    """Cut a box into parts that can each be read in one go without much waste."""
    if box.source_span <= max(2 * box.elements, _SMALL_READ // size):
        yield box
        return
    for half in box.halves(max(box.axes, key=lambda axis: (axis.length - 1) * axis.source)):
        yield from _dense_parts(half, size)


def _gather(tile: _Box, blob: Blob, size: int) -> bytes:
    lengths = [axis.length for axis in tile.axes]
    axes = tuple(a._replace(target=math.prod(lengths[n + 1 :])) for n, a in enumerate(tile.axes))
    if all(axis.source == axis.target for axis in axes):
        return blob.read_exactly(tile.source * size, tile.elements * size)
    code = _TYPE_CODES[size]
    packed = array(code, [0]) * tile.elements
    for part in _dense_parts(_Box(tile.source, 0, axes), size):
        source = array(code, blob.read_exactly(part.source * size, part.source_span * size))
        *outer, (length, step, target_step) = sorted(part.axes)
        starts = _offsets(0, [(axis.length, axis.source) for axis in outer])
        targets = _offsets(part.target, [(axis.length, axis.target) for axis in outer])
        for start, target in zip(starts, targets, strict=True):
            row = (
                source[start : start + length * step : step]
                if step
                else source[start : start + 1] * length
            )
            packed[target : target + length * target_step : target_step] = row
    return packed.tobytes()


def _offsets(first: int, axes: Sequence[tuple[int, int]]) -> Iterator[int]:
    steps = ([index * stride for index in range(length)] for length, stride in axes)
    return (first + sum(each) for each in itertools.product(*steps))


def swapped(data: bytes, width: int) -> bytes:
    if width <= 1:
        return data
    units = array(_TYPE_CODES[width], data)
    units.byteswap()
    return units.tobytes()


def _as_loaded(data: bytes, tensor: Tensor) -> bytes | bytearray:
    """Apply what the loader would: byte order, then the conjugate and negative bits."""
    size = tensor.item_size
    data = swapped(data, tensor.swap)
    if not tensor.negative and not tensor.conjugate:
        return data
    if "int" in tensor.dtype:
        units, modulus = array(_TYPE_CODES[size], data), 1 << 8 * size
        return (
            array(units.typecode, (-n % modulus for n in units)).tobytes()
            if tensor.negative
            else data
        )
    signs = {size - 1: tensor.negative}
    if tensor.dtype == "complex64":
        signs = {3: tensor.negative, 7: tensor.negative != tensor.conjugate}
    flipped = bytearray(data)
    for index in (index for index, flip in signs.items() if flip):
        flipped[index::size] = flipped[index::size].translate(_FLIP_SIGN)
    return flipped
