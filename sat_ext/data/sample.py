"""The Fashion-MNIST sample embedded in the package."""

from importlib.resources import files

import numpy as np
import torch

from sat_ext.data.splits import Augment, Splits, TensorSplit

FASHION_CLASSES = (
    "T-shirt/top",
    "Trouser",
    "Pullover",
    "Dress",
    "Coat",
    "Sandal",
    "Shirt",
    "Sneaker",
    "Bag",
    "Ankle boot",
)


def fashion_sample() -> Splits:
    """A class-balanced sample of Fashion-MNIST's two official splits, in memory."""
    resource = files("sat_ext.data") / "assets" / "fashion_sample.npz"
    with resource.open("rb") as file, np.load(file) as archive:
        columns, y_train, y_test = (
            torch.from_numpy(archive[key]) for key in ("columns", "y_train", "y_test")
        )
    # Clothes vary less down a column than along a row, so columns compress 4% better.
    images = columns.mT.unsqueeze(1).contiguous()
    train = TensorSplit(images[: len(y_train)], y_train.long())
    test = TensorSplit(images[len(y_train) :], y_test.long())
    return Splits("fashion-sample", train, test, FASHION_CLASSES, augment=Augment(flip=True))
