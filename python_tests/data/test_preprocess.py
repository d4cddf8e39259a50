import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image
from torchvision import transforms

from sat_ext.data import DataOptions, Preprocess, load_data
from sat_ext.data.fitting import Fit

SIDES = st.integers(5, 60)
SHAPES = [(37, 50), (64, 41), (24, 24), (19, 90), (33, 32)]


def noise(height, width):
    return np.random.default_rng(height * width).integers(0, 256, (height, width, 3), np.uint8)


def ours(how, pixels):
    return Fit.of(DataOptions(preprocess=how), 3, None, False).image(pixels)


@given(
    st.tuples(SIDES, SIDES),
    SIDES | st.tuples(SIDES, SIDES),
    st.tuples(SIDES, SIDES),
    st.sampled_from(["nearest", "bilinear", "bicubic", "lanczos"]),
)
def test_torchvisions_pipeline_bit_for_bit(shape, resize, crop, interpolation):
    steps = [
        transforms.Resize(resize, transforms.InterpolationMode(interpolation)),
        transforms.CenterCrop(crop),
        transforms.PILToTensor(),
    ]
    expected = transforms.Compose(steps)(Image.fromarray(noise(*shape)))
    assert torch.equal(ours(Preprocess(resize, crop, interpolation), noise(*shape)), expected)


@pytest.mark.parametrize(("mode", "resize"), [("center", 27), ("squash", (27, 27))])
def test_timms_pipeline_bit_for_bit(mode, resize):
    timm = pytest.importorskip("timm.data")
    theirs = timm.create_transform(
        24, interpolation="bicubic", crop_pct=0.875, crop_mode=mode, normalize=False
    )
    for shape in SHAPES:
        found = ours(Preprocess(resize, (24, 24), "bicubic"), noise(*shape))
        assert torch.equal(found, theirs(Image.fromarray(noise(*shape))))


@pytest.mark.parametrize("resize", [27, 21])
def test_hugging_faces_pipeline_bit_for_bit(resize):
    theirs = pytest.importorskip("transformers").CLIPImageProcessorPil(
        size={"shortest_edge": resize}, crop_size=24, do_rescale=False, do_normalize=False
    )
    for shape in SHAPES:
        found = ours(Preprocess(resize, (24, 24), "bicubic", "down"), noise(*shape))
        assert np.array_equal(found, theirs(Image.fromarray(noise(*shape)))["pixel_values"][0])


@pytest.mark.parametrize("name", ["files", "packed.npz"])
def test_a_published_size_brings_its_crop_unless_the_model_is_trained_anew(write, tmp_path, name):
    images = np.stack([noise(24, 24), noise(24, 24)[::-1]])
    for n, role in enumerate(("train", "test")):
        write(f"files/{role}/0/{n}.png", images[n])
    write("files/train/1/other.png", size=(24, 24))
    np.savez(tmp_path / "packed.npz", x_train=images[:1], x_test=images[1:])
    how, path = Preprocess(30, (24, 24), "bicubic"), tmp_path / name
    assert how.size == (24, 24)
    for options in ({"preprocess": how}, {"size": how.size, "classes": 2}):
        data = load_data(path, **options)
        assert torch.equal(data.test.images[0], ours(how, images[1]))
        assert data.options.preprocess == how
    assert np.array_equal(load_data(path, size=how.size).test.images[0].permute(1, 2, 0), images[1])


def test_masks_follow_their_images(tmp_path):
    masks = np.random.default_rng(0).integers(0, 3, (5, 4, 8), np.uint8)
    np.savez(tmp_path / "set.npz", x=masks * 100, y=masks)
    data = load_data(tmp_path / "set.npz", preprocess=Preprocess(8, (10, 6), "nearest"))
    assert torch.equal(data.train.labels[:, 1:9] * 100, data.train.images[:, 0, 1:9])
    assert (data.train.labels[:, [0, 9]] == 255).all()
    assert load_data(tmp_path / "set.npz", preprocess=Preprocess(6)).shape == (1, 6, 12)
