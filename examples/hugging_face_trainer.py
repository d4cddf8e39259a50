"""The warm defense under Hugging Face's `Trainer`."""

import torch
from transformers import ResNetConfig, ResNetForImageClassification, Trainer, TrainingArguments

from sat_ext.data import load_data
from sat_ext.defenses import WarmAdversarialLoss


class Hardened(torch.nn.Module):
    """`Trainer` saves, resumes and distributes one module, so the criterion goes inside it."""

    def __init__(self, model):
        super().__init__()
        self.model = model
        # For a pretrained model, add mean=processor.image_mean and std=processor.image_std.
        self.criterion = WarmAdversarialLoss(model, eps=44 / 255)

    def forward(self, pixel_values, labels=None):
        if self.training:
            return {"loss": self.criterion(pixel_values, labels)}
        return self.model(pixel_values, labels=labels)


def collate(examples):
    x, y = torch.utils.data.default_collate(examples)
    return {"pixel_values": x, "labels": y}


def train(batches=100, device="cpu", out="runs/trainer", resume=None):
    sizes = {"embedding_size": 16, "hidden_sizes": [32, 64], "depths": [1, 1]}
    config = ResNetConfig(num_channels=1, num_labels=10, layer_type="basic", **sizes)
    module = Hardened(ResNetForImageClassification(config))
    arguments = TrainingArguments(
        out,
        max_steps=batches,
        per_device_train_batch_size=64,
        learning_rate=1e-2,
        use_cpu=torch.device(device).type == "cpu",
    )
    trainer = Trainer(module, arguments, collate, load_data("fashion-sample").train)
    trainer.train(resume_from_checkpoint=resume)
    return module.eval()  # module.model.save_pretrained(...) publishes the model alone.


if __name__ == "__main__":
    train(device="cuda" if torch.cuda.is_available() else "cpu")
