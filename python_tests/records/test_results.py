import json
import math

import pytest

from sat_ext.records.results import Data, Entry, Run
from sat_ext.results import read_results

DATA = {"name": "pets", "class_names": ["Kätzchen", "\udcff"], "dense": False, "shape": [3, 4, 5]}


def test_results_are_strict_json_and_read_back(tmp_path):
    entry = Entry(name="NaN", accuracy=0.1 + 0.2, eps_uni=None, class_iou=(math.nan, 1.0))
    Run(command="train", data=Data(**DATA), models=[entry]).save(tmp_path)
    stored = json.loads((tmp_path / "results.json").read_text(), parse_constant=pytest.fail)
    assert stored == read_results(tmp_path) == read_results(tmp_path / "results.json")
    assert stored == {
        "format_version": 2,
        "command": "train",
        "data": DATA,
        "models": [{"name": "NaN", "accuracy": 0.1 + 0.2, "eps_uni": None, "class_iou": [None, 1]}],
    }


def stored(version, *models):
    return json.dumps({"format_version": version, "command": "", "data": DATA, "models": models})


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ('{"format_version": 1, "da', "not readable as JSON"),
        ("[]", "not a results file"),
        ('{"format_version": 1, "data": {}}', "not a results file"),
        (stored(3), "format version 3.*upgrade sat_ext"),
        (stored(1, {"accuracy": "high"}), "models.accuracy must be a valid number"),
        (stored(1, {"accuracy": 1, "attack": {"method": "spgd"}}), "models.attack.eps is missing"),
    ],
)
def test_other_files_are_refused(tmp_path, text, message):
    (tmp_path / "results.json").write_text(text)
    with pytest.raises(ValueError, match=f"results.json: .*{message}"):
        read_results(tmp_path)
