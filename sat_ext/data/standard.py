"""CIFAR-10 and Fashion-MNIST in their publishers' formats, downloaded by torchvision if absent."""

import gzip
import os
import pickle
import zlib
from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import numpy as np

from sat_ext.data.archives import MAX_ARCHIVE_BYTES
from sat_ext.data.arrays import from_arrays
from sat_ext.data.sample import FASHION_AUGMENT, FASHION_CLASSES, fashion_arrays
from sat_ext.data.splits import Splits
from sat_ext.records.data_options import DataOptions

CIFAR10_CLASSES = (
    *("airplane", "automobile", "bird", "cat", "deer"),
    *("dog", "frog", "horse", "ship", "truck"),
)


def cache_folder() -> Path:
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "sat_ext"


def read_cifar10(root: Path, options: DataOptions) -> Splits:
    def download(folder: str) -> None:
        from torchvision.datasets import CIFAR10, utils

        utils.download_and_extract_archive(CIFAR10.url, folder, md5=CIFAR10.tgz_md5)

    folder = _locate(root, "cifar-10-batches-py", "test_batch", download)
    x, y = zip(*(_cifar_batch(folder / f"data_batch_{n}") for n in range(1, 6)), strict=True)
    parts = {
        "train": (np.concatenate(x), np.concatenate(y)),
        "test": _cifar_batch(folder / "test_batch"),
    }
    return from_arrays("cifar10", parts, CIFAR10_CLASSES, options)


def read_fashion_mnist(root: Path, options: DataOptions) -> Splits:
    def download(folder: str) -> None:
        from torchvision.datasets import FashionMNIST

        FashionMNIST(folder, download=True)

    folder = _locate(root, "FashionMNIST/raw", "t10k-images-idx3-ubyte*", download)
    parts = {
        role: (
            _idx_array(folder / f"{prefix}-images-idx3-ubyte", 3)[..., None],
            _idx_array(folder / f"{prefix}-labels-idx1-ubyte", 1).astype(np.int64),
        )
        for role, prefix in (("train", "train"), ("test", "t10k"))
    }
    splits = from_arrays("fashion-mnist", parts, FASHION_CLASSES, options)
    return replace(splits, augment=FASHION_AUGMENT)


def read_fashion_sample(options: DataOptions) -> Splits:
    splits = from_arrays("fashion-sample", fashion_arrays(), FASHION_CLASSES, options)
    return replace(splits, augment=FASHION_AUGMENT)


def _locate(root: Path, inner: str, pattern: str, download: Callable[[str], None]) -> Path:
    """`root` if it holds the files itself; else `root/inner`, downloaded if need be."""
    if any(root.glob(pattern)):
        return root
    if not (root / inner).exists():
        (root / inner).parent.mkdir(parents=True, exist_ok=True)
        # Only a whole download gets the final name, whatever is interrupted or runs beside it.
        with TemporaryDirectory(dir=root) as scratch:
            try:
                download(scratch)
            except (OSError, RuntimeError) as error:
                reason = " ".join(str(error).split())
                raise OSError(
                    f"{root / inner} is missing and did not download: {reason}"
                ) from error
            with suppress(OSError):  # Another rank was first.
                (Path(scratch) / inner).rename(root / inner)
    return root / inner


class _Inert:
    """Stands in for NumPy's constructors in a pickle: keeps the state, and runs nothing."""

    def __init__(self, *arguments: object) -> None:
        pass

    def __setstate__(self, state: tuple[Any, ...]) -> None:
        self.state = state


class _DataUnpickler(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> type:
        if module.split(".")[0] == "numpy" and name in ("_reconstruct", "ndarray", "dtype"):
            return _Inert
        raise pickle.UnpicklingError(f"it asks to run {module}.{name}")


def _cifar_batch(path: Path) -> tuple[np.ndarray, np.ndarray]:
    with path.open("rb") as file:
        try:
            batch = _DataUnpickler(file, encoding="bytes").load()
            batch = {os.fsdecode(key): value for key, value in batch.items()}
            _, shape, _, fortran, raw = batch["data"].state
            x = np.frombuffer(raw, np.uint8).reshape(shape, order="F" if fortran else "C")
            y = np.array(batch["labels"], np.int64)
            return x.reshape(len(y), 3, 32, 32).transpose(0, 2, 3, 1).copy(), y
        except Exception as error:  # A damaged pickle can raise nearly anything.
            raise ValueError(f"{path}: not a CIFAR-10 batch: {error}") from error


def _idx_array(path: Path, rank: int) -> np.ndarray:
    path = path if path.exists() else path.with_name(f"{path.name}.gz")
    try:
        with gzip.open(path) if path.suffix == ".gz" else path.open("rb") as file:
            magic, *shape = np.frombuffer(file.read(4 + 4 * rank), ">u4").tolist()
            if magic != 0x800 + rank or np.prod(shape, dtype=float) > MAX_ARCHIVE_BYTES:
                raise ValueError("its header is wrong")
            return np.frombuffer(file.read(np.prod(shape)), np.uint8).reshape(shape).copy()
    except (ValueError, EOFError, gzip.BadGzipFile, zlib.error) as error:
        raise ValueError(f"{path}: not a Fashion-MNIST file: {error}") from error
