"""From what a user calls a data set to its splits."""

import os
from dataclasses import replace
from pathlib import Path

from sat_ext.data.arrays import read_npz
from sat_ext.data.class_folders import read_class_folders, read_imagenet200
from sat_ext.data.classes import Classes
from sat_ext.data.masks import mask_folders, read_camvid, read_cityscapes, read_mask_folders
from sat_ext.data.options import Options
from sat_ext.data.splits import Splits
from sat_ext.data.standard import (
    cache_folder,
    read_cifar10,
    read_fashion_mnist,
    read_fashion_sample,
)

_DOWNLOADED = {"cifar10": read_cifar10, "fashion-mnist": read_fashion_mnist}
_LOCAL = {"imagenet200": read_imagenet200, "cityscapes": read_cityscapes, "camvid": read_camvid}


def load_data(
    spec: str | os.PathLike[str],
    *,
    classes: Classes = None,
    size: int | tuple[int, int] | None = None,
    channels: int | None = None,
    void: int | None = None,
    held_out: float = 0.2,
    split_seed: int = 0,
    validation: bool = False,
    memory: int = 2 * 2**30,
) -> Splits:
    """Load a data set by name or by path; docs/data.md describes the layouts.

    Args:
        spec: `fashion-sample`, `cifar10[:DIR]`, `fashion-mnist[:DIR]`, `imagenet200:DIR`,
            `cityscapes:DIR`, `camvid:DIR`, or the path of an `.npz` archive or a folder.
        classes: The model's class names, or their number. Labels then follow the model's order,
            and a class that it lacks is an error.
        size: (height, width) or one side, to which images are brought.
        channels: 1 or 3, to which images are converted.
        void: The mask value of unlabelled pixels, besides 255.
        held_out: The share of the images to test on, where the data has no test split.
        split_seed: Chooses those images. Keep it the same for training and for scoring a model.
        validation: Test on a validation split, and leave the real test split unused.
        memory: Files that decode to at most this many bytes are held in memory.
    """
    size = (size, size) if isinstance(size, int) else size
    options = Options(classes, size, channels, void, held_out, split_seed, validation, memory)
    return replace(_read(spec, options), validation=validation)


def _read(spec: str | os.PathLike[str], options: Options) -> Splits:
    # A Path is always a path, even one called "cifar10".
    name, _, folder = spec.partition(":") if isinstance(spec, str) else ("", "", "")
    if spec == "fashion-sample":
        return read_fashion_sample(options)
    if name in _DOWNLOADED:
        return _DOWNLOADED[name](Path(folder).expanduser() if folder else cache_folder(), options)
    if name in _LOCAL and folder:
        return _LOCAL[name](_existing(folder), options)
    path = _existing(spec)
    if path.is_file():
        if path.suffix.lower() != ".npz":
            raise ValueError(f"{path}: data must be an .npz archive or an unpacked folder")
        return read_npz(path, options)
    if any((path / inner / "test_batch").is_file() for inner in ("", "cifar-10-batches-py")):
        return read_cifar10(path, options)
    if (path / "leftImg8bit").is_dir():
        return read_cityscapes(path, options)
    return (read_mask_folders if mask_folders(path) else read_class_folders)(path, options)


def _existing(spec: str | os.PathLike[str]) -> Path:
    path = Path(spec).expanduser()
    if not os.fspath(spec) or not path.exists():
        names = ["fashion-sample", *_DOWNLOADED, *(f"{name}:DIR" for name in _LOCAL)]
        raise FileNotFoundError(f"{spec}: no such file or folder, nor one of {', '.join(names)}")
    return path
