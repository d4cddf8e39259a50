"""`.npz` archives: which arrays are images and labels, and how they are laid out."""

import zipfile
import zlib
from pathlib import Path

import numpy as np

from sat_ext.data.arrays import from_arrays
from sat_ext.data.depth import require_full_range, scaled, unknown_range
from sat_ext.data.division import ROLES
from sat_ext.data.notices import notice
from sat_ext.data.splits import VOID, Splits
from sat_ext.records.data_options import MAX_CLASSES, DataOptions
from sat_ext.records.preprocess import MAX_PIXELS

MAX_ARCHIVE_BYTES = 8 * 2**30
MAX_IMAGES = 2_000_000

_KINDS = {
    **dict.fromkeys(("x", "images", "data"), "images"),
    **dict.fromkeys(("y", "labels", "masks", "targets"), "labels"),
}


def read_npz(path: Path, options: DataOptions) -> Splits:
    """Arrays named like `x_train` and `y_train`, `train_images` and `train_labels`, or `x`, `y`."""
    try:
        with zipfile.ZipFile(path) as archive:
            return _read(archive, path.stem, options)
    except (ValueError, EOFError, MemoryError, zipfile.BadZipFile, zlib.error) as error:
        raise ValueError(f"{path}: {error}") from error


def _read(archive: zipfile.ZipFile, name: str, options: DataOptions) -> Splits:
    def array(key: str) -> np.ndarray:
        return np.lib.format.read_array(archive.open(f"{key}.npy"))

    keys = [member.removesuffix(".npy") for member in archive.namelist() if member.endswith(".npy")]
    images, labels = _sort_keys(keys)
    _check_limits(archive, list(images.values()))
    used = {"class_names", *images.values(), *(labels.get(role) for role in images)}
    if unused := [key for key in keys if key not in used]:
        notice(f"left out arrays that are not the images or labels of a split: {', '.join(unused)}")
    parts, pixels = {}, "8-bit pixels"
    for role, key in images.items():
        if labels and role not in labels:
            raise ValueError(f"{key} has no labels")
        y = array(labels[role]) if labels else None
        x = _channels_last(key, array(key), options.channels)
        if x.dtype.kind == "f" and x.max() <= 1:
            pixels = "pixels in 0..1, rounded to 8 bits"
        x = _as_stored(key, x, options.pixel_range)
        parts[role] = (
            x,
            np.full(len(x), -1) if y is None else _as_labels(labels[role], y, x, options),
        )
    names = array("class_names").astype(str).ravel().tolist() if "class_names" in keys else None
    return from_arrays(name, parts, names, options, pixels)


def _sort_keys(keys: list[str]) -> tuple[dict[str, str], dict[str, str]]:
    """The names of the arrays of images, and of labels, by their split."""
    found: dict[str, dict[str, str]] = {"images": {}, "labels": {}}
    for key in keys:
        words = key.lower().split("_")
        role = next((ROLES[word] for word in words if word in ROLES), "train")
        kind = _KINDS.get("_".join(word for word in words if word not in ROLES))
        if kind and found[kind].setdefault(role, key) != key:
            raise ValueError(f"both {found[kind][role]} and {key} could be the {role} {kind}")
    if not found["images"]:
        raise ValueError(f"it needs arrays named x_train and y_train, but has {keys}")
    return found["images"], found["labels"]


def _check_limits(archive: zipfile.ZipFile, images: list[str]) -> None:
    """From the directory and the arrays' headers, since a small file can unpack to a huge one."""
    size = sum(member.file_size for member in archive.infolist())
    if size > MAX_ARCHIVE_BYTES:
        raise ValueError(
            f"it unpacks to {size / 2**30:.1f} GiB, over the limit of "
            f"{MAX_ARCHIVE_BYTES / 2**30:g} GiB; folders of images have no such limit"
        )
    count = 0
    for key in images:
        with archive.open(f"{key}.npy") as file:
            if np.lib.format.read_magic(file) == (1, 0):
                count += sum(np.lib.format.read_array_header_1_0(file)[0][:1])
            else:
                count += sum(np.lib.format.read_array_header_2_0(file)[0][:1])
    if count > MAX_IMAGES:
        raise ValueError(f"it holds {count:,} images, over the limit of {MAX_IMAGES:,}")


def _channels_last(key: str, x: np.ndarray, channels: int | None) -> np.ndarray:
    if x.ndim not in (3, 4) or x.size == 0 or x.dtype.kind not in "buif":
        raise ValueError(
            f"{key} must hold images as [N, H, W], [N, H, W, C] or [N, C, H, W], "
            f"not {x.dtype} {list(x.shape)}"
        )
    x = x[..., None] if x.ndim == 3 else x
    _, first, middle, last = x.shape
    # Each clue says whether the channels come last, and whether they come first.
    clues = (
        (last in (1, 3), first in (1, 3) and last not in (1, 3)),
        (last == channels, first == channels),
        (first == middle, middle == last),
        (2 * last <= min(first, middle), 2 * first <= min(middle, last)),
    )
    comes_first = next((early for late, early in clues if late != early), None)
    if comes_first is None:
        raise ValueError(
            f"{key} of shape {list(x.shape)} could be [N, H, W, C] or [N, C, H, W]; set channels"
        )
    x = x.transpose(0, 2, 3, 1) if comes_first else x
    if x.shape[1] * x.shape[2] > MAX_PIXELS:
        raise ValueError(f"the images in {key} are over the limit of {MAX_PIXELS:,} pixels")
    return x


def _as_stored(key: str, x: np.ndarray, pixel_range: tuple[float, float] | None) -> np.ndarray:
    """uint8, or with a `pixel_range` fp32 in [0, 1]."""
    if pixel_range is not None:
        return np.ascontiguousarray(scaled(key, x, pixel_range))
    low, high = x.min(), x.max()
    if x.dtype.kind in "bf" and low >= 0 and high <= 1:
        levels = x * np.float32(255)
        x = np.rint(levels)
        if np.abs(levels - x).max() > 0.01:  # Otherwise these were 8 bits, however dark.
            require_full_range(key, levels.max((1, 2, 3)) / 255, 1)
    elif high == 1 or not (low >= 0 and high <= 255 and _whole(x)):
        raise unknown_range(key, x)
    return np.ascontiguousarray(x, np.uint8)


def _as_labels(key: str, y: np.ndarray, x: np.ndarray, options: DataOptions) -> np.ndarray:
    count, height, width, _ = x.shape
    if y.dtype.kind not in "buif" or not _whole(y):
        raise ValueError(f"{key} must hold whole numbers; names go in an array class_names")
    if y.shape in ((count,), (count, 1)):
        y, limit = y.reshape(count), MAX_CLASSES - 1
    elif y.ndim == 2 and len(y) == count and y.min() == 0 and (y.sum(1) == 1).all():
        y, limit = y.argmax(1), MAX_CLASSES - 1
    elif y.shape in ((count, height, width), (count, 1, height, width), (count, height, width, 1)):
        y, limit = y.reshape(count, height, width), VOID
        if options.void is not None and not 0 <= options.void <= VOID:
            y = np.where(y == options.void, VOID, y.astype(np.int32))
    else:
        raise ValueError(f"{key} of shape {list(y.shape)} does not fit images of {list(x.shape)}")
    if y.min() < 0 or y.max() > limit:
        raise ValueError(f"{key} ranges from {y.min()} to {y.max()}, outside 0..{limit}")
    return y.astype(np.int64 if y.ndim == 1 else np.uint8)


def _whole(values: np.ndarray) -> bool:
    return values.dtype.kind != "f" or bool((values == np.rint(values)).all())
