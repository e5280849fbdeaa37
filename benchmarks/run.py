"""Time picklegate beside other scanners, as whole processes, and print a Markdown table.

usage: python benchmarks/run.py FOLDER [--runs N] [--only REGEX]

FOLDER takes about 7 GB: the workloads, and an environment each for picklegate, the peers and the
libraries that write the workloads. It is reused, except that picklegate is installed afresh.
"""

import argparse
import os
import re
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import NamedTuple

HERE = Path(__file__).resolve().parent
PEERS = ["picklescan==1.0.5", "hayward==1.4.1"]
WRITERS = ["torch==2.13.0", "numpy", "joblib", "scikit-learn", "pandas", "safetensors", "packaging"]
EVERYDAY = [
    "tfidf.joblib",
    "frame.pkl",
    "frame.pkl.gz",
    "frame.joblib",
    "tensors.pkl",
    "tensors.pkl.gz",
]
# What the tools print when they have not read their input.
NOT_READ = re.compile(
    r"could not parse [^:]* as pickle|could not be fully read|Scanned files: 0|ERROR|Traceback"
    r"|picklegate: 0 files"
)
READ_512 = """
import os
for folder, folders, names in os.walk("."):
    folders[:] = [name for name in folders if name != ".git"]
    for name in names:
        with open(os.path.join(folder, name), "rb") as file:
            file.read(512)
"""
UNPICKLE = "import pickle, sys; pickle.load(open(sys.argv[1], 'rb'))"
TORCH_CONVERT = """
import sys, torch, safetensors.torch
tensors = torch.load(sys.argv[1])
safetensors.torch.save_file({key: t.contiguous() for key, t in tensors.items()}, "out.safetensors")
"""


class Sample(NamedTuple):
    seconds: float
    megabytes: float


def environment(folder: Path, requirements: list[str], reinstall: bool = False) -> Path:
    if reinstall or not (folder / "ready").exists():
        subprocess.run([sys.executable, "-m", "venv", folder], check=True)
        subprocess.run([folder / "bin" / "pip", "install", "-q", *requirements], check=True)
        (folder / "ready").touch()
    return folder / "bin"


def measure(command: list[object], folder: Path, may_fail: bool) -> Sample | None:
    """None if the command did not really read its input."""
    with tempfile.TemporaryFile() as output:
        start = time.perf_counter()
        process = subprocess.Popen(
            list(map(str, command)), cwd=folder, stdout=output, stderr=output
        )
        _, status, usage = os.wait4(process.pid, 0)
        seconds = time.perf_counter() - start
        process.returncode = os.waitstatus_to_exitcode(status)
        output.seek(0)
        # One workload is meant to fail, and the peers have exit codes for their warnings.
        if process.returncode > may_fail or NOT_READ.search(output.read().decode(errors="replace")):
            return None
    return Sample(seconds, usage.ru_maxrss / (1 << 20 if sys.platform == "darwin" else 1 << 10))


def compare(title: str, folder: Path, commands: dict[str, list[object]], runs: int) -> None:
    samples: dict[str, list[Sample]] = {name: [] for name in commands}
    # The first round only fills the caches. Taking turns shares out the machine's noise.
    for round_number in range(runs + 1):
        for name in list(samples):
            if sum(sample.seconds for sample in samples[name]) > 20:
                continue
            sample = measure(commands[name], folder, "failing" in title or name != "picklegate")
            if sample is None:
                del samples[name]
            elif round_number or sample.seconds > 5:
                samples[name].append(sample)
    if "picklegate" not in samples:
        sys.exit(f"picklegate did not pass {title}")
    medians = {name: statistics.median(s.seconds for s in each) for name, each in samples.items()}

    def cell(name: str) -> str:
        if name not in samples:
            return "did not read it"
        text = f"{medians[name]:.3f} s, {max(s.megabytes for s in samples[name]):.0f} MB"
        ratio = medians[name] / medians["picklegate"]
        return text if name == "picklegate" else f"{text} ({ratio:.2f}x)"

    others = "; ".join(f"{name} {cell(name)}" for name in commands if name != "picklegate")
    print(f"| {title} | {cell('picklegate')} | {others} |", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=lambda text: Path(text).resolve())
    parser.add_argument("--runs", type=int, default=9)
    parser.add_argument("--only", default="", help="run the workloads whose title matches this")
    args = parser.parse_args()
    ours = environment(args.folder / "env-picklegate", [str(HERE.parent)], reinstall=True)
    peers = environment(args.folder / "env-peers", PEERS)
    writers = environment(args.folder / "env-writers", WRITERS)
    data = args.folder / "data"
    if not data.exists():
        # Renamed once whole, so that a failed attempt is not reused.
        with tempfile.TemporaryDirectory(dir=args.folder) as scratch:
            (partial := Path(scratch, "data")).mkdir()
            subprocess.run([writers / "python", HERE / "workloads.py", partial], check=True)
            partial.rename(data)

    gate = ours / "picklegate"
    table: dict[str, tuple[Path, dict[str, list[object]]]] = {}
    for name in (
        *("training_args.bin", "big.pt", "many.pt", "records.pkl", "records.pkl.gz", "array.pkl"),
        *("instances.pkl", "forest.joblib", *EVERYDAY, "many-failing.pt", "labels.tar.gz"),
    ):
        commands: dict[str, list[object]] = {
            "picklegate": [gate, "check", name],
            "picklescan": [peers / "picklescan", "--path", name],
            "hayward": [peers / "hayward", "scan", "--fail-on", "never", name],
        }
        with_policy: list[object] = [gate, "check", "--policy", "policy.yaml", name]
        if name in ("training_args.bin", "instances.pkl", "forest.joblib", *EVERYDAY):
            commands["picklegate"] = with_policy
        if name == "big.pt":
            commands["picklegate with a policy file"] = with_policy
        if name == "records.pkl":
            commands["`pickle.load`"] = [ours / "python", "-c", UNPICKLE, name]
        table[f"`{name}`"] = data, commands
    for name in ("many-x10.pt", "records-x10.pkl"):
        table[f"`{name}`"] = data, {"picklegate": [gate, "check", name]}
    loop = [ours / "python", "-c", READ_512]
    table["`--all`, 50,000 source files"] = (
        data / "sources",
        {"picklegate": [gate, "check", "--all"], "reading 512 bytes of each": loop},
    )
    for name, how in (("staged", "without"), ("staged-lfs", "with")):
        staged: list[object] = [gate, "check", "--staged"]
        table[f"`--staged`, `big.pt` {how} LFS"] = data / name, {"picklegate": staged}
    for name in ("big.pt", "transposed.pt"):
        table[f"`convert {name}`"] = (
            data,
            {
                "picklegate": [gate, "convert", name, "--force", "-o", "out.safetensors"],
                "torch and safetensors": [writers / "python", "-c", TORCH_CONVERT, name],
            },
        )

    print("| Workload | picklegate | Others (their time over picklegate's) |\n|---|---|---|")
    for title, (folder, commands) in table.items():
        if re.search(args.only, title):
            compare(title, folder, commands, args.runs)


if __name__ == "__main__":
    main()
