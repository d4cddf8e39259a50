"""Figures and the HTML page, drawn from saved results alone.

Each figure is a function from `load(folder, ...)`, or a part of it, to a matplotlib `Figure`.
"""

from sat_ext.records.folder import REPORT_FILE
from sat_ext.report.charts import (
    error_against_radius,
    pareto_front,
    predicted_classes,
    risk_ladder,
    training_curves,
)
from sat_ext.report.findings import finding, most_robust
from sat_ext.report.page import write_report
from sat_ext.report.pictures import perturbations, perturbed_images, segmentation_panel
from sat_ext.report.runs import Result, comparisons, load

__all__ = [
    "REPORT_FILE",
    "Result",
    "comparisons",
    "error_against_radius",
    "finding",
    "load",
    "most_robust",
    "pareto_front",
    "perturbations",
    "perturbed_images",
    "predicted_classes",
    "risk_ladder",
    "segmentation_panel",
    "training_curves",
    "write_report",
]
