import numpy as np
import pytest
import torch
from PIL import Image
from torch import nn

from sat_ext import evaluate
from sat_ext.data import DataOptions, Splits, TensorSplit
from sat_ext.evaluation.inputs import load_for_attack, read_target

pytestmark = pytest.mark.filterwarnings("ignore::sat_ext.data.DataNotice")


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


class Nearest(nn.Module):
    """A model without layers: the class of a pixel is the nearest of these grey levels."""

    def __init__(self, levels, after=lambda logits: logits):
        super().__init__()
        self.levels, self.after = torch.tensor(levels).view(-1, 1, 1), after

    def forward(self, x):
        return self.after(-(x * 255 - self.levels).abs())


def segmenter():
    return Nearest([60, 120, 180])


def sorted_as_text():
    levels = [20 * int(name) for name in sorted(map(str, range(12)))]
    return Nearest(levels, lambda logits: logits.mean((2, 3)))


def detector():
    return nn.Sequential(nn.Conv2d(1, 5, 1), nn.Flatten(2))


def test_a_model_without_layers_decides_how_masks_are_read(tmp_path):
    masks = np.random.default_rng(0).integers(4, size=(10, 8, 8), dtype=np.uint8)
    np.savez(data := str(tmp_path / "scenes.npz"), x=masks * 60, y=masks)
    with pytest.raises(ValueError, match="set first_class to 1"):
        load_for_attack(data, f"{__name__}:segmenter")
    model, splits, _ = load_for_attack(data, f"{__name__}:segmenter", void=0)
    assert evaluate(model, splits.test).mean_iou == 1
    assert "cannot be checked" in splits.notices[0]


def test_a_model_without_layers_is_asked_for_its_order_and_a_detector_for_a_task(tmp_path):
    for number in range(60):
        (folder := tmp_path / str(number % 12)).mkdir(exist_ok=True)
        Image.new("L", (8, 8), number % 12 * 20 + number // 12).save(folder / f"{number}.png")
    with pytest.raises(ValueError, match="Set class_order"):
        load_for_attack(str(tmp_path), f"{__name__}:sorted_as_text")
    model, data, _ = load_for_attack(
        str(tmp_path), f"{__name__}:sorted_as_text", class_order="text"
    )
    assert evaluate(model, data.test).accuracy == 1
    with pytest.raises(ValueError, match=r"returns \[2, 5, 64\].*task="):
        load_for_attack(str(tmp_path), f"{__name__}:detector")
