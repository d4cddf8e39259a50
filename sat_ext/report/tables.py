"""The page's tables, as text."""

from collections import defaultdict
from collections.abc import Callable, Sequence
from typing import Any

from sat_ext.report.findings import percent
from sat_ext.report.paper import paper_points
from sat_ext.report.runs import Result


def model_table(results: Sequence[Result]) -> tuple[list[str], list[list[str]]]:
    """The headings, and a row for each model. A column that no model fills is left out."""
    first = results[0]
    # A narrow screen shows only the first few.
    columns: dict[str, Callable[[Result], Any]] = {
        "ε_uni" if first.entry.rate else "Radius": _radius,
        "Mean IoU": lambda r: r.run.data.dense and r.quality is not None and percent(r.quality),
        "Accuracy": lambda r: r.entry.accuracy is not None and percent(r.entry.accuracy),
        "Training": _training,
    }
    if first.entry.attack:
        rounded = any(result.entry.rounded_up for result in results)
        columns |= {
            "Saved at": lambda r: rounded and r.attack.unit.number(r.attack.eps),
            first.attack.success_name.capitalize(): _success,
            "Under noise": lambda r: percent(r.attack.noise_rate),
            "Under per-image PGD": _pgd,
            "Gradients": lambda r: r.attack.evaluations and f"{r.attack.evaluations:,}",
        }
    cells = {name: [cell(result) or "" for result in results] for name, cell in columns.items()}
    filled = {name: column for name, column in cells.items() if any(column)}
    return list(filled), [[column[n] for column in filled.values()] for n in range(len(results))]


def settings_table(results: Sequence[Result]) -> dict[str, Any] | None:
    """The paper's layout: a row for each σ and s, a column for each ε. None for under two cells."""
    cells: dict[tuple[Any, ...], dict[float, list[Result]]] = defaultdict(lambda: defaultdict(list))
    for result in results:
        settings = result.entry.settings
        if result.entry.rate and settings and settings.eps and settings.sigma is not None:
            heaps, unit = settings.defense in ("shared", "adversarial"), result.entry.training_unit
            kind = (settings.sharedness, "") if heaps else (0, settings.defense)
            if unit == result.attack.unit:  # Radii in two norms cannot share the columns.
                radius = round(settings.eps * unit.factor, 2)
                cells[not heaps, settings.sigma, *kind][radius].append(result)
    if sum(map(len, cells.values())) < 2:
        return None
    radii = sorted({eps for row in cells.values() for eps in row})
    paper = {point[:3]: point for point in paper_points(results[0])}
    rows = [
        {
            "sigma": f"{sigma:g}",
            "kind": sharedness or defense,
            "cells": [
                (row[eps], paper.get((sigma, sharedness, eps)) if row[eps] else None)
                for eps in radii
            ],
        }
        for (_, sigma, sharedness, defense), row in sorted(cells.items())
    ]
    return {"radii": [f"{eps:g}" for eps in radii], "rows": rows}


def _radius(result: Result) -> str | None:
    entry = result.entry
    return f"{entry.radius()}\n{entry.interval()}".strip() if entry.attack else None


def _training(result: Result) -> str | None:
    settings, unit = result.entry.settings, result.entry.training_unit
    if settings is None or settings.defense == "none":
        return "no defense" if settings else None
    heaps = f", s {settings.sharedness}" * (settings.defense in ("shared", "trades"))
    weight = "" if settings.sigma is None else f"σ {settings.sigma:g}, "
    return f"{settings.defense}{heaps}\n{weight}ε {unit.format(settings.eps)}"


def _success(result: Result) -> str:
    scores = result.attack.scores
    low, high = scores.interval
    return f"{percent(scores.success_rate)}\n{low * 100:.1f} to {percent(high)}"


def _pgd(result: Result) -> str | None:
    if not (pgd := result.entry.pgd):
        return None
    kept = "unchanged" if result.quality is None else "correct"
    return f"{percent(pgd.accuracy)} {kept}\nat radius {result.attack.unit.number(pgd.eps)}"
