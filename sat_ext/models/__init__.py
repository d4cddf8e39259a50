"""The paper's networks, and loading and saving a user's model."""

from sat_ext.models.catalog import is_published
from sat_ext.models.checkpoints import MODEL_FILE, save_model
from sat_ext.models.load import describe_model, load_model, provenance_of
from sat_ext.models.model import Description, Model, Normalize
from sat_ext.models.networks import FCN8s, ResNet20, SmallCNN, SmallFCN, wide_resnet50_2

__all__ = [
    "MODEL_FILE",
    "Description",
    "FCN8s",
    "Model",
    "Normalize",
    "ResNet20",
    "SmallCNN",
    "SmallFCN",
    "describe_model",
    "is_published",
    "load_model",
    "provenance_of",
    "save_model",
    "wide_resnet50_2",
]
