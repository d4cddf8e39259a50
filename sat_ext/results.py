"""A run's results as plain values. `sat_ext.records.results` has them typed."""

import os
from typing import Any

from sat_ext.records.results import Run


def read_results(path: str | os.PathLike[str]) -> dict[str, Any]:
    """The results in a run's folder, or in the file itself, in today's format."""
    return Run.load(path).to_json()
