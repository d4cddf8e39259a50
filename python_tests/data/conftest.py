import numpy as np
import pytest
from PIL import Image


@pytest.fixture
def write(tmp_path):
    """Save an array or a PIL image under `tmp_path`; without one, distinct noise of `level`."""
    random = np.random.default_rng(0)

    def write(name, image=None, *, level=0, size=(8, 8), **options):
        if image is None:
            image = random.integers(0, 256, (*size, 3), np.uint8)
            image[0, 0] = level  # Tells a test which file an example came from.
        if isinstance(image, np.ndarray):
            image = Image.fromarray(image)
        path = tmp_path / name
        path.parent.mkdir(parents=True, exist_ok=True)
        image.save(path, **options)
        return path

    return write
