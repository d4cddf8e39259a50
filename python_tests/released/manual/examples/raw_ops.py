"""The heap adversary written by hand on the raw ops, in an ordinary training loop."""

import torch
from torch.nn import functional as F

from sat_ext import ops
from sat_ext.data import load_data
from sat_ext.models import SmallCNN

EPS, SHAREDNESS, STEPS = 24 / 255, 16, 4


def attack(model, x, y):
    """One perturbation for each SHAREDNESS images."""
    delta = torch.empty_like(x[::SHAREDNESS]).uniform_(-EPS, EPS)
    x_adv = ops.heap_apply(x, delta, SHAREDNESS)
    for _ in range(STEPS):
        # The gradient at the clipped image. Through the clip, the attack would be weaker.
        leaf = x_adv.detach().requires_grad_()
        loss = ops.capped_cross_entropy(model(leaf), y, cap=1.61).sum()
        (grad,) = torch.autograd.grad(loss, leaf)
        ops.heap_step_(delta, x_adv, x, grad, SHAREDNESS, EPS / 2, EPS)
    return x_adv


def train(batches=100, device="cpu"):
    loader = torch.utils.data.DataLoader(load_data("fashion-sample").train, 64, shuffle=True)
    model = SmallCNN().to(device)
    optimizer = torch.optim.Adam(model.parameters(), 3e-3)
    for _ in range(batches):
        x, y = (tensor.to(device) for tensor in next(iter(loader)))
        images = torch.cat([x, attack(model.eval(), x, y)])
        clean, attacked = model.train()(images).chunk(2)
        loss = 0.3 * F.cross_entropy(clean, y) + 0.7 * F.cross_entropy(attacked, y)
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
    print(f"last loss {loss.item():.2f}")
    return model.eval()


if __name__ == "__main__":
    train(device="cuda" if torch.cuda.is_available() else "cpu")
