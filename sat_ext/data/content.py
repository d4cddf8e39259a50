"""Content digests: recognising an image after it was renamed, repacked, resized or saved again.

A digest is 72 bytes. The first 8 are a hash of the decoded pixels, which finds exact copies. The
other 64 are a grey thumbnail of 8x8, which finds copies that were resized, compressed or mirrored.
"""

import hashlib
from functools import lru_cache

import numpy as np
import torch
from torch import Tensor

LUMA = np.array([0.299, 0.587, 0.114], np.float32)

_HASH, _SIDE = 8, 8
DIGEST_BYTES = _HASH + _SIDE**2
_PIXELS_AT_ONCE = 1 << 18
# A copy differs from its original by less than this share of its own contrast.
_TOLERANCE = 0.1
# And the next nearest image is this many times further off. In a set whose images all look alike,
# such as frames from one camera, none stands out so.
_MARGIN = 3
# An image may have been saved several times, so up to this many may stand out together.
_MOST_COPIES = 4


def digests_of(images: np.ndarray) -> Tensor:
    """uint8 [N, 72], for images [N, H, W, C] that are uint8, or floats in [0, 1]."""
    count, height, width, _ = images.shape
    digests = np.zeros((count, DIGEST_BYTES), np.uint8)
    step = max(_PIXELS_AT_ONCE // (height * width), 1)
    for start in range(0, count, step):
        part, into = images[start : start + step], digests[start : start + step]
        part = part if part.dtype == np.uint8 else np.rint(part * 255).astype(np.uint8)
        into[:, :_HASH] = np.frombuffer(b"".join(map(_hash, part)), np.uint8).reshape(-1, _HASH)
        if min(height, width) >= 2 * _SIDE:  # Anything smaller says too little to go by looks.
            into[:, _HASH:] = _thumbnails(part)
    return torch.from_numpy(digests)


def hashes(digests: Tensor) -> Tensor:
    """int64 [N]: equal for images with the same pixels."""
    return digests[:, :_HASH].flatten().clone().view(torch.int64)


def find_copies(digests: Tensor, stored: Tensor) -> tuple[Tensor, Tensor]:
    """Which of `digests` have a copy in `stored`, and which of `stored` are those copies.

    Published benchmarks hold a few look-alikes, and CIFAR-10 should stay the CIFAR-10 that others
    measure on. So look-alikes count only if they are more than 1 in 200 of `digests`.
    """
    if stored.dtype != torch.uint8 or stored.shape[1:] != (DIGEST_BYTES,):
        raise ValueError(f"expected content digests, not {stored.dtype} {list(stored.shape)}")
    own, theirs = hashes(digests), hashes(stored)
    found, copies = torch.isin(own, theirs), torch.isin(theirs, own)
    rest = (~found).nonzero()[:, 0]
    thumbnails = digests[rest, _HASH:]
    mirrored = thumbnails.unflatten(1, (_SIDE, _SIDE)).flip(2).flatten(1)
    alike, originals = _look_alikes(torch.cat([thumbnails, mirrored]), stored[:, _HASH:], theirs)
    alike = rest.repeat(2)[alike].unique()
    if len(alike) > len(digests) // 200:
        found[alike] = True
        copies |= torch.isin(theirs, originals)
    return found, copies


def _hash(image: np.ndarray) -> bytes:
    # A grey image is the same image in three channels. The first row rules most others out.
    if image.shape[2] == 3 and all((p[..., 1:] == p[..., :1]).all() for p in (image[0], image)):
        image = image[..., :1]
    digest = hashlib.sha256(str(image.shape).encode())
    digest.update(np.ascontiguousarray(image).data)
    return digest.digest()[:_HASH]


def _thumbnails(images: np.ndarray) -> np.ndarray:
    count, height, width, channels = images.shape
    rows = images.reshape(count, height, -1)
    bands: np.ndarray = np.zeros((count, _SIDE, width * channels), np.float32)
    for top in range(0, height, 64):  # As floats all at once, a large photo would fill the memory.
        strip = slice(top, top + 64)
        bands += _averages(height)[:, strip] @ rows[:, strip].astype(np.float32)
    bands = bands.reshape(count, _SIDE, width, channels)
    grey = bands @ LUMA if channels == 3 else bands.mean(3)
    return np.rint(grey @ _averages(width).T).reshape(count, -1)


@lru_cache
def _averages(length: int) -> np.ndarray:
    """[8, length]: the weight of each pixel in the mean of each eighth of a side."""
    edges, pixels = np.linspace(0, length, _SIDE + 1)[:, None], np.arange(length)
    overlap = np.minimum(pixels + 1, edges[1:]) - np.maximum(pixels, edges[:-1])
    return (overlap.clip(0) * _SIDE / length).astype(np.float32)


def _look_alikes(thumbnails: Tensor, stored: Tensor, names: Tensor) -> tuple[Tensor, Tensor]:
    """The indices of the thumbnails that copy a stored one, and the `names` of those originals."""
    distinct = torch.from_numpy(np.unique(names.numpy(), return_index=True)[1])
    stored, names = stored[distinct], names[distinct]
    # Centred, the sums of squares are whole numbers that fp32 holds exactly on any machine.
    own, theirs = thumbnails.float() - 128, stored.float() - 128
    limits = _TOLERANCE * (own - own.mean(1, keepdim=True)).norm(dim=1)
    # Two thumbnails differ by at least 8 times their means do, which rules out most pairs unseen.
    means, order = (theirs.mean(1) * _SIDE).sort()
    theirs, names, own_means = theirs[order], names[order], own.mean(1) * _SIDE
    squares = theirs.square().sum(1)

    def distances(rows: Tensor, window: slice) -> Tensor:
        products = torch.addmm(squares[window], own[rows], theirs[window].T, alpha=-2)
        return products.add_(own[rows].square().sum(1, keepdim=True))

    found, originals = [names[:0]], [names[:0]]
    queue = own_means.argsort()
    for rows in queue[limits[queue] > 0].split(64):
        reach = torch.stack([own_means[rows] - limits[rows], own_means[rows] + limits[rows]])
        window = slice(*torch.searchsorted(means, reach).aminmax()) if len(rows) else slice(0, 0)
        if window.start == window.stop:
            continue
        rows = rows[distances(rows, window).amin(1) < limits[rows] ** 2]
        count = min(_MOST_COPIES + 1, len(names))
        nearest, where = distances(rows, slice(None)).topk(count, largest=False)
        near, following = nearest[:, :-1], nearest[:, 1:]
        gaps = (near < limits[rows, None] ** 2) & (near * _MARGIN**2 < following)
        before_a_gap = gaps.flip(1).cumsum(1).flip(1) > 0
        found.append(rows[gaps.any(1)])
        originals.append(names[where[:, :-1][before_a_gap]])
    return torch.cat(found), torch.cat(originals)
