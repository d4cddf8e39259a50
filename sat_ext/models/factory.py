"""A user's own network, named as `package.module:factory`."""

import importlib
import inspect
import os
import re
import sys
from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import Any

import torch
from torch import nn

from sat_ext.models.architecture import Architecture, first_line
from sat_ext.models.model import Description

FACTORY_NAME = re.compile(r"[^\W\d][\w.]*:[^\W\d][\w.]*")

Layer = nn.Linear | nn.Conv2d
_TRIAL_SIZE = (32, 32)


def from_factory(spec: str) -> Architecture:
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
        if wanted.classes is None or classes in (None, wanted.classes):
            return network, replace(wanted, classes=wanted.classes or classes, trained=True)
        if head is None and (classes, wanted.classes) == (1, 2):  # One logit tells two apart.
            return network, replace(wanted, trained=True)
        if head is not None:
            _resize(head, wanted.classes)
        # The last layer to run can also be an auxiliary head, which leaves the logits as they were.
        if head is None or _find_head(network, wanted)[1] != wanted.classes:
            raise ValueError(
                f"{spec} has {classes} classes, not {wanted.classes}, and its head cannot be "
                "found: give the factory a num_classes argument that has no default"
            )
        return network, replace(wanted, trained=False)

    return Architecture(Description(spec), build)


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


def _find_head(network: nn.Module, wanted: Description) -> tuple[Layer | None, int | None]:
    """The last layer to run that is as wide as the logits, and their number."""
    declared = [m for m in network.modules() if isinstance(m, Layer)]
    if not declared:
        return None, None
    ran: list[Any] = []
    shape = (1, wanted.channels or 3, *(wanted.size or _TRIAL_SIZE))
    hooks = [layer.register_forward_hook(lambda m, *_: ran.append(m)) for layer in declared]
    try:
        with torch.no_grad(), torch.random.fork_rng([]):
            output = network.eval()(declared[0].weight.new_zeros(shape))
    except Exception as error:  # A user's code can raise anything.
        if wanted.size and wanted.channels:
            message = f"{wanted.spec} fails on images of {shape[1:]}: {first_line(error)}"
            raise ValueError(message) from error
        # It needs another size. Its last layer is taken for the head only if that stays as it is.
        count = len(declared[-1].weight)
        if wanted.classes not in (None, count):
            raise ValueError(
                f"{wanted.spec} needs a size, so that its head can be found"
            ) from error
        return None, count
    finally:
        for hook in hooks:
            hook.remove()
    if isinstance(output, torch.Tensor) and output.ndim == 3 and output.shape[2] > 1:
        return None, None  # Rows of queries or tokens, as a detector gives, are not classes.
    classes = _width(output, wanted.output) or len((ran or declared)[-1].weight)
    return next((layer for layer in reversed(ran) if len(layer.weight) == classes), None), classes


def _width(output: Any, choice: int | str | None) -> int | None:
    """The number of logits, if it is plain where they are."""
    if isinstance(output, Mapping):
        output = output.get(choice, output.get("logits", output.get("out")))
    elif isinstance(output, tuple | list) and isinstance(choice, int):
        output = output[choice] if -len(output) <= choice < len(output) else None
    return output.shape[1] if isinstance(output, torch.Tensor) and output.ndim > 1 else None


def _resize(head: Layer, classes: int) -> None:
    head.weight = nn.Parameter(head.weight.new_empty(classes, *head.weight.shape[1:]))
    if head.bias is not None:
        head.bias = nn.Parameter(head.bias.new_empty(classes))
    setattr(head, "out_features" if isinstance(head, nn.Linear) else "out_channels", classes)
    head.reset_parameters()
