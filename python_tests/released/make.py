"""How `stored/` was made, with release 0.1.0 (commit 8e37403) first on the Python path.

Never run it with later code: the files are worth keeping only as that release wrote them. A later
format gets a folder of its own. The reports' pages and figures were left out for their size.
"""

import os
import shutil
from pathlib import Path

import numpy as np
from PIL import Image

TRAIN = "train --model finished --epochs 2 --batch-size 16 --precision fp32 --no-measure"
STOPPED = {
    "shared": "--data tiny.npz --defense shared --sharedness 8",
    "warm": "--data tiny.npz --defense warm",
    "free": "--data photos --defense free --held-out 0.25",
    "pool": "--data tiny.npz --defense fictitious-play --pool-images 16 --pool-passes 1",
}
FINISHED = {
    "finished": "train --data tiny.npz --model small-cnn:4 --defense none --optimizer adam "
    "--lr 0.02 --epochs 8 --batch-size 16 --precision fp32 --budget 200",
    "evaluated": "evaluate --data tiny.npz --model finished --method spgd --budget 200",
    "aimed": "attack --data tiny.npz --model finished --eps 80/255 --budget 200 "
    "--target Bag --mask mask.png",
}
RECIPE = """\
format_version = 1
data = "tiny.npz"
model = "finished"
max_accuracy_loss = "20%"

[train]
epochs = 1
batch_size = 16
precision = "fp32"

[grid]
defense = "shared"
sharedness = 8
eps = ["8/255", "24/255"]

[attack]
method = "spgd"
analyses = false
options = { steps = 4, cap = false }
"""


def write_photos():
    """The images of `tiny.npz` as class folders with no test split."""
    arrays = np.load("tiny.npz")
    for number, (image, label) in enumerate(zip(arrays["x_train"], arrays["y_train"], strict=True)):
        folder = Path("photos", arrays["class_names"][label])
        folder.mkdir(parents=True, exist_ok=True)
        Image.fromarray(image).save(folder / f"{number}.png")


def write_inputs():
    from sat_ext.data.sample import fashion_arrays

    arrays = {"class_names": np.array(["Bag", "Sneaker", "Trouser"])}
    for (split, (x, y)), count in zip(fashion_arrays().items(), (32, 16), strict=True):
        rows = np.stack([np.flatnonzero(y == kind)[:count] for kind in (8, 7, 1)], 1).flatten()
        arrays[f"x_{split}"] = x[rows, 2:26:2, 2:26:2, 0]
        arrays[f"y_{split}"] = np.arange(len(rows)) % 3
    np.savez_compressed("tiny.npz", **arrays)
    Image.fromarray(np.tri(12, dtype=bool)).save("mask.png")
    Path("recipe.toml").write_text(RECIPE)


def make():
    from sat_ext.cli import main
    from sat_ext.cli.progress import Display
    from sat_ext.sweep import Sweep, read_recipe
    from sat_ext.training import loop

    write_inputs()
    write_photos()
    for name, line in FINISHED.items():
        assert main([*line.split(), "--out", name]) == 0

    def interrupt(_, progress):
        if progress.record:
            raise KeyboardInterrupt

    loop._TRAINING_PER_SAVING = 0  # Or so short an epoch would get no checkpoint.
    Display.training = interrupt
    for name, line in STOPPED.items():
        assert main([*TRAIN.split(), *line.split(), "--out", f"stopped-{name}"]) == 130
    cells = Sweep(read_recipe("recipe.toml"), "sweep", "cpu").run()
    next(cells), next(cells)
    for folder in ("photos", *Path().glob("*/report-figures")):
        shutil.rmtree(folder)
    for page in Path().glob("*/report.html"):
        page.unlink()


if __name__ == "__main__":
    os.chdir(Path(__file__).with_name("stored"))
    make()
