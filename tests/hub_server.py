"""A model hub on loopback, with as much of the protocol as checking and the `hf` command use."""

import base64
import hashlib
import json
import re
import threading
import time
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from urllib.parse import parse_qs, quote, unquote, urlsplit

PAGE_SIZE = 50
IN_LFS = (".bin", ".pt", ".pth", ".pkl", ".safetensors", ".png")
REPOSITORY = r"(?P<name>(datasets/|spaces/)?[^/]+/[^/]+)"
API = r"/api/(models/)?" + REPOSITORY


class Hub(ThreadingHTTPServer):
    """Large files are served from another origin, as the real hub's are."""

    request_queue_size = 64

    def __init__(self):
        super().__init__(("127.0.0.1", 0), Handler)
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.store_url = f"http://localhost:{self.server_port}"
        self.revisions = {}  # the commit, by repository and by branch or commit
        self.commits = {}  # the files of each: bytes, or a Path
        self.requests = []  # the path and the headers of each
        self.bytes_sent = 0
        self.token = None  # what every request must bring
        self.honours_range = True
        self.delay = 0
        self.busiest = self.busy = 0  # how many downloads ran at once
        self.faults = {}  # what to do instead, by a part of the path: a function of the handler
        self.lock = threading.Lock()
        threading.Thread(target=self.serve_forever, args=(0.01,), daemon=True).start()

    def commit(self, name, files, branch="main"):
        sha = hashlib.sha1(repr((name, len(self.commits))).encode()).hexdigest()
        self.commits[sha] = dict(files)
        self.revisions.setdefault(name, {}).update({branch: sha, sha: sha})
        return sha

    def files(self, name, branch="main"):
        return self.commits[self.revisions[name][branch]]

    def __exit__(self, *_):
        self.shutdown()
        self.server_close()

    def handle_error(self, request, client_address):
        """Clients hang up in the middle of a file on purpose."""


def size_of(content):
    return content.stat().st_size if isinstance(content, Path) else len(content)


def digest(content):
    """The SHA-256, except of a file on disk, which may be too large to hash for each request."""
    return hashlib.sha256(bytes(content)).hexdigest()


def pieces(content, start, stop):
    if not isinstance(content, Path):
        yield from (content[at : min(at + (1 << 16), stop)] for at in range(start, stop, 1 << 16))
        return
    with content.open("rb") as file:
        file.seek(start)
        yield from (file.read(min(1 << 20, stop - at)) for at in range(start, stop, 1 << 20))


class Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def log_message(self, *_):
        pass

    def answer(self, status, body=b"", headers=()):
        if not isinstance(body, bytes):
            body = json.dumps(body).encode()
        self.send(status, [body], {"Content-Length": len(body), **dict(headers)})

    def send(self, status, body, headers):
        self.send_response(status)
        for name, value in headers.items():
            self.send_header(name, str(value))
        self.end_headers()
        for piece in body if self.command != "HEAD" else ():
            with self.server.lock:
                self.server.bytes_sent += len(piece)
            self.wfile.write(piece)

    def refuse(self, status, code):
        self.answer(status, {"error": code}, {"X-Error-Code": code})

    def route(self):
        hub, url = self.server, urlsplit(self.path)
        hub.requests.append((url.path, self.headers))
        self.query = parse_qs(url.query)
        self.body = self.rfile.read(int(self.headers["Content-Length"] or 0))
        time.sleep(hub.delay)
        for part, fault in hub.faults.items():
            if part in url.path:
                return fault(self)
        if stored := re.fullmatch("/store/(\\w+)/(.+)", url.path):
            return self.content(hub.commits[stored[1]][unquote(stored[2])], {})
        if hub.token and self.headers["Authorization"] != f"Bearer {hub.token}":
            return self.refuse(401, "RepoNotFound")
        if url.path == "/api/repos/create":
            asked = json.loads(self.body)
            kind = f"{asked['type']}s/" if asked.get("type", "model") != "model" else ""
            address = f"{hub.url}/{kind}{asked['organization']}/{asked['name']}"
            return self.answer(409, {"url": address})
        routes = {
            API + "(/revision/(?P<revision>[^/]+))?": self.info,
            API + "/tree/(?P<revision>[^/]+)(/(?P<path>.+))?": self.tree,
            API + "/preupload/(?P<revision>[^/]+)": self.preupload,
            API + "/commit/(?P<revision>[^/]+)": self.new_commit,
            "/" + REPOSITORY + "/resolve/(?P<revision>[^/]+)/(?P<path>.+)": self.resolve,
        }
        for pattern, serve in routes.items():
            if match := re.fullmatch(pattern, url.path):
                self.name, self.revision = match["name"], unquote(match["revision"] or "main")
                if self.name not in hub.revisions:
                    return self.refuse(401, "RepoNotFound")
                if self.revision not in hub.revisions[self.name]:
                    return self.refuse(404, "RevisionNotFound")
                self.sha = hub.revisions[self.name][self.revision]
                return serve(hub.commits[self.sha], unquote(match.groupdict().get("path") or ""))
        return self.answer(404)

    do_GET = do_HEAD = do_POST = route

    def info(self, files, path):
        siblings = [{"rfilename": each} for each in files]
        self.answer(200, {"id": self.name, "sha": self.sha, "siblings": siblings})

    def tree(self, files, path):
        prefix = path + "/" if path else ""
        is_recursive = self.query.get("recursive", [""])[0].lower() == "true"
        entries = {}
        for name, content in files.items():
            folder, slash, _ = name.removeprefix(prefix).partition("/")
            if name.startswith(prefix) and slash:
                entries[prefix + folder] = {"type": "directory", "oid": "0" * 40}
            if name.startswith(prefix) and (is_recursive or not slash):
                entries[name] = {"type": "file", "oid": "0" * 40, "size": size_of(content)}
                if name.endswith(IN_LFS):
                    lfs = {"oid": digest(content), "size": size_of(content), "pointerSize": 130}
                    entries[name]["lfs"] = lfs
        if path and not entries:
            return self.refuse(404, "EntryNotFound")
        start = int(self.query.get("cursor", [0])[0])
        headers = {}
        if start + PAGE_SIZE < len(entries):
            following = f"{urlsplit(self.path).path}?recursive={is_recursive}"
            following += f"&cursor={start + PAGE_SIZE}"
            headers["Link"] = f'<{self.server.url}{following}>; rel="next"'
        listed = [{"path": name, **entry} for name, entry in entries.items()]
        return self.answer(200, listed[start : start + PAGE_SIZE], headers)

    def resolve(self, files, path):
        if path not in files:
            return self.refuse(404, "EntryNotFound")
        headers = {"X-Repo-Commit": self.sha, "ETag": digest(files[path])}
        if not path.endswith(IN_LFS):
            return self.content(files[path], headers)
        headers["X-Linked-Etag"] = headers["ETag"]
        headers["X-Linked-Size"] = size_of(files[path])
        headers["Location"] = f"{self.server.store_url}/store/{self.sha}/{quote(path)}"
        return self.answer(302, headers=headers)

    def content(self, content, headers):
        hub, size = self.server, size_of(content)
        status, start, stop = 200, 0, size
        span = re.fullmatch(r"bytes=(\d+)-(\d+)", self.headers["Range"] or "")
        if span and hub.honours_range:
            status, start, stop = 206, int(span[1]), min(int(span[2]) + 1, size)
            headers["Content-Range"] = f"bytes {start}-{stop - 1}/{size}"
        with hub.lock:
            hub.busy += 1
            hub.busiest = max(hub.busiest, hub.busy)
        try:
            time.sleep(hub.delay)
            headers["Content-Length"] = stop - start
            self.send(status, pieces(content, start, stop), headers)
        finally:
            with hub.lock:
                hub.busy -= 1

    def preupload(self, files, path):
        asked = json.loads(self.body)["files"]
        modes = [{**each, "uploadMode": "regular", "shouldIgnore": False} for each in asked]
        self.answer(200, {"files": modes})

    def new_commit(self, files, path):
        files = dict(files)
        for line in map(json.loads, self.body.splitlines()):
            if line["key"] == "file":
                files[line["value"]["path"]] = base64.b64decode(line["value"]["content"])
            if line["key"] == "deletedFile":
                del files[line["value"]["path"]]
        sha = self.server.commit(self.name, files, self.revision)
        address = f"{self.server.url}/{self.name}/commit/{sha}"
        self.answer(200, {"commitUrl": address, "commitOid": sha})
