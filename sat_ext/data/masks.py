"""Segmentation data on disk: folders of images and masks, Pascal VOC, CamVid and Cityscapes."""

import re
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np

from sat_ext.data.classes import mask_table
from sat_ext.data.images import upright_size
from sat_ext.data.listing import image_files, read_text, role_folders, subfolders
from sat_ext.data.mask_values import table_for_files, values_in_files
from sat_ext.data.on_disk import Example, Layout, open_files
from sat_ext.data.splits import VOID, Splits
from sat_ext.records.data_options import DataOptions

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
    folders = role_folders(root, _images_and_masks)
    return {role: pair for role in folders if (pair := _images_and_masks(folders[role]))}


def read_mask_folders(root: Path, options: DataOptions, *, camvid: bool = False) -> Splits:
    """Images and masks paired by name."""
    parts = {role: _pair(*pair, "", "_mask") for role, pair in mask_folders(root).items()}
    if not any(parts.values()):
        raise ValueError(f"{root}: found no images and masks in folders named images and masks")
    values, names = values_in_files(_masks(parts), options), _listed_names(root)
    if root.resolve().name.lower() == "camvid" and max(values) == len(_CAMVID):
        camvid |= names is None and options.void in (None, len(_CAMVID))
    if camvid:
        names, options = list(_CAMVID), replace(options, void=len(_CAMVID))
    classes = table_for_files(values, names, options)
    layout = Layout("images and masks", parts, *classes, [root / "classes.txt"])
    return _coloured(open_files(root, layout, options), _CAMVID if camvid else {})


def read_camvid(root: Path, options: DataOptions) -> Splits:
    """CamVid with 11 classes, where mask value 11 is void."""
    return read_mask_folders(root, options, camvid=True)


def read_voc(root: Path, options: DataOptions) -> Splits:
    """Pascal VOC's layout. Most of its images have only boxes, so the masks say which are used."""
    images = {path.stem: path for path in image_files(root / "JPEGImages")}
    examples = {}
    for mask in image_files(root / "SegmentationClass"):
        if mask.stem not in images:
            raise ValueError(f"{mask}: the mask has no image in {root / 'JPEGImages'}")
        examples[mask.stem] = Example(images[mask.stem], mask)
    lists = {r: root / "ImageSets" / "Segmentation" / f"{r}.txt" for r in ("train", "val", "test")}
    parts = {}
    for role, path in lists.items():
        listed = _lines(path) if path.exists() else []
        missing = [name for name in listed if name not in examples]
        if missing and not (role == "test" and missing == listed):  # VOC's test masks are secret.
            raise ValueError(f"{path}: {missing[0]} has no mask in {root / 'SegmentationClass'}")
        if listed and not missing:
            parts[role] = [examples[name] for name in listed]
    parts = parts or {"train": list(examples.values())}
    if not examples:
        raise ValueError(f"{root / 'SegmentationClass'}: the folder holds no masks")
    names = _listed_names(root)
    if names is None and options.classes is None and re.fullmatch(r"VOC20\d\d", root.name):
        from torchvision.models.segmentation import FCN_ResNet50_Weights

        names = FCN_ResNet50_Weights.DEFAULT.meta["categories"]
    classes = table_for_files(values_in_files(_masks(parts), options), names, options)
    read = [root / "classes.txt", *lists.values()]
    return open_files(root, Layout("Pascal VOC", parts, *classes, read), options)


def read_cityscapes(root: Path, options: DataOptions) -> Splits:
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
    if options.size is None and options.preprocess is None:
        height, width = upright_size(_masks(parts)[0])
        options = replace(options, size=(height // 2, width // 2))
    layout = Layout("Cityscapes", parts, class_names, table, also_read=None)
    return _coloured(open_files(root, layout, options), colours)


def _coloured(splits: Splits, colours: dict[str, Colour]) -> Splits:
    if not all(name in colours for name in splits.class_names):
        return splits
    return replace(splits, palette=tuple(colours[name] for name in splits.class_names))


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


def _masks(parts: dict[str, list[Example]]) -> list[Path]:
    return [mask for part in parts.values() for _, mask in part if isinstance(mask, Path)]


def _listed_names(root: Path) -> Sequence[str] | None:
    return (_lines(root / "classes.txt") or None) if (root / "classes.txt").exists() else None


def _lines(path: Path) -> list[str]:
    return [line.strip() for line in read_text(path).splitlines() if line.strip()]
