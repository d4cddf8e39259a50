import numpy as np
import pytest
from PIL import Image


@pytest.fixture
def photos(tmp_path):
    """Two class folders of noise, wide and tall, whose margins are odd when they are cropped."""
    rng = np.random.default_rng(0)
    for split, count in (("train", 4), ("test", 2)):
        for name in ("cat", "dog"):
            (folder := tmp_path / "photos" / split / name).mkdir(parents=True)
            for number in range(count):
                shape = (61, 90, 3) if number % 2 else (77, 52, 3)
                Image.fromarray(rng.integers(256, size=shape, dtype=np.uint8)).save(
                    folder / f"{number}.png"
                )
    return tmp_path / "photos"


@pytest.fixture
def originals(photos):
    """The test images, in the order in which they are loaded."""
    return [Image.open(path).convert("RGB") for path in sorted(photos.glob("test/*/*.png"))]
