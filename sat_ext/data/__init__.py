"""Data sets in, batches out."""

from sat_ext.data.classes import display_names
from sat_ext.data.load import load_data
from sat_ext.data.loader import Loader
from sat_ext.data.sample import fashion_sample
from sat_ext.data.splits import VOID, Augment, Split, Splits, TensorSplit

__all__ = [
    "VOID",
    "Augment",
    "Loader",
    "Split",
    "Splits",
    "TensorSplit",
    "display_names",
    "fashion_sample",
    "load_data",
]
