"""From what a user calls a data set to its splits."""

import os
from dataclasses import replace
from pathlib import Path
from typing import Any

from sat_ext.data.archives import read_npz
from sat_ext.data.class_folders import read_class_folders, read_imagenet200
from sat_ext.data.listing import subfolders
from sat_ext.data.masks import (
    mask_folders,
    read_camvid,
    read_cityscapes,
    read_mask_folders,
    read_voc,
)
from sat_ext.data.notices import collecting_notices
from sat_ext.data.splits import Splits
from sat_ext.data.standard import (
    cache_folder,
    read_cifar10,
    read_fashion_mnist,
    read_fashion_sample,
)
from sat_ext.data.table_labels import read_tables
from sat_ext.data.tables import TABLE_SUFFIXES, find_tables
from sat_ext.records.data_options import DataOptions

_DOWNLOADED = {"cifar10": read_cifar10, "fashion-mnist": read_fashion_mnist}
_LOCAL = {"imagenet200": read_imagenet200, "cityscapes": read_cityscapes, "camvid": read_camvid}


def load_data(spec: str | os.PathLike[str], **options: Any) -> Splits:
    """Load a data set by name or by path; docs/data.md describes the layouts.

    Args:
        spec: `fashion-sample`, `cifar10[:DIR]`, `fashion-mnist[:DIR]`, `imagenet200:DIR`,
            `cityscapes:DIR`, `camvid:DIR`, or the path of a folder, an `.npz` archive or a table.
        options: The fields of `DataOptions`, such as `classes`, `size` and `held_out`.
    """
    given = DataOptions(**options)
    with collecting_notices() as notices:
        splits = _read(spec, given)
    return replace(
        splits,
        validation=bool(given.validation),
        source=os.fspath(spec),
        options=given,
        notices=tuple(notices),
    )


def _read(spec: str | os.PathLike[str], options: DataOptions) -> Splits:
    # A Path is always a path, even one called "cifar10".
    name, _, folder = spec.partition(":") if isinstance(spec, str) else ("", "", "")
    if spec == "fashion-sample":
        return read_fashion_sample(options)
    if name in _DOWNLOADED:
        return _DOWNLOADED[name](Path(folder).expanduser() if folder else cache_folder(), options)
    if name in _LOCAL and folder:
        return _LOCAL[name](_existing(folder), options)
    path = _existing(spec)
    if path.is_dir():
        return _read_folder(path, options)
    if path.suffix.lower() == ".npz":
        return read_npz(path, options)
    if path.suffix.lower() not in TABLE_SUFFIXES:
        raise ValueError(f"{path}: data must be an unpacked folder, an .npz archive or a CSV table")
    if (splits := read_tables(path.parent, [path], options, chosen=True)) is None:
        raise ValueError(f"{path}: the table gives no labels to the images in {path.parent}")
    return splits


def _read_folder(root: Path, options: DataOptions) -> Splits:
    if any((root / inner / "test_batch").is_file() for inner in ("", "cifar-10-batches-py")):
        return read_cifar10(root, options)
    if (root / "leftImg8bit").is_dir():
        return read_cityscapes(root, options)
    if (root / "JPEGImages").is_dir() and (root / "SegmentationClass").is_dir():
        return read_voc(root, options)
    for below in subfolders(root):
        if (below / "SegmentationClass").is_dir():
            raise ValueError(f"{root}: Pascal VOC's layout lies one folder down; give {below}")
    if mask_folders(root):
        return read_mask_folders(root, options)
    return read_tables(root, find_tables(root), options) or read_class_folders(root, options)


def _existing(spec: str | os.PathLike[str]) -> Path:
    path = Path(spec).expanduser()
    if not os.fspath(spec) or not path.exists():
        names = ["fashion-sample", *_DOWNLOADED, *(f"{name}:DIR" for name in _LOCAL)]
        raise FileNotFoundError(f"{spec}: no such file or folder, nor one of {', '.join(names)}")
    return path
