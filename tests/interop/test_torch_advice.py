"""Advice that asks for a change of code, followed to the letter with the real library."""

import argparse
import re
import shutil

import lightning
import pytest
import torch
from omegaconf import OmegaConf

from tests.convert.making import CASES
from tests.interop.test_resuming import same_tensors
from tests.support import check, git, picklegate, policy

pytestmark = pytest.mark.filterwarnings("ignore")


class Regression(lightning.LightningModule):
    def __init__(self, config):
        super().__init__()
        self.save_hyperparameters()
        self.layer = torch.nn.Linear(config.width, 1)

    def training_step(self, batch, index):
        return self.layer(batch).pow(2).mean()

    def configure_optimizers(self):
        return torch.optim.Adam(self.parameters(), 0.1)


def fit(config, epochs, resume=None):
    torch.manual_seed(0)
    trainer = lightning.Trainer(
        max_epochs=epochs,
        accelerator="cpu",
        logger=False,
        enable_checkpointing=False,
        enable_progress_bar=False,
    )
    batches = torch.utils.data.DataLoader(torch.arange(12.0).reshape(4, 3), batch_size=2)
    trainer.fit(Regression(config), batches, ckpt_path=resume)
    return trainer


@pytest.mark.parametrize("config", [argparse.Namespace(width=3), OmegaConf.create({"width": 3})])
def test_lightning_resumes_from_a_plain_file_and_loads_it_given_the_config(repo, config):
    first = fit(config, 1)
    first.save_checkpoint("last.ckpt")
    policy("weights-only: [last.ckpt]")
    git("add", ".")
    outcome = picklegate("fix", "--convert")
    assert outcome.code == 0 and "load_from_checkpoint" in outcome.out

    torch.load("last.ckpt", weights_only=True)
    assert same_tensors(fit(config, 2, "last.ckpt").model, fit(config, 2).model)
    assert same_tensors(Regression.load_from_checkpoint("last.ckpt", config=config), first.model)
    with pytest.raises(AttributeError):
        Regression.load_from_checkpoint("last.ckpt")


def test_the_oldest_format_passes_once_it_is_saved_again_as_advised():
    shutil.copy(CASES / "backbone.pth", ".")
    expected = torch.load("backbone.pth", weights_only=False)
    printed = " ".join(picklegate("check", "backbone.pth").out.split())
    exec(re.search(r"`(torch\.save\(.*?)`", printed)[1], {"torch": torch, "path": "backbone.pth"})
    assert check("backbone.pth").code == 0
    assert same_tensors(torch.load("backbone.pth", weights_only=True), expected)
