"""Three small models on the embedded sample: undefended, adversarially trained and shared."""

import copy
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from pathlib import Path

import torch

from sat_ext.data import Splits, fashion_sample
from sat_ext.data.scenes import fashion_scenes
from sat_ext.evaluation.assessment import Plan, assess
from sat_ext.models import load_model, save_model
from sat_ext.records.results import Entry
from sat_ext.training.loop import Progress
from sat_ext.training.run import train
from sat_ext.training.settings import Settings


@dataclass(frozen=True)
class Demo:
    """The first of `defenses` trains from scratch, and the others fine-tune its model."""

    data: Splits
    model: str
    defenses: dict[str, Settings]
    plan: Plan


def classification() -> Demo:
    base = Settings(defense="none", optimizer="adam", lr=1e-2, epochs=6, flip=False)
    hardened = replace(base, lr=5e-3, epochs=4, sigma=0.7)
    defenses = {
        "undefended": base,
        "adversarial": replace(hardened, defense="adversarial", eps=16 / 255),
        "shared": replace(hardened, defense="shared", eps=36 / 255, sharedness=64),
    }
    return Demo(fashion_sample(), "small-cnn", defenses, Plan())


def segmentation() -> Demo:
    """The attack has to paint one training scene's mask over every test scene."""
    data = fashion_scenes()
    base = Settings(defense="none", optimizer="adam", lr=1e-2, epochs=8, batch_size=16)
    hardened = replace(base, epochs=5, sigma=0.7)
    defenses = {
        "undefended": base,
        "adversarial": replace(hardened, defense="adversarial", eps=8 / 255),
        "shared": replace(hardened, defense="shared", eps=20 / 255, sharedness=16),
    }
    plan = Plan(target=data.train[0][1], rate=0.9, test_images=50)
    return Demo(data, "small-fcn", defenses, plan)


def run_demo(
    demo: Demo,
    out: Path,
    seed: int,
    device: torch.device,
    progress: Callable[[Progress], None],
) -> Iterator[Entry]:
    """Yield each model's entry. `progress` is that of `train`."""
    torch.manual_seed(seed)
    channels, height, width = demo.data.shape
    start, description = load_model(
        demo.model, classes=demo.data.class_names, channels=channels, size=(height, width)
    )
    for number, (name, settings) in enumerate(demo.defenses.items()):
        model = copy.deepcopy(start) if number else start
        settings = replace(settings, seed=seed)
        entry = train(model, demo.data, settings, name=name, device=device, progress=progress)
        save_model(out / name, model, description)
        plan = replace(demo.plan, seed=seed)
        measured = assess(model, demo.data, plan, out=out / name)
        yield Entry.parse(entry).measured(measured).but(folder=name)
