"""How soon the DeepFool-based universal attack reaches a fooling rate, against ART's.

    python benchmarks/deepfool.py --data cifar10 --model RUN_FOLDER

Both get the same images, no labels, and the published settings. ART runs first, to 80% or its last
pass; ours is then timed to the rate that ART ended with. ART looks at its rate only after a whole
pass, so every fifth of its perturbations is also scored afterwards, to see when it first got there.
"""

import argparse
import json
import os
import random
import statistics
import time
from pathlib import Path
from unittest import mock

import art
import numpy as np
import torch
from art.attacks.evasion import universal_perturbation
from art.estimators.classification import PyTorchClassifier

import sat_ext
from sat_ext.attacks.deepfool import DeepFool
from sat_ext.cli.options import radius
from sat_ext.training.inputs import load_for_training


def fooling_rate(model, x):
    @torch.no_grad()
    def predict(images):
        return torch.cat([model(part).argmax(1) for part in images.split(100)])

    clean = predict(x)
    return lambda delta: (predict((x + delta).clamp(0, 1)) != clean).float().mean().item()


def ours(model, x, eps, rate):
    start = time.perf_counter()
    # Our own check runs in bf16, so ask for a little more.
    method = DeepFool(rate=min(rate + 0.03, 1))
    delta = sat_ext.universal_attack(model, x, eps, method=method).delta.cpu()
    return {"seconds": time.perf_counter() - start}, delta.to(x.device)


def theirs(model, x, classes, options, rate_of):
    classifier = PyTorchClassifier(
        model, torch.nn.CrossEntropyLoss(), x.shape[1:], classes, clip_values=(0, 1)
    )
    inner = {"max_iter": 10, "epsilon": 0.02, "nb_grads": 10, "verbose": False}
    attack = universal_perturbation.UniversalPerturbation(
        classifier, "deepfool", inner, 0.2, options.passes, options.eps, verbose=False
    )
    trail, project = [], universal_perturbation.projection

    def recording(*arguments):
        trail.append((time.perf_counter(), project(*arguments)))
        return trail[-1][1]

    start = time.perf_counter()
    with mock.patch.object(universal_perturbation, "projection", recording):
        attack.generate(np.ascontiguousarray(x.cpu().numpy()))
    seconds = time.perf_counter() - start
    delta = torch.from_numpy(attack.noise).to(x.device)
    rate = rate_of(delta)
    good = (
        when - start
        for when, noise in trail[4::5]
        if rate_of(torch.from_numpy(noise).to(x.device)) >= rate
    )
    return {"seconds": seconds, "seconds to first": next(good, seconds)}, delta


def main():
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("--data", default="cifar10")
    parser.add_argument("--model", required=True, help="a trained run's folder")
    parser.add_argument("--images", type=int, default=1000)
    parser.add_argument("--eps", type=radius, default=10 / 255)
    parser.add_argument("--passes", type=int, default=5, help="of ART")
    parser.add_argument("--seeds", type=int, default=3)
    parser.add_argument("--out", type=Path, help="a JSON file for the results")
    options = parser.parse_args()

    device = "cuda" if torch.cuda.is_available() else "cpu"
    model, description, data = load_for_training(options.data, options.model)
    model.to(device)
    x, held_out = (
        split.subset(torch.arange(count)).tensors()[0].contiguous().to(device)
        for split, count in ((data.train, options.images), (data.test, 1000))
    )
    rates = {"fitted": fooling_rate(model, x), "held out": fooling_rate(model, held_out)}
    attacks = {
        "art": lambda: theirs(model, x, data.classes, options, rates["fitted"]),
        "sat_ext": lambda: ours(model, x, options.eps, runs["art"][-1]["fitted"]),
    }
    runs = {name: [] for name in attacks}
    for seed in range(options.seeds):
        for name, attack in attacks.items():
            random.seed(seed)
            torch.manual_seed(seed)
            times, delta = attack()
            runs[name].append(times | {split: rate(delta) for split, rate in rates.items()})
            print(name, runs[name][-1], flush=True)

    def median(name, key):
        return statistics.median(run[key] for run in runs[name])

    results = {
        "format_version": 1,
        "torch": torch.__version__,
        "art": art.__version__,
        "device": torch.cuda.get_device_name() if x.is_cuda else f"{os.cpu_count()} CPU cores",
        "model": description.spec,
        "data": data.name,
        **{key: getattr(options, key) for key in ("images", "eps", "passes")},
        "runs": runs,
        "times sooner": median("art", "seconds") / median("sat_ext", "seconds"),
        "than its first": median("art", "seconds to first") / median("sat_ext", "seconds"),
    }
    print(f"{results['times sooner']:.1f}x sooner; {results['than its first']:.1f}x than its first")
    if options.out:
        options.out.write_text(f"{json.dumps(results, indent=1)}\n")


if __name__ == "__main__":
    main()
