"""Classification data with one folder for each class."""

from collections.abc import Sequence
from pathlib import Path

from sat_ext.class_names import imagenet_classes
from sat_ext.data.classes import find_names, label_names, match_classes, sort_names
from sat_ext.data.division import role_in
from sat_ext.data.listing import (
    holds_images,
    image_files,
    role_folders,
    role_of,
    says_only_images,
    subfolders,
)
from sat_ext.data.notices import notice
from sat_ext.data.on_disk import Example, Layout, open_files
from sat_ext.data.splits import Splits
from sat_ext.data.strays import resembled
from sat_ext.records.data_options import DataOptions


def read_class_folders(
    root: Path, options: DataOptions, only: Sequence[str] | None = None
) -> Splits:
    """`root/[split/]class/image`, or unlabelled `root/[split/]image`; `only` fixes the classes."""
    # A class may be called "train" too: a split is told from it by holding folders.
    roles = role_folders(root, lambda folder: _class_folders(folder, only))
    others = [f for f in _class_folders(root, None) if role_of(f.name) is None]
    if len(roles) == 1 and others:
        raise ValueError(
            f"{others[0]}: cannot tell whether this is a class or a split; "
            "splits are named train, val and test"
        )
    if not roles and not (others and _class_folders(root, only)):
        if only:
            raise ValueError(f"{root}: no folder is named like one of the classes, as {only[0]}")
        return _unlabelled(root, options)

    found = {
        role: {below.name: image_files(below) for below in _class_folders(folder, only)}
        for role, folder in (roles or {"train": root}).items()
    }
    first, *rest = found
    for role in rest:
        found[role] = _spelled_like(found[role], list(found[first]))
        if found[role].keys().isdisjoint(found[first]):
            raise ValueError(f"{roles[role]}: it has no class folder in common with {roles[first]}")
        if options.classes is None:
            _check_unlearnable(roles[role], set(found[role]), set(found[first]), options)
    if only:
        class_names, labels = match_classes(only, options.classes, ordered=True)
        label = dict(zip(only, labels, strict=True))
    else:
        names = sort_names(name for classes in found.values() for name in classes)
        if not said_to_be_classes(names, options):
            _require_classes(roles.get(first, root), names, options)
        class_names, label = label_names(names, options, folders=True)
    parts = {
        role: [Example(path, label[name]) for name, paths in classes.items() for path in paths]
        for role, classes in found.items()
    }
    layout = Layout("class folders", parts, class_names, also_read=None if only else ())
    return open_files(root, layout, options)


def read_imagenet200(root: Path, options: DataOptions) -> Splits:
    """The folders of ImageNet that belong to the 200 classes of Tiny ImageNet."""
    return read_class_folders(root, options, only=imagenet_classes(subset=True))


def said_to_be_classes(folders: Sequence[str], options: DataOptions) -> bool:
    """Whether the user, or the model's class names, vouch for these folders' names."""
    if isinstance(options.classes, tuple) and options.label_column is None:
        return None not in find_names(folders, options.classes)
    return options.label_column == "folder"


def _require_classes(folder: Path, names: Sequence[str], options: DataOptions) -> None:
    """Refuse folders whose names say that they belong to a layout that was not recognised."""
    splits = [name for name in names if role_in(name)]
    if len({role_in(name) for name in splits}) < 2 or len(splits) < len(names) / 2:
        splits = []
    if odd := splits or [name for name in names if says_only_images(name)]:
        raise ValueError(
            f"{folder}: {' and '.join(odd[:3])} cannot be taken for a class, among "
            f"{', '.join(names[:8])}. Labels come from class folders within train and test, from "
            "a CSV table, or from folders named images and masks. If these are classes, set "
            "label_column to folder"
        )
    if len(names) == 1 and options.classes is None:
        raise ValueError(f"{folder}: found only one class folder, {names[0]}")
    inner = {tuple(below.name for below in subfolders(f)) for f in _class_folders(folder, None)}
    if len(names) > 1 and len(inner) == 1 and len(shared := inner.pop()) > 1:
        notice(f"the folders {', '.join(shared[:8])} within each class are not told apart")


def _check_unlearnable(
    folder: Path, tested: set[str], trained: set[str], options: DataOptions
) -> None:
    """A class that only a later split has is never learnt, so all its images count as errors."""
    for name in (new := sorted(tested - trained)):
        if options.label_column is None and (meant := resembled(name, trained - tested)):
            raise ValueError(
                f"{folder / name}: the training split has no such class, but it has {meant}. Give "
                "both one name or, if they are two classes, set label_column to folder"
            )
    if new:
        notice(f"{len(new)} classes of {folder} have no training image, such as {new[0]}")


def _class_folders(folder: Path, only: Sequence[str] | None) -> list[Path]:
    wanted = (below for below in subfolders(folder) if only is None or below.name in only)
    return [below for below in wanted if holds_images(below)]


def _spelled_like(classes: dict[str, list[Path]], names: list[str]) -> dict[str, list[Path]]:
    """`classes` under the spelling that they have in `names`: `Cat` may be `cat` there."""
    found = find_names(list(classes), names)
    return {
        name if index is None else names[index]: paths
        for (name, paths), index in zip(classes.items(), found, strict=True)
    }


def _unlabelled(root: Path, options: DataOptions) -> Splits:
    parts = {
        role: [Example(path, -1) for path in image_files(folder, deep=False)]
        for role, folder in (role_folders(root) or {"train": root}).items()
    }
    if not any(parts.values()):
        raise ValueError(f"{root}: the folder holds no images")
    return open_files(root, Layout("images without labels", parts), options)
