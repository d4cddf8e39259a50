"""The trainer: its settings, its loop and its checkpoints."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from sat_ext.training.settings import Settings as Settings

if TYPE_CHECKING:
    from sat_ext.training.inputs import load_for_training as load_for_training
    from sat_ext.training.loop import Diverged as Diverged
    from sat_ext.training.loop import Progress as Progress
    from sat_ext.training.run import train as train

# Imported on first use, so that the command line can read `Settings` without torch.
_HOMES = {"Diverged": "loop", "Progress": "loop", "load_for_training": "inputs", "train": "run"}
__all__ = ["Settings", *_HOMES]


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module(f"{__name__}.{_HOMES[name]}"), name)
