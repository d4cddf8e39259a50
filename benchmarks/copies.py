"""How well content digests tell copies from other images: python benchmarks/copies.py DATA..."""

import io
import sys

import numpy as np
import torch
from PIL import Image, ImageOps

from sat_ext.data import load_data
from sat_ext.data.content import digests_of, find_copies


def as_jpeg(image):
    file = io.BytesIO()
    image.save(file, "JPEG", quality=75)
    return Image.open(file)


def scaled(factor):
    return lambda image: image.resize([round(side * factor) for side in image.size])


CHANGES = {"JPEG 75": as_jpeg, "x2": scaled(2), "x3/4": scaled(0.75), "x1/2": scaled(0.5)}
CHANGES["mirrored"] = ImageOps.mirror


def recognised(digests, stored):
    # In parts so small that every look-alike counts.
    count = sum(int(find_copies(part, stored)[0].sum()) for part in digests.split(199))
    return f"{count} of {len(digests)}"


for spec in sys.argv[1:]:
    data = load_data(spec)
    stored = data.train.content_digests()
    print(spec, "| test images:", recognised(data.test.content_digests(), stored))
    sample = data.train.spread(300).images.permute(0, 2, 3, 1).squeeze(3).numpy()
    for name, change in CHANGES.items():
        copies = (np.atleast_3d(change(Image.fromarray(image))) for image in sample)
        digests = torch.cat([digests_of(copy[None]) for copy in copies])
        print(f"  {name}:", recognised(digests, stored))
    others = torch.arange(len(stored)) % 5 > 0
    print(
        "  every fifth training image, among the rest:", recognised(stored[~others], stored[others])
    )
