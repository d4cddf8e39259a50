import gzip
import os
import pickle
import struct
from pathlib import Path

import numpy as np
import pytest
from torchvision import datasets

from sat_ext.data import load_data

ROWS = np.random.default_rng(0).integers(0, 256, (6, 2, 3072), np.uint8)
BATCHES = [*(f"data_batch_{number}" for number in range(1, 6)), "test_batch"]


def python2_batch(rows):
    """The opcodes that Python 2 wrote for the published files, with labels 3 and 9."""
    return (
        b"\x80\x02}(U\x04datacnumpy.core.multiarray\n_reconstruct\ncnumpy\nndarray\n"
        b"K\x00\x85U\x01b\x87R(K\x01K\x02M\x00\x0c\x86cnumpy\ndtype\nU\x02u1K\x00K\x01\x87R"
        b"(K\x03U\x01|NNNJ\xff\xff\xff\xffJ\xff\xff\xff\xffK\x00tb\x89T"
        + struct.pack("<I", rows.size)
        + rows.tobytes()
        + b"tbU\x06labels](K\x03K\teu."
    )


def python3_batch(rows):
    return pickle.dumps({"data": np.asfortranarray(rows), "labels": [3, 9]}, protocol=4)


def write_cifar(root, encode=python2_batch):
    folder = Path(root) / "cifar-10-batches-py"
    folder.mkdir()
    for name, rows in zip(BATCHES, ROWS, strict=True):
        (folder / name).write_bytes(encode(rows))
    return folder


@pytest.mark.filterwarnings("ignore")  # NumPy's, about the old pickle in the first assertion.
@pytest.mark.parametrize("encode", [python2_batch, python3_batch])
def test_cifar10(tmp_path, encode):
    assert np.array_equal(pickle.loads(encode(ROWS[0]), encoding="latin1")["data"], ROWS[0])
    for root in (write_cifar(tmp_path, encode), tmp_path):
        splits = load_data(f"cifar10:{root}")
        assert np.array_equal(splits.train.images, ROWS[:5].reshape(10, 3, 32, 32))
        assert [splits.class_names[y] for y in splits.test.labels] == ["cat", "truck"]


def test_a_cifar10_batch_cannot_run_code(tmp_path):
    class Payload:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "ran"),)

    (write_cifar(tmp_path) / "data_batch_2").write_bytes(pickle.dumps(Payload()))
    with pytest.raises(ValueError, match=r"data_batch_2.*asks to run \w+\.mkdir"):
        load_data(f"cifar10:{tmp_path}")
    assert not (tmp_path / "ran").exists()


def test_a_broken_download_leaves_nothing_and_the_next_one_is_kept(tmp_path, monkeypatch):
    calls = []

    def download(url, folder, md5):
        calls.append(md5)
        write_cifar(folder)
        if len(calls) == 1:
            raise OSError("connection\nreset")

    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    monkeypatch.setattr(datasets.utils, "download_and_extract_archive", download)
    with pytest.raises(OSError, match="did not download: connection reset"):
        load_data("cifar10")
    assert not list((tmp_path / "sat_ext").iterdir())
    assert len(load_data("cifar10").train) == len(load_data("cifar10").train) == 10
    assert calls == [datasets.CIFAR10.tgz_md5] * 2


@pytest.mark.parametrize("zipped", [False, True])
def test_fashion_mnist(tmp_path, zipped):
    folder = tmp_path if zipped else tmp_path / "FashionMNIST" / "raw"
    folder.mkdir(parents=True, exist_ok=True)
    images = ROWS.ravel()[: 4 * 784].reshape(2, 2, 28, 28)
    for prefix, x in zip(("train", "t10k"), images, strict=True):
        for name, data in (
            ("images-idx3", struct.pack(">4I", 2051, 2, 28, 28) + x.tobytes()),
            ("labels-idx1", struct.pack(">2I", 2049, 2) + bytes([1, 8])),
        ):
            path = folder / f"{prefix}-{name}-ubyte{'.gz' * zipped}"
            path.write_bytes(gzip.compress(data) if zipped else data)
    splits = load_data(f"fashion-mnist:{tmp_path}")
    assert np.array_equal(splits.test.images[:, 0], images[1])
    assert [splits.class_names[y] for y in splits.train.labels] == ["Trouser", "Bag"]

    path.write_bytes(path.read_bytes()[: -12 if zipped else -1])
    with pytest.raises(ValueError, match="t10k-labels"):
        load_data(f"fashion-mnist:{tmp_path}")
