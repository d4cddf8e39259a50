"""`report.html`: one file that opens offline, with its figures also saved beside it."""

import base64
import io
import os
import re
import warnings
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from importlib.resources import files
from pathlib import Path
from typing import Any

import jinja2
from matplotlib.figure import Figure

from sat_ext.files import write_file
from sat_ext.records.folder import REPORT_FILE, claimed, is_our_page, locked
from sat_ext.records.results import RESULTS_FILE
from sat_ext.report import charts, pictures, tables
from sat_ext.report.findings import choice, featured, finding, most_robust, percent
from sat_ext.report.paper import paper_points
from sat_ext.report.runs import Result, comparisons, headings, load, printable
from sat_ext.report.style import NothingToDraw, colour

FIGURES_FOLDER = "report-figures"
_DPI = 150
_FEATURED = 4
_SIGNATURE = "sat-ext report"

PathLike = str | os.PathLike[str]


def write_report(*folders: PathLike, out: PathLike | None = None) -> Path:
    """Draw the runs in `folders` as one page, and return its path.

    `out` is the folder to write to. It may be left out for a single run, whose own it then is.
    """
    results = load(*folders)
    homes = {Path(folder).resolve() for folder in folders}
    homes = {path if path.is_dir() else path.parent for path in homes}
    if not results or (out is None and len(homes) > 1):
        raise ValueError("give one run's folder, or several and a folder to write to")
    target = Path(results[0].folder if out is None else out)
    own = homes == {target.resolve()} and (target / RESULTS_FILE).exists()
    with locked(target) if own else claimed(target, "report"):
        _replace(target, *_drawn(results))
    return target / REPORT_FILE


def _replace(target: Path, page: str, images: dict[str, bytes]) -> None:
    """Only files that an earlier report wrote are overwritten or deleted."""
    path, figures, listed = target / REPORT_FILE, target / FIGURES_FOLDER, []
    if is_our_page(path):
        listed = re.findall(r'<span class="file">([\w-]+\.png)</span>', path.read_text("utf-8"))
    unlisted = [figures / name for name in images if name not in listed]
    for taken in filter(Path.exists, (path, *unlisted)):
        if not taken.is_file() or _SIGNATURE.encode() not in taken.read_bytes():
            raise FileExistsError(f"{taken} is not from a report: move it, or write elsewhere")
    for name, png in images.items():
        write_file(figures / name, png)
    for name in set(listed) - set(images):
        (figures / name).unlink(missing_ok=True)
    write_file(path, page.encode(errors="replace"))


def _drawn(results: list[Result]) -> tuple[str, dict[str, bytes]]:
    groups, images = comparisons(results), {}
    sections: list[dict[str, Any]] = [
        _section(group) | {"heading": heading}
        for group, heading in zip(groups, headings(groups), strict=True)
    ]
    for number, section in enumerate(sections, 1):
        for name, figure in section["figures"].items():
            figure["file"] = f"{name}-{number}.png" if len(groups) > 1 else f"{name}.png"
            images[figure["file"]] = figure["png"]
    runs = {result.folder: result.run for result in results}
    page = _template().render(
        sections=sections,
        names=[printable(folder.name) for folder in runs],
        failures=[failure for run in runs.values() for failure in run.failures],
        folder=FIGURES_FOLDER,
    )
    return page, images


def _section(results: list[Result]) -> dict[str, Any]:
    shown = results if len(results) <= charts.MOST_MODELS else featured(results, _FEATURED)
    listed = list(dict.fromkeys([*shown, *results]))
    figures = {}
    for name, wanted, draw in _drawings(results, shown):
        try:
            if wanted:
                figures[name] = _rendered(draw())
        except NothingToDraw:
            continue
    headings, rows = tables.model_table(listed)
    return {
        "first": results[0],
        "results": results,
        "finding": finding(results),
        "choice": most_robust(results) if len(results) > 1 else None,
        "rule": choice(results) if len(results) > 1 and results[0].entry.rate else None,
        "colours": {result: colour(number) for number, result in enumerate(shown)},
        "headings": headings,
        "rows": zip(listed, rows, strict=True),
        "grid": tables.settings_table(results),
        "paper": bool(paper_points(results[0])),
        "figures": figures,
    }


def _drawings(
    results: Sequence[Result], shown: Sequence[Result]
) -> Iterator[tuple[str, bool, Callable[[], Figure]]]:
    """Each figure's name, whether it would say more than the table, and how to draw it."""
    several = len(results) > 1
    yield (
        "pareto-front",
        several or bool(paper_points(results[0])),
        partial(charts.pareto_front, results),
    )
    searched = several or bool(results[0].entry.rate)
    yield "error-against-radius", searched, partial(charts.error_against_radius, shown)
    for draw in (
        pictures.perturbed_images,
        pictures.segmentation_panel,
        pictures.perturbations,
        charts.predicted_classes,
        charts.risk_ladder,
        charts.training_curves,
    ):
        yield draw.__name__.replace("_", "-"), True, partial(draw, shown)


def _rendered(figure: Figure) -> dict[str, Any]:
    buffer = io.BytesIO()
    with warnings.catch_warnings():
        # A letter that no font here has shows as a box, which is warning enough.
        warnings.filterwarnings("ignore", "Glyph .* missing|Matplotlib currently does not support")
        figure.savefig(buffer, format="png", dpi=_DPI, metadata={"Software": _SIGNATURE})
    width, height = (round(inches * 100) for inches in figure.get_size_inches())
    return {"png": buffer.getvalue(), "width": width, "height": height}


def _template() -> jinja2.Template:
    environment = jinja2.Environment(
        autoescape=True, undefined=jinja2.StrictUndefined, trim_blocks=True, lstrip_blocks=True
    )
    environment.filters |= {
        "base64": lambda png: base64.b64encode(png).decode(),
        "percent": percent,
    }
    return environment.from_string((files("sat_ext.report") / "page.html").read_text("utf-8"))
