"""Published models through `load_model` and `load_data`, against their libraries' own pipelines.

    python -m benchmarks.published --photos FOLDER... --models timm/resnet18.a1_in1k --out FILE.json

With `--random-weights`, a torchvision model gets fresh weights and downloads none.
"""

import argparse
import json
import shutil
import tempfile
from collections.abc import Callable
from importlib.metadata import version
from pathlib import Path
from typing import Any

import torch
from PIL import Image
from torch import Tensor

from sat_ext.data import load_data
from sat_ext.models import load_model
from sat_ext.tasks.logits import logits_of

Pipeline = tuple[torch.nn.Module, Callable[[Image.Image], Tensor]]


def own_pipeline(spec: str, weights: Path | None) -> Pipeline:
    """The network and its transform, as each library's manual has it."""
    library, _, name = spec.partition("/")
    if library == "timm":
        import timm

        network = timm.create_model(name, pretrained=True)
        return network, timm.data.create_transform(**timm.data.resolve_model_data_config(network))
    if library == "hf":
        from transformers import AutoImageProcessor, AutoModelForImageClassification

        processor = AutoImageProcessor.from_pretrained(name)
        network = AutoModelForImageClassification.from_pretrained(name, use_safetensors=True)
        return network, lambda image: processor(image, return_tensors="pt").pixel_values[0]
    from torchvision.models import get_model, get_model_weights

    published = get_model_weights(name).DEFAULT
    network = get_model(name, weights=None if weights else published)
    if weights:
        torch.save(network.state_dict(), weights)
    return network, published.transforms()


def compare(spec: str, folders: list[Path], count: int, random: bool, scratch: Path) -> list[Any]:
    weights = scratch / "weights.pt" if random and spec.startswith("torchvision/") else None
    network, transform = own_pipeline(spec, weights)
    model, about = load_model(spec, weights)
    rows = []
    for folder in folders:
        spare, *files = sorted(p for p in folder.rglob("*") if p.suffix in (".png", ".jpg"))
        files = files[:: max(len(files) // count, 1)][:count]
        # A test split keeps the order of its files, and loading needs a training split as well.
        root = Path(tempfile.mkdtemp(dir=scratch))
        for split, chosen in (("test", files), ("train", [spare])):
            (root / split / "0").mkdir(parents=True)
            for number, path in enumerate(chosen):
                shutil.copy(path, root / split / "0" / f"{number:06}{path.suffix}")
        ours, _ = load_data(root, classes=about.labels, **about.input_options()).test.tensors()
        theirs = torch.stack([transform(Image.open(path).convert("RGB")) for path in files])
        found, expected = (
            torch.cat([logits_of(run(batch)) for batch in images.split(10)])
            for run, images in ((model, ours), (network.eval(), theirs))
        )
        levels = 255 * (model.normalize(ours) - theirs).abs() * model.normalize.std
        rows.append(
            {
                "model": spec,
                "random_weights": weights is not None,
                "photos": folder.name,
                "photo_size": "{}x{}".format(*Image.open(files[0]).size),
                "images": len(files),
                "preprocess": str(about.preprocess),
                "equal_predictions": int((found.argmax(1) == expected.argmax(1)).sum()),
                "largest_pixel_difference_255": round(levels.max().item(), 3),
                "largest_logit_difference": round((found - expected).abs().max().item(), 5),
            }
        )
        print(rows[-1], flush=True)
    return rows


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--photos", type=Path, nargs="+", required=True)
    parser.add_argument("--models", nargs="+", required=True)
    parser.add_argument("--images", type=int, default=50, help="Take this many from each folder.")
    parser.add_argument("--random-weights", action="store_true")
    parser.add_argument("--out", type=Path, required=True)
    given = parser.parse_args()
    rows = []
    with tempfile.TemporaryDirectory() as scratch, torch.no_grad():
        for spec in given.models:
            rows += compare(spec, given.photos, given.images, given.random_weights, Path(scratch))
    libraries = ("torch", "torchvision", "timm", "transformers", "pillow")
    result = {"versions": {name: version(name) for name in libraries}, "rows": rows}
    given.out.write_text(json.dumps(result, indent=1) + "\n")


if __name__ == "__main__":
    main()
