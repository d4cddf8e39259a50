import json
import subprocess
import sys

import numpy as np
import pytest

from sat_ext.data import DataOptions, Preprocess, load_data


def test_options_survive_json_and_hold_only_what_was_given(tmp_path):
    np.savez(tmp_path / "set.npz", x=np.arange(80).reshape(20, 2, 2) * 50, y=np.arange(20) % 2)
    given = {"classes": ["a", "b"], "pixel_range": 4095, "split_seed": 0, "held_out": 0.5}
    data = load_data(tmp_path / "set.npz", **given, preprocess=Preprocess(4, (3, 3)), void=None)
    stored = json.loads(json.dumps(data.options.given()))
    assert stored.keys() == {*given, "preprocess"} and DataOptions(**stored) == data.options
    assert load_data(data.source, **stored).describe() == (
        "set: 10 training and 10 test images of 1x3x3, with 2 classes (a, b).\n"
        "Read as arrays; the test split is 50% held out with seed 0; pixels in 0..4095, "
        "resized to 4 (bilinear) and cropped."
    )


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"size": 30000}, "over the limit of 67,108,864 pixels"),
        ({"size": (0, 4)}, "positive height and width"),
        ({"classes": 10**9}, "limit of 100,000"),
        ({"pixel_range": (1, 1)}, "low < high"),
        ({"class_order": "sorted"}, "numeric or text"),
        ({"held_out": 0}, "between 0 and 1"),
        ({"size": 8, "preprocess": {"resize": (9, 9)}}, "preprocess gives"),
        ({"preprocess": {"resize": 9, "interpolation": "cubic"}}, "bicubic"),
    ],
)
def test_bad_options_are_refused_before_anything_is_read(options, message):
    with pytest.raises(ValueError, match=message):
        load_data("nowhere", **options)


def test_options_and_names_need_no_torch():
    code = "import sys, sat_ext.data as d; d.DataOptions(size=3); sys.exit('torch' in sys.modules)"
    subprocess.run([sys.executable, "-c", code], check=True)
