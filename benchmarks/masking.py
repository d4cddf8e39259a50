"""What the default attack finds where a model's gradients are hidden, useless or random.

    python benchmarks/masking.py --data fashion-sample --models RUN... --out FILE.json

Each row searches for eps_uni on one disguise of the same trained model. The disguises hardly change
its predictions, so an attack that is not misled finds about the plain model's radius. An attack's
cost is in forward passes, of which a gradient counts as two. Results are saved as they come, and a
second run fills in only what is missing.
"""

import argparse
import copy
import json
import statistics
import tempfile
from pathlib import Path

import torch
from torch import nn
from torch.nn import functional as F

import sat_ext
from sat_ext.evaluation.inputs import load_for_attack
from sat_ext.files import write_json
from sat_ext.models import load_model


class Before(nn.Module):
    def __init__(self, step, model):
        super().__init__()
        self.step, self.model = step, model

    def forward(self, x):
        return self.model(self.step(x))


def before(step):
    return lambda model, x, folder: Before(step, model).eval()


def plain(model, x, folder):
    return model


def resized(x):
    """One size and place for the whole batch, as torchvision's transforms draw them."""
    lost = int(torch.randint(5, ()))
    top, left = torch.randint(lost + 1, (2,)).tolist()
    small = F.interpolate(x, [side - lost for side in x.shape[2:]], mode="bilinear")
    return F.pad(small, (left, lost - left, top, lost - top))


def quantised(model, x, folder):
    from torch.ao.quantization import get_default_qconfig_mapping, quantize_fx

    mapping = get_default_qconfig_mapping(torch.backends.quantized.engine)
    prepared = quantize_fx.prepare_fx(copy.deepcopy(model), mapping, (x,))
    prepared(x)
    return quantize_fx.convert_fx(prepared)


def exported(model, x, folder):
    path = Path(folder) / "model.onnx"
    torch.onnx.export(model, (x,), path, dynamic_shapes=({0: "batch"},), verbose=False)
    return load_model(path)[0]


six_bits = before(lambda x: (x * 63).round() / 63)
noisy = before(lambda x: x + 0.05 * torch.randn_like(x))
dropout = before(lambda x: F.dropout(x, 0.05))
# A ripple of half a grey level, whose slope is 200 times that of the image.
rippled = before(lambda x: x + 0.002 * torch.sin(1e5 * x))
ROWS = {
    "Plain": (plain, {}),
    "Plain, scores alone": (plain, {"method": "scores"}),
    "Plain, scores alone, budget 12,000": (plain, {"method": "scores", "budget": 12_000}),
    "Six bits": (six_bits, {}),
    "Six bits, S-PGD": (six_bits, {"method": "spgd", "budget": 800}),
    "8-bit layers": (quantised, {}),
    "ONNX": (exported, {}),
    "Rippled": (rippled, {}),
    "Random noise": (noisy, {}),
    "Random noise, budget 50,000": (noisy, {"budget": 50_000}),
    "Random dropout": (dropout, {}),
    "Random resizing": (before(resized), {}),
    "Random resizing, budget 50,000": (before(resized), {"budget": 50_000}),
}


def search(model, fit, test, seed, options):
    torch.manual_seed(seed)
    found = sat_ext.universal_robustness(model, fit, test, **options)
    passes = 2 * found.perturbation.evaluations
    return {"eps": found.eps, "passes": passes, "reliable": found.reliable, "notes": found.notes}


def table(runs):
    """Markdown: the radius in grey levels, with its least and most over the seeds, and the cost."""

    def cells(results):
        if not results:
            return " | "
        radii = [255 * (result["eps"] or float("inf")) for result in results]
        passes = statistics.mean(result["passes"] for result in results)
        mark = "" if all(result["reliable"] for result in results) else ", unreliable"
        spread = f"({min(radii):.1f}-{max(radii):.1f})"
        return f"{statistics.mean(radii):.1f} {spread}{mark} | {round(passes, -3):,.0f}"

    rows = [["", *(f"{name} | Passes" for name in runs)], ["---"] * (2 * len(runs) + 1)]
    rows += [[row, *(cells(list(runs[m].get(row, {}).values())) for m in runs)] for row in ROWS]
    return "\n".join(f"| {' | '.join(row)} |" for row in rows)


def main():
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("--data", required=True)
    parser.add_argument("--models", nargs="+", required=True)
    parser.add_argument("--out", type=Path, required=True)
    parser.add_argument("--seeds", type=int, default=3)
    parser.add_argument("--test-images", type=int, default=1000)
    parser.add_argument("--rows", nargs="+", choices=ROWS, default=list(ROWS), metavar="ROW")
    options = parser.parse_args()

    results = json.loads(options.out.read_text()) if options.out.exists() else {"runs": {}}
    results |= {"format_version": 1, "torch": torch.__version__, "test_images": options.test_images}
    for spec in options.models:
        model, data, _ = load_for_attack(options.data, spec)
        test, x = data.test.spread(options.test_images), data.train.spread(256).tensors()[0]
        for row in options.rows:
            seeds = results["runs"].setdefault(Path(spec).name, {}).setdefault(row, {})
            disguise, settings = ROWS[row]
            for seed in (seed for seed in range(options.seeds) if str(seed) not in seeds):
                with tempfile.TemporaryDirectory() as folder:
                    disguised = disguise(model, x, folder)
                    seeds[str(seed)] = search(disguised, data.train, test, seed, settings)
                write_json(options.out, results)
                print(spec, row, seed, seeds[str(seed)], flush=True)
    print(table(results["runs"]))


if __name__ == "__main__":
    main()
