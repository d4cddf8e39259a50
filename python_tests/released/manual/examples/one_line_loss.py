"""Shared adversarial training by changing one line of a training loop."""

import torch

import sat_ext
from sat_ext.data import load_data
from sat_ext.models import SmallCNN


def train(batches=100, device="cpu"):
    loader = torch.utils.data.DataLoader(load_data("fashion-sample").train, 64, shuffle=True)
    model = SmallCNN().to(device)
    optimizer = torch.optim.Adam(model.parameters(), 3e-3)
    criterion = sat_ext.SharedAdversarialLoss(model, eps=24 / 255, sharedness=16, sigma=0.7)
    for _ in range(batches):
        x, y = (tensor.to(device) for tensor in next(iter(loader)))
        loss = criterion(x, y)  # In place of cross_entropy(model(x), y).
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
    print(f"last loss {loss.item():.2f}; the adversary ran the {criterion.execution}")
    return model.eval()


if __name__ == "__main__":
    train(device="cuda" if torch.cuda.is_available() else "cpu")
