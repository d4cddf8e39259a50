"""The raw ops and the one-line loss, each with autocast and `torch.compile`."""

import torch

import sat_ext
from sat_ext import ops
from sat_ext.data import load_data
from sat_ext.models import SmallCNN

EPS, SHAREDNESS = 24 / 255, 16


def train(batches=100, device="cpu", backend="inductor"):
    """Autocast and compilation apply to your pass. The adversary chooses its own precision."""
    data = load_data("fashion-sample").train
    loader = torch.utils.data.DataLoader(data, 64, shuffle=True, drop_last=True)
    model = SmallCNN().to(device)
    optimizer = torch.optim.Adam(model.parameters(), 3e-3)
    compiled = torch.compile(model, backend=backend)
    criterion = sat_ext.SharedAdversarialLoss(compiled, EPS, SHAREDNESS)
    for _ in range(batches):
        x, y = (tensor.to(device) for tensor in next(iter(loader)))
        with torch.autocast(x.device.type, torch.bfloat16):
            loss = criterion(x, y)
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
    print(f"last loss {loss.item():.2f}; the adversary ran the {criterion.execution}")
    return model.eval()


def attack(model, x, y, backend="inductor"):
    """The ops compile without a graph break. The perturbation stays in float32."""

    @torch.compile(backend=backend, fullgraph=True)
    def loss(images):
        with torch.autocast(x.device.type, torch.bfloat16):
            return ops.capped_cross_entropy(model(images), y, cap=1.61).sum()

    delta = torch.empty_like(x[::SHAREDNESS]).uniform_(-EPS, EPS)
    x_adv = ops.heap_apply(x, delta, SHAREDNESS)
    for _ in range(4):
        leaf = x_adv.detach().requires_grad_()
        (grad,) = torch.autograd.grad(loss(leaf), leaf)
        ops.heap_step_(delta, x_adv, x, grad, SHAREDNESS, EPS / 2, EPS)
    return x_adv


if __name__ == "__main__":
    device = "cuda" if torch.cuda.is_available() else "cpu"
    model = train(device=device)
    test = torch.utils.data.DataLoader(load_data("fashion-sample").test, 256)
    x, y = (tensor.to(device) for tensor in next(iter(test)))
    for name, images in (("clean", x), ("attacked", attack(model, x, y))):
        print(f"{name} accuracy {(model(images).argmax(1) == y).float().mean():.0%}")
