"""Runs `sat-ext train` and `sat-ext evaluate` on a GPU and on the CPU, and sets them side by side.

Each seed trains a narrow network on a part of CIFAR-10, once on each device. The CPU also evaluates
the model that the GPU trained. Without a card, start this with python_tests/gpu/run.
"""

import argparse
import json
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path

import numpy as np
import torch

from sat_ext.data import load_data
from sat_ext.results import read_results

from .hardware import hardware

IMAGES = {"train": 10_000, "test": 1000}
TRAIN = "train --model small-cnn:16 --defense shared --epochs 3 --no-measure"
EVALUATE = "evaluate --no-analyses"


def save_part(source: str, path: Path) -> None:
    data, arrays = load_data(source), {}
    for name, count in IMAGES.items():
        images, arrays[f"y_{name}"] = getattr(data, name).spread(count).tensors()
        arrays[f"x_{name}"] = (images.permute(0, 2, 3, 1) * 255).round().byte()
    np.savez(path, **arrays)


def compare(seed: int, folder: Path) -> Iterator[dict]:
    def run(command: str, device: str, out: Path, *more: str | Path) -> dict:
        options = ["--data", folder / "part.npz", "--device", device, "--seed", str(seed), *more]
        words = [sys.executable, "-m", "sat_ext", *command.split(), *options, "--out", out]
        subprocess.run(words, check=True)
        return read_results(out)["models"][0]

    for trainer, evaluators in [("cpu", ["cpu"]), ("cuda", ["cuda", "cpu"])]:
        model = folder / f"{trainer}-{seed}"
        trained = run(TRAIN, trainer, model)
        for evaluator in evaluators:
            found = run(EVALUATE, evaluator, Path(f"{model}-on-{evaluator}"), "--model", model)
            yield {
                "seed": seed,
                "trained_on": trainer,
                "evaluated_on": evaluator,
                "last_loss": trained["history"][-1]["loss"],
                "accuracy": found["accuracy"],
                "eps_uni_grey_levels": found["eps_uni"] and 255 * found["eps_uni"],
                "training": trained["execution"],
                "attack": found["attack"]["execution"],
            }


def main() -> None:
    parser = argparse.ArgumentParser("python -m benchmarks.agreement", description=__doc__)
    parser.add_argument("--data", default="cifar10", help="CIFAR-10, as `sat-ext --data` takes it")
    parser.add_argument("--seeds", type=int, default=2, help="how many seeds to run")
    parser.add_argument("--out", type=Path, default=Path("runs/benchmarks"), metavar="DIR")
    args = parser.parse_args()
    if not torch.cuda.is_available():
        parser.error("there is no GPU: start this with python_tests/gpu/run")

    results = {
        "format": 1,
        "hardware": {name: hardware(torch.device(name)) for name in ("cpu", "cuda")},
        "torch": torch.__version__,
        "images": IMAGES,
        "commands": [TRAIN, EVALUATE],
        "rows": [],
    }
    args.out.mkdir(parents=True, exist_ok=True)
    path = args.out / "agreement.json"
    with tempfile.TemporaryDirectory() as folder:
        save_part(args.data, Path(folder, "part.npz"))
        for seed in range(args.seeds):
            for row in compare(seed, Path(folder)):
                results["rows"].append(row)
                path.write_text(json.dumps(results, indent=1) + "\n")
    print(f"Wrote {path}")


if __name__ == "__main__":
    main()
