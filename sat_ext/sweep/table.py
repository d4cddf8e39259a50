"""`results.csv`: a row for each model under each attack, and one for each failure."""

import csv
import io
from dataclasses import fields
from pathlib import Path
from typing import Any

from sat_ext.files import write_file
from sat_ext.records.results import Entry, Run
from sat_ext.training.settings import Settings
from sat_ext.units import GREY_LEVELS, Unit

CSV_FILE = "results.csv"
_LEADING = (
    *("name", "data", "defense", "sigma", "sharedness", "eps_255", "accuracy", "mean_iou"),
    *("attack", "target", "rate", "eps_uni_255", "success_rate", "noise_rate", "reliable"),
    *("training_seconds", "attack_seconds", "error", "attack_norm", "eps_uni"),
    *("eps_uni_low", "eps_uni_high", "eps_uni_low_255", "eps_uni_high_255"),
    *("perturbation_eps", "perturbation_eps_255", "doubts"),
)
_OTHER_SETTINGS = [f.name for f in fields(Settings) if f.name not in _LEADING]


def write_csv(path: Path, run: Run) -> None:
    text = io.StringIO()
    columns = [*_LEADING, *_OTHER_SETTINGS, "format_version"]
    writer = csv.DictWriter(text, columns, extrasaction="ignore")
    writer.writeheader()
    for row in (*map(_row, run.models), *map(dict, run.failures)):
        row |= {"data": run.data.name, "format_version": 2}
        writer.writerow({key: _inert(value) for key, value in row.items()})
    # The mark makes Excel read UTF-8.
    write_file(path, text.getvalue().encode("utf-8-sig", errors="replace"))


def _row(entry: Entry) -> dict[str, Any]:
    settings, attack = dict(entry.settings or {}), entry.attack
    assert attack is not None
    low, high = entry.eps_uni_interval or (None, None)
    radii = {"eps_uni": entry.eps_uni, "eps_uni_low": low, "eps_uni_high": high}
    radii["perturbation_eps"] = attack.eps
    return {
        **settings,
        **dict(entry),
        "milestones": " ".join(map(str, settings.get("milestones", ()))),
        "norm": entry.settings and entry.training_unit.norm,
        "eps_255": _levels(settings.get("eps"), entry.training_unit),
        **radii,
        **{f"{name}_255": _levels(eps, attack.unit) for name, eps in radii.items()},
        "attack": attack.name,
        "attack_norm": attack.unit.norm,
        "success_rate": attack.scores.success_rate,
        **{key: getattr(attack, key) for key in ("target", "noise_rate", "reliable", "doubts")},
        "training_seconds": round(sum(epoch.seconds for epoch in entry.history), 2) or None,
        "attack_seconds": attack.seconds,
    }


def _levels(eps: float | None, unit: Unit) -> float | None:
    return round(eps * unit.factor, 3) if eps is not None and unit == GREY_LEVELS else None


def _inert(value: Any) -> Any:
    """A spreadsheet would run text that begins like a formula, even inside quotes."""
    risky = isinstance(value, str) and value.lstrip().startswith(("=", "+", "-", "@"))
    return f"'{value}" if risky else value
