import struct
import zlib

import numpy as np
import pytest
from PIL import Image

from sat_ext.data import load_data
from sat_ext.data.fitting import Fit
from sat_ext.data.images import inspect, read_image, read_mask, read_pixels


def palette(indices, colours):
    image = Image.fromarray(np.array(indices, np.uint8))
    image.putpalette(colours)
    return image


@pytest.mark.parametrize(
    ("name", "image", "seen"),
    [
        ("upper.JPG", Image.new("RGB", (8, 8), (200, 40, 90)), (200, 40, 90)),
        ("grey.png", Image.new("L", (8, 8), 77), (77, 77, 77)),
        ("deep.png", np.full((8, 8), 77 * 257, np.uint16), (77, 77, 77)),
        ("clear.png", Image.new("RGBA", (8, 8), (9, 9, 9, 0)), (255, 255, 255)),
        ("half.png", Image.new("RGBA", (8, 8), (255, 0, 0, 128)), (255, 127, 127)),
        ("print.jpg", Image.new("CMYK", (8, 8), (255, 0, 0, 0)), (0, 255, 255)),
        ("palette.gif", palette(np.ones((8, 8)), [0, 0, 0, 10, 200, 30]), (10, 200, 30)),
        ("bits.bmp", Image.new("1", (8, 8), 1), (255, 255, 255)),
    ],
)
def test_images_read_as_people_see_them(write, name, image, seen):
    pixels = Fit((3, 8, 8), None).image(read_pixels(write(name, image)))
    np.testing.assert_allclose(pixels[:, 4, 4], seen, atol=2)


def test_exif_rotation_is_applied_to_images_and_masks(write):
    stored = np.arange(6, dtype=np.uint8).reshape(2, 3)
    exif = Image.Exif()
    exif[0x0112] = 6  # Shown turned a quarter clockwise.
    path = write("turned.png", stored, exif=exif)
    assert np.array_equal(read_image(path), np.rot90(stored, -1))
    assert np.array_equal(read_mask(path), np.rot90(stored, -1))


def test_fitting_crops_the_middle_and_does_not_squash():
    wide = np.zeros((8, 32), np.uint8)
    wide[:, 8:24] = 255
    assert (Fit((1, 4, 4), None).image(wide[..., None]) == 255).all()


def test_mask_values_are_palette_indices(write):
    path = write("mask.png", palette([[0, 1, 2]], [9, 9, 9, 128, 0, 0, 0, 128, 0]))
    assert read_mask(path).tolist() == [[0, 1, 2]]
    assert read_mask(write("rgb.png", Image.new("RGB", (1, 1), (3, 3, 3)))).tolist() == [[3]]


@pytest.mark.parametrize(
    ("name", "image", "reason"),
    [
        ("colour.png", Image.new("RGB", (2, 2), (128, 64, 128)), "colour"),
        ("lossy.jpg", Image.new("L", (2, 2)), "JPEG"),
        ("deep.png", np.full((2, 2), 300, np.uint16), "0..255"),
    ],
)
def test_masks_without_class_numbers_are_refused(write, name, image, reason):
    with pytest.raises(ValueError, match=f"{name}.*{reason}"):
        read_mask(write(name, image))


@pytest.mark.parametrize("memory", [0, 2**30])
@pytest.mark.parametrize("name", ["cut.jpg", "cut.png"])
@pytest.mark.parametrize("kept", [0, 0.7])
def test_a_truncated_image_is_named_at_once(write, tmp_path, name, kept, memory):
    for index in range(4):
        write(f"{index % 2}/{index}.png")
    path = write(f"0/{name}", size=(64, 64))
    path.write_bytes(path.read_bytes()[: int(path.stat().st_size * kept)])
    with pytest.raises(ValueError, match=name):
        load_data(tmp_path, memory=memory)


def test_data_after_the_end_of_a_jpeg_is_no_fault(write):
    path = write("motion.jpg", size=(8, 12))
    path.write_bytes(path.read_bytes() + bytes(5000))
    assert inspect(path).sides == (8, 12)


@pytest.mark.parametrize("side", [8193, 100_000])
def test_a_huge_image_is_refused_from_its_header(write, side):
    path = write("huge.png")
    data = bytearray(path.read_bytes())
    data[16:24] = struct.pack(">II", side, side)
    data[29:33] = struct.pack(">I", zlib.crc32(data[12:29]))
    path.write_bytes(data)
    with pytest.raises(ValueError, match=r"huge\.png.*limit of 67,108,864 pixels"):
        inspect(path)
