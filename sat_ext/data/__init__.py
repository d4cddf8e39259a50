"""Data sets in, batches out."""

from sat_ext.data.sample import fashion_sample
from sat_ext.data.splits import VOID, Augment, Split, Splits, TensorSplit

__all__ = ["VOID", "Augment", "Split", "Splits", "TensorSplit", "fashion_sample"]
