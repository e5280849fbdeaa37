"""Write the content of a safetensors file, and of its JSON.

A safetensors file is the length of its header in 8 bytes, the header as JSON, and then each
tensor's data, without gaps.
"""

import json
from collections.abc import Callable, Mapping
from typing import IO

from picklegate.convert.read.tensors import DTYPES, Tensor
from picklegate.convert.safetensors import pair
from picklegate.convert.safetensors.strided import pieces

OnBytes = Callable[[int], object]  # is told of each stretch of tensor data that was written
Writer = Callable[[IO[bytes], OnBytes], object]  # fills an open file


def json_writer(document: object) -> Writer:
    def write(file: IO[bytes], on_bytes: OnBytes) -> None:
        file.writelines(pair.encode(document, indent=2))
        file.write(b"\n")

    return write


def safetensors_writer(tensors: Mapping[str, Tensor], metadata: Mapping[str, str]) -> Writer:
    def write(file: IO[bytes], on_bytes: OnBytes) -> None:
        starts = _lay_out(tensors)
        header = _header(tensors, starts, metadata)
        file.write(len(header).to_bytes(8, "little"))
        file.write(header)
        data_start = file.tell()
        for key, tensor in tensors.items():
            with tensor.data.open() as blob:
                for offset, piece in pieces(tensor, blob):
                    file.seek(data_start + starts[key] + offset)
                    on_bytes(file.write(piece))

    return write


def _lay_out(tensors: Mapping[str, Tensor]) -> dict[str, int]:
    """Where each tensor's data starts. The widest go first, so all are aligned without gaps."""
    starts = {}
    end = 0
    for key in sorted(tensors, key=lambda key: -tensors[key].item_size):
        starts[key] = end
        end += tensors[key].byte_count
    return starts


def _header(
    tensors: Mapping[str, Tensor], starts: Mapping[str, int], metadata: Mapping[str, str]
) -> bytearray:
    """The entries are in the checkpoint's order, which `picklegate.load` reads back from here."""
    # Each is encoded on its own. As one object, a long header takes ten times the memory.
    encode = json.JSONEncoder(separators=(",", ":")).encode
    header = bytearray(f'{{"__metadata__":{encode(metadata)}'.encode())
    for key, tensor in tensors.items():
        header += f",{encode(key)}:{encode(_entry(tensor, starts[key]))}".encode()
    header += b"}"
    return header.ljust(len(header) + -len(header) % 8)  # The data starts aligned.


def _entry(tensor: Tensor, start: int) -> dict[str, object]:
    dtype, _ = DTYPES[tensor.dtype]
    shape = list(tensor.shape)
    if dtype == "F4":  # torch counts pairs of these, and safetensors single values.
        shape = shape or [1]
        shape[-1] *= 2
    return {"dtype": dtype, "shape": shape, "data_offsets": [start, start + tensor.byte_count]}
