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
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

HERE = Path(__file__).resolve().parent
sys.path.append(str(HERE.parent))
from tests.hub_server import Hub  # noqa: E402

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
NEEDING_A_POLICY = ["training_args.bin", "instances.pkl", "forest.joblib", *EVERYDAY]
CHECKED_BY_ALL = [
    "training_args.bin",
    "big.pt",
    "many.pt",
    "records.pkl",
    "records.pkl.gz",
    "array.pkl",
    "instances.pkl",
    "forest.joblib",
    *EVERYDAY,
    "many-failing.pt",
    "labels.tar.gz",
]
SECONDS_FOR_A_COMMAND = 20
SECONDS_TO_A_HUB = 0.05  # added to each request
SECONDS_THAT_DWARF_A_WARM_UP = 5
MAXRSS_PER_MEGABYTE = 1 << 20 if sys.platform == "darwin" else 1 << 10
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


Command = list[object]


class Workload(NamedTuple):
    """Commands to time side by side. The one called "picklegate" is what the others compare to."""

    title: str
    folder: Path
    commands: dict[str, Command]
    is_refused: bool = False  # picklegate's exit code is meant to be 1
    hub: Hub | None = None  # the server whose bytes are counted


class Programs(NamedTuple):
    """The `bin` folder of each environment."""

    ours: Path
    peers: Path
    writers: Path


class Sample(NamedTuple):
    seconds: float
    megabytes: float
    downloaded: int = 0


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=lambda text: Path(text).resolve())
    parser.add_argument("--runs", type=int, default=9)
    parser.add_argument("--only", default="", help="run the workloads whose title matches this")
    args = parser.parse_args()
    programs = Programs(
        ours=environment(args.folder / "env-picklegate", [f"{HERE.parent}[hub]"], reinstall=True),
        peers=environment(args.folder / "env-peers", PEERS),
        writers=environment(args.folder / "env-writers", WRITERS),
    )
    data = args.folder / "data"
    if not data.exists():
        write_workloads(data, programs)

    print("| Workload | picklegate | Others (their time over picklegate's) |\n|---|---|---|")
    for workloads in (beside_peers, committing, on_its_own, with_advice, converting, on_a_hub):
        for workload in workloads(data, programs):
            if re.search(args.only, workload.title):
                print(table_row(workload, take_samples(workload, args.runs)), flush=True)


def environment(folder: Path, requirements: list[str], *, reinstall: bool = False) -> Path:
    if reinstall or not (folder / "ready").exists():
        subprocess.run([sys.executable, "-m", "venv", folder], check=True)
        subprocess.run([folder / "bin" / "pip", "install", "-q", *requirements], check=True)
        (folder / "ready").touch()
    return folder / "bin"


def write_workloads(data: Path, programs: Programs) -> None:
    # The folder is renamed once it is whole, so that a failed attempt is not reused.
    with tempfile.TemporaryDirectory(dir=data.parent) as scratch:
        draft = Path(scratch, "data")
        draft.mkdir()
        subprocess.run([programs.writers / "python", HERE / "workloads.py", draft], check=True)
        draft.rename(data)


def beside_peers(data: Path, programs: Programs) -> Iterator[Workload]:
    check = [programs.ours / "picklegate", "check"]
    for name in CHECKED_BY_ALL:
        commands: dict[str, Command] = {
            "picklegate": [*check, name],
            "picklescan": [programs.peers / "picklescan", "--path", name],
            "hayward": [programs.peers / "hayward", "scan", "--fail-on", "never", name],
        }
        with_policy = [*check, "--policy", "policy.yaml", name]
        if name in NEEDING_A_POLICY:
            commands["picklegate"] = with_policy
        if name == "big.pt":
            commands["picklegate with a policy file"] = with_policy
        if name == "records.pkl":
            commands["`pickle.load`"] = [programs.ours / "python", "-c", UNPICKLE, name]
        yield Workload(f"`{name}`", data, commands, is_refused=name == "many-failing.pt")


def committing(data: Path, programs: Programs) -> Iterator[Workload]:
    commands: dict[str, Command] = {
        "picklegate": [programs.ours / "picklegate", "hook", "README.md"],
        "`python -c pass`": [programs.ours / "python", "-c", "pass"],
    }
    yield Workload("The hook, a commit without a checkpoint", data / "small", commands)
    yield Workload("The same, with 50,000 files and 200 conversions", data / "sources", commands)


def on_its_own(data: Path, programs: Programs) -> Iterator[Workload]:
    check = [programs.ours / "picklegate", "check"]
    for name in ("many-x10.pt", "records-x10.pkl"):
        yield Workload(f"`{name}`", data, {"picklegate": [*check, name]})
    for name in ("big.pt", "many.pt"):
        commands: dict[str, Command] = {
            "picklegate": [*check, "--policy", "policy.yaml", name],
            "with `weights-only`": [*check, "--policy", "weights-only.yaml", name],
        }
        yield Workload(f"`{name}`, with a policy file", data, commands)
    commands = {
        "picklegate": [*check, "--all"],
        "reading 512 bytes of each": [programs.ours / "python", "-c", READ_512],
    }
    yield Workload("`--all`, 50,000 source files", data / "sources", commands)
    commands = {"picklegate": [*check, "--staged"]}
    yield Workload("`--staged`, `big.pt` without LFS", data / "staged", commands)
    yield Workload("`--staged`, `big.pt` with LFS", data / "staged-lfs", commands)


def with_advice(data: Path, programs: Programs) -> Iterator[Workload]:
    """What it costs to look for a conversion where there is none worth making."""
    picklegate = programs.ours / "picklegate"
    commands: dict[str, Command] = {
        "picklegate": [picklegate, "check", "--policy", "vocabulary.yaml", "vocabulary.pkl"],
        "refused, with advice": [picklegate, "check", "--policy", "policy.yaml", "vocabulary.pkl"],
    }
    yield Workload("`vocabulary.pkl`, passing", data, commands)
    commands = {
        "picklegate": [picklegate, "check", "--staged"],
        "`fix --convert`": [picklegate, "fix", "--convert"],
    }
    yield Workload("`--staged`, `lists.pkl`", data / "nested", commands)


def converting(data: Path, programs: Programs) -> Iterator[Workload]:
    convert = [programs.ours / "picklegate", "convert", "--force", "-o", "out.safetensors"]
    for name in ("big.pt", "transposed.pt"):
        commands: dict[str, Command] = {
            "picklegate": [*convert, name],
            "torch and safetensors": [programs.writers / "python", "-c", TORCH_CONVERT, name],
        }
        yield Workload(f"`convert {name}`", data, commands)


def on_a_hub(data: Path, programs: Programs) -> Iterator[Workload]:
    """picklescan's `--huggingface` cannot be given another server, so a download stands in."""
    with Hub() as hub:
        os.environ["HF_ENDPOINT"] = hub.url
        os.environ["HF_HOME"] = str(data / "hub-home")
        for name in ("DISABLE_TELEMETRY", "DISABLE_UPDATE_CHECK", "DISABLE_IMPLICIT_TOKEN"):
            os.environ[f"HF_HUB_{name}"] = "1"
        hub.commit("lab/big", {"big.pt": data / "big.pt"})
        commands: dict[str, Command] = {
            "picklegate": [programs.ours / "picklegate", "check", "hf://lab/big"],
            "`hf download`": [programs.ours / "hf", "download", "--force-download", "lab/big"],
        }
        yield Workload("`hf://`, `big.pt`", data, commands, hub=hub)

        names = {"pytorch_model.bin": "big.pt", "training_args.bin": "training_args.bin"}
        run = {f"checkpoint-{n}/{name}": data / names[name] for n in range(30) for name in names}
        hub.commit("lab/run", run)
        hub.delay = SECONDS_TO_A_HUB
        commands = {"picklegate": [programs.ours / "picklegate", "check", "hf://lab/run"]}
        yield Workload("`hf://`, 30 checkpoints", data, commands, is_refused=True, hub=hub)


def take_samples(workload: Workload, runs: int) -> dict[str, list[Sample]]:
    """Time each command, taking turns to share out the machine's noise.

    A command that does not read its input gets no entry.
    """
    samples: dict[str, list[Sample]] = {name: [] for name in workload.commands}
    for round_number in range(runs + 1):
        for name in list(samples):
            if sum(sample.seconds for sample in samples[name]) > SECONDS_FOR_A_COMMAND:
                continue
            # The peers have exit codes for their warnings.
            may_fail = workload.is_refused or name != "picklegate"
            sample = measure(workload.commands[name], workload, may_fail=may_fail)
            is_warm_up = round_number == 0
            if sample is None:
                del samples[name]
            elif not is_warm_up or sample.seconds > SECONDS_THAT_DWARF_A_WARM_UP:
                samples[name].append(sample)
    if "picklegate" not in samples:
        sys.exit(f"picklegate did not pass {workload.title}")
    return samples


def measure(command: Command, workload: Workload, *, may_fail: bool) -> Sample | None:
    """Run a command once. Returns None if it did not really read its input."""
    words = [str(word) for word in command]
    if workload.hub:
        workload.hub.bytes_sent = 0
    with tempfile.TemporaryFile() as output:
        start = time.perf_counter()
        process = subprocess.Popen(words, cwd=workload.folder, stdout=output, stderr=output)
        _, status, usage = os.wait4(process.pid, 0)
        seconds = time.perf_counter() - start
        process.returncode = os.waitstatus_to_exitcode(status)
        output.seek(0)
        printed = output.read().decode(errors="replace")
    expected_codes = (0, 1) if may_fail else (0,)
    if process.returncode not in expected_codes or NOT_READ.search(printed):
        return None
    downloaded = workload.hub.bytes_sent if workload.hub else 0
    return Sample(seconds, usage.ru_maxrss / MAXRSS_PER_MEGABYTE, downloaded)


def table_row(workload: Workload, samples: dict[str, list[Sample]]) -> str:
    ours = samples["picklegate"]
    others = []
    for name in workload.commands:
        if name not in samples:
            others.append(f"{name} did not read it")
        elif name != "picklegate":
            ratio = median_seconds(samples[name]) / median_seconds(ours)
            others.append(f"{name} {time_and_memory(samples[name])} ({ratio:.2f}x)")
    return f"| {workload.title} | {time_and_memory(ours)} | {'; '.join(others)} |"


def median_seconds(samples: list[Sample]) -> float:
    return statistics.median(sample.seconds for sample in samples)


def time_and_memory(samples: list[Sample]) -> str:
    megabytes = max(sample.megabytes for sample in samples)
    figures = f"{median_seconds(samples):.3f} s, {megabytes:.0f} MB"
    downloaded = max(sample.downloaded for sample in samples)
    if downloaded:
        figures += f", {downloaded // 1000:,} kB fetched"
    return figures


if __name__ == "__main__":
    main()
