"""A model rewritten for input gradients at fixed weights: folded, fused and in low precision."""

from sat_ext.runtime.frozen.layers import FusedConv, Pass
from sat_ext.runtime.frozen.rewrite import freeze

__all__ = ["FusedConv", "Pass", "freeze"]
