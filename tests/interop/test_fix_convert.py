"""From a refused commit to one that real torch loads with `weights_only=True`, in another clone."""

import argparse
import pickle

import numpy as np
import pytest
import torch

from picklegate import load
from tests.support import ROOT, check, commit, git, picklegate, policy, shell, write

WEIGHTS = torch.arange(6.0).reshape(2, 3)


def save_checkpoints(dice):
    write("run/notes.txt", "")
    torch.save({"model": {"w": WEIGHTS}, "dice": [np.float64(dice)]}, "run/scores.pt")
    torch.save({"w": WEIGHTS}, "run/protocol4.pt", pickle_protocol=4)
    torch.save({"w": WEIGHTS, "args": argparse.Namespace(lr=0.1)}, "run/best.pt")
    git("add", "-A")


def test_fix_convert_alone_makes_a_repository_load_with_weights_only(repo):
    names = ["run/best.pt", "run/protocol4.pt", "run/scores.pt"]
    policy("weights-only: [run/]\n")
    save_checkpoints(0.5)
    for name in names:
        with pytest.raises(pickle.UnpicklingError):
            torch.load(name, weights_only=True)
    assert picklegate("fix").code == 1 and check("--staged").failed == names

    for dice in (0.5, 0.75):
        save_checkpoints(dice)
        outcome = picklegate("fix", "--convert")
        assert outcome.code == check("--staged").code == 0
        changes = outcome.out.partition("Change the code that loads these files:")[2]
        assert "run/best.pt" in changes and "run/protocol4.pt" not in changes
        commit()

        git("clone", "-q", ".", f"../clone-{dice}")
        best, protocol4, scores = (
            torch.load(f"../clone-{dice}/{name}", weights_only=True) for name in names
        )
        assert best["args"] == {"lr": 0.1} and scores["dice"] == [dice]
        assert all(torch.equal(each["w"], WEIGHTS) for each in (best, protocol4, scores["model"]))

    assert shell(next(line for line in outcome.out.splitlines() if "--undo" in line)).code == 0
    assert torch.load("run/best.pt", weights_only=False)["args"].lr == 0.1


def test_the_weights_that_an_earlier_fix_stored_still_load():
    found = load(ROOT / "tests/data/released/fix-convert/model.safetensors")
    assert {key: tensor.tolist() for key, tensor in found.items()} == {"a": [1.0]}
