"""What a data folder holds, in an order that no file system changes."""

import os
import re
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path

from sat_ext.data.division import ROLES, words
from sat_ext.data.notices import notice

# HEIC is listed so that such photos are reported as unreadable instead of passed over.
_SUFFIXES = {
    *(".jpg", ".jpeg", ".jfif", ".png", ".bmp", ".gif", ".tif", ".tiff"),
    *(".webp", ".avif", ".ppm", ".pgm", ".heic"),
}
_IMAGE_WORDS = {"image", "images", "img", "imgs"}
_FILLER_WORDS = {*_IMAGE_WORDS, "jpeg", "jpg", "png", "set", "data", "dataset", "split", "part"}
_CLUTTER = re.compile(r"thumbs\.db|desktop\.ini|(readme|licen[cs]e)\b.*", re.IGNORECASE)
# One of these marks a folder that a command wrote, whose figures are no data.
_OUTPUT_MARKS = ("sat_ext.json", "perturbation.safetensors")


def subfolders(folder: Path) -> list[Path]:
    return _entries(folder)[1]


def image_files(folder: Path, *, deep: bool = True) -> list[Path]:
    """The images in `folder`, and if `deep` below it."""
    files = _all_files(folder) if deep else own_files(folder)
    return [path for path in files if path.suffix.lower() in _SUFFIXES]


def own_files(folder: Path) -> list[Path]:
    return _entries(folder)[0]


def role_of(name: str) -> str | None:
    """The split that a folder such as `Training_set`, `val2017` or `test_images` is named after."""
    found = [re.sub("(set|data|images)$", "", w) for w in words(name) if w not in _FILLER_WORDS]
    return ROLES.get(found[0]) if len(found) == 1 else None


def says_only_images(name: str) -> bool:
    """Whether a folder is named like `imgs`, `JPEGImages` or `train_images`, as no class is."""
    found = set(words(name))
    return bool(found & _IMAGE_WORDS) and found <= {*_FILLER_WORDS, *ROLES}


def holds_images(folder: Path) -> bool:
    return any(path.suffix.lower() in _SUFFIXES for path in _all_files(folder))


def role_folders(folder: Path, fits: Callable[[Path], object] = holds_images) -> dict[str, Path]:
    """The subfolders that are named after a split and that `fits` accepts, by that split."""
    found: dict[str, Path] = {}
    for below in subfolders(folder):
        if (role := role_of(below.name)) and fits(below):
            if role in found:
                raise ValueError(
                    f"{folder}: both {found[role].name} and {below.name} are named like the "
                    f"{role} split; merge them, or rename the one that should not be used"
                )
            found[role] = below
    return {role: found[role] for role in ROLES if role in found}


def read_text(path: Path) -> str:
    try:
        text = path.read_text("utf-8-sig")
    except UnicodeDecodeError:
        text = None
    if text is None or "\0" in text:  # UTF-16 without its mark decodes, with a 0 after each letter.
        raise ValueError(f"{path}: the text is not UTF-8; save it again with that encoding")
    return text


def note_unused(root: Path, used: Iterable[Path]) -> None:
    """Name whatever else lies below `root`, so that no layout drops a file without a word."""
    known = set(used)
    unused = [p for p in _all_files(root) if p not in known and not _CLUTTER.fullmatch(p.name)]
    if not unused:
        return
    groups = Counter(path.relative_to(root).parts[0] for path in unused)
    first = {path.relative_to(root).parts[0]: path for path in reversed(unused)}
    places = []
    for group, count in groups.most_common(8):
        name = first[group].relative_to(root).as_posix()
        name += "" if first[group].exists() else " (a dangling link)"
        places.append(name if count == 1 else f"{count:,} in {group}/, such as {name}")
    places += [f"and more in {len(groups) - 8:,} other places"] * (len(groups) > 8)
    notice(f"left out files that have no label or no place in this layout: {'; '.join(places)}")


def _all_files(folder: Path) -> Iterator[Path]:
    files, folders = _entries(folder)
    yield from files
    for below in folders:
        if not folder.resolve().is_relative_to(below.resolve()):  # A link back up never ends.
            yield from _all_files(below)


def _entries(folder: Path) -> tuple[list[Path], list[Path]]:
    files, folders = [], []
    with os.scandir(folder) as entries:
        for entry in sorted(entries, key=lambda entry: entry.name):
            if entry.name.startswith(".") or entry.name in ("__MACOSX", "report-figures"):
                continue
            path = folder / entry.name
            if not entry.is_dir():
                files.append(path)
            elif not any(os.path.exists(path / mark) for mark in _OUTPUT_MARKS):
                folders.append(path)
    return files, folders
