"""Shared adversarial training and universal attacks, on native kernels."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from sat_ext import ops as ops
    from sat_ext import tasks as tasks
    from sat_ext.attacks.heap import HeapAdversary as HeapAdversary
    from sat_ext.attacks.perturbation import Perturbation as Perturbation
    from sat_ext.attacks.universal import universal_attack as universal_attack
    from sat_ext.defenses import AlternatingUniversalLoss as AlternatingUniversalLoss
    from sat_ext.defenses import FictitiousPlayLoss as FictitiousPlayLoss
    from sat_ext.defenses import FixedPoolLoss as FixedPoolLoss
    from sat_ext.defenses import FreeUniversalLoss as FreeUniversalLoss
    from sat_ext.defenses import SharedAdversarialLoss as SharedAdversarialLoss
    from sat_ext.defenses import TradesLoss as TradesLoss
    from sat_ext.defenses import WarmAdversarialLoss as WarmAdversarialLoss
    from sat_ext.evaluation.ladder import pgd_accuracy as pgd_accuracy
    from sat_ext.evaluation.ladder import risk_ladder as risk_ladder
    from sat_ext.evaluation.robustness import universal_robustness as universal_robustness
    from sat_ext.evaluation.scoring import evaluate as evaluate
    from sat_ext.threats import L2 as L2
    from sat_ext.threats import Linf as Linf
    from sat_ext.training.run import train as train

# Imported on first use, so that `sat-ext --help` does not wait for torch.
_HOMES = {
    "HeapAdversary": "attacks.heap",
    "L2": "threats",
    "Linf": "threats",
    "Perturbation": "attacks.perturbation",
    "AlternatingUniversalLoss": "defenses",
    "FictitiousPlayLoss": "defenses",
    "FixedPoolLoss": "defenses",
    "FreeUniversalLoss": "defenses",
    "SharedAdversarialLoss": "defenses",
    "TradesLoss": "defenses",
    "WarmAdversarialLoss": "defenses",
    "pgd_accuracy": "evaluation.ladder",
    "risk_ladder": "evaluation.ladder",
    "evaluate": "evaluation.scoring",
    "train": "training.run",
    "universal_attack": "attacks.universal",
    "universal_robustness": "evaluation.robustness",
}
__all__ = ["ops", "tasks", *_HOMES]


def __getattr__(name: str) -> Any:
    if name in ("attacks", "defenses", "evaluation", "ops", "tasks", "threats", "training"):
        return import_module(f"sat_ext.{name}")
    if name not in _HOMES:
        raise AttributeError(f"module 'sat_ext' has no attribute {name!r}")
    return getattr(import_module(f"sat_ext.{_HOMES[name]}"), name)


def __dir__() -> list[str]:
    return __all__
