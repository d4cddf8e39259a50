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
# The articles are centred, so shifting them only makes the task harder.
FASHION_AUGMENT = Augment(flip=True)


def fashion_sample() -> Splits:
    """A class-balanced sample of Fashion-MNIST's two official splits, in memory."""
    train, test = (
        TensorSplit(torch.from_numpy(x).squeeze(3).unsqueeze(1), torch.from_numpy(y))
        for x, y in fashion_arrays().values()
    )
    return Splits("fashion-sample", train, test, FASHION_CLASSES, augment=FASHION_AUGMENT)


def fashion_arrays() -> dict[str, tuple[np.ndarray, np.ndarray]]:
    """The sample's "train" and "test" split as uint8 images [N, 28, 28, 1] and int64 labels."""
    resource = files("sat_ext.data") / "assets" / "fashion_sample.npz"
    with resource.open("rb") as file, np.load(file) as archive:
        columns, y_train, y_test = archive["columns"], archive["y_train"], archive["y_test"]
    # Clothes vary less down a column than along a row, so columns compress 4% better.
    images = columns.transpose(0, 2, 1).copy()[..., None]
    return {
        "train": (images[: len(y_train)], y_train.astype(np.int64)),
        "test": (images[len(y_train) :], y_test.astype(np.int64)),
    }
