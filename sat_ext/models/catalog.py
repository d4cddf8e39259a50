"""Where networks come from: this package, torchvision, timm or a user's factory."""

import difflib
import importlib
import inspect
import os
import re
import sys
from collections.abc import Callable, Iterable
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import nn

from sat_ext.data.classes import imagenet_classes
from sat_ext.models import networks
from sat_ext.models.checkpoints import State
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
_FACTORY = re.compile(r"[^\W\d][\w.]*:[^\W\d][\w.]*")


@dataclass(frozen=True)
class Source:
    """An architecture, with what its publisher says about it."""

    description: Description
    build: Callable[[Description], tuple[nn.Module, Description]]
    """Makes the network as described, and fills in what the description left open."""
    pretrained: Callable[[], State] | None = None
    unused: tuple[str, ...] = ()
    """Prefixes of checkpoint keys that belong to parts which `build` leaves out."""


def is_factory(spec: str) -> bool:
    return spec.partition(":")[0] not in BUILT_IN and _FACTORY.fullmatch(spec) is not None


def find_source(spec: str) -> Source | None:
    """The architecture that `spec` names; None if it has the form of none."""
    library, _, name = spec.partition("/")
    if spec.partition(":")[0] in BUILT_IN:
        return _built_in(spec)
    if library == "torchvision":
        return _torchvision(spec, name)
    if library == "timm":
        return _timm(spec, name)
    return _factory(spec) if is_factory(spec) else None


def nearest(name: str, known: Iterable[str]) -> str:
    """The end of a message about a mistyped `name`."""
    close = difflib.get_close_matches(name, list(known), n=1)
    return f"; did you mean {close[0]}?" if close else ""


def _built_in(spec: str) -> Source:
    name, colon, width = spec.partition(":")
    make, (mean, std) = BUILT_IN[name]
    if colon and not (width.isdecimal() and 1 <= int(width) <= 1024):
        raise ValueError(f"{spec}: the width must be a number from 1 to 1024, as in {name}:16")
    defaults = inspect.signature(make).parameters

    def build(wanted: Description) -> tuple[nn.Module, Description]:
        classes = wanted.classes or defaults["classes"].default
        channels = wanted.channels or defaults["channels"].default
        if channels != 3 and (wanted.mean, wanted.std) == _IMAGENET:
            wanted = replace(wanted, mean=(0.449,), std=(0.226,))  # The average over its channels.
        network = make(classes, channels, int(width or defaults["width"].default))
        return network, replace(wanted, classes=classes, channels=channels)

    return Source(Description(spec, mean=mean, std=std), build)


def _torchvision(spec: str, name: str) -> Source:
    from torchvision import models

    dense = models.list_models(models.segmentation)
    known = models.list_models(models) + dense
    if name not in known:
        raise ValueError(
            f"{spec}: torchvision has no such classification or segmentation model"
            + nearest(name, known)
        )
    weights = models.get_model_weights(name).DEFAULT
    transform, names = weights.transforms(), tuple(weights.meta["categories"])
    description = Description(
        spec,
        classes=len(names),
        class_names=names if name in dense else imagenet_classes(),
        channels=3,
        mean=tuple(transform.mean),
        std=tuple(transform.std),
        size=None if name in dense else (transform.crop_size[0],) * 2,
    )
    # What torchvision itself sets when it loads the weights, less the auxiliary heads.
    options: dict[str, Any] = {"weights_backbone": None} if name in dense else {}
    if name in ("googlenet", "inception_v3"):
        options = {"transform_input": True, "aux_logits": False, "init_weights": False}

    def build(wanted: Description) -> tuple[nn.Module, Description]:
        return models.get_model(name, num_classes=wanted.classes, **options), wanted

    def pretrained() -> State:
        # Fetched here because torchvision's builders unpickle the file without restriction.
        state = weights.get_state_dict(check_hash=True, weights_only=True)
        old_densenet = r"(denselayer\d+\.(?:norm|conv))\.([12])"
        return {re.sub(old_densenet, r"\1\2", key): value for key, value in state.items()}

    return Source(
        description, build, pretrained, ("aux_classifier.", "aux1.", "aux2.", "AuxLogits.")
    )


def _timm(spec: str, name: str) -> Source:
    try:
        import timm
    except ImportError:
        raise ValueError(f"{spec} needs timm: pip install timm") from None

    try:
        config = timm.get_pretrained_cfg(name) if timm.is_model(name) else None
    except RuntimeError:  # An unknown tag.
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
        size=(config.input_size[1], config.input_size[2]),
    )

    def build(wanted: Description) -> tuple[nn.Module, Description]:
        return timm.create_model(name, num_classes=wanted.classes), wanted

    def pretrained() -> State:
        return timm.create_model(name, pretrained=True).state_dict()

    return Source(description, build, pretrained if config.has_weights else None)


def _factory(spec: str) -> Source:
    def build(wanted: Description) -> tuple[nn.Module, Description]:
        factory = _import(spec)
        parameter = inspect.signature(factory).parameters.get("num_classes")
        needs_classes = parameter is not None and parameter.default is parameter.empty
        if needs_classes and wanted.classes is None:
            raise ValueError(f"{spec} needs num_classes: give the number of classes")
        network = factory(num_classes=wanted.classes) if needs_classes else factory()
        if not isinstance(network, nn.Module):
            raise TypeError(f"{spec} returned {type(network).__name__}, not a torch.nn.Module")
        convolutions = (m for m in network.modules() if isinstance(m, nn.Conv2d))
        channels = wanted.channels or next((m.in_channels for m in convolutions), None)
        wanted = replace(wanted, channels=channels)
        head, classes = _find_head(network, wanted)
        if wanted.classes in (None, classes) or classes is None:
            return network, replace(wanted, classes=wanted.classes or classes, trained=True)
        if head is None:
            raise ValueError(f"{spec} has {classes} classes, not {wanted.classes}")
        _resize_head(head, wanted.classes or classes)
        return network, replace(wanted, trained=False)

    return Source(Description(spec), build)


def _import(spec: str) -> Callable[..., object]:
    module, _, attributes = spec.partition(":")
    if os.getcwd() not in sys.path:  # Python leaves it out for an installed command.
        sys.path.append(os.getcwd())
    try:
        found: Any = importlib.import_module(module)
        for attribute in attributes.split("."):
            found = getattr(found, attribute)
    except (ImportError, AttributeError) as error:
        raise ValueError(f"{spec}: {error}") from error
    return (lambda: found) if isinstance(found, nn.Module) or not callable(found) else found


def _find_head(
    network: nn.Module, wanted: Description
) -> tuple[nn.Linear | nn.Conv2d | None, int | None]:
    """The layer that gives the logits, and their number.

    It is the last one to run, or where the image size is unknown, the last one declared.
    """
    layers = [m for m in network.modules() if isinstance(m, nn.Linear | nn.Conv2d)]
    output = None
    if wanted.size and wanted.channels and layers:
        shape = (1, wanted.channels, *wanted.size)
        hooks = [m.register_forward_hook(lambda m, *_: layers.append(m)) for m in layers]
        try:
            with torch.no_grad():
                output = network.eval()(layers[0].weight.new_zeros(shape))
        except RuntimeError as error:
            reason = str(error).partition("\n")[0]
            raise ValueError(f"{wanted.spec} fails on images of {shape[1:]}: {reason}") from error
        finally:
            for hook in hooks:
                hook.remove()
    if not layers:
        return None, None
    classes = output.shape[1] if isinstance(output, torch.Tensor) else len(layers[-1].weight)
    return (layers[-1] if len(layers[-1].weight) == classes else None), classes


def _resize_head(head: nn.Linear | nn.Conv2d, classes: int) -> None:
    head.weight = nn.Parameter(head.weight.new_empty(classes, *head.weight.shape[1:]))
    if head.bias is not None:
        head.bias = nn.Parameter(head.bias.new_empty(classes))
    setattr(head, "out_features" if isinstance(head, nn.Linear) else "out_channels", classes)
    head.reset_parameters()
