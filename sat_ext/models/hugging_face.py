"""Hugging Face's classifiers and semantic segmenters. Only safetensors are read, and no code."""

import json
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from types import ModuleType
from typing import Any

import torch
from torch import nn

from sat_ext.class_names import display_names, imagenet_classes
from sat_ext.models.architecture import OTHER_TASK, Architecture, first_line
from sat_ext.models.image_processor import read_processor
from sat_ext.models.model import Description

# A model class's name ends in its task. These are the tasks whose outputs are class logits.
_TASKS = ("ForImageClassification", "ForImageClassificationWithTeacher", "ForSemanticSegmentation")
_NO_AUXILIARY_HEAD = ("auxiliary_head.",)


def from_hugging_face(spec: str, name: str) -> Architecture:
    """`name` is a repository on the Hub, or a folder that `save_pretrained` wrote."""
    transformers = _transformers(spec)
    if Path(name).is_dir() and not any(Path(name).glob("*processor_config.json")):
        raise ValueError(
            f"{name} does not say how its images are resized and normalised: "
            "call save_pretrained on the model's image processor too"
        )
    with _reading(spec):
        published_config, _ = transformers.PreTrainedConfig.get_config_dict(name)
    config = _config(spec, published_config)
    with _reading(spec):
        processor = transformers.AutoImageProcessor.from_pretrained(name, trust_remote_code=False)
    channels = getattr(config, "num_channels", 3)
    preprocess, mean, std = read_processor(spec, processor, channels)
    settings = _without_code(config.to_dict())
    description = Description(
        spec,
        classes=config.num_labels,
        class_names=_class_names([config.id2label[i] for i in range(config.num_labels)]),
        channels=channels,
        mean=mean,
        std=std,
        preprocess=preprocess,
        config=json.dumps(settings, sort_keys=True),
    )

    def published() -> nn.Module:
        network, report = getattr(transformers, config.architectures[0]).from_pretrained(
            name, config=config, use_safetensors=True, dtype=torch.float32, output_loading_info=True
        )
        if missing := sorted(report["missing_keys"]):  # The library has filled them at random.
            raise ValueError(f"{len(missing)} tensors are missing, such as {missing[0]}")
        return network

    return replace(from_stored_config(description), published=published)


def from_stored_config(description: Description) -> Architecture:
    """The architecture in a description, so that a run's folder needs neither Hub nor original."""

    def build(wanted: Description) -> tuple[nn.Module, Description]:
        config = _config(wanted.spec, json.loads(description.config or "{}"))
        config.num_labels, config.use_auxiliary_head = wanted.classes, False
        network = getattr(_transformers(wanted.spec), config.architectures[0])(config)
        return network.float(), replace(wanted, config=description.config)

    return Architecture(description, build, unused=_NO_AUXILIARY_HEAD)


def _transformers(spec: str) -> ModuleType:
    try:
        import transformers
    except ImportError:
        raise ValueError(f"{spec} needs transformers: pip install 'sat-ext[hf]'") from None
    return transformers


@contextmanager
def _reading(spec: str) -> Iterator[None]:
    try:
        yield
    except Exception as error:  # The library and the Hub's client have errors of their own.
        raise OSError(f"{spec}: {first_line(error)}") from error


def _config(spec: str, settings: dict[str, Any]) -> Any:
    """The library's config, if it is that of a model which returns one class's logit each."""
    transformers = _transformers(spec)
    kind = (settings.get("architectures") or [None])[0]
    if kind is None:
        hint = "; name timm's models as timm/NAME" if "pretrained_cfg" in settings else ""
        raise ValueError(f"{spec}: found no config.json that names its architecture{hint}")
    if not kind.endswith(_TASKS):
        raise ValueError(
            f"{spec} is a {kind}, which is no image classifier or semantic segmenter: {OTHER_TASK}"
        )
    if (problem := settings.get("problem_type")) not in (None, "single_label_classification"):
        raise ValueError(f"{spec} is for {problem}, not for one class an image: {OTHER_TASK}")
    if not hasattr(transformers, kind):
        raise ValueError(f"{spec}: transformers has no {kind}, and a model's own code is never run")
    labels = {key: settings[key] for key in ("id2label", "num_labels") if key in settings}
    return getattr(transformers, kind).config_class.from_dict(_without_code(settings) | labels)


def _without_code(settings: dict[str, Any]) -> dict[str, Any]:
    """The settings that shape the network, without labels, paths or pointers to code elsewhere."""
    dropped = ("id2label", "label2id", "num_labels", "auto_map", "quantization_config")
    return {
        key: _without_code(value) if isinstance(value, dict) else value
        for key, value in settings.items()
        if key not in dropped
        and not str(key).startswith("_")
        and not str(key).endswith("_implementation")
    }


def _class_names(labels: list[str]) -> tuple[str, ...] | None:
    if labels == [f"LABEL_{index}" for index in range(len(labels))]:
        return None  # These are the library's placeholders.
    # ImageNet's labels list synonyms, and models from TensorFlow put a background class first.
    if len(labels) in (1000, 1001):
        pairs = zip(labels[-1000:], display_names(imagenet_classes()), strict=True)
        if all(word.lower().startswith(label.partition(",")[0].lower()) for label, word in pairs):
            return (*labels[:-1000], *imagenet_classes())
    # A name that two classes share would send a folder's images to either.
    uses = Counter(labels)
    return tuple(f"{name} ({i})" if uses[name] > 1 else name for i, name in enumerate(labels))
