import struct
import zlib

import numpy as np
import pytest
import torch
from PIL import Image

from sat_ext.data import Loader, load_data
from sat_ext.data.images import inspect
from sat_ext.data.sources import Source

LEVELS = np.random.default_rng(0).integers(0, 4096, (6, 8, 8), np.uint16)


@pytest.fixture
def save(write, tmp_path):
    def save(values, suffix):
        if suffix == "npz":
            np.savez(tmp_path / "set.npz", x_train=values[:4], x_test=values[4:])
            return tmp_path / "set.npz"
        for n, image in enumerate(values):
            write(f"set/{'train' if n < 4 else 'test'}/{n}.{suffix}", image)
        return tmp_path / "set"

    return save


@pytest.mark.parametrize(
    ("values", "suffix", "ends"),
    [
        (LEVELS, "png", 4095),
        (LEVELS, "tif", (0, 4095)),
        (LEVELS, "npz", 4095),
        (LEVELS.astype(np.int32) - 1024, "tif", (-1024, 3071)),
        (LEVELS.astype(np.int16) - 1024, "npz", (-1024, 3071)),
        ((LEVELS / 4095 * 0.004).astype(np.float32), "tif", 0.004),
        (LEVELS / 4095 * 0.004, "npz", 0.004),
    ],
)
@pytest.mark.parametrize("memory", [0, 2**30])
def test_an_unusual_range_is_asked_for_and_keeps_every_level(save, values, suffix, ends, memory):
    path = save(values, suffix)
    with pytest.raises(ValueError, match="set pixel_range"):
        load_data(path, memory=memory)
    data = load_data(path, pixel_range=ends, memory=memory)
    found = torch.stack([x[0] for x, _ in data.train])
    np.testing.assert_allclose(found * 4095, LEVELS[:4], atol=0.01)
    with pytest.raises(ValueError, match="outside the pixel_range"):
        load_data(path, pixel_range=0.001, memory=memory)


@pytest.mark.parametrize("memory", [0, 2**30])
def test_every_level_reaches_the_model(save, device, memory):
    flat = np.arange(1000, 1006, dtype=np.uint16).repeat(16).reshape(6, 4, 4)
    data = load_data(save(flat, "png"), pixel_range=4095, size=6, channels=3, memory=memory)
    for x, _ in (
        next(Loader(data.train, 4, device=device).epoch(0)),
        Source(data.train, device).draw(4),
    ):
        expected = torch.arange(1000.0, 1004).view(4, 1, 1, 1).expand(4, 3, 6, 6)
        torch.testing.assert_close(x.cpu().sort(0).values * 4095, expected)


def test_a_full_range_and_dark_bytes_need_no_option(save):
    wide = load_data(save(LEVELS * 16, "png"))
    assert np.array_equal(wide.train.images[:, 0], LEVELS[:4] >> 4) and "16-bit" in wide.reading
    dark = load_data(save(LEVELS % 20 / 255, "npz"))
    assert np.array_equal(dark.train.images[:, 0], LEVELS[:4] % 20)


def test_one_white_pixel_does_not_hide_12_bits_nor_do_bytes_of_0_and_1_pass(save):
    values = LEVELS.copy()
    values[0, 0, 0] = 65535
    for path in (save(values, "png"), save((LEVELS % 2).astype(np.uint8), "npz")):
        with pytest.raises(ValueError, match="set pixel_range"):
            load_data(path)


def test_12_bits_of_colour_are_not_flattened(tmp_path):
    def chunk(kind, body):
        return (
            struct.pack(">I", len(body)) + kind + body + struct.pack(">I", zlib.crc32(kind + body))
        )

    for n, image in enumerate(LEVELS):
        rows = b"".join(b"\0" + row.repeat(3).astype(">u2").tobytes() for row in image)
        head = chunk(b"IHDR", struct.pack(">IIBBBBB", 8, 8, 16, 2, 0, 0, 0))
        body = chunk(b"IDAT", zlib.compress(rows)) + chunk(b"IEND", b"")
        (tmp_path / f"{n}.png").write_bytes(b"\x89PNG\r\n\x1a\n" + head + body)
    with pytest.raises(ValueError, match="set pixel_range"):
        load_data(tmp_path)
    with pytest.raises(ValueError, match=r"16 bits of colour.*\.npz"):
        load_data(tmp_path, pixel_range=4095)


def tiff(path, bands, photometric, extra=()):
    """A 4x4 TIFF of that many 8-bit bands, which Pillow cannot write."""
    pixels = bytes(range(1, 16 * bands + 1))
    tags = {256: [4], 257: [4], 258: [8], 262: [photometric], 273: [8], 277: [bands]}
    tags |= {278: [4], 279: [len(pixels)]} | ({338: extra} if extra else {})
    entries = b"".join(
        struct.pack("<HHIHH", tag, 3, len(values), *[*values, 0][:2])
        for tag, values in tags.items()
    )
    head = b"II*\0" + struct.pack("<I", 8 + len(pixels))
    path.write_bytes(head + pixels + struct.pack("<H", len(tags)) + entries + bytes(4))
    return path


@pytest.mark.parametrize(
    ("bands", "photometric", "extra"),
    [(4, 2, ()), (4, 2, (0,)), (4, 2, (2,)), (5, 2, (0, 0)), (2, 1, (2,)), (4, 1, ()), (12, 1, ())],
)
def test_a_tiff_of_many_bands_is_refused(tmp_path, bands, photometric, extra):
    with pytest.raises(ValueError, match=rf"scene\.tif: the TIFF has {bands} bands.*npz"):
        inspect(tiff(tmp_path / "scene.tif", bands, photometric, extra))


def test_a_tiff_of_pages_is_refused_but_a_picture_is_not(write, tmp_path):
    page = Image.new("L", (8, 8))
    with pytest.raises(ValueError, match="12 pages"):
        inspect(write("stack.tif", page, save_all=True, append_images=[page] * 11))
    pictures = [
        tiff(tmp_path / "rgb.tif", 3, 2),
        write("cutout.tif", Image.new("RGBA", (4, 4), (1, 2, 3, 255))),
        write("print.tif", Image.new("CMYK", (4, 4))),
    ]
    assert [inspect(path).sides for path in pictures] == [(4, 4)] * 3


@pytest.mark.parametrize("channels", [2, 4, 12])
@pytest.mark.parametrize("order", [(0, 1, 2, 3), (0, 2, 3, 1)])
@pytest.mark.parametrize("sides", [(8, 8), (24, 30)])
def test_archives_take_any_number_of_channels(save, channels, order, sides):
    x = np.random.default_rng(0).integers(0, 256, (6, channels, *sides), np.uint8)
    path = save(x.transpose(order), "npz")
    assert np.array_equal(load_data(path).train.images, x[:4])
    last = np.asarray(Image.fromarray(x[0, -1]).resize((sides[1] // 2, sides[0] // 2), 2))
    assert np.array_equal(load_data(path, size=last.shape).train.images[0, -1], last)
    with pytest.raises(ValueError, match=f"images of {channels} channel.s. into 3"):
        load_data(path, channels=3)


def test_an_unclear_channel_axis_is_asked_for(save):
    path = save(np.random.default_rng(0).integers(0, 256, (6, 5, 6, 7), np.uint8), "npz")
    with pytest.raises(ValueError, match="set channels"):
        load_data(path)
    assert [load_data(path, channels=c).shape for c in (5, 7)] == [(5, 6, 7), (7, 5, 6)]


def test_a_deep_range_is_refused_for_files_of_eight_bits(write, tmp_path):
    for n in range(4):
        write(f"{n % 2}/{n}.png")
    with pytest.raises(ValueError, match=r"ends at 1023.*8 bits"):
        load_data(tmp_path, pixel_range=1023)
