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
