"""A model rewritten for input gradients at fixed weights: folded, fused and in low precision."""

from sat_ext.accelerator.frozen.layers import FrozenLayer, Pass, unfused
from sat_ext.accelerator.frozen.rewrite import freeze
from sat_ext.accelerator.frozen.stem import Stem
from sat_ext.accelerator.frozen.weights import CastWeights, Refolded, refold

__all__ = ["CastWeights", "FrozenLayer", "Pass", "Refolded", "Stem", "freeze", "refold", "unfused"]
