"""A Git LFS server on loopback, which can be told to misbehave."""

import hashlib
import json
import re
import subprocess
import threading
import time
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

MEDIA_TYPE = "application/vnd.git-lfs+json"


class Server(ThreadingHTTPServer):
    def __init__(self, tls=None):
        super().__init__(("127.0.0.1", 0), Handler)
        if tls:
            self.socket = tls.wrap_socket(self.socket, server_side=True)
        self.url = f"http{'s' if tls else ''}://127.0.0.1:{self.server_port}"
        self.objects = {}
        self.requests = []  # method and Authorization header of each
        self.bytes_sent = self.connections = 0
        self.honours_range = True
        self.authorization = None  # what the batch API requires
        self.needed_headers = {}  # what every request requires
        self.only_git_lfs = False
        self.errors = {}  # by object
        self.pace = (1 << 16, 0)  # an object's bytes at a time, and the pause after them
        self.is_downloading = threading.Event()
        self.failures = []  # status and headers of the next answers
        self.download_failure = None  # status and headers of every download's answer
        self.redirect_to = None
        self.page = None  # every download's answer, with status 200 and no length
        self.git_folder = None  # a repository to serve as well
        threading.Thread(target=self.serve_forever, args=(0.01,), daemon=True).start()

    def add(self, content, served=None):
        """Returns the content's pointer."""
        oid = hashlib.sha256(content).hexdigest()
        self.objects[oid] = content if served is None else served
        return (
            f"version https://git-lfs.github.com/spec/v1\noid sha256:{oid}\nsize {len(content)}\n"
        )

    def __exit__(self, *_):
        self.shutdown()
        self.server_close()

    def handle_error(self, request, client_address):
        """Clients hang up in the middle of an object on purpose."""


class Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def setup(self):
        super().setup()
        self.server.connections += 1

    def is_shut_out(self):
        return any(self.headers[name] != each for name, each in self.server.needed_headers.items())

    def log_message(self, *_):
        pass

    def answer(self, status, body=b"", headers=()):
        self.send_response(status)
        for name, value in {"Content-Length": len(body), **dict(headers)}.items():
            self.send_header(name, str(value))
        self.end_headers()
        step, pause = self.server.pace if self.command == "GET" else (1 << 16, 0)
        for start in range(0, len(body), step):
            self.wfile.write(body[start : start + step])
            self.server.bytes_sent += len(body[start : start + step])
            time.sleep(pause)

    def fail(self, status, headers):
        body = b'{"message": "over the quota"}'
        self.answer(status, body, {"Content-Type": MEDIA_TYPE, **headers})

    def serve_git(self):
        server, given = self.server, self.headers["Authorization"]
        server.requests.append(("git", given))
        request = self.rfile.read(int(self.headers["Content-Length"] or 0))
        if server.authorization not in (None, given):
            return self.answer(401, headers={"WWW-Authenticate": 'Basic realm="git"'})
        first = ["--advertise-refs"] if self.command == "GET" else []
        command = ["git", "upload-pack", "--stateless-rpc", *first, server.git_folder]
        body = subprocess.run(command, input=request, capture_output=True).stdout
        kind = f"application/x-git-upload-pack-{'advertisement' if first else 'result'}"
        start = b"001e# service=git-upload-pack\n0000" if first else b""
        return self.answer(200, start + body, {"Content-Type": kind})

    def do_POST(self):
        if self.path.endswith("git-upload-pack"):
            return self.serve_git()
        server, given = self.server, self.headers["Authorization"]
        server.requests.append(("POST", given))
        wanted = json.loads(self.rfile.read(int(self.headers["Content-Length"])))["objects"]
        if server.failures:
            return self.fail(*server.failures.pop(0))
        is_shut_out = server.only_git_lfs and "picklegate" in self.headers["User-Agent"]
        if is_shut_out or self.is_shut_out() or server.authorization not in (None, given):
            return self.answer(
                401, json.dumps({"message": f"bad {given}"}).encode(), {"Content-Type": MEDIA_TYPE}
            )
        for each in wanted:
            if each["oid"] in server.objects:
                each["actions"] = {"download": {"href": f"{server.url}/{each['oid']}"}}
            else:
                each["error"] = server.errors.get(each["oid"], {"code": 404, "message": "absent"})
        body = json.dumps({"objects": wanted}).encode()
        return self.answer(200, body, {"Content-Type": MEDIA_TYPE})

    def do_GET(self):
        if self.path.endswith("git-upload-pack"):
            return self.serve_git()
        server = self.server
        server.requests.append(("GET", self.headers["Authorization"]))
        server.is_downloading.set()
        if self.is_shut_out():
            return self.answer(401)
        if server.redirect_to:
            return self.answer(302, headers={"Location": server.redirect_to + self.path})
        if server.download_failure:
            return self.fail(*server.download_failure)
        if server.page:
            self.send_response(200)
            self.send_header("Connection", "close")
            self.end_headers()
            return self.wfile.write(server.page)
        content = server.objects[self.path.rpartition("/")[2]]
        wanted = re.fullmatch(r"bytes=(\d+)-(\d+)", self.headers["Range"] or "")
        if not wanted or not server.honours_range:
            return self.answer(200, content)
        first, last = map(int, wanted.groups())
        span = {"Content-Range": f"bytes {first}-{last}/{len(content)}"}
        return self.answer(206, content[first : last + 1], span)
