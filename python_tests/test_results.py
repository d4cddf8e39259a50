import json
import math

import pytest
import torch

from sat_ext.data import Splits, TensorSplit
from sat_ext.results import read_results, write_results


def test_results_are_strict_json_and_read_back(tmp_path):
    split = TensorSplit(torch.zeros(1, 3, 4, 5, dtype=torch.uint8), torch.zeros(1).long())
    data = Splits("pets", split, split, ("Kätzchen", "dog"))
    models = [{"name": "NaN", "accuracy": 0.1 + 0.2, "eps_uni": None, "iou": [math.nan, 1.0]}]
    written = write_results(tmp_path, "train", data, models, note=(1, 2))
    assert written == read_results(tmp_path) == read_results(tmp_path / "results.json")
    assert json.loads((tmp_path / "results.json").read_text(), parse_constant=pytest.fail) == {
        "format_version": 1,
        "command": "train",
        "data": {
            "name": "pets",
            "class_names": ["Kätzchen", "dog"],
            "dense": False,
            "shape": [3, 4, 5],
            "palette": None,
            "validation": False,
        },
        "models": [{"name": "NaN", "accuracy": 0.1 + 0.2, "eps_uni": None, "iou": [None, 1.0]}],
        "note": [1, 2],
    }


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ('{"format_version": 1, "da', "not readable as JSON"),
        ("[]", "not a results file"),
        ('{"format_version": 2}', "format version 2"),
        ('{"format_version": 1, "data": {}}', "models are missing"),
    ],
)
def test_other_files_are_refused(tmp_path, text, message):
    (tmp_path / "results.json").write_text(text)
    with pytest.raises(ValueError, match=message):
        read_results(tmp_path)
