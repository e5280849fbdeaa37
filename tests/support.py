"""Inert test files, and ways to drive the command and git. No pickle here is ever loaded."""

import contextlib
import io
import json
import os
import pickle
import shutil
import subprocess
import sys
import tarfile
import warnings
import zipfile
from pathlib import Path
from typing import NamedTuple

import pytest

from picklegate.cli import main
from picklegate.core.blobs import BytesBlob
from picklegate.core.formats.contents import read_contents

ROOT = Path(__file__).parent.parent
WRITTEN = ROOT / "tests" / "data" / "written" / "files"
GUARDS = ROOT / "tests" / "data" / "guards" / "files"
COMMAND = [sys.executable, "-m", "picklegate"]
CANARY = "canary_pkg.touch"

posix_only = pytest.mark.skipif(os.name == "nt", reason="needs POSIX file names, links or a shell")
needs_lfs = pytest.mark.skipif(
    not shutil.which("git-lfs") and not os.environ.get("CI"), reason="git-lfs is not installed"
)


def manifest(folder):
    return json.loads((folder.parent / "manifest.json").read_text(encoding="utf-8"))


def sample(path):
    return (WRITTEN / path).read_bytes()


def text(value):
    data = value.encode("utf-8", "surrogatepass")
    return b"X" + len(data).to_bytes(4, "little") + data


def binary(data):
    return b"B" + len(data).to_bytes(4, "little") + data


def ref(dotted, name=None):
    """Opcodes that push a global."""
    module, name = (dotted, name) if name else dotted.rsplit(".", 1)
    return text(module) + text(name) + b"\x93"


def call(callee, *arguments):
    callee = ref(callee) if isinstance(callee, str) else callee
    return callee + b"(" + b"".join(arguments) + b"tR"


def bare(dotted):
    return ref(dotted) + b")\x81"


def pickled(*opcodes):
    return b"\x80\x04" + b"".join(opcodes) + b"."


def naming(*names):
    """A pickle that makes a bare instance of each name."""
    return pickled(b"(", *map(bare, names), b"t")


BAD = pickled(call("os.system", text("true")))
GUARD = pickled(call(CANARY))
GOOD = pickle.dumps({"epoch": 3}, 4)


def zipped(members, method=zipfile.ZIP_STORED):
    buffer = io.BytesIO()
    with zipfile.ZipFile(buffer, "w", method) as archive, warnings.catch_warnings():
        warnings.simplefilter("ignore")  # about a name that occurs twice
        for name, data in members.items() if isinstance(members, dict) else members:
            # A member with a plain name would get the time, and the same input other bytes.
            member = zipfile.ZipInfo(name) if isinstance(name, str) else name
            archive.writestr(member, data, method if isinstance(name, str) else None)
    return buffer.getvalue()


def tarred(members, **options):
    buffer = io.BytesIO()
    with tarfile.open(fileobj=buffer, mode="w", **options) as archive:
        for name, data in members.items():
            member = tarfile.TarInfo(name)
            member.size = len(data)
            archive.addfile(member, io.BytesIO(data))
    return buffer.getvalue()


def torch_zip(data_pkl, storages=()):
    members = {f"archive/data/{number}": data for number, data in enumerate(storages)}
    return zipped({"archive/data.pkl": data_pkl, **members, "archive/version": b"3\n"})


def read(data, **options):
    return read_contents(BytesBlob(data), **options)


def names_in(data, **options):
    return {sighting.dotted for sighting in read(data, **options).sightings}


def problems_in(data, **options):
    return [problem.detail for problem in read(data, **options).problems]


class Outcome(NamedTuple):
    code: int
    out: str
    err: str

    @property
    def json(self):
        return json.loads(self.out)

    @property
    def files(self):
        return {file["path"]: file for file in self.json["files"]}

    @property
    def findings(self):
        return [finding for file in self.json["files"] for finding in file["findings"]]

    @property
    def verdicts(self):
        return {(finding["rule"], finding["global"]) for finding in self.findings}

    @property
    def failed(self):
        return sorted(path for path, file in self.files.items() if file["status"] == "fail")


def picklegate(*arguments, names_policy=True):
    """Run a command. Outside a repository this names the test's policy, as its owner must."""
    arguments = list(map(str, arguments))
    if names_policy and _has_unnamed_policy(arguments):
        arguments[1:1] = ["--policy", ".picklegate.yaml"]
    out, err = io.StringIO(), io.StringIO()
    with contextlib.redirect_stdout(out), contextlib.redirect_stderr(err):
        code = main(arguments)
    return Outcome(code, out.getvalue(), err.getvalue())


def _has_unnamed_policy(arguments):
    if not arguments or arguments[0] not in ("check", "hook", "inspect", "convert", "fix", "prune"):
        return False
    if {"--policy", "--no-policy", "--policy-ref"}.intersection(arguments):
        return False
    is_in_git = any((each / ".git").exists() for each in (Path.cwd(), *Path.cwd().parents))
    return not is_in_git and os.path.lexists(".picklegate.yaml")


def check(*arguments):
    return picklegate("check", "--format", "json", *arguments)


def run(*command, cwd=None, env=None, **options):
    done = subprocess.run(
        list(map(str, command)),
        cwd=cwd,
        env={**os.environ, **(env or {})},
        capture_output=True,
        encoding="utf-8",
        errors="replace",
        **options,
    )
    return Outcome(done.returncode, done.stdout, done.stderr)


def shell(line, **options):
    program = ["pwsh", "-NoProfile", "-Command"] if os.name == "nt" else ["sh", "-c"]
    return run(*program, line, **options)


def write(path, content):
    path = Path(path)
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(content.encode() if isinstance(content, str) else content)


def policy(content):
    write(".picklegate.yaml", content)


def follow(lines):
    """Run the lines that a report prints for a repository on the Hub."""
    quiet = {f"HF_HUB_DISABLE_{each}": "1" for each in ("TELEMETRY", "UPDATE_CHECK", "XET")}
    for line in lines:
        outcome = shell(line, env=quiet)
        assert outcome.code == 0, (line, outcome)


def printed_commands(report):
    lines = map(str.strip, report.splitlines())
    return [line for line in lines if line.startswith(("hf ", "picklegate convert"))]


def git(*arguments, cwd=None):
    outcome = run("git", *arguments, cwd=cwd)
    assert outcome.code == 0, outcome.out + outcome.err
    return outcome.out.strip()


def stage(files):
    for path, content in files.items():
        write(path, content)
    git("--literal-pathspecs", "add", "--", *files)


def commit(files=None):
    if files:
        stage(files)
    git("commit", "--no-verify", "--allow-empty", "-qm", "change")
    return git("rev-parse", "HEAD")


def paste(report):
    """Follow a text report's instructions for editing the policy by hand."""
    block = report.split("by hand:\n\n")[1].split("\n\n")[0]
    file = Path(".picklegate.yaml")
    lines = file.read_text(encoding="utf-8").splitlines() if file.exists() else []
    for part in block.split("# ")[1:]:
        where, *new = part.splitlines()
        numbers = [int(word) for word in where.split() if word.isdigit()]
        if where.startswith("under"):
            lines[numbers[0] : numbers[0]] = new
        elif numbers:
            lines[numbers[0] - 1 : numbers[-1]] = new
        else:
            lines = lines + new if where.startswith("at the end") else new
    policy("\n".join(lines) + "\n")
