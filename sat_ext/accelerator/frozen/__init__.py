"""A model rewritten for input gradients at fixed weights: folded, fused and in low precision."""

from sat_ext.accelerator.frozen.layers import FrozenLayer, Pass, Stem, unfused
from sat_ext.accelerator.frozen.rewrite import freeze

__all__ = ["FrozenLayer", "Pass", "Stem", "freeze", "unfused"]
