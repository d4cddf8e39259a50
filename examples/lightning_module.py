"""The warm defense in a Lightning module, on normalised images."""

import lightning
import torch
from torch.utils.data import DataLoader

from sat_ext.data import load_data
from sat_ext.defenses import WarmAdversarialLoss
from sat_ext.models import SmallCNN

MEAN, STD = 0.29, 0.35


class Hardened(lightning.LightningModule):
    """Its checkpoints hold the model's weights once, and the criterion's pool beside them."""

    def __init__(self):
        super().__init__()
        self.model = SmallCNN()
        self.criterion = WarmAdversarialLoss(self.model, eps=44 / 255, mean=MEAN, std=STD)

    def forward(self, x):
        return self.model((x - MEAN) / STD)

    def training_step(self, batch):
        x, y = batch
        return self.criterion((x - MEAN) / STD, y)

    def validation_step(self, batch):
        # With no backward pass, the pool learns nothing from these images.
        self.log("validation_loss", self.training_step(batch))

    def configure_optimizers(self):
        return torch.optim.Adam(self.parameters(), 3e-3)


def train(batches=100, device="cpu", out="runs/lightning", resume=None):
    data, module = load_data("fashion-sample"), Hardened()
    trainer = lightning.Trainer(
        accelerator=torch.device(device).type, devices=1, max_steps=batches, default_root_dir=out
    )
    loaders = DataLoader(data.train, 64, shuffle=True), DataLoader(data.test, 64)
    trainer.fit(module, *loaders, ckpt_path=resume)
    return module.to(device).eval()


if __name__ == "__main__":
    train(device="cuda" if torch.cuda.is_available() else "cpu")
