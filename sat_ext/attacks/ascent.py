"""The one loop behind every gradient attack: signed steps on one perturbation a heap."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from functools import partial

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from sat_ext import ops
from sat_ext.runtime.capture import Replayer, Tensors
from sat_ext.runtime.labels import LabelRange
from sat_ext.runtime.model import evaluating, unwrap
from sat_ext.runtime.networks import Network, Pull
from sat_ext.runtime.pixels import PixelSpace
from sat_ext.runtime.surrogate import Execution, Surrogate


@dataclass(frozen=True)
class Rule:
    """The part of an ascent that is no tensor. A CUDA graph is kept for each."""

    objective: Pull
    space: PixelSpace
    sharedness: int
    """Images of one batch that share a row of `delta`."""
    batches: int = 1
    """The images are this many batches, end to end, and each step takes the next."""
    follows_sum: bool = False
    """Step along the running sum of the gradients, not along the latest."""
    tiles: tuple[int, ...] = ()
    """For each heap, the period at which its steps repeat across the image, or 0."""
    reduce: Callable[[Tensor], Tensor] | None = None
    """Adds the other ranks' share to the heaps' gradients."""


@dataclass(frozen=True)
class Steps:
    """In tensor units. Each of `sizes` and `eps` broadcasts against `delta`."""

    eps: Tensor
    sizes: Tensor
    """[K, ...]"""
    decays: Tensor | None = None
    """[K]: the factor on the running sum of the gradients before each step adds to it."""


class Ascent:
    """Runs the loop on the fastest network that stands in for a model."""

    def __init__(self, model: nn.Module, fast: bool) -> None:
        self.model = unwrap(model)
        self._surrogate = Surrogate(self.model, fast)
        self._network: Network | None = None
        self._held: Network | None = None
        self._replayer: Replayer

    @property
    def execution(self) -> Execution | None:
        """How the last call ran."""
        if self._network is None:
            return None
        failure = self._replayer.failure
        reasons = (*self._surrogate.reasons, *([f"not captured: {failure}"] if failure else []))
        graph = bool(self._replayer.graphs)
        return Execution(self._network.path, self._network.dtype, graph, reasons)

    def __call__(
        self,
        rule: Rule,
        steps: Steps,
        delta: Tensor,
        x: Tensor,
        labels: Tensors,
        total: Tensor | None = None,
        label_range: LabelRange = LabelRange(),  # noqa: B008 (it is frozen)
    ) -> tuple[Tensor, Tensor]:
        """The new `delta`, and the running sum `total` if one was given.

        `labels` are the objective's arguments, with one row an image.
        """
        with evaluating(self.model, x.device):
            network = self._current(x)
            # The model as it is may run any Python at all, and collectives are left out of graphs.
            eager = network.path == "original" or rule.reduce is not None
            run = partial(_ascend, network) if eager else self._replayer
            nothing = delta.new_empty(0)
            sums = [nothing if part is None else part for part in (total, steps.decays)]
            delta, total = run(delta, steps.eps, steps.sizes, *sums, x, *labels, rule=rule)
        assert network.classes is not None
        label_range.check(network.classes)
        return delta, total

    def logits(self, batches: Iterable[Tensor]) -> Iterator[Tensor]:
        """The stand-in's logits: good for choosing between candidates, but not for a score."""
        network = None
        with ExitStack() as stack:
            for x in batches:
                with evaluating(self.model, x.device):
                    network = network or stack.enter_context(self.ready(x))
                    logits = network.logits(x)
                yield logits  # One at a time, since dense logits can be huge.

    @contextmanager
    def ready(self, x: Tensor) -> Iterator[Network]:
        """The stand-in, which holds its weights until the outermost such block ends.

        Enter it inside `evaluating`.
        """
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
        """The stand-in for the model as it is now."""
        network = self._surrogate.network(x)
        if network is not self._network:
            self._network, self._replayer = network, Replayer(partial(_ascend, network))
        return network


def _ascend(network: Network, *tensors: Tensor, rule: Rule) -> Tensors:
    with network.ready():
        return _take_steps(network, *tensors, rule=rule)


def _take_steps(
    network: Network,
    delta: Tensor,
    eps: Tensor,
    sizes: Tensor,
    total: Tensor,
    decays: Tensor,
    x: Tensor,
    *labels: Tensor,
    rule: Rule,
) -> Tensors:
    delta, total = delta.clone(), total.clone()
    sharedness, bounds = rule.sharedness, rule.space.tensor_bounds(x)
    batches = list(zip(*(tensor.chunk(rule.batches) for tensor in (x, *labels)), strict=True))
    x_adv = torch.empty_like(batches[0][0], dtype=delta.dtype)
    ops.heap_apply(batches[0][0], delta, sharedness, bounds=bounds, out=x_adv)
    plain = not (len(decays) or any(rule.tiles) or rule.reduce)
    # An image with a perturbation of its own and no gradient never moves again, so it need not be
    # run again. A GPU would have to wait to learn which, and the model as it is may be random.
    settles = plain and sharedness == rule.batches == 1 and x.is_cpu and network.path != "original"
    settles, moving = settles and bool((delta.abs() <= eps).all()), None
    for k, size in enumerate(sizes):
        # At the clipped image, not through the clip: that would make the attack much weaker.
        own = batches[k % len(batches)][1:]
        if moving is None or len(moving) == len(x):
            grad, group = network.gradient(x_adv, own, rule.objective, sharedness)
        else:
            grad = network.gradient_of(moving, x_adv, own, rule.objective)
        if settles:
            moving = grad.flatten(1).any(1).nonzero()[:, 0]
        upcoming = batches[(k + 1) % len(batches)][0]
        if group == 1 and plain:
            ops.heap_step_(delta, x_adv, upcoming, grad, sharedness, size, eps, bounds=bounds)
            continue
        grad = ops.heap_sum(grad, sharedness // group, skip_nonfinite=True)
        if rule.reduce is not None:
            grad = rule.reduce(grad)
        for heap, period in enumerate(rule.tiles):
            if period:
                # Where a mask lets nothing move, the gradient is not the tile's.
                grad[heap] = _periodic(grad[heap] * (eps.expand_as(grad)[heap] > 0), period)
        if len(decays):
            torch.addcmul(grad, total, decays[k], out=total)
        ops.sign_step_(delta, total if rule.follows_sum else grad, size, eps)
        ops.heap_apply(upcoming, delta, sharedness, bounds=bounds, out=x_adv)
    return delta, total


def _periodic(grad: Tensor, period: int) -> Tensor:
    """[C, H, W]: each element as the mean over all the tiles, at its place in a tile."""
    channels, height, width = grad.shape
    padded = F.pad(grad, (0, -width % period, 0, -height % period))
    tiles = padded.reshape(channels, -1, period, padded.shape[2] // period, period)
    mean = tiles.mean((1, 3), keepdim=True).expand_as(tiles)
    return mean.reshape(padded.shape)[:, :height, :width]
