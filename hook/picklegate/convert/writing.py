"""Write safetensors and JSON files, all of them or none."""

import contextlib
import json
import os
import secrets
from collections.abc import Callable, Mapping
from typing import IO

from picklegate.convert.strided import pieces
from picklegate.convert.tensors import DTYPES, Tensor

Writer = Callable[[IO[bytes]], object]


def json_writer(document: object) -> Writer:
    return lambda file: file.write(json.dumps(document, indent=2, allow_nan=False).encode() + b"\n")


def safetensors_writer(
    tensors: Mapping[str, Tensor], metadata: Mapping[str, str], on_bytes: Callable[[int], object]
) -> Writer:
    def write(file: IO[bytes]) -> None:
        header: dict[str, object] = {"__metadata__": metadata}
        starts, end = {}, 0
        # The widest elements come first, so that each tensor is aligned without gaps.
        for key, tensor in sorted(tensors.items(), key=lambda item: -item[1].item_size):
            dtype, shape = DTYPES[tensor.dtype][0], list(tensor.shape)
            if dtype == "F4":  # torch counts pairs of these, safetensors single values
                shape = [*shape[:-1], 2 * (shape[-1] if shape else 1)]
            starts[key], end = end, end + tensor.byte_count
            header[key] = {"dtype": dtype, "shape": shape, "data_offsets": [starts[key], end]}
        encoded = json.dumps(header, separators=(",", ":")).encode()
        encoded += b" " * (-len(encoded) % 8)
        file.write(len(encoded).to_bytes(8, "little") + encoded)
        for key, tensor in tensors.items():
            with tensor.data.open() as blob:
                for offset, piece in pieces(tensor, blob):
                    file.seek(8 + len(encoded) + starts[key] + offset)
                    on_bytes(file.write(piece))

    return write


def write_all(writers: Mapping[str, Writer]) -> None:
    """Write beside each target, then rename. On any failure, put back what was there."""
    suffix = secrets.token_hex(4)
    drafts = {path: f"{path}.{suffix}.tmp" for path in writers}
    backups = {path: f"{path}.{suffix}.old" for path in writers if os.path.lexists(path)}
    touched: list[str] = []
    try:
        for path, write in writers.items():
            with open(drafts[path], "xb") as file:
                write(file)
                file.flush()
                os.fsync(file.fileno())
        for path, draft in drafts.items():
            touched.append(path)
            if path in backups:
                os.replace(path, backups[path])
            os.replace(draft, path)
    except BaseException:
        for path in touched:
            with contextlib.suppress(FileNotFoundError):
                os.replace(backups[path], path) if path in backups else os.unlink(path)
        _remove(drafts)
        raise
    _remove(backups)


def _remove(files: Mapping[str, str]) -> None:
    for file in files.values():
        with contextlib.suppress(FileNotFoundError):
            os.unlink(file)
