"""Write safetensors and JSON, and put a conversion's files in place: all of them or none."""

import contextlib
import json
import os
import signal
import threading
from collections.abc import Callable, Iterator, Mapping
from typing import IO

from picklegate.convert.read.tensors import DTYPES, Tensor
from picklegate.convert.safetensors import pair
from picklegate.convert.safetensors.strided import pieces

OnBytes = Callable[[int], object]
Writer = Callable[[IO[bytes], OnBytes], object]


def json_writer(document: object) -> Writer:
    def write(file: IO[bytes], on_bytes: OnBytes) -> None:
        file.writelines(pair.encode(document, indent=2))
        file.write(b"\n")

    return write


def safetensors_writer(tensors: Mapping[str, Tensor], metadata: Mapping[str, str]) -> Writer:
    def write(file: IO[bytes], on_bytes: OnBytes) -> None:
        # Entry by entry: as objects, a long header takes ten times the memory.
        encode = json.JSONEncoder(separators=(",", ":")).encode
        encoded = bytearray(f'{{"__metadata__":{encode(metadata)}'.encode())
        starts, end = {}, 0
        # The widest elements come first, so that each tensor is aligned without gaps.
        for key in sorted(tensors, key=lambda key: -tensors[key].item_size):
            tensor = tensors[key]
            dtype, shape = DTYPES[tensor.dtype][0], list(tensor.shape)
            if dtype == "F4":  # torch counts pairs of these, safetensors single values
                shape = [*shape[:-1], 2 * (shape[-1] if shape else 1)]
            starts[key], end = end, end + tensor.byte_count
            entry = {"dtype": dtype, "shape": shape, "data_offsets": [starts[key], end]}
            encoded += f",{encode(key)}:{encode(entry)}".encode()
        encoded += b"}"
        encoded += b" " * (-len(encoded) % 8)
        file.write(len(encoded).to_bytes(8, "little"))
        file.write(encoded)
        for key, tensor in tensors.items():
            with tensor.data.open() as blob:
                for offset, piece in pieces(tensor, blob):
                    file.seek(8 + len(encoded) + starts[key] + offset)
                    on_bytes(file.write(piece))

    return write


@contextlib.contextmanager
def signals_as_interrupts() -> Iterator[None]:
    """Being terminated, or losing the terminal, then cleans up as Ctrl-C does."""
    with contextlib.ExitStack() as restore:
        is_main = threading.current_thread() is threading.main_thread()
        for name in ("SIGTERM", "SIGHUP") if is_main else ():
            number = getattr(signal, name, None)
            if number and signal.getsignal(number) == signal.SIG_DFL:  # `nohup` ignores SIGHUP
                signal.signal(number, signal.default_int_handler)
                restore.callback(signal.signal, number, signal.SIG_DFL)
        yield


def write_all(
    writers: Mapping[str, Writer], on_bytes: OnBytes, before_renaming: Callable[[], object]
) -> None:
    """Write beside each target, then rename. On any failure, put back what was there."""
    suffix = os.urandom(4).hex()
    drafts = {path: f"{path}.{suffix}.tmp" for path in writers}
    backups = {path: f"{path}.{suffix}.old" for path in writers if os.path.lexists(path)}
    touched: list[str] = []
    try:
        for path, write in writers.items():
            with open(drafts[path], "xb") as file:
                write(file, on_bytes)
                file.flush()
                os.fsync(file.fileno())
        before_renaming()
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
