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
        "ε_uni" if "rate" in first.entry else "Radius": lambda r: r.attack and radius(r),
        "Mean IoU": lambda r: r.data["dense"] and r.quality is not None and percent(r.quality),
        "Accuracy": lambda r: r.entry.get("accuracy") is not None and percent(r.entry["accuracy"]),
        "Training": _training,
    }
    if first.attack:
        columns |= {
            first.success_name.capitalize(): _success,
            "Under noise": lambda r: percent(r.attack["noise_rate"]),
            "Under per-image PGD": _pgd,
            "Gradients": lambda r: r.attack.get("evaluations") and f"{r.attack['evaluations']:,}",
        }
    cells = {name: [cell(result) or "" for result in results] for name, cell in columns.items()}
    filled = {name: column for name, column in cells.items() if any(column)}
    return list(filled), [[column[n] for column in filled.values()] for n in range(len(results))]


def settings_table(results: Sequence[Result]) -> dict[str, Any] | None:
    """The paper's layout: a row for each σ and s, a column for each ε. None for under two cells."""
    cells: dict[tuple[Any, ...], dict[float, list[Result]]] = defaultdict(lambda: defaultdict(list))
    for result in results:
        settings = result.settings
        if "rate" in result.entry and settings.get("defense", "none") != "none":
            heaps = settings["defense"] in ("shared", "adversarial")
            kind = (settings["sharedness"], "") if heaps else (0, settings["defense"])
            cells[not heaps, settings["sigma"], *kind][round(settings["eps"] * 255, 2)].append(
                result
            )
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


def radius(result: Result) -> str:
    if "rate" in result.entry and result.levels is None:
        found = "not reached"
    else:
        found = f"{result.attack['eps'] * 255:.3g}"
    return found if result.attack["reliable"] else f"{found} (unreliable)"


def _training(result: Result) -> str | None:
    settings = result.settings
    if settings.get("defense", "none") == "none":
        return "no defense" if settings else None
    heaps = f", s {settings['sharedness']}" if settings["defense"] == "shared" else ""
    return f"{settings['defense']}{heaps}\nσ {settings['sigma']:g}, ε {settings['eps'] * 255:.3g}"


def _success(result: Result) -> str:
    scores = result.attack["scores"]
    low, high = scores["interval"]
    return f"{percent(scores['success_rate'])}\n{low * 100:.1f} to {percent(high)}"


def _pgd(result: Result) -> str | None:
    if not (pgd := result.entry.get("pgd")):
        return None
    kept = "unchanged" if result.quality is None else "correct"
    return f"{percent(pgd['accuracy'])} {kept}\nat radius {pgd['eps'] * 255:.3g}"
