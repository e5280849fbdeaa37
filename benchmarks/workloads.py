"""Write the benchmark's workloads. Needs torch, numpy, joblib, scikit-learn and git-lfs."""

import gzip
import pickle
import random
import shutil
import subprocess
import sys
from argparse import Namespace
from pathlib import Path

import joblib
import numpy as np
import torch
from sklearn.ensemble import RandomForestClassifier

EXAMPLE = Path(__file__).parent.parent / "examples" / "run" / "checkpoint-2" / "training_args.bin"
SOURCE_OPENINGS = [
    '"""Module."""',
    "import os",
    "from a import b",
    "# Note",
    "class A:",
    "def f():",
]


def records(count: int) -> bytes:
    rows = [
        {
            "id": number,
            "text": f"sample {number} " + "x" * random.randrange(40),
            "score": random.random(),
            "tokens": [random.randrange(50_000) for _ in range(8)],
        }
        for number in range(count)
    ]
    return pickle.dumps(rows, protocol=4)


def write_files(folder: Path) -> None:
    shutil.copyfile(EXAMPLE, folder / "training_args.bin")
    (folder / "policy.yaml").write_text(
        "presets: [huggingface, sklearn]\nallow: [argparse.Namespace]\n"
    )
    layers = {f"layers.{n}.weight": torch.randn(1000, 1000).bfloat16() for n in range(500)}
    torch.save(layers, folder / "big.pt")
    for name, count in (("many.pt", 30_000), ("many-x10.pt", 300_000)):
        torch.save({f"experts.{n}.weight": torch.randn(8, 8) for n in range(count)}, folder / name)
    torch.save({"weight": torch.randn(11_180, 11_180).t()}, folder / "transposed.pt")

    (folder / "records.pkl").write_bytes(records(330_000))
    (folder / "records.pkl.gz").write_bytes(gzip.compress((folder / "records.pkl").read_bytes(), 3))
    (folder / "records-x10.pkl").write_bytes(records(3_300_000))
    (folder / "array.pkl").write_bytes(pickle.dumps(np.ones(125_000_000, np.float32), protocol=4))
    instances = [Namespace(id=n, name=f"item {n}", score=random.random()) for n in range(300_000)]
    (folder / "instances.pkl").write_bytes(pickle.dumps(instances, protocol=4))

    generator = np.random.default_rng(0)
    forest = RandomForestClassifier(500, random_state=0, n_jobs=-1)
    forest.fit(generator.random((10_000, 8)), generator.integers(0, 2, 10_000))
    joblib.dump(forest, folder / "forest.joblib")


def write_repositories(folder: Path) -> None:
    def git(name: str, *arguments: str) -> None:
        subprocess.run(["git", *arguments], cwd=folder / name, check=True, capture_output=True)

    for name in ("sources", "staged", "staged-lfs"):
        (folder / name).mkdir()
        git(name, "init")
    for number in range(50_000):
        path = folder / "sources" / f"package{number // 100}" / f"module{number}.py"
        path.parent.mkdir(exist_ok=True)
        opening = SOURCE_OPENINGS[number % len(SOURCE_OPENINGS)]
        path.write_text(f"{opening}\n" + f"    value_{number} = compute({number})\n" * 40)
    git("staged-lfs", "lfs", "install", "--local")
    git("staged-lfs", "lfs", "track", "*.pt")
    for name in ("staged", "staged-lfs"):
        (folder / name / "big.pt").hardlink_to(folder / "big.pt")
    for name in ("sources", "staged", "staged-lfs"):
        git(name, "add", ".")


if __name__ == "__main__":
    random.seed(0)
    torch.manual_seed(0)
    write_files(Path(sys.argv[1]))
    write_repositories(Path(sys.argv[1]))
