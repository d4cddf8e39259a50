"""How strong the default universal attack is, beside the published ones.

    python benchmarks/strength.py radii --data cifar10 --models RUN... --out FILE.json
    python benchmarks/strength.py fooling --data PHOTOS --models timm/NAME --out FILE.json
    python benchmarks/strength.py curve --data cifar10 --models RUN... --out FILE.json
    python benchmarks/strength.py confidence --data cifar10 --models RUN --out FILE.json

`radii` finds each model's eps_uni with the default attack, ten times its budget, and S-PGD. The
dearer rivals attack once, at the default's radius: one under the rate there has a larger eps_uni.
`fooling` compares held-out fooling rates at one radius and equal cost, without labels.
`curve` is the error at fixed radii under a large budget, which one radius for one rate can hide.
`confidence` scales the logits, which changes no prediction, and searches with S-PGD.
Results are saved as they come, and a second run fills in only what is missing.
"""

import argparse
import json
import random
import statistics
import time
from functools import partial
from pathlib import Path

import numpy as np
import torch

import sat_ext
from sat_ext.cli.options import radius
from sat_ext.data import TensorSplit
from sat_ext.evaluation.inputs import load_for_attack
from sat_ext.files import write_json
from sat_ext.runtime.model import infer
from sat_ext.tasks.logits import logits_of


def search(model, fit, test, **options):
    found = sat_ext.universal_robustness(model, fit, test, **options)
    return {
        "eps": found.eps,
        "gradients": found.perturbation.evaluations,
        "reliable": found.reliable,
    }


def attack(model, fit, test, eps, **options):
    uap = sat_ext.universal_attack(model, fit, eps, **options)
    return {"rate": sat_ext.evaluate(model, test, uap).success_rate, "gradients": uap.evaluations}


def art(model, fit, test, eps, images):
    """One pass of ART's DeepFool-based attack, with the published settings."""
    from art.attacks.evasion import UniversalPerturbation
    from art.estimators.classification import PyTorchClassifier

    x = fit.spread(images).tensors()[0].contiguous()
    classes = infer(model, x[:1], logits_of).shape[1]
    wrapped = PyTorchClassifier(
        model, torch.nn.CrossEntropyLoss(), x.shape[1:], classes, clip_values=(0, 1)
    )
    inner = {"max_iter": 10, "epsilon": 0.02, "nb_grads": 10, "verbose": False}
    theirs = UniversalPerturbation(wrapped, "deepfool", inner, 0.2, 1, eps, verbose=False)
    theirs.generate(x.numpy())
    uap = sat_ext.Perturbation(torch.from_numpy(np.float32(theirs.noise))[0], eps)
    return {"rate": sat_ext.evaluate(model, test, uap).success_rate}


def radii(measure, model, fit, test, options):
    ours = measure("default", partial(search, model, fit, test))
    measure("S-PGD", partial(search, model, fit, test, method="spgd"))
    measure("10x default", partial(search, model, fit, test, budget=10 * ours["gradients"]))
    once = partial(attack, model, fit, test, ours["eps"])
    one = measure("default, one attack", once)["gradients"]
    measure("SGA, twice its cost", partial(once, method="sga", budget=2 * one))
    measure("DeepFool, its cost", partial(once, method="deepfool", budget=one))
    measure("ART", partial(art, model, fit, test, ours["eps"], options.art_images))


def fooling(measure, model, fit, test, options):
    once = partial(attack, model, fit, test, options.eps)
    cost = measure("default", once)["gradients"]
    measure("S-PGD, equal cost", partial(once, method="spgd", budget=cost))
    measure("SGA, equal cost", partial(once, method="sga", budget=cost))
    measure("SGA, twice the cost", partial(once, method="sga", budget=2 * cost))


def curve(measure, model, fit, test, options):
    for levels in options.levels:
        once = partial(attack, model, fit, test, levels / 255, budget=options.budget)
        measure(f"default at {levels:g}", once)


class Scale(torch.nn.Module):
    def __init__(self, factor):
        super().__init__()
        self.factor = factor

    def forward(self, logits):
        return logits * self.factor


def confidence(measure, model, fit, test, options):
    for factor in (1, 4, 16):
        scaled = torch.nn.Sequential(model, Scale(factor))
        measure(f"S-PGD, logits times {factor}", partial(search, scaled, fit, test, method="spgd"))


KINDS = {kind.__name__: kind for kind in (radii, fooling, curve, confidence)}


def as_predicted(model, split):
    """With the model's own predictions as labels, the error rate is the fooling rate."""
    labels = [infer(model, x / 255, logits_of).argmax(1).cpu() for x in split.images.split(16)]
    return TensorSplit(split.images, torch.cat(labels))


def table(runs):
    """Markdown: mean, least and most over the seeds, in grey levels or percent."""

    def cell(results):
        if not results:
            return ""
        key, unit, scale = ("eps", "", 255) if "eps" in results[0] else ("rate", "%", 100)
        values = [result[key] * scale for result in results]
        spread_ = f" ({min(values):.1f}-{max(values):.1f})" * (len(values) > 1)
        return f"{statistics.mean(values):.1f}{unit}{spread_}"

    names = dict.fromkeys(name for attacks in runs.values() for name in attacks if attacks[name])
    rows = [["", *runs], ["---"] * (len(runs) + 1)]
    rows += [[n, *(cell(list(runs[m].get(n, {}).values())) for m in runs)] for n in names]
    return "\n".join(f"| {' | '.join(row)} |" for row in rows)


def main():
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("kind", choices=KINDS)
    parser.add_argument("--data", required=True)
    parser.add_argument("--models", nargs="+", required=True)
    parser.add_argument("--out", type=Path, required=True)
    parser.add_argument("--seeds", type=int, default=3)
    parser.add_argument("--eps", type=radius, default=10 / 255, help="for `fooling`")
    parser.add_argument(
        "--levels", type=float, nargs="+", default=[8, 14, 20, 26], help="for `curve`"
    )
    parser.add_argument("--budget", type=int, default=50_000, help="for `curve`")
    parser.add_argument("--held-out", type=float, help="the share of a folder to score on")
    parser.add_argument("--test-images", type=int, default=1000)
    parser.add_argument("--art-images", type=int, default=1000)
    parser.add_argument("--rivals", nargs="*", help="run only rows that begin with these words")
    options = parser.parse_args()

    device = "cuda" if torch.cuda.is_available() else "cpu"
    results = json.loads(options.out.read_text()) if options.out.exists() else {"runs": {}}
    results |= {"format_version": 1, "torch": torch.__version__, "device": device}
    results |= {
        key: getattr(options, key) for key in ("kind", "test_images", "art_images", "budget")
    }

    def measure(model_name, seed, name, function):
        seeds = results["runs"].setdefault(model_name, {}).setdefault(name, {})
        wanted = options.rivals is None or name.startswith(("default", *options.rivals))
        if wanted and str(seed) not in seeds:
            random.seed(seed)
            torch.manual_seed(seed)
            start = time.perf_counter()
            seeds[str(seed)] = function()
            write_json(options.out, results)
            print(model_name, seed, name, seeds[str(seed)], f"{time.perf_counter() - start:.0f} s")
        return seeds.get(str(seed))

    for spec in options.models:
        model, data, _ = load_for_attack(options.data, spec, held_out=options.held_out)
        fit, test = data.train, data.test.spread(options.test_images)
        model.to(device)
        if options.kind == "fooling":
            fit, test = as_predicted(model, fit), as_predicted(model, test)
        for seed in range(options.seeds):
            KINDS[options.kind](partial(measure, Path(spec).name, seed), model, fit, test, options)
    print(table(results["runs"]))


if __name__ == "__main__":
    main()
