import io
from contextlib import nullcontext

import numpy as np
import pytest
import torch
from PIL import Image

from sat_ext.data import DataNotice, TensorSplit, among, fashion_sample, load_data
from sat_ext.data.content import digests_of, find_copies


def photos(count, seed=0, side=32):
    """Smooth random colour images."""
    coarse = np.random.default_rng(seed).integers(0, 256, (count, 4, 4, 3), np.uint8)
    return np.stack([Image.fromarray(image).resize((side, side)) for image in coarse])


def as_split(images):
    images = torch.from_numpy(np.stack([np.atleast_3d(image) for image in images]))
    return TensorSplit(images.permute(0, 3, 1, 2), torch.zeros(len(images), dtype=torch.int64))


def as_jpeg(image):
    file = io.BytesIO()
    image.save(file, "JPEG")
    return Image.open(file)


@pytest.mark.parametrize("options", [{}, {"size": 12, "channels": 1}, {"size": 20, "memory": 0}])
def test_an_image_has_one_digest_wherever_it_lies_and_however_it_is_read(write, tmp_path, options):
    paths = [write(f"jpegs/{n % 2}/{n}.jpg", image) for n, image in enumerate(photos(10))]
    decoded = np.stack([Image.open(path) for path in paths])
    for n, image in enumerate(decoded):
        write(f"pngs/renamed{9 - n}.png", image)
    np.savez(tmp_path / "packed.npz", x=decoded.transpose(0, 3, 1, 2) / 255)
    expected = sorted(as_split(decoded).content_digests().tolist())
    for name in ("jpegs", "pngs", "packed.npz"):
        data = load_data(tmp_path / name, **options)
        found = torch.cat([data.train.content_digests(), data.test.content_digests()])
        assert sorted(found.tolist()) == expected
        assert torch.equal(data.train.subset(torch.tensor([3, 1])).content_digests(), found[[3, 1]])


def test_tiny_images_match_only_exactly_and_grey_is_grey_in_any_channels():
    grey = np.random.default_rng(0).integers(0, 256, (6, 8, 8, 1), np.uint8)
    stored = as_split(grey[:4]).content_digests()
    grey[0, 0, 0] ^= 1
    assert among(as_split(grey.repeat(3, 3)), stored).tolist() == [0, 1, 1, 1, 0, 0]


@pytest.mark.parametrize(
    "change",
    [
        as_jpeg,
        lambda image: image.resize((24, 24)),
        lambda image: as_jpeg(image.resize((80, 50))),
        lambda image: image.convert("L"),
    ],
)
def test_resized_and_compressed_copies_are_recognised(change):
    images = photos(60)
    copies = as_split([change(Image.fromarray(image)) for image in images[20:]])
    stored = as_split(images[:40]).content_digests()
    assert among(copies, stored).tolist() == [True] * 20 + [False] * 20


def test_distinct_images_are_not_taken_for_copies():
    sample = fashion_sample()
    stored = sample.train.content_digests()
    # In parts so small that a single look-alike would count.
    assert not any(
        find_copies(p, stored)[0].any() for p in sample.test.content_digests().split(199)
    )


def test_frames_from_one_camera_are_not_taken_for_copies():
    frames = photos(1) * 0.97 + photos(100, seed=1) * 0.03
    digests = digests_of(frames.astype(np.uint8))
    assert not find_copies(digests[:20], digests[20:])[0].any()


@pytest.mark.parametrize(("copies", "left_out"), [(1, 0), (2, 2)])
def test_a_benchmark_keeps_a_few_look_alikes(tmp_path, copies, left_out):
    images = photos(250, side=16)
    images[:copies] = images[50 : 50 + copies] | 1
    np.savez(tmp_path / "set.npz", x_train=images[:50], x_test=images[50:])
    with pytest.warns(DataNotice) if left_out else nullcontext():
        data = load_data(tmp_path / "set.npz")
    assert np.array_equal(data.train.images.permute(0, 2, 3, 1), images[left_out:50])
    assert not among(data.test, data.train.content_digests()).any()


@pytest.mark.parametrize("memory", [0, 2**30])
def test_a_smaller_jpeg_of_a_test_image_is_not_trained_on(write, tmp_path, memory):
    images = photos(8)
    for n, image in enumerate(images):
        write(f"{'train' if n < 6 else 'test'}/{n % 2}/{n}.png", image)
    write("train/1/copy.jpg", Image.fromarray(images[7]).resize((24, 24)))
    with pytest.warns(DataNotice, match="left out 1 training images"):
        data = load_data(tmp_path, size=32, memory=memory)
    kept = as_split(images[[0, 2, 4, 1, 3, 5]])
    assert all(torch.equal(a[0], b[0]) for a, b in zip(data.train, kept, strict=True))
    assert torch.equal(data.train.content_digests(), kept.content_digests())


def test_identity_goes_by_the_test_images_and_not_by_names(tmp_path):
    images = photos(9)
    for name, test in {"a": images[5:8], "b": images[[7, 5, 6]], "c": images[6:]}.items():
        np.savez(tmp_path / f"{name}.npz", x_train=images[:5], x_test=test)
    a, b, c = (load_data(tmp_path / f"{n}.npz", size=ord(n)).identity for n in "abc")
    assert a == b != c


def test_images_on_any_device_have_the_same_digests(device):
    split = as_split(photos(3))
    moved = TensorSplit(split.images.to(device), split.labels.to(device))
    assert among(moved, split.content_digests()[:2].to(device)).tolist() == [True, True, False]


def test_every_variant_of_a_test_image_is_left_out_of_training(write, tmp_path):
    """Exports that were augmented before they were divided look like this."""
    for n, pixels in enumerate(photos(30)):
        split = "test" if n < 10 else "train"
        write(f"{split}/{n % 2}/{n}.png", pixels)
        write(f"train/{n % 2}/{n}-mirrored.png", pixels[:, ::-1].copy())
        for quality in (75, 85, 95):
            write(f"train/{n % 2}/{n}-{quality}.jpg", pixels, quality=quality)
    with pytest.warns(DataNotice, match="left out 40 training images"):
        assert len(load_data(tmp_path).train) == 100
