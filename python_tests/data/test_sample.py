import subprocess
import sys
from importlib.resources import files

import torch

from sat_ext.data import fashion_sample, load_data


def test_the_sample_is_balanced_small_and_licensed():
    splits = fashion_sample()
    assert splits.train.labels.bincount().tolist() == [760] * 10
    assert splits.test.labels.bincount().tolist() == [200] * 10
    assets = files("sat_ext.data") / "assets"
    assert len((assets / "fashion_sample.npz").read_bytes()) <= 3_500_000
    assert "Zalando" in (assets / "fashion_sample.LICENSE.txt").read_text()


def test_it_starts_like_the_official_splits_and_is_upright():
    splits = fashion_sample()
    assert splits.train.labels[:6].tolist() == [9, 0, 0, 3, 0, 2]
    assert splits.test.labels[:6].tolist() == [9, 2, 1, 1, 6, 1]
    x, y = splits.train[0]
    assert (x.shape, x.dtype, y.dtype) == ((1, 28, 28), torch.float32, torch.int64)
    assert (x * 255).round().sum() == 76247
    trousers = splits.train.images[splits.train.labels == 1, 0].float().mean(0)
    assert trousers[:, :5].mean() < trousers[:5].mean() / 10


def test_load_data_finds_no_test_image_among_the_training_images():
    loaded, sample = load_data("fashion-sample"), fashion_sample()
    assert torch.equal(loaded.train.images, sample.train.images)
    assert torch.equal(loaded.test.labels, sample.test.labels)


def test_importing_loads_no_heavy_or_optional_library():
    code = (
        "import sys, sat_ext.data, sat_ext.models; sat_ext.data.fashion_sample();"
        "print([m for m in ('torchvision', 'timm', 'transformers') if m in sys.modules])"
    )
    assert subprocess.check_output([sys.executable, "-c", code], text=True).strip() == "[]"
