"""Have real libraries write fresh files, and check each library's files on its preset alone.

    pip install -e . -r tests/interop/libraries/requirements.txt
    python tests/interop/libraries [--keep FOLDER] [PRESET...]

The libraries weigh gigabytes, so this is not part of CI.
"""

import argparse
import json
import multiprocessing
import os
import socket
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import NoReturn

from writers import NEEDS_ENTRIES, WRITERS

OFFLINE = {
    "YOLO_OFFLINE": "true",
    "YOLO_AUTOINSTALL": "false",
    "HF_HUB_OFFLINE": "1",
    "HF_HUB_DISABLE_TELEMETRY": "1",
    "LANGSMITH_TRACING": "false",
    "DO_NOT_TRACK": "1",
}


def refuse(*_: object, **__: object) -> NoReturn:
    raise OSError("the libraries get no network here")


def write(preset: str, folder: Path) -> None:
    """Runs in a process of its own, since some libraries patch others on import."""
    socket.getaddrinfo = socket.socket.connect = refuse
    with tempfile.TemporaryDirectory() as scratch, open(f"{folder}.log", "w") as log:
        for stream in (1, 2):
            os.dup2(log.fileno(), stream)
        os.environ.update(OFFLINE, YOLO_CONFIG_DIR=scratch)
        os.chdir(scratch)
        WRITERS[preset](folder)


def problems_in(preset: str, folder: Path) -> list[str]:
    (folder / ".picklegate.yaml").write_text(f"presets: [{preset}]\n")
    command = [sys.executable, "-m", "picklegate", "check", "--format", "json", "."]
    report = json.loads(subprocess.run(command, cwd=folder, capture_output=True).stdout)
    problems = [] if any(file["globals"] for file in report["files"]) else ["no pickle was written"]
    expected = NEEDS_ENTRIES.get(preset, set())
    for file in report["files"]:
        found = {finding["global"]: finding["message"] for finding in file["findings"]}
        problems += [f"{file['path']}: {found[name]}" for name in found if name not in expected]
    return problems


def run(presets: list[str], root: Path) -> bool:
    passed = 0
    for preset in presets:
        folder = root / preset
        folder.mkdir(parents=True, exist_ok=True)
        writer = multiprocessing.Process(target=write, args=(preset, folder))
        writer.start()
        writer.join()
        if writer.exitcode:
            problems = Path(f"{folder}.log").read_text().splitlines()[-5:] or ["the writer died"]
        else:
            problems = problems_in(preset, folder)
        entries = ", ".join(sorted(NEEDS_ENTRIES.get(preset, ())))
        verdict = "FAILED" if problems else f"ok, but for {entries}" if entries else "ok"
        print(f"{preset}: {verdict}", *problems, sep="\n    ", flush=True)
        passed += not problems
    print(f"{passed} passed, {len(presets) - passed} failed")
    return passed == len(presets)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description="Check fresh files from real libraries.")
    parser.add_argument("presets", nargs="*", metavar="PRESET", default=list(WRITERS))
    parser.add_argument("--keep", type=Path, metavar="FOLDER", help="leave the files here")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as temporary:
        sys.exit(not run(options.presets, (options.keep or Path(temporary)).resolve()))
