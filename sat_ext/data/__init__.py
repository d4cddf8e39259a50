"""Data sets in, batches out."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from sat_ext.class_names import display_names as display_names
from sat_ext.data.notices import DataNotice as DataNotice
from sat_ext.records.data_options import DataOptions as DataOptions
from sat_ext.records.preprocess import Preprocess as Preprocess

if TYPE_CHECKING:
    from sat_ext.data.load import load_data as load_data
    from sat_ext.data.loader import Loader as Loader
    from sat_ext.data.sample import fashion_sample as fashion_sample
    from sat_ext.data.splits import VOID as VOID
    from sat_ext.data.splits import Augment as Augment
    from sat_ext.data.splits import Split as Split
    from sat_ext.data.splits import Splits as Splits
    from sat_ext.data.splits import TensorSplit as TensorSplit
    from sat_ext.data.splits import among as among

# Imported on first use, so that a command's options and a recipe can be read without torch.
_HOMES = {
    "Loader": "loader",
    "fashion_sample": "sample",
    "load_data": "load",
    **dict.fromkeys(("VOID", "Augment", "Split", "Splits", "TensorSplit", "among"), "splits"),
}
__all__ = ["DataNotice", "DataOptions", "Preprocess", "display_names", *_HOMES]


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module 'sat_ext.data' has no attribute {name!r}")
    return getattr(import_module(f"sat_ext.data.{_HOMES[name]}"), name)


def __dir__() -> list[str]:
    return __all__
