"""From what a user calls a model to a module that takes images in [0, 1]."""

import os
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from torch import nn

from sat_ext.data.classes import Classes, is_numbered
from sat_ext.models.architecture import OTHER_TASK, Architecture, State, first_line, nearest
from sat_ext.models.catalog import BUILT_IN, find_architecture, is_factory
from sat_ext.models.checkpoints import (
    MODEL_FILE,
    read_description,
    read_provenance,
    read_state,
    split_normalization,
    weights_file,
)
from sat_ext.models.model import Description, Model, Normalize
from sat_ext.models.onnx import from_onnx
from sat_ext.models.weights import load_weights
from sat_ext.records.preprocess import InputSize, Preprocess
from sat_ext.records.provenance import Provenance

PathLike = str | os.PathLike[str]


def describe_model(spec: PathLike, weights: PathLike | None = None) -> Description:
    """What is known of a model without its weights, such as its image size."""
    return _resolve(spec, weights)[1]


def load_model(
    spec: PathLike,
    weights: PathLike | None = None,
    *,
    classes: Classes = None,
    channels: int | None = None,
    size: tuple[int, int] | None = None,
    mean: Sequence[float] | None = None,
    std: Sequence[float] | None = None,
    output: int | str | None = None,
    preprocess: Preprocess | None = None,
) -> tuple[Model, Description]:
    """Build a model on the CPU, in eval mode, and load its weights strictly.

    Args:
        spec: A built-in `NAME[:WIDTH]`, `torchvision/NAME`, `timm/NAME`, `hf/NAME`,
            `package.module:factory`, `FILE.onnx`, or the folder of a trained run or of
            `save_pretrained`.
        weights: A checkpoint or a run's folder, in place of the published weights.
        classes: The names or the number of the classes to train on. Where they are not the
            weights' own, the head is fresh and the description's `trained` is false.
        channels: The images' channels.
        size: The images' (height, width), for the description.
        mean, std: The normalisation that the network expects, in place of its publisher's.
        output: The index or key of the logits, if the network returns several things.
        preprocess: How the training images were brought to `size`: `data.options.preprocess`.
            Without `classes` and `size`, the model's own is kept.
    """
    architecture, known, path = _resolve(spec, weights)
    state, statistics = None, None
    if path is not None:
        state, statistics = split_normalization(read_state(path))
        known = replace(known, **statistics)  # type: ignore[arg-type]
    if channels and known.channels not in (None, channels):
        raise ValueError(
            f"{spec} takes images with {known.channels} channels, not {channels}: "
            f"load the data with channels={known.channels}"
        )
    if known.classes == 0 and classes is None:
        raise ValueError(f"{spec} has no head and returns features: train a head, or {OTHER_TASK}")
    if path is None:
        state = _published_state(architecture)
    # Data that a caller has loaded for training, at a plain size, had no publisher's crop.
    if preprocess is None and (classes is None or size is None or isinstance(size, InputSize)):
        preprocess = known.preprocess

    wanted = replace(
        known,
        channels=channels or known.channels or _stem_channels(known, state),
        size=size or known.size,
        mean=known.mean if mean is None else tuple(mean),
        std=known.std if std is None else tuple(std),
        output=known.output if output is None else output,
        preprocess=preprocess,
    )
    if classes is not None:
        wanted = _with_classes(wanted, classes)
    network, built = architecture.build(wanted)
    if state is not None:
        try:
            network, built = load_weights(
                architecture, network, built, known, state, keep_head=classes is None
            )
        except ValueError as error:
            raise ValueError(f"{path or spec} does not fit {known.spec}: {error}") from error
    said = mean is not None or std is not None or statistics or (path and read_description(path))
    if is_factory(known.spec) and classes is None and not said:
        _refuse_unnormalised(known.spec, network)
    if built.channels and not {len(built.mean), len(built.std)} <= {1, built.channels}:
        raise ValueError(f"mean and std must have one value each, or {built.channels}")
    model = Model(Normalize(built.mean, built.std), network, built.output).eval()
    if path is None:
        return model, built
    model.provenance = read_provenance(path).of(model.parameters())
    return model, replace(built, reading=model.provenance.options)


def provenance_of(spec: PathLike, weights: PathLike | None = None) -> Provenance | None:
    """What is recorded of the images that stored weights have learnt from."""
    path = _resolve(spec, weights)[2]
    return None if path is None else read_provenance(path)


def _resolve(
    spec: PathLike, weights: PathLike | None
) -> tuple[Architecture, Description, Path | None]:
    """The architecture, what is known of the model, and the file of its weights."""
    if Path(spec).suffix.lower() == ".onnx":
        if weights is not None:
            raise ValueError(f"{spec} has its own weights; to load others, name an architecture")
        exported = from_onnx(str(spec))
        return exported, exported.description, None
    if isinstance(spec, str):
        path = None if weights is None else weights_file(weights)
        stored = read_description(path) if path else None
        if architecture := find_architecture(spec, stored):
            return architecture, replace(stored or architecture.description, spec=spec), path

    folder = Path(spec).expanduser()
    if not folder.exists():
        raise ValueError(
            f"{spec}: not a model's folder, torchvision/NAME, timm/NAME, hf/NAME, "
            f"package.module:factory, FILE.onnx or one of {', '.join(BUILT_IN)}"
            f"{nearest(str(spec), BUILT_IN)}"
        )
    ours = (folder / MODEL_FILE).is_file() and read_description(folder / MODEL_FILE)
    if (folder / "config.json").is_file() and not ours:
        return _resolve(f"hf/{folder}", weights)
    if weights is not None:
        raise ValueError(f"{spec} has its own weights; to load others, name an architecture")
    path = weights_file(spec)
    stored = read_description(path)
    if stored is None:
        raise ValueError(f"{path} does not name its model: name one, and give this as its weights")
    if is_factory(stored.spec):
        raise ValueError(
            f"{path} needs the code of {stored.spec}, which is not run unasked: "
            f"if you trust it, name it as the model and give {spec} as the weights"
        )
    if (architecture := find_architecture(stored.spec, stored)) is None:
        raise ValueError(f"{path} is of an unknown model, {stored.spec!r}")
    return architecture, stored, path


def _published_state(architecture: Architecture) -> State | None:
    if architecture.published is None:
        return None
    try:
        return architecture.published().state_dict()
    except Exception as error:  # Each hub's client has errors of its own.
        spec = architecture.description.spec
        raise OSError(f"{spec}: could not get its weights: {first_line(error)}") from error


def _refuse_unnormalised(spec: str, network: nn.Module) -> None:
    """These libraries' networks never normalise, and without it they only seem to be worse."""
    library = type(network).__module__.partition(".")[0]
    if library in ("torchvision", "timm", "transformers"):
        raise ValueError(
            f"{spec} returns a network of {library}, which does not normalise its images: give the "
            "mean and std that it was trained with, or mean 0 and std 1 if there were none"
        )


def _stem_channels(known: Description, state: State | None) -> int | None:
    """The channels that a built-in network's weights take, which are the fewest of any layer."""
    if state is None or is_factory(known.spec):
        return None
    return min((value.shape[1] for value in state.values() if value.ndim == 4), default=None)


def _with_classes(description: Description, classes: int | Sequence[str]) -> Description:
    count = classes if isinstance(classes, int) else len(classes)
    if count < 1 or isinstance(classes, str):
        raise ValueError(f"classes must be a positive number or a list of names, not {classes!r}")
    if isinstance(classes, int) or is_numbered(classes):
        names = description.class_names if count == description.classes else None
        return replace(description, classes=count, class_names=names)
    return replace(description, classes=count, class_names=tuple(classes))
