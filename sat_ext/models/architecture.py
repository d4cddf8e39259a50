"""What every library, factory and built-in network has to offer to `load_model`."""

import difflib
from collections.abc import Callable, Iterable
from dataclasses import dataclass

from torch import Tensor, nn

from sat_ext.models.model import Description

State = dict[str, Tensor]

OTHER_TASK = "load it yourself, and pass task= to the Python functions"


@dataclass(frozen=True)
class Architecture:
    """A kind of network, with what its publisher says about it."""

    description: Description
    build: Callable[[Description], tuple[nn.Module, Description]]
    """Makes the network as described, and fills in what the description left open."""
    published: Callable[[], nn.Module] | None = None
    """Has the library's own loader make the network with its published weights."""
    unused: tuple[str, ...] = ()
    """The prefixes of the keys of auxiliary heads, which `build` leaves out."""


def nearest(name: str, known: Iterable[str]) -> str:
    """The end of a message about a mistyped `name`."""
    close = difflib.get_close_matches(name, list(known), n=1)
    return f"; did you mean {close[0]}?" if close else ""


def first_line(error: Exception) -> str:
    return str(error).strip().partition("\n")[0] or type(error).__name__
