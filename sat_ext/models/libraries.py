"""The models of torchvision and timm, loaded and fed as those libraries do it."""

import math
from typing import Any

import torch
from torch import nn

from sat_ext.class_names import imagenet_classes
from sat_ext.models.architecture import Architecture, nearest
from sat_ext.models.model import Description
from sat_ext.records.preprocess import Preprocess


def from_torchvision(spec: str, name: str) -> Architecture:
    from torchvision import models

    name, _, tag = name.partition(".")
    dense = models.list_models(models.segmentation)
    known = models.list_models(models) + dense
    if name not in known:
        raise ValueError(
            f"{spec}: torchvision has no such classification or segmentation model"
            + nearest(name, known)
        )
    choices = models.get_model_weights(name).__members__
    if (weights := choices.get(tag or "DEFAULT")) is None:
        raise ValueError(f"{spec}: the weights of {name} are {', '.join(choices)}")
    preset, names = weights.transforms(), tuple(weights.meta["categories"])
    crop = None if name in dense else preset.crop_size * 2
    description = Description(
        spec,
        classes=len(names),
        class_names=names if name in dense else imagenet_classes(),
        channels=3,
        mean=tuple(preset.mean),
        std=tuple(preset.std),
        preprocess=Preprocess(preset.resize_size[0], crop, preset.interpolation.value),
    )
    # torchvision sets these itself when it loads the weights. A saved run is built without them.
    options: dict[str, Any] = {"weights_backbone": None} if name in dense else {}
    if name in ("googlenet", "inception_v3"):
        options = {"transform_input": True, "aux_logits": False, "init_weights": False}
    elif name.startswith("vit_"):
        options = {"image_size": preset.crop_size[0]}

    def build(wanted: Description) -> tuple[nn.Module, Description]:
        return models.get_model(name, num_classes=wanted.classes, **options), wanted

    def published() -> nn.Module:
        # The loader unpickles its file without restriction, so it is first shown to be harmless.
        weights.get_state_dict(check_hash=True, weights_only=True)
        with torch.random.fork_rng([]):  # A fresh head then depends on the seed alone.
            return models.get_model(name, weights=weights)

    auxiliary = ("aux_classifier.", "aux1.", "aux2.", "AuxLogits.")
    return Architecture(description, build, published, auxiliary)


def from_timm(spec: str, name: str) -> Architecture:
    try:
        import timm
    except ImportError:
        raise ValueError(f"{spec} needs timm: pip install 'sat-ext[timm]'") from None

    try:
        config = timm.get_pretrained_cfg(name) if timm.is_model(name) else None
    except RuntimeError:  # The tag is unknown.
        config = None
    if config is None:
        raise ValueError(f"{spec}: timm has no such model" + nearest(name, timm.list_pretrained()))
    names = config.label_names or (imagenet_classes() if config.num_classes == 1000 else None)
    description = Description(
        spec,
        classes=config.num_classes,
        class_names=tuple(names) if names else None,
        channels=config.input_size[0],
        mean=tuple(config.mean),
        std=tuple(config.std),
        preprocess=_timm_preprocess(spec, config),
    )

    def build(wanted: Description) -> tuple[nn.Module, Description]:
        return timm.create_model(name, num_classes=wanted.classes), wanted

    def published() -> nn.Module:
        return timm.create_model(name, pretrained=True)

    return Architecture(description, build, published if config.has_weights else None)


def _timm_preprocess(spec: str, config: Any) -> Preprocess:
    """What `timm.data.create_transform` makes of a model's config."""
    crop = config.input_size[1:]
    height, width = (math.floor(side / (config.crop_pct or 0.875)) for side in crop)
    if config.crop_mode == "squash":
        return Preprocess((height, width), crop, config.interpolation)
    if config.crop_mode == "border" or height != width:
        raise ValueError(
            f"{spec} pads its images or crops them to an oblong, which is not supported: "
            "load it with timm, and pass images from its own transform to the Python functions"
        )
    return Preprocess(height, crop, config.interpolation)
