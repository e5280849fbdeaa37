"""Write the benchmark's workloads. Needs git-lfs, and the libraries that `run.py` installs."""

import gzip
import io
import pickle
import random
import shutil
import subprocess
import sys
import tarfile
from argparse import Namespace
from pathlib import Path

import joblib
import numpy as np
import pandas as pd
import torch
from safetensors.torch import save_file
from sklearn.ensemble import RandomForestClassifier
from sklearn.feature_extraction.text import TfidfVectorizer

EXAMPLE = Path(__file__).parent.parent / "examples" / "run" / "checkpoint-2" / "training_args.bin"
REPOSITORIES = ("sources", "staged", "staged-lfs", "nested", "small")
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
        "presets: [huggingface, sklearn, pandas]\nallow: [argparse.Namespace]\n"
    )
    (folder / "weights-only.yaml").write_text("weights-only: ['*.pt']\n")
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


def write_everyday_files(folder: Path) -> None:
    """Files that do not suit a fast path: their names lie among millions of other opcodes."""
    vocabulary = [f"w{number}" for number in range(30_000)]
    texts = [" ".join(random.choices(vocabulary, k=100)) for _ in range(10_000)]
    joblib.dump(TfidfVectorizer(ngram_range=(1, 2)).fit(texts), folder / "tfidf.joblib")

    rows = 2_000_000
    users = pd.Series([f"user_{number}" for number in range(rows)], dtype=object)
    table = pd.DataFrame({"id": users, "x": np.arange(rows) % 7})
    table.to_pickle(folder / "frame.pkl")
    joblib.dump(table, folder / "frame.joblib", compress=3)
    scalars = [torch.tensor([number % 10]) for number in range(50_000)]
    (folder / "tensors.pkl").write_bytes(pickle.dumps(scalars, protocol=4))
    for name in ("frame.pkl", "tensors.pkl"):
        (folder / f"{name}.gz").write_bytes(gzip.compress((folder / name).read_bytes(), 6))

    experts = {f"experts.{number}.weight": torch.zeros(8, 8) for number in range(30_000)}
    torch.save({"model": experts, "args": Namespace(lr=0.1)}, folder / "many-failing.pt")
    with tarfile.open(folder / "labels.tar.gz", "w:gz", format=tarfile.GNU_FORMAT) as archive:
        for number in range(60_000):
            label = tarfile.TarInfo(f"labels/{number:06}.txt")
            label.size = 2
            archive.addfile(label, io.BytesIO(b"%d\n" % random.randrange(10)))


class Vocabulary:
    def __init__(self, size: int) -> None:
        self.words = [f"word{number}" for number in range(size)]
        self.numbers = {word: number for number, word in enumerate(self.words)}


def write_files_for_advice(folder: Path) -> None:
    """Files of many small values, which are quick to check and slow to convert."""
    (folder / "vocabulary.pkl").write_bytes(pickle.dumps(Vocabulary(185_000), protocol=4))
    (folder / "vocabulary.yaml").write_text("allow: [__main__.Vocabulary]\n")
    documents = [[random.choices(range(50_000), k=10) for _ in range(20)] for _ in range(1000)]
    (folder / "nested").mkdir()
    (folder / "nested" / "lists.pkl").write_bytes(pickle.dumps(documents, protocol=4))


def write_repositories(folder: Path) -> None:
    def git(name: str, *arguments: str) -> None:
        subprocess.run(["git", *arguments], cwd=folder / name, check=True, capture_output=True)

    for name in ("sources", "staged", "staged-lfs", "small"):
        (folder / name).mkdir()
    for name in REPOSITORIES:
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
    for number in range(200):
        source = {"$picklegate.source": f"sha256:{number:064} pytorch_model.bin"}
        path = folder / "sources" / f"package{number}" / "model.safetensors"
        save_file({"weight": torch.zeros(8)}, path, metadata=source)
    for name in ("small", "sources"):
        shutil.copyfile(folder / "policy.yaml", folder / name / ".picklegate.yaml")
        git(name, "add", ".")
        git(name, "-c", "user.name=benchmark", "-c", "user.email=", "commit", "-m", "Start")
        (folder / name / "README.md").write_text("A change that holds no checkpoint.\n")
    for name in REPOSITORIES:
        git(name, "add", ".")


if __name__ == "__main__":
    random.seed(0)
    torch.manual_seed(0)
    write_files(Path(sys.argv[1]))
    write_everyday_files(Path(sys.argv[1]))
    write_files_for_advice(Path(sys.argv[1]))
    write_repositories(Path(sys.argv[1]))
