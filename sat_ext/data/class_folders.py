"""Classification data with one folder for each class."""

import warnings
from collections.abc import Sequence
from pathlib import Path

from sat_ext.data.classes import find_names, imagenet_classes, match_classes, sort_names
from sat_ext.data.on_disk import Example, image_files, open_files, role_folders, subfolders
from sat_ext.data.options import Options
from sat_ext.data.splits import Augment, Splits


def read_class_folders(root: Path, options: Options, only: Sequence[str] | None = None) -> Splits:
    """`root/[split/]class/image`, or unlabelled `root/[split/]image`; `only` fixes the classes."""
    # A class may be called "train" too: a split is told from it by holding folders.
    roles = role_folders(root)
    found = {role: _by_class(folder, only) for role, folder in roles.items()}
    found = {role: classes for role, classes in found.items() if classes}
    if len(found) == 1:
        for folder in subfolders(root):
            if folder not in roles.values() and image_files(folder):
                raise ValueError(
                    f"{folder}: cannot tell whether this is a class or a split; "
                    "splits are named train, val and test"
                )
    if not found and len(roles) < len(subfolders(root)):
        found = {"train": _by_class(root, only)}
    if not any(found.values()):
        if only:
            raise ValueError(f"{root}: no folder is named like one of the classes, as {only[0]}")
        return _unlabelled(root, roles or {"train": root}, options)

    first, *others = found
    for role in others:
        found[role] = _spelled_like(found[role], list(found[first]))
        if found[role].keys().isdisjoint(found[first]):
            raise ValueError(f"{roles[role]}: it has no class folder in common with {roles[first]}")
    names = only or sort_names(name for classes in found.values() for name in classes)
    if len(names) == 1 and options.classes is None:
        raise ValueError(f"{root}: found only one class folder, {names[0]}")
    class_names, labels = match_classes(names, options.classes, ordered=only is not None)
    label = dict(zip(names, labels, strict=True))
    parts = {
        role: [Example(path, label[name]) for name, paths in classes.items() for path in paths]
        for role, classes in found.items()
    }
    train, test = open_files(root, parts, options)
    return Splits(root.resolve().name, train, test, class_names, augment=Augment.usual(train.shape))


def read_imagenet200(root: Path, options: Options) -> Splits:
    """The folders of ImageNet that belong to the 200 classes of Tiny ImageNet."""
    return read_class_folders(root, options, only=imagenet_classes(subset=True))


def _by_class(folder: Path, only: Sequence[str] | None) -> dict[str, list[Path]]:
    wanted = (below for below in subfolders(folder) if only is None or below.name in only)
    classes = {below.name: paths for below in wanted if (paths := image_files(below))}
    if classes and (loose := image_files(folder, deep=False)):
        warnings.warn(
            f"left out {len(loose)} images that are in no class folder, such as {loose[0]}",
            stacklevel=2,
        )
    return classes


def _spelled_like(classes: dict[str, list[Path]], names: list[str]) -> dict[str, list[Path]]:
    """`classes` under the spelling that they have in `names`: `Cat` may be `cat` there."""
    found = find_names(list(classes), names)
    return {
        name if index is None else names[index]: paths
        for (name, paths), index in zip(classes.items(), found, strict=True)
    }


def _unlabelled(root: Path, folders: dict[str, Path], options: Options) -> Splits:
    parts = {
        role: [Example(path, -1) for path in image_files(folder, deep=False)]
        for role, folder in folders.items()
    }
    if not any(parts.values()):
        raise ValueError(f"{root}: the folder holds no images")
    train, test = open_files(root, parts, options)
    return Splits(root.resolve().name, train, test, (), labelled=False)
