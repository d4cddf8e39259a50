"""The heap adversary, universal attacks, and the perturbations that they find."""

from sat_ext.attacks.deepfool import DeepFool
from sat_ext.attacks.heap import HeapAdversary
from sat_ext.attacks.method import Hints, Method
from sat_ext.attacks.perturbation import Perturbation
from sat_ext.attacks.pgd import Pgd, PgdSettings, Steps
from sat_ext.attacks.portfolio import Portfolio
from sat_ext.attacks.problem import Problem
from sat_ext.attacks.score_search import ScoreSearch
from sat_ext.attacks.sga import Sga
from sat_ext.attacks.spgd import Spgd
from sat_ext.attacks.universal import universal_attack

__all__ = [
    "DeepFool",
    "HeapAdversary",
    "Hints",
    "Method",
    "Perturbation",
    "Pgd",
    "PgdSettings",
    "Portfolio",
    "Problem",
    "ScoreSearch",
    "Sga",
    "Spgd",
    "Steps",
    "universal_attack",
]
