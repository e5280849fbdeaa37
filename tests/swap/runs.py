"""Training runs to convert, and ways to look at what became of them."""

import json
import os
from pathlib import Path

from tests.convert.making import checkpoint, header_of, mapping, tensor
from tests.support import git, sample, write

POLICY = Path(".picklegate.yaml")
ARGUMENTS = sample("hub/custom-args/training_args.bin")
OTHER_ARGUMENTS = sample("hub/sft/training_args.bin")
RNG_STATE = sample("trainer/tf4_numpy1/checkpoint-2/rng_state.pth")


def save_model(length, shards=1, folder="m"):
    """Save a model as transformers does. Each of its tensors has this length, from 1 to 4."""
    write(f"{folder}/config.json", '{"model_type": "bert"}')
    parts = {key: checkpoint(mapping(**{key: tensor((length,), (1,))})) for key in "abc"[:shards]}
    if shards == 1:
        write(f"{folder}/pytorch_model.bin", parts["a"])
        return
    names = {key: f"pytorch_model-0000{n}-of-0000{shards}.bin" for n, key in enumerate(parts, 1)}
    for key, name in names.items():
        write(f"{folder}/{name}", parts[key])
    write(f"{folder}/pytorch_model.bin.index.json", json.dumps({"weight_map": names}))


def converted_lengths(folder="m"):
    headers = map(header_of, sorted(Path(folder).glob("*.safetensors")))
    return [each["shape"][0] for header in headers for each in header.values() if "shape" in each]


def work_tree():
    files = (path for path in Path().rglob("*") if ".git" not in path.parts and path.is_file())
    return {path.as_posix(): (path.read_bytes(), os.access(path, os.X_OK)) for path in files}


def state():
    """The work tree, the policy included, and the index."""
    return work_tree(), git("ls-files", "--stage")


def kept(git_dir=".git"):
    """The content of each file in safe keeping."""
    folder = Path(git_dir, "picklegate/originals")
    return [path.read_bytes() for path in folder.rglob("*") if path.is_file()]


def way_back(output):
    return next(line for line in output.splitlines() if " --undo " in line)


def staged():
    return git("diff", "--cached", "--name-only", "--no-renames").split()
