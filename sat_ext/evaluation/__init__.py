"""Scores, the robustness search and the analyses."""

from sat_ext.evaluation.ladder import pgd_accuracy, risk_ladder
from sat_ext.evaluation.robustness import Robustness, Trial, universal_robustness
from sat_ext.evaluation.scores import Scores
from sat_ext.evaluation.scoring import evaluate

__all__ = [
    "Robustness",
    "Scores",
    "Trial",
    "evaluate",
    "pgd_accuracy",
    "risk_ladder",
    "universal_robustness",
]
