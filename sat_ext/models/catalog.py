"""Which architecture a name stands for."""

import inspect
from collections.abc import Callable
from dataclasses import replace

from torch import nn

from sat_ext.models import networks
from sat_ext.models.architecture import Architecture
from sat_ext.models.factory import FACTORY_NAME, from_factory
from sat_ext.models.hugging_face import from_hugging_face, from_stored_config
from sat_ext.models.libraries import from_timm, from_torchvision
from sat_ext.models.model import Description

_IMAGENET = (0.485, 0.456, 0.406), (0.229, 0.224, 0.225)
_CIFAR = (0.47,), (0.25,)
_FASHION = (0.29,), (0.35,)
BUILT_IN: dict[str, tuple[Callable[..., nn.Module], tuple[tuple[float, ...], ...]]] = {
    "resnet20": (networks.ResNet20, _CIFAR),
    "wrn50-2": (networks.wide_resnet50_2, _IMAGENET),
    "fcn8s": (networks.FCN8s, _IMAGENET),
    "small-cnn": (networks.SmallCNN, _FASHION),
    "small-fcn": (networks.SmallFCN, _FASHION),
}
_LIBRARIES = {"torchvision": from_torchvision, "timm": from_timm, "hf": from_hugging_face}


def is_published(spec: str) -> bool:
    """Whether `spec` names a library's model, whose body has learnt even if its head is fresh."""
    library, slash, _ = spec.partition("/")
    return bool(slash) and library in _LIBRARIES


def is_factory(spec: str) -> bool:
    return spec.partition(":")[0] not in BUILT_IN and FACTORY_NAME.fullmatch(spec) is not None


def find_architecture(spec: str, stored: Description | None = None) -> Architecture | None:
    """The architecture that `spec` names; None if it has the form of none.

    `stored` describes the weights that it will be given, if they were saved by this package.
    """
    if stored and stored.config and stored.spec == spec:
        return from_stored_config(stored)
    if spec.partition(":")[0] in BUILT_IN:
        return _built_in(spec)
    if is_published(spec):
        library, _, name = spec.partition("/")
        return _LIBRARIES[library](spec, name)
    return from_factory(spec) if is_factory(spec) else None


def _built_in(spec: str) -> Architecture:
    name, colon, width = spec.partition(":")
    make, (mean, std) = BUILT_IN[name]
    if colon and not (width.isdecimal() and 1 <= int(width) <= 1024):
        raise ValueError(f"{spec}: the width must be a number from 1 to 1024, as in {name}:16")
    defaults = inspect.signature(make).parameters

    def build(wanted: Description) -> tuple[nn.Module, Description]:
        classes = wanted.classes or defaults["classes"].default
        channels = wanted.channels or defaults["channels"].default
        if channels != 3 and (wanted.mean, wanted.std) == _IMAGENET:
            wanted = replace(wanted, mean=(0.449,), std=(0.226,))  # The averages of the three.
        network = make(classes, channels, int(width or defaults["width"].default))
        return network, replace(wanted, classes=classes, channels=channels)

    return Architecture(Description(spec, mean=mean, std=std), build)
