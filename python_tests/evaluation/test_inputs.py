import numpy as np
import pytest
import torch
from PIL import Image

from sat_ext.data import DataOptions, Splits, TensorSplit
from sat_ext.evaluation.inputs import read_target


@pytest.mark.parametrize(
    ("names", "void", "stored", "expected"),
    [
        ("abc", None, [0, 2, 3, 255], [0, 2, 255, 255]),
        ("abc", 0, [0, 1, 2, 255], [255, 1, 2, 255]),
        ("ab", None, [0, 255, 255, 0], [0, 1, 1, 0]),
    ],
)
def test_a_scene_is_read_like_the_datas_masks(tmp_path, names, void, stored, expected):
    pixels = torch.zeros(1, 1, 1, 4, dtype=torch.uint8)
    split = TensorSplit(pixels, pixels[0])
    data = Splits("scenes", split, split, tuple(names), True, options=DataOptions(void=void))
    Image.fromarray(np.uint8([stored])).save(tmp_path / "scene.png")
    assert read_target(str(tmp_path / "scene.png"), data).tolist() == [expected]


def test_a_scene_can_be_a_training_images_labels():
    pixels = torch.zeros(2, 1, 1, 2, dtype=torch.uint8)
    train = TensorSplit(pixels, torch.tensor([[[0, 0]], [[1, 255]]], dtype=torch.uint8))
    data = Splits("scenes", train, TensorSplit(pixels, pixels[:, 0]), ("a", "b"), dense=True)
    assert read_target("scene:1", data).tolist() == [[1, 255]]
    for wrong in ("scene:2", "scene:-1", "scene:"):
        with pytest.raises(ValueError, match="0 to 1"):
            read_target(wrong, data)
