"""What a model is for: how its output is read, what an attack climbs, and what counts as fooled."""

from sat_ext.tasks.classification import Classification, Segmentation, as_task
from sat_ext.tasks.losses import PAPER_CAP
from sat_ext.tasks.task import Task

__all__ = ["PAPER_CAP", "Classification", "Segmentation", "Task", "as_task"]
