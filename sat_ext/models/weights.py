"""Putting weights into a network strictly, except for a head that belongs to other classes."""

from collections import OrderedDict
from dataclasses import replace

from torch import nn

from sat_ext.data.classes import find_names
from sat_ext.data.notices import notice
from sat_ext.models.architecture import Architecture, State
from sat_ext.models.checkpoints import strip_wrappers
from sat_ext.models.model import Description


def load_weights(
    architecture: Architecture,
    network: nn.Module,
    built: Description,
    known: Description,
    state: State,
    *,
    keep_head: bool,
) -> tuple[nn.Module, Description]:
    """`built` describes the network, and `known` the weights.

    With `keep_head`, the network is built again if the weights have another number of classes.
    """
    own = network.state_dict()
    versions = getattr(state, "_metadata", None) if state.keys() & own.keys() else None
    state = strip_wrappers(state, own)
    state = {key: value for key, value in state.items() if not key.startswith(architecture.unused)}
    # Checkpoints older than PyTorch 0.4.1 lack BatchNorm's counter, which nothing reads.
    state = {k: v for k, v in own.items() if k.endswith("num_batches_tracked")} | state
    headless = known.classes == 0  # timm publishes self-supervised backbones in this way.
    misfits = [key for key in own if key in state and state[key].shape != own[key].shape]
    renamed = known.class_names is not None and built.class_names != known.class_names

    head: list[str] = []
    if (misfits or renamed or headless) and built.classes:
        # The head is whatever changes shape with the number of classes.
        wider = architecture.build(replace(built, classes=built.classes + 1))[0].state_dict()
        head = [key for key in own if wider[key].shape != own[key].shape]
    for key in misfits:
        if key not in head or state[key].shape[1:] != own[key].shape[1:]:
            raise ValueError(f"{key} is {list(state[key].shape)}, not {list(own[key].shape)}")

    trained, count = True, built.classes
    if head and (headless or state.keys() >= set(head)):
        count = len(state[head[0]]) if head[0] in state else 0
        rows = None
        if count == known.classes and known.class_names and built.class_names:
            rows = find_names(built.class_names, known.class_names)
        if keep_head:
            network, built = architecture.build(replace(built, classes=count, class_names=None))
        elif rows and None not in rows:
            state |= {key: state[key][rows] for key in head}  # type: ignore[index]
        elif rows or count != built.classes:
            state |= {key: own[key] for key in head}
            trained = False
    else:
        state = {key: value for key, value in state.items() if key not in misfits}
    if trained and built.class_names and not known.class_names:
        notice(
            f"the weights' {count} classes have no names: keeping their head, and taking them to "
            f"be the data's, from {built.class_names[0]!r} to {built.class_names[-1]!r}"
        )

    # From the versions of its modules, a network knows which old key names it has to translate.
    versioned = OrderedDict(state)
    vars(versioned)["_metadata"] = versions or getattr(own, "_metadata", None)
    missing, surplus = network.load_state_dict(versioned, strict=False)
    if missing:
        raise ValueError(f"{len(missing)} tensors are missing, such as {missing[0]}")
    if surplus:
        raise ValueError(f"{len(surplus)} tensors are left over, such as {surplus[0]}")
    return network, replace(built, trained=trained)
