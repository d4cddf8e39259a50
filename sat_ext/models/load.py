"""From what a user calls a model to a module that takes images in [0, 1]."""

import os
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from torch import nn

from sat_ext.data.classes import Classes, find_names, is_numbered
from sat_ext.models.catalog import BUILT_IN, Source, find_source, is_factory, nearest
from sat_ext.models.checkpoints import (
    State,
    read_description,
    read_state,
    split_normalization,
    unwrap,
    weights_file,
)
from sat_ext.models.model import Description, Model, Normalize
from sat_ext.records.provenance import Provenance

PathLike = str | os.PathLike[str]


def describe_model(spec: PathLike, weights: PathLike | None = None) -> Description:
    """What is known of a model without building or downloading it, such as its image size."""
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
) -> tuple[Model, Description]:
    """Build a model on the CPU, in eval mode, and load its weights strictly.

    Args:
        spec: A built-in `NAME[:WIDTH]`, `torchvision/NAME`, `timm/NAME`, `package.module:factory`
            or a trained run's folder.
        weights: A checkpoint or a run's folder, in place of the published weights.
        classes: The names or the number of the classes to train on. Where they are not the
            weights' own, the head is fresh and the description's `trained` is false.
        channels: The images' channels.
        size: The images' (height, width), for the description.
        mean, std: The normalisation that the network expects, where its source does not say.
        output: The index or key of the logits, if the network returns several things.
    """
    source, known, path = _resolve(spec, weights)
    state = None
    if path is not None:
        state, statistics = split_normalization(read_state(path))
        known = replace(known, **statistics)  # type: ignore[arg-type]
    if channels and known.channels not in (None, channels):
        raise ValueError(
            f"{spec} takes images with {known.channels} channels, not {channels}: "
            f"load the data with channels={known.channels}"
        )
    if path is None and source.pretrained is not None:
        state = _download(source)

    wanted = replace(
        known,
        channels=channels or known.channels or _stem_channels(known, state),
        size=size or known.size,
        mean=known.mean if mean is None else tuple(mean),
        std=known.std if std is None else tuple(std),
        output=known.output if output is None else output,
    )
    if classes is not None:
        wanted = _with_classes(wanted, classes)
    network, built = source.build(wanted)
    if state is not None:
        try:
            network, built = _load(source, network, built, known, state, keep_head=classes is None)
        except ValueError as error:
            raise ValueError(f"{path or spec} does not fit {known.spec}: {error}") from error
    if built.channels and not {len(built.mean), len(built.std)} <= {1, built.channels}:
        raise ValueError(f"mean and std must have one value each, or {built.channels}")
    model = Model(Normalize(built.mean, built.std), network, built.output).eval()
    model.provenance = provenance_of(spec, weights)
    return model, built


def provenance_of(spec: PathLike, weights: PathLike | None = None) -> Provenance | None:
    """What is recorded of the images that stored weights have learnt from."""
    path = _resolve(spec, weights)[2]
    return None if path is None else Provenance.load_beside(path)


def _resolve(spec: PathLike, weights: PathLike | None) -> tuple[Source, Description, Path | None]:
    """The architecture, what is known of the model, and the file of its weights."""
    if isinstance(spec, str) and (source := find_source(spec)):
        path = None if weights is None else weights_file(weights)
        stored = read_description(path) if path else None
        return source, replace(stored or source.description, spec=spec), path

    if not Path(spec).expanduser().exists():
        raise ValueError(
            f"{spec}: not a run's folder, torchvision/NAME, timm/NAME, package.module:factory "
            f"or one of {', '.join(BUILT_IN)}{nearest(str(spec), BUILT_IN)}"
        )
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
    if (source := find_source(stored.spec)) is None:
        raise ValueError(f"{path} is of an unknown model, {stored.spec!r}")
    return source, stored, path


def _download(source: Source) -> State:
    assert source.pretrained is not None
    try:
        return source.pretrained()
    except Exception as error:  # Each hub's client has errors of its own.
        reason = str(error).strip().partition("\n")[0]
        raise OSError(f"{source.description.spec}: could not get its weights: {reason}") from error


def _stem_channels(known: Description, state: State | None) -> int | None:
    """The channels that a built-in network's weights take: only its stem takes 1 or 3."""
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


def _load(
    source: Source,
    network: nn.Module,
    built: Description,
    known: Description,
    state: State,
    *,
    keep_head: bool,
) -> tuple[nn.Module, Description]:
    """Load `state` strictly, except for a head that belongs to other classes."""
    own = network.state_dict()
    state = {k: v for k, v in unwrap(state, own).items() if not k.startswith(source.unused)}
    # Checkpoints older than PyTorch 0.4.1 lack BatchNorm's counter, which nothing reads.
    state = {k: v for k, v in own.items() if k.endswith("num_batches_tracked")} | state
    misfits = [key for key in own if key not in state or state[key].shape != own[key].shape]
    renamed = known.class_names is not None and built.class_names != known.class_names

    head: list[str] = []
    if (misfits or renamed) and built.classes:
        # The head is whatever changes shape with the number of classes.
        wider = source.build(replace(built, classes=built.classes + 1))[0].state_dict()
        head = [key for key in own if wider[key].shape != own[key].shape]
    headless = known.classes == 0  # As timm publishes self-supervised backbones.
    if missing := [key for key in own if key not in state and not (headless and key in head)]:
        raise ValueError(f"{len(missing)} tensors are missing, such as {missing[0]}")
    if surplus := [key for key in state if key not in own]:
        raise ValueError(f"{len(surplus)} tensors are left over, such as {surplus[0]}")
    for key in misfits:
        if key in state and (key not in head or state[key].shape[1:] != own[key].shape[1:]):
            raise ValueError(f"{key} is {list(state[key].shape)}, not {list(own[key].shape)}")

    trained = True
    if head:
        count = 0 if headless else len(state[head[0]])
        rows = None
        if count == known.classes and known.class_names and built.class_names:
            rows = find_names(built.class_names, known.class_names)
        if keep_head:
            network, built = source.build(replace(built, classes=count, class_names=None))
        elif rows and None not in rows:
            state |= {key: state[key][rows] for key in head}  # type: ignore[index]
        elif rows or count != built.classes:
            state |= {key: own[key] for key in head}
            trained = False
    network.load_state_dict(state)
    return network, replace(built, trained=trained)
