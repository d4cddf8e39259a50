"""Segmentation data on disk: folders of images and masks, CamVid and Cityscapes."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np

from sat_ext.data.classes import mask_table
from sat_ext.data.images import read_mask
from sat_ext.data.on_disk import Example, image_files, open_files, role_folders, subfolders
from sat_ext.data.options import Options
from sat_ext.data.splits import VOID, Augment, Splits
from sat_ext.data.workers import read_ahead

Colour = tuple[int, int, int]

_CAMVID: dict[str, Colour] = {
    "sky": (128, 128, 128),
    "building": (128, 0, 0),
    "pole": (192, 192, 128),
    "road": (128, 64, 128),
    "pavement": (60, 40, 222),
    "tree": (128, 128, 0),
    "sign": (192, 128, 128),
    "fence": (64, 64, 128),
    "car": (64, 0, 128),
    "pedestrian": (64, 64, 0),
    "bicyclist": (0, 128, 192),
}


def mask_folders(root: Path) -> dict[str, tuple[Path, Path]]:
    """Each split's image and mask folder, from `images/[split]` or `split/images`; or nothing."""
    if pair := _images_and_masks(root):
        images, masks = map(role_folders, pair)
        return {role: (images[role], masks[role]) for role in images if role in masks} or {
            "train": pair
        }
    folders = role_folders(root)
    return {role: pair for role in folders if (pair := _images_and_masks(folders[role]))}


def read_mask_folders(root: Path, options: Options, *, camvid: bool = False) -> Splits:
    """Images and masks paired by name."""
    parts = {role: _pair(*pair, "", "_mask") for role, pair in mask_folders(root).items()}
    masks = [Path(str(mask)) for part in parts.values() for _, mask in part]
    if not masks:
        raise ValueError(f"{root}: found no images and masks in folders named images and masks")
    # One file for each value, for an error to name.
    values: dict[int, object] = {}
    for path, present in zip(masks, read_ahead(_values, masks), strict=True):
        values = dict.fromkeys(present, path) | values
    names, void = _listed_names(root / "classes.txt"), options.void
    if root.resolve().name.lower() == "camvid" and max(values) == len(_CAMVID):
        camvid |= names is None and void in (None, len(_CAMVID))
    if camvid:
        names, void = list(_CAMVID), len(_CAMVID)
    class_names, table = mask_table(values, names, options.classes, void)
    return _splits(root, parts, options, class_names, table, _CAMVID if camvid else {})


def read_camvid(root: Path, options: Options) -> Splits:
    """CamVid with 11 classes, where mask value 11 is void."""
    return read_mask_folders(root, options, camvid=True)


def read_cityscapes(root: Path, options: Options) -> Splits:
    """Cityscapes' fine annotations as 19 classes. Its test labels are secret, so val stands in."""
    from torchvision.datasets import Cityscapes

    parts = {
        role: _pair(
            root / "leftImg8bit" / role, root / "gtFine" / role, "_leftImg8bit", "_gtFine_labelIds"
        )
        for role in ("train", "val")
        if (root / "leftImg8bit" / role).is_dir()
    }
    if not any(parts.values()):
        raise ValueError(f"{root}: found no images in leftImg8bit/train or leftImg8bit/val")
    colours = {c.name: c.color for c in Cityscapes.classes if not c.ignore_in_eval}
    class_names, by_train_id = mask_table({}, list(colours), options.classes, VOID)
    table = np.full(256, -1, np.int16)
    for entry in Cityscapes.classes:
        if entry.id >= 0:
            table[entry.id] = by_train_id[entry.train_id]
    options = replace(options, size=options.size or _half_size(parts))
    return _splits(root, parts, options, class_names, table, colours)


def _splits(
    root: Path,
    parts: dict[str, list[Example]],
    options: Options,
    class_names: tuple[str, ...],
    table: np.ndarray,
    colours: dict[str, Colour],
) -> Splits:
    train, test = open_files(root, parts, options, table)
    coloured = all(name in colours for name in class_names)
    return Splits(
        root.resolve().name,
        train,
        test,
        class_names,
        dense=True,
        augment=Augment.usual(train.shape),
        palette=tuple(colours[name] for name in class_names) if coloured else None,
    )


def _images_and_masks(folder: Path) -> tuple[Path, Path] | None:
    below = {path.name.lower(): path for path in subfolders(folder)}
    masks = [below[name] for name in ("masks", "labels", "annotations") if name in below]
    return (below["images"], masks[0]) if "images" in below and masks else None


def _pair(images: Path, masks: Path, image_tag: str, mask_tag: str) -> list[Example]:
    """Match files by their path without its suffix, and without the tag that may end it."""

    def key(path: Path, folder: Path) -> str:
        return path.relative_to(folder).with_suffix("").as_posix()

    by_key = {key(path, masks): path for path in image_files(masks)}
    examples = []
    for image in image_files(images):
        stem = key(image, images).removesuffix(image_tag)
        mask = by_key.get(stem + mask_tag, by_key.get(stem))
        if mask is None:
            raise ValueError(f"{image}: the image has no mask in {masks}")
        examples.append(Example(image, mask))
    return examples


def _half_size(parts: dict[str, list[Example]]) -> tuple[int, int]:
    _, mask = next(example for part in parts.values() for example in part)
    height, width = read_mask(Path(str(mask))).shape
    return height // 2, width // 2


def _values(path: Path) -> list[int]:
    return np.flatnonzero(np.bincount(read_mask(path).ravel())).tolist()


def _listed_names(path: Path) -> Sequence[str] | None:
    if not path.exists():
        return None
    lines = path.read_text(encoding="utf-8-sig", errors="replace").splitlines()
    return [line.strip() for line in lines if line.strip()] or None
