"""Running an attack's code on the fastest network that agrees with the user's model."""

from collections.abc import Callable, Hashable, Iterator
from contextlib import contextmanager
from functools import partial

from torch import Tensor, nn

from sat_ext.accelerator.capture import Replayer, Tensors, drop_graphs, is_capturing, ran_out
from sat_ext.accelerator.networks import Network, Reader
from sat_ext.accelerator.selection import Execution, Selection
from sat_ext.runtime.model import evaluating, unwrap


class Accelerator:
    """Keeps an accelerated form of `model` up to date. `fast=False` runs the model itself.

    `read` turns what the model returns into what objectives receive and `Network.output` gives:
    a tensor, or any nest of tensors, with one row an image.
    """

    def __init__(self, model: nn.Module, fast: bool, read: Reader) -> None:
        self.__setstate__((unwrap(model), fast, read))

    def __getstate__(self) -> tuple[nn.Module, bool, Reader]:
        """A copy leaves behind what was prepared, which points at this model's memory."""
        return self.model, self.fast, self.read

    def __setstate__(self, state: tuple[nn.Module, bool, Reader]) -> None:
        # The model may own this object, and is then still half built: it must not be looked at.
        self.model, self.fast, self.read = state
        self._selection = Selection(*state)
        self._network: Network | None = None
        self._held: Network | None = None
        self._replayer: Replayer

    @property
    def execution(self) -> Execution | None:
        """How the last call ran."""
        if self._network is None:
            return None
        obstacle, graph = self._replayer.reason, bool(self._replayer.graphs)
        reasons = (*self._selection.reasons, *self._network.reasons)
        reasons += (f"not captured: {obstacle}",) if obstacle else ()
        return Execution(self._network.path, self._network.dtype, graph, reasons)

    def run(
        self,
        function: Callable[..., Tensors],
        x: Tensor,
        *tensors: Tensor,
        graph: bool = True,
        **settings: Hashable,
    ) -> Tensors:
        """`function(network, x, *tensors, **settings)` for the images `x`, in eval mode.

        `function` leaves its arguments alone and has no effect but its result, so that it may be
        replayed as a CUDA graph. `graph=False` says that its Python must run at every call.
        """
        with evaluating(self.model, x.device):
            if self._held is not None:
                return function(self._held, x, *tensors, **settings)
            network = self._current(x)
            # The model as it is may run any Python at all.
            run = self._replayer if graph and network.path != "original" else partial(_run, network)
            try:
                return run(x, *tensors, function=function, **settings)
            except RuntimeError as error:  # Outside the passes, which look after themselves.
                if not (graph and ran_out(error)) or is_capturing(x) or not drop_graphs():
                    raise
            return run(x, *tensors, function=function, **settings)

    @contextmanager
    def ready(self, x: Tensor) -> Iterator[Network]:
        """The network, with the model's weights as they are when the outermost block begins."""
        with evaluating(self.model, x.device):
            if self._held is not None:
                yield self._held
                return
            self._held = self._current(x)
            try:
                with self._held.ready():
                    yield self._held
            finally:
                self._held = None

    def _current(self, x: Tensor) -> Network:
        """The network for the model as it is now."""
        network = self._selection.network(x)
        if network is not self._network:
            self._network = network
            self._replayer = Replayer(partial(_run, network), leave_room=True)
        return network


def _run(
    network: Network, *tensors: Tensor, function: Callable[..., Tensors], **settings: Hashable
) -> Tensors:
    with network.ready():
        return function(network, *tensors, **settings)
