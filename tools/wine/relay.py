"""A git.exe for Wine that runs this machine's git, since Wine's pipes do not reach Linux programs.

`call_git` runs under Wine. It sends its arguments and input over loopback to `serving`, which
starts git and sends back its output. Paths are translated on the way, as `Z:/tmp/x` and `/tmp/x`.
"""

import contextlib
import json
import os
import re
import socket
import socketserver
import struct
import subprocess
import sys
import threading
from collections.abc import Iterator
from typing import Any

PORT = "RELAY_PORT"
SECRET = "RELAY_SECRET"  # keeps this machine's other users from running git as you

_FRAME = struct.Struct("!BI")  # a file descriptor and a length, or 0 and the exit code


def to_windows(text: str) -> str:
    return re.sub(r"(?m)^/", "Z:/", text)


def to_linux(text: str) -> str:
    def translate(path: re.Match[str]) -> str:
        return path[0][2:].replace("\\", "/")

    return re.sub(r"(?<!\w)[Zz]:[\\/].*", translate, text)


def call_git() -> int:
    settings = {name: value for name, value in os.environ.items() if name.startswith("GIT_")}
    request = [os.environ[SECRET], os.getcwd(), sys.argv[1:], settings]
    connection = socket.create_connection(("127.0.0.1", int(os.environ[PORT])))
    connection.sendall(json.dumps(request).encode() + b"\n")

    def send_input() -> None:
        with contextlib.suppress(OSError):
            while data := os.read(0, 1 << 16):
                connection.sendall(data)
            connection.shutdown(socket.SHUT_WR)

    threading.Thread(target=send_input, daemon=True).start()
    replies = connection.makefile("rb")
    while True:
        descriptor, number = _FRAME.unpack(replies.read(_FRAME.size))
        if not descriptor:
            os._exit(number)
        stream = sys.stdout if descriptor == 1 else sys.stderr
        stream.buffer.write(replies.read(number))
        stream.flush()


class _RunGit(socketserver.StreamRequestHandler):
    rbufsize = 0  # what follows the request is git's input

    def handle(self) -> None:
        with contextlib.suppress(ConnectionError):  # The caller may end git before it is done.
            self._run_git()

    def _run_git(self) -> None:
        secret, folder, arguments, settings = json.loads(self.rfile.readline())
        if secret != os.environ[SECRET]:
            return
        settings = {name: to_linux(value) for name, value in settings.items()}
        git = subprocess.Popen(
            ["git", *map(to_linux, arguments)],
            cwd=to_linux(folder),
            env=os.environ | settings,
            stdin=self.connection,
            stdout=subprocess.PIPE,
            stderr=subprocess.PIPE,
        )
        output: Any = git.stdout
        while data := output.read1():
            if "rev-parse" in arguments:
                data = os.fsencode(to_windows(os.fsdecode(data)))
            self.wfile.write(_FRAME.pack(1, len(data)) + data)
        _, errors = git.communicate()
        self.wfile.write(_FRAME.pack(2, len(errors)) + errors)
        self.wfile.write(_FRAME.pack(0, git.returncode % 256))


@contextlib.contextmanager
def serving() -> Iterator[int]:
    """Run git for `call_git`, and yield the port to give it."""
    with socketserver.ThreadingTCPServer(("127.0.0.1", 0), _RunGit) as server:
        threading.Thread(target=server.serve_forever).start()
        try:
            yield server.server_address[1]
        finally:
            server.shutdown()
