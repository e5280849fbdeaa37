"""Run tests with conda-forge's Windows Python under Wine.

    python tools/wine FOLDER [PYTEST ARGUMENTS]

It needs `wine` and `micromamba`, and sets everything up in FOLDER. Without arguments it runs
tests/windows. The git is this machine's own, reached through `relay.py`.
"""

import os
import secrets
import shutil
import subprocess
import sys
from pathlib import Path

import relay

ROOT = Path(__file__).resolve().parents[2]
PYTHON = "3.11"  # Later ones call functions that Wine 8 lacks.
TEST_TOOLS = ["pytest", "pytest-xdist", "distlib"]
# pip reads markers such as `sys_platform` for this machine, also when it downloads for another.
ONLY_ON_WINDOWS = ["colorama", "tzdata"]
MAKE_GIT_EXE = (
    "import sysconfig; from distlib.scripts import ScriptMaker;"
    "ScriptMaker(None, sysconfig.get_path('scripts')).make('git = relay:call_git')"
)


def run(*command: str | Path) -> str:
    """Return what a command printed, or exit with that if it failed."""
    # Python under Wine fails to start if its output is a file, so it gets a pipe.
    pipes = {"stdin": subprocess.DEVNULL, "stdout": subprocess.PIPE, "stderr": subprocess.STDOUT}
    done = subprocess.run(command, cwd=ROOT, text=True, errors="replace", **pipes)
    if done.returncode:
        sys.exit(done.stdout)
    return done.stdout


def install(folder: Path) -> Path:
    """Install this work tree for Windows, and return the python.exe."""
    prefix = folder / "python"
    python = prefix / "python.exe"
    wheels = folder / "wheels"
    pip = [sys.executable, "-m", "pip"]
    run(*pip, "wheel", "--no-deps", "--wheel-dir", wheels, ROOT)
    wheel = max(wheels.glob("picklegate-*.whl"), key=os.path.getmtime)
    for_windows = ["--platform", "win_amd64", "--python-version", PYTHON, "--only-binary", ":all:"]
    run(*pip, "download", *for_windows, "--dest", wheels, wheel, *TEST_TOOLS, *ONLY_ON_WINDOWS)
    if not python.exists():
        channel = ["--channel", "conda-forge", "--platform", "win-64"]
        run("micromamba", "create", "--yes", "--prefix", prefix, *channel, f"python={PYTHON}")
        # micromamba puts pip where Linux would, and Wine would take `lib` for `Lib`.
        shutil.rmtree(prefix / "lib")
    run("wine", python, "-m", "ensurepip")
    install_there = ["wine", python, "-m", "pip", "install", "--no-index"]
    ours = relay.to_windows(str(wheel))
    run(*install_there, "--find-links", relay.to_windows(str(wheels)), ours, *TEST_TOOLS)
    run(*install_there, "--force-reinstall", "--no-deps", ours)
    shutil.copy(relay.__file__, prefix / "Lib" / "site-packages")
    run("wine", python, "-c", MAKE_GIT_EXE)
    return python


def main() -> None:
    if len(sys.argv) < 2:
        sys.exit(__doc__)
    folder = Path(sys.argv[1]).resolve()
    folder.mkdir(parents=True, exist_ok=True)
    os.environ["WINEPREFIX"] = str(folder / "wine")
    os.environ["WINEDEBUG"] = "-all"
    os.environ["WINEDLLOVERRIDES"] = "mscoree=;mshtml="  # or Wine would offer to download them
    os.environ["LC_ALL"] = "C.UTF-8"
    os.environ[relay.SECRET] = secrets.token_hex()
    python = install(folder)

    arguments = sys.argv[2:] or ["tests/windows"]
    # Only drive Z: is this machine's file system as git sees it.
    temporary = relay.to_windows(str(folder / "tests"))
    with relay.serving() as port:
        os.environ[relay.PORT] = str(port)
        print(run("wine", python, "-m", "pytest", "-q", "--basetemp", temporary, *arguments))


main()
