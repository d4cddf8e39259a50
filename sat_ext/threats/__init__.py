"""What an attacker may do to an image."""

from sat_ext.threats.ball import Ball
from sat_ext.threats.l2 import L2
from sat_ext.threats.linf import Linf
from sat_ext.threats.threat import Threat, as_threat

__all__ = ["L2", "Ball", "Linf", "Threat", "as_threat"]
