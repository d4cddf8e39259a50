"""The defenses, each a criterion for a training loop: `criterion(x, y).backward()`."""

from sat_ext.defenses.alternating import AlternatingUniversalLoss
from sat_ext.defenses.criterion import Criterion, PlainLoss
from sat_ext.defenses.fictitious_play import FictitiousPlayLoss
from sat_ext.defenses.fixed_pool import FixedPoolLoss
from sat_ext.defenses.free import FreeUniversalLoss
from sat_ext.defenses.shared import AdversarialLoss, SharedAdversarialLoss
from sat_ext.defenses.trades import TradesLoss
from sat_ext.defenses.warm import WarmAdversarialLoss

__all__ = [
    "AdversarialLoss",
    "AlternatingUniversalLoss",
    "Criterion",
    "FictitiousPlayLoss",
    "FixedPoolLoss",
    "FreeUniversalLoss",
    "PlainLoss",
    "SharedAdversarialLoss",
    "TradesLoss",
    "WarmAdversarialLoss",
]
