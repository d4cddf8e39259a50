"""Takes a model's input gradients as fast as it can be done without changing them.

Attacks use `Accelerator`, which only searches: every score comes from the user's own model.
"""

from sat_ext.accelerator.accelerator import Accelerator
from sat_ext.accelerator.capture import Replayer, Tensors, is_capturing
from sat_ext.accelerator.memory import in_passes, joined
from sat_ext.accelerator.networks import Network, Objective, Reader
from sat_ext.accelerator.selection import Execution, fast_dtype, has_fast_bfloat16
from sat_ext.accelerator.training_graph import TrainingGraph

__all__ = [
    "Accelerator",
    "Execution",
    "Network",
    "Objective",
    "Reader",
    "Replayer",
    "Tensors",
    "TrainingGraph",
    "fast_dtype",
    "has_fast_bfloat16",
    "in_passes",
    "is_capturing",
    "joined",
]
