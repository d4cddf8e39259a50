"""`results.csv`: a row for each model under each attack, and one for each failure."""

import csv
import io
from collections.abc import Mapping, Sequence
from dataclasses import fields
from pathlib import Path
from typing import Any

from sat_ext.files import write_file
from sat_ext.results import FORMAT_VERSION
from sat_ext.training.settings import Settings

CSV_FILE = "results.csv"
_LEADING = (
    *("name", "data", "defense", "sigma", "sharedness", "eps_255", "accuracy", "mean_iou"),
    *("attack", "target", "rate", "eps_uni_255", "success_rate", "noise_rate", "reliable"),
    *("training_seconds", "attack_seconds", "error"),
)
_OTHER_SETTINGS = [f.name for f in fields(Settings) if f.name not in (*_LEADING, "eps")]


def write_csv(path: Path, data: str, entries: Sequence[Mapping[str, Any]]) -> None:
    text = io.StringIO()
    columns = [*_LEADING, *_OTHER_SETTINGS, "format_version"]
    writer = csv.DictWriter(text, columns, extrasaction="ignore")
    writer.writeheader()
    for entry in entries:
        row = _row(entry) | {"data": data, "format_version": FORMAT_VERSION}
        writer.writerow({key: _inert(value) for key, value in row.items()})
    # The mark makes Excel read UTF-8.
    write_file(path, text.getvalue().encode("utf-8-sig", errors="replace"))


def _row(entry: Mapping[str, Any]) -> dict[str, Any]:
    settings, attack = entry.get("settings", {}), entry.get("attack", {})
    seconds = [epoch["seconds"] for epoch in entry.get("history", ())]
    return {
        **settings,
        **entry,
        "milestones": " ".join(map(str, settings.get("milestones", ()))),
        "eps_255": _levels(settings.get("eps")),
        "eps_uni_255": _levels(entry.get("eps_uni")),
        "attack": attack.get("name"),
        "success_rate": attack.get("scores", {}).get("success_rate"),
        **{key: attack.get(key) for key in ("target", "noise_rate", "reliable")},
        "training_seconds": round(sum(seconds), 2) if seconds else None,
        "attack_seconds": attack.get("seconds"),
    }


def _levels(eps: float | None) -> float | None:
    return None if eps is None else round(eps * 255, 3)


def _inert(value: Any) -> Any:
    """A spreadsheet would run text that begins like a formula, even inside quotes."""
    risky = isinstance(value, str) and value.lstrip().startswith(("=", "+", "-", "@"))
    return f"'{value}" if risky else value
