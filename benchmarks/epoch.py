"""What an epoch of `sat-ext train` costs.

    python benchmarks/epoch.py speed --data cifar10 --model RUN_FOLDER --images 50000
    python benchmarks/epoch.py scaling

`speed` holds the command against its own bare steps, the loop that a user would write, and `warm`.
`scaling` trains on ten times the data, in memory and streamed, and times `--help`.
"""

import argparse
import json
import math
import multiprocessing
import os
import resource
import statistics
import subprocess
import sys
import tempfile
import time
from functools import partial
from itertools import islice, pairwise
from pathlib import Path

import numpy as np
import torch
from PIL import Image
from torch.nn import functional as F
from torch.utils.data import DataLoader, Dataset
from torchvision import transforms

import sat_ext
from sat_ext.data import load_data
from sat_ext.training.inputs import load_for_training
from sat_ext.training.run import prepare_step
from sat_ext.training.settings import Settings

COMMAND = [sys.executable, "-m", "sat_ext"]
EPS, SHAREDNESS, SIGMA, STEPS, BATCH = 14 / 255, 64, 0.7, 4, 128  # The command's defaults.
# Low, so that every loop attacks much the same weights: our adversary's work depends on them.
LR = 1e-4


def now(device):
    if device.type == "cuda":
        torch.cuda.synchronize(device)
    return time.perf_counter()


def command_epochs(archive, spec, epochs, device, defense="shared"):
    """From one epoch's line to the next, so with scoring and checkpoints, after a first epoch."""
    words = ["train", "--no-measure", "--data", archive, "--model", spec]
    words += ["--defense", defense, "--out", archive.with_name(defense)]
    words += ["--epochs", epochs + 1, "--lr", LR, "--device", device]
    with subprocess.Popen([*COMMAND, *map(str, words)], stdout=subprocess.PIPE, text=True) as run:
        ends = (line for line in run.stdout if line.startswith("epoch") and "accuracy" in line)
        times = [time.perf_counter() for _ in islice(ends, epochs + 1)]
        run.kill()
    return [end - start for start, end in pairwise(times)]


def bare_epochs(archive, spec, epochs, device):
    """The same steps, on batches that lie ready on the device."""
    model, _, data = load_for_training(archive, spec)
    torch.backends.cudnn.benchmark = True
    settings = Settings().resolved(dense=False, trained=True, shift=4, flip=True)
    step, loader = prepare_step(model.to(device).train(), data, settings, device)
    batches = list(loader.epoch(0))
    seconds = timed(lambda x, y: step(x, y, LR), batches, epochs, device)
    torch.backends.cudnn.benchmark = False
    return seconds


class Pictures(Dataset):
    """As torchvision's CIFAR10, with the usual transforms."""

    def __init__(self, archive):
        with np.load(archive) as arrays:
            self.images, self.labels = arrays["x_train"], arrays["y_train"]
        crop = transforms.RandomCrop(self.images.shape[1:3], 4, padding_mode="reflect")
        steps = [crop, transforms.RandomHorizontalFlip(), transforms.ToTensor()]
        self.transform = transforms.Compose(steps)

    def __len__(self):
        return len(self.images)

    def __getitem__(self, index):
        return self.transform(Image.fromarray(self.images[index].squeeze())), self.labels[index]


def stock_epochs(archive, spec, epochs, device):
    """The same method in plain PyTorch, with its defaults."""
    model = load_for_training(archive, spec)[0].to(device)
    optimizer = torch.optim.SGD(model.parameters(), LR, 0.9, weight_decay=5e-4, nesterov=True)

    def step(x, y):
        x, y = x.to(device, non_blocking=True), y.to(device, non_blocking=True)
        model.eval()
        delta = torch.empty_like(x[::SHAREDNESS]).uniform_(-EPS, EPS)
        for _ in range(STEPS):
            x_adv = (x + delta.repeat_interleave(SHAREDNESS, 0)).clamp(0, 1).requires_grad_()
            loss = F.cross_entropy(model(x_adv), y, reduction="none").clamp(max=-math.log(0.2))
            grad = torch.autograd.grad(loss.sum(), x_adv)[0].unflatten(0, (-1, SHAREDNESS)).sum(1)
            delta = (delta + 2 * EPS / STEPS * grad.sign()).clamp(-EPS, EPS)
        x_adv = (x + delta.repeat_interleave(SHAREDNESS, 0)).clamp(0, 1)
        halves = model.train()(torch.cat([x, x_adv])).chunk(2)
        clean, perturbed = (F.cross_entropy(half, y, label_smoothing=0.1) for half in halves)
        optimizer.zero_grad()
        ((1 - SIGMA) * clean + SIGMA * perturbed).backward()
        optimizer.step()

    # On a CPU, workers would only take cores from the model.
    options = {"num_workers": 4, "pin_memory": True} if device.type == "cuda" else {}
    loader = DataLoader(Pictures(archive), BATCH, shuffle=True, drop_last=True, **options)
    return timed(step, loader, epochs, device)


def timed(step, batches, epochs, device):
    for x, y in islice(batches, 3 if device.type == "cuda" else 1):
        step(x, y)
    times = [now(device)]
    for _ in range(epochs):
        for x, y in batches:
            step(x, y)
        times.append(now(device))
    return [end - start for start, end in pairwise(times)]


def speed(options, folder):
    data, arrays, archive = load_data(options.data), {}, folder / "data.npz"
    for role, split in (("train", data.train), ("test", data.test)):
        arrays[f"x_{role}"] = split.images[: options.images].permute(0, 2, 3, 1).numpy()
        arrays[f"y_{role}"] = split.labels[: options.images].numpy()
    np.savez(archive, **arrays)
    loops = {"command": command_epochs, "bare": bare_epochs, "stock": stock_epochs}
    loops["warm"] = partial(command_epochs, defense="warm")
    seconds = {
        name: loop(archive, options.model, options.epochs, options.device)
        for name, loop in loops.items()
    }
    command, bare, stock, warm = (statistics.median(seconds[name]) for name in loops)
    return {
        "model": load_for_training(archive, options.model)[1].spec,
        "images": len(arrays["x_train"]),
        "seconds": seconds,
        "command / bare": command / bare,
        "stock / command": stock / command,
        "command / warm": command / warm,
        "stock / warm": stock / warm,
    }


def train_on(folder, memory, device):
    model, _, data = load_for_training(folder, "small-cnn:8", memory=memory)
    history = sat_ext.train(model, data, Settings("none", epochs=2), device=device)["history"]
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    mebibytes = peak / (2**20 if sys.platform == "darwin" else 2**10)
    return {"images": len(data.train), "seconds": history[-1]["seconds"], "peak MiB": mebibytes}


def scaling(options, folder):
    """Each run has a process of its own, so that the peak memory is its own."""
    random, results = np.random.default_rng(0), {"in memory": [], "streamed": []}
    for first, count in pairwise((0, 1600, 16_000)):
        for index in range(first, count):
            path = folder / f"class-{index % 10}" / f"{index}.jpg"
            path.parent.mkdir(exist_ok=True)
            coarse = random.integers(256, size=(8, 8, 3), dtype=np.uint8)
            Image.fromarray(coarse).resize((64, 64)).save(path)
        for name, memory in (("in memory", 2**31), ("streamed", 0)):
            with multiprocessing.get_context("spawn").Pool(1) as pool:
                results[name].append(pool.apply(train_on, (folder, memory, options.device)))
    for words in (["--help"], ["train", "--help"]):
        times = [time.perf_counter()]
        for _ in range(7):
            subprocess.run([*COMMAND, *words], check=True, capture_output=True)
            times.append(time.perf_counter())
        results[" ".join(words)] = statistics.median(b - a for a, b in pairwise(times))
    return results


def main():
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("part", choices=["speed", "scaling"])
    parser.add_argument("--data", default="cifar10")
    parser.add_argument("--model", default="resnet20", help="best a trained run's folder")
    parser.add_argument("--images", type=int, default=50_000)
    parser.add_argument("--epochs", type=int, default=3)
    default = "cuda:0" if torch.cuda.is_available() else "cpu"
    parser.add_argument("--device", type=torch.device, default=default)
    parser.add_argument("--out", type=Path, help="a JSON file for the results")
    options = parser.parse_args()
    on_gpu = options.device.type == "cuda"
    results = {
        "format_version": 1,
        "torch": torch.__version__,
        "device": torch.cuda.get_device_name() if on_gpu else f"{os.cpu_count()} CPU cores",
    }
    with tempfile.TemporaryDirectory() as folder:
        results |= {"speed": speed, "scaling": scaling}[options.part](options, Path(folder))
    text = json.dumps(results, indent=1)
    print(text)
    if options.out:
        options.out.write_text(f"{text}\n")


if __name__ == "__main__":
    main()
