"""One batch of images and labels, from any of the forms in which callers give it."""

from collections.abc import Mapping, Sequence
from itertools import chain
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves, tree_map
from torch.utils.data import default_collate

from sat_ext.runtime.transfer import upload

Batch = tuple[Tensor, Any]
"""Images, and their labels: None, a tensor, or a tuple or dict of tensors."""

_IMAGE_KEYS = ("pixel_values", "image", "images", "img", "x")
_LABEL_KEYS = ("labels", "label", "target", "targets", "mask", "masks", "y")


def as_batch(item: Any) -> Batch:
    """From `x`, `(x, y, ...)` or a dict. Labels keep their type and their shape."""
    x, y = _images_and_labels(item)
    if y is None:
        return x, None
    # A task of the user's own may have several labels an image, each as a tensor over the batch.
    if isinstance(y, Mapping):
        return x, {key: as_batch((x, part))[1] for key, part in y.items()}
    if isinstance(y, tuple | list) and y and all(_is_column(part, len(x)) for part in y):
        return x, tuple(y)
    try:
        y = y if isinstance(y, Tensor) else torch.as_tensor(y, device="cpu")
    except (TypeError, ValueError, RuntimeError):
        raise TypeError(f"labels must be numbers or tensors, not {y!r:.60}") from None
    if y.ndim == 0 or len(y) != len(x):
        raise ValueError(f"got {len(x)} images, but labels of shape {list(y.shape)}")
    return x, y


def collate(examples: Sequence[Any]) -> Batch:
    """Single examples as a batch. Whatever they hold besides an image and a label is dropped."""
    xs, ys = zip(*map(_images_and_labels, examples), strict=True)
    _require_one_size({x.shape for x in xs})
    if ys[0] is None:
        return torch.stack(xs), None
    # `default_collate` would turn lists, such as one-hot labels, into one list for each class.
    return as_batch((torch.stack(xs), ys if isinstance(ys[0], list) else default_collate(list(ys))))


def rows(batch: Batch, which: slice | Tensor) -> Batch:
    def pick(tensor: Tensor) -> Tensor:
        return tensor[which if isinstance(which, slice) else upload(which, tensor.device)]

    x, y = batch
    return pick(x), None if y is None else tree_map(pick, y)


def joined(batches: Sequence[Batch]) -> Batch:
    xs, ys = zip(*batches, strict=True)
    _require_one_size({x.shape[1:] for x in xs})
    return torch.cat(xs), None if ys[0] is None else tree_map(lambda *parts: torch.cat(parts), *ys)


def nbytes(batch: Batch) -> int:
    return sum(part.nbytes for part in tree_leaves(batch) if part is not None)


def _is_column(part: Any, images: int) -> bool:
    return isinstance(part, Tensor) and part.shape[:1] == (images,)


def _images_and_labels(item: Any) -> tuple[Tensor, Any]:
    if isinstance(item, Mapping):
        return _from_dict(item)
    x, y, *_ = chain(item if isinstance(item, tuple | list) else [item], [None])
    if not isinstance(x, Tensor):
        raise TypeError(f"the data must give images as tensors, not {type(x).__name__}")
    return x, y


def _from_dict(item: Mapping[str, Any]) -> tuple[Tensor, Any]:
    # A Hugging Face transform adds `pixel_values`, and leaves the PIL `image` beside it.
    images = [key for key in _IMAGE_KEYS if isinstance(item.get(key), Tensor)]
    labels = [key for key in _LABEL_KEYS if key in item]
    # Numbers under an unknown key may well be the labels, so they are not passed over.
    numbers = [key for key in item if key not in images and isinstance(item[key], Tensor | int)]
    if len(images) != 1 or len(labels) > 1 or (numbers and not labels):
        raise ValueError(
            f"cannot tell the images and labels among the keys {list(item)}: give (x, y), or a "
            f"dict with one tensor out of {', '.join(_IMAGE_KEYS)} and at most one key out of "
            f"{', '.join(_LABEL_KEYS)}"
        )
    return item[images[0]], item[labels[0]] if labels else None


def _require_one_size(shapes: set[torch.Size]) -> None:
    if len(shapes) > 1:
        sizes = " and ".join(str(list(shape)) for shape in sorted(shapes)[:2])
        raise ValueError(f"the images must be of one size, not {sizes}")
